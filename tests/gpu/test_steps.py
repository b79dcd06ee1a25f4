"""Whole steps on a GPU, with the tables there and on the host, against those of the CPU."""

import dataclasses
import re
import sys

import numpy as np
import pytest

from slotrain import InputError, SlotrainError, Trainer, nn
from slotrain._native.cuda.device import source_of
from slotrain.dataset import DataLoader, Slot
from slotrain.dataset.slots import Layout
from slotrain.pserver.cuda.tables import TABLE_KERNELS
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.pserver.rpc.server import Server
from slotrain.pserver.store import Keys, Pull, Push, PushId
from slotrain.pserver.table.records import LAST_STEP, SHOWS, HashRange
from slotrain.trainer.cpu.staging import StagedBatch
from tests.gpu.stand_in import MODULES, CUDARuntimeError, StandIn
from tests.support.ops import random_batch
from tests.trainer import test_stepping as on_cpu

SLOTS = [
    Slot("click", "label"),
    Slot("price", "dense", 3),
    Slot("user", "sparse"),
    Slot("unused", "sparse"),
    Slot("item", "sparse"),
    Slot("seen", "sparse", table="item", pool="mean", weights="counts"),
]


def model(x):
    deep = nn.concat(x.embed("e", 3, ["user", "item", "seen"]).flatten(), x.dense)
    return nn.fc(nn.fc(deep, 8, "relu"), 1) + x.embed("wide", 1, ["item"]).flatten()


def batches(trainer):
    """They grow and shrink, bring new keys, and come with offsets, as views, and without."""
    random, layout = np.random.default_rng(0), trainer._layout
    for step, rows in enumerate([5, 40, 3, 300, 9, 20]):
        batch = random_batch(layout, rows + 2, random)
        keys = random.integers(0, 10 + 30 * step, len(batch.keys) + 4 * batch.rows)
        keys = (keys - 2).astype(np.uint64)  # 0 and the largest are keys like any other
        weights = random.uniform(-1, 2, len(keys)).astype(np.float32)
        if step % 2:
            batch = dataclasses.replace(batch, keys=keys, offsets=None)
        yield dataclasses.replace(batch, keys=keys, key_weights=weights).slice(2, rows + 2)


def trained(places, function=model, **options):
    trainer = Trainer(function, SLOTS, {"lr": 0.01, "clip_norm": 0.5}, places, **options)
    return trainer, [trainer.step(batch)["loss"] for batch in batches(trainer)]


def rows_of(trainer):
    """Every table's records."""
    tables = getattr(trainer._tables, "tables", None)
    numbers = range(len(trainer._graph.tables))
    if tables is None:
        return [
            trainer._tables._partition.tables.export(n, False, HashRange(0, 0)) for n in numbers
        ]
    return [tables.export(number) for number in numbers]


