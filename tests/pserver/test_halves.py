"""Rows in 16 bits, against NumPy's float16 and against the same tables in float32."""

import json

import numpy as np
import pytest

from slotrain._storage import Folder
from slotrain.pserver import EmbeddedParameters
from slotrain.pserver.faults import BadRequestError
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.snapshots.shrinking import shrink
from slotrain.pserver.table.records import WEIGHTS, HashRange

HALF = {"precision": "fp16"}
PLAIN_SGD = HALF | {"optimizer": {"name": "sgd", "lr": 1}, "init_range": 0}
FINITE = (lambda every: every[np.isfinite(every)])(np.arange(2**16, dtype="u2").view("f2"))


def after_one_step(kit, values, width=1, step=0, seed=0):
    """What is stored for these float32 values, each the result of a row's first update."""
    config, keys = kit.config(width, settings=PLAIN_SGD, seed=seed), np.arange(len(values) // width)
    with EmbeddedParameters(config) as parameters:
        store = parameters.connect()
        for earlier in range(step):
            store.exchange(kit.push(config, earlier, []), None)
        push = kit.push(config, step, keys)
        push.gradients[:] = -np.asarray(values)
        store.exchange(push, None)
        return kit.rows(store, config, keys)


@pytest.mark.parametrize("width", [1, 2, 31, 64])
def test_every_float16_is_kept_exactly(kit, width):
    assert (after_one_step(kit, FINITE, width) == FINITE).all()


def test_a_number_becomes_one_of_its_two_neighbours(kit):
    random = np.random.default_rng(0)
    values = (random.normal(size=70_000) * 2.0 ** random.uniform(-30, 13, 70_000)).astype("f4")
    stored, sorted_ = after_one_step(kit, values, 7), np.sort(FINITE.astype("f4"))
    below = sorted_[sorted_.searchsorted(values, "right") - 1]
    above = sorted_[sorted_.searchsorted(values)]
    assert ((stored == below) | (stored == above)).all()


@pytest.mark.parametrize(
    ("low", "gap"), [(1, 2**-10), (-3, -(2**-9)), (0, 2**-24), (2**-14, -(2**-24))]
)
@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
def test_rounding_is_unbiased_and_independent(kit, low, gap, share):
    stored = after_one_step(kit, np.full(400_000, low + share * gap), 16)
    went = ((stored - low) / gap).reshape(-1, 16)
    assert abs(went.mean() - share) < 4 * (share / went.size) ** 0.5
    assert np.abs(np.corrcoef(went.T) - np.eye(16)).max() < 0.03


def test_the_draw_follows_the_seed_and_the_step(kit):
    values = np.full(4000, 1 + 2**-11)
    first = after_one_step(kit, values, 8)
    assert (after_one_step(kit, values, 8) == first).all()
    for other in {"step": 1}, {"seed": 1}:
        assert 0.45 < (after_one_step(kit, values, 8, **other) == first).mean() < 0.55


def test_a_weight_stops_at_the_largest_float16(kit):
    assert after_one_step(kit, [65505, -1e30]).tolist() == [65504, -65504]


@pytest.mark.parametrize("width", [1, 8, 19])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_follows_its_float32_twin(kit, open_parameters, name, width):
    """The gradients are as small as real ones, whose squares float16 would lose."""
    keys, cells = np.arange(200), []
    for precision in "fp32", "fp16":
        optimizer = {"name": name, "lr": 1e4 if name == "sgd" else 0.05}
        config = kit.config(width, settings={"optimizer": optimizer, "precision": precision})
        store = (parameters := open_parameters(config)).connect()
        for step in range(20):
            push = kit.push(config, step, keys, seed=step)
            push.gradients *= 1e-5
            store.exchange(push, None)
        records = parameters._partition.tables.export(0, False, HashRange(0, 0))
        cells.append(records.cells)
    assert (cells[0][:, :WEIGHTS] == cells[1][:, :WEIGHTS]).all()
    full, half = (own[:, WEIGHTS:].view(np.float32).astype(float) for own in cells)
    errors = np.linalg.norm(full - half, axis=0) / np.linalg.norm(full, axis=0)
    assert errors.max() < 0.02 and errors[:width].min() > 0


@pytest.mark.parametrize(
    "own", [{"name": "adagrad"}, {"name": "ftrl"}, {"name": "ftrl", "l1": 0.1}]
)
def test_a_frequent_key_settles(kit, open_parameters, own):
    """Noisy gradients pull 64 weights towards 1. Rounding must add little to that noise."""
    distances = []
    for precision in "fp32", "fp16":
        config = kit.config(64, settings={"optimizer": own | {"lr": 0.2}, "precision": precision})
        store, pull = open_parameters(config).connect(), kit.pull(config, [1], training=True)
        store.exchange(None, pull)
        for step, noise in enumerate(np.random.default_rng(0).normal(size=(10_000, 64))):
            push = kit.push(config, step, [1])
            push.gradients[:] = pull.rows - 1 + noise
            store.exchange(push, pull)
        distances.append(np.sqrt(np.mean((pull.rows - 1) ** 2)))
    assert distances[1] < 1.25 * distances[0] < 0.06


def test_a_first_value_is_pulled_as_it_will_be_stored(kit, open_parameters):
    keys, pulled = np.arange(100), {}
    for precision in "fp32", "fp16":
        config = kit.config(11, settings={"precision": precision, "optimizer": {"lr": 0}})
        store = open_parameters(config).connect()
        pulled[precision] = kit.rows(store, config, keys, training=True)
    store.exchange(kit.push(config, 0, keys), None)
    assert (kit.rows(store, config, keys) == pulled["fp16"]).all()
    np.testing.assert_allclose(pulled["fp16"], pulled["fp32"], 2**-11, 2**-25)


@pytest.mark.parametrize(
    ("name", "size"), [("rowwise_adagrad", 16 + 20 + 4), ("adam", 16 + 20 + 36)]
)
def test_the_bytes_of_a_row(kit, open_parameters, name, size):
    parameters = open_parameters(kit.config(9, settings=HALF | {"optimizer": {"name": name}}))
    assert parameters._partition.tables._tables["row_bytes"].tolist() == [size]


def test_any_number_of_servers_and_a_reload_give_the_same_bits(kit, open_parameters, tmp_path):
    config = kit.config(3, 16, settings=HALF | {"optimizer": {"name": "adam"}}, workers=2)
    whole, first, second = (open_parameters(config, servers) for servers in (0, 3, 2))
    kit.train(whole, range(20))
    kit.train(first, range(9))
    first.save(tmp_path / "first")
    second.load(tmp_path / "first")
    second.start_at(0, 9)
    kit.train(second, range(9, 20))
    whole.save(tmp_path / "whole")
    second.save(tmp_path / "second")
    assert kit.files(tmp_path / "whole") == kit.files(tmp_path / "second")
    assert kit.tensors(tmp_path / "whole")["t1.weights"].dtype == np.float16
    assert json.loads((tmp_path / "whole/manifest.json").read_text())["version"] == 4


@pytest.mark.parametrize("order", [("fp32", "fp16"), ("fp16", "fp32")])
def test_tables_go_on_in_the_other_precision(kit, open_parameters, tmp_path, order):
    settings = [{"precision": one, "optimizer": {"name": "adagrad"}} for one in order]
    before, after = (open_parameters(kit.config(5, settings=own)) for own in settings)
    kit.train(before, range(10))
    before.save(tmp_path / "before")
    assert not after.load(tmp_path / "before").fresh_optimizer
    after.save(tmp_path / "loaded")
    saved, loaded = (kit.tensors(tmp_path / name) for name in ("before", "loaded"))
    for name, tolerance in ("weights", 2**-11), ("optimizer", 2**-8), ("counts", 0):
        np.testing.assert_allclose(loaded[f"t0.{name}"], saved[f"t0.{name}"], tolerance, 2**-25)
    # A delta across the change must not lean on its parent's rows.
    after.start_at(0, 10)
    kit.train(after, range(10, 11))
    after.save(tmp_path / "delta", tmp_path / "before")
    rows = kit.rows(after.connect(), after.config, range(3000))
    assert (kit.rows(SavedTables(tmp_path / "delta"), after.config, range(3000)) == rows).all()


@pytest.mark.parametrize("has_state", [True, False])
def test_a_snapshot_shrinks(kit, open_parameters, tmp_path, has_state):
    parameters = open_parameters(kit.config(5, settings=HALF))
    kit.train(parameters, range(5))
    parameters.save(tmp_path / "whole")
    for file in () if has_state else (tmp_path / "whole").glob("state-*"):
        file.unlink()
    shrunk = Shrunk(min_shows=0, dtype="fp32")
    shrink(Snapshot(Folder(tmp_path / "whole")), Folder(tmp_path / "small"), shrunk)
    stores = parameters.connect(), *(SavedTables(tmp_path / name) for name in ("whole", "small"))
    live, whole, small = (kit.rows(store, parameters.config, range(3000)) for store in stores)
    assert live.any() and (live == whole).all() and (live == small).all()
    assert stores[2].tables[0].dtype == "fp16"


def test_a_weight_that_does_not_fit_is_refused(kit, open_parameters):
    parameters = open_parameters(kit.config(2, settings=HALF))
    with pytest.raises(BadRequestError, match="t0 has a weight of size 70000, which does not fit"):
        parameters.insert("t0", np.ones(1, np.uint64), np.array([[1, -70_000]], np.float32), 1)
