"""Saved tables that follow a long chain of deltas."""

import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

from slotrain._storage import Folder
from slotrain.pserver import StoreConfig, TableConfig
from slotrain.pserver.snapshots import files, saved_tables
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.pserver.snapshots.mapping import is_mapped
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.snapshots.shrinking import shrink

KEYS = np.arange(3100)


def mapped_files(folder):
    maps = Path("/proc/self/maps")
    if not maps.exists():
        pytest.skip("the system does not list a process's maps")
    return [line for line in maps.read_text().splitlines() if str(folder) in line]


def held_bytes(tables):
    return sum(part.nbytes for part in (tables._changes.entries, *tables._changes.holders))


def test_memory_stays_flat_as_keys_come_and_go(kit, open_parameters, tmp_path):
    config = kit.config(8, 1, settings={"max_unseen_steps": 3, "sweep_every_steps": 1})
    parameters, sizes, versions = open_parameters(config), [], []
    store = parameters.connect()
    for step in range(60):
        keys = [*range(20), *range(50 * step + 20, 50 * step + 70)]
        store.exchange(kit.push(config, step, keys, keys, seed=step), None).wait()
        parameters.save(tmp_path / f"{step}", tmp_path / f"{step - 1}" if step else None)
        own = Folder(shutil.copytree(tmp_path / f"{step}", tmp_path / "next"))
        tables = versions[-1][0].followed_by(own) if step else SavedTables(own)
        shutil.rmtree(own)
        versions.append((tables, kit.rows(store, config, KEYS, KEYS)))
        sizes.append(held_bytes(tables))
    assert max(sizes[40:]) <= 1.05 * max(sizes[:20])
    for tables, rows in versions:
        assert np.array_equal(kit.rows(tables, config, KEYS, KEYS), rows)
        keys, weights = map(np.concatenate, zip(*tables.rows(0), strict=True))
        assert len(set(keys)) == len(keys) == tables.tables[0].keys
        assert np.array_equal(weights, rows[: 8 * len(KEYS)].reshape(-1, 8)[keys])


@pytest.mark.parametrize("may_map", [True, False])
def test_deltas_that_rewrite_a_table_stay_shared_and_bounded(
    kit, open_parameters, tmp_path, monkeypatch, may_map
):
    monkeypatch.setattr(saved_tables, "_REVIEW_KEYS", 1000)
    monkeypatch.setattr(saved_tables, "_MAPPED_DELTA_FILES_MAX", 1000 * may_map)
    parameters, random = open_parameters(config := kit.config(16, 1)), np.random.default_rng(0)
    store, table_bytes = parameters.connect(), len(KEYS) * 4 * 17
    parameters.save(tmp_path / "-1")
    tables = SavedTables(tmp_path / "-1")
    for step in range(80):
        keys = random.permutation(KEYS)[:300]
        store.exchange(kit.push(config, step, keys, keys, seed=step), None).wait()
        parameters.save(tmp_path / f"{step}", tmp_path / f"{step - 1}")
        tables = tables.followed_by(Folder(tmp_path / f"{step}"))
        assert np.array_equal(*(kit.rows(one, config, KEYS, KEYS) for one in (tables, store)))
        holders = tables._changes.holders
        assert sum(map(len, holders)) < 3.5 * table_bytes
        own_bytes = sum(len(holder) for holder in holders if not is_mapped(holder))
        assert own_bytes < (0.3 if may_map else 2) * table_bytes


def test_a_chain_may_have_more_files_than_may_be_open(kit, open_parameters, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 2000)
    parameters = open_parameters(config := kit.config(8))
    store = parameters.connect()
    for step in range(30):
        keys = KEYS[step::30] if step else KEYS
        store.exchange(kit.push(config, step, keys, seed=step), None).wait()
        parameters.save(tmp_path / f"{step}", tmp_path / f"{step - 1}" if step else None)
    last, small, spare = Folder(tmp_path / "29"), Folder(tmp_path / "small"), 20
    assert len(list(tmp_path.glob("0/weights-*"))) > spare
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + spare, limits[1]))
    try:
        shrink(files.Snapshot(last), small, Shrunk(min_shows=0, dtype="fp32"))
        (loaded := open_parameters(config)).load(last)
        stores = SavedTables(last), SavedTables(small), loaded.connect()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for saved in stores:
        assert np.array_equal(kit.rows(saved, config, KEYS), kit.rows(store, config, KEYS))


def test_only_so_many_files_of_deltas_stay_mapped(kit, open_parameters, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_tables, "_MAPPED_DELTA_FILES_MAX", 6)
    monkeypatch.setattr(files, "SHARD_BYTES", 4000)
    config = kit.config(8)
    parameters = open_parameters(config)
    store = parameters.connect()
    parameters.save(tmp_path / "full")
    for step in range(10):
        store.exchange(kit.push(config, step, KEYS[step::30], seed=step), None).wait()
        parent = f"delta-{step - 1}" if step else "full"
        parameters.save(tmp_path / f"delta-{step}", tmp_path / parent)
    tables = SavedTables(tmp_path / "delta-9")
    assert 0 < len(mapped_files(tmp_path / "delta")) <= 6
    assert np.array_equal(kit.rows(tables, config, KEYS), kit.rows(store, config, KEYS))
    del tables
    assert not mapped_files(tmp_path)


def test_a_delta_may_add_drop_and_reorder_tables(kit, open_parameters, tmp_path):
    for number, names in enumerate(["ab", "ab", "cb", "bac"]):
        tables = [TableConfig(name=name, width=ord(name) - 95) for name in names]
        parameters = open_parameters(config := StoreConfig(tables=tables))
        parent = tmp_path / str(number - 1) if number else None
        if parent:
            parameters.load(parent)
            parameters.start_at(0, number)
        keys = [KEYS[number :: 7 + number]] * len(names)
        parameters.connect().exchange(kit.push(config, number, *keys, seed=number), None).wait()
        parameters.save(tmp_path / str(number), parent)
        stores = SavedTables(tmp_path / str(number)), parameters.connect()
        assert np.array_equal(*(kit.rows(one, config, *[KEYS] * len(names)) for one in stores))
