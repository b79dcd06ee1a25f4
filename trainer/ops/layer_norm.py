"""Layer normalisation: each vector by its own mean and variance."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slotrain._native import address_of
from slotrain._native.vector import SPAN, load, put, total
from slotrain.trainer.cpu.floats import clear_floats
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel
from slotrain.trainer.ops.batch_norm import EPSILON
from slotrain.trainer.ops.parameter import parameter
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply_like, current_trace, row_shape


def _normalize_twin(out: Matrix, moments: Matrix, x: Matrix, gain: Floats, bias: Floats) -> None:
    moments[:, 0], moments[:, 1] = x.mean(axis=1), 1 / np.sqrt(x.var(axis=1) + EPSILON)
    out[:] = (x - moments[:, :1]) * moments[:, 1:] * gain + bias


@kernel(_normalize_twin)
def normalize_lines(out: Matrix, moments: Matrix, x: Matrix, gain: Floats, bias: Floats) -> None:
    """`moments` gets each line's mean, and one over its deviation."""
    width, gains, biases = x.shape[1], address_of(gain), address_of(bias)
    part, zeros = np.float32(1 / width), load(gains, 0, 0)
    for line in range(len(x)):
        source, target = address_of(x) + line * x.strides[0], address_of(out) + line * x.strides[0]
        sums = squares = zeros
        for i in range(0, width, SPAN):
            sums = sums + load(source, i, width)
        mean = total(sums) * part
        for i in range(0, width, SPAN):
            put(target, i, width, load(source, i, width) - mean)
        for i in range(0, width, SPAN):
            squares = squares + load(target, i, width) * load(target, i, width)
        root = np.float32(1) / np.sqrt(total(squares) * part + np.float32(EPSILON))
        for i in range(0, width, SPAN):
            normal = load(target, i, width) * root
            put(target, i, width, normal * load(gains, i, width) + load(biases, i, width))
        moments[line, 0], moments[line, 1] = mean, root


def _gradient_twin(
    back: Matrix,
    gains: Floats,
    biases: Floats,
    gradient: Matrix,
    moments: Matrix,
    x: Matrix,
    gain: Floats,
) -> None:
    normal, scaled = (x - moments[:, :1]) * moments[:, 1:], gradient * gain
    gains[:], biases[:] = (gradient * normal).sum(axis=0), gradient.sum(axis=0)
    common = scaled.mean(axis=1)[:, None] + normal * (scaled * normal).mean(axis=1)[:, None]
    back[:] = (scaled - common) * moments[:, 1:]


@kernel(_gradient_twin)
def normalize_lines_gradient(
    back: Matrix,
    gains: Floats,
    biases: Floats,
    gradient: Matrix,
    moments: Matrix,
    x: Matrix,
    gain: Floats,
) -> None:
    width, factors = x.shape[1], address_of(gain)
    to_gains, to_biases = address_of(gains), address_of(biases)
    part, zeros = np.float32(1 / width), load(factors, 0, 0)
    clear_floats(to_gains, width)
    clear_floats(to_biases, width)
    for line in range(len(x)):
        at, mean, root = line * x.strides[0], moments[line, 0], moments[line, 1]
        source, given, target = address_of(x) + at, address_of(gradient) + at, address_of(back) + at
        sums = products = zeros
        for i in range(0, width, SPAN):
            own, normal = load(given, i, width), (load(source, i, width) - mean) * root
            put(to_gains, i, width, load(to_gains, i, width) + own * normal)
            put(to_biases, i, width, load(to_biases, i, width) + own)
            scaled = own * load(factors, i, width)
            sums, products = sums + scaled, products + scaled * normal
        level, slope = total(sums) * part, total(products) * part * root
        for i in range(0, width, SPAN):
            common = level + (load(source, i, width) - mean) * slope
            put(target, i, width, (load(given, i, width) * load(factors, i, width) - common) * root)


@dataclass(frozen=True)
class LayerNorm(Op):
    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        x, gain, bias = inputs
        (width,) = gain.shape
        lines = x.data.with_columns(width)
        moments, result = Buffer(lines.rows, 2, per_row=True), out.data.with_columns(width)
        plan.call(normalize_lines, result, moments, lines, gain.data, bias.data)

        def backward(gradient: Buffer) -> None:
            back, gains, biases = (plan.gradient_for(one).with_columns(width) for one in inputs)
            given = gradient.with_columns(width), moments, lines, gain.data
            plan.call(normalize_lines_gradient, back, gains, biases, *given)

        return backward


def layer_norm(x: Tensor, *, name: str | None = None) -> Tensor:
    """Bring each vector along the last axis to mean 0 and variance 1, then scale and shift it."""
    width = row_shape(x, "layer_norm")[-1:]
    if not width or not width[0]:
        raise ModelError(f"layer_norm needs a last axis of features, but got the shape {x}")
    name = name or current_trace().layer_name("layer_norm")
    gain, bias = parameter(f"{name}.gain", width, 1.0), parameter(f"{name}.bias", width, 0.0)
    return apply_like(LayerNorm(), [x, gain, bias])
