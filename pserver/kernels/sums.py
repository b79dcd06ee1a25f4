"""The one tree of sums, over a list of plans in the order of their parts.

Parts 0 and 1 are added, 2 and 3, then those two sums, and so on. A part that lacks a key is left
out. So whoever holds a whole subtree can add it up, and the total has the same bits.
"""

from typing import Any

import numpy as np

from slotrain._native import copy_bytes, inline
from slotrain._native.memory import float32s, int64s, struct_at
from slotrain._native.vector import SPAN, load, put
from slotrain.pserver.kernels.layout import ENTRY_BYTES, entry_at, plan_at
from slotrain.pserver.kernels.plans import floats_of

GOLDEN = 0x1E3779B97F4A7C15

#: The scratch memory is a stack of subtrees that wait for their neighbours, and a row for each.
_TERM = np.dtype([("floats", "i8"), ("part", "i8"), ("shows", "f4"), ("clicks", "f4")])
_TERM_BYTES, _DEPTH, _WIDEST = 32, 16, 4096
#: After them comes room for a row of 16 bits as floats, with its state.
SCRATCH_ROW = _DEPTH * (_TERM_BYTES + 4 * _WIDEST)
SCRATCH_BYTES = SCRATCH_ROW + 3 * 4 * _WIDEST
_PAST_ALL_PARTS = 1 << 62
_DENSE_FLOATS = 1024
_term_at = struct_at(_TERM)


@inline
def link(first: int, group: int) -> None:
    """Chain the entries of each key. The `record` of all but the first is minus its plan."""
    size, plan = 2, first
    while plan:
        bounds = int64s(plan_at(plan).bounds)
        size += 4 * (bounds[group + 1] - bounds[group]) // ENTRY_BYTES
        plan = plan_at(plan).following
    is_alone = plan_at(first).following == 0
    latest, plan = np.zeros(0 if is_alone else size, np.int64), first
    while plan:
        bounds = int64s(plan_at(plan).bounds)
        for at in range(bounds[group], bounds[group + 1], ENTRY_BYTES):
            entry = entry_at(at)
            entry.next, entry.record = 0, max(entry.record, 0)
            if is_alone:
                continue
            place = (((entry.hash + entry.table * GOLDEN) & 0xFFFFFFF) * size) >> 28
            while latest[np.uint64(place)]:
                other = entry_at(latest[np.uint64(place)])
                if other.hash == entry.hash and other.table == entry.table:
                    other.next, entry.record = at, -plan
                    break
                place = place + 1 if place + 1 < size else 0
            latest[np.uint64(place)] = at
        plan = plan_at(plan).following


@inline
def _add_term(
    scratch: int, depth: int, width: int, part: int, floats: int, shows: Any, clicks: Any
) -> int:
    """Add up the subtrees that end before this part, stack it, and return the new depth."""
    while depth > 1:
        left = _term_at(scratch + (depth - 2) * _TERM_BYTES)
        right = _term_at(scratch + (depth - 1) * _TERM_BYTES)
        if left.part ^ right.part > right.part ^ part:
            break
        row = scratch + _DEPTH * _TERM_BYTES + 4 * width * (depth - 2)
        first, second = left.floats, right.floats
        for i in range(0, width, SPAN):
            put(row, i, width, load(first, i, width) + load(second, i, width))
        left.floats, left.part = row, right.part
        left.shows += right.shows
        left.clicks += right.clicks
        depth -= 1
    term = _term_at(scratch + depth * _TERM_BYTES)
    term.floats, term.part, term.shows, term.clicks = floats, part, shows, clicks
    return depth + 1


@inline
def sum_of_key(plan: Any, entry: Any, width: int, scratch: int) -> tuple[int, Any, Any]:
    """From a key's first entry: the address of its gradient, its shows and its clicks."""
    depth = 0
    while True:
        floats = floats_of(plan, entry, width)
        shows, clicks = float32s(plan.shows)[entry.position], float32s(plan.clicks)[entry.position]
        if not (depth or entry.next):
            return floats, shows, clicks
        depth = _add_term(scratch, depth, width, plan.part, floats, shows, clicks)
        if not entry.next:
            break
        entry = entry_at(entry.next)
        plan = plan_at(-entry.record)
    _add_term(scratch, depth, width, _PAST_ALL_PARTS, 0, shows, clicks)
    total = _term_at(scratch)
    return total.floats, total.shows, total.clicks


@inline
def sum_dense(total: int, first: int, start: int, end: int, onto: bool, scratch: int) -> None:
    """Write the sum of the plans' dense floats from `start` to `end`, or add it `onto` `total`."""
    zero = np.float32(0)
    for at in range(start, end, _DENSE_FLOATS):
        width, target = min(_DENSE_FLOATS, end - at), total + 4 * (at - start)
        depth, plan = _add_term(scratch, 0, width, 0, target, zero, zero) if onto else 0, first
        while plan:
            part, dense = plan_at(plan).part, plan_at(plan).dense
            if dense:
                depth = _add_term(scratch, depth, width, part, dense + 4 * at, zero, zero)
            plan = plan_at(plan).following
        _add_term(scratch, depth, width, _PAST_ALL_PARTS, 0, zero, zero)
        copy_bytes(target, _term_at(scratch).floats, 4 * width)
