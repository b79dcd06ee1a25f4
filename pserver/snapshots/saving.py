"""Writing a snapshot from a cut of the tables, so that training can go on meanwhile."""

import contextlib
import secrets
from collections.abc import Collection, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from slotrain._native import U64
from slotrain._storage import Folder
from slotrain._threads import cores, give_way
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.config import StoreConfig, TableConfig
from slotrain.pserver.faults import StoreError
from slotrain.pserver.snapshots import files, shrinking
from slotrain.pserver.snapshots.manifest import Manifest, Parent, SavedTable, Shrunk
from slotrain.pserver.snapshots.shares import Servers, total_of
from slotrain.pserver.snapshots.shrinking import Written
from slotrain.pserver.table.cuts import View
from slotrain.pserver.table.records import HashRange, Records, TableStats, hash_ranges, joined
from slotrain.pserver.table.rows import state_floats

_ALL, _EMPTY = HashRange(0, 0), TableStats(0, 0, 0, 0, 0)
#: Where a delta is optional: tables under this size are saved whole, and chains end at this length.
_WHOLE_BYTES, _CHAIN_MAX = 1 << 20, 16


class Known(NamedTuple):
    """A snapshot that equals a cut, from which the servers' journals run."""

    checksum: str
    cut: int


class _Plan(NamedTuple):
    folder: Folder
    tables: list[SavedTable]
    bits: int
    view: View
    #: The parent, where no journal tells what changed.
    compared: Folder | None
    in_background: bool
    shrunk: Shrunk | None
    is_delta: bool


def as_saved(table: TableConfig, stats: TableStats = _EMPTY) -> SavedTable:
    fields: dict[str, Any] = {name: n for name, n in stats._asdict().items() if name != "bytes"}
    if table.settings.precision != "fp32":
        fields["dtype"] = table.settings.precision
    fields |= {"optimizer": table.settings.optimizer_name, "state_floats": state_floats(table)}
    return SavedTable(name=table.name, width=table.width, **fields)


class Saving:
    """It is made while no push is in flight. If `holds`, pushes may go on until `finish` ends."""

    def __init__(
        self,
        servers: Servers,
        config: StoreConfig,
        since: Known | None = None,
        shrunk: Shrunk | None = None,
    ) -> None:
        self._shrunk = shrunk
        self._servers, self._since, self._cut = servers, since, secrets.randbits(62) + 1
        view = View(self._cut, since.cut if since else 0)
        with futures.ThreadPoolExecutor(len(servers.partitions)) as pool:
            cuts = list(pool.map(lambda partition: partition.cut(view), servers.partitions))
        self._holders = [one for one, cut in zip(servers.partitions, cuts, strict=True) if cut.held]
        self.holds = len(self._holders) == len(cuts)
        known = [cut.changed for cut in cuts if cut.changed is not None]
        self._changed = sum(known) if self.holds and len(known) == len(cuts) else None
        self._stats = total_of([cut.stats for cut in cuts])
        self._tables = list(map(as_saved, config.tables, self._stats.tables))

    def finish(
        self, folder: Folder, parent: Folder | None = None, in_background: bool = False
    ) -> Known:
        """In the background it takes fewer cores, and builds on `parent` only where that pays."""
        try:
            earlier = self._worthwhile(parent) if in_background else _parent_of(folder, parent)
            size = self._size_bytes(self._changed if self._has_journal(earlier) else None)
            bits = files.bits_for(size, len(self._tables))
            plan = _Plan(
                folder, self._tables, bits, View(), None, in_background, self._shrunk, bool(earlier)
            )
            if self._has_journal(earlier) and self._since:
                plan = plan._replace(view=View(self._cut, self._since.cut))
            else:
                plan = plan._replace(view=View(self._cut * self.holds))
                if earlier:
                    plan = plan._replace(compared=earlier.folder, bits=max(plan.bits, earlier.bits))
            with files.replacing(folder) as kept:
                written = self._write_shards(plan)
                manifest = Manifest(
                    steps=self._stats.steps,
                    parent=_link(folder, earlier) if earlier else None,
                    tables=self._tables,
                    shards=[one.shard for one in written],
                )
                if self._shrunk:
                    counted = None if plan.view.since else written
                    manifest = shrinking.shrunk_manifest(manifest, self._shrunk, counted)
                manifest.write(folder, earlier.manifest if earlier else None)
                kept.update(manifest.file_names())
            return self.known_as(manifest.checksum)
        finally:
            self.cancel()

    def known_as(self, checksum: str) -> Known:
        return Known(checksum, self._cut)

    def cancel(self) -> None:
        """Let go of the cut, which fails a `finish` that is under way."""
        for partition in self._holders:
            with contextlib.suppress(StoreError):
                partition.release(self._cut, _ALL)

    def _has_journal(self, parent: files.Snapshot | None) -> bool:
        if parent is None or self._since is None or self._changed is None:
            return False
        # A journal does not tell which of its keys had enough shows to be in the parent.
        if parent.manifest.shrunk != self._shrunk or (self._shrunk and self._shrunk.min_shows):
            return False
        return parent.manifest.checksum == self._since.checksum

    def _worthwhile(self, parent: Folder | None) -> files.Snapshot | None:
        whole = self._size_bytes(None)
        if parent is None or self._changed is None or whole < _WHOLE_BYTES:
            return None
        with contextlib.suppress(SlotrainError):
            chain = (snapshot := files.Snapshot(parent)).chain()
            # Loading then reads at most half as much again.
            size = self._size_bytes(self._changed) + sum(
                one.manifest.size_bytes for one in chain[1:]
            )
            is_short = len(chain) <= _CHAIN_MAX and 2 * size <= whole
            if is_short and self._has_journal(snapshot) and all(one.has_files() for one in chain):
                return snapshot
        return None

    def _size_bytes(self, changed: int | None) -> int:
        """That of the tables, or about that of some of their keys."""
        counts = [(t, w, t.waiting if w else t.keys) for t in self._tables for w in (False, True)]
        size = sum((8 + 4 * files.cell_count(table, w)) * count for table, w, count in counts)
        size -= sum(table.keys * (4 * table.width - table.row_bytes) for table in self._tables)
        keys = sum(count for *_, count in counts)
        return size if changed is None else size * changed // max(keys, 1)

    def _write_shards(self, plan: _Plan) -> list[Written]:
        servers, able = self._servers, _able_to_write(self._servers, plan.folder)
        calls = [servers.hosts[number](_write_share, plan, [number]) for number in able]
        try:
            shards = _write_share(servers, plan, set(range(len(servers.partitions))) - set(able))
            for call in futures.as_completed(calls):
                shards |= call.result()
        except BaseException:
            self.cancel()
            futures.wait(calls)  # Or their files would outlive the cleaning.
            raise
        return [shards[number] for number in range(len(shards))]


