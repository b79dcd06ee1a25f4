"""The matrix product in bf16: `gemm`'s tiles, where each word holds two neighbours in depth.

Factors are rounded as they are packed. Sums, bias and result stay float32.
"""

from typing import Any

from llvmlite import ir
from numba import types

from slotrain._native import inline, intrinsic, prefetch
from slotrain.trainer.cpu.gemm import PANEL, STRIP_ROWS, TILE_ROWS, tiled_product
from slotrain.trainer.cpu.vectors import (
    FEATURES,
    FLOAT_BYTES,
    LANES,
    VECTOR,
    WORD,
    Vectors,
    address_of,
)
from slotrain.trainer.graph.kernel import Matrix

#: Otherwise the two instructions are spelt out, slowly, so that any host can test the rest.
#: numba's cache keys on the features, and so cannot mix the two forms.
_NATIVE = "+avx512bf16" in FEATURES
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


def has_bf16() -> bool:
    """Whether this host's processor has the dot products that make bf16 worth using."""
    return _NATIVE


def _each(word: int) -> Any:
    return _WORDS([word] * LANES)


def _rounded(vectors: Vectors, value: Any) -> Any:
    """VCVTNEPS2BF16: to the nearest, ties to even. Denormals become zero, and NaN quiet."""
    if _NATIVE:
        return vectors.call("llvm.x86.avx512bf16.cvtneps2bf16.512", _HALVES, value)
    builder = vectors.builder
    bits = builder.bitcast(value, _WORDS)
    size = builder.and_(bits, _each(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(bits, _each(16)), _each(1))
    nearest = builder.add(builder.add(bits, _each(0x7FFF)), odd)
    is_denormal = builder.icmp_unsigned("<", size, _each(0x00800000))
    is_nan = builder.icmp_unsigned(">", size, _each(0x7F800000))
    nearest = builder.select(is_denormal, builder.xor(bits, size), nearest)
    nearest = builder.select(is_nan, builder.or_(bits, _each(0x00400000)), nearest)
    return builder.trunc(builder.lshr(nearest, _each(16)), _HALVES)


def _dot_add(vectors: Vectors, a: Any, b: Any, total: Any) -> Any:
    """VDPBF16PS: add the product of the upper halves, and then that of the lower ones."""
    builder = vectors.builder
    factors = [builder.bitcast(factor, _WORDS) for factor in (a, b)]
    if _NATIVE:
        return vectors.call("llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, *factors)
    upper = [builder.and_(words, _each(0xFFFF0000)) for words in factors]
    lower = [builder.shl(words, _each(16)) for words in factors]
    for halves in upper, lower:
        a, b = (builder.bitcast(half, VECTOR) for half in halves)
        total = vectors.multiply_add(a, b, total)
    return total


def _words(vectors: Vectors, first: Any, second: Any, order: list[int]) -> Any:
    """Two vectors of floats as one of words, whose halves are the lanes in `order`."""
    lanes = ir.VectorType(ir.IntType(32), 2 * LANES)(order)
    halves = (_rounded(vectors, value) for value in (first, second))
    return vectors.builder.bitcast(vectors.builder.shuffle_vector(*halves, lanes), VECTOR)


def _paired_along(vectors: Vectors, source: Any, count: Any) -> Any:
    first, second = (
        vectors.load(vectors.at(source, lane), vectors.first_lanes(count, lane))
        for lane in (0, LANES)
    )
    return _words(vectors, first, second, list(range(2 * LANES)))


@intrinsic
def _pair_along(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Write a vector of words from the first `count` floats of a line, padded with zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = Vectors(builder)
        vectors.store(_paired_along(vectors, *arguments[1:]), arguments[0])
        return context.get_dummy_value()

    return types.void(*[types.int64] * 3), emit


@intrinsic
def _pair_across(
    typing_context: Any, target: Any, source: Any, stride: Any, lines: Any, count: Any
) -> Any:
    """Write a vector of words from two lines, or from a last one and zeros."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = Vectors(builder)
        target, source, stride, lines, count = arguments
        first, second = (
            vectors.load(vectors.at(source, stride, line), vectors.line_mask(line, lines, count))
            for line in (0, 1)
        )
        zipped = [half // 2 + half % 2 * LANES for half in range(2 * LANES)]
        vectors.store(_words(vectors, first, second, zipped), target)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _pair_transposed(
    typing_context: Any, target: Any, source: Any, stride: Any, rows: Any, depth: Any
) -> Any:
    """Write a square of words into a panel, from up to LANES rows of up to 2 * LANES floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = Vectors(builder)
        target, source, stride, rows, depth = arguments
        square = [
            _paired_along(
                vectors,
                vectors.at(source, stride, row),
                builder.select(builder.icmp_signed("<", WORD(row), rows), depth, WORD(0)),
            )
            for row in range(LANES)
        ]
        for line, value in enumerate(vectors.transposed(square)):
            vectors.store(value, vectors.at(target, line * PANEL))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), emit


@inline
def _pack_right(
    target: int, source: int, stride: int, depth: int, columns: int, transposed: int
) -> None:
    lines, padded = (depth + 1) // 2, -(-columns // PANEL) * PANEL
    if transposed:
        # A panel's last square may run into the same columns of the next, which come later.
        for column in range(0, padded, LANES):
            within = column % PANEL
            for line in range(0, lines, LANES):
                to = target + ((column - within) * lines + line * PANEL + within) * FLOAT_BYTES
                at = source + (column * stride + 2 * line) * FLOAT_BYTES
                _pair_transposed(to, at, stride, columns - column, depth - 2 * line)
        return
    for line in range(lines):
        for column in range(0, padded, LANES):
            within = column % PANEL
            to = target + ((column - within) * lines + line * PANEL + within) * FLOAT_BYTES
            at = source + (2 * line * stride + column) * FLOAT_BYTES
            _pair_across(to, at, stride, depth - 2 * line, columns - column)


@inline
def _left_rows(
    strip: int, a: Matrix, i: int, k: int, depth: int, transposed: int
) -> tuple[int, int, int]:
    stride, lines = a.shape[1], (depth + 1) // 2
    if not transposed:
        padded = -(-lines // LANES) * LANES
        for row in range(min(TILE_ROWS, len(a) - i)):
            for line in range(0, lines, LANES):
                at = address_of(a) + ((i + row) * stride + k + 2 * line) * FLOAT_BYTES
                prefetch(at + TILE_ROWS * stride * FLOAT_BYTES)
                prefetch(at + (TILE_ROWS * stride + LANES) * FLOAT_BYTES)
                _pair_along(strip + (row * padded + line) * FLOAT_BYTES, at, depth - 2 * line)
        return strip, padded, 1
    if i % STRIP_ROWS == 0:
        for line in range(lines):
            for row in range(0, STRIP_ROWS, LANES):
                at = address_of(a) + ((k + 2 * line) * stride + i + row) * FLOAT_BYTES
                prefetch(at + 16 * stride * FLOAT_BYTES)
                prefetch(at + 17 * stride * FLOAT_BYTES)
                to = strip + (line * STRIP_ROWS + row) * FLOAT_BYTES
                _pair_across(to, at, stride, depth - 2 * line, stride - i - row)
    return strip + i % STRIP_ROWS * FLOAT_BYTES, 1, STRIP_ROWS


bf16_gemm = tiled_product(2, _pack_right, _left_rows, _dot_add)
