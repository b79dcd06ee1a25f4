"""The memory of a set of tables, and the calls that work on it in bulk."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from slotrain._memory import address_room, memory_rooms, size_text
from slotrain._native import F32, U64
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.faults import BadRequestError, OverBudgetError, UnknownTableError
from slotrain.pserver.kernels import bulk, changes, cold, halves, layout, loans
from slotrain.pserver.kernels.index import HASH_TAG
from slotrain.pserver.table.channel import Channel
from slotrain.pserver.table.checks import pinned, read_only
from slotrain.pserver.table.cuts import MAP_NORESERVE, Cuts, View
from slotrain.pserver.table.disk import BUDGET_MAX, DiskTier, Memory
from slotrain.pserver.table.records import (
    LAST_STEP,
    SHOWS,
    WEIGHTS,
    HashRange,
    Records,
    TableStats,
    joined,
)
from slotrain.pserver.table.rows import cell_count, describe

_HUGE_PAGE = 2 << 20
_LOOK_EVERY_BYTES = 64 << 20
#: With a disk, a journal and the copies of a cut each get this part of the budget on top of it.
_CUT_SHARE = 16
_NUMBERS = itertools.count()
_PLACE = (types.int64, types.int64, types.int64)
_RECORDS = types.int64[::1], types.uint32[:, ::1]
_LIBC = ctypes.CDLL(None)
_BULK_TYPES: dict[Any, tuple[Any, ...]] = {
    bulk.scan: (*_PLACE, types.int64, types.int64, *_RECORDS, cold.ITEMS),
    bulk.scan_copies: (*_PLACE, types.int64, types.int64, *_RECORDS),
    bulk.read: (*_PLACE, *_RECORDS),
    bulk.insert: (*_PLACE, read_only(types.int64), read_only(types.uint32, 2), types.int64),
    bulk.remove: (*_PLACE, read_only(types.int64)),
    loans.move_records: _PLACE,
    halves.convert: (*_PLACE, read_only(types.uint32, 2), _RECORDS[1]),
    bulk.score: (*_PLACE, read_only(types.uint32, 2), types.float32[::1]),
}


@functools.cache
def bulk_kernel(kernel: Any) -> Any:
    return pinned(kernel, *_BULK_TYPES[kernel])


def budget_and_arena(config: StoreConfig) -> tuple[int, int]:
    """The room past the budget lets the last step finish."""
    budget_bytes = config.budget_bytes
    memory = min(layout.ARENA_BYTES_MAX, *(room.total for room in memory_rooms()))
    if (addresses := address_room()) and not budget_bytes:
        # Tables that replace these are made before these are freed, and the rows need room too.
        memory = min(memory, max(addresses.left // 3, 2 * _HUGE_PAGE))
    budget = min(budget_bytes or memory, memory * 4 // 5)
    if config.disk:
        budget = min(budget, budget_bytes or memory // 2, BUDGET_MAX)
        return budget, 2 * budget + (256 << 20)
    return budget, min(memory, budget * 5 // 4 + (256 << 20))


def _set_aside(size_bytes: int) -> mmap.mmap:
    """Only addresses, until they are written."""
    with contextlib.suppress(OSError):
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    raise OverBudgetError(
        f"cannot set aside {size_text(size_bytes)} of addresses for the tables."
        " Lift `ulimit -v`, or set a lower tables.server_memory_gb"
    )


def checked_range(hash_range: HashRange) -> HashRange:
    bits, number = hash_range
    if not (0 <= bits <= 64 - HASH_TAG and 0 <= number < 1 << bits):
        raise BadRequestError(f"{hash_range} is not a range of hashes")
    return hash_range


@contextlib.contextmanager
def _all_locked(lanes: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for lane in range(len(lanes)):
            _LIBC.pthread_mutex_lock(mutex := lanes[lane:].ctypes)
            stack.callback(_LIBC.pthread_mutex_unlock, mutex)
        yield


class HostTables:
    """Owns everything that the kernels reach from `address`. Any thread may call it."""

    def __init__(self, config: StoreConfig, dense: F32, shards: range) -> None:
        self.config = config
        self.dense = dense
        self._budget, arena_bytes = budget_and_arena(config)
        self._next_look = _LOOK_EVERY_BYTES
        self._arena = _set_aside(arena_bytes)
        with contextlib.suppress(AttributeError, OSError):
            self._arena.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
        arena = np.frombuffer(self._arena, np.uint8).ctypes.data

        count, lanes = len(config.tables), layout.LANES
        self._tables = np.array([describe(t, config.seed) for t in config.tables], layout.TABLE)
        self._tallies = np.zeros((lanes, count), layout.TALLY)
        self._indexes = np.zeros((lanes, count, layout.SHARDS // lanes), layout.INDEX)
        self._indexes["slots"] = arena  # an empty slot that all empty indexes share
        self._lanes = np.zeros(lanes, layout.LANE)
        self._lanes["stamp"] = (next(_NUMBERS) % (2**23 - 1) + 1) << 40  # unlike earlier tables'
        for lane in range(lanes):
            _LIBC.pthread_mutex_init(self._lanes[lane:].ctypes, None)

        self._store = store = np.zeros(1, layout.STORE)
        store["taken"], store["arena"], store["arena_bytes"] = 64, arena, arena_bytes
        store["table_count"], store["dense_size"] = count, len(dense)
        store["offset_mask"] = layout.WAITS - 1
        for name in ("tables", "lanes", "tallies", "indexes"):
            store[name] = getattr(self, f"_{name}").ctypes.data
        store["dense"] = dense.ctypes.data
        self._taken = store.view(np.int64).data
        self.address = store.ctypes.data
        self.cuts = Cuts(store, functools.partial(_all_locked, self._lanes))
        #: The latest step of any record that was inserted.
        self._inserted_step, self._inserting = -1, threading.Lock()
        memory = Memory(store, self._arena, self._tables, self._lanes, self._indexes)
        self.disk = DiskTier(config.disk, self._budget, memory, shards) if config.disk else None

    @property
    def unchecked_bytes(self) -> int:
        """Up to this size, `check_budget` has nothing to do."""
        return min(self.disk.unchecked_bytes if self.disk else self._budget, self._next_look)

    def check_budget(self) -> None:
        taken = self._taken[0]
        if self.disk:
            self.disk.make_room()
        elif taken > self._budget:
            limit = " under `ulimit -v`" if address_room() and not self.config.budget_bytes else ""
            raise self._full(
                f"the tables have reached their budget of {self._budget:,} bytes{limit}"
            )
        if taken > self._next_look:
            # Other servers, and the data, may be filling the same machine.
            if self.disk:
                self.disk.heed_the_machine()
            for room in () if self.disk else memory_rooms():
                if room.is_short_for(taken):
                    raise self._full(
                        f"{room.owner} has only {room.left:,} bytes of memory left, with the tables"
                        f" at {taken:,}"
                    )
            self._next_look = taken + _LOOK_EVERY_BYTES

    def _full(self, cause: str) -> OverBudgetError:
        sizes = zip(self.stats(), self.config.tables, strict=True)
        size, name = max(((stats.bytes, table.name) for stats, table in sizes), default=(0, "none"))
        return OverBudgetError(
            f"{cause}; the largest is {name}, with {size:,}. Keep rare rows on a disk with"
            " tables.disk, or halve them with tables.precision: fp16. Or set tables.admit_after,"
            " tables.max_keys or tables.max_unseen_steps, use narrower rows or more servers, or"
            " give the servers more memory and raise tables.server_memory_gb"
        )

    def stats(self) -> list[TableStats]:
        rows, admitted, waiting, evicted = (
            self._tallies[name].sum(axis=0) for name in ("rows", "admitted", "waiting", "evicted")
        )
        size = rows * self._tables["row_bytes"] + waiting * layout.WAITING_BYTES
        size += 8 * self._indexes["size"].sum(axis=(0, 2), dtype=np.int64)
        columns = np.stack([rows, admitted, waiting, evicted, size], axis=1)
        return [TableStats(*values) for values in columns.tolist()]

    def set_history(self, table: int, admitted: int, evicted: int) -> None:
        self._tallies["admitted"][0, table], self._tallies["evicted"][0, table] = admitted, evicted

    def count(self, table: int, waiting: bool) -> int:
        return int(self._tallies["waiting" if waiting else "rows"][:, table].sum())

    def cell_count(self, table: int, waiting: bool) -> int:
        if not 0 <= table < len(self.config.tables):
            raise UnknownTableError(f"there is no table {table}, only {len(self.config.tables)}")
        return cell_count(self.config.tables[table], waiting)

    def export(
        self, table: int, waiting: bool, hash_range: HashRange, counts_only: bool = False
    ) -> Records:
        cells = self._stored_cells(table, waiting)
        cells = min(cells, WEIGHTS) if counts_only else cells
        stored = self._scan(self._scan_both_tiers, table, waiting, hash_range, cells)
        return self._unpacked(table, stored)

    def cut(self, number: int, steps: int) -> bool:
        """False if it cannot be held, as when imported rows' last steps would pass for changes."""
        if self._inserted_step >= steps:
            return False
        keys = self._indexes["used"].transpose(2, 0, 1).reshape(layout.SHARDS, -1).astype(np.int64)
        most_bytes = self.disk.budget // _CUT_SHARE if self.disk else sys.maxsize
        return self.cuts.make(number, steps, keys, self._tables["row_bytes"], most_bytes)

    def export_cut(
        self, table: int, waiting: bool, hash_range: HashRange, view: View
    ) -> tuple[Records, U64]:
        """The records as they were at the cut, and with `view.since` the keys that have gone."""
        cells, gone = self._stored_cells(table, waiting), np.empty(0, np.uint64)
        if not view.cut:
            return self.export(table, waiting, hash_range), gone
        self.cuts.check(view.cut, hash_range)
        if view.since:
            wanted, were = self.cuts.changed(view, table, hash_range)
            now = self._read(table, waiting, wanted)
        else:
            now = self._scan(self._scan_both_tiers, table, waiting, hash_range, cells)
        # Read second, so that a record which changes in between is found twice and not never.
        copies = self._scan(bulk_kernel(bulk.scan_copies), table, waiting, hash_range, cells)
        if view.since:
            copies = copies.where(np.isin(copies.hashes, wanted, assume_unique=True))
        records, unchanged = now, now.cells[:, LAST_STEP] < self.cuts.steps
        if len(copies.hashes) or not unchanged.all():
            records = joined([now, copies])
            places = np.flatnonzero(np.append(unchanged, np.ones(len(copies.hashes), bool)))
            records = records.where(places[np.unique(records.hashes[places], return_index=True)[1]])
        if view.since:
            earlier = wanted[were == (changes.WAITING if waiting else changes.ROW)]
            gone = earlier[~np.isin(earlier, records.hashes, assume_unique=True)]
        self.cuts.check(view.cut, hash_range)
        return self._unpacked(table, records), gone

    def _stored_cells(self, table: int, waiting: bool) -> int:
        cells = self.cell_count(table, waiting)
        return cells if waiting else int(self._tables["row_bytes"][table]) // 4 - 1

    def _unpacked(self, table: int, records: Records) -> Records:
        return self._converted(table, records, False, self.cell_count(table, False))

    def _converted(self, table: int, records: Records, packs: bool, cell_count: int) -> Records:
        if records.cells.shape[1] <= WEIGHTS or not self._tables["is_half"][table]:
            return records
        cells = np.empty((len(records.hashes), cell_count), np.uint32)
        bulk_kernel(halves.convert)(self.address, table, packs, records.cells, cells)
        return records._replace(cells=cells)

    def _fetched(self, table: int, hashes: U64) -> Iterator[slice]:
        """Parts of the keys, each read from any disk in one go and then given room."""
        size = self.disk.batch_keys if self.disk else len(hashes) or 1
        for first in range(0, len(hashes) or 1, size):
            part = slice(first, first + size)
            if self.disk:
                self.disk.fetch(table, hashes[part], cold.AHEAD_OF_BULK)
            yield part
            if self.disk:
                self.disk.make_room()

    def _read(self, table: int, waiting: bool, hashes: U64) -> Records:
        place, parts = (self.address, table, waiting * layout.WAITS), []
        for part in self._fetched(table, hashes):
            own = Records.blank(len(hashes[part]), self._stored_cells(table, waiting))
            own.hashes[:] = hashes[part]
            count = bulk_kernel(bulk.read)(*place, own.hashes.view("i8"), own.cells)
            parts.append(own.where(slice(count)))
        return joined(parts)

    def _scan_both_tiers(self, *arguments: Any) -> int:
        """`bulk.scan`, completed from the disk, which is read with no lock held."""
        hashes, cells = arguments[-2:]
        items = np.empty(len(hashes) if self.disk else 0, layout.ITEM)
        with self.disk.log.reading() if self.disk else contextlib.nullcontext():
            count, listed = bulk_kernel(bulk.scan)(*arguments, items)
            if listed:
                cold.read(self.address, items := items[:listed], 4, cells.strides[0])
        if self.disk:
            self.disk.check()
        if listed:
            hashes[(items["target"] - cells.ctypes.data) // cells.strides[0]] |= items["check"]
            # Only keys that share a tag can be out of order.
            order = hashes[:count].view(np.uint64).argsort(kind="stable")
            moved = np.flatnonzero(order != np.arange(count))
            hashes[moved], cells[moved] = hashes[order[moved]], cells[order[moved]]
        return int(count)

    def _scan(
        self, kernel: Any, table: int, waiting: bool, hash_range: HashRange, cells: int
    ) -> Records:
        checked_range(hash_range)
        place = self.address, table, waiting * layout.WAITS
        room = (self.count(table, waiting) >> hash_range.bits) * 9 // 8 + 256
        while True:
            found = Records.blank(room, cells)
            bounds = hash_range.first >> HASH_TAG, hash_range.last >> HASH_TAG
            count = kernel(*place, *bounds, found.hashes.view("i8"), found.cells)
            if count >= 0:
                return found.where(slice(count))
            room *= 4

    def insert(self, table: int, waiting: bool, records: Records, expected: int) -> None:
        shape = len(records.hashes), self.cell_count(table, waiting)
        if records.cells.shape != shape:
            raise BadRequestError(f"cells of shape {records.cells.shape} came, not {shape}")
        values = records.cells[:, SHOWS : WEIGHTS + self.config.tables[table].width]
        name, floats = self.config.tables[table].name, values.view(np.float32)
        if not np.isfinite(floats).all():
            raise BadRequestError(f"a weight or a count for table {name} is not finite")
        if self._tables["is_half"][table]:
            weights = floats[:, WEIGHTS - SHOWS :]
            if (size := max(weights.max(initial=0), -weights.min(initial=0))) > halves.HALF_MAX:
                raise BadRequestError(
                    f"table {name} has a weight of size {size:g}, which does not fit fp16;"
                    " give it the precision fp32"
                )
        place = self.address, table, waiting * layout.WAITS
        latest = int(records.cells[:, LAST_STEP].max()) if shape[0] else -1
        self.cuts.forget()
        with self._inserting:
            self._inserted_step = max(self._inserted_step, latest)
        expected = min(expected, 1 << 39)  # so that an index's size fits its 32 bits
        cells = self._stored_cells(table, waiting)
        for part in self._fetched(table, records.hashes):
            own = self._converted(table, records.where(part), True, cells)
            bulk_kernel(bulk.insert)(*place, own.hashes.view("i8"), own.cells, expected)
        self.check_budget()

    def remove(self, table: int, waiting: bool, hashes: U64) -> None:
        self.cell_count(table, waiting)
        place = self.address, table, waiting * layout.WAITS
        for part in self._fetched(table, hashes):
            bulk_kernel(bulk.remove)(*place, hashes[part].view("i8"))
        if self.disk:
            self.disk.make_room(after_removing=True)

    def move_records(self, channel: Channel, action: int) -> None:
        bulk_kernel(loans.move_records)(self.address, channel.address, action)
        if self.disk:
            self.disk.make_room()

    def scores(self, table: int, records: Records, steps: int) -> F32:
        scores = np.empty(len(records.hashes), np.float32)
        bulk_kernel(bulk.score)(self.address, table, steps, records.cells, scores)
        return scores
