"""The figures of docs/ranking.md. It prints them, and exits with 1 if one misses its bar.

    python benchmarks/ranking.py CHECK FOLDER [--tune] [--seeds N]

two_tower   FOLDER holds ml-100k.inter, plain or packed. It needs PyTorch
ple         FOLDER holds census-income.data and census-income.test, plain or packed

With --tune it tries each side's settings on validation rows, and never reads a test label.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from quality import Figure, census_job, show

from slotrain import run_job
from slotrain.trainer.metrics.grouped import Ranked
from slotrain.trainer.serving.inference import Inference

HISTORY, WIDTH, TEMPERATURE, BATCH_ROWS, EPOCHS = 5, 32, 0.2, 512, 15


class MovieLens:
    """Each user's films in order of time. One is held out, and all before it are trained on."""

    def __init__(self, folder: Path, from_end: int) -> None:
        tabs = pyarrow.csv.ParseOptions(delimiter="\t")
        table = pyarrow.csv.read_csv(next(folder.glob("ml-100k.inter*")), parse_options=tabs)
        user, item, _, time = (column.to_numpy() for column in table.columns)
        order = np.lexsort((time, user))
        #: From 0.
        self.user, self.item = user[order] - 1, item[order] - 1
        self.users, self.items = int(user.max()), int(item.max())
        # -1 stands for no film, ahead of a user's first.
        earlier = np.arange(len(order))[:, None] - np.arange(HISTORY, 0, -1)
        self.seen = np.where(self.user[earlier] == self.user[:, None], self.item[earlier], -1)
        #: The row of each user that is held out, and the rows to train on.
        self.held = np.bincount(self.user).cumsum() - from_end
        self.train = np.flatnonzero(np.arange(len(order)) < self.held[self.user])
        is_new = np.ones((self.users, self.items), bool)
        is_new[self.user[self.train], self.item[self.train]] = False
        #: Each user with every film that they had not yet rated.
        self.pairs = np.nonzero(is_new)
        self.hits = (self.item[self.held][self.pairs[0]] == self.pairs[1]).astype(np.float32)

    def recall(self, scores: Any) -> float:
        """For scores of [users, items]."""
        logits = np.asarray(scores, np.float32)[self.pairs]
        ranked = Ranked(self.pairs[0], logits, self.hits, np.ones_like(logits))
        return float(ranked.at_top([10])["recall@10"])

    def popularity(self) -> float:
        counts = np.bincount(self.item[self.train], minlength=self.items)
        return self.recall(np.tile(counts, (self.users, 1)))

    def write(self, folder: str) -> None:
        def table(rows: Any, items: Any, clicks: Any) -> pa.Table:
            seen = self.seen[rows]
            offsets = np.append(0, (seen >= 0).sum(axis=1).cumsum())
            history = pa.ListArray.from_arrays(offsets, seen[seen >= 0])
            return pa.table(
                {"click": clicks, "user": self.user[rows], "item": items, "seen": history}
            )

        train = table(self.train, self.item[self.train], np.ones(len(self.train)))
        pq.write_table(train, f"{folder}/train.parquet")
        candidates = table(self.held[self.pairs[0]], self.pairs[1], self.hits)
        pq.write_table(candidates, f"{folder}/candidates.parquet")


