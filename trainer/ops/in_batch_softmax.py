"""Each query's cross-entropy for its own row's item, among the items of the whole batch.

The scores of all pairs are never held. A block of queries meets all items at once, in a matrix with
a column for each query, and the gradient computes those scores again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slotrain._native import inline
from slotrain.trainer.cpu.gemm import SCRATCH_FLOATS, gemm
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.kernel import Floats, Ints, Matrix, kernel
from slotrain.trainer.ops.key_groups import ComparesRows

_BLOCK = 64
_LOG2_E = np.float32(math.log2(math.e))
#: Taylor's series of 2^x, from its highest power.
_SERIES = tuple(np.float32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


@inline
def _exp(x: np.float32) -> np.float32:
    """For x up to 0. Unlike the C library's, it runs in vectors. NaN stays NaN."""
    least = np.float32(-127)
    power = x * _LOG2_E
    whole = np.floor((power if power > least else least) + np.float32(0.5))
    part, total = (least if power < least else power) - whole, np.float32(0)
    for factor in _SERIES:
        total = total * part + factor
    return total * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@inline
def _score_block(
    scores: Matrix,
    block: Matrix,
    scratch: Floats,
    queries: Matrix,
    items: Matrix,
    first: Ints,
    following: Ints,
    top: int,
) -> int:
    """Copy the queries from `top` on into `block`, and score them. Returns how many there are."""
    count = min(_BLOCK, len(queries) - top)
    for query in range(_BLOCK):
        for column in range(block.shape[1]):
            block[query, column] = queries[top + query, column] if query < count else 0
    gemm(scores, items, block, scratch[:0], scratch, 0, 1, 0)
    for query in range(count):
        duplicate = first[top + query]
        while duplicate >= 0:
            if duplicate != top + query:
                scores[duplicate, query] = -np.inf
            duplicate = following[duplicate]
    return count


def _plain_scores(queries: Matrix, items: Matrix, shifts: Floats, first: Ints) -> Matrix:
    duplicates = (first[:, None] == first) & ~np.eye(len(first), dtype=bool)
    return np.where(duplicates, -np.inf, queries @ items.T + shifts)


def _losses_twin(
    out: Floats,
    totals: Floats,
    queries: Matrix,
    items: Matrix,
    shifts: Floats,
    first: Ints,
    *_: object,
) -> None:
    scores = _plain_scores(queries, items, shifts, first)
    totals[:] = np.logaddexp.reduce(scores, axis=1)
    out[:] = totals - scores.diagonal()


@kernel(_losses_twin)
def in_batch_losses(
    out: Floats,
    totals: Floats,
    queries: Matrix,
    items: Matrix,
    shifts: Floats,
    first: Ints,
    following: Ints,
    scores: Matrix,
    block: Matrix,
    lanes: Matrix,
    scratch: Floats,
) -> None:
    """`shifts` are added to each item's scores. `totals` keeps the logarithms of the divisors."""
    largest, sums = lanes[0], lanes[1]
    for top in range(0, len(queries), _BLOCK):
        count = _score_block(scores, block, scratch, queries, items, first, following, top)
        for query in range(len(sums)):
            largest[query], sums[query] = -np.inf, 0
        for item in range(len(items)):
            line, shift = scores[item], shifts[item]
            for query in range(len(line)):
                largest[query] = max(largest[query], line[query] + shift)
        for item in range(len(items)):
            line, shift = scores[item], shifts[item]
            for query in range(len(line)):
                sums[query] += _exp(line[query] + shift - largest[query])
        for query in range(count):
            row = top + query
            totals[row] = largest[query] + np.log(sums[query])
            out[row] = totals[row] - (scores[row, query] + shifts[row])


def _gradient_twin(
    to_queries: Matrix,
    to_items: Matrix,
    gradient: Floats,
    totals: Floats,
    queries: Matrix,
    items: Matrix,
    shifts: Floats,
    first: Ints,
    *_: object,
) -> None:
    shares = np.exp(_plain_scores(queries, items, shifts, first) - totals[:, None])
    errors = (shares - np.eye(len(shares))) * gradient[:, None]
    to_queries[:], to_items[:] = errors @ items, errors.T @ queries


@kernel(_gradient_twin)
def in_batch_gradient(
    to_queries: Matrix,
    to_items: Matrix,
    gradient: Floats,
    totals: Floats,
    queries: Matrix,
    items: Matrix,
    shifts: Floats,
    first: Ints,
    following: Ints,
    scores: Matrix,
    block: Matrix,
    lanes: Matrix,
    scratch: Floats,
    part: Matrix,
) -> None:
    own_totals, factors, width = lanes[0], lanes[1], items.shape[1]
    for top in range(0, len(queries), _BLOCK):
        count = _score_block(scores, block, scratch, queries, items, first, following, top)
        for query in range(_BLOCK):
            own_totals[query] = totals[top + query] if query < count else np.inf
            factors[query] = gradient[top + query] if query < count else 0
        for item in range(len(items)):
            line, shift = scores[item], shifts[item]
            for query in range(len(line)):
                excess = min(line[query] + shift - own_totals[query], np.float32(0))
                line[query] = _exp(excess) * factors[query]
        for query in range(count):
            scores[top + query, query] -= factors[query]
        gemm(part, scores, block, scratch[:0], scratch, 0, 0, 0)
        for item in range(len(items)):
            for column in range(width):
                to_items[item, column] = part[item, column] + (to_items[item, column] if top else 0)
        gemm(block, scores, items, scratch[:0], scratch, 1, 0, 0)
        for query in range(count):
            for column in range(width):
                to_queries[top + query, column] = block[query, column]


@dataclass(frozen=True)
class InBatchSoftmax(ComparesRows):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        queries, items, _ = inputs
        totals, width = Buffer(1, 1, per_row=True), items.data.columns
        operands = totals, *(value.data for value in inputs), *self.groups(plan)
        # Only the CPU needs these, so they come last.
        room = (
            Buffer(1, _BLOCK, per_row=True),
            Buffer(_BLOCK, width),
            Buffer(2, _BLOCK),
            plan.scratch("matmul", SCRATCH_FLOATS),
        )
        plan.call(in_batch_losses, out.data, *operands, *room)
        out.trained = queries.trained or items.trained

        def backward(gradient: Buffer) -> None:
            targets = plan.gradient_for(queries), plan.gradient_for(items)
            part = Buffer(1, width, per_row=True)
            plan.call(in_batch_gradient, *targets, gradient, *operands, *room, part)

        return backward
