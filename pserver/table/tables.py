"""The memory of a set of tables, and the calls that work on it in bulk."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import mmap
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import types

from slotrain._memory import address_room, memory_rooms, size_text
from slotrain._native import F32, U64
from slotrain.pserver.config import StoreConfig, TableConfig
from slotrain.pserver.faults import BadRequestError, OverBudgetError, UnknownTableError
from slotrain.pserver.kernels import bulk, changes, layout, loans
from slotrain.pserver.kernels.index import HASH_TAG
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.pserver.table.channel import Channel
from slotrain.pserver.table.checks import Shapes, pinned, read_only
from slotrain.pserver.table.cuts import Cuts, View
from slotrain.pserver.table.records import (
    LAST_STEP,
    SHOWS,
    WAITING_CELLS,
    WEIGHTS,
    HashRange,
    Records,
    TableStats,
    joined,
)

_HUGE_PAGE = 2 << 20
_LOOK_EVERY_BYTES = 64 << 20
_NUMBERS = itertools.count()
_PLACE = (types.int64, types.int64, types.int64)
_RECORDS = types.int64[::1], types.uint32[:, ::1]
_LIBC = ctypes.CDLL(None)
_BULK_TYPES: dict[Any, tuple[Any, ...]] = {
    bulk.scan: (*_PLACE, types.int64, types.int64, *_RECORDS),
    bulk.scan_copies: (*_PLACE, types.int64, types.int64, *_RECORDS),
    bulk.read: (*_PLACE, *_RECORDS),
    bulk.insert: (*_PLACE, read_only(types.int64), read_only(types.uint32, 2), types.int64),
    bulk.remove: (*_PLACE, read_only(types.int64)),
    loans.move_records: _PLACE,
    bulk.score: (*_PLACE, read_only(types.uint32, 2), types.float32[::1]),
}


@functools.cache
def bulk_kernel(kernel: Any) -> Any:
    return pinned(kernel, *_BULK_TYPES[kernel])


def state_floats(table: TableConfig) -> int:
    settings = table.settings
    return 0 if settings.frozen else OPTIMIZERS[settings.optimizer.name].state_floats(table.width)


def cell_count(table: TableConfig, waiting: bool) -> int:
    return WAITING_CELLS if waiting else WEIGHTS + table.width + state_floats(table)


def record_shapes(config: StoreConfig) -> Shapes:
    """Of exchanges in which keys travel with their whole records."""
    return Shapes(config.tables, 0, [1 + cell_count(table, False) for table in config.tables])


def _budget_and_arena(budget_bytes: int | None) -> tuple[int, int]:
    """The room past the budget lets the last step finish."""
    memory = min(layout.ARENA_BYTES_MAX, *(room.total for room in memory_rooms()))
    if (addresses := address_room()) and not budget_bytes:
        # Tables that replace these are made before these are freed, and the rows need room too.
        memory = min(memory, max(addresses.left // 3, 2 * _HUGE_PAGE))
    budget = min(budget_bytes or memory, memory * 4 // 5)
    return budget, min(memory, budget * 5 // 4 + (256 << 20))


def _set_aside(size_bytes: int) -> mmap.mmap:
    """Only addresses, until they are written."""
    with contextlib.suppress(OSError):
        return mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    raise OverBudgetError(
        f"cannot set aside {size_text(size_bytes)} of addresses for the tables."
        " Lift `ulimit -v`, or set a lower tables.server_memory_gb"
    )


def describe(table: TableConfig, seed: int) -> tuple[Any, ...]:
    """The fields of `layout.TABLE`."""
    settings, optimizer = table.settings, table.settings.optimizer
    own = [getattr(optimizer, name) for name in OPTIMIZERS[optimizer.name].defaults]
    salt = hashlib.sha256(f"{seed}/{table.name}".encode()).digest()[:8]
    fields = {
        **settings.model_dump(),
        "width": table.width,
        "row_bytes": 4 + 4 * cell_count(table, False),
        "optimizer": list(OPTIMIZERS).index(optimizer.name),
        "salt": int.from_bytes(salt, "little", signed=True),
        "lr": optimizer.lr,
        "l2": optimizer.l2,
        **{f"own{i}": value for i, value in enumerate(own)},
    }
    return tuple(fields.get(name, 0) for name in layout.TABLE.names or ())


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

    def __init__(self, config: StoreConfig, dense: F32) -> None:
        self.config = config
        self.dense = dense
        self._budget, arena_bytes = _budget_and_arena(config.budget_bytes)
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
        for name in ("tables", "lanes", "tallies", "indexes"):
            store[name] = getattr(self, f"_{name}").ctypes.data
        store["dense"] = dense.ctypes.data
        self._taken = store.view(np.int64).data
        self.address = store.ctypes.data
        self.cuts = Cuts(store, functools.partial(_all_locked, self._lanes))
        #: The latest step of any record that was inserted.
        self._inserted_step, self._inserting = -1, threading.Lock()

    @property
    def unchecked_bytes(self) -> int:
        """Up to this size, `check_budget` has nothing to do."""
        return min(self._budget, self._next_look)

    def check_budget(self) -> None:
        taken = self._taken[0]
        if taken > self._budget:
            limit = " under `ulimit -v`" if address_room() and not self.config.budget_bytes else ""
            raise self._full(
                f"the tables have reached their budget of {self._budget:,} bytes{limit}"
            )
        if taken > self._next_look:
            # Other servers, and the data, may be filling the same machine.
            for room in memory_rooms():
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
            f"{cause}; the largest is {name}, with {size:,}. Set"
            " tables.admit_after, tables.max_keys or tables.max_unseen_steps, use narrower rows or"
            " more servers, or give the servers more memory and raise tables.server_memory_gb"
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
        cells = self.cell_count(table, waiting)
        cells = min(cells, WEIGHTS) if counts_only else cells
        return self._scan(bulk.scan, table, waiting, hash_range, cells)

    def cut(self, number: int, steps: int) -> bool:
        """False if it cannot be held, as when imported rows' last steps would pass for changes."""
        if self._inserted_step >= steps:
            return False
        keys = self._indexes["used"].transpose(2, 0, 1).reshape(layout.SHARDS, -1).astype(np.int64)
        return self.cuts.make(number, steps, keys, self._tables["row_bytes"])

    def export_cut(
        self, table: int, waiting: bool, hash_range: HashRange, view: View
    ) -> tuple[Records, U64]:
        """The records as they were at the cut, and with `view.since` the keys that have gone."""
        cells, gone = self.cell_count(table, waiting), np.empty(0, np.uint64)
        if not view.cut:
            return self.export(table, waiting, hash_range), gone
        self.cuts.check(view.cut, hash_range)
        if view.since:
            wanted, were = self.cuts.changed(view, table, hash_range)
            now = Records(wanted.copy(), np.empty((len(wanted), cells), np.uint32))
            place = self.address, table, waiting * layout.WAITS
            now = now.where(slice(bulk_kernel(bulk.read)(*place, now.hashes.view("i8"), now.cells)))
        else:
            now = self.export(table, waiting, hash_range)
        # Read second, so that a record which changes in between is found twice and not never.
        copies = self._scan(bulk.scan_copies, table, waiting, hash_range, cells)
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
        return records, gone

    def _scan(
        self, kernel: Any, table: int, waiting: bool, hash_range: HashRange, cells: int
    ) -> Records:
        checked_range(hash_range)
        place = self.address, table, waiting * layout.WAITS
        room = (self.count(table, waiting) >> hash_range.bits) * 9 // 8 + 256
        while True:
            found = Records.blank(room, cells)
            bounds = hash_range.first >> HASH_TAG, hash_range.last >> HASH_TAG
            count = bulk_kernel(kernel)(*place, *bounds, found.hashes.view("i8"), found.cells)
            if count >= 0:
                return found.where(slice(count))
            room *= 4

    def insert(self, table: int, waiting: bool, records: Records, expected: int) -> None:
        shape = len(records.hashes), self.cell_count(table, waiting)
        if records.cells.shape != shape:
            raise BadRequestError(f"cells of shape {records.cells.shape} came, not {shape}")
        values = records.cells[:, SHOWS : WEIGHTS + self.config.tables[table].width]
        if not np.isfinite(values.view(np.float32)).all():
            name = self.config.tables[table].name
            raise BadRequestError(f"a weight or a count for table {name} is not finite")
        place = self.address, table, waiting * layout.WAITS
        latest = int(records.cells[:, LAST_STEP].max()) if shape[0] else -1
        self.cuts.forget()
        with self._inserting:
            self._inserted_step = max(self._inserted_step, latest)
        expected = min(expected, 1 << 39)  # so that an index's size fits its 32 bits
        bulk_kernel(bulk.insert)(*place, records.hashes.view("i8"), records.cells, expected)
        self.check_budget()

    def remove(self, table: int, waiting: bool, hashes: U64) -> None:
        self.cell_count(table, waiting)
        bulk_kernel(bulk.remove)(self.address, table, waiting * layout.WAITS, hashes.view("i8"))

    def move_records(self, channel: Channel, action: int) -> None:
        bulk_kernel(loans.move_records)(self.address, channel.address, action)

    def scores(self, table: int, records: Records, steps: int) -> F32:
        scores = np.empty(len(records.hashes), np.float32)
        bulk_kernel(bulk.score)(self.address, table, steps, records.cells, scores)
        return scores
