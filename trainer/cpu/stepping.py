"""The kernel that trains step after step on embedded tables, and holds no GIL meanwhile."""

import functools
import math
from typing import Any

import numpy as np
from numba import types

from slotrain._native import F32, I32, I64, U64, address_of, by_address, copy_bytes, inline, jit
from slotrain._native.memory import float32s, int64s, struct_at
from slotrain.pserver.kernels.layout import order_at, store_at
from slotrain.pserver.kernels.plans import DENSE, MORE, PULL, PUSH, TRAINING
from slotrain.pserver.table.channel import stage_kernel
from slotrain.pserver.table.checks import pinned
from slotrain.pserver.table.partition import exchange_kernel
from slotrain.trainer.cpu.entry import entries_kernel
from slotrain.trainer.cpu.staging import INDEX_TYPES, index_kernel

#: By the field of LOOP that has the address of its code.
CALLED = {
    "index": index_kernel,
    "run_entries": entries_kernel,
    "stage": stage_kernel,
    "exchange": exchange_kernel,
}
_index, _run_entries, _stage, _exchange = map(by_address, CALLED.values())

LOOP = np.dtype(
    [
        *[(name, np.int64) for name in CALLED],
        *[(name, np.int64) for name in ("store", "order", "channel", "bytes_max")],
        *[(name, np.int64) for name in ("generation", "first", "stride", "part", "rows")],
        # The addresses of the dense optimizer's factors, and of descriptors in the program.
        *[(name, np.int64) for name in ("factors", "clock", "loss", "spoilt")],
        *[(name, np.int64) for name in ("pulled", "gradients", "keys", "key_weights")],
        # The address of the weights of the run's keys, if they have any.
        ("all_key_weights", np.int64),
        # `merge_steps` is 0 in sync mode.
        *[(name, np.int64) for name in ("merge_steps", "unmerged_steps", "done", "is_staged")],
        *[(name, np.float64) for name in ("merge_scale", "barrier_s", "push_s", "pull_s")],
    ]
)
_loop_at = struct_at(LOOP)
#: The status of a push that `stage` turned down. Others are those of `exchange`.
REFUSED = -1


@inline
def _floats_of(descriptor: int) -> Any:
    return float32s(int64s(descriptor)[0])


@inline
def _compute(loop: Any, calls: I64, moves: I64, outputs: I64, floats: int) -> float:
    """Run the staged step, and copy out its logits. Returns its loss."""
    for move in range(len(moves)):
        int64s(moves[move, 0])[0] = moves[move, 1] + loop.done * moves[move, 2]
    int64s(loop.pulled)[2] = int64s(loop.gradients)[2] = floats
    int64s(int64s(loop.clock)[0])[1] = loop.first + loop.done * loop.stride
    _run_entries(loop.run_entries, (calls,))
    for output in range(len(outputs)):
        descriptor, target, size = outputs[output, 0], outputs[output, 1], outputs[output, 2]
        copy_bytes(target + loop.done * size, int64s(descriptor)[0], size)
    return float(np.float64(_floats_of(loop.loss)[0]) + _floats_of(loop.spoilt)[0])


@inline
def _optimize(loop: Any, calls: I64, factors: F32) -> None:
    size = 4 * factors.shape[1]
    copy_bytes(loop.factors, address_of(factors) + loop.done * size, size)
    _run_entries(loop.run_entries, (calls,))


