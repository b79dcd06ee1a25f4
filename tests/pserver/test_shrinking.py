"""Shrunk snapshots: their rows' bytes, the kernel that decodes them, and chains of them."""

import json

import numpy as np
import pytest

from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.pserver.snapshots import files
from slotrain.pserver.snapshots.dtypes import decode, dtype_for, encode
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.snapshots.shrinking import shrink
from slotrain.pserver.table.records import WEIGHTS, Records, keys_of

LIFE = {"optimizer": {"name": "adam"}, "admit_after": 2, "sweep_every_steps": 3, "max_keys": 300}
KEYS = np.arange(3100)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 16_000)


def shrunk_copy(source, folder, dtype, min_shows=0):
    shrink(files.Snapshot(Folder(source)), Folder(folder), Shrunk(min_shows=min_shows, dtype=dtype))
    return SavedTables(folder)


def hard_rows(width):
    """Of every size, and also constant, zero, and far from zero for their spread."""
    random = np.random.default_rng(width)
    rows = random.normal(size=(400, width)) * 10.0 ** random.uniform(-12, 4, (400, 1))
    rows[:50], rows[50:60] = rows[:50, :1], 0
    rows[60:100] = rows[60:100, :1] + rows[60:100] / 1000
    return rows.astype(np.float32)


