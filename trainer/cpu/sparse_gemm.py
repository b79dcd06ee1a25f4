"""The matrix product where one factor is mostly zeros, as relu leaves activations and gradients.

A panel of the other factor stays in the first-level cache. Each row of the sparse one adds only
those of the panel's lines that it has a number for, in the order in which `gemm` would. So for
finite inputs both give the same result, and which of them runs changes only the speed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from slotrain._native import inline, intrinsic
from slotrain.trainer.cpu.gemm import SCRATCH_FLOATS
from slotrain.trainer.cpu.vectors import (
    FLOAT_BYTES,
    LANES,
    WORD,
    ZEROS,
    Vectors,
    address_of,
    copy_lanes,
    transpose_square,
)
from slotrain.trainer.graph.kernel import Floats, Matrix

#: A word has one bit for each line of a panel.
_DEPTH = 64
_PANEL = 8 * LANES
_BLOCK_ROWS = 512
_ROWS_AHEAD = 4
#: Partial sums, which stay in the second-level cache.
_SUMS_FLOATS = 128 * 1024
assert (_DEPTH + 1) * _PANEL + _SUMS_FLOATS + _BLOCK_ROWS * _DEPTH <= SCRATCH_FLOATS

#: Every multiply-add here needs a load of its own, so it pays only below this share of nonzeros.
DENSITY_MAX = 0.45
#: The same, where the other choice is a dense product at twice the rate.
DENSITY_MAX_BESIDE_BF16 = 0.25
_SAMPLED_ROWS = 8
#: Fewer rows do not repay packing a panel.
_ROWS_MIN = 32


def _rows(width: int) -> Callable[..., Any]:
    """out = max(start + a @ panel, floor), for rows that are `width` vectors wide.

    `a`, `start` and `out` are each an address and a stride in floats.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = Vectors(builder)
        rows, columns, depth = cgutils.unpack_tuple(builder, arguments[0])
        a, start, out = (cgutils.unpack_tuple(builder, arguments[index]) for index in (1, 3, 4))
        panel, floor = arguments[2], vectors.splat(arguments[5])
        last = builder.sub(rows, WORD(1))

        def row_of(matrix: Any, row: Any) -> Any:
            return vectors.at(matrix[0], builder.mul(row, matrix[1]))

        def nonzeros(row: Any) -> Any:
            line = row_of(a, builder.select(builder.icmp_signed("<", row, last), row, last))
            bits = WORD(0)
            for lane in range(0, _DEPTH, LANES):
                value = vectors.load(vectors.at(line, lane), vectors.first_lanes(depth, lane))
                flags = builder.bitcast(
                    builder.fcmp_unordered("!=", value, ZEROS), ir.IntType(LANES)
                )
                bits = builder.or_(bits, builder.shl(builder.zext(flags, WORD), WORD(lane)))
                vectors.prefetch(vectors.at(vectors.at(line, lane), a[1], _ROWS_AHEAD))
            return bits

        # Known a row ahead, since the end of a row's loop is seldom predicted.
        upcoming = cgutils.alloca_once_value(builder, nonzeros(WORD(0)))
        left = cgutils.alloca_once(builder, WORD)
        sums = [cgutils.alloca_once(builder, ZEROS.type) for _ in range(width)]
        with cgutils.for_range(builder, rows) as loop:
            builder.store(builder.load(upcoming), left)
            builder.store(nonzeros(builder.add(loop.index, WORD(1))), upcoming)
            for vector, total in enumerate(sums):
                builder.store(
                    vectors.load(vectors.at(row_of(start, loop.index), vector * LANES)), total
                )
                vectors.prefetch(
                    vectors.at(vectors.at(row_of(out, loop.index), vector * LANES), out[1], 2)
                )
            test, body, done = (builder.append_basic_block() for _ in range(3))
            builder.branch(test)
            builder.position_at_end(test)
            bits = builder.load(left)
            builder.cbranch(builder.icmp_unsigned("!=", bits, WORD(0)), body, done)
            builder.position_at_end(body)
            builder.store(builder.and_(bits, builder.sub(bits, WORD(1))), left)
            k = builder.cttz(bits, cgutils.true_bit)
            place = builder.inttoptr(
                vectors.at(row_of(a, loop.index), k), ir.FloatType().as_pointer()
            )
            factor, line = vectors.splat(builder.load(place)), vectors.at(panel, k, _PANEL)
            for vector, total in enumerate(sums):
                right = vectors.load(vectors.at(line, vector * LANES))
                builder.store(vectors.multiply_add(factor, right, builder.load(total)), total)
            builder.branch(test)
            builder.position_at_end(done)
            for masks in vectors.masks(columns, width):
                for vector, (total, mask) in enumerate(zip(sums, masks, strict=True)):
                    place = vectors.at(row_of(out, loop.index), vector * LANES)
                    vectors.store(vectors.at_least(builder.load(total), floor), place, mask)
        return context.get_dummy_value()

    def typer(
        typing_context: Any, size: Any, a: Any, b: Any, start: Any, out: Any, low: Any
    ) -> Any:
        three, two = types.UniTuple(types.int64, 3), types.UniTuple(types.int64, 2)
        return types.void(three, two, types.int64, two, two, types.float32), emit

    return intrinsic(typer)