@jit
def _train_steps(
    address: int,
    batch: tuple[U64, I32, F32],
    index: tuple[Any, ...],
    room: tuple[F32, F32, F32, F32],
    program: tuple[I64, I64, I64],
    dense: tuple[I64, F32, F32, F32, F32],
    by_step: tuple[F32, Any, Any, I64],
) -> int:
    """From `done` on, train the staged step, and stage and pull the one after it.

    It stops with 0 before a step that is Python's to take: one whose loss is not finite, whose
    successor needs more memory, or that finds the tables past `bytes_max`. Otherwise it returns
    a status, and after WAITING it is called again.
    """
    loop, (keys, offsets, labels) = _loop_at(address), batch
    slots, _, _, _, places, _, values, shows, clicks, starts, row_starts = index
    rows, gradients, pushed_shows, pushed_clicks = room
    updating, weights, weight_gradients, base, change = dense
    factors, scales, losses, versions = by_step
    is_sync, cells, none = loop.merge_steps == 0, loop.rows * slots, rows[:0]
    while loop.done < len(scales):
        at = loop.done
        merges = not is_sync and loop.unmerged_steps + 1 >= loop.merge_steps
        sent = weight_gradients if is_sync else change if merges else none
        if not loop.is_staged:
            next_keys, next_offsets = keys[(at + 1) * cells : (at + 2) * cells], offsets
            if len(offsets):
                next_keys, next_offsets = keys, offsets[(at + 1) * cells : (at + 2) * cells + 1]
                if next_offsets[-1] - next_offsets[0] > len(places):
                    return 0
            if store_at(loop.store).taken > loop.bytes_max:
                return 0
            first_key = offsets[at * cells] if len(offsets) else at * cells
            int64s(loop.keys)[0] = address_of(keys) + 8 * first_key
            int64s(loop.key_weights)[0] = loop.all_key_weights + 4 * first_key
            losses[at] = _compute(loop, program[0], program[1], program[2], row_starts[-1])
            if not math.isfinite(losses[at]):
                return 0
            if not is_sync:
                _optimize(loop, updating, factors)
            scale = np.float32(loop.merge_scale)
            for i in range(len(change) if merges else 0):
                change[i] = (weights[i] - base[i]) * scale
            # The push borrows them, and the next step's keys are counted before it is applied.
            copy_bytes(address_of(pushed_shows), address_of(shows), 4 * starts[-1])
            copy_bytes(address_of(pushed_clicks), address_of(clicks), 4 * starts[-1])
            name = loop.generation, loop.first + at * loop.stride, loop.part, 1, scales[at]
            both = values, starts, gradients, pushed_shows, pushed_clicks, sent, values, starts
            given = PUSH | DENSE if is_sync or merges else PUSH
            if _stage(loop.stage, (loop.channel, given, *name, *both, none)):
                return REFUSED
            next_labels = labels[(at + 1) * loop.rows : (at + 2) * loop.rows]
            _index(loop.index, (next_keys, next_offsets, next_labels, *index))
            _stage(loop.stage, (loop.channel, PULL | TRAINING | MORE, *name, *both, rows))
            loop.is_staged = True
        # A lone worker's gradient is the sum already.
        total = none if is_sync and order_at(loop.order).workers == 1 else sent
        status, versions[at + 1], _, barrier_s, push_s, pull_s = _exchange(
            loop.exchange, (loop.store, loop.order, loop.channel, True, total)
        )
        loop.barrier_s += barrier_s
        loop.push_s += push_s
        loop.pull_s += pull_s
        if status:
            return int(status)
        if is_sync:
            _optimize(loop, updating, factors)
        for i in range(len(change) if merges else 0):
            weights[i] = base[i] = change[i]
        loop.unmerged_steps = 0 if merges else loop.unmerged_steps + 1
        loop.done, loop.is_staged = at + 1, False
    return 0


@functools.cache
def steps_kernel() -> Any:
    for load in CALLED.values():
        load()
    floats, table = types.float32[::1], types.int64[:, ::1]
    doubles = types.float64[::1]
    groups = (
        INDEX_TYPES[:3],
        INDEX_TYPES[3:],
        [floats] * 4,
        [table] * 3,
        [table, *[floats] * 4],
        [types.float32[:, ::1], doubles, doubles, types.int64[::1]],
    )
    return pinned(_train_steps, types.int64, *map(types.Tuple, groups))
