"""The matrix product where one factor is mostly zeros, as relu leaves activations and gradients.

A panel of the other factor stays in the first-level cache. Each row of the sparse one adds only
those of the panel's lines that it has a number for, in the order in which `gemm` would. So for
finite inputs in fp32 both give the same result, and which of them runs changes only the speed.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from slotrain._native import address_of, emits, inline, prefetch
from slotrain.trainer.cpu.gemm import PAIR, SCRATCH_FLOATS, TRIPLE
from slotrain.trainer.cpu.vectors import (
    FLOAT_BYTES,
    LANES,
    WORD,
    ZEROS,
    Vectors,
    copy_lanes,
    transpose_square,
)
from slotrain.trainer.graph.kernel import Floats, Matrix

#: A word has one bit for each line of a panel.
DEPTH = 64
#: The words in each of its lines.
LINE = 8 * LANES
_BLOCK_ROWS = 512
_ROWS_AHEAD = 4
#: Partial sums, which stay in the second-level cache.
_SUMS_FLOATS = 128 * 1024
assert (DEPTH + 3) * LINE + _SUMS_FLOATS + _BLOCK_ROWS * DEPTH <= SCRATCH_FLOATS
#: Runs of DEPTH floats: an address, the strides from one run and from DEPTH runs on, and a count.
_RUNS = types.UniTuple(types.int64, 4)
_CACHE_LINE_FLOATS = 16

#: Every multiply-add here needs a load of its own, so it pays only below this share of nonzeros.
_DENSITY_MAX = 0.6 if LANES == 16 else 0.45
_SAMPLED_ROWS = 8
#: Fewer rows do not repay packing a panel.
_ROWS_MIN = 32


class Terms(Protocol):
    """Writes the code that reads a sparse factor, in the form in which it was packed."""

    def __init__(self, vectors: Vectors, a: list[Any], panel: Any, depth: Any) -> None: ...

    def nonzeros(self, row: Any) -> Any:
        """A word with a bit for each of the panel's lines that the row has a number for."""

    def add(self, sums: list[Any], row: Any, next_line: Callable[[], Any]) -> None:
        """Add one or more of those lines. After the last, `next_line` gives DEPTH."""


class _FloatTerms:
    """`a` is an address and a stride in floats."""

    def __init__(self, vectors: Vectors, a: list[Any], panel: Any, depth: Any) -> None:
        self._vectors, (self._first, self._stride) = vectors, a
        self._panel, self._depth = panel, depth

    def nonzeros(self, row: Any) -> Any:
        vectors, builder, bits = self._vectors, self._vectors.builder, WORD(0)
        for lane in range(0, DEPTH, LANES):
            place = self._at(row, lane)
            value = vectors.load(place, vectors.first_lanes(self._depth, lane))
            flags = builder.bitcast(builder.fcmp_unordered("!=", value, ZEROS), ir.IntType(LANES))
            bits = builder.or_(bits, builder.shl(builder.zext(flags, WORD), WORD(lane)))
            vectors.prefetch(vectors.at(place, self._stride, _ROWS_AHEAD))
        return bits

    def add(self, sums: list[Any], row: Any, next_line: Callable[[], Any]) -> None:
        vectors, builder, k = self._vectors, self._vectors.builder, next_line()
        factor, line = vectors.broadcast(self._at(row, k)), vectors.at(self._panel, k, LINE)
        for vector, total in enumerate(sums):
            right = vectors.load(vectors.at(line, vector * LANES))
            builder.store(vectors.multiply_add(factor, right, builder.load(total)), total)

    def _at(self, row: Any, k: Any) -> Any:
        vectors = self._vectors
        return vectors.at(vectors.at(self._first, vectors.builder.mul(row, self._stride)), k)


def _fetch_run(vectors: Vectors, runs: Any, number: Any) -> None:
    builder = vectors.builder
    address, stride, jump, count = cgutils.unpack_tuple(builder, runs)
    with builder.if_then(builder.icmp_signed("<", number, count)):
        address = vectors.at(address, builder.mul(builder.urem(number, WORD(DEPTH)), stride))
        address = vectors.at(address, builder.mul(builder.udiv(number, WORD(DEPTH)), jump))
        for line in range(0, DEPTH, _CACHE_LINE_FLOATS):
            vectors.prefetch(vectors.at(address, line))