_whole_rows, _short_rows = _rows(8), _rows(6)


@inline
def _transpose(
    target: int, target_stride: int, source: int, stride: int, rows: int, columns: int
) -> None:
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose_square(
                target + (column * target_stride + row) * FLOAT_BYTES,
                target_stride,
                source + (row * stride + column) * FLOAT_BYTES,
                stride,
                rows - row,
                columns - column,
            )


@inline
def _copy(
    target: int, target_stride: int, source: int, stride: int, rows: int, columns: int
) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            to = target + (row * target_stride + column) * FLOAT_BYTES
            at = source + (row * stride + column) * FLOAT_BYTES
            copy_lanes(to, columns - column, at, columns - column)


@inline
def _density(x: Matrix) -> float:
    count = 0
    for sample in range(_SAMPLED_ROWS):
        row = sample * len(x) // _SAMPLED_ROWS
        for column in range(x.shape[1]):
            count += x[row, column] != 0
    return float(count / (_SAMPLED_ROWS * x.shape[1]))


@inline
def sparse_gemm(
    out: Matrix,
    a: Matrix,
    b: Matrix,
    bias: Floats,
    scratch: Floats,
    a_transposed: int,
    b_transposed: int,
    relu: int,
    density_max: float,
) -> bool:
    """Do what `gemm` does, or nothing where that would be faster. Returns whether it did."""
    rows, columns = out.shape
    inner = a.shape[0] if a_transposed else a.shape[1]
    if min(rows, columns) < _ROWS_MIN or inner < _DEPTH:
        return False
    density = _density(a)
    # A weight's gradient has the same form when transposed, so either factor may be the sparse one.
    swapped = False
    if a_transposed and not (b_transposed or relu or len(bias)) and rows > _PANEL // 2:
        other = _density(b)
        if other < density or columns <= _PANEL // 2:
            a, b, rows, columns, density, swapped = b, a, columns, rows, other, True
    if density > density_max or columns <= _PANEL // 2:
        return False
    panel = address_of(scratch)
    first_sums = panel + _DEPTH * _PANEL * FLOAT_BYTES
    strip = first_sums + _PANEL * FLOAT_BYTES
    all_sums = strip + _BLOCK_ROWS * _DEPTH * FLOAT_BYTES
    for i in range(0, rows, _BLOCK_ROWS):
        height = min(_BLOCK_ROWS, rows - i)
        # Panels that share a transposed strip take turns, as many as have room for their sums.
        group = _SUMS_FLOATS // height // _PANEL * _PANEL if a_transposed else _PANEL
        for first in range(0, columns, group):
            for k in range(0, inner, _DEPTH):
                depth = min(_DEPTH, inner - k)
                is_last = k + depth == inner
                left = (address_of(a) + (i * inner + k) * FLOAT_BYTES, inner)
                if a_transposed:
                    source = address_of(a) + (k * rows + i) * FLOAT_BYTES
                    _transpose(strip, _DEPTH, source, rows, depth, height)
                    left = (strip, _DEPTH)
                for j in range(first, min(first + group, columns), _PANEL):
                    width = min(_PANEL, columns - j)
                    if b_transposed:
                        source = address_of(b) + (j * inner + k) * FLOAT_BYTES
                        _transpose(panel, _PANEL, source, inner, width, depth)
                    else:
                        source = address_of(b) + (k * columns + j) * FLOAT_BYTES
                        _copy(panel, _PANEL, source, columns, depth, width)
                    for lane in range(j, j if k else j + _PANEL, LANES):
                        source, to = address_of(bias) + lane * FLOAT_BYTES, (lane - j) * FLOAT_BYTES
                        copy_lanes(first_sums + to, LANES, source, len(bias) - lane)
                    sums = all_sums + (j - first) * height * FLOAT_BYTES
                    start, target = (sums, _PANEL) if k else (first_sums, 0), (sums, _PANEL)
                    floor = np.float32(0.0 if relu and is_last else -np.inf)
                    size = (height, _PANEL, depth)
                    if is_last and not swapped:
                        size = (height, width, depth)
                        target = (address_of(out) + (i * columns + j) * FLOAT_BYTES, columns)
                    if width > 6 * LANES:
                        _whole_rows(size, left, panel, start, target, floor)
                    else:
                        _short_rows(size, left, panel, start, target, floor)
                    if is_last and swapped:
                        corner = address_of(out) + (j * rows + i) * FLOAT_BYTES
                        _transpose(corner, rows, sums, _PANEL, height, width)
    return True
