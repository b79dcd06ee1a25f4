"""Arithmetic and comparisons of two tensors, element by element."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value, fill
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, kernel
from slotrain.trainer.ops.columns import copy_columns
from slotrain.trainer.ops.unary import NEGATIVE, unary

BinaryFunction: TypeAlias = Literal["add", "subtract", "multiply", "divide", "greater", "equal"]
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _GREATER, _EQUAL = range(6)


def _binary_twin(out: Floats, a: Floats, b: Floats, kind: int) -> None:
    out[:] = getattr(np, get_args(BinaryFunction)[kind])(a, b)


@kernel(_binary_twin)
def binary(out: Floats, a: Floats, b: Floats, kind: int) -> None:
    if kind == _ADD:
        for i in range(len(out)):
            out[i] = a[i] + b[i]
    elif kind == _MULTIPLY:
        for i in range(len(out)):
            out[i] = a[i] * b[i]
    elif kind <= _DIVIDE:
        for i in range(len(out)):
            out[i] = a[i] - b[i] if kind == _SUBTRACT else a[i] / b[i]
    else:
        for i in range(len(out)):
            out[i] = a[i] > b[i] if kind == _GREATER else a[i] == b[i]


@dataclass(frozen=True)
class Binary(Op):
    """Both inputs have the output's shape."""

    function: BinaryFunction

    def __str__(self) -> str:
        return self.function

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (a, b), kind = inputs, get_args(BinaryFunction).index(self.function)
        plan.call(binary, out.data, a.data, b.data, kind)
        out.trained &= kind < _GREATER

        def backward(gradient: Buffer) -> None:
            if kind == _DIVIDE:
                plan.call(binary, gradient, gradient, b.data, _DIVIDE)
            if b.trained:
                back = plan.gradient_for(b)
                if kind == _ADD:
                    plan.call(copy_columns, back, 0, gradient, 0, gradient.columns)
                elif kind == _MULTIPLY:
                    plan.call(binary, back, gradient, a.data, _MULTIPLY)
                else:
                    plan.call(unary, back, gradient, NEGATIVE)
                    if kind == _DIVIDE:
                        plan.call(binary, back, back, out.data, _MULTIPLY)
            if a.trained and kind == _MULTIPLY:
                plan.call(binary, plan.gradient_for(a), gradient, b.data, _MULTIPLY)
            elif a.trained:
                plan.hand_over(a, gradient)

        return backward


@dataclass(frozen=True)
class Constant(Op):
    value: float

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        plan.call(fill, out.data, self.value)


@dataclass(frozen=True)
class ConstantArray(Op):
    values: tuple[float, ...]

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        out.data = plan.constant(self.values, "float32").with_columns(out.data.columns)
