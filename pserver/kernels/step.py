"""The kernel of an exchange: it waits for the push's turn, and pushes and pulls lane by lane."""

from typing import Any

import numpy as np

from slotrain._native import F32, address_of, copy_bytes, inline, jit, mix64, prefetch
from slotrain._native.memory import (
    float32s,
    flush_denormals,
    int64s,
    lock,
    nanoseconds,
    prefetch_to_write,
    restore_mode,
    try_lock,
    unlock,
)
from slotrain._native.vector import SPAN, load, put
from slotrain.pserver.kernels.changes import ABSENT, before_change, note, wait_for_writer
from slotrain.pserver.kernels.cold import TO_PULL, TO_PUSH, in_memory
from slotrain.pserver.kernels.halves import (
    NEAREST,
    pack,
    pack_weights,
    rounding_seed,
    unpack,
    unpack_weights,
)
from slotrain.pserver.kernels.index import (
    HASH_TAG,
    LOW_32,
    SLOT_TAG,
    TAG_MASK,
    decay_since,
    find,
    free_record,
    home,
    index_address,
    new_slot,
    record_of,
    reserve,
    tally_of,
)
from slotrain.pserver.kernels.layout import (
    ENTRY_BYTES,
    LANE_BYTES,
    LANES,
    TABLE_BYTES,
    WAITING_BYTES,
    WAITS,
    WEIGHTS,
    channel_at,
    entry_at,
    index_at,
    lane_at,
    order_at,
    plan_at,
    record_at,
    store_at,
    table_at,
)
from slotrain.pserver.kernels.optimizers import optimize
from slotrain.pserver.kernels.order import enter, leave
from slotrain.pserver.kernels.plans import floats_of
from slotrain.pserver.kernels.sums import GOLDEN, SCRATCH_ROW, link, sum_dense, sum_of_key

#: How many entries lie between a prefetch and its use.
AHEAD = 12 * ENTRY_BYTES


@inline
def guess_records(store: int, first: int, end: int) -> None:
    """Give an entry that has no record the first row with its tag, which is nearly always its own.

    The slots of later entries are loaded meanwhile.
    """
    for at in range(first - AHEAD, end, ENTRY_BYTES):
        if at + AHEAD < end and entry_at(at + AHEAD).record == 0:
            later = entry_at(at + AHEAD)
            index = index_at(index_address(store, later.table, later.hash))
            slot_address = index.slots + 8 * home(later.hash >> HASH_TAG, index.size + 0)
            prefetch(slot_address)
            prefetch(slot_address + 24)
        if at >= first and entry_at(at).record == 0:
            entry = entry_at(at)
            index = index_at(index_address(store, entry.table, entry.hash))
            slots, place = int64s(index.slots), home(entry.hash >> HASH_TAG, index.size + 0)
            while slots[place]:
                if ((slots[place] >> SLOT_TAG) ^ (entry.hash >> HASH_TAG)) & TAG_MASK == 0:
                    if slots[place] & WAITS == 0:
                        entry.record = record_of(store, slots[place])
                        break
                    prefetch(record_of(store, slots[place]))
                place = place + 1 if place + 1 < index.size else 0


@inline
def load_record(store: int, entry: Any, to_write: bool) -> None:
    """An entry with no record loads the arena's first bytes, which costs less than a branch."""
    table = table_at(store_at(store).tables + entry.table * TABLE_BYTES)
    line = max(entry.record, store_at(store).arena)
    last = (
        line + (table.row_bytes if to_write else WEIGHTS + (4 * table.width >> table.is_half)) - 1
    )
    while True:
        if to_write:
            prefetch_to_write(line)
        else:
            prefetch(line)
        if line == last:
            break
        line = min(line + 64, last)


@inline
def _first_value(table: Any, hashed: int, row: int) -> None:
    seed = mix64(np.uint64(hashed ^ table.salt))
    i = 0
    while i < table.width:
        bits = np.int64(mix64(seed + np.uint64(i * GOLDEN))) >> 40
        float32s(row)[i] = np.float32(2 * bits + 1) * np.float32(2.0**-24) * table.init_range
        i += 1


