"""Tables with a disk, held to the same tables in memory."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slotrain._memory import Room
from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver import EmbeddedParameters, RemoteParameters, StoreConfig, TableConfig
from slotrain.pserver.faults import BadRequestError, DiskError, OverBudgetError
from slotrain.pserver.rpc.link import Link
from slotrain.pserver.table import disk, tables
from slotrain.pserver.table.records import keys_of
from tests.support.jobs import wait_until

BUDGET = 3 << 20
LIVES = {
    "plain": {},
    "fp16": {"precision": "fp16", "optimizer": {"name": "adam"}},
    "evicting": {
        "admit_after": 2,
        "sweep_every_steps": 12,
        "decay": 0.9,
        "max_keys": 15_000,
        "max_unseen_steps": 30,
    },
}


def drawn(*seed):
    """For two tables. Some keys share a tag, so that only their records tell them apart."""
    random = np.random.default_rng(seed)
    twins = keys_of(
        random.integers(0, 50, 40, np.uint64) << np.uint64(55)
        | random.integers(0, 4, 40, np.uint64)
    )
    keys = [random.integers(0, size, 1500, np.uint64) for size in (40_000, 20_000)]
    return [np.union1d(own, twins) for own in keys]


def train(kit, parameters, steps, generation=0, ahead=False):
    config = parameters.config

    def work(part):
        store, pull = parameters.connect(), kit.pull(config, *drawn(steps[0], part), training=True)
        store.exchange(None, pull).wait()
        for step in steps:
            if ahead:
                parameters.prefetch(kit.keys(*drawn(step + 2, part)))
            ids = {"part": part, "generation": generation, "seed": [step, part]}
            push = kit.push(config, step, *drawn(step, part), **ids)
            push.gradients += pull.rows
            pull = kit.pull(config, *drawn(step + 1, part), training=True)
            store.exchange(push, pull).wait()
        store.close()

    with ThreadPoolExecutor(config.workers) as threads:
        list(threads.map(work, range(config.workers)))


@pytest.fixture
def on_disk(kit, tmp_path, open_parameters, start_server):
    """Parameters whose tables outgrow their budget severalfold."""
    remote = []

    def opened(servers=0, widths=(64, 33), budget_bytes=BUDGET, **rest):
        folder, budget_bytes = str(tmp_path / "disk"), budget_bytes // (servers or 1)
        config = kit.config(*widths, disk=folder, budget_bytes=budget_bytes, **rest)
        if not servers:
            return open_parameters(config)
        addresses = [start_server(disk=folder).address for _ in range(servers)]
        remote.append(RemoteParameters(config, addresses))
        return remote[-1]

    yield opened
    for parameters in remote:
        parameters.close()


def tier_of(parameters):
    return parameters._partition.tables.disk


def settled(parameters):
    tier_of(parameters)._written.result()
    return parameters.disk_stats()


@pytest.mark.parametrize("servers", [0, 2])
@pytest.mark.parametrize("life", LIVES)
def test_snapshots_have_the_same_bytes(kit, tmp_path, open_parameters, on_disk, life, servers):
    """With a delta, a save while training goes on, and a load on another number of servers."""
    same = {"settings": LIVES[life], "workers": 2}
    plain, tiered = open_parameters(kit.config(64, 33, **same)), on_disk(servers, **same)
    for name, parameters in ("plain", plain), ("tiered", tiered):
        train(kit, parameters, range(30), ahead=True)
        parameters.save(tmp_path / name / "full")
        train(kit, parameters, range(30, 31))
        pending = parameters.begin_save(*(Folder(tmp_path / name / n) for n in ("delta", "full")))
        with ThreadPoolExecutor(1) as thread:
            saving = thread.submit(pending.finish)
            train(kit, parameters, range(31, 40))
        saving.result()
        parameters.save(tmp_path / name / "last")
    stats = tiered.disk_stats()
    assert stats.read_ahead and stats.read_late and stats.disk_bytes > BUDGET / 2

    resumed = on_disk(2 - servers, **same)
    resumed.load(tmp_path / "plain/delta")
    resumed.start_at(1, 31)
    train(kit, resumed, range(31, 40), generation=1)
    resumed.save(tmp_path / "resumed")
    for name in "full", "delta", "last":
        assert kit.files(tmp_path / "tiered" / name) == kit.files(tmp_path / "plain" / name)
    assert kit.files(tmp_path / "resumed") == kit.files(tmp_path / "plain/last")


def test_no_update_is_lost_while_rows_move(kit, on_disk):
    """Async workers, a reader and the writer all work on the same few thousand rows."""
    settings = {"optimizer": {"name": "sgd", "lr": 1}, "init_range": 0}
    parameters = on_disk(
        widths=[256], budget_bytes=1 << 20, mode="async", workers=3, settings=settings
    )
    config, keys, over = parameters.config, np.arange(4000), threading.Event()
    batches = [np.random.default_rng(step).choice(keys, 300, replace=False) for step in range(300)]

    def work(first):
        store = parameters.connect()
        for step in range(first, len(batches), 3):
            kit.rows(store, config, batches[step], training=True)
            store.exchange(kit.push(config, step, batches[step]), None).wait()

    def fetch():
        for batch in iter(lambda: over.is_set() or np.random.choice(keys, 200).tolist(), True):
            parameters.prefetch(kit.keys(batch))

    with ThreadPoolExecutor(4) as threads:
        fetching = threads.submit(fetch)
        try:
            list(threads.map(work, range(3)))
        finally:
            over.set()
        fetching.result()
    rows = kit.rows(parameters.connect(), config, keys).reshape(-1, 256)
    assert (rows == -np.bincount(np.concatenate(batches))[:, None]).all()
    assert parameters.disk_stats().read_late > len(keys)


def test_memory_and_disk_stay_within_their_bounds(kit, on_disk):
    parameters = on_disk(settings={"sweep_every_steps": 120, "max_keys": 8000})
    for first in range(0, 120, 20):
        train(kit, parameters, range(first, first + 20))
        stats, (wide, narrow) = settled(parameters), parameters.stats().values()
        live = 276 * wide.keys + 152 * narrow.keys
        on_disk_bytes = 512 * os.fstat(tier_of(parameters).log.file).st_blocks
        assert stats.memory_bytes <= BUDGET and stats.disk_bytes <= on_disk_bytes <= 2 * live
    assert stats.read_late > 3 * 60_000 and wide.keys == 8000


def test_memory_passes_from_one_table_to_another(kit, on_disk):
    parameters = on_disk(widths=(64, 100))
    store, config, keys = parameters.connect(), parameters.config, np.arange(2000)
    for step in range(20):
        store.exchange(kit.push(config, step, keys + 2000 * step, []), None).wait()
    for step in range(20, 40):
        store.exchange(kit.push(config, step, [], keys), None).wait()
    before = settled(parameters)
    kit.rows(store, config, [], keys)
    assert parameters.disk_stats().read_late == before.read_late


def test_rows_that_were_asked_for_are_not_waited_for(kit, on_disk):
    parameters = on_disk()
    train(kit, parameters, range(20))
    before, keys = settled(parameters), [np.arange(300), np.arange(300)]
    parameters.prefetch(kit.keys(*keys))
    kit.rows(parameters.connect(), parameters.config, *keys)
    after = parameters.disk_stats()
    assert after.read_late == before.read_late and after.read_ahead > 200
    assert after.pulled == before.pulled + 600
    assert after.hit_rate == 1 - (after.read_ahead + after.read_late) / after.pulled > 0


def test_the_widest_rows(kit, tmp_path, open_parameters, on_disk):
    settings = {"optimizer": {"name": "adam"}}
    tiered = on_disk(widths=[4096], budget_bytes=24 << 20, settings=settings)
    for name, parameters in {
        "a": tiered,
        "b": open_parameters(kit.config(4096, settings=settings)),
    }.items():
        store = parameters.connect()
        for step in range(20):
            keys = (np.arange(100) + 70 * step) % 900
            store.exchange(kit.push(parameters.config, step, keys, seed=step), None).wait()
        parameters.save(tmp_path / name)
    assert tiered.disk_stats().read_late and kit.files(tmp_path / "a") == kit.files(tmp_path / "b")


@pytest.mark.parametrize("harm", ["flip", "swap", "cut"])
@pytest.mark.parametrize("use", ["pull", "push", "save"])
def test_a_damaged_row_is_never_used(kit, tmp_path, on_disk, harm, use):
    parameters, keys = on_disk(widths=[64]), np.arange(20_000)
    store, config = parameters.connect(), parameters.config
    store.exchange(kit.push(config, 0, keys), None).wait()
    parameters.save(tmp_path / "before")
    settled(parameters)
    with open(f"/proc/self/fd/{tier_of(parameters).log.file}", "r+b") as file:
        first, second = file.read(280), file.read(280)
        file.seek(0)
        if harm == "cut":
            file.truncate(4096)
        else:
            file.write(second + first if harm == "swap" else first[:200] + bytes([first[200] ^ 1]))
    uses = {
        "pull": lambda: kit.rows(store, config, keys),
        "push": lambda: store.exchange(kit.push(config, 1, keys), None).wait(),
        "save": lambda: parameters.save(tmp_path / "after"),
    }
    for attempt in uses[use], *uses.values():
        with pytest.raises(DiskError, match=f"in {tmp_path}/disk, a row came back damaged"):
            attempt()
    assert not (tmp_path / "after/manifest.json").exists()
    parameters.load(tmp_path / "before")
    assert kit.rows(store, config, keys).all()


def test_a_file_that_cannot_grow_stops_the_pushes(kit, on_disk):
    parameters, limits = on_disk(), resource.getrlimit(resource.RLIMIT_FSIZE)
    train(kit, parameters, range(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(DiskError, match=r"the file can grow no further than 1\.0 MiB"):
            train(kit, parameters, range(1, 40))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_index_that_fills_the_budget_is_explained(kit, on_disk):
    parameters = on_disk(widths=[1], budget_bytes=1 << 20)
    store = parameters.connect()
    with pytest.raises(OverBudgetError, match=r"index of [\d,]+ keys .*tables.server_memory_gb"):
        for step in range(100):
            store.exchange(kit.push(parameters.config, step, np.arange(2000) + 2000 * step), None)


@pytest.mark.parametrize("is_growing", [True, False])
def test_a_machine_that_runs_short_lowers_the_budget(kit, on_disk, monkeypatch, caplog, is_growing):
    if is_growing:
        monkeypatch.setattr(tables, "_LOOK_EVERY_BYTES", 4 << 20)
    monkeypatch.setattr(disk, "_LOOK_EVERY_S", np.inf if is_growing else 0)
    parameters = on_disk(budget_bytes=(32 if is_growing else 6) << 20)
    train(kit, parameters, range(3 if is_growing else 20))
    monkeypatch.setattr(disk, "memory_rooms", lambda: [Room(1000, 1 << 34, "the machine")])
    train(kit, parameters, range(parameters.steps(), 28))
    stats = settled(parameters)
    assert stats.disk_bytes and stats.memory_bytes < 4.5 * 2**20
    assert caplog.text.count("the machine has only 1000 B left of 16.0 GiB, so the tables") == 1


def test_a_budget_that_is_too_small_for_its_rows_is_refused(on_disk):
    with pytest.raises(OverBudgetError, match=r"need a budget of 16\.0 MiB at least"):
        on_disk(widths=[4096], settings={"optimizer": {"name": "adam"}}, budget_bytes=8 << 20)


def test_steps_wait_while_the_copies_of_a_cut_take_too_much(kit, tmp_path, on_disk):
    parameters, keys = on_disk(widths=[256], budget_bytes=16 << 20), np.arange(30_000)
    store, config, cuts = parameters.connect(), parameters.config, parameters._partition.tables.cuts
    store.exchange(kit.push(config, 0, keys), None)
    pending = parameters.begin_save(Folder(tmp_path / "saved"))

    def change_all():
        for step, own in enumerate(keys.reshape(10, -1), 1):
            store.exchange(kit.push(config, step, own), None)

    with ThreadPoolExecutor(1) as thread:
        changing = thread.submit(change_all)
        wait_until(lambda: cuts._changes["copied"].sum() > 8 << 20)
        time.sleep(1.5)
        copied = cuts._changes["copied"].sum()
        pending.finish()
    changing.result()
    # Each step copies 3 MiB.
    assert copied < 13 << 20 and (kit.tensors(tmp_path / "saved")["t0.last_step"] == 0).all()


def test_a_full_table_names_the_disk_and_the_precision(kit, open_parameters):
    parameters = open_parameters(kit.config(64, 33, budget_bytes=BUDGET))
    with pytest.raises(OverBudgetError, match=r"tables\.disk.*tables\.precision: fp16"):
        train(kit, parameters, range(20))


def test_a_killed_process_leaves_nothing(tmp_path):
    script = f"""
