"""What the tests of all built-in models share."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slotrain import nn
from slotrain.trainer.models import NAMES

#: Those that score every label of any slots, with no argument. The others have tests of their own.
GENERAL = tuple(name for name in NAMES if name not in ("esmm", "two_tower"))
RANKING = "bst", "esmm", "ple", "two_tower", "wukong"


def one_tensor(result):
    """Of what a model returns: its own loss, or else the logits of `click` or of all labels."""
    if isinstance(result, nn.Output):
        return result.loss
    return result["click"] if isinstance(result, dict) else result


def ranking_job(name, folder, rows=641):
    """Histories with floats. The second step's are all empty, and the last step has one row."""
    random = np.random.default_rng(0)
    (user, item), lengths = random.integers(0, 20, (2, rows)), random.integers(0, 5, rows)
    lengths[64:128] = 0
    click = random.random(rows) < 0.2 + 0.5 * (item % 2)
    columns = {"click": click * 1, "buy": click * random.integers(0, 2, rows)}
    columns |= {"user": user, "item": item, "price": random.random(rows)}
    columns["seen"] = [random.integers(0, 20, length) for length in lengths]
    columns["dwell"] = [random.exponential(9, length) for length in lengths]
    pq.write_table(pa.table(columns), file := str(folder / "rows.parquet"))
    kinds = {"click": "label", "buy": "label", "price": "dense", "user": "sparse", "item": "sparse"}
    slots = [{"name": own, "kind": kind} for own, kind in kinds.items()]
    history = {"table": "item", "max_len": 3, "target": "item", "floats": ["dwell"]}
    slots.append({"name": "seen", "kind": "sparse"} | history)
    model = {"name": name, "embedding_dim": 4, "hidden": [8]}
    if name == "two_tower":
        model |= {"user": ["user", "seen"], "item": ["item", "price"]}
    if name == "wukong":
        model |= {"fm_vectors": 2, "linear_vectors": 2, "rank": 2, "fm_hidden": [8]}
    return {
        "output": str(folder / "run"),
        "data": {"format": "parquet", "train": file, "valid": file, "slots": slots}
        | {"shuffle": False},
        "model": model,
        "train": {"batch_size": 64, "optimizer": {"lr": 0.01}},
        "eval": {"group_by": "user"},
    }
