"""Each row's logistic loss against the rows of its group that have a lower label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.kernel import Floats, Ints, Matrix, kernel
from slotrain.trainer.ops.key_groups import ComparesRows


def _pairs(labels: Floats, weights: Floats, first: Ints) -> Matrix:
    """For the twins: [i, j] is j's weight where i should rank above it."""
    pairs: Matrix = ((first[:, None] == first) & (labels[:, None] > labels)) * weights
    return pairs


def _losses_twin(
    out: Floats,
    totals: Floats,
    scores: Floats,
    labels: Floats,
    weights: Floats,
    first: Ints,
    _: Ints,
) -> None:
    pairs = _pairs(labels, weights, first)
    totals[:] = np.where(pairs.any(axis=1), pairs.sum(axis=1), 1)
    out[:] = (pairs * np.logaddexp(0, scores - scores[:, None])).sum(axis=1) / totals


@kernel(_losses_twin)
def pairwise_losses(
    out: Floats,
    totals: Floats,
    scores: Floats,
    labels: Floats,
    weights: Floats,
    first: Ints,
    following: Ints,
) -> None:
    """A weighted mean for each row. `totals` keeps its divisor."""
    for row in range(len(out)):
        loss, total, other = 0.0, 0.0, first[row]
        while other >= 0:
            if labels[row] > labels[other]:
                gap = scores[other] - scores[row]
                loss += weights[other] * (max(gap, 0.0) + math.log1p(math.exp(-abs(gap))))
                total += weights[other]
            other = following[other]
        totals[row] = total if total else 1
        out[row] = loss / totals[row]


def _gradient_twin(
    back: Floats,
    gradient: Floats,
    totals: Floats,
    scores: Floats,
    labels: Floats,
    weights: Floats,
    first: Ints,
    _: Ints,
) -> None:
    slopes = np.exp(-np.logaddexp(0, scores[:, None] - scores))
    pulls = _pairs(labels, weights, first) * slopes * (gradient / totals)[:, None]
    back[:] = pulls.sum(axis=0) - pulls.sum(axis=1)


@kernel(_gradient_twin)
def pairwise_gradient(
    back: Floats,
    gradient: Floats,
    totals: Floats,
    scores: Floats,
    labels: Floats,
    weights: Floats,
    first: Ints,
    following: Ints,
) -> None:
    for row in range(len(back)):
        back[row] = 0
    for row in range(len(back)):
        factor, other = gradient[row] / totals[row], first[row]
        while other >= 0:
            if labels[row] > labels[other]:
                pull = factor * weights[other] / (1 + math.exp(scores[row] - scores[other]))
                back[row] -= pull
                back[other] += pull
            other = following[other]


@dataclass(frozen=True)
class PairwiseLoss(ComparesRows):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        scores, totals = inputs[0], Buffer(1, 1, per_row=True)
        operands = totals, *(value.data for value in inputs), *self.groups(plan)
        plan.call(pairwise_losses, out.data, *operands)
        out.trained = scores.trained
        return lambda gradient: plan.call(
            pairwise_gradient, plan.gradient_for(scores), gradient, *operands
        )