import numpy as np, time
from slotrain.pserver import *
table = TableConfig(name="t", width=64)
own = EmbeddedParameters(StoreConfig(tables=[table], disk={str(tmp_path)!r}, budget_bytes=1 << 21))
own.insert("t", np.arange(20_000, dtype="u8"), np.ones((20_000, 64), "f4"), 20_000)
print(own.disk_stats().disk_bytes, flush=True)
time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        try:
            assert int(process.stdout.readline()) > 3 << 20
        finally:
            process.send_signal(signal.SIGKILL)
    assert not list(tmp_path.iterdir())


def test_closing_gives_the_file_back(kit, tmp_path):
    parameters = EmbeddedParameters(kit.config(64, 33, disk=str(tmp_path), budget_bytes=BUDGET))
    train(kit, parameters, range(10))
    settled(parameters)
    file = f"/proc/self/fd/{tier_of(parameters).log.file}"
    assert os.readlink(file).startswith(str(tmp_path))
    parameters.close()
    assert not os.path.exists(file)


def test_a_folder_that_cannot_serve_is_refused_at_once(kit, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DiskError, match=r"tables\.disk: cannot use .*file: File exists; give a"):
        EmbeddedParameters(kit.config(1, disk=str(tmp_path / "file")))


def test_a_client_cannot_choose_a_servers_folder(kit, tmp_path, start_server):
    address = start_server().address
    config = StoreConfig(tables=[TableConfig(name="t", width=1)], disk=str(tmp_path / "wanted"))
    with pytest.raises(InputError, match="was started without --disk"):
        RemoteParameters(config, [address])
    link = Link(address, None, None, 10)
    with pytest.raises(BadRequestError, match="--disk alone"):
        link.call("Open", messages.OpenRequest(config_json=config.model_dump_json(), servers=1))
    link.close()
    assert not (tmp_path / "wanted").exists()
