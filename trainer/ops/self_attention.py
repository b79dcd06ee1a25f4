"""Masked self-attention with several heads.

The kernels take one head of one row at a time, so its scores never leave the cache, and the
gradient computes them again. Scores have a line for each key and a column for each query: then a
softmax runs down the columns, and adds nothing across a vector.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from slotrain._native import address_of, emits, inline
from slotrain.trainer.cpu.exponential import LOG2_E, emit_power_of_two
from slotrain.trainer.cpu.floats import clear_floats, copy_floats
from slotrain.trainer.cpu.small_matrices import Strided, multiply, transpose_into
from slotrain.trainer.cpu.vectors import FLOAT_BYTES, LANES, VECTOR, ZEROS, Vectors
from slotrain.trainer.graph.calls import Backward, Buffer, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Matrix, kernel
from slotrain.trainer.ops.binary import Constant
from slotrain.trainer.ops.fc import fc
from slotrain.trainer.ops.tensor import (
    ModelError,
    Tensor,
    apply,
    row_shape,
    vectors_shape,
)

#: A block of the GPU keeps three numbers for each place in its shared memory.
_LENGTH_MAX = 2048
_WORDS_AND_SCALE = (*[types.int64] * 4, types.float32)


def _down(builder: Any, stride: Any, lines: Any, start: Any, step: Any, *matrices: Any) -> Any:
    """Fold `step(total, *addresses)` down the lines of some matrices."""
    total = cgutils.alloca_once_value(builder, start)
    with cgutils.for_range(builder, lines) as loop:
        cells = (Vectors(builder).at(one, builder.mul(loop.index, stride)) for one in matrices)
        builder.store(step(builder.load(total), *cells), total)
    return builder.load(total)


@emits(types.void, *_WORDS_AND_SCALE[1:])
def _softmax_down(builder: Any, scores: Any, stride: Any, lines: Any, scale: Any) -> None:
    """A vector's worth of columns become the softmax of `scale` times them."""
    vectors = Vectors(builder)
    factor = builder.fmul(vectors.splat(scale), VECTOR(LOG2_E))

    def raise_peak(peak: Any, cell: Any) -> Any:
        return vectors.at_least(peak, vectors.load(cell))

    def add_power(total: Any, cell: Any) -> Any:
        exponent = builder.fmul(builder.fsub(vectors.load(cell), peak), factor)
        vectors.store(power := emit_power_of_two(builder, exponent), cell)
        return builder.fadd(total, power)

    def share(part: Any, cell: Any) -> Any:
        vectors.store(builder.fmul(vectors.load(cell), part), cell)
        return part

    peak = _down(builder, stride, lines, VECTOR(-math.inf), raise_peak, scores)
    total = _down(builder, stride, lines, ZEROS, add_power, scores)
    _down(builder, stride, lines, builder.fdiv(VECTOR(1.0), total), share, scores)


@emits(types.void, *_WORDS_AND_SCALE)
def _softmax_back(
    builder: Any, gradient: Any, shares: Any, stride: Any, lines: Any, scale: Any
) -> None:
    """Take `gradient` back through `_softmax_down`, in place."""
    vectors = Vectors(builder)

    def add_product(mean: Any, cell: Any, share: Any) -> Any:
        return vectors.multiply_add(vectors.load(cell), vectors.load(share), mean)

    def centre(mean: Any, cell: Any, share: Any) -> Any:
        factor = builder.fmul(vectors.load(share), vectors.splat(scale))
        vectors.store(builder.fmul(builder.fsub(vectors.load(cell), mean), factor), cell)
        return mean

    mean = _down(builder, stride, lines, ZEROS, add_product, gradient, shares)
    _down(builder, stride, lines, mean, centre, gradient, shares)


@inline
def _at(matrix: Strided, line: int, column: int) -> Strided:
    return matrix[0] + (line * matrix[1] + column) * FLOAT_BYTES, matrix[1]


