"""Ops that move columns: a batch's dense slots and labels into the graph, concat and reshape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from slotrain._native import address_of
from slotrain.trainer.cpu.floats import copy_floats
from slotrain.trainer.cpu.vectors import FLOAT_BYTES
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Matrix, kernel


def _copy_columns_twin(out: Matrix, to: int, x: Matrix, start: int, count: int) -> None:
    out[:, to : to + count] = x[:, start : start + count]


@kernel(_copy_columns_twin)
def copy_columns(out: Matrix, to: int, x: Matrix, start: int, count: int) -> None:
    for row in range(len(out)):
        target = address_of(out) + (row * out.shape[1] + to) * FLOAT_BYTES
        copy_floats(target, address_of(x) + (row * x.shape[1] + start) * FLOAT_BYTES, count)


@dataclass(frozen=True)
class ReadSlots(Op):
    kind: Literal["dense", "label", "weight"]
    #: Neighbours in the batch, in its order.
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"the input {', '.join(self.names)}"

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        source = {"dense": plan.dense, "label": plan.labels, "weight": plan.row_weights}[self.kind]
        start = plan.layout.places[self.names[0]] if self.names else 0
        plan.call(copy_columns, out.data, 0, source, start, out.data.columns)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        def lines(buffer: Buffer, value: Value) -> Buffer:
            return buffer.with_columns(math.prod(value.shape[self.axis :]))

        parts, start = [], 0
        for value in inputs:
            part = lines(value.data, value)
            plan.call(copy_columns, lines(out.data, out), start, part, 0, part.columns)
            parts.append((value, start, part.columns))
            start += part.columns

        def backward(gradient: Buffer) -> None:
            for value, start, count in parts:
                if value.trained:
                    target = lines(plan.gradient_for(value), value)
                    plan.call(copy_columns, target, 0, lines(gradient, out), start, count)

        return backward


@dataclass(frozen=True)
class Reshape(Op):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (x,) = inputs
        out.data = x.data.with_columns(out.data.columns)
        return lambda gradient: plan.hand_over(x, gradient)


@dataclass(frozen=True)
class StopGradient(Op):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        out.data, out.trained = inputs[0].data, False
