"""Rows in 16 bits. They are computed on as float32, and rounded when they are stored again.

    | weights: float16 | state of each weight: bfloat16 | state of the row: float32 |

Each part is padded to four bytes. State is bfloat16 because squared gradients are far below the
least float16. Only integer instructions convert, so every processor gives the same bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from slotrain._native import address_of, copy_bytes, emits, inline, jit, mix64
from slotrain._native.vector import SPAN, emit_load, emit_store
from slotrain.pserver.kernels.layout import TABLE_BYTES, WEIGHTS, store_at, table_at

HALF_MAX = 65504.0
#: In place of a seed.
NEAREST = 0

_I32 = ir.IntType(32)
_FLOATS, _PAIRS = (ir.VectorType(ir.FloatType(), count) for count in (SPAN, SPAN // 2))
_WORDS, _HALVES = ir.VectorType(_I32, SPAN), ir.VectorType(ir.IntType(16), SPAN)
#: Turns float16's exponent into float32's.
_REBIAS = 112 << 23


def _all(number: int) -> Any:
    return _WORDS([number] * SPAN)


def _spread(builder: Any, value: Any, count: int = SPAN) -> Any:
    blank = ir.VectorType(_I32, count)(None)
    first = builder.insert_element(blank, builder.trunc(value, _I32), _I32(0))
    return builder.shuffle_vector(first, blank, blank)


def _window(builder: Any, address: Any, left: Any, kind: Any) -> tuple[Any, Any]:
    """The pointer and the mask for the next numbers of `left`, as floats or as pairs of halves."""
    firsts = ir.VectorType(_I32, kind.count)(list(range(0, SPAN, SPAN // kind.count)))
    mask = builder.icmp_signed("<", firsts, _spread(builder, left, kind.count))
    return builder.inttoptr(address, kind.as_pointer()), mask


def _put(builder: Any, target: Any, left: Any, value: Any) -> None:
    """Without a mask where it can, since a masked store is slow on AMD's older cores."""
    pointer, mask = _window(builder, target, left, value.type)
    with builder.if_else(builder.icmp_signed(">=", left, left.type(SPAN))) as (whole, short):
        with whole:
            emit_store(builder, value, pointer, None)
        with short:
            emit_store(builder, value, pointer, mask)


def _load_halves(builder: Any, source: Any, left: Any) -> Any:
    pairs = emit_load(builder, *_window(builder, source, left, _PAIRS))
    return builder.zext(builder.bitcast(pairs, _HALVES), _WORDS)


def _put_halves(builder: Any, target: Any, left: Any, halves: Any) -> None:
    _put(builder, target, left, builder.bitcast(builder.trunc(halves, _HALVES), _PAIRS))


def _load_bits(builder: Any, source: Any, left: Any) -> Any:
    return builder.bitcast(emit_load(builder, *_window(builder, source, left, _FLOATS)), _WORDS)


def _put_bits(builder: Any, target: Any, left: Any, bits: Any) -> None:
    _put(builder, target, left, builder.bitcast(bits, _FLOATS))


def _draws(builder: Any, seed: Any, first: Any) -> Any:
    """Sixteen random bits for each number from `first` on, or else half of the range."""
    places = builder.add(_spread(builder, first), _WORDS(list(range(SPAN))))
    x = builder.add(_spread(builder, seed), builder.mul(places, _all(0x1E3779B9)))
    for factor in 0x21F0AAAD, 0x735A2D97:
        x = builder.mul(builder.xor(x, builder.lshr(x, _all(15))), _all(factor))
    is_nearest = builder.icmp_signed("==", seed, seed.type(NEAREST))
    return builder.select(is_nearest, _all(1 << 15), builder.lshr(x, _all(16)))


@emits(types.void)
def _from_float16(builder: Any, target: Any, source: Any, left: Any) -> None:
    halves = _load_halves(builder, source, left)
    size = builder.and_(halves, _all(0x7FFF))
    normal = builder.add(builder.shl(size, _all(13)), _all(_REBIAS))
    tiny = builder.fmul(builder.sitofp(size, _FLOATS), _FLOATS([2.0**-24] * SPAN))
    is_tiny = builder.icmp_signed("<", size, _all(1 << 10))
    bits = builder.select(is_tiny, builder.bitcast(tiny, _WORDS), normal)
    sign = builder.shl(builder.xor(halves, size), _all(16))
    _put_bits(builder, target, left, builder.or_(bits, sign))


