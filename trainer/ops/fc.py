"""The fully connected layer, with its bias and activation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from slotrain.errors import suggest
from slotrain.trainer.cpu.bf16_gemm import bf16_gemm
from slotrain.trainer.cpu.gemm import SCRATCH_FLOATS, gemm
from slotrain.trainer.cpu.sparse_bf16_gemm import sparse_bf16_gemm
from slotrain.trainer.cpu.sparse_gemm import sparse_gemm
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel
from slotrain.trainer.ops.activation import gelu, leaky_relu, silu
from slotrain.trainer.ops.functions import relu, sigmoid, tanh
from slotrain.trainer.ops.parameter import Init, parameter
from slotrain.trainer.ops.softmax import softmax
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply, current_trace, row_shape

Activation: TypeAlias = (
    Literal["relu", "tanh", "sigmoid", "softmax", "gelu", "silu", "leaky_relu"] | None
)
_ACTIVATIONS = {"relu": relu, "tanh": tanh, "sigmoid": sigmoid, "softmax": softmax}
_ACTIVATIONS |= {"gelu": gelu, "silu": silu, "leaky_relu": leaky_relu}

A_TRANSPOSED, B_TRANSPOSED, RELU = 1, 2, 4


def _matmul_twin(out: Matrix, a: Matrix, b: Matrix, bias: Floats, _: Floats, flags: int) -> None:
    product = (a.T if flags & A_TRANSPOSED else a) @ (b.T if flags & B_TRANSPOSED else b)
    product += bias if len(bias) else 0
    out[:] = np.maximum(product, 0) if flags & RELU else product


@kernel(_matmul_twin)
def matmul(out: Matrix, a: Matrix, b: Matrix, bias: Floats, scratch: Floats, flags: int) -> None:
    turn_a, turn_b, relu = flags & A_TRANSPOSED, flags & B_TRANSPOSED, flags & RELU
    if not sparse_gemm(out, a, b, bias, scratch, turn_a, turn_b, relu):
        gemm(out, a, b, bias, scratch, turn_a, turn_b, relu)


def _as_bf16(values: Matrix) -> Matrix:
    fraction, exponent = np.frexp(values)
    rounded: Matrix = np.ldexp(np.rint(fraction * 2**8), exponent - 8)
    return rounded


def _matmul_bf16_twin(
    out: Matrix, a: Matrix, b: Matrix, bias: Floats, scratch: Floats, flags: int
) -> None:
    _matmul_twin(out, _as_bf16(a), _as_bf16(b), bias, scratch, flags)


@kernel(_matmul_bf16_twin)
def matmul_bf16(
    out: Matrix, a: Matrix, b: Matrix, bias: Floats, scratch: Floats, flags: int
) -> None:
    turn_a, turn_b, relu = flags & A_TRANSPOSED, flags & B_TRANSPOSED, flags & RELU
    if not sparse_bf16_gemm(out, a, b, bias, scratch, turn_a, turn_b, relu):
        bf16_gemm(out, a, b, bias, scratch, turn_a, turn_b, relu)


def emit_matmul(
    plan: Draft, out: Buffer, a: Buffer, b: Buffer, flags: int = 0, bias: Buffer | None = None
) -> None:
    scratch = plan.scratch("matmul", SCRATCH_FLOATS)
    product = matmul_bf16 if plan.bf16 else matmul
    plan.call(product, out, a, b, bias or plan.scratch("nothing", 0), scratch, flags)


def _bias_gradient_twin(bias: Floats, gradient: Matrix, out: Matrix, relu: int) -> None:
    if relu:
        gradient[out <= 0] = 0
    bias[:] = gradient.sum(axis=0)


@kernel(_bias_gradient_twin)
def bias_gradient(bias: Floats, gradient: Matrix, out: Matrix, relu: int) -> None:
    """Take `gradient` back through relu, in place, and sum its columns in the same pass."""
    for column in range(len(bias)):
        bias[column] = 0
    for row in range(len(gradient)):
        for column in range(len(bias)):
            closed = (relu != 0) & (out[row, column] <= 0)
            value = np.float32(0) if closed else gradient[row, column]
            gradient[row, column] = value
            bias[column] += value


@dataclass(frozen=True)
class Fc(Op):
    relu: bool

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        x, weight, bias = inputs
        width, units = weight.shape
        lines, result = x.data.with_columns(width), out.data.with_columns(units)
        emit_matmul(plan, result, lines, weight.data, RELU * self.relu, bias.data)

        def backward(gradient: Buffer) -> None:
            gradient = gradient.with_columns(units)
            plan.call(bias_gradient, plan.gradient_for(bias), gradient, result, self.relu)
            emit_matmul(plan, plan.gradient_for(weight), lines, gradient, A_TRANSPOSED)
            if x.trained:
                back = plan.gradient_for(x).with_columns(width)
                emit_matmul(plan, back, gradient, weight.data, B_TRANSPOSED)

        return backward


def fc(
    x: Tensor,
    units: int,
    activation: Activation = None,
    *,
    name: str | None = None,
    weight_init: Init = "glorot",
    bias_init: Init = 0.0,
) -> Tensor:
    """activation(x @ weight + bias) over the last axis. Layers of one name share parameters."""
    shape = row_shape(x, "fc")
    if not shape or not shape[-1]:
        raise ModelError(f"fc needs at least one input in each row, but got the shape {x}")
    name = name or current_trace().layer_name("fc")
    weight = parameter(f"{name}.weight", (shape[-1], units), weight_init)
    bias = parameter(f"{name}.bias", (units,), bias_init)
    out = apply(Fc(relu=activation == "relu"), [x, weight, bias], (*shape[:-1], units))
    return out if activation == "relu" else activate(out, activation)


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation is None:
        return x
    if activation not in _ACTIVATIONS:
        remedy = suggest(str(activation), _ACTIVATIONS)
        raise ModelError(f"there is no activation {activation}; {remedy}")
    return _ACTIVATIONS[activation](x)
