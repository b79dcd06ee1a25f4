"""Each query's cross-entropy for its own row's item, among the items of the whole batch.

The scores of all pairs are never held. A block of queries meets all items at once, in a matrix with
a column for each query, and the gradient computes those scores again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slotrain._native import address_of, inline
from slotrain._native.vector import SPAN, load, put
from slotrain.trainer.cpu.exponential import LOG2_E, power_of_two
from slotrain.trainer.cpu.gemm import SCRATCH_FLOATS, gemm
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.kernel import Floats, Ints, Matrix, kernel
from slotrain.trainer.ops.key_groups import ComparesRows

_BLOCK = 64


@inline
def _shares(scores: Matrix, item: int, query: int, shift: np.float32, totals: int) -> Any:
    """exp(score + shift - total) for a span of queries. `totals` is their address."""
    own = load(address_of(scores) + item * scores.strides[0], query, _BLOCK)
    return power_of_two((own + shift - load(totals, query, _BLOCK)) * np.float32(LOG2_E))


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
            for query in range(0, _BLOCK, SPAN):
                shares = _shares(scores, item, query, shifts[item], address_of(largest))
                put(address_of(sums), query, _BLOCK, load(address_of(sums), query, _BLOCK) + shares)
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
            for query in range(0, _BLOCK, SPAN):
                shares = _shares(scores, item, query, shifts[item], address_of(own_totals))
                slopes = shares * load(address_of(factors), query, _BLOCK)
                put(address_of(scores[item]), query, _BLOCK, slopes)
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

        def backward(gradient: Buffer) -> None:
            targets = plan.gradient_for(queries), plan.gradient_for(items)
            part = Buffer(1, width, per_row=True)
            plan.call(in_batch_gradient, *targets, gradient, *operands, *room, part)

        return backward