def _rows(width: int, kind: type[Terms]) -> Callable[..., Any]:
    """out = max(start + a @ panel, floor), for rows that are `width` vectors wide.

    `start` and `out` are each an address and a stride in floats. The runs in `ahead` are fetched
    meanwhile, since packing would otherwise wait for memory longer than it works.
    """

    @emits(types.void, TRIPLE, PAIR, types.int64, PAIR, PAIR, types.float32, _RUNS, _RUNS)
    def block(
        builder: Any,
        size: Any,
        a: Any,
        panel: Any,
        start: Any,
        out: Any,
        low: Any,
        left_ahead: Any,
        right_ahead: Any,
    ) -> None:
        vectors = Vectors(builder)
        rows, columns, depth = cgutils.unpack_tuple(builder, size)
        a, start, out = (cgutils.unpack_tuple(builder, matrix) for matrix in (a, start, out))
        terms, floor = kind(vectors, a, panel, depth), vectors.splat(low)
        last = builder.sub(rows, WORD(1))

        def cell(matrix: Any, row: Any, vector: int) -> Any:
            return vectors.at(vectors.at(matrix[0], builder.mul(row, matrix[1])), vector * LANES)

        def nonzeros(row: Any) -> Any:
            return terms.nonzeros(builder.select(builder.icmp_signed("<", row, last), row, last))

        def next_line() -> Any:
            bits = builder.load(left)
            builder.store(builder.and_(bits, builder.sub(bits, WORD(1))), left)
            return builder.cttz(bits, cgutils.false_bit)

        # Known a row ahead, since the end of a row's loop is seldom predicted.
        upcoming = cgutils.alloca_once_value(builder, nonzeros(WORD(0)))
        left = cgutils.alloca_once(builder, WORD)
        sums = [cgutils.alloca_once(builder, ZEROS.type) for _ in range(width)]
        with cgutils.for_range(builder, rows) as loop:
            builder.store(builder.load(upcoming), left)
            builder.store(nonzeros(builder.add(loop.index, WORD(1))), upcoming)
            for vector, total in enumerate(sums):
                builder.store(vectors.load(place := cell(start, loop.index, vector)), total)
                vectors.prefetch(vectors.at(place, start[1]))
            for runs in left_ahead, right_ahead:
                _fetch_run(vectors, runs, loop.index)
            test, body, done = (builder.append_basic_block() for _ in range(3))
            builder.branch(test)
            builder.position_at_end(test)
            builder.cbranch(builder.icmp_unsigned("!=", builder.load(left), WORD(0)), body, done)
            builder.position_at_end(body)
            terms.add(sums, loop.index, next_line)
            builder.branch(test)
            builder.position_at_end(done)
            places = [cell(out, loop.index, vector) for vector in range(width)]
            with builder.if_else(builder.icmp_signed("==", start[0], out[0])) as (in_place, moved):
                with in_place:
                    for total, place in zip(sums, places, strict=True):
                        vectors.store(builder.load(total), place)
                with moved:
                    for masks in vectors.masks(columns, width):
                        for total, place, mask in zip(sums, places, masks, strict=True):
                            vectors.prefetch(vectors.at(place, out[1], _ROWS_AHEAD))
                            vectors.store(vectors.at_least(builder.load(total), floor), place, mask)

    return block


@inline
def _transpose(
    target: int, target_stride: int, source: int, stride: int, rows: int, columns: int
) -> None:
    # The target is written along its rows, since it may be far from the cache.
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            transpose_square(
                target + (column * target_stride + row) * FLOAT_BYTES,
                target_stride,
                source + (row * stride + column) * FLOAT_BYTES,
                stride,
                rows - row,
                columns - column,
            )


@inline
def _density(x: Matrix) -> float:
    count = 0
    for sample in range(_SAMPLED_ROWS):
        row = sample * len(x) // _SAMPLED_ROWS
        for column in range(x.shape[1]):
            count += x[row, column] != 0
    return float(count / (_SAMPLED_ROWS * x.shape[1]))


@inline
def _block(x: Matrix, first: int, k: int, count: int, is_deep: int) -> tuple[int, int, int, int]:
    """A factor's `count` rows or columns from depth k on, as runs. `is_deep` if rows are depth."""
    stride = x.shape[1]
    if is_deep:
        return address_of(x) + (k * stride + first) * FLOAT_BYTES, stride, DEPTH, count
    return address_of(x) + (first * stride + k) * FLOAT_BYTES, stride, DEPTH * stride, count


@inline
def _pack_left(
    strip: int, source: int, stride: int, height: int, depth: int, transposed: int
) -> tuple[int, int]:
    if not transposed:
        return source, stride
    _transpose(strip, DEPTH, source, stride, depth, height)
    return strip, DEPTH


@inline
def _pack_right(
    panel: int, source: int, stride: int, width: int, depth: int, transposed: int
) -> None:
    if transposed:
        _transpose(panel, LINE, source, stride, width, depth)
        return
    for line in range(depth):
        for column in range(0, width, LANES):
            at = source + (line * stride + column) * FLOAT_BYTES
            prefetch(at + _ROWS_AHEAD * stride * FLOAT_BYTES)
            copy_lanes(panel + (line * LINE + column) * FLOAT_BYTES, at, width - column)