@pytest.fixture
def save_rows(kit, open_parameters, tmp_path):
    def save(*tables):
        """Returns the config, and each table's keys."""
        config = kit.config(
            *(rows.shape[1] for rows in tables), settings={"optimizer": {"name": "sgd"}}
        )
        parameters, keys = open_parameters(config), []
        for number, rows in enumerate(tables):
            hashes = np.arange(len(rows), dtype=np.uint64) * np.uint64(2**64 // (len(rows) + 2))
            cells = np.pad(rows, ((0, 0), (WEIGHTS, 0))).view(np.uint32)
            parameters._partitions[0].insert(number, False, Records(hashes, cells), len(rows))
            keys.append(keys_of(hashes))
        parameters.save(tmp_path / "whole")
        return config, keys

    return save


def test_int8_is_within_half_a_code_of_each_rows_range():
    rows = np.vstack([hard_rows(16), hard_rows(16) * np.float32(1e30)])
    least, most = rows.min(axis=1).astype(float), rows.max(axis=1).astype(float)
    # bfloat16 has 8 bits, so rounding outwards widens the range by a part in 128 at most.
    bound = (most - least + np.abs(least) / 128) / 255 * 0.51
    assert (np.abs(decode(encode(rows, "int8"), "int8") - rows).max(axis=1) <= bound).all()


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8"])
def test_the_kernel_decodes_as_its_twin_does(kit, save_rows, tmp_path, dtype):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = every_half[np.isfinite(every_half)].astype(np.float32).reshape(-1, 64)
    tables = [*map(hard_rows, (1, 2, 4, 5, 16, 33)), halves, np.empty((0, 8), np.float32)]
    config, keys = save_rows(*tables)
    saved = shrunk_copy(tmp_path / "whole", tmp_path / "small", dtype)
    used = [dtype_for(dtype, rows.shape[1]) for rows in tables]
    assert [table.dtype for table in saved.tables] == used
    assert used[:4] == (["fp16", "fp16", "fp16", "int8"] if dtype == "int8" else [dtype] * 4)
    twin = [
        decode(encode(rows, own), own).tobytes() for rows, own in zip(tables, used, strict=True)
    ]
    assert kit.rows(saved, config, *keys).tobytes() == b"".join(twin)
    assert not kit.rows(saved, config, *[[12345]] * len(tables)).any()


@pytest.mark.parametrize(("dtype", "width", "value"), [("fp16", 8, -7e4), ("int8", 1, 7e4)])
def test_a_weight_that_does_not_fit_is_named(save_rows, tmp_path, dtype, width, value):
    rows = hard_rows(width)
    rows[333, 0] = value
    _, (keys,) = save_rows(rows)
    message = f"table t0: key {keys[333]} has a weight of size 70000, which does not fit fp16"
    with pytest.raises(InputError, match=message):
        shrunk_copy(tmp_path / "whole", tmp_path / "small", dtype)
    assert not list((tmp_path / "small").iterdir())


def test_min_shows_keeps_just_the_keys_that_have_them(kit, open_parameters, tmp_path):
    parameters = open_parameters(config := kit.config(8, settings=LIFE))
    kit.train(parameters, range(8))
    parameters.save(tmp_path / "whole")
    saved = shrunk_copy(tmp_path / "whole", tmp_path / "small", "fp32", min_shows=4)
    whole = kit.tensors(tmp_path / "whole")
    shows = whole["t0.counts"][:, 0]
    assert (shows == 4).any() and (shows == 3).any()
    assert saved.tables[0].keys == (shows >= 4).sum()
    expected = whole["t0.weights"] * (shows >= 4)[:, None]
    assert np.array_equal(kit.rows(saved, config, whole["t0.keys"]), expected.ravel())


def test_min_shows_spares_a_frozen_table(kit, open_parameters, tmp_path):
    parameters = open_parameters(config := kit.config(8, settings={"frozen": True}))
    rows, keys = hard_rows(8), np.arange(400, dtype=np.uint64)
    parameters.insert("t0", keys, rows, len(keys))
    kit.train(parameters, range(2))
    parameters.save(tmp_path / "whole")
    shrunk = Shrunk(min_shows=2, dtype="fp32")
    parameters.begin_save(Folder(tmp_path / "update"), shrunk=shrunk).finish()
    copy = shrunk_copy(tmp_path / "whole", tmp_path / "small", "fp32", min_shows=2)
    for saved in copy, SavedTables(tmp_path / "update"):
        assert np.array_equal(kit.rows(saved, config, keys), rows.ravel())


def test_only_a_shrunk_snapshot_has_version_3_and_none_loads(kit, open_parameters, tmp_path):
    parameters = open_parameters(kit.config(8))
    kit.train(parameters, range(2))
    parameters.save(tmp_path / "whole")
    shrunk_copy(tmp_path / "whole", tmp_path / "small", "fp32")
    whole, small = ((tmp_path / n / "manifest.json").read_text() for n in ("whole", "small"))
    assert (json.loads(whole)["version"], json.loads(small)["version"]) == (1, 3)
    assert "dtype" not in whole and "shrunk" not in whole
    before = parameters.stats()
    with pytest.raises(InputError, match="small is shrunk for serving"):
        parameters.load(tmp_path / "small")
    assert parameters.stats() == before


@pytest.mark.parametrize(
    ("servers", "forms"),
    [
        (0, [("int8", 0)] * 7),
        (3, [("int8", 0)] * 7),
        (3, [("fp16", 3)] * 7),
        (0, [None, ("int8", 3), ("int8", 0), ("int8", 0), ("fp16", 0), ("fp32", 0), None, None]),
    ],
)
def test_a_chain_equals_each_step_shrunk_alone(kit, open_parameters, tmp_path, servers, forms):
    """With decay, keys also fall below `min_shows` again."""
    config = kit.config(8, 1, settings=LIFE | {"decay": 0.5})
    parameters, followed, removals = open_parameters(config, servers), None, 0
    for number, form in enumerate(forms):
        kit.train(parameters, range(2 * number, 2 * number + 2))
        folder, parent = (Folder(tmp_path / str(n)) for n in (number, number - 1))
        shrunk = form and Shrunk(dtype=form[0], min_shows=form[1])
        parameters.begin_save(folder, parent if number else None, shrunk=shrunk).finish()
        parameters.save(whole := tmp_path / f"whole{number}")
        alone = shrunk_copy(whole, f"{whole}-small", *form) if form else SavedTables(whole)
        followed = followed.followed_by(folder) if followed else SavedTables(folder)
        assert followed.tables == alone.tables
        expected = kit.rows(alone, config, KEYS, KEYS)
        assert expected.any()
        assert kit.rows(followed, config, KEYS, KEYS).tobytes() == expected.tobytes()
        if number and form and form == forms[number - 1]:
            own = kit.tensors(tmp_path / str(number))
            assert 0 < len(own["t0.weights"]) < alone.tables[0].keys
            removals += len(own["t0.removed"])
    assert removals or len(set(forms)) > 1
    if not form:
        parameters.load(folder)
        assert np.array_equal(kit.rows(parameters.connect(), config, KEYS, KEYS), expected)


def test_a_delta_without_min_shows_reads_no_file_of_its_parent(kit, open_parameters, tmp_path):
    parameters, shrunk = open_parameters(kit.config(8)), Shrunk(min_shows=0, dtype="int8")
    kit.train(parameters, range(5))
    parameters.begin_save(full := Folder(tmp_path / "full"), shrunk=shrunk).finish()
    for file in (tmp_path / "full").glob("weights-*"):
        file.unlink()
    parameters.connect().exchange(kit.push(parameters.config, 5, [7, 9999]), None).wait()
    parameters.begin_save(Folder(tmp_path / "delta"), full, shrunk=shrunk).finish()
    assert sorted(kit.tensors(tmp_path / "delta")["t0.keys"]) == [7, 9999]
