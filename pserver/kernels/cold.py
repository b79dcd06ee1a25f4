"""Reading records from the disk. A key is only ever read or changed in memory.

A slot has just the key's tag, so all records with that tag are fetched. The index's other kernels
look at no others, and need not know of the disk.
"""

import errno
import platform
from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from slotrain._native import I64, address_of, by_address, copy_bytes, inline, jit, mix64, prefetch
from slotrain._native.memory import (
    fetch_add,
    int64s,
    lock,
    system_call,
    try_lock,
    uint32s,
    unlock,
)
from slotrain.pserver.kernels.index import (
    HASH_TAG,
    LOW_32,
    SLOT_TAG,
    TAG_MASK,
    home,
    index_address,
    record_bytes,
)
from slotrain.pserver.kernels.layout import (
    COLD,
    DAMAGED,
    DISK_UNIT,
    ENTRY_BYTES,
    ITEM,
    LANE_BYTES,
    LANES,
    READER_BYTES,
    USED,
    disk_at,
    entry_at,
    index_at,
    lane_at,
    reader_at,
    store_at,
)
from slotrain.pserver.kernels.space import allocate, fail

Items = NDArray[Any]

#: Why records are fetched. For the last two the caller does not hold the lane's lock.
TO_PULL, TO_PUSH, IN_BULK, AHEAD_OF_STEPS, AHEAD_OF_BULK = range(5)
#: Linux's asynchronous I/O, which the C library does not wrap.
IO_SETUP, _IO_SUBMIT, _IO_GETEVENTS = (
    (206, 209, 208) if platform.machine() == "x86_64" else (0, 2, 4)
)
READERS, READS_AT_ONCE, READ_BUFFER_BYTES = 4, 256, 2 << 20
#: Direct I/O moves whole ones.
SECTOR_BYTES = 4096
#: Reading a gap of this size costs no more than a second request.
_GAP_BYTES = 8192
_AHEAD = 12 * ENTRY_BYTES

ITEMS = numba.from_dtype(ITEM)[::1]
READ_TYPES, FETCH_TYPES = (types.int64, ITEMS, types.int64, types.int64), (types.int64,) * 5
_read, _fetch = by_address(types.boolean(*READ_TYPES)), by_address(types.boolean(*FETCH_TYPES))


@inline
def position_of(slot: int) -> int:
    return DISK_UNIT * (slot & (COLD - 1))


@inline
def disk_bytes(size: int) -> int:
    """A record follows its checksum, and is padded."""
    return (4 + size + DISK_UNIT - 1) & -DISK_UNIT


