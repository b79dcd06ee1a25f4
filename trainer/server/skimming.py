"""One pass over JSON before it is parsed: its depth, and its columns of integers.

Making a Python object of each key, only to put it into an array again, would cost a request a
third of its time. So each list of integers two objects deep is read here, and the parser finds in
its place a list of one number: its index among those.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native import I64, U8, U64, inline, jit
from slotrain._native.scanning import byte_at, lowest_bit, word_at
from slotrain.dataset.formats.values import parse_digits

_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT, _QUOTE, _ESCAPE = b'[]{}"\\'
_COMMA, _MINUS, _ZERO = b",-0"
_BLANKS = tuple(b" \t\r\n")
#: Digits are read by the word. No zero byte is a blank or a digit, so each scan ends there.
_PADDING = bytes(16)
_LISTS_MAX = 1024
_ZEROS, _OVER_NINE, _HIGH_BITS = (np.uint64(0x0101010101010101 * n) for n in (0x30, 0x76, 0x80))
_SIGN_BIT = np.uint64(1 << 63)


class Skimmed(NamedTuple):
    depth: int
    text: bytes
    #: None if there are so many that the text was left as it is.
    lists: list[NDArray[Any]] | None


def skimmed(text: bytes) -> Skimmed:
    """Faults in the text stay in it, for the parser to find."""
    depth, values, found = _skim(np.frombuffer(text + _PADDING, np.uint8), len(text))
    if len(found) == _LISTS_MAX:
        return Skimmed(depth, text, None)
    pieces: list[bytes] = []
    lists, kept = [], 0
    for number, (start, end, first, last, is_signed) in enumerate(found.tolist()):
        pieces += text[kept:start], b"[%d]" % number
        lists.append(values[first:last].view(np.int64) if is_signed else values[first:last])
        kept = end
    return Skimmed(depth, b"".join([*pieces, text[kept:]]), lists)


@jit
def _skim(text: U8, size: int) -> tuple[int, U64, I64]:
    """For each list it gives the range of its text and of its values, and if any is negative."""
    values, found = np.empty(size // 2 + 1, np.uint64), np.empty((_LISTS_MAX, 5), np.int64)
    at = depth = deepest = open_lists = used = count = 0
    while at < size:
        byte, at = byte_at(text, at), at + 1
        if byte == _QUOTE:
            while at < size and byte_at(text, at) != _QUOTE:
                at += 1 + (byte_at(text, at) == _ESCAPE)
            at += 1
        elif byte in (_OPEN_LIST, _OPEN_OBJECT):
            if byte == _OPEN_LIST and depth == 2 and not open_lists and count < _LISTS_MAX:
                end, last, is_signed = _read_integers(text, at, values, used)
                if end:
                    found[count, 0], found[count, 1], found[count, 2] = at - 1, end, used
                    found[count, 3], found[count, 4] = last, is_signed
                    at, used, count = end - 1, last, count + 1
            depth, open_lists = depth + 1, open_lists + (byte == _OPEN_LIST)
            deepest = max(deepest, depth)
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth, open_lists = depth - 1, open_lists - (byte == _CLOSE_LIST)
    return deepest, values, found[:count]


@inline
def _read_integers(text: U8, at: int, values: U64, used: int) -> tuple[int, int, int]:
    """Past the list's end, or 0 unless it is one of integers that all fit int64, or all uint64."""
    is_signed, is_large = 0, False
    while True:
        at = _past_blanks(text, at)
        is_negative = byte_at(text, at) == _MINUS
        start = at + is_negative
        at = _past_digits(text, start)
        if at == start or (at > start + 1 and byte_at(text, start) == _ZERO):
            return 0, 0, 0
        value, fault = parse_digits(text, start, at)
        is_signed |= is_negative
        is_large |= bool(value > _SIGN_BIT - np.uint64(not is_negative))
        if fault or (is_signed and is_large):
            return 0, 0, 0
        values[used], used = np.uint64(0) - value if is_negative else value, used + 1
        at = _past_blanks(text, at) + 1
        if byte_at(text, at - 1) != _COMMA:
            return at if byte_at(text, at - 1) == _CLOSE_LIST else 0, used, is_signed


@inline
def _past_blanks(text: U8, at: int) -> int:
    while byte_at(text, at) in _BLANKS:
        at += 1
    return at


@inline
def _past_digits(text: U8, at: int) -> int:
    count = 8
    while count == 8:
        digits = word_at(text, at) ^ _ZEROS
        count = lowest_bit((digits | (digits + _OVER_NINE)) & _HIGH_BITS) >> 3
        at += count
    return at
