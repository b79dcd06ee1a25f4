"""Keeps tables within their budget, with the records that are least needed on a disk.

The index stays in memory, so a key that has no record costs no read.
"""

import contextlib
import ctypes
import errno
import itertools
import logging
import mmap
import os
import threading
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from slotrain._memory import Room, memory_rooms, size_text
from slotrain._native import U64, code_address
from slotrain.pserver.faults import DiskError, OverBudgetError
from slotrain.pserver.kernels import cold, layout, spill
from slotrain.pserver.kernels.layout import LANES, USED
from slotrain.pserver.kernels.space import BLOCK_BYTES
from slotrain.pserver.table.checks import pinned
from slotrain.pserver.table.log import FILE_BYTES_MAX, Log, readers

log = logging.getLogger(__name__)

#: The arena is twice the budget, and a slot's offset has 35 bits.
BUDGET_MAX = 60 << 30
#: The share of its room that a lane keeps, so that the rest can fill before its next turn.
_KEPT_SHARE = 0.85
#: Of the budget. With less left by the index, no step's rows would stay long enough.
_ROOM_SHARE_MIN = 1 / 16
_SEGMENT_BYTES_MAX = 1 << 20
_LOOK_EVERY_S = 2.0
_LIBC = ctypes.CDLL(None)


class DiskStats(NamedTuple):
    """Since the tables were last loaded."""

    #: Keys, in training and in evaluation.
    pulled: int = 0
    #: Records that were read for them before they were needed, and while a step waited.
    read_ahead: int = 0
    read_late: int = 0
    memory_bytes: int = 0
    disk_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        return max(1 - (self.read_ahead + self.read_late) / max(self.pulled, 1), 0)


def disk_kernels() -> tuple[Any, Any]:
    """Load them all. Returns the two that other kernels call by address."""
    integer = types.int64
    pinned(spill.list_records, integer, integer, types.uint8[::1], integer, cold.ITEMS)
    pinned(spill.choose, integer, cold.ITEMS, integer, integer)
    pinned(spill.seal, integer, cold.ITEMS, integer)
    pinned(spill.settle, integer, integer, cold.ITEMS, integer)
    for kernel in spill.renew, spill.evacuate, spill.free_blocks:
        pinned(kernel, integer, integer)
    return pinned(cold.read, *cold.READ_TYPES), pinned(cold.fetch, *cold.FETCH_TYPES)