def ours(data: MovieLens, seed: int, rows: str, lr: float) -> float:
    history = {"table": "item", "pool": "mean"}
    slots = [
        {"name": "click", "kind": "label"},
        {"name": "user", "kind": "sparse"},
        {"name": "item", "kind": "sparse"},
        {"name": "seen", "kind": "sparse"} | history,
    ]
    model = {"user": ["user", "seen"], "embedding_dim": WIDTH, "vector_dim": WIDTH}
    steps = EPOCHS * -(-len(data.train) // BATCH_ROWS)
    with tempfile.TemporaryDirectory() as folder:
        data.write(folder)
        job = {
            "output": f"{folder}/run",
            "seed": seed,
            "data": {"format": "parquet", "slots": slots, "train": f"{folder}/train.parquet"},
            "model": {"name": "two_tower", "temperature": TEMPERATURE} | model,
            "train": {
                "epochs": EPOCHS,
                "batch_size": BATCH_ROWS,
                "workers": 1,
                "sparse_optimizer": {"name": rows, "lr": lr},
                "schedule": {"decay": "linear", "decay_steps": steps},
            },
            "eval": {"group_by": "user"},
        }
        run_job(job)
        scoring = Inference(f"{folder}/run", [f"{folder}/candidates.parquet"], 0, None)
        return float(scoring.evaluate()["recall@10"])


def pytorch(data: MovieLens, seed: int, rows: str, lr: float) -> float:
    """The same towers, start, loss and schedule. Its log Q comes from exact counts."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    users = torch.empty(data.users, WIDTH).uniform_(-0.01, 0.01).requires_grad_()
    films = torch.empty(data.items, WIDTH).uniform_(-0.01, 0.01).requires_grad_()
    layers = torch.nn.ModuleList([torch.nn.Linear(2 * WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)])
    for layer in layers:
        torch.nn.init.xavier_uniform_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    user, item, seen, train = map(torch.as_tensor, (data.user, data.item, data.seen, data.train))
    log_q = torch.bincount(item[train], minlength=data.items).log()

    def scores(batch: Any, items: Any) -> Any:
        known = (seen[batch] >= 0)[..., None]
        vectors = functional.embedding(seen[batch].clamp(min=0), films)
        history = (vectors * known).sum(1) / known.sum(1).clamp(min=1)
        queries = layers[0](torch.cat([functional.embedding(user[batch], users), history], 1))
        candidates = functional.normalize(layers[1](functional.embedding(items, films)))
        return functional.normalize(queries) / TEMPERATURE @ candidates.T

    on_rows = {"adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}[rows]
    optimizers = on_rows([users, films], lr), torch.optim.Adam(layers.parameters())
    steps = EPOCHS * -(-len(train) // BATCH_ROWS)
    decays = [torch.optim.lr_scheduler.LinearLR(one, 1.0, 0.1, steps) for one in optimizers]
    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train))].split(BATCH_ROWS):
            items = item[batch]
            duplicates = (items[:, None] == items).fill_diagonal_(False)
            logits = (scores(batch, items) - log_q[items]).masked_fill(duplicates, -torch.inf)
            functional.cross_entropy(logits, torch.arange(len(batch))).backward()
            for optimizer, decay in zip(optimizers, decays, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                decay.step()
    with torch.no_grad():
        return data.recall(scores(torch.as_tensor(data.held), torch.arange(data.items)))


def grid(optimizers: dict[str, list[float]]) -> list[tuple[str, float]]:
    return [(name, lr) for name, rates in optimizers.items() for lr in rates]


#: By side: the settings that --tune tries, and those that did best there.
TOWERS: dict[Callable[..., float], tuple[list[Any], Any]] = {
    ours: (
        grid({"rowwise_adagrad": [0.008, 0.02, 0.05], "adam": [0.0003, 0.001, 0.003]}),
        ("adam", 0.003),
    ),
    pytorch: (
        grid({"adagrad": [0.008, 0.02, 0.05], "adam": [0.0003, 0.001, 0.003]}),
        ("adam", 0.0003),
    ),
}


def summed_up(title: str, values: list[float]) -> float:
    mean = statistics.mean(values)
    error = statistics.stdev(values) / len(values) ** 0.5
    each = " ".join(f"{value:.4f}" for value in values)
    print(f"  {title}: {mean:.5f}, standard error {error:.5f}, of {each}", flush=True)
    return mean


def two_tower(folder: Path, seeds: range, tune: bool) -> Iterator[Figure]:
    data, means = MovieLens(folder, from_end=2 if tune else 1), {}
    for side, (tried, chosen) in TOWERS.items():
        for settings in tried if tune else [chosen]:
            recalls = [side(data, seed, *settings) for seed in seeds]
            means[side] = summed_up(f"{side.__name__} {settings}", recalls)
    if not tune:
        yield Figure("popularity, recall@10", popular := data.popularity())
        yield Figure("PyTorch, mean recall@10", means[pytorch])
        yield Figure("two_tower, mean recall@10", means[ours], max(means[pytorch], 1.5 * popular))


#: As TOWERS. The other settings are those of quality.py, for both.
EXPERTS: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "mmoe": (
        [
            {"hidden": hidden, "experts": experts}
            for hidden, experts in itertools.product([[64, 32], [64]], [4, 8])
        ],
        {"hidden": [64, 32], "experts": 8},
    ),
    "ple": (
        [
            {"hidden": hidden, "levels": levels}
            for hidden, levels in itertools.product([[64, 32], [64]], [1, 2])
        ],
        {"hidden": [64], "levels": 2},
    ),
}


def census_aucs(folder: Path, model: dict[str, Any], seed: int, tune: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        job = census_job(str(folder)) | {"output": output, "model": model, "seed": seed}
        report = run_job(job)["valid"]
        if not tune:
            report = Inference(output, [f"{folder}/census-income.test*"], 0, None).evaluate()
    return {label: own["auc"] for label, own in report["labels"].items()}


def ple(folder: Path, seeds: range, tune: bool) -> Iterator[Figure]:
    means: dict[tuple[str, str], float] = {}
    for name, (tried, chosen) in EXPERTS.items():
        for settings in tried if tune else [chosen]:
            runs = [census_aucs(folder, {"name": name} | settings, seed, tune) for seed in seeds]
            for label in runs[0]:
                aucs = [run[label] for run in runs]
                means[name, label] = summed_up(f"{name} {settings} {label}", aucs)
    for label in () if tune else runs[0]:
        yield Figure(f"mmoe, mean test AUC of {label}", means["mmoe", label])
        yield Figure(f"ple, mean test AUC of {label}", means["ple", label], means["mmoe", label])


def main() -> int:
    checks = {"two_tower": two_tower, "ple": ple}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--seeds", type=int, choices=range(2, 101), default=5, metavar="N")
    given = parser.parse_args()
    # The settings are chosen with other seeds than they are tested with.
    first = 101 if given.tune else 1
    figures = checks[given.check](given.folder, range(first, first + given.seeds), given.tune)
    return show(given.check, figures)


if __name__ == "__main__":
    sys.exit(main())
