"""Snapshots that are written while training goes on, and deltas made from the servers' journals."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slotrain._storage import Folder
from slotrain.pserver import RemoteParameters, faults
from slotrain.pserver.borrowing import BorrowedParameters
from slotrain.pserver.snapshots import files
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.pserver.table import cuts
from slotrain.pserver.table.records import Records, hashes_of

LIFE = {"optimizer": {"name": "adam"}, "admit_after": 3, "sweep_every_steps": 4, "max_keys": 300}
SERVERS = pytest.mark.parametrize("servers", [0, 3])


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 24_000)


def same_tensors(kit, first, second):
    first, second = kit.tensors(first), kit.tensors(second)
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )


@pytest.mark.parametrize(("servers", "shard_bytes"), [(0, 4_000), (3, 16_000), (0, 40)])
def test_a_cut_is_one_exact_step_however_training_goes_on(
    kit, open_parameters, tmp_path, monkeypatch, servers, shard_bytes
):
    """Rows change, are admitted, evicted and made again, before the writer comes and beside it."""
    monkeypatch.setattr(files, "SHARD_BYTES", shard_bytes)
    parameters = open_parameters(kit.config(8, 1, settings=LIFE, workers=2), servers)
    kit.train(parameters, range(7))
    parameters.save(tmp_path / "paused")
    pending = parameters.begin_save(Folder(tmp_path / "running"), in_background=True)
    kit.train(parameters, range(7, 20))
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(pending.finish)
        kit.train(parameters, range(20, 50))
        writing.result()
    assert kit.files(tmp_path / "running") == kit.files(tmp_path / "paused")


@pytest.mark.parametrize(("servers", "seed"), [(0, 0), (0, 1), (3, 2)])
def test_a_journal_gives_the_delta_that_comparing_all_rows_gives(
    kit, open_parameters, tmp_path, monkeypatch, servers, seed
):
    config, random = kit.config(8, 1, settings=LIFE), np.random.default_rng(seed)
    parameters, compared, step = open_parameters(config, servers), open_parameters(config), 0
    for number in range(5):
        kit.train(parameters, range(step, step := step + random.integers(1, 7)))
        parent = tmp_path / f"whole{random.integers(number)}" if number else None
        parameters.save(whole := tmp_path / f"whole{number}")
        if parent:
            with monkeypatch.context() as patch:
                patch.setattr(files, "changes", None)
                pending = parameters.begin_save(Folder(tmp_path / "noted"), Folder(parent))
                kit.train(parameters, range(step, step := step + 5))
                pending.finish()
            compared.load(whole)
            compared.save(tmp_path / "compared", parent)
            assert same_tensors(kit, tmp_path / "noted", tmp_path / "compared")
            compared.load(tmp_path / "noted")
            compared.save(tmp_path / "again")
            assert kit.files(tmp_path / "again") == kit.files(whole)


def test_a_delta_costs_what_changed_also_after_a_load(kit, open_parameters, tmp_path, monkeypatch):
    config, keys = kit.config(16), np.arange(60_000)
    first, parameters = open_parameters(config), open_parameters(config, 2)
    monkeypatch.setattr(files, "SHARD_BYTES", 100_000)
    first.connect().exchange(kit.push(config, 0, keys), None).wait()
    first.save(tmp_path / "0")
    parameters.load(tmp_path / "0")
    parameters.start_at(0, 1)
    for step in 1, 2:
        parameters.connect().exchange(kit.push(config, step, keys[step::100]), None).wait()
        with monkeypatch.context() as patch:
            patch.setattr(files.Snapshot, "_open", None)
            folders = Folder(tmp_path / str(step)), Folder(tmp_path / str(step - 1))
            parameters.begin_save(*folders, in_background=True).finish()
    whole, delta = (kit.files(tmp_path / name) for name in "01")
    assert len(whole) > 100 and len(delta) == 3
    assert sum(map(len, delta.values())) < 0.02 * sum(map(len, whole.values()))
    assert [json.loads(own["manifest.json"])["version"] for own in (whole, delta)] == [1, 2]
    rows = kit.rows(parameters.connect(), config, keys).tobytes()
    first.load(tmp_path / "2")
    for store in first.connect(), SavedTables(tmp_path / "2"):
        assert kit.rows(store, config, keys).tobytes() == rows


@pytest.mark.parametrize("mishap", ["most rows change", "a file is gone", "another is there"])
def test_an_offered_parent_is_passed_over(kit, open_parameters, tmp_path, monkeypatch, mishap):
    monkeypatch.setattr(files, "SHARD_BYTES", 1 << 20)
    config, keys = kit.config(4), np.arange(200_000)
    parameters, other = open_parameters(config), open_parameters(config)
    parameters.connect().exchange(kit.push(config, 0, keys), None).wait()
    parameters.save(tmp_path / "old")
    changed = keys[:: 2 if mishap == "most rows change" else 100]
    parameters.connect().exchange(kit.push(config, 1, changed), None).wait()
    if mishap == "a file is gone":
        next((tmp_path / "old").glob("state-*")).unlink()
    if mishap == "another is there":
        other.save(tmp_path / "old")
    parameters.begin_save(Folder(tmp_path / "new"), Folder(tmp_path / "old"), True).finish()
    assert len(kit.tensors(tmp_path / "new")["t0.keys"]) == len(keys)


def test_rows_from_elsewhere_are_saved_before_training_goes_on(kit, open_parameters, tmp_path):
    """Imported rows have the last step 0 at step 0, which would pass for a change."""
    config = kit.config(2)
    parameters = open_parameters(config)
    records = Records(hashes_of(np.array([7], np.uint64)), np.zeros((1, 6), np.uint32))
    parameters._partition.insert(0, False, records, 1)
    pending = parameters.begin_save(Folder(tmp_path / "old"), in_background=True)
    parameters.connect().exchange(kit.push(config, 0, [7]), None).wait()
    pending.finish()
    assert kit.tensors(tmp_path / "old")["t0.weights"].tolist() == [[0, 0]]
    parameters.save(tmp_path / "new", tmp_path / "old")
    assert kit.tensors(tmp_path / "new")["t0.weights"].all()


@SERVERS
@pytest.mark.parametrize("ending", ["clear", "cut", "cancel"])
def test_a_cut_that_has_ended_is_never_written(kit, open_parameters, tmp_path, servers, ending):
    parameters = open_parameters(kit.config(8), servers)
    kit.train(parameters, range(3))
    pending = parameters.begin_save(Folder(tmp_path / "first"))
    endings = {"cut": lambda: parameters.save(tmp_path / "second"), "cancel": pending.cancel}
    endings.get(ending, parameters.clear)()
    with pytest.raises(faults.OutOfTurnError, match="while being saved"):
        pending.finish()
    assert not kit.files(tmp_path / "first")


def test_pushes_wait_for_the_writer_but_not_for_ever(kit, open_parameters, tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "_COPIED_MIN", 0)
    config, keys = kit.config(8), np.arange(100_000)
    parameters = open_parameters(config)
    store = parameters.connect()
    store.exchange(kit.push(config, 0, keys), None).wait()
    pending = parameters.begin_save(Folder(tmp_path))
    store.exchange(kit.push(config, 1, keys), None).wait()
    assert store.exchange(kit.push(config, 2, [1]), None).wait().timing.push_s >= 0.15
    pending.cancel()
    assert not parameters._partition.tables.cuts._changes["copied"].any()


@pytest.mark.parametrize("blind", [[], [1], [0, 1, 2]], ids=str)
def test_servers_write_and_read_their_own_shards_where_they_can(
    kit, start_server, open_parameters, tmp_path, monkeypatch, blind
):
    """A blind one has another disk at the same path. Only shards that two share cross the wire."""
    config, servers = kit.config(8, 1, settings=LIFE), [start_server() for _ in range(3)]
    parameters, calls = RemoteParameters(config, [one.address for one in servers]), []

    def host(number, work, *values):
        if number in blind:
            elsewhere = Folder(tmp_path / "elsewhere")
            first = values[0]
            values = (
                first._replace(folder=elsewhere) if isinstance(first, tuple) else elsewhere,
                *values[1:],
            )
            elsewhere.create()
        return threads.submit(servers[number].work, parameters.peers, work, *values)

    for link in parameters._links:
        call = link.call
        link.call = lambda name, *rest, call=call, at=link.address, **more: (
            calls.append((name, at)) or call(name, *rest, **more)
        )
    with parameters, ThreadPoolExecutor(3) as threads:
        parameters.use_hosts([lambda *values, n=n: host(n, *values) for n in range(3)])
        kit.train(parameters, range(9))
        parameters.save(tmp_path / "first")
        parameters.load(tmp_path / "first")
        parameters.save(tmp_path / "second")
    alone = open_parameters(config)
    kit.train(alone, range(9))
    alone.save(tmp_path / "alone")
    assert kit.files(tmp_path / "first") == kit.files(tmp_path / "alone")
    assert kit.files(tmp_path / "second") == kit.files(tmp_path / "alone")
    filled = {at for name, at in calls if name == "Insert"}
    assert filled == {servers[number].address for number in blind}
    assert any(name == "Export" for name, _ in calls) == bool(blind)


def test_a_server_with_no_way_to_the_store_is_served_by_its_client(
    kit, start_server, tmp_path, monkeypatch, refusing
):
    monkeypatch.setattr("slotrain._urls._PAUSE_S_MIN", None)  # To wait for the store would fail.
    server = start_server()

    def host(work, first, *values):
        first = first._replace(folder=refusing) if isinstance(first, tuple) else refusing
        return threads.submit(server.work, parameters.peers, work, first, *values)

    parameters = RemoteParameters(kit.config(8), [server.address])
    with parameters, ThreadPoolExecutor(1) as threads:
        parameters.use_hosts([host])
        kit.train(parameters, range(3))
        parameters.save(tmp_path / "first")
        parameters.load(tmp_path / "first")
        parameters.save(tmp_path / "second")
    assert kit.files(tmp_path / "second") == kit.files(tmp_path / "first")


def test_borrowed_records_that_come_back_leave_the_cut_as_it_was(kit, open_parameters, tmp_path):
    """Some come back untouched, some changed, and some as rows that had been waiting."""
    config = kit.config(3, settings={"admit_after": 2})
    lender, keys = open_parameters(config, 2), np.arange(300)
    for step, own in enumerate([keys[:200], keys[:100]]):
        lender.connect().exchange(kit.push(config, step, own), None).wait()
    lender.save(tmp_path / "paused")
    pending = lender.begin_save(Folder(tmp_path / "running"))
    borrowed = BorrowedParameters(lender)
    for step in 2, 3:
        borrowed.begin(0, step)
        borrowed.borrow(kit.keys(keys), step + 1)
        borrowed.connect().exchange(kit.push(config, step, keys[::step]), None).wait()
        borrowed.give_back(step + 1)
    pending.finish()
    assert kit.files(tmp_path / "running") == kit.files(tmp_path / "paused")
    lender.save(tmp_path / "delta", tmp_path / "running")
    lender.save(tmp_path / "whole")
    lender.load(tmp_path / "delta")
    lender.save(tmp_path / "again")
    assert kit.files(tmp_path / "again") == kit.files(tmp_path / "whole")


def test_a_delta_that_was_cut_short_leaves_nothing_to_the_next(
    kit, open_parameters, tmp_path, monkeypatch
):
    """When one server fails to write, the cut is let go while the others are still at work."""
    monkeypatch.setattr(files, "SHARD_BYTES", 1 << 20)
    config, keys = kit.config(2), np.arange(1000)
    parameters, lexsort = open_parameters(config), np.lexsort
    store = parameters.connect()
    store.exchange(kit.push(config, 0, keys), None).wait()
    parameters.save(tmp_path / "old")
    store.exchange(kit.push(config, 1, keys[:10]), None).wait()
    pending = parameters.begin_save(Folder(tmp_path / "failed"), Folder(tmp_path / "old"))
    with monkeypatch.context() as patch, pytest.raises(faults.OutOfTurnError):
        patch.setattr(np, "lexsort", lambda columns: pending.cancel() or lexsort(columns))
        pending.finish()
    store.exchange(kit.push(config, 2, keys[10:20]), None).wait()
    parameters.save(tmp_path / "delta", tmp_path / "old")
    assert sorted(kit.tensors(tmp_path / "delta")["t0.keys"]) == list(range(20))