def block_bytes(budget: int, widest_row_bytes: int) -> int:
    return 1 << (max(BLOCK_BYTES, budget // 2048, 8 * widest_row_bytes) - 1).bit_length()


class Memory(NamedTuple):
    """What the kernels reach from `store`. The thread that writes may outlive its tables."""

    store: NDArray[Any]
    arena: mmap.mmap
    tables: NDArray[Any]
    lanes: NDArray[Any]
    indexes: NDArray[Any]


class DiskTier:
    """Any thread may call it."""

    def __init__(self, folder: str, budget: int, memory: Memory, shards: range) -> None:
        self.budget, self._folder, self._memory = budget, folder, memory
        self._address, self._taken = memory.store.ctypes.data, memory.store.view(np.int64).data
        self._shards = [own for n in range(LANES) if (own := [s for s in shards if s % LANES == n])]
        self._turns = itertools.cycle(self._shards)
        #: By shard, the latest step that it had at its last turn.
        self._listed_at = dict.fromkeys(shards, 0)
        widest = int(memory.tables["row_bytes"].max(initial=1))
        self._block_bytes = block_bytes(budget, widest)
        if budget < (least := 2 * len(self._shards) * self._block_bytes):
            raise OverBudgetError(
                f"with a disk, these tables need a budget of {size_text(least)} at least, and have"
                f" {size_text(budget)}; raise tables.server_memory_gb"
            )
        self.log = Log(folder, min(16 * self._block_bytes, _SEGMENT_BYTES_MAX))
        #: So many keys at a time do not take the tables far past their budget.
        self.batch_keys = max(budget // 32 // widest, 64)
        with contextlib.suppress(OSError):  # A freed block must not stay within a huge page.
            is_huge = self._block_bytes >= 2 << 20
            memory.arena.madvise(mmap.MADV_HUGEPAGE if is_huge else mmap.MADV_NOHUGEPAGE)
        self._install(len(memory.arena) // self._block_bytes)
        self._cleaning, self._writer = threading.Lock(), ThreadPoolExecutor(1, "slotrain-disk")
        self._written: Future[None] = Future()
        self._written.set_result(None)
        #: Past this, records go to the disk in the background.
        self._high = budget // 2
        self._looked_at = time.monotonic()
        self._shortage: Room | None = None

    def _install(self, count: int) -> None:
        store, self._disk = self._memory.store, np.zeros(1, layout.DISK)
        # The first block has the slot that empty indexes share.
        self._free_blocks, self._owners = np.arange(count - 1, 0, -1), np.zeros(count, np.int64)
        self._fields = fields = self._disk[0]
        _LIBC.pthread_mutex_init(self._disk.ctypes, None)
        fields["free_blocks"] = self._free_blocks.ctypes.data
        fields["owners"] = self._owners.ctypes.data
        fields["block_count"], fields["free_count"] = count, count - 1
        fields["block_bytes"] = self._block_bytes
        fields["block_slots_max"] = max(self._block_bytes // 8, mmap.PAGESIZE) // 8
        fields["live"] = self.log.live.ctypes.data
        fields["segment_bits"] = self.log.segment_bytes.bit_length() - 1
        self._readers = readers(os.getpid())
        fields["readers"] = self._readers[0].ctypes.data
        fields["read"], fields["fetch"] = map(code_address, disk_kernels())
        self._memory.lanes["space"] = 1 + np.arange(LANES)
        store["disk"], store["offset_mask"] = self._disk.ctypes.data, USED - 1
        own_pages = self._memory.indexes, int(fields["block_slots_max"])
        weakref.finalize(self, _unmap, *own_pages).atexit = False

    def stats(self) -> DiskStats:
        counts = (int(self._memory.lanes[name].sum()) for name in DiskStats._fields[:3])
        return DiskStats._make([*counts, self._taken[0] % layout.FAILED_BYTES, self.log.size_bytes])

    @property
    def unchecked_bytes(self) -> int:
        return self._high if self._written.done() else self.budget

    def heed_the_machine(self) -> None:
        """Lower the budget if memory is short. Where a record lies changes no result."""
        self._looked_at, taken = time.monotonic(), self._taken[0]
        short = [room for room in memory_rooms() if room.is_short_for(taken)]
        lower = max(taken * 15 // 16, (self.budget - self._room()) * 4 // 3) if short else 0
        if short and lower < self.budget:
            if not self._shortage:
                log.warning("%s, so the tables keep fewer rows in memory", short[0])
            self.budget, self._high, self._shortage = lower, min(self._high, lower), short[0]

    def make_room(self, after_removing: bool = False) -> None:
        """Set the writer going if it is time, and wait only if the budget is spent."""
        self.check()
        if self._written.done() and (after_removing or self._taken[0] > self._high):
            self._written.result()
            self._written = self._writer.submit(self._clean_while_due)
        for turn in itertools.count():
            if self._taken[0] <= self.budget:
                return
            with self._cleaning:
                rounds = turn // len(self._shards)
                if rounds > 2:
                    raise self._full()
                if self._taken[0] > self.budget:
                    self._clean_lane(next(self._turns), 0 if rounds else _KEPT_SHARE)

    def check(self) -> None:
        """After a fault, nothing that the kernels have read or changed may be trusted."""
        if not (fault := int(self._fields["fault"])):
            return
        if fault == layout.SPENT:
            raise OverBudgetError(
                f"the rows of one step, or the index, take far more than the tables' budget of"
                f" {self.budget:,} bytes; raise tables.server_memory_gb"
            )
        causes = {
            layout.DAMAGED: "a row came back damaged, so the disk may be failing",
            errno.ENOSPC: f"the disk is full, with {size_text(self.log.size_bytes)} of rows on it",
            errno.EFBIG: f"the file can grow no further than {size_text(self.log.size_bytes)} (the"
            f" most is {size_text(FILE_BYTES_MAX)} for a server, or the process's `ulimit -f`)",
        }
        raise DiskError(
            f"tables.disk: in {self._folder}, {causes.get(fault) or os.strerror(fault)}."
            " Checkpoints are unharmed: the job can resume with another folder, or more servers"
        )

    def fetch(self, tables: Any, hashes: U64, purpose: int) -> None:
        """Read these keys' records, ahead of their use. `tables` is one number, or one for each."""
        entries = np.zeros(len(hashes), layout.ENTRY)
        entries["hash"], entries["table"] = hashes.view(np.int64), tables
        lanes = (hashes >> np.uint64(56)).astype(np.uint8) % LANES
        entries = entries.take(lanes.argsort(kind="stable"))
        bounds = np.bincount(lanes, minlength=LANES).cumsum().tolist()
        for lane, (start, stop) in enumerate(itertools.pairwise([0, *bounds])):
            for at in range(start, stop, self.batch_keys):
                own = entries[at : min(at + self.batch_keys, stop)]
                with self.log.reading():
                    first = own.ctypes.data
                    cold.fetch(self._address, lane, first, first + own.nbytes, purpose)
                self.make_room()

    def _room(self) -> int:
        """What the index leaves for rows. Small ones waste some of the blocks that they lie in."""
        sizes = self._memory.indexes["size"].astype(np.int64)
        small = sizes[sizes <= self._fields["block_slots_max"]].sum()
        open_blocks = len(self._shards) * self._block_bytes
        return self.budget - int(8 * sizes.sum() + 2 * small) - open_blocks

    def _full(self) -> OverBudgetError:
        keys = self._memory.indexes["used"].sum(dtype=np.int64)
        remedy = "Raise tables.server_memory_gb"
        if self._shortage:
            remedy = f"That budget was lowered, as {self._shortage}. Free some memory"
        return OverBudgetError(
            f"the index of {keys:,} keys stays in memory, and leaves too little of the tables'"
            f" budget of {self.budget:,} bytes for rows. {remedy}, use more servers,"
            " or set tables.max_keys or tables.max_unseen_steps"
        )

    def _clean_while_due(self) -> None:
        # A fault is met again by the thread that runs out of room, and raised there.
        with contextlib.suppress(DiskError, OverBudgetError):
            while self._taken[0] > self._high or self.log.is_wasteful:
                with self._cleaning:
                    self._clean_lane(next(self._turns), _KEPT_SHARE)

    def _clean_lane(self, shards: list[int], kept_share: float) -> None:
        self.check()
        if time.monotonic() > self._looked_at + _LOOK_EVERY_S:
            self.heed_the_machine()
        if (room := self._room()) < _ROOM_SHARE_MIN * self.budget:
            raise self._full()
        # While a lane is cleaned it is there twice, and the others go on growing.
        lane_bytes = room // (len(self._shards) + 2)
        self._high = self.budget - 2 * lane_bytes
        spill.renew(self._address, shards[0])
        try:
            for shard in shards:
                with self.log.reading():
                    self._write(shard, int(kept_share * lane_bytes / len(shards)))
                spill.evacuate(self._address, shard)
            self.log.tidy()
        except OSError as error:
            self._fields["fault"], self._taken[0] = error.errno, layout.FAILED_BYTES
        spill.free_blocks(self._address, shards[0])
        self.check()

    def _write(self, shard: int, kept_bytes: int) -> None:
        """The shard's records beyond so many bytes, and those in segments that are mostly dead."""
        keys = int(self._memory.indexes["used"][shard % LANES, :, shard // LANES].sum())
        items, moved_bytes = np.empty(keys, layout.ITEM), max(kept_bytes, self.log.segment_bytes)
        count = spill.list_records(self._address, shard, self.log.sparse(), moved_bytes, items)
        limits = kept_bytes, self._listed_at[shard]
        count, self._listed_at[shard] = spill.choose(self._address, items[:count], *limits)
        items = items[:count]
        sizes = cold.disk_bytes.py_func(items["size"].astype(np.int64))  # type: ignore[attr-defined]
        ends, first = sizes.cumsum(), 0
        while first < len(items):
            origin, address, room = self.log.room(int(sizes[first]))
            before = ends[first] - sizes[first]
            part = slice(first, first := int(ends.searchsorted(before + room, "right")))
            own, self._fields["file"] = items[part], self.log.file
            own["target"] = address + 4 + ends[part] - sizes[part] - before
            if not cold.read(self._address, own, 0, room):
                return
            spill.seal(self._address, own, origin)
            self.log.write(int(ends[first - 1] - before))
            spill.settle(self._address, shard, own, origin)


def _unmap(indexes: NDArray[Any], block_slots_max: int) -> None:
    for address, size, _ in indexes[indexes["size"] > block_slots_max].tolist():
        _LIBC.munmap(ctypes.c_void_p(address), ctypes.c_size_t(8 * size))