@inline
def _present(matrix: Strided, mask: Floats, spare: int) -> tuple[Strided, int]:
    """The lines that the mask keeps, and their number. Only gaps among them call for a copy."""
    count = end = 0
    for place in range(len(mask)):
        if mask[place]:
            count, end = count + 1, place + 1
    if count == end:
        return matrix, count
    target = spare
    for place in range(end):
        if mask[place]:
            copy_floats(target, _at(matrix, place, 0)[0], matrix[1])
            target += matrix[1] * FLOAT_BYTES
    return (spare, matrix[1]), count


@inline
def _put_in_place(matrix: Strided, mask: Floats, count: int) -> None:
    """The reverse: the first `count` lines go where the mask keeps them, and the rest are zeros."""
    for place in range(len(mask) - 1, -1, -1):
        if place < count:
            break
        if mask[place]:
            count -= 1
            copy_floats(_at(matrix, place, 0)[0], _at(matrix, count, 0)[0], matrix[1])
        else:
            clear_floats(_at(matrix, place, 0)[0], matrix[1])


@inline
def _share_out(shares: Strided, keys: Strided, queries: Strided, count: int, depth: int) -> None:
    """`queries` are transposed. The columns past `count` mean nothing, and reach no other."""
    multiply(shares, keys, 0, queries, (count, shares[1], depth))
    for column in range(0, count, LANES):
        _softmax_down(_at(shares, 0, column)[0], shares[1], count, np.float32(depth**-0.5))


def _split(x: Matrix, mask: Matrix, parts: int, heads: int) -> Any:
    """For the twins: [parts, rows, heads, length, depth]"""
    depth = x.shape[1] // (mask.shape[1] * parts * heads)
    return x.reshape(*mask.shape, parts, heads, depth).transpose(2, 0, 3, 1, 4)


def _plain_shares(queries: Any, keys: Any, mask: Matrix) -> Any:
    is_pair = (mask[:, None, :, None] != 0) & (mask[:, None, None] != 0)
    scores = np.where(is_pair, queries @ keys.mT / math.sqrt(keys.shape[-1]), -1e300)
    return np.exp(scores - np.logaddexp.reduce(scores, axis=3, keepdims=True)) * is_pair


def _attend_twin(out: Matrix, x: Matrix, mask: Matrix, _: Floats, heads: int) -> None:
    queries, keys, values = _split(x, mask, 3, heads)
    _split(out, mask, 1, heads)[0] = _plain_shares(queries, keys, mask) @ values