@inline
def checksum(stored: int, size: int, slot: int, index: int) -> int:
    """It covers whose the record is and where it lies, so one from elsewhere does not pass."""
    x = mix64(mix64(np.uint64(slot) ^ mix64(np.uint64(index))) ^ np.uint64(uint32s(stored)[1]))
    for word in range(1, disk_bytes(size) // 8):
        x = (x ^ (x >> np.uint64(32)) ^ np.uint64(int64s(stored)[word])) * np.uint64(
            0x2545F4914F6CDD1D
        )
    return int(np.int64(mix64(x)) & LOW_32)


@inline
def count_live(store: int, slot: int, size: int, sign: int) -> None:
    disk = disk_at(store_at(store).disk)
    fetch_add(disk.live + 8 * (position_of(slot) >> disk.segment_bits), sign * disk_bytes(size))


@inline
def place_of(index: Any, slot: int) -> int:
    """Where this very slot is in its index, or -1."""
    slots, place = int64s(index.slots), home(slot >> SLOT_TAG, index.size + 0)
    while slots[place] and slots[place] != slot:
        place = place + 1 if place + 1 < index.size else 0
    return place if slots[place] else -1


@inline
def _free_reader(disk: Any) -> int:
    for number in range(READERS):
        if try_lock(disk.readers + number * READER_BYTES):
            return int(disk.readers + number * READER_BYTES)
    lock(disk.readers)
    return int(disk.readers)


@inline
def _run(context: int, requests: I64, count: int, scratch: I64) -> int:
    """Submit them together and wait for all, even after a fault. Returns that, or 0."""
    for i in range(count):
        scratch[i] = address_of(requests) + 64 * i
    submitted = fault = 0
    while submitted < count and not fault:
        first = address_of(scratch) + 8 * submitted
        taken = system_call(_IO_SUBMIT, context, count - submitted, first, 0, 0)
        submitted, fault = submitted + max(taken, 0), max(-taken, 0)
    while submitted:
        ended = system_call(_IO_GETEVENTS, context, submitted, submitted, address_of(scratch), 0)
        if ended < 0 and ended != -errno.EINTR:
            return int(-ended)
        for event in range(ended):
            wanted, result = scratch[4 * event], scratch[4 * event + 2]
            if result != wanted:
                fault = -result if result < 0 else DAMAGED
        submitted -= max(ended, 0)
    return fault


@jit
def read(store: int, items: Items, skipped: int, most: int) -> bool:
    """Give the items that are on disk their `check`, and copy their records to their targets.

    Of each it copies `most` bytes at most, after the `skipped` ones.
    """
    disk = disk_at(store_at(store).disk)
    positions = np.empty(len(items), np.int64)
    for i in range(len(items)):
        positions[i] = position_of(items[i].slot) if items[i].slot & COLD else -1
    order = np.argsort(positions, kind="mergesort")
    # A request is a `struct iocb`: its size, as a note; 0; the file; buffer, size and offset; 0, 0.
    requests, scratch = (
        np.zeros((READS_AT_ONCE, 8), np.int64),
        np.empty(4 * READS_AT_ONCE, np.int64),
    )
    done = 0
    while done < len(items) and positions[order[done]] < 0:
        done += 1
    while done < len(items) and not disk.fault:
        address = _free_reader(disk)
        buffer, first, count, filled, end = reader_at(address).buffer, done, 0, 0, 0
        while done < len(items):
            at = positions[order[done]]
            stop = (at + disk_bytes(items[order[done]].size) + SECTOR_BYTES - 1) & -SECTOR_BYTES
            joins = count > 0 and at < end + _GAP_BYTES + SECTOR_BYTES
            start = end if joins else at & -SECTOR_BYTES
            if filled + stop - start > READ_BUFFER_BYTES or count + (not joins) > READS_AT_ONCE:
                break
            if not joins:
                requests[count, 2], requests[count, 3] = disk.file << 32, buffer + filled
                requests[count, 4], requests[count, 5] = 0, start
                count += 1
            requests[count - 1, 4] += stop - start
            requests[count - 1, 0] = requests[count - 1, 4]
            filled, end = filled + stop - start, stop
            positions[order[done]] = buffer + filled - (stop - at)
            done += 1
        fault = _run(reader_at(address).context, requests, count, scratch)
        for i in range(first, first if fault else done):
            item, stored = items[order[i]], positions[order[i]]
            if uint32s(stored)[0] != checksum(stored, item.size, item.slot, item.index):
                fault = DAMAGED
                break
            item.check = uint32s(stored)[1]
            copy_bytes(item.target, stored + 4 + skipped, min(item.size - skipped, most))
        unlock(address)
        if fault:
            fail(store, fault)
    return not disk.fault


@inline
def _cold_among(store: int, first: int, end: int, items: Items) -> int:
    """Mark the entries' slots as used, and count those on disk. List them if there is room."""
    count = 0
    for at in range(first - _AHEAD, end, ENTRY_BYTES):
        if at + _AHEAD < end and entry_at(at + _AHEAD).record == 0:
            later = entry_at(at + _AHEAD)
            index = index_at(index_address(store, later.table, later.hash))
            prefetch(index.slots + 8 * home(later.hash >> HASH_TAG, index.size + 0))
        if at < first or entry_at(at).record:
            continue
        entry = entry_at(at)
        address = index_address(store, entry.table, entry.hash)
        slots, size = int64s(index_at(address).slots), index_at(address).size + 0
        place = home(entry.hash >> HASH_TAG, size)
        while slots[place]:
            slot = slots[place]
            if ((slot >> SLOT_TAG) ^ (entry.hash >> HASH_TAG)) & TAG_MASK == 0:
                if slot & COLD:
                    if count < len(items):
                        items[count].slot, items[count].index = slot, address
                        items[count].size = record_bytes(store, entry.table, slot)
                    count += 1
                elif not slot & USED:
                    slots[place] = slot | USED
            place = place + 1 if place + 1 < size else 0
    return count


@jit
def fetch(store: int, lane_number: int, first: int, end: int, purpose: int) -> bool:
    """Bring into memory the records of the entries that have yet to find theirs.

    Ahead of their use, others may take the lane while the disk is read.
    """
    disk, mutex = disk_at(store_at(store).disk), store_at(store).lanes + lane_number * LANE_BYTES
    lane, is_ahead = lane_at(mutex), purpose >= AHEAD_OF_STEPS
    if is_ahead:
        lock(mutex)
    lane.pulled += (end - first) // ENTRY_BYTES if purpose == TO_PULL else 0
    items = np.empty((end - first) // ENTRY_BYTES, ITEM)
    count = _cold_among(store, first, end, items)
    if count > len(items):
        items = np.empty(count, ITEM)
        _cold_among(store, first, end, items)
    if count:
        size = 0
        for i in range(count):
            items[i].target, size = size, size + items[i].size
        records = np.empty(size, np.uint8)
        for i in range(count):
            items[i].target += address_of(records)
        if is_ahead:
            unlock(mutex)
        is_read = _read(disk.read, (store, items[:count], 0, size))
        if is_ahead:
            lock(mutex)
        for i in range(count if is_read else 0):
            item = items[i]
            place = place_of(index_at(item.index), item.slot)
            record = allocate(store, lane_number, item.size) if place >= 0 else 0
            if record:
                copy_bytes(record, item.target, item.size)
                offset = (record - store_at(store).arena) >> 2
                int64s(index_at(item.index).slots)[place] = item.slot & -2 * COLD | USED | offset
                count_live(store, item.slot, item.size, -1)
                lane.read_late += purpose <= TO_PUSH
                lane.read_ahead += purpose == AHEAD_OF_STEPS
        records[0] = 0  # Until here numba must not free them.
    if is_ahead:
        unlock(mutex)
    return not disk.fault


@inline
def in_memory(store: int, lane: int, first: int, end: int, purpose: int) -> bool:
    """With the lane's lock: `fetch`, if there is a disk. After False, leave the keys alone."""
    disk = store_at(store).disk
    return not disk or _fetch(disk_at(disk).fetch, (store, lane, first, end, purpose))


@inline
def key_in_memory(store: int, table: int, hashed: int, entry: I64) -> bool:
    """The same for one key. `entry` is zeroed room for one."""
    first = address_of(entry)
    entry_at(first).hash, entry_at(first).table = hashed, table
    return in_memory(store, (hashed >> 56) & (LANES - 1), first, first + ENTRY_BYTES, IN_BULK)