@emits(types.void)
def _to_float16(builder: Any, target: Any, source: Any, left: Any, seed: Any, first: Any) -> None:
    bits = _load_bits(builder, source, left)
    size = builder.and_(bits, _all(0x7FFFFFFF))
    # Either way, the float16's bits are followed by 13 that are to be rounded off.
    tiny = builder.fmul(builder.bitcast(size, _FLOATS), _FLOATS([2.0**37] * SPAN))
    is_tiny = builder.icmp_signed("<", size, _all(_REBIAS + (1 << 23)))
    exact = builder.select(is_tiny, builder.fptosi(tiny, _WORDS), builder.sub(size, _all(_REBIAS)))
    draws = builder.lshr(_draws(builder, seed, first), _all(3))
    halves, largest = builder.lshr(builder.add(exact, draws), _all(13)), _all(0x7BFF)
    halves = builder.select(builder.icmp_signed("<", halves, largest), halves, largest)
    sign = builder.lshr(builder.xor(bits, size), _all(16))
    _put_halves(builder, target, left, builder.or_(halves, sign))


@emits(types.void)
def _from_bfloat16(builder: Any, target: Any, source: Any, left: Any) -> None:
    _put_bits(builder, target, left, builder.shl(_load_halves(builder, source, left), _all(16)))


@emits(types.void)
def _to_bfloat16(builder: Any, target: Any, source: Any, left: Any, seed: Any, first: Any) -> None:
    bits = builder.add(_load_bits(builder, source, left), _draws(builder, seed, first))
    _put_halves(builder, target, left, builder.lshr(bits, _all(16)))


@inline
def _padded_bytes(halves: int) -> int:
    return 4 * ((halves + 1) >> 1)


@inline
def rounding_seed(table: Any, hashed: int, step: int) -> int:
    drawn = mix64(np.uint64((hashed ^ table.salt) + (step + 1) * 0x2545F4914F6CDD1D))
    return int(np.int64(drawn) | 1 << 32)


@inline
def unpack_weights(table: Any, floats: int, stored: int) -> None:
    for i in range(0, table.width, SPAN):
        _from_float16(floats + 4 * i, stored + 2 * i, table.width - i)


@inline
def pack_weights(table: Any, stored: int, floats: int, seed: int) -> None:
    for i in range(0, table.width, SPAN):
        _to_float16(stored + 2 * i, floats + 4 * i, table.width - i, seed, i)


@inline
def unpack(table: Any, floats: int, stored: int) -> None:
    """Both addresses are those of the weights, which the state follows."""
    unpack_weights(table, floats, stored)
    floats, stored, count = (
        floats + 4 * table.width,
        stored + _padded_bytes(table.width),
        table.half_state,
    )
    for i in range(0, count, SPAN):
        _from_bfloat16(floats + 4 * i, stored + 2 * i, count - i)
    if table.row_state:
        copy_bytes(floats + 4 * count, stored + _padded_bytes(count), 4)


@inline
def pack(table: Any, stored: int, floats: int, seed: int) -> None:
    """The reverse. A number rounds away from zero with the chance that makes its mean exact."""
    pack_weights(table, stored, floats, seed)
    floats, stored, count = (
        floats + 4 * table.width,
        stored + _padded_bytes(table.width),
        table.half_state,
    )
    for i in range(0, count, SPAN):
        _to_bfloat16(stored + 2 * i, floats + 4 * i, count - i, seed, table.width + i)
    if table.row_state:
        copy_bytes(stored + _padded_bytes(count), floats + 4 * count, 4)


@jit
def convert(store: int, table_number: int, packs: int, cells: Any, converted: Any) -> None:
    """Rows' cells to the form in which they are stored, or from it."""
    table, head = table_at(store_at(store).tables + table_number * TABLE_BYTES), WEIGHTS - 4
    for i in range(len(cells)):
        source = address_of(cells) + 4 * i * cells.shape[1]
        target = address_of(converted) + 4 * i * converted.shape[1]
        copy_bytes(target, source, head)
        if packs:
            pack(table, target + head, source + head, NEAREST)
        else:
            unpack(table, target + head, source + head)
