"""A small job whose label only pretrained vectors can tell, and a look at what it saves."""

import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slotrain._storage import Folder
from slotrain.dataset.formats.convert import key_of_text
from slotrain.pserver.snapshots.manifest import Manifest
from slotrain.pserver.snapshots.saved_tables import SavedTables

WIDTH, ITEMS = 4, 400
TABLE = "embedding/item"
OWN = f"tables.by_name.{TABLE}"
FROZEN = f"{OWN}.frozen=true"
#: Words and numbers, as the key rule has both.
NAMES = [f"item {n}" if n % 2 else str(n - 100) for n in range(ITEMS)]
VECTORS = np.random.default_rng(0).normal(size=(ITEMS, WIDTH)).astype(np.float32)


def write_vectors(path, **columns):
    pq.write_table(pa.table(columns or {"item": NAMES, "vector": list(VECTORS)}), path)
    return path


def write_rows(path, items):
    """One item in ten has no vector."""
    with path.open("w") as file:
        csv.writer(file).writerow(["y", "z", "item", "site"])
        for row, n in enumerate(items):
            item = NAMES[n] if row % 10 else f"new {n}"
            csv.writer(file).writerow([*(VECTORS[n, :2] > 0).astype(int), item, row % 7])


def vector_job(folder):
    """No item of the validation rows is in training."""
    write_rows(folder / "train.csv", np.random.default_rng(1).integers(300, size=1500))
    write_rows(folder / "valid.csv", range(300, ITEMS))
    slots = [{"name": "y", "kind": "label"}, {"name": "z", "kind": "skip"}]
    slots += [{"name": name, "kind": "sparse"} for name in ("item", "site")]
    data = {"train": folder / "train.csv", "valid": folder / "valid.csv", "slots": slots}
    return {
        "output": folder / "run",
        "data": data | {"format": "csv"},
        "model": {"embedding_dim": WIDTH, "hidden": [8]},
        "train": {"batch_size": 50, "workers": 2, "optimizer": {"lr": 0.02}},
        "tables": {"by_name": {TABLE: {"init_from": write_vectors(folder / "vectors.parquet")}}},
    }


def given_rows(vectors=VECTORS):
    return {key_of_text(name): row.tolist() for name, row in zip(NAMES, vectors, strict=True)}


def rows_of(model, table=TABLE):
    tables = SavedTables(model / "tables")
    pieces = tables.rows([saved.name for saved in tables.tables].index(table))
    return {
        key: row for own in pieces for key, row in zip(*map(np.ndarray.tolist, own), strict=True)
    }


def saved_table(model, table=TABLE):
    return next(own for own in Manifest.read(Folder(model / "tables")).tables if own.name == table)


def tensors_of(model):
    return {path.relative_to(model): path.read_bytes() for path in model.rglob("*.safetensors")}
