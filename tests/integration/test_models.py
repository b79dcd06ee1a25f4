"""Every model, from a job to its predictions, on one machine and on a cluster."""

import csv
from pathlib import Path

import numpy as np
import pytest

from slotrain import run_job
from slotrain.trainer.serving.inference import Inference
from slotrain.trainer.serving.score_file import write_scores
from tests.support.models import GENERAL, ranking_job

CONFIGS = Path(__file__).parents[2] / "configs"
SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "buy", "kind": "label", "loss_weight": 0.5},
    {"name": "price", "kind": "dense"},
    {"name": "user", "kind": "sparse"},
    {"name": "item", "kind": "sparse"},
    {"name": "seen", "kind": "sparse", "separator": "|", "table": "item"}
    | {"max_len": 3, "target": "item"},
]


def write_csv(path, **columns):
    with path.open("w") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return str(path)


def auc(labels, scores):
    return np.sign(scores[labels == 1, None] - scores[labels == 0]).mean() / 2 + 0.5


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    random, rows = np.random.default_rng(0), 3000
    user, item = random.integers(0, 20, (2, rows))
    price = random.normal(size=rows).round(2)
    columns = {
        "click": (user % 3 + item % 2 + random.normal(0, 0.5, rows) > 1.5).astype(int),
        "buy": (item % 3 - price + random.normal(0, 0.5, rows) > 1).astype(int),
        "price": price,
        "user": user,
        "item": item,
        "seen": ["|".join(map(str, random.integers(0, 20, row % 5))) for row in range(rows)],
    }
    folder = tmp_path_factory.mktemp("shop")
    train = write_csv(folder / "train.csv", **{k: v[500:] for k, v in columns.items()})
    valid = write_csv(folder / "valid.csv", **{k: v[:500] for k, v in columns.items()})
    return {"format": "csv", "train": train, "valid": valid, "slots": SLOTS}


def check_model(name, data, output, cluster):
    model = {"name": name, "hidden": [32, 16]}
    if name not in ("lr", "fm"):
        model |= {"batch_norm": True, "dropout": 0.1}
    train = {"epochs": 3, "batch_size": 64, "workers": 2, "optimizer": {"lr": 0.02}}
    job = {"output": str(output), "data": data, "model": model, "train": train, "cluster": cluster}
    reported = run_job(job)["valid"]["labels"]
    inference = Inference(str(output / "model"), [data["valid"]], 0, None)
    write_scores(inference.predict(), str(output / "scores.csv"), inference.paths)
    scores = np.genfromtxt(output / "scores.csv", delimiter=",", names=True)
    actual = np.genfromtxt(data["valid"], delimiter=",", names=True)
    for label in "click", "buy":
        assert reported[label]["auc"] > 0.8
        predicted = auc(actual[label], scores[f"score_{label}"])
        assert predicted == pytest.approx(reported[label]["auc"], abs=1e-4)
    return scores


@pytest.mark.parametrize("name", [*GENERAL, "esmm"])
def test_a_model_trains_saves_and_predicts(name, shop, tmp_path):
    check_model(name, shop, tmp_path, None)


# Each job starts its actors anew, so all but one wait for the long run.
@pytest.mark.parametrize(
    "name", [n if n == "din" else pytest.param(n, marks=pytest.mark.long) for n in GENERAL]
)
def test_a_cluster_gives_the_same_scores(name, shop, tmp_path, ray_cluster):
    remote = check_model(name, shop, tmp_path / "cluster", {"servers": 1, "readers": 1})
    assert np.array_equal(remote, check_model(name, shop, tmp_path / "local", None))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "workers"), [("two_tower", 1), ("two_tower", 3), ("esmm", 3), ("bst", 3)]
)
def test_any_servers_give_the_local_ranking_model(name, workers, tmp_path, ray_cluster):
    job, files = ranking_job(name, tmp_path), []
    for cluster in "null", f"{{servers: 2, worker_processes: {min(workers, 2)}}}":
        run_job(job, [f"train.workers={workers}", f"cluster={cluster}"], fresh=True)
        saved = (tmp_path / "run/model").rglob("*.safetensors")
        files.append({file: file.read_bytes() for file in saved})
    assert len(files[0]) >= 3 and files[0] == files[1]


@pytest.mark.parametrize("cluster", [False, pytest.param(True, marks=pytest.mark.long)])
def test_two_towers_learn_from_clicks_alone(cluster, tmp_path, request):
    random = np.random.default_rng(0)
    user, item = random.integers(0, 40, (2, 20_000))
    click = (user % 4 == item % 4).astype(int)
    data = write_csv(tmp_path / "clicks.csv", click=click, user=user, item=item)
    overrides = [f"data.train={data}", f"output={tmp_path / 'run'}"]
    if cluster:
        request.getfixturevalue("ray_cluster")
        overrides.append("cluster.servers=1")
    assert run_job(CONFIGS / "two_tower.yaml", overrides)["valid"]["gauc"] > 0.99


@pytest.mark.parametrize("name", ["frappe", "criteo"])
def test_a_tuned_job_runs_on_files_of_its_layout(name, tmp_path):
    random = np.random.default_rng(0)
    rows = random.integers(0, 30, (3000, 11 if name == "frappe" else 40))
    rows[:, 0] = rows[:, -1] % 2
    header = "label,user,item,daytime,weekday,isweekend,homework,cost,weather,country,city"
    options = {"delimiter": ",", "header": header} if name == "frappe" else {"delimiter": "\t"}
    np.savetxt(tmp_path / "rows", rows, "%d", comments="", **options)
    overrides = [f"data.train={tmp_path / 'rows'}", "data.valid=0.2", f"output={tmp_path / 'run'}"]
    summary = run_job(
        CONFIGS / f"{name}.yaml", [*overrides, "train.epochs=1", "train.batch_size=64"]
    )
    assert summary["valid"]["auc"] > 0.9
