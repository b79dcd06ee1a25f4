"""Moving records to the disk, and freeing their memory. One thread at a time does so.

It goes through a lane shard by shard: it lists the records, writes some, and moves the rest to new
blocks, so that in the end all of the lane's old blocks are free. No lock is held while it writes.
A record that is used meanwhile has its mark again, and stays.
"""

import mmap
from typing import Any

import numpy as np

from slotrain._native import U8, copy_bytes, inline, jit, prefetch
from slotrain._native.memory import advise, fetch_add, int64s, lock, uint32s, unlock
from slotrain.pserver.kernels.cold import (
    Items,
    checksum,
    count_live,
    place_of,
)
from slotrain.pserver.kernels.index import index_address, record_bytes, record_of
from slotrain.pserver.kernels.layout import (
    COLD,
    DISK_UNIT,
    LANE_BYTES,
    LANES,
    USED,
    disk_at,
    index_at,
    lane_at,
    record_at,
    store_at,
)
from slotrain.pserver.kernels.space import allocate, has_own_pages

_AHEAD = 16
#: A float's exponent and its next three bits, which rank it to within an eighth.
_GRADES = 2048


@inline
def _lane_of(store: int, shard: int) -> int:
    return int(store_at(store).lanes + (shard & (LANES - 1)) * LANE_BYTES)


@inline
def _is_hot(slot: int) -> bool:
    """In one comparison, since a branch on whether a slot is empty cannot be foreseen."""
    return bool(np.uint64((slot & (2 * COLD - 1)) - 1) < np.uint64(COLD - 1))


@jit
def list_records(store: int, shard: int, sparse: U8, sparse_bytes: int, items: Items) -> int:
    """Those in memory, whose marks it clears, and up to so many bytes from `sparse` segments.

    The last of those flags is 0, and stands for no segment.
    """
    shift, none = np.uint64(disk_at(store_at(store).disk).segment_bits), np.uint64(len(sparse) - 1)
    count = 0
    lock(_lane_of(store, shard))
    # So that a push looks for its records again, and marks them.
    lane_at(_lane_of(store, shard)).stamp += 1
    for table in range(store_at(store).table_count):
        address = index_address(store, table, shard << 56)
        slots = int64s(index_at(address).slots)
        for place in range(index_at(address).size):
            slot = slots[place]
            segment = np.uint64(DISK_UNIT * ((slot & (2 * COLD - 1)) - COLD)) >> shift
            if not _is_hot(slot) + sparse[min(segment, none)] or count == len(items):
                continue
            if not slot & COLD:
                slots[place] = slot & ~USED
            elif sparse_bytes > 0:
                sparse_bytes -= record_bytes(store, table, slot)
            else:
                continue
            items[count].slot, items[count].index = slot, address
            items[count].size = record_bytes(store, table, slot)
            count += 1
    unlock(_lane_of(store, shard))
    return count


@inline
def _grade(item: Any, newest: int, listed_at: int) -> int:
    """Records that still await their push come first, then the most shown for age and size."""
    worth = np.float32(item.worth / np.float32(newest - item.last_step + 1))
    is_awaited = item.slot & USED != 0 and item.last_step <= listed_at
    return int((worth.view(np.int32) >> 20 & (_GRADES - 1)) + _GRADES * is_awaited)


@jit
def choose(store: int, items: Items, kept_bytes: int, listed_at: int) -> tuple[int, int]:
    """Move to the front all but so many bytes of those in memory.

    Returns their number, and the latest step of any, which is the next turn's `listed_at`.
    """
    newest, sizes = 0, np.zeros(2 * _GRADES, np.int64)
    for i in range(len(items)):
        prefetch(record_of(store, items[min(i + _AHEAD, len(items) - 1)].slot))
        item = items[i]
        if not item.slot & COLD:
            record = record_at(record_of(store, item.slot))
            item.last_step, item.worth = record.last_step, (record.shows + 1) / item.size
            newest = max(newest, item.last_step + 0)
    for i in range(len(items)):
        if not items[i].slot & COLD:
            sizes[_grade(items[i], newest, listed_at)] += items[i].size
    lowest, count = len(sizes) - 1, 0
    while lowest and sizes[lowest] <= kept_bytes:
        kept_bytes -= sizes[lowest]
        lowest -= 1
    for i in range(len(items)):
        grade = -1 if items[i].slot & COLD else _grade(items[i], newest, listed_at)
        kept_bytes -= items[i].size if grade == lowest else 0
        if grade < lowest or (grade == lowest and kept_bytes < 0):
            items[count] = items[i]
            count += 1
    return count, newest


