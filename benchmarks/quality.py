"""The quality figures of docs/models.md. It prints them, and exits with 1 if one misses its bar.

    python benchmarks/quality.py CHECK [FOLDER] [KEY=VALUE ...]

frappe, final_mlp   FOLDER holds train.csv, valid.csv and test.csv, plain or packed
criteo              FOLDER holds the folder train and the file valid.tsv, plain or packed
census              FOLDER holds census-income.data and census-income.test, plain or packed
calibration         FOLDER holds the folders train and valid, as `slotrain synth` writes them
history             makes its own data
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotrain import run_job
from slotrain.trainer.serving.inference import Inference

CONFIGS = Path(__file__).parents[1] / "configs"
SEEDS = 1, 2, 3


class Figure(NamedTuple):
    name: str
    value: float
    least: float = 0.0
    most: float = 1.0


class Runs(NamedTuple):
    folder: str
    overrides: list[str]

    def measure(self, job: Any, *settings: str, test: str | None = None) -> dict[str, Any]:
        """Train, and return the measures on `test`, or else on the validation data."""
        with tempfile.TemporaryDirectory() as output:
            report = run_job(job, [f"output={output}", *settings, *self.overrides])["valid"]
            print(" ", *(s for s in settings if not s.startswith("data.")), "valid:", report)
            if test:
                report = Inference(output, [test], 0, None).evaluate()
                print("  test:", report)
        return dict(report)


def _frappe_auc(runs: Runs, *settings: str) -> float:
    data = f"data.train={runs.folder}/train.csv*", f"data.valid={runs.folder}/valid.csv*"
    job, test = CONFIGS / "frappe.yaml", f"{runs.folder}/test.csv*"
    return float(runs.measure(job, *data, *settings, test=test)["auc"])


def frappe(runs: Runs) -> Iterator[Figure]:
    aucs = [_frappe_auc(runs, f"seed={seed}") for seed in SEEDS]
    yield Figure("deepfm, mean test AUC", statistics.mean(aucs), least=0.983)


def final_mlp(runs: Runs) -> Iterator[Figure]:
    model = ["name=final_mlp", "embedding_dim=48", "hidden=[384]", "hidden_2=[96]", "heads=3"]
    model += "dropout=0.4", "context=[user]", "context_2=[item]", "gate_hidden=[96]"
    settings = [*(f"model.{key}" for key in model), "train.sparse_optimizer.lr=0.001"]
    aucs = [_frappe_auc(runs, *settings, f"seed={seed}") for seed in SEEDS]
    yield Figure("final_mlp, mean test AUC", statistics.mean(aucs), least=0.9868)


def criteo(runs: Runs) -> Iterator[Figure]:
    data = f"data.train={runs.folder}/train", f"data.valid={runs.folder}/valid.tsv*"
    aucs = [runs.measure(CONFIGS / "criteo.yaml", *data, f"seed={seed}")["auc"] for seed in SEEDS]
    yield Figure("median validation AUC", statistics.median(aucs), least=0.759)


def census_job(folder: str) -> dict[str, Any]:
    """Education (column 4), marital status (7) and the sampling weight (24) are no inputs."""
    numbers = 0, 5, 16, 17, 18, 30, 39
    codes = [column for column in range(41) if column not in (4, 7, 24)]
    slots: list[dict[str, Any]] = [
        {"name": "income", "kind": "label", "column": 41, "positive": "50000+."},
        {"name": "never_married", "kind": "label", "column": 7, "positive": "Never married"},
        *({"name": f"c{c}", "kind": "sparse", "column": c} for c in codes),
        *(
            {"name": f"n{c}", "kind": "dense", "column": c, "transform": "standardize"}
            for c in numbers
        ),
    ]
    train = f"{folder}/census-income.data*"
    return {
        "seed": 1,
        "data": {"format": "csv", "header": False, "slots": slots, "train": train, "valid": 0.1},
        "model": {"name": "mmoe", "hidden": [64, 32]},
        "train": {"epochs": 3, "workers": 1, "schedule": {"decay": "linear", "decay_steps": 1000}},
    }


def census(runs: Runs) -> Iterator[Figure]:
    job = census_job(runs.folder)
    labels = runs.measure(job, test=f"{runs.folder}/census-income.test*")["labels"]
    yield Figure("mmoe, test AUC of income", labels["income"]["auc"], least=0.949)
    yield Figure("mmoe, test AUC of never married", labels["never_married"]["auc"], least=0.992)


def history(runs: Runs) -> Iterator[Figure]:
    """200 items are of 50 kinds. A row's chance of a click is 0.9 if its history of 20 items has
    one of its target's kind, and 0.1 otherwise.
    """
    random, rows = np.random.default_rng(0), 100_000
    target, seen = random.integers(0, 200, (rows, 1)), random.integers(0, 200, (rows, 20))
    click = random.random(rows) < np.where((seen % 50 == target % 50).any(axis=1), 0.9, 0.1)
    slots = [
        {"name": "click", "kind": "label"},
        {"name": "item", "kind": "sparse"},
        {"name": "seen", "kind": "sparse", "table": "item", "max_len": 20, "target": "item"},
    ]
    with tempfile.NamedTemporaryFile() as file:
        np.savetxt(file.name, np.column_stack([click, target, seen]), "1 %d 1 %d 20" + " %d" * 20)
        job = {
            "seed": 1,
            "data": {"slots": slots, "train": file.name, "valid": 0.1},
            "model": {"hidden": [200, 80]},
            "train": {"epochs": 3, "batch_size": 256, "workers": 1},
        }
        dnn, din = (runs.measure(job, f"model.name={name}")["auc"] for name in ("dnn", "din"))
    yield Figure("dnn, validation AUC", dnn)
    yield Figure("din, validation AUC", din, least=dnn + 0.05)


def calibration(runs: Runs) -> Iterator[Figure]:
    data = f"data.train={runs.folder}/train", f"data.valid={runs.folder}/valid"
    job, test = CONFIGS / "local.yaml", f"{runs.folder}/valid"
    report = runs.measure(job, *data, "data.sample_negatives=0.1", test=test)
    yield Figure("calibration of the saved model", report["calibration"], least=0.9, most=1.1)


def main(name: str = "", *rest: str) -> int | str | None:
    checks = {f.__name__: f for f in (frappe, final_mlp, criteo, census, history, calibration)}
    folder, *overrides = ("", *rest) if name == "history" else rest or ("",)
    if name not in checks or not (folder or name == "history"):
        return __doc__
    return show(name, checks[name](Runs(folder, overrides)))


def show(name: str, figures: Iterator[Figure]) -> int:
    """Returns 1 if one misses its bar."""
    missed = False
    for label, value, least, most in figures:
        met = least <= value <= most
        print(f"{name}: {label}: {value:.4f}", "" if met else f"MISSED {least:.4f} to {most:.4f}")
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