def skipping_product(
    terms: type[Terms],
    pack_left: Callable[..., tuple[int, int]],
    pack_right: Callable[..., None],
    widths: tuple[int, int, int],
    density_max: float,
    always_packs: bool,
    has_panels: bool = False,
) -> Callable[..., bool]:
    """The product, where `pack_left` and `pack_right` leave the factors as `terms` reads them.

    `widths` are in vectors: a whole panel's, and two that fit the last one better. With
    `has_panels`, `b` holds them already, each through its whole depth.
    """
    whole_rows, short_rows, shortest_rows = (_rows(width, terms) for width in widths)
    whole, short, shortest = (width * LANES for width in widths)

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
    ) -> bool:
        """Multiply, unless a dense product would be faster. Returns whether it did."""
        rows, columns = out.shape
        inner = a.shape[0] if a_transposed else a.shape[1]
        if rows < (1 if has_panels else _ROWS_MIN) or columns < _ROWS_MIN or inner < DEPTH:
            return False
        density = _density(a)
        # A weight's gradient keeps its form when transposed, so either factor may be sparse.
        swapped = False
        if a_transposed and not (b_transposed or relu or len(bias)) and rows > LINE // 2:
            other = _density(b)
            if other < density or columns <= LINE // 2:
                a, b, rows, columns, density, swapped = b, a, columns, rows, other, True
        if density > density_max or columns <= LINE // 2:
            return False
        panel = address_of(scratch)
        first_sums = panel + (DEPTH + 1) * LINE * FLOAT_BYTES
        strip = first_sums + whole * FLOAT_BYTES
        all_sums = strip + _BLOCK_ROWS * DEPTH * FLOAT_BYTES
        is_packed = always_packs or a_transposed
        for i in range(0, rows, _BLOCK_ROWS):
            height = min(_BLOCK_ROWS, rows - i)
            # Panels that share a packed strip take turns, as many as have room for their sums.
            group = _SUMS_FLOATS // height // whole * whole if is_packed else whole
            for first in range(0, columns, group):
                end = min(first + group, columns)
                for k in range(0, inner, DEPTH):
                    depth = min(DEPTH, inner - k)
                    is_last = k + depth == inner
                    source, stride, _, _ = _block(a, i, k, height, a_transposed)
                    left = pack_left(strip, source, stride, height, depth, a_transposed)
                    for j in range(first, end, whole):
                        width = min(whole, columns - j)
                        if has_panels:
                            panel = address_of(b) + (j * inner + k * LINE) * FLOAT_BYTES
                        else:
                            source, stride, _, _ = _block(b, j, k, width, not b_transposed)
                            pack_right(panel, source, stride, width, depth, b_transposed)
                        for lane in range(j, j if k else j + whole, LANES):
                            source = address_of(bias) + lane * FLOAT_BYTES
                            to = (lane - j) * FLOAT_BYTES
                            copy_lanes(first_sums + to, source, len(bias) - lane)
                        sums = all_sums + (j - first) * height * FLOAT_BYTES
                        start, target = (sums, whole) if k else (first_sums, 0), (sums, whole)
                        floor = np.float32(0.0 if relu and is_last else -np.inf)
                        size = (height, whole, depth)
                        if is_last and not swapped:
                            size = (height, width, depth)
                            target = (address_of(out) + (i * columns + j) * FLOAT_BYTES, columns)
                        # What the next turn will pack.
                        next_j, next_k, next_rows = j + whole, k, 0
                        if next_j >= end:
                            next_j, next_k = (end, 0) if is_last else (first, k + DEPTH)
                            next_rows = height if is_packed and next_j < columns else 0
                        a_ahead = _block(a, i, next_k, next_rows, a_transposed)
                        next_width = min(whole, columns - next_j)
                        b_ahead = _block(b, next_j, next_k, next_width, not b_transposed)
                        if has_panels:
                            b_ahead = panel + depth * LINE * FLOAT_BYTES, DEPTH, DEPTH * DEPTH, LINE
                        if width > short:
                            whole_rows(size, left, panel, start, target, floor, a_ahead, b_ahead)
                        elif width > shortest:
                            short_rows(size, left, panel, start, target, floor, a_ahead, b_ahead)
                        else:
                            shortest_rows(size, left, panel, start, target, floor, a_ahead, b_ahead)
                        if is_last and swapped:
                            corner = address_of(out) + (j * rows + i) * FLOAT_BYTES
                            _transpose(corner, rows, sums, whole, height, width)
        return True

    return product


_IN_FLOATS = _FloatTerms, _pack_left, _pack_right, (8, 6, 2), _DENSITY_MAX, False
sparse_gemm = skipping_product(*_IN_FLOATS)
packed_sparse_gemm = skipping_product(*_IN_FLOATS, has_panels=True)
