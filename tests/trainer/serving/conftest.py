import csv

import numpy as np
import pytest

from slotrain import run_job

SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "request", "kind": "id"},
    {"name": "price", "kind": "dense", "transform": "standardize"},
    {"name": "views", "kind": "dense", "transform": "log1p"},
    {"name": "place", "kind": "dense", "shape": 2, "separator": ";"},
    {"name": "band", "kind": "dense", "column": "price", "transform": "bucketize", "quantiles": 4},
    {"name": "hour", "kind": "dense", "column": "time", "transform": "hour_of_day"},
    {"name": "day", "kind": "dense", "column": "time", "transform": "weekday"},
    {"name": "city", "kind": "sparse"},
    {"name": "noise", "kind": "sparse"},
    {"name": "item", "kind": "sparse"},
    {"name": "tags", "kind": "sparse", "separator": "|", "pool": "mean", "max_len": 2}
    | {"keep": "first"},
    {"name": "seen", "kind": "sparse", "separator": "|", "table": "item", "max_len": 3}
    | {"target": "item"},
]
CITIES = ["Oslo", "São Paulo", "007", "7", "-3", ""]


class Shop:
    """Clicks that depend on the city and the price, in a CSV file with every kind of slot."""

    slots = SLOTS

    def __init__(self, folder):
        self.rows = self.draw(600, seed=1)
        self.train_file = self.write(folder / "train.csv", self.draw(2000, seed=0))
        self.file = self.write(folder / "valid.csv", self.rows)

    @staticmethod
    def draw(count, seed):
        random, rows = np.random.default_rng(seed), []
        for number in range(count):
            city, price = random.integers(len(CITIES)), round(random.normal(20, 5), 2)
            click = 3 * (city % 2) - 1.5 + (price - 20) / 10 > random.logistic()
            rows.append(
                {
                    "click": int(click),
                    "request": f"r{number}",
                    "price": price if number % 17 else "",
                    "views": random.integers(-1, 99),
                    "place": ";".join(map(str, random.random(2).round(2))),
                    "time": 1_700_000_000 + random.integers(10**6),
                    "city": CITIES[city],
                    "noise": 2**63 + int(random.integers(5)),
                    "item": random.integers(20 + 5 * seed),
                    "tags": "|".join(random.choice(["a", "b", "c"], number % 4)),
                    "seen": "|".join(map(str, random.integers(0, 20, number % 6))),
                }
            )
        return [{name: str(value) for name, value in row.items()} for row in rows]

    @staticmethod
    def write(path, rows):
        with path.open("w", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        return str(path)

    def train(self, output, *overrides, slots=SLOTS):
        data = {"format": "csv", "train": self.train_file, "valid": self.file, "slots": slots}
        train = {"batch_size": 64, "workers": 1, "optimizer": {"lr": 0.02}}
        job = {"data": data, "model": {"name": "dnn", "hidden": [16]}, "train": train}
        run_job(job | {"output": str(output)}, overrides)
        return output

    def scores(self, model, file=None):
        """What `slotrain predict` gives: [rows, columns]."""
        from slotrain.trainer.serving.inference import Inference

        runs = Inference(str(model), [file or self.file], 0, None).predict()
        return np.vstack(
            [np.transpose([v for k, v in run.items() if k.startswith("score")]) for run in runs]
        )


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return Shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def model(shop, tmp_path_factory):
    return shop.train(tmp_path_factory.mktemp("run"), "checkpoint.every_steps=20") / "model"


@pytest.fixture(scope="session")
def published(shop, tmp_path_factory):
    """A full model and its three deltas, between which keys come, go and come back."""
    folder = tmp_path_factory.mktemp("follow")
    for day in range(4):
        (folder / f"days/{day}").mkdir(parents=True)
        rows = shop.draw(400, seed=day)
        for row in rows:
            row["item"] = str(int(row["item"]) % 12 + 12 * (day % 2))
            row["seen"] = row["item"]
        shop.write(folder / f"days/{day}/part.csv", rows)
        (folder / f"days/{day}/_SUCCESS").touch()
    settings = [f"data.train={folder / 'days'}", "data.valid=null", "follow.idle_minutes=0"]
    shop.train(folder / "run", *settings, "tables.max_unseen_steps=3", "tables.sweep_every_steps=1")
    return sorted((folder / "run/published").iterdir(), key=lambda path: path.name[-6:])
