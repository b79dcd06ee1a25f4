"""Moving records between the servers and a snapshot. Only the caller touches files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slotrain.errors import InputError
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.partition import Census, Holder, Share
from slotrain.pserver.records import WEIGHTS, Records, Span, TableStats, between, joined
from slotrain.pserver.snapshots.files import Snapshot, cell_count, over_shards, write
from slotrain.pserver.snapshots.folder import Folder
from slotrain.pserver.snapshots.manifest import SavedTable
from slotrain.pserver.tables import state_floats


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


def total_census(holders: Sequence[Holder]) -> Census:
    censuses = [holder.census() for holder in holders]
    totals = np.sum([census.tables for census in censuses], axis=0).tolist()
    return Census(max(census.steps for census in censuses), [TableStats(*row) for row in totals])


def _owners(holders: Sequence[Holder], span: Span) -> list[tuple[Holder, Share]]:
    shares = [Share(number, len(holders)) for number in range(len(holders))]
    return [
        (holder, share)
        for holder, share in zip(holders, shares, strict=True)
        if share.first <= span.last and span.first <= share.last
    ]


def save(
    holders: Sequence[Holder], config: StoreConfig, folder: Folder, parent: Folder | None
) -> None:
    census = total_census(holders)
    tables = [
        SavedTable(
            name=table.name,
            width=table.width,
            optimizer=table.settings.optimizer.name,
            state_floats=state_floats(table),
            keys=stats.keys,
            waiting=stats.waiting,
            admitted=stats.admitted,
            evicted=stats.evicted,
        )
        for table, stats in zip(config.tables, census.tables, strict=True)
    ]

    def export(table: int, waiting: bool, span: Span) -> Records:
        if waiting and not tables[table].waiting:
            return Records(
                np.empty(0, np.uint64), np.empty((0, cell_count(tables[table], True)), np.uint32)
            )
        return joined([holder.export(table, waiting, span) for holder, _ in _owners(holders, span)])

    write(folder, tables, census.steps, export, Snapshot(parent) if parent else None)


def load(holders: Sequence[Holder], config: StoreConfig, folder: Folder) -> Loaded:
    snapshot = Snapshot(folder)
    manifest = snapshot.manifest
    places = {saved.name: place for place, saved in enumerate(manifest.tables)}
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
                f"table {table.name} has width {saved.width} in {folder}, but {table.width} here"
            )
        report.keys[table.name] = saved.keys
        history.append(TableStats(0, saved.admitted, 0, saved.evicted, 0))
        optimizer = table.settings.optimizer.name, state_floats(table)
        if (saved.optimizer, saved.state_floats) != optimizer:
            report.fresh_optimizer.append(table.name)
    report.dropped.extend(name for name in places if name not in report.keys)

    def insert_shard(span: Span) -> None:
        reader = snapshot.twin()
        for number, table in enumerate(config.tables):
            for waiting in (False, True) if table.name in places else ():
                saved = manifest.tables[places[table.name]]
                hashes, cells = reader.records(places[table.name], waiting, span)
                if not waiting and table.name in report.fresh_optimizer:
                    zeros = (0, 0), (0, state_floats(table))
                    cells = np.pad(cells[:, : WEIGHTS + table.width], zeros)
                for holder, share in _owners(holders, span):
                    own = Records(hashes, cells).where(between(hashes, share.first, share.last))
                    if len(own.hashes):
                        holder.insert(number, waiting, own, saved.keys + saved.waiting)

    # Rows that are there now must outlive a snapshot that turns out to be damaged.
    if any(stats.keys or stats.waiting for stats in total_census(holders).tables):
        snapshot.verify()
    for number, holder in enumerate(holders):
        holder.clear(Census(manifest.steps, [] if number else history))
    try:
        over_shards(insert_shard, manifest.bits)
    except InputError:
        for holder in holders:
            holder.clear(Census(0, []))
        raise
    return report