@inline
def _cold_slot(slot: int, position: int) -> int:
    return slot & -2 * COLD | COLD | position // DISK_UNIT


@jit
def seal(store: int, items: Items, buffer: int) -> None:
    """Complete the records at their targets, where those from the disk are already.

    `buffer` is the address that position 0 would have.
    """
    for i in range(len(items)):
        item, stored = items[i], items[i].target - 4
        prefetch(record_of(store, items[min(i + _AHEAD, len(items) - 1)].slot))
        if not item.slot & COLD:
            copy_bytes(item.target, record_of(store, item.slot), item.size)
        slot = _cold_slot(item.slot, stored - buffer)
        uint32s(stored)[0] = checksum(stored, item.size, slot, item.index)


@jit
def settle(store: int, shard: int, items: Items, buffer: int) -> None:
    """Once they are written, point the slots that nobody has touched at the disk."""
    lock(_lane_of(store, shard))
    for i in range(len(items)):
        item, index = items[i], index_at(items[i].index)
        before = item.slot if item.slot & COLD else item.slot & ~USED
        place = place_of(index, before)
        if place >= 0:
            int64s(index.slots)[place] = slot = _cold_slot(before, item.target - 4 - buffer)
            count_live(store, slot, item.size, 1)
            if before & COLD:
                count_live(store, before, item.size, -1)
    unlock(_lane_of(store, shard))


@jit
def renew(store: int, lane: int) -> None:
    """From now on the lane takes new blocks, under the other of its two names."""
    lock(_lane_of(store, lane))
    fields = lane_at(_lane_of(store, lane))
    fields.space, fields.cursor, fields.limit = -fields.space, 0, 0
    unlock(_lane_of(store, lane))


@inline
def _is_old(store: int, space: int, address: int) -> bool:
    disk = disk_at(store_at(store).disk)
    return bool(int64s(disk.owners)[(address - store_at(store).arena) // disk.block_bytes] != space)


@jit
def evacuate(store: int, shard: int) -> None:
    """Move the shard's records and small indexes out of the old blocks."""
    lane = lane_at(_lane_of(store, shard))
    lock(_lane_of(store, shard))
    lane.stamp += 1
    for table in range(store_at(store).table_count):
        index = index_at(index_address(store, table, shard << 56))
        size = index.size + 0
        if size and not has_own_pages(store, size) and _is_old(store, lane.space, index.slots):
            moved = (allocate(store, shard & (LANES - 1), 8 * size + 4) + 4) & -8
            if not moved:
                break
            copy_bytes(moved, index.slots, 8 * size)
            index.slots = moved
        slots = int64s(index.slots)
        for place in range(size):
            slot = slots[place]
            if _is_hot(slot) and _is_old(store, lane.space, record_of(store, slot)):
                size_bytes = record_bytes(store, table, slot)
                moved = allocate(store, shard & (LANES - 1), size_bytes)
                if moved:
                    copy_bytes(moved, record_of(store, slot), size_bytes)
                    slots[place] = slot & -USED | (moved - store_at(store).arena) >> 2
    unlock(_lane_of(store, shard))


@jit
def free_blocks(store: int, lane: int) -> None:
    """Give the old blocks to any lane. Pages that no lane took since last time go to the system."""
    disk, old = disk_at(store_at(store).disk), -lane_at(_lane_of(store, lane)).space
    lock(store_at(store).disk)
    for place in range(disk.free_count - disk.resident_count, disk.free_count):
        address = store_at(store).arena + int64s(disk.free_blocks)[place] * disk.block_bytes
        advise(address, disk.block_bytes, mmap.MADV_DONTNEED)
    disk.resident_count = 0
    for block in range(0 if disk.fault else disk.block_count):
        if int64s(disk.owners)[block] == old:
            int64s(disk.owners)[block] = 0
            int64s(disk.free_blocks)[disk.free_count] = block
            disk.free_count += 1
            disk.resident_count += 1
    fetch_add(store, -disk.resident_count * disk.block_bytes)
    unlock(store_at(store).disk)
