"""Kernels for snapshots and sweeps. A record travels as its hash and its other words, the cells."""

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, I64, address_of, copy_bytes, jit, prefetch
from slotrain._native.memory import int64s, lock, uint32s, unlock
from slotrain.pserver.kernels.changes import ROW, before_change, changes_of
from slotrain.pserver.kernels.cold import Items, key_in_memory
from slotrain.pserver.kernels.index import (
    HASH_TAG,
    SLOT_TAG,
    TAG_BITS,
    TAG_MASK,
    decay_since,
    find,
    free_record,
    home,
    index_address,
    new_slot,
    record_bytes,
    record_of,
    reserve,
    tally_of,
)
from slotrain.pserver.kernels.layout import (
    COLD,
    COPY_HEAD_BYTES,
    ENTRY_BYTES,
    LANE_BYTES,
    LANES,
    SHARDS,
    TABLE_BYTES,
    WAITS,
    index_at,
    lane_at,
    record_at,
    store_at,
    table_at,
)

Cells = NDArray[np.uint32]

_AHEAD = 16


@jit
def scan(
    store: int,
    table: int,
    waits: int,
    first: int,
    last: int,
    hashes: I64,
    cells: Cells,
    items: Items,
) -> tuple[int, int]:
    """Copy out, in hash order, the records whose shard and tag lie from `first` to `last`.

    Returns their number, or -1 if the arrays are too short, and how many are on disk. Those are
    only listed in `items`. Their hashes lack the low bits, and are in order only as far as the tag.
    """
    found, listed, cell_bytes = 0, 0, 4 * cells.shape[1]
    cold = COLD if store_at(store).disk else 0
    for shard in range(first >> TAG_BITS, (last >> TAG_BITS) + 1):
        low = max(first - (shard << TAG_BITS), 0)
        high = min(last - (shard << TAG_BITS), TAG_MASK)
        mutex = store_at(store).lanes + (shard & (LANES - 1)) * LANE_BYTES
        lock(mutex)
        index = index_at(index_address(store, table, shard << 56))
        slots, size, begun = int64s(index.slots), index.size + 0, found
        # First the slots, which an insertion sort soon puts in order.
        for probe in range(home(low, size), size + home(high, size) + 1):
            slot = slots[probe if probe < size else probe - size]
            tag = (slot >> SLOT_TAG) & TAG_MASK
            if slot == 0:
                if probe >= home(high, size):
                    break
            elif slot & WAITS == waits and low <= tag <= high:
                if not probe - size < home(tag, size) <= probe:
                    continue  # it has wrapped round, and is met on the other lap
                if found == len(hashes):
                    unlock(mutex)
                    return -1, 0
                place = found
                while place > begun:
                    other_tag = (hashes[place - 1] >> SLOT_TAG) & TAG_MASK
                    if other_tag < tag or (
                        other_tag == tag
                        and (
                            (slot | hashes[place - 1]) & cold
                            or record_at(record_of(store, hashes[place - 1])).check
                            < record_at(record_of(store, slot)).check
                        )
                    ):
                        break
                    hashes[place] = hashes[place - 1]
                    place -= 1
                hashes[place] = slot
                found += 1
        for i in range(begun, found):
            ahead = record_of(store, hashes[min(i + _AHEAD, found - 1)])
            prefetch(ahead)
            prefetch(ahead + cell_bytes)
            slot, target = hashes[i], address_of(cells) + i * cell_bytes
            hashes[i] = shard << 56 | ((slot >> SLOT_TAG) & TAG_MASK) << HASH_TAG
            if slot & cold:
                item, listed = items[listed], listed + 1
                item.slot, item.index = slot, index_address(store, table, shard << 56)
                item.target, item.size = target, record_bytes(store, table, slot)
            else:
                hashes[i] |= record_at(record_of(store, slot)).check
                copy_bytes(target, record_of(store, slot) + 4, cell_bytes)
        unlock(mutex)
    return found, listed


@jit
def scan_copies(
    store: int, table: int, waits: int, first: int, last: int, hashes: I64, cells: Cells
) -> int:
    """As `scan`, but of what changed records were at the cut, and in no order."""
    found, cell_bytes = 0, 4 * cells.shape[1]
    for shard in range(first >> TAG_BITS, (last >> TAG_BITS) + 1):
        mutex = store_at(store).lanes + (shard & (LANES - 1)) * LANE_BYTES
        lock(mutex)
        changes = changes_of(store, shard << 56)
        copy = int64s(changes.latest)[table] if changes.copies else 0
        while copy:
            hashed, record = int64s(copy)[1], copy + COPY_HEAD_BYTES
            place = shard << TAG_BITS | (hashed >> HASH_TAG) & TAG_MASK
            if (uint32s(record)[0] == ROW) == (waits == 0) and first <= place <= last:
                if found == len(hashes):
                    unlock(mutex)
                    return -1
                hashes[found] = hashed
                copy_bytes(address_of(cells) + found * cell_bytes, record + 4, cell_bytes)
                found += 1
            copy = int64s(copy)[0]
        unlock(mutex)
    return found