@inline
def _find_or_admit(store: int, lane: int, entry: Any, shows: Any, step: int, floats: int) -> int:
    """The key's row, made now if it has earned one. Otherwise 0, and the sighting is counted."""
    table = table_at(store_at(store).tables + entry.table * TABLE_BYTES)
    index = index_at(index_address(store, entry.table, entry.hash))
    if not reserve(store, index, entry.hash, index.used + 1):
        return 0
    slots, place = int64s(index.slots), find(store, index, entry.hash)
    slot = slots[place]
    seen, last_step = np.float32(0), step
    if slot:
        if slot & WAITS == 0:
            return record_of(store, slot)
        before_change(store, entry.table, entry.hash, record_of(store, slot), WAITS)
        waiting = record_at(record_of(store, slot))
        seen = waiting.shows * decay_since(table, waiting.last_step + 0, step)
        last_step = max(step, waiting.last_step + 0)
    waits = WAITS if table.admit_after > 1 and seen + shows < table.admit_after else 0
    if not (slot and waits):
        size = WAITING_BYTES if waits else table.row_bytes
        fresh = new_slot(store, lane, entry.table, entry.hash, size, waits)
        if fresh == 0:
            return 0
        if slot:
            free_record(store, tally_of(store, lane, entry.table), slot)
        else:
            index.used += 1
            note(store, entry.table, entry.hash, ABSENT)
        slots[place] = fresh
    address = record_of(store, slots[place])
    record = record_at(address)
    record.last_step = last_step
    if waits:
        record.shows = seen + shows
        return 0
    tally_of(store, lane, entry.table).admitted += 1
    record.shows, record.clicks = seen, 0
    words = (table.row_bytes - WEIGHTS) // 4
    for i in range(0 if table.is_half else table.width, words, SPAN):
        put(address + WEIGHTS, i, words, np.float32(0))
    _first_value(table, entry.hash, floats if table.is_half else address + WEIGHTS)
    if table.is_half:
        pack_weights(table, address + WEIGHTS, floats, NEAREST)
    return address


@inline
def _push(store: int, lane: int, plan: Any, scratch: int) -> None:
    first, end = int64s(plan.bounds)[lane], int64s(plan.bounds)[lane + 1]
    step, lr_scale = plan.steps_before, np.float32(plan.lr_scale)
    if int64s(plan.stamps)[lane] != lane_at(store_at(store).lanes + lane * LANE_BYTES).stamp:
        for at in range(first, end, ENTRY_BYTES):
            entry_at(at).record = min(entry_at(at).record, 0)
    if not in_memory(store, lane, first, end, TO_PUSH):
        return
    guess_records(store, first, end)
    for at in range(first - AHEAD, end, ENTRY_BYTES):
        if at + AHEAD < end:
            load_record(store, entry_at(at + AHEAD), True)
        if at < first or entry_at(at).record < 0:
            continue
        entry = entry_at(at)
        table = table_at(store_at(store).tables + entry.table * TABLE_BYTES)
        if table.frozen:
            continue
        gradient, shows, clicks = sum_of_key(plan, entry, table.width, scratch)
        address = entry.record
        if address == 0 or record_at(address).check != entry.hash & LOW_32:
            address = _find_or_admit(store, lane, entry, shows, step, scratch + SCRATCH_ROW)
            if address == 0:
                continue
        before_change(store, entry.table, entry.hash, address, 0)
        record = record_at(address)
        decay = decay_since(table, record.last_step + 0, step)
        record.shows = record.shows * decay + shows
        record.clicks = record.clicks * decay + clicks
        record.last_step = max(step, record.last_step + 0)
        tally = tally_of(store, lane, entry.table)
        row = scratch + SCRATCH_ROW if table.is_half else address + WEIGHTS
        if table.is_half:
            unpack(table, row, address + WEIGHTS)
        optimize(table, tally, row, gradient, table.lr * lr_scale, step + 1)
        if table.is_half:
            pack(table, address + WEIGHTS, row, rounding_seed(table, entry.hash, step))


