"""The matrix product, with bias and relu fused in.

A block of the right-hand matrix is packed into panels that stay in the second-level cache. A tile
of the result stays in registers while six rows of the left-hand matrix pass along one panel.
Each element is summed in the order of the inner axis, so it does not depend on the other rows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from slotrain._native import address_of, emits, inline, prefetch
from slotrain.trainer.cpu.vectors import (
    FLOAT_BYTES,
    LANES,
    REGISTERS,
    VECTOR,
    WORD,
    Vectors,
    copy_lanes,
    transpose_square,
)
from slotrain.trainer.graph.kernel import Floats, Matrix

TILE_ROWS = 6
_TILE_VECTORS = 4 if REGISTERS == 32 else 2
PANEL = _TILE_VECTORS * LANES
BLOCK_DEPTH = 512
_BLOCK_FLOATS = 128 * 1024
#: So few rows, unless they need packing, are cheap to read for one panel at a time.
_FEW_ROWS = 128
#: Rows of a transposed left-hand matrix that are packed at once: whole tiles and cache lines.
STRIP_ROWS = 48
#: The working memory of any kind of product.
SCRATCH_FLOATS = 176 * 1024
assert _BLOCK_FLOATS + STRIP_ROWS * BLOCK_DEPTH + LANES * PANEL <= SCRATCH_FLOATS

PAIR, TRIPLE = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)


def _tile(width: int, multiply_add: Callable[..., Any]) -> Callable[..., Any]:
    """out = max(start + a @ panel, floor), for a tile that is `width` vectors wide.

    `a`, `start` and `out` are each an address and strides in floats. A short tile repeats its
    last row. `start` is zero beyond its first `start_columns`.
    """

    @emits(types.void, TRIPLE, TRIPLE, types.int64, TRIPLE, PAIR, types.float32)
    def tile(builder: Any, size: Any, a: Any, panel: Any, start: Any, out: Any, low: Any) -> None:
        vectors = Vectors(builder)
        rows, columns, depth = cgutils.unpack_tuple(builder, size)
        a, a_stride, a_step = cgutils.unpack_tuple(builder, a)
        start, start_stride, start_columns = cgutils.unpack_tuple(builder, start)
        out, out_stride = cgutils.unpack_tuple(builder, out)
        floor = vectors.splat(low)
        last = builder.sub(rows, WORD(1))

        def row_starts(address: Any, stride: Any) -> list[Any]:
            clamped = (
                builder.select(builder.icmp_signed("<", WORD(row), last), WORD(row), last)
                for row in range(TILE_ROWS)
            )
            return [vectors.at(address, builder.mul(row, stride)) for row in clamped]

        def cells(address: Any, stride: Any, masks: list[Any]) -> list[tuple[Any, Any]]:
            return [
                (vectors.at(row, vector * LANES), mask)
                for row in row_starts(address, stride)
                for vector, mask in enumerate(masks)
            ]

        sums = [cgutils.alloca_once(builder, VECTOR) for _ in range(TILE_ROWS * width)]
        for masks in vectors.masks(start_columns, width):
            for total, cell in zip(sums, cells(start, start_stride, masks), strict=True):
                builder.store(vectors.load(*cell), total)
        a_rows = row_starts(a, a_stride)
        for place, _ in cells(out, out_stride, [None] * width):
            vectors.prefetch(place)
        # Plain rows stream well, but the next tile's are far. A strip's lines are too far apart.
        is_strip = builder.icmp_signed(">", a_step, WORD(1))
        ahead = builder.select(
            is_strip, vectors.at(a_rows[-1], a_step, 16), vectors.at(a, a_stride, TILE_ROWS)
        )
        ahead_step = builder.select(is_strip, a_step, WORD(TILE_ROWS))
        with cgutils.for_range(builder, depth) as loop:
            vectors.prefetch(vectors.at(ahead, builder.mul(loop.index, ahead_step)))
            line = vectors.at(panel, loop.index, PANEL)
            right = [vectors.load(vectors.at(line, vector * LANES)) for vector in range(width)]
            along = builder.mul(loop.index, a_step)
            for row, a_row in enumerate(a_rows):
                left = vectors.broadcast(vectors.at(a_row, along))
                for total, factor in zip(sums[row * width :], right, strict=False):
                    builder.store(multiply_add(vectors, left, factor, builder.load(total)), total)
        for masks in vectors.masks(columns, width):
            for total, cell in zip(sums, cells(out, out_stride, masks), strict=True):
                vectors.store(vectors.at_least(builder.load(total), floor), *cell)

    return tile


@inline
def _pack_right(
    target: int, source: int, stride: int, depth: int, columns: int, transposed: int
) -> None:
    """Panel p holds the columns from p * PANEL on, as `depth` lines of PANEL floats."""
    padded = -(-columns // PANEL) * PANEL
    if transposed:
        for first in range(0, padded, PANEL):
            for line in range(0, depth, LANES):
                for column in range(first, first + PANEL, LANES):
                    transpose_square(
                        target + (first * depth + line * PANEL + column - first) * FLOAT_BYTES,
                        PANEL,
                        source + (column * stride + line) * FLOAT_BYTES,
                        stride,
                        columns - column,
                        depth - line,
                    )
        return
    for line in range(depth):
        for column in range(0, padded, LANES):
            within = column % PANEL
            copy_lanes(
                target + ((column - within) * depth + line * PANEL + within) * FLOAT_BYTES,
                source + (line * stride + column) * FLOAT_BYTES,
                columns - column,
            )


@inline
def _left_rows(
    strip: int, a: Matrix, i: int, k: int, depth: int, transposed: int
) -> tuple[int, int, int]:
    """Where a tile's rows are, from row i and depth k on, with the strides of rows and of depth."""
    stride = a.shape[1]
    if not transposed:
        return address_of(a) + (i * stride + k) * FLOAT_BYTES, stride, 1
    # Columns are copied, since the matrix's own stride would make its lines evict each other.
    if i % STRIP_ROWS == 0:
        for line in range(depth):
            for row in range(0, STRIP_ROWS, LANES):
                at = address_of(a) + ((k + line) * stride + i + row) * FLOAT_BYTES
                prefetch(at + 16 * stride * FLOAT_BYTES)
                to = strip + (line * STRIP_ROWS + row) * FLOAT_BYTES
                copy_lanes(to, at, stride - i - row)
    return strip + i % STRIP_ROWS * FLOAT_BYTES, 1, STRIP_ROWS


