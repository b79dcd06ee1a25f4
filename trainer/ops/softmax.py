"""Softmax over the last axis, and its cross-entropy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply, apply_like, row_shape


def _softmax_twin(out: Matrix, x: Matrix, losses: Floats, labels: Floats) -> None:
    logs = x - np.logaddexp.reduce(x, axis=1, keepdims=True)
    out[:] = np.exp(logs)
    known = np.isin(labels, np.arange(x.shape[1]))
    chosen = logs[np.arange(len(labels)), np.where(known, labels, 0).astype(int)]
    losses[:] = np.where(known, -chosen, np.nan)


@kernel(_softmax_twin)
def softmax_rows(out: Matrix, x: Matrix, losses: Floats, labels: Floats) -> None:
    """With labels, also each row's loss, which is NaN where the label is not a class."""
    for row in range(len(x)):
        largest, total = x[row, 0], np.float32(0)
        for column in range(x.shape[1]):
            largest = max(largest, x[row, column])
        for column in range(x.shape[1]):
            out[row, column] = np.exp(x[row, column] - largest)
            total += out[row, column]
        for column in range(x.shape[1]):
            out[row, column] /= total
        if len(labels):
            label = labels[row]
            known = 0 <= label < x.shape[1] and label == int(label)
            losses[row] = np.log(total) - (x[row, int(label)] - largest) if known else np.nan


def _gradient_twin(gradient: Matrix, out: Matrix) -> None:
    gradient[:] = out * (gradient - (gradient * out).sum(axis=1, keepdims=True))


@kernel(_gradient_twin)
def softmax_gradient(gradient: Matrix, out: Matrix) -> None:
    for row in range(len(out)):
        mean = np.float32(0)
        for column in range(out.shape[1]):
            mean += gradient[row, column] * out[row, column]
        for column in range(out.shape[1]):
            gradient[row, column] = out[row, column] * (gradient[row, column] - mean)


def _entropy_gradient_twin(back: Matrix, gradient: Floats, shares: Matrix, labels: Floats) -> None:
    back[:] = (shares - (labels[:, None] == np.arange(shares.shape[1]))) * gradient[:, None]


@kernel(_entropy_gradient_twin)
def cross_entropy_gradient(back: Matrix, gradient: Floats, shares: Matrix, labels: Floats) -> None:
    for row in range(len(back)):
        for column in range(back.shape[1]):
            back[row, column] = (shares[row, column] - (labels[row] == column)) * gradient[row]


@dataclass(frozen=True)
class Softmax(Op):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (x,), width, nothing = inputs, out.shape[-1], plan.scratch("nothing", 0)
        shares = out.data.with_columns(width)
        plan.call(softmax_rows, shares, x.data.with_columns(width), nothing, nothing)

        def backward(gradient: Buffer) -> None:
            plan.call(softmax_gradient, gradient.with_columns(width), shares)
            plan.hand_over(x, gradient)

        return backward


@dataclass(frozen=True)
class CrossEntropy(Op):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        logits, labels = inputs
        shares = Buffer(1, logits.data.columns, per_row=True)
        plan.call(softmax_rows, shares, logits.data, out.data, labels.data)
        out.trained = logits.trained
        return lambda gradient: plan.call(
            cross_entropy_gradient, plan.gradient_for(logits), gradient, shares, labels.data
        )


def softmax(x: Tensor) -> Tensor:
    if not x.shape or x.shape[-1] < 1:
        raise ModelError(f"softmax needs a last axis other than the rows, but got the shape {x}")
    return apply_like(Softmax(), [x])


def softmax_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean over the rows of each row's loss times its weight. A label is a class's number."""
    name = "softmax_cross_entropy"
    shape = row_shape(logits, name)
    if len(shape) != 1 or shape[0] < 2 or math.prod(row_shape(labels, name)) != 1:
        raise ModelError(
            f"{name} needs logits of [rows, classes] and one label a row, but got the shapes"
            f" {logits} and {labels}"
        )
    losses = apply(CrossEntropy(), [logits, labels], ())
    return (losses if weights is None else losses * weights.reshape(-1)).mean()