@jit
def read(store: int, table: int, waits: int, hashes: I64, cells: Cells) -> int:
    """Copy out the records of these keys. The keys that have one move to the front."""
    found, cell_bytes, entry = 0, 4 * cells.shape[1], np.zeros(ENTRY_BYTES // 8, np.int64)
    for i in range(len(hashes)):
        mutex = store_at(store).lanes + ((hashes[i] >> 56) & (LANES - 1)) * LANE_BYTES
        lock(mutex)
        index, slot = index_at(index_address(store, table, hashes[i])), 0
        if key_in_memory(store, table, hashes[i], entry):
            slot = int64s(index.slots)[find(store, index, hashes[i])]
        if slot and slot & WAITS == waits:
            hashes[found], source = hashes[i], record_of(store, slot) + 4
            copy_bytes(address_of(cells) + found * cell_bytes, source, cell_bytes)
            found += 1
        unlock(mutex)
    return found


@jit
def insert(store: int, table: int, waits: int, hashes: I64, cells: Cells, expected: int) -> None:
    """Add or replace records, until memory is spent.

    `expected` is the keys that the whole table will have. Keys in hash order would pile up at one
    end of an index that grew as they came.
    """
    cell_bytes, entry = 4 * cells.shape[1], np.zeros(ENTRY_BYTES // 8, np.int64)
    for i in range(len(hashes)):
        lane = (hashes[i] >> 56) & (LANES - 1)
        mutex = store_at(store).lanes + lane * LANE_BYTES
        lock(mutex)
        index = index_at(index_address(store, table, hashes[i]))
        keys = max(index.used + 1, expected // SHARDS)
        if key_in_memory(store, table, hashes[i], entry) and reserve(store, index, hashes[i], keys):
            slot = new_slot(store, lane, table, hashes[i], cell_bytes + 4, waits)
            if slot:
                slots, place = int64s(index.slots), find(store, index, hashes[i])
                if slots[place]:
                    free_record(store, tally_of(store, lane, table), slots[place])
                    lane_at(mutex).stamp += 1
                else:
                    index.used += 1
                slots[place] = slot
                source = address_of(cells) + i * cell_bytes
                copy_bytes(record_of(store, slot) + 4, source, cell_bytes)
        unlock(mutex)


@jit
def remove(store: int, table: int, waits: int, hashes: I64) -> None:
    entry = np.zeros(ENTRY_BYTES // 8, np.int64)
    for i in range(len(hashes)):
        lane = (hashes[i] >> 56) & (LANES - 1)
        mutex = store_at(store).lanes + lane * LANE_BYTES
        lock(mutex)
        if not key_in_memory(store, table, hashes[i], entry):
            unlock(mutex)
            return
        index = index_at(index_address(store, table, hashes[i]))
        slots, size, hole = int64s(index.slots), index.size + 0, find(store, index, hashes[i])
        if slots[hole] and slots[hole] & WAITS == waits:
            before_change(store, table, hashes[i], record_of(store, slots[hole]), waits)
            tally = tally_of(store, lane, table)
            free_record(store, tally, slots[hole])
            tally.evicted += waits == 0
            index.used -= 1
            lane_at(mutex).stamp += 1
            # Close the hole with the later slots that may move back, so no tombstone is needed.
            place = (hole + 1) % size
            while slots[place]:
                if (place - home(slots[place] >> SLOT_TAG, size)) % size >= (place - hole) % size:
                    slots[hole] = slots[place]
                    hole = place
                place = (place + 1) % size
            slots[hole] = 0
        unlock(mutex)


@jit
def score(store: int, table_number: int, steps: int, cells: Cells, scores: F32) -> None:
    """Each record's score after this many steps. It is never negative."""
    table = table_at(store_at(store).tables + table_number * TABLE_BYTES)
    for i in range(len(scores)):
        record = record_at(address_of(cells) + 4 * (i * cells.shape[1] - 1))
        clicks = record.clicks if cells.shape[1] > 2 else np.float32(0)
        value = record.shows + table.click_weight * clicks
        scores[i] = value * decay_since(table, record.last_step + 0, steps) if value > 0 else 0
