"""A process's plans, grouped by server, as one message to each; and the replies' way back."""

import numpy as np

from slotrain._native import F32, I64, U8, U64, address_of, copy_bytes, jit
from slotrain._native.memory import flush_denormals, int64s, restore_mode
from slotrain._native.vector import SPAN, load, put
from slotrain.pserver.kernels.layout import ENTRY_BYTES, channel_at, entry_at, plan_at
from slotrain.pserver.kernels.plans import floats_of
from slotrain.pserver.kernels.sums import SCRATCH_BYTES, link, sum_dense, sum_of_key


@jit
def merge(
    channels: I64, server: int, pushing: bool, frozen: U8, dense_start: int, dense_end: int
) -> tuple[U64, I64, int, F32, F32, F32, F32]:
    """One server's share of some channels' pushes, in the order of their parts, or of their pulls.

    Returns the distinct keys with their starts and the number of their floats, and for pushes the
    sums: gradients, shows, clicks and the dense floats from `dense_start` to `dense_end`.
    Pushes leave out the tables that are `frozen`.
    """
    shape, mode = channel_at(channels[0]), flush_denormals()
    widths, plans = int64s(shape.widths), np.zeros(len(channels) + 1, np.int64)
    cursors, most_keys, most_floats = np.empty(len(channels), np.int64), 0, 0
    for number in range(len(channels) - 1, -1, -1):
        channel = channel_at(channels[number])
        plans[number] = int64s(channel.pushes)[0] if pushing else channel.pull
        plan = plan_at(plans[number])
        plan.following = plans[number + 1]  # Every server's thread writes the same.
        cursors[number] = int64s(plan.bounds)[server]
        for at in range(cursors[number], int64s(plan.bounds)[server + 1], ENTRY_BYTES):
            most_keys, most_floats = most_keys + 1, most_floats + widths[entry_at(at).table]
    link(plans[0], server)
    keys, starts = np.empty(most_keys, np.uint64), np.zeros(shape.table_count + 1, np.int64)
    counted = most_keys if pushing and shape.counted else 0
    shows, clicks = np.empty(counted, np.float32), np.empty(counted, np.float32)
    # The scratch memory lies at the end, where it lives as long as the results do.
    room = np.empty((most_floats if pushing else 0) + SCRATCH_BYTES // 4, np.float32)
    scratch = address_of(room) + room.nbytes - SCRATCH_BYTES
    count = floats = 0
    for table in range(shape.table_count):
        width = widths[table]
        for number in range(len(channels)):
            plan = plan_at(plans[number])
            at, end = cursors[number], int64s(plan.bounds)[server + 1]
            while at < end and entry_at(at).table == table:
                entry, at = entry_at(at), at + ENTRY_BYTES
                if entry.record < 0 or (pushing and frozen[table]):
                    continue
                keys[count] = int64s(plan.keys)[entry.position]
                if pushing:
                    row = floats_of(plan, entry, width)
                    if counted:
                        row, shows[count], clicks[count] = sum_of_key(plan, entry, width, scratch)
                    for i in range(0, width, SPAN):
                        put(address_of(room) + 4 * floats, i, width, load(row, i, width))
                else:
                    # Each entry notes where its row will be in the reply.
                    entry.record, follower = floats, entry.next
                    while follower:
                        entry_at(follower).record, follower = ~floats, entry_at(follower).next
                count, floats = count + 1, floats + width
            cursors[number] = at
        starts[table + 1] = count
    dense = np.empty(dense_end - dense_start, np.float32)
    sum_dense(address_of(dense), plans[0], dense_start, dense_end, False, scratch)
    restore_mode(mode)
    return keys[:count], starts, floats, room[:floats], shows[:count], clicks[:count], dense


@jit
def collect(channel_address: int, replies: I64, dense: F32) -> None:
    """Fill a channel's pull, and `dense`. `replies` has the addresses of each server's two."""
    channel = channel_at(channel_address)
    for server in range(channel.groups):
        start = len(dense) * server // channel.groups
        end = len(dense) * (server + 1) // channel.groups
        copy_bytes(address_of(dense) + 4 * start, replies[server, 1], 4 * (end - start))
        if not channel.pull:
            continue
        plan = plan_at(channel.pull)
        for at in range(int64s(plan.bounds)[server], int64s(plan.bounds)[server + 1], ENTRY_BYTES):
            entry = entry_at(at)
            width = int64s(channel.widths)[entry.table]
            source = replies[server, 0] + 4 * max(entry.record, ~entry.record)
            for i in range(0, width, SPAN):
                put(floats_of(plan, entry, width), i, width, load(source, i, width))
