"""The activations that multiply a number by a gate of its own: x * gate(x)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from slotrain._native import address_of, inline
from slotrain._native.vector import SPAN, if_above, load, put
from slotrain.trainer.cpu.exponential import LOG2_E, power_of_two
from slotrain.trainer.cpu.vectors import FLOAT_BYTES
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, kernel
from slotrain.trainer.ops.tensor import Tensor, apply_like

Function: TypeAlias = Literal["gelu", "silu", "leaky_relu"]
_GELU, _SILU, _LEAKY_RELU = range(3)

LEAK = 0.01
_ZERO, _ONE = np.float32(0), np.float32(1)
_PEAK = 1 / math.sqrt(2 * math.pi)
#: The normal distribution's tail within 7.5e-8: Abramowitz and Stegun, 26.2.17.
_TAIL_SCALE, _TAIL_TERMS = 0.2316419, (-1.821255978, 1.781477937, -0.356563782, 0.319381530)
_TAIL_HIGHEST = 1.330274429


def _plain_gate(x: Any, kind: int) -> tuple[Any, Any]:
    if kind == _GELU:
        return np.vectorize(math.erfc, "d")(-x / math.sqrt(2)) / 2, _PEAK * np.exp(-x * x / 2)
    if kind == _SILU:
        gate = np.exp(-np.logaddexp(0, -x))
        return gate, gate * (1 - gate)
    return np.where(x > 0, 1, LEAK), 0


@inline
def _gate(x: Any, kind: int) -> tuple[Any, Any]:
    """The gate and its slope, for a vector."""
    if kind == _GELU:
        density = np.float32(_PEAK) * power_of_two(x * x * np.float32(-LOG2_E / 2))
        t = _ONE / (_ONE + np.float32(_TAIL_SCALE) * if_above(x, _ZERO, x, _ZERO - x))
        tail = np.float32(_TAIL_HIGHEST) * t
        for term in _TAIL_TERMS:
            tail = (tail + np.float32(term)) * t
        return if_above(x, _ZERO, _ONE - tail * density, tail * density), density
    if kind == _SILU:
        gate = _ONE / (_ONE + power_of_two(x * np.float32(-LOG2_E)))
        return gate, gate * (_ONE - gate)
    return if_above(x, _ZERO, _ONE, np.float32(LEAK)), x * _ZERO


def _gated_twin(out: Floats, x: Floats, kind: int) -> None:
    out[:] = x * _plain_gate(x, kind)[0]


@kernel(_gated_twin)
def gated(out: Floats, x: Floats, kind: int) -> None:
    for i in range(0, len(x), SPAN):
        at, count = i * FLOAT_BYTES, min(len(x) - i, SPAN)
        value = load(address_of(x) + at, 0, count)
        put(address_of(out) + at, 0, count, value * _gate(value, kind)[0])


def _gradient_twin(gradient: Floats, x: Floats, kind: int) -> None:
    gate, slope = _plain_gate(x, kind)
    gradient *= gate + x * slope


@kernel(_gradient_twin)
def gated_gradient(gradient: Floats, x: Floats, kind: int) -> None:
    for i in range(0, len(x), SPAN):
        at, count = i * FLOAT_BYTES, min(len(x) - i, SPAN)
        value, back = load(address_of(x) + at, 0, count), address_of(gradient) + at
        gate, slope = _gate(value, kind)
        put(back, 0, count, load(back, 0, count) * (gate + value * slope))


@dataclass(frozen=True)
class Gated(Op):
    function: Function

    def __str__(self) -> str:
        return self.function

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (x,), kind = inputs, get_args(Function).index(self.function)
        plan.call(gated, out.data, x.data, kind)

        def backward(gradient: Buffer) -> None:
            plan.call(gated_gradient, gradient, x.data, kind)
            plan.hand_over(x, gradient)

        return backward


def gelu(x: Tensor) -> Tensor:
    """x times the normal distribution's function of x; not the approximation by tanh."""
    return apply_like(Gated("gelu"), [x])


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)"""
    return apply_like(Gated("silu"), [x])


def leaky_relu(x: Tensor) -> Tensor:
    return apply_like(Gated("leaky_relu"), [x])
