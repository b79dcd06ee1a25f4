"""Products and transposes of matrices so small that packing them would cost more than it saves.

A matrix is its address in bytes, and the floats from one of its rows to the next.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils

from slotrain._native import emits, inline
from slotrain.trainer.cpu.vectors import (
    FLOAT_BYTES,
    LANES,
    WORD,
    ZEROS,
    Vectors,
    transpose_square,
)

Strided: TypeAlias = tuple[int, int]

_PAIR, _TRIPLE = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)
#: A tile has this many vectors of sums, which keep two multipliers busy.
_SUMS = 8


def _strip(width: int) -> Callable[..., Any]:
    """All rows of the product, for up to `width` vectors of its columns."""
    height = _SUMS // width

    @emits(types.void, _PAIR, _TRIPLE, _PAIR, _TRIPLE)
    def strip(builder: Any, out: Any, a: Any, b: Any, size: Any) -> None:
        vectors = Vectors(builder)
        out, out_stride = cgutils.unpack_tuple(builder, out)
        a, a_stride, a_step = cgutils.unpack_tuple(builder, a)
        b, b_stride = cgutils.unpack_tuple(builder, b)
        rows, columns, depth = cgutils.unpack_tuple(builder, size)
        last = builder.sub(rows, WORD(1))

        def tile(top: Any, masks: list[Any]) -> None:
            # A short tile repeats its last row.
            lines = [builder.add(top, WORD(line)) for line in range(height)]
            lines = [builder.select(builder.icmp_signed("<", n, last), n, last) for n in lines]
            sums = [[cgutils.alloca_once_value(builder, ZEROS) for _ in masks] for _ in lines]
            starts = [vectors.at(a, builder.mul(line, a_stride)) for line in lines]
            with cgutils.for_range(builder, depth) as loop:
                at = vectors.at(b, builder.mul(loop.index, b_stride))
                right = [vectors.load(vectors.at(at, n * LANES), m) for n, m in enumerate(masks)]
                for start, totals in zip(starts, sums, strict=True):
                    left = vectors.broadcast(vectors.at(start, builder.mul(loop.index, a_step)))
                    for total, one in zip(totals, right, strict=True):
                        builder.store(vectors.multiply_add(left, one, builder.load(total)), total)
            for line, totals in zip(lines, sums, strict=True):
                at = vectors.at(out, builder.mul(line, out_stride))
                for n, (total, mask) in enumerate(zip(totals, masks, strict=True)):
                    vectors.store(builder.load(total), vectors.at(at, n * LANES), mask)

        for masks in vectors.masks(columns, width):
            with cgutils.for_range_slice(builder, WORD(0), rows, WORD(height)) as (top, _):
                tile(top, masks)

    return strip


_wide_strip, _narrow_strip = _strip(2), _strip(1)


@inline
def multiply(
    out: Strided, a: Strided, a_transposed: int, b: Strided, size: tuple[int, int, int]
) -> None:
    """out = a @ b, where `size` is the rows and the columns of `out`, and the depth."""
    rows, columns, depth = size
    left = (a[0], 1, a[1]) if a_transposed else (a[0], a[1], 1)
    for first in range(0, columns, 2 * LANES):
        target, right = (out[0] + first * FLOAT_BYTES, out[1]), (b[0] + first * FLOAT_BYTES, b[1])
        if columns - first > LANES:
            _wide_strip(target, left, right, (rows, columns - first, depth))
        else:
            _narrow_strip(target, left, right, (rows, columns - first, depth))


@inline
def transpose_into(out: Strided, x: Strided, rows: int, columns: int) -> None:
    """`rows` and `columns` are those of `x`."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            target = out[0] + (column * out[1] + row) * FLOAT_BYTES
            source = x[0] + (row * x[1] + column) * FLOAT_BYTES
            transpose_square(target, out[1], source, x[1], rows - row, columns - column)