def tiled_product(
    per_word: int,
    pack_right: Callable[..., None],
    left_rows: Callable[..., tuple[int, int, int]],
    multiply_add: Callable[..., Any],
    is_packed: bool = False,
) -> Callable[..., None]:
    """The product, for packing that puts `per_word` steps of the inner axis into each word.

    With `is_packed`, `b` holds all its panels already, for one block of depth after the other.
    """
    whole_tile = _tile(_TILE_VECTORS, multiply_add)
    half_tile = _tile(_TILE_VECTORS // 2, multiply_add)

    @inline
    def product(
        out: Matrix,
        a: Matrix,
        b: Matrix,
        bias: Floats,
        scratch: Floats,
        a_transposed: int,
        b_transposed: int,
        relu: int,
    ) -> None:
        """out = a @ b + bias, where an empty bias is zero."""
        rows, columns = out.shape
        inner = a.shape[0] if a_transposed else a.shape[1]
        panels = address_of(scratch)
        strip = panels + (_BLOCK_FLOATS + LANES * PANEL) * FLOAT_BYTES
        for k in range(0, max(inner, 1), BLOCK_DEPTH * per_word):
            depth = min(BLOCK_DEPTH * per_word, inner - k)
            lines = -(-depth // per_word)
            floor = np.float32(0.0 if relu and k + depth == inner else -np.inf)
            block_columns = _BLOCK_FLOATS // max(lines, 1) // PANEL * PANEL
            if rows <= _FEW_ROWS and not a_transposed and per_word == 1:
                block_columns = PANEL
            for block in range(0, columns, block_columns):
                block_end = min(block + block_columns, columns)
                if is_packed:
                    panels = address_of(b) + (k * b.shape[1] + block * depth) * FLOAT_BYTES
                else:
                    corner = block * b.shape[1] + k if b_transposed else k * b.shape[1] + block
                    right = address_of(b) + corner * FLOAT_BYTES
                    pack_right(panels, right, b.shape[1], depth, block_end - block, b_transposed)
                for i in range(0, rows, TILE_ROWS):
                    left = left_rows(strip, a, i, k, depth, a_transposed)
                    for j in range(block, block_end, PANEL):
                        width = min(PANEL, block_end - j)
                        target = address_of(out) + (i * columns + j) * FLOAT_BYTES
                        start = (address_of(bias) + j * FLOAT_BYTES, 0, width if len(bias) else 0)
                        if k:
                            start = (target, columns, width)
                        panel = panels + (j - block) * lines * FLOAT_BYTES
                        size = (rows - i, width, lines)
                        if width > PANEL // 2:
                            whole_tile(size, left, panel, start, (target, columns), floor)
                        else:
                            half_tile(size, left, panel, start, (target, columns), floor)

    return product


gemm = tiled_product(1, _pack_right, _left_rows, Vectors.multiply_add)
packed_gemm = tiled_product(1, _pack_right, _left_rows, Vectors.multiply_add, is_packed=True)