@inline
def _pull(store: int, lane: int, plan: Any, training: bool, scratch: int) -> int:
    """Copy out a lane's rows, and count the keys that have none."""
    first, end = int64s(plan.bounds)[lane], int64s(plan.bounds)[lane + 1]
    int64s(plan.stamps)[lane] = lane_at(store_at(store).lanes + lane * LANE_BYTES).stamp
    missing = 0
    if not in_memory(store, lane, first, end, TO_PULL):
        return 0
    guess_records(store, first, end)
    for at in range(first - AHEAD, end, ENTRY_BYTES):
        if at + AHEAD < end:
            load_record(store, entry_at(at + AHEAD), False)
        if at < first:
            continue
        entry = entry_at(at)
        table = table_at(store_at(store).tables + entry.table * TABLE_BYTES)
        width = table.width
        row = floats_of(plan, entry, width)
        if entry.record and record_at(entry.record).check != entry.hash & LOW_32:
            index = index_at(index_address(store, entry.table, entry.hash))
            slot = int64s(index.slots)[find(store, index, entry.hash)]
            entry.record = record_of(store, slot) if slot and slot & WAITS == 0 else 0
        if entry.record and table.is_half:
            unpack_weights(table, row, entry.record + WEIGHTS)
            continue
        if entry.record:
            for i in range(0, width, SPAN):
                put(row, i, width, load(entry.record + WEIGHTS, i, width))
            continue
        missing += 1
        if training and table.admit_after <= 1 and not table.frozen:
            _first_value(table, entry.hash, row)
            if table.is_half:
                pack_weights(table, scratch, row, NEAREST)
                unpack_weights(table, row, scratch)
    return missing


@inline
def _visit_lanes(
    store: int, channel: Any, pushed: int, dense_out: int, pull: int
) -> tuple[int, int]:
    """Apply a list of plans, copy out the dense total, and serve a pull. Any of them may be 0.

    Whichever thread of a sync step reaches a lane first applies it. So they share the work, and
    when any returns all of it is done. Returns the keys that have no row, and the pull's time.
    """
    fields = store_at(store)
    missing, pulling, left = 0, 0, (1 << LANES) - 1
    # Read from its own plan, since the others are theirs again once the last lane is done.
    sync_round, first = (plan_at(pushed).round, plan_at(pushed).first) if pushed else (0, 0)
    for turn in range(3 * LANES):
        lane = (channel.first_lane + turn) & (LANES - 1)
        address = fields.lanes + lane * LANE_BYTES
        # Busy lanes are passed over twice before they are waited for.
        if not (left >> lane & 1 and (try_lock(address) if turn < 2 * LANES else lock(address))):
            continue
        left ^= 1 << lane
        start, end = fields.dense_size * lane // LANES, fields.dense_size * (lane + 1) // LANES
        total = fields.dense + 4 * start
        if first and (sync_round == 0 or lane_at(address).round < sync_round):
            lane_at(address).round = sync_round
            if plan_at(first).following:
                link(first, lane)
            plan = first
            while plan:
                _push(store, lane, plan_at(plan), channel.scratch)
                plan = plan_at(plan).following
            if plan_at(first).dense and (sync_round == 0 or plan_at(first).following):
                sum_dense(total, first, start, end, sync_round == 0, channel.scratch)
        if dense_out:
            copy_bytes(dense_out + 4 * start, total, 4 * (end - start))
        if pull:
            pulling -= nanoseconds()
            missing += _pull(store, lane, plan_at(pull), channel.training, channel.scratch)
            pulling += nanoseconds()
        unlock(address)
    return missing, pulling


@jit
def exchange(
    store: int, order: int, channel_address: int, pulls: bool, dense_out: F32
) -> tuple[int, int, int, float, float, float]:
    """Apply a channel's staged pushes in their turn, and then serve its pull.

    Returns the status of `enter`, the version, the pulled keys that have no row, and the seconds
    of the wait, the push and the pull.
    """
    channel, mode = channel_at(channel_address), flush_denormals()
    status = missing = waiting = pulling = 0
    version, began = order_at(order).version, nanoseconds()
    if channel.push_count:
        wait_for_writer(store)
    # A sync step's pushes enter together.
    turns = 1 if order_at(order).sync else max(channel.push_count, 1)
    for turn in range(turns):
        pushed = 0
        if channel.push_count:
            waiting -= nanoseconds()
            status, pushed = enter(order, store, channel, turn)
            waiting += nanoseconds()
            if status:
                break
        is_last = turn == turns - 1
        total = address_of(dense_out) if is_last and len(dense_out) else 0
        pull = channel.pull if is_last and pulls else 0
        missing, pulling = _visit_lanes(store, channel, pushed, total, pull)
        if pushed:
            leave(order, channel, plan_at(pushed))
        version = order_at(order).version if channel.push_count else version
    restore_mode(mode)
    pushing = nanoseconds() - began - waiting - pulling if channel.push_count else 0
    return status, version, missing, waiting / 1e9, pushing / 1e9, pulling / 1e9
