"""Finding, adding and freeing records. The caller holds the lane's lock.

An index is probed linearly from a home that rises with the tag, so it is nearly in hash order.
"""

from typing import Any

import numpy as np

from slotrain._native import inline
from slotrain._native.memory import int64s
from slotrain.pserver.kernels.layout import (
    INDEX_BYTES,
    LANES,
    SHARDS,
    TABLE_BYTES,
    TALLY_BYTES,
    WAITING_BYTES,
    WAITS,
    record_at,
    store_at,
    table_at,
    tally_at,
)
from slotrain.pserver.kernels.space import allocate, free_slots, new_slots

TAG_BITS = 26
TAG_MASK = (1 << TAG_BITS) - 1
#: Where the tag starts in a hash, and in a slot.
HASH_TAG, SLOT_TAG = 30, 38
LOW_32 = 0xFFFFFFFF


@inline
def index_address(store: int, table: int, hashed: int) -> int:
    shard = (hashed >> 56) & (SHARDS - 1)
    place = ((shard & (LANES - 1)) * store_at(store).table_count + table) * (SHARDS // LANES)
    return int(store_at(store).indexes + (place + shard // LANES) * INDEX_BYTES)


@inline
def tally_of(store: int, lane: int, table: int) -> Any:
    fields = store_at(store)
    return tally_at(fields.tallies + (lane * fields.table_count + table) * TALLY_BYTES)


@inline
def home(tag: int, size: int) -> int:
    return ((tag & TAG_MASK) * size) >> TAG_BITS


@inline
def record_of(store: int, slot: int) -> int:
    return int(store_at(store).arena + 4 * (slot & store_at(store).offset_mask))


@inline
def record_bytes(store: int, table: int, slot: int) -> int:
    row_bytes = table_at(store_at(store).tables + table * TABLE_BYTES).row_bytes
    return int(WAITING_BYTES if slot & WAITS else row_bytes)


@inline
def find(store: int, index: Any, hashed: int) -> int:
    """The place of the key's slot, or else of the empty slot that it would take."""
    slots, size = int64s(index.slots), np.int64(index.size)
    place = home(hashed >> HASH_TAG, int(size))
    while slots[place]:
        same_tag = ((slots[place] >> SLOT_TAG) ^ (hashed >> HASH_TAG)) & TAG_MASK == 0
        if same_tag and record_at(record_of(store, slots[place])).check == hashed & LOW_32:
            break
        place = place + 1 if place + 1 < size else 0
    return place


@inline
def reserve(store: int, index: Any, hashed: int, keys: int) -> bool:
    """Grow the index of a hash's shard to hold this many keys. False if memory is spent."""
    old, old_size = index.slots, np.int64(index.size)
    if 5 * keys <= 4 * old_size:
        return True
    shard = (hashed >> 56) & (SHARDS - 1)
    # Each shard has its own series of sizes, so that they do not all double in the same step.
    scaled = SHARDS + (shard * 167 & (SHARDS - 1))
    while 5 * keys > 4 * (scaled >> 6):
        # With a disk, every byte that the index spares holds rows.
        scaled += scaled >> 2 if store_at(store).disk else scaled
    fresh, size = new_slots(store, shard & (LANES - 1), scaled >> 6)
    if fresh == 0:
        return False
    index.slots, index.size = fresh, size
    slots = int64s(index.slots)
    for old_place in range(old_size):
        slot = int64s(old)[old_place]
        if slot:
            place = home(slot >> SLOT_TAG, size)
            while slots[place]:
                place = place + 1 if place + 1 < size else 0
            slots[place] = slot
    free_slots(store, shard & (LANES - 1), old, int(old_size))
    return True


@inline
def new_slot(store: int, lane: int, table: int, hashed: int, size: int, waits: int) -> int:
    """A slot that points at a new record, or 0 when memory is spent. `waits` is 0 or WAITS."""
    tally = tally_of(store, lane, table)
    record = tally.free_waiting if waits else tally.free_rows
    # With a disk, freed records may lie in blocks that are gone.
    if record == 0 or store_at(store).disk:
        record = allocate(store, lane, size)
        if record == 0:
            return 0
    elif waits:
        tally.free_waiting = int64s(record)[0]
    else:
        tally.free_rows = int64s(record)[0]
    if waits:
        tally.waiting += 1
    else:
        tally.rows += 1
    record_at(record).check = hashed & LOW_32
    return int((hashed >> HASH_TAG) << SLOT_TAG | waits | (record - store_at(store).arena) >> 2)


@inline
def free_record(store: int, tally: Any, slot: int) -> None:
    record = record_of(store, slot)
    if slot & WAITS:
        int64s(record)[0] = tally.free_waiting
        tally.free_waiting = record
        tally.waiting -= 1
    else:
        int64s(record)[0] = tally.free_rows
        tally.free_rows = record
        tally.rows -= 1


@inline
def decay_since(table: Any, last_step: int, step: int) -> np.float32:
    """What the sweeps between two steps have made of a count.

    Counts are brought up to date only when pushed, so that a delta need not hold every row.
    """
    factor, power = 1.0, table.decay
    if power < 1:
        sweeps = step // table.sweep_every_steps - last_step // table.sweep_every_steps
        while sweeps > 0:
            if sweeps & 1:
                factor *= power
            power *= power
            sweeps >>= 1
    return np.float32(factor)
