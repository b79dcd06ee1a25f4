"""Whole records, read and written by a plan's keys, for a process that borrows them.

A record travels as floats, none of which is ever NaN or infinite:

    | 65536 * kind + the last step's high half | its low half | shows | clicks | weights | state |

A key with no record is all zeros, and a waiting key ends after its shows.
"""

from typing import Any

import numpy as np

from slotrain._native import inline, jit
from slotrain._native.memory import float32s, int64s, lock, prefetch_to_write, unlock
from slotrain._native.vector import SPAN, load, put
from slotrain.pserver.kernels.changes import ABSENT, before_change, note, wait_for_writer
from slotrain.pserver.kernels.cold import TO_PULL, TO_PUSH, in_memory
from slotrain.pserver.kernels.halves import NEAREST, pack, unpack
from slotrain.pserver.kernels.index import (
    LOW_32,
    find,
    free_record,
    index_address,
    new_slot,
    record_bytes,
    record_of,
    reserve,
    tally_of,
)
from slotrain.pserver.kernels.layout import (
    ENTRY_BYTES,
    LANE_BYTES,
    LANES,
    TABLE_BYTES,
    WAITS,
    WEIGHTS,
    channel_at,
    entry_at,
    index_at,
    plan_at,
    record_at,
    store_at,
    table_at,
)
from slotrain.pserver.kernels.plans import floats_of
from slotrain.pserver.kernels.step import AHEAD, guess_records, load_record

#: Read a pull's records, or write them; or write a push's, whose new rows count as admitted.
READ, BORROW, TAKE_BACK = range(3)
_WAITING, _ROW = 1, 2
#: A record's counts and weights lie as far from its start as in its travelling form.
_HEAD_FLOATS = 2


@inline
def _copy_values(store: int, entry: Any, slot: int, cells: int, writes: bool) -> None:
    table, record = (
        table_at(store_at(store).tables + entry.table * TABLE_BYTES),
        record_of(store, slot),
    )
    floats = record_bytes(store, entry.table, slot) // 4
    if table.is_half and not slot & WAITS:
        floats = WEIGHTS // 4
        if writes:
            pack(table, record + WEIGHTS, cells + WEIGHTS, NEAREST)
        else:
            unpack(table, cells + WEIGHTS, record + WEIGHTS)
    target, source = (record, cells) if writes else (cells, record)
    for i in range(_HEAD_FLOATS, floats, SPAN):
        put(target, i, floats, load(source, i, floats))


@inline
def _slot_of(store: int, entry: Any) -> int:
    """As far as its place and kind go."""
    if entry.record and record_at(entry.record).check == entry.hash & LOW_32:
        return int(entry.record - store_at(store).arena) >> 2
    index = index_at(index_address(store, entry.table, entry.hash))
    return int(int64s(index.slots)[find(store, index, entry.hash)])


@inline
def _write(store: int, lane: int, entry: Any, slot: int, cells: int, admits: bool) -> None:
    head = int(min(max(float32s(cells)[0], 0), 3 << 16))
    if head >> 16 not in (_WAITING, _ROW):
        return
    waits = WAITS if head >> 16 == _WAITING else 0
    if waits and slot and not slot & WAITS:
        return  # Only a sweep ends a row.
    last_step = (head & 0xFFFF) << 16 | int(min(max(float32s(cells)[1], 0), 0xFFFF))
    if slot and last_step >= store_at(store).cut_steps:  # Otherwise it comes back as it went.
        before_change(store, entry.table, entry.hash, record_of(store, slot), slot & WAITS)
    size = record_bytes(store, entry.table, waits)
    if not slot or slot & WAITS != waits:
        index = index_at(index_address(store, entry.table, entry.hash))
        if not reserve(store, index, entry.hash, index.used + 1):
            return
        place, earlier = find(store, index, entry.hash), slot
        slot = new_slot(store, lane, entry.table, entry.hash, size, waits)
        if not slot:
            return
        if earlier:
            free_record(store, tally_of(store, lane, entry.table), earlier)
        else:
            index.used += 1
            note(store, entry.table, entry.hash, ABSENT)
        int64s(index.slots)[place] = slot
        tally_of(store, lane, entry.table).admitted += admits and waits == 0
    record_at(record_of(store, slot)).last_step = last_step
    _copy_values(store, entry, slot, cells, True)


@jit
def move_records(store: int, channel_address: int, action: int) -> None:
    channel = channel_at(channel_address)
    plan = plan_at(int64s(channel.pushes)[0] if action == TAKE_BACK else channel.pull)
    if action == TAKE_BACK:
        wait_for_writer(store)
    for lane in range(LANES):
        mutex = store_at(store).lanes + lane * LANE_BYTES
        lock(mutex)
        first, end = int64s(plan.bounds)[lane], int64s(plan.bounds)[lane + 1]
        for at in range(first, end, ENTRY_BYTES):
            entry_at(at).record = 0
        if not in_memory(store, lane, first, end, TO_PULL if action == READ else TO_PUSH):
            end = first
        guess_records(store, first, end)
        for at in range(first, end, ENTRY_BYTES):
            if at + AHEAD < end:
                later = entry_at(at + AHEAD)
                load_record(store, later, True)
                size = 4 * int64s(channel.widths)[later.table]
                cells = floats_of(plan, later, size // 4)
                for line in range(cells & -64, cells + size, 64):
                    prefetch_to_write(line)
            entry = entry_at(at)
            width = int64s(channel.widths)[entry.table]
            cells, slot = floats_of(plan, entry, width), _slot_of(store, entry)
            if action != READ:
                _write(store, lane, entry, slot, cells, action == TAKE_BACK)
            elif slot:
                record, waits = record_of(store, slot), slot & WAITS
                last_step = np.int64(record_at(record).last_step)
                float32s(cells)[0] = (_WAITING if waits else _ROW) << 16 | last_step >> 16
                float32s(cells)[1] = last_step & 0xFFFF
                _copy_values(store, entry, slot, cells, False)
        unlock(mutex)
