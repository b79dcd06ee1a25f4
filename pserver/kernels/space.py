"""Memory for records and indexes. The caller holds the lane's lock.

Without a disk it is cut from the arena for good. With one, it must pass from table to table and
from records to indexes, so it comes in blocks that `spill.py` empties and hands back.
"""

import mmap
from typing import Any

from slotrain._native import inline
from slotrain._native.memory import (
    fetch_add,
    int64s,
    lock,
    map_pages,
    unlock,
    unmap_pages,
    zero_bytes,
)
from slotrain.pserver.kernels.layout import (
    FAILED_BYTES,
    LANE_BYTES,
    SPENT,
    disk_at,
    lane_at,
    store_at,
)

BLOCK_BYTES = 16384
_PAGE_SLOTS = mmap.PAGESIZE // 8


@inline
def fail(store: int, fault: int) -> None:
    """Tables with a disk fail for good. They then seem full, which stops every loop of steps."""
    disk = disk_at(store_at(store).disk)
    if not disk.fault:
        disk.fault = fault
        fetch_add(store, FAILED_BYTES)


@inline
def _next_block(store: int, lane: Any) -> bool:
    disk = disk_at(store_at(store).disk)
    lock(store_at(store).disk)
    block = int64s(disk.free_blocks)[disk.free_count - 1] if disk.free_count else 0
    disk.free_count, disk.resident_count = (
        max(disk.free_count - 1, 0),
        max(disk.resident_count - 1, 0),
    )
    unlock(store_at(store).disk)
    if not block:
        fail(store, SPENT)
        return False
    int64s(disk.owners)[block] = lane.space
    fetch_add(store, disk.block_bytes)
    lane.cursor = store_at(store).arena + block * disk.block_bytes
    lane.limit = lane.cursor + disk.block_bytes
    return True


@inline
def allocate(store: int, lane_number: int, size: int) -> int:
    """The address of `size` bytes, or 0 when the arena is spent."""
    fields = store_at(store)
    lane = lane_at(fields.lanes + lane_number * LANE_BYTES)
    while lane.cursor + size > lane.limit:
        if fields.disk:
            if not _next_block(store, lane):
                return 0
            continue
        if lane.spares and size <= BLOCK_BYTES // 16:
            lane.cursor = lane.spares
            lane.limit = lane.cursor + int64s(lane.cursor)[1]
            lane.spares = int64s(lane.cursor)[0]
            continue
        alone = size > BLOCK_BYTES // 16
        taken = size if alone else BLOCK_BYTES
        start = fetch_add(store, taken)
        if start + taken > fields.arena_bytes:
            return 0
        if alone:
            return int(fields.arena + start)
        lane.cursor = fields.arena + start
        lane.limit = lane.cursor + taken
    lane.cursor += size
    return int(lane.cursor - size)


@inline
def has_own_pages(store: int, size: int) -> bool:
    """Whether an index of so many slots lies outside the arena."""
    return bool(store_at(store).disk and size > disk_at(store_at(store).disk).block_slots_max)


@inline
def new_slots(store: int, lane: int, size: int) -> tuple[int, int]:
    """The address of at least so many empty slots, or 0, and their number."""
    if has_own_pages(store, size):
        size += -size % _PAGE_SLOTS
        slots = map_pages(8 * size)
        if slots == -1:
            fail(store, SPENT)
            return 0, 0
        fetch_add(store, 8 * size)
        return slots, size
    slots = (allocate(store, lane, 8 * size + 4) + 4) & -8
    zero_bytes(slots, 8 * size if slots else 0)
    return slots, size


@inline
def free_slots(store: int, lane_number: int, slots: int, size: int) -> None:
    if has_own_pages(store, size):
        unmap_pages(slots, 8 * size)
        fetch_add(store, -8 * size)
    elif size > 1 and not store_at(store).disk:
        lane = lane_at(store_at(store).lanes + lane_number * LANE_BYTES)
        int64s(slots)[0], int64s(slots)[1] = lane.spares, 8 * size
        lane.spares = slots