def _parent_of(folder: Folder, parent: Folder | None) -> files.Snapshot | None:
    if parent is None:
        return None
    chain = files.Snapshot(parent).chain()
    if any(folder.way_to(ancestor.folder) == "." for ancestor in chain):
        raise InputError(f"a delta cannot replace {folder}, which it builds on")
    if len(chain) > files.DELTAS_MAX:
        raise InputError(f"{parent} ends a chain of {files.DELTAS_MAX} deltas; save in full")
    return chain[-1]


def _link(folder: Folder, parent: files.Snapshot) -> Parent:
    return Parent(path=folder.way_to(parent.folder), checksum=parent.manifest.checksum)


def _able_to_write(servers: Servers, folder: Folder) -> list[int]:
    """The same path may be another disk on another host, so a file has to be seen to arrive."""
    names = [files.probe_name() for _ in servers.hosts]
    for call in [host(_probe, folder, n) for host, n in zip(servers.hosts, names, strict=True)]:
        call.result()
    return [number for number, name in enumerate(names) if folder.has(name)]


def _probe(servers: Servers, folder: Folder, name: str) -> None:
    with contextlib.suppress(SlotrainError):
        folder.write(name, b"?", patient=False)


def _write_share(servers: Servers, plan: _Plan, numbers: Collection[int]) -> dict[int, Written]:
    """The shards that begin on these servers. One that runs on takes the rest from the next."""
    compared = files.Snapshot(plan.compared) if plan.compared and numbers else None
    top_bits = min(plan.bits, 8)

    def write(top: HashRange) -> dict[int, Written]:
        owners = [servers.partitions[owner.number] for owner in servers.owners(top)]

        def source(table: int, waiting: bool, hash_range: HashRange) -> tuple[Records, U64]:
            saved = plan.tables[table]
            if plan.view.since or (saved.waiting if waiting else saved.keys):
                parts = [
                    owner.export_cut(table, waiting, hash_range, plan.view) for owner in owners
                ]
            else:
                parts = [(Records.blank(0, files.cell_count(saved, waiting)), np.empty(0, "u8"))]
            records = joined([records for records, _ in parts])
            if compared and not plan.shrunk:
                return files.changes(compared.records_like(saved, waiting, hash_range), records)
            return records, np.concatenate([removed for _, removed in parts])

        shards = {}
        for own in top.parts(plan.bits):
            if plan.shrunk:
                how = plan.shrunk, plan.is_delta, compared
                shards[own.number] = shrinking.write_shard(
                    plan.folder, plan.tables, own, source, *how
                )
            else:
                shards[own.number] = Written(
                    files.write_shard(plan.folder, plan.tables, own, source)
                )
            for owner in owners if plan.view.cut else ():
                owner.release(plan.view.cut, own)
        return shards

    tops: Sequence[HashRange] = [
        top for top in hash_ranges(top_bits) if servers.owners(top)[0].number in numbers
    ]
    # Two at least, so that one works while the other waits for the disk.
    threads = min(max(cores() // 4, 2), files.THREADS) if plan.in_background else files.THREADS
    start = give_way if plan.in_background else None
    with futures.ThreadPoolExecutor(threads, "slotrain-save", start) as pool:
        return {number: shard for own in pool.map(write, tops) for number, shard in own.items()}
