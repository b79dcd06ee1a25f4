"""Filling the servers from a snapshot."""

import contextlib
from collections.abc import Collection, Container
from concurrent import futures
from typing import NamedTuple

import numpy as np

from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.snapshots.files import THREADS, Snapshot
from slotrain.pserver.snapshots.manifest import MANIFEST
from slotrain.pserver.snapshots.shares import Servers
from slotrain.pserver.table.partition import StoreStats
from slotrain.pserver.table.records import (
    WEIGHTS,
    HashRange,
    Records,
    TableStats,
    between,
    hash_ranges,
)
from slotrain.pserver.table.rows import state_floats


class Loaded(NamedTuple):
    """How a snapshot's tables met the store's, by name."""

    #: The rows loaded into each table that both have.
    keys: dict[str, int]
    #: Tables that the snapshot lacks. They start empty.
    new: list[str]
    #: The snapshot's tables that the store lacks.
    dropped: list[str]
    #: Loaded tables that were saved with another optimizer, whose state starts afresh.
    fresh_optimizer: list[str]


class _Plan(NamedTuple):
    folder: Folder
    checksum: str
    #: By the store's table: its place in the snapshot.
    places: dict[int, int]
    #: Likewise: the floats of state, where it starts afresh.
    fresh_state: dict[int, int]


def load(
    servers: Servers, config: StoreConfig, snapshot: Snapshot, without: Container[str]
) -> Loaded:
    manifest = snapshot.manifest
    manifest.refuse_shrunk(snapshot.folder)
    places = {saved.name: place for place, saved in enumerate(manifest.tables)}
    places = {name: place for name, place in places.items() if name not in without}
    report = Loaded({}, [], [], [])
    history = []
    for table in config.tables:
        if table.name not in places:
            report.new.append(table.name)
            history.append(TableStats(0, 0, 0, 0, 0))
            continue
        saved = manifest.tables[places[table.name]]
        if saved.width != table.width:
            raise InputError(
                f"table {table.name} has width {saved.width} in {snapshot.folder},"
                f" but {table.width} here"
            )
        report.keys[table.name] = saved.keys
        history.append(TableStats(0, saved.admitted, 0, saved.evicted, 0))
        optimizer = table.settings.optimizer_name, state_floats(table)
        if (saved.optimizer, saved.state_floats) != optimizer:
            report.fresh_optimizer.append(table.name)
    report.dropped.extend(name for name in places if name not in report.keys)
    plan = _Plan(snapshot.folder, manifest.checksum, {}, {})
    for number, table in enumerate(config.tables):
        if table.name in places:
            plan.places[number] = places[table.name]
        if table.name in report.fresh_optimizer:
            plan.fresh_state[number] = state_floats(table)
    # Rows that are there now must outlive a snapshot that turns out to be damaged.
    if any(stats.keys or stats.waiting for stats in servers.stats().tables):
        snapshot.verify()
    for number, partition in enumerate(servers.partitions):
        partition.clear(StoreStats(manifest.steps, [] if number else history))
    calls = [host(_load_own_share, plan, number) for number, host in enumerate(servers.hosts)]
    futures.wait(calls)
    done = {number for number, call in enumerate(calls) if call.result()}
    try:
        _load_share(servers, plan, snapshot, set(range(len(servers.partitions))) - done)
    except InputError:
        for partition in servers.partitions:
            partition.clear(StoreStats(0, []))
        raise
    return report


def _load_own_share(servers: Servers, plan: _Plan, number: int) -> bool:
    """A server's host may see another folder at that path, so only the client can judge damage."""
    if not plan.folder.reaches(MANIFEST):
        return False
    with contextlib.suppress(InputError):
        if (snapshot := Snapshot(plan.folder)).manifest.checksum == plan.checksum:
            _load_share(servers, plan, snapshot, [number])
            return True
    return False


def _load_share(
    servers: Servers, plan: _Plan, snapshot: Snapshot, numbers: Collection[int]
) -> None:
    def insert(hash_range: HashRange) -> None:
        owners = [owner for owner in servers.owners(hash_range) if owner.number in numbers]
        for table, place in plan.places.items() if owners else ():
            saved = snapshot.manifest.tables[place]
            for waiting in False, True:
                hashes, cells = snapshot.records(place, waiting, hash_range)
                if not waiting and table in plan.fresh_state:
                    zeros = (0, 0), (0, plan.fresh_state[table])
                    cells = np.pad(cells[:, : WEIGHTS + saved.width], zeros)
                for owner in owners:
                    own = Records(hashes, cells).where(between(hashes, owner.first, owner.last))
                    if len(own.hashes):
                        partition = servers.partitions[owner.number]
                        partition.insert(table, waiting, own, saved.keys + saved.waiting)

    with futures.ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(insert, hash_ranges(snapshot.bits)))
