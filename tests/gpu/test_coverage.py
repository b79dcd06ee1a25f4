"""A new op or slot setting fails these tests until a GPU test uses it."""

import dataclasses
import importlib
import pkgutil
import typing

import numpy as np
import pytest

from slotrain import InputError, Trainer, run_job
from slotrain.dataset.slots import Slot
from slotrain.trainer import ops
from slotrain.trainer.cuda.network import kernel_source
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import KERNELS
from slotrain.trainer.graph.plan import Plan
from tests.gpu import test_ops
from tests.gpu.test_jobs import assert_alike
from tests.support.ops import traced

SLOTS = [
    {"name": "click", "kind": "label", "positive": "yes", "negative": "no", "loss_weight": 2},
    {"name": "dear", "kind": "label", "column": "spend", "threshold": 5},
    {"name": "spend", "kind": "label", "continuous": True, "transform": "log1p"},
    {"name": "sort", "kind": "label", "classes": 3},
    {"name": "importance", "kind": "weight"},
    {"name": "row", "kind": "id"},
    {"name": "note", "kind": "skip"},
    {"name": "pair", "kind": "dense", "shape": 2, "separator": "|", "transform": "signed_log1p"},
    {"name": "price", "kind": "dense", "transform": "standardize", "mean": 1, "std": 2, "clip": 3},
    {"name": "band", "kind": "dense", "column": "price", "transform": "bucketize", "bounds": [1]},
    {"name": "half", "kind": "dense", "column": "price", "transform": "bucketize", "quantiles": 2},
    {"name": "hour", "kind": "sparse", "column": "time", "transform": "hour_of_day"}
    | {"time_format": "%d.%m.%Y %H"},
    {"name": "day", "kind": "sparse", "column": "time", "transform": "weekday"}
    | {"time_format": "%d.%m.%Y %H"},
    {"name": "user", "kind": "sparse", "embedding_dim": 5, "dtype": "int64"},
    {"name": "item", "kind": "sparse"},
    {"name": "both", "kind": "sparse", "cross": ["user", "item"]},
    {"name": "tags", "kind": "sparse", "separator": "|", "pool": "mean", "weights": "counts"},
    {"name": "seen", "kind": "sparse", "separator": "|", "table": "item", "target": "item"}
    | {"max_len": 2, "keep": "first", "floats": ["dwell"]},
]


def test_the_pieces_use_every_op_and_every_kernel():
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    graphs = [traced(function, test_ops.LAYOUT) for function in test_ops.PIECES.values()]
    plans = [Plan(graph, test_ops.LAYOUT, [out], training=True) for graph, out in graphs]
    own = {op for op in Op.registry.values() if op.__module__.startswith("slotrain.")}
    assert own == {type(plan.graph.nodes[node].op) for plan in plans for node in plan.values}
    used = {call.kernel.name for plan in plans for call in plan.calls}
    # The last is for serving alone, and the others have tests of their own.
    assert set(KERNELS) - used == {"adam", "sgd", "clip", "matmul_bf16", "matmul_packed"}


def test_an_op_without_a_kernel_is_refused_by_name(stand_in, monkeypatch):
    source = kernel_source().replace("\nKERNEL(fm_gradient", "\nKERNEL(another")
    monkeypatch.setattr("slotrain.trainer.worker.gpu.kernel_source", lambda: source)
    with pytest.raises(InputError, match=r"gradient of fm cannot run on a GPU.* fm_gradient"):
        Trainer("deepfm", [Slot("click", "label"), Slot("user", "sparse")], places="gpu")


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return set(typing.get_args(hint))
    return set().union(*map(choices, typing.get_args(hint)))


def test_the_job_below_has_every_slot_setting_and_every_choice():
    for field in dataclasses.fields(Slot):
        given = [slot[field.name] for slot in SLOTS if field.name in slot]
        assert given, field.name
        assert all(one in [field.default, *given] for one in choices(field.type)), field.name


@pytest.mark.parametrize("tables", [{}, {"admit_after": 2}])
def test_every_slot_setting_trains_as_on_the_cpu(gpu, tmp_path, tables):
    random, lines = np.random.default_rng(0), []
    for row in range(70):
        a, b, c = random.integers(0, 9, 3)
        keys = "|".join(map(str, random.integers(0, 9, a % 4)))
        numbers = "|".join(map(str, random.random(a % 4)))
        cells = {"click": "yes" if b % 2 else "no", "spend": c, "sort": a % 3, "importance": 1 + b}
        cells |= {
            "row": row,
            "note": "-",
            "pair": f"{a}|-{b}",
            "price": c / 2,
            "user": a,
            "item": b,
        }
        cells |= {"time": f"1{a}.03.2024 1{c}", "tags": keys, "counts": numbers}
        cells |= {"seen": keys, "dwell": numbers}
        lines.append(",".join(map(str, cells.values())))
    (file := tmp_path / "rows.csv").write_text("\n".join([",".join(cells), *lines]))
    job = {
        "data": {"format": "csv", "train": str(file), "valid": str(file), "slots": SLOTS},
        "model": {"name": "bst", "embedding_dim": 4, "hidden": [8]},
        "train": {"batch_size": 16, "workers": 1, "optimizer": {"lr": 0.01}},
        "tables": tables,
    }
    runs = (
        run_job(job, [f"output={tmp_path / on}", f"train.device={on}"]) for on in ("gpu", "cpu")
    )
    assert_alike(*runs, 1e-4)