def assert_same_model(actual, expected, tolerance=2e-5):
    for name, value in expected.get_parameters().items():
        np.testing.assert_allclose(actual.get_parameters()[name], value, tolerance, tolerance)
    for one, other in zip(rows_of(actual), rows_of(expected), strict=True):
        assert len(other.hashes) and np.array_equal(one.hashes, other.hashes)
        assert np.array_equal(one.cells[:, LAST_STEP], other.cells[:, LAST_STEP])
        floats = (records.cells[:, SHOWS:].view(np.float32) for records in (one, other))
        np.testing.assert_allclose(*floats, tolerance, tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_with_the_tables_on_the_device(gpu, name):
    own = {"beta": 0.1, "l1": 1e-3} if name == "ftrl" else {} if name == "sgd" else {"eps": 1e-3}
    options = {"sparse_optimizer": {"name": name, "l2": 0.01, **own}, "seed": 7}
    options["schedule"] = {"warmup_steps": 4}
    (actual, losses), (expected, expected_losses) = (trained(p, **options) for p in ("gpu", "cpu"))
    assert actual._tables.tables is not None
    np.testing.assert_allclose(losses, expected_losses, 1e-5)
    assert_same_model(actual, expected)
    rows = {"price": np.ones((3, 3)), "user": [[1], [10**9], []], "unused": [[], [], []]}
    rows |= {"item": [[2], [3], [10**9]], "seen": [[2, 4], [], [5]]}
    rows["seen.weights"] = [[0.5, -1], [], [3]]
    np.testing.assert_allclose(actual.infer(rows)["score"], expected.infer(rows)["score"], 1e-4)
    counts = ([stats[:4] for stats in one._tables.stats().values()] for one in (actual, expected))
    assert next(counts) == next(counts)


@pytest.mark.parametrize("places", [["gpu:0", "gpu:0"], ["cpu", "gpu:0"]])
def test_workers_that_share_tables_on_the_host(gpu, places):
    assert_same_model(trained(places)[0], trained(["cpu", "cpu"])[0])


def test_with_tables_on_a_server_the_device_finds_the_keys(gpu, monkeypatch):
    rows = {"price": np.ones((2, 3)), "user": [[1], [2]], "unused": [[], []], "item": [[2], [3]]}
    rows |= {"seen": [[2, 4], []], "seen.weights": [[0.5, -1], []]}
    expected, expected_losses = trained("cpu")
    with Server() as server:
        trainer = Trainer(
            model, SLOTS, {"lr": 0.01, "clip_norm": 0.5}, "gpu", servers=[server.address]
        )
        with monkeypatch.context() as patch:
            patch.delattr(StagedBatch, "load")
            losses = [trainer.step(batch)["loss"] for batch in batches(trainer)]
        np.testing.assert_allclose(losses, expected_losses, 1e-5)
        np.testing.assert_allclose(
            trainer.infer(rows)["score"], expected.infer(rows)["score"], 1e-4
        )


def test_a_model_with_no_table(gpu):
    actual, expected = (trained(place, lambda x: nn.fc(x.dense, 1))[0] for place in ("gpu", "cpu"))
    assert_same_model(actual, expected)


def test_a_rerun_is_bit_identical(gpu):
    # The stand-in runs the threads of each launch in another order.
    assert_same_model(trained("gpu")[0], trained("gpu")[0], tolerance=0)


def test_steps_launch_every_kernel_of_the_tables(stand_in):
    trained("gpu")
    names = {*re.findall(r"^KERNEL\((\w+)", source_of([TABLE_KERNELS]), re.MULTILINE), "place_keys"}
    assert len(names) > 3 and names <= stand_in.launched


def test_a_push_from_the_host_finds_the_devices_rows(gpu):
    rows = []
    for place in "gpu", "cpu":
        store = trained(place)[0]._tables.connect()
        keys = Keys(np.array([1, 10**9], np.uint64), np.array([0, 2, 2, 2]))
        ones, pull = np.ones(6, np.float32), Pull(keys, np.zeros(6, np.float32), training=True)
        assert store.exchange(None, pull).wait().missing == 1
        rows.append(pull.rows.copy())
        store.exchange(Push(PushId(0, 6, 0), keys, ones, ones[:2], ones[:2]), pull).wait()
        rows.append(pull.rows)
    np.testing.assert_allclose(rows[:2], rows[2:], 1e-4, 1e-6)


def test_a_step_that_is_not_finite_changes_nothing(gpu):
    trainer, expected = Trainer(model, SLOTS, places="gpu"), Trainer(model, SLOTS, places="gpu")
    for batch in batches(trainer):
        with pytest.raises(SlotrainError, match=r"not finite at step .* the input price"):
            trainer.step(dataclasses.replace(batch, dense=batch.dense * np.float32("inf")))
        trainer.step(batch)
        expected.step(batch)
    assert_same_model(trainer, expected, tolerance=0)


def test_tables_that_outgrow_the_device_go_on_in_host_memory(stand_in, caplog):
    trainer, expected = (Trainer(model, SLOTS, places=place) for place in ("gpu", "cpu"))
    first = next(batches(trainer))
    for step in range(60):
        batch = dataclasses.replace(first, keys=first.keys + np.uint64(100 * step))
        if step == 2:
            stand_in.limit_bytes = stand_in.used_bytes + 40_000
        if step == 3:
            assert trainer._tables.tables is not None
        trainer.step(batch)
        expected.step(batch)
    assert "in host memory from here on, since gpu:0 is full" in caplog.text
    assert_same_model(trainer, expected, 1e-3)


def test_a_graph_gets_the_memory_that_the_pool_has_kept(stand_in):
    trainer = Trainer(model, SLOTS, places="gpu")
    stand_in.graph_bytes, stand_in.limit_bytes = 2 << 20, stand_in.used_bytes + (4 << 20)
    trainer._tables.device.zeros(3 << 20)  # As the former home of a table that has grown.
    trainer.step(next(batches(trainer)))
    assert trainer._tables.tables is not None


def test_running_out_of_memory_names_the_settings(stand_in):
    trainer = Trainer(model, SLOTS, places="gpu")
    stand_in.limit_bytes = stand_in.used_bytes + 20_000
    with pytest.raises(SlotrainError, match=r"gpu:0 is out of memory .* train\.batch_size"):
        trainer.step(random_batch(trainer._layout, 5000, np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("call", "status", "kind", "message"),
    [
        ("_Stream.__init__", 2, SlotrainError, "gpu:0 is out of memory"),
        ("_Stream.end_capture", 2, SlotrainError, "gpu:0 is out of memory"),
        ("StandIn.empty_pinned", 2, SlotrainError, r"the host cannot pin .* train\.batch_size"),
        ("_Stream.end_capture", 999, SlotrainError, "the capture of a graph .*cudaErrorUnknown"),
    ],
)
def test_memory_that_runs_out_past_the_pool(stand_in, monkeypatch, call, status, kind, message):
    def fail(owner, *_, **__):
        owner.captured = None  # A capture ends even so.
        raise CUDARuntimeError(status)

    monkeypatch.setattr(f"tests.gpu.stand_in.{call}", fail)
    with pytest.raises(kind, match=message):
        trained("gpu")


@pytest.mark.parametrize(
    ("machine", "place", "message"),
    [
        (None, "gpu", r"needs CuPy.*`gpu` extra"),
        (StandIn(gpus=0), "gpu", "finds no GPU .*cudaErrorNoDevice.*nvidia-smi"),
        (StandIn(gpus=2), "gpu:2", "there is no gpu:2; the last is gpu:1"),
        (StandIn(capability="75"), "gpu", "capability 7.5, and slotrain needs 8.0"),
    ],
)
def test_a_missing_gpu_is_explained(monkeypatch, machine, place, message):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, machine)
    with pytest.raises(InputError, match=message):
        Trainer(model, SLOTS, places=place)


def test_a_loader_delivers_cupy_arrays_to_gpu_places(gpu):
    batch = random_batch(Layout(SLOTS), 4, np.random.default_rng(0))
    loader = DataLoader.from_generator(SLOTS)
    loader.set_batch_generator(lambda: [{name: batch[name] for name in batch}] * 2, ["gpu", "cpu"])
    ((there, here),) = loader
    assert np.array_equal(here["price"], batch["price"])
    assert np.array_equal(there["price"].get(), batch["price"])
    for actual, expected in zip(there["seen"], batch["seen"], strict=True):
        assert actual.device.id == 0 and np.array_equal(actual.get(), expected)


@pytest.mark.parametrize("from_shapes", [False, True])
def test_a_classifier_fed_by_py_reader(gpu, from_shapes):
    on_cpu.test_a_classifier_fed_by_py_reader(["gpu:0"], True, from_shapes, pushed=from_shapes)


@pytest.mark.parametrize("iterable", [False, True])
def test_training_from_a_generator_through_early_resets(gpu, iterable):
    on_cpu.test_training_through_early_resets(iterable, ["gpu:0"])


def test_large_weights_do_not_overflow_the_sums_of_gradients(gpu):
    trainers = [Trainer(model, SLOTS, places=place) for place in ("gpu", "cpu")]
    batch = next(batches(trainers[0]))
    for trainer in trainers:
        trainer.step(dataclasses.replace(batch, key_weights=batch.key_weights * np.float32(1e6)))
    assert_same_model(*trainers, 1e-3)