@kernel(_attend_twin)
def attend(out: Matrix, x: Matrix, mask: Matrix, scratch: Floats, heads: int) -> None:
    """For each place, a row of `x` has a query, a key and a value."""
    length = mask.shape[1]
    width = out.shape[1] // length
    depth = width // heads
    for row in range(len(out)):
        given = address_of(x) + row * x.strides[0], 3 * width
        own, count = _present(given, mask[row], address_of(scratch))
        padded = -(-count // LANES) * LANES
        queries = address_of(scratch) + -(-x.shape[1] // LANES) * LANES * FLOAT_BYTES, padded
        results, shares = _at(queries, width, 0), _at(queries, 2 * width, 0)
        transpose_into(queries, own, count, width)
        for first in range(0, width, depth):
            keys, values = _at(own, 0, width + first), _at(own, 0, 2 * width + first)
            _share_out(shares, keys, _at(queries, first, 0), count, depth)
            multiply(_at(results, first, 0), values, 1, shares, (depth, padded, count))
        target = address_of(out) + row * out.strides[0], width
        transpose_into(target, results, width, count)
        _put_in_place(target, mask[row], count)


def _gradient_twin(
    back: Matrix, gradient: Matrix, x: Matrix, mask: Matrix, _: Floats, heads: int
) -> None:
    (queries, keys, values), (given,) = _split(x, mask, 3, heads), _split(gradient, mask, 1, heads)
    shares, scores = _plain_shares(queries, keys, mask), given @ values.mT
    scores = shares * (scores - (scores * shares).sum(axis=3, keepdims=True))
    scores /= math.sqrt(keys.shape[-1])
    _split(back, mask, 3, heads)[:] = scores @ keys, scores.mT @ queries, shares.mT @ given


@kernel(_gradient_twin)
def attend_gradient(
    back: Matrix, gradient: Matrix, x: Matrix, mask: Matrix, scratch: Floats, heads: int
) -> None:
    length = mask.shape[1]
    width = gradient.shape[1] // length
    depth, spare = width // heads, address_of(scratch)
    for row in range(len(back)):
        own, count = _present((address_of(x) + row * x.strides[0], 3 * width), mask[row], spare)
        whole = address_of(gradient) + row * gradient.strides[0], width
        given, _ = _present(whole, mask[row], spare + x.strides[0])
        padded = -(-count // LANES) * LANES
        queries = spare + -(-4 * length * width // LANES) * LANES * FLOAT_BYTES, padded
        results, shares = _at(queries, width, 0), _at(queries, 2 * width, 0)
        scores, target = _at(shares, count, 0), (address_of(back) + row * x.strides[0], 3 * width)
        transpose_into(queries, own, count, width)
        transpose_into(results, given, count, width)
        for first in range(0, width, depth):
            keys, values = _at(own, 0, width + first), _at(own, 0, 2 * width + first)
            _share_out(shares, keys, _at(queries, first, 0), count, depth)
            multiply(scores, values, 0, _at(results, first, 0), (count, padded, depth))
            for column in range(0, count, LANES):
                cells = _at(scores, 0, column)[0], _at(shares, 0, column)[0]
                _softmax_back(cells[0], cells[1], padded, count, np.float32(depth**-0.5))
            # This head's queries have served, so their gradients take their place.
            multiply(_at(queries, first, 0), keys, 1, scores, (depth, padded, count))
            size = count, depth, count
            multiply(_at(target, 0, width + first), scores, 0, _at(own, 0, first), size)
            multiply(_at(target, 0, 2 * width + first), shares, 0, _at(given, 0, first), size)
        transpose_into(target, queries, width, count)
        _put_in_place(target, mask[row], count)


@dataclass(frozen=True)
class SelfAttention(Op):
    heads: int

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (x, mask), (length, width) = inputs, out.shape
        scratch = Buffer(1, (length + LANES) * (6 * width + 2 * length))
        given = x.data, mask.data, scratch, self.heads
        plan.call(attend, out.data, *given)
        return lambda gradient: plan.call(attend_gradient, plan.gradient_for(x), gradient, *given)


def self_attention(
    x: Tensor, mask: Tensor | None = None, heads: int = 1, *, name: str | None = None
) -> Tensor:
    """The transformer's attention of [rows, length, width] to itself, with its four projections.

    A place where `mask`, of [rows, length], is 0 takes no part, and gets just the output's bias.
    Each head is width / heads wide, rounded up.
    """
    length, width = vectors_shape(x, "self_attention")
    if not 0 < length <= _LENGTH_MAX:
        raise ModelError(f"self_attention takes from 1 to {_LENGTH_MAX:,} places, not {length:,}")
    if not isinstance(heads, Integral) or not 0 < heads <= width:
        raise ModelError(f"self_attention over {x} takes from 1 to {width} heads, not {heads!r}")
    mask = apply(Constant(1.0), [], (length,)) if mask is None else mask
    if row_shape(mask, "self_attention") != (length,):
        raise ModelError(f"self_attention over {x} needs a mask of [rows, {length}], not {mask}")
    inner = -(-width // heads) * heads
    projected = fc(x, 3 * inner, name=name and f"{name}.in")
    mixed = apply(SelfAttention(int(heads)), [projected, mask], (length, inner))
    return fc(mixed, width, name=name and f"{name}.out")
