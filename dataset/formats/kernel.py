"""The one kernel that reads the values of cells, whatever format they came from."""

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, F64, I32, U8, U64, inline, jit
from slotrain.dataset.formats.cells import Encoding, set_fault
from slotrain.dataset.formats.scanning import SPACE, byte_at, find, trimmed, word_at
from slotrain.dataset.formats.values import (
    Fault,
    category_key,
    means_missing,
    parse_integer,
    parse_number,
    parse_time,
)


class Action(enum.IntEnum):
    """What to make of a value. Those before NUMBER append to `keys`."""

    KEY = 0
    #: The same, but text is never hashed.
    INTEGER = enum.auto()
    #: Its start in the upper half of a key, and its end in the lower.
    SPAN = enum.auto()
    #: The bits of a float64.
    FLOAT_BITS = enum.auto()
    BUCKET = enum.auto()
    HOUR_OF_DAY = enum.auto()
    WEEKDAY = enum.auto()
    NUMBER = enum.auto()
    #: 1 where it reaches the target's bound, or its key is among the target's positives.
    AT_LEAST = enum.auto()
    IS_POSITIVE = enum.auto()


#: A slot as the kernel sees it. `low` and `high` are its range of `bounds` or `positives`.
#: `width` is 0 where any number of values will do, and `separator` -1 where there is none.
TARGET = np.dtype(
    [
        (name, np.int64)
        for name in ("field", "encoding", "action", "separator", "width", "column", "low", "high")
    ]
)
_QUOTE = ord('"')


@inline
def _read_key(text: U8, start: int, end: int, encoding: int) -> tuple[np.uint64, int]:
    if encoding <= Encoding.CSV_TEXT:
        return category_key(text, start, end), 0
    word = word_at(text, start)
    if encoding < Encoding.DOUBLE:
        return word, 0
    number = np.uint64(word).view(np.float64)
    is_whole = abs(number) < 2.0**53 and number == np.floor(number)
    return np.uint64(np.int64(number)), 0 if is_whole else Fault.FLOAT_KEY.value


@inline
def _read_number(text: U8, start: int, end: int, encoding: int, point: int) -> tuple[float, bool]:
    if encoding <= Encoding.CSV_TEXT:
        number, valid = parse_number(text, start, end, point)
        if not valid and encoding != Encoding.TOKEN and means_missing(text, start, end):
            return np.nan, True
        return number, valid
    word = word_at(text, start)
    if encoding >= Encoding.DOUBLE:
        return float(np.uint64(word).view(np.float64)), True
    return (float(word) if encoding == Encoding.UINT else float(np.int64(word))), True


@inline
def _time_key(time: float, action: int) -> np.uint64:
    # 10^11 seconds is the year 5138, so a larger time counts milli-, micro- or nanoseconds.
    while abs(time) >= 1e11:
        time /= 1000
    hours = np.int64(np.floor(time / 3600))
    return np.uint64(hours % 24 if action == Action.HOUR_OF_DAY else (hours // 24 + 3) % 7)


@inline
def _bucket(bounds: F64, low: int, high: int, number: float) -> np.uint64:
    """How many bounds a number has reached."""
    first = low
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if bounds[middle] <= number else (low, middle)
    return np.uint64(low - first)


@inline
def _cell(text: U8, start: int, end: int, encoding: int) -> tuple[int, int]:
    """A cell of text without its padding."""
    inner, end = trimmed(text, start, end)
    may_be_quoted = encoding == Encoding.CSV_TEXT and start < inner < end - 1
    if may_be_quoted and byte_at(text, inner) == _QUOTE and byte_at(text, end - 1) == _QUOTE:
        return trimmed(text, inner + 1, end - 1)
    return inner, end


@jit
def read_values(
    text: U8,
    edges: I32,
    ranges: I32,
    targets: NDArray[Any],
    bounds: F64,
    positives: U64,
    padding_keys: U64,
    point: int,
    row_keys_max: int,
    keys: U64,
    offsets: I32,
    numbers: F32,
    faults: I32,
) -> int:
    """Fill `keys`, `offsets`, `numbers` and `faults`. Gives the keys' number, or -1 for no room.

    `numbers` starts as NaN. A row that has a fault is left unfinished, with no more keys.
    """
    count = cell = 0
    offsets[0] = 0
    has_padding = len(padding_keys) > 0
    padding = padding_keys[0] if has_padding else np.uint64(0)
    for row in range(len(ranges)):
        fault = np.int64(faults[row, 0])
        limit = count + row_keys_max
        room = min(limit, len(keys))
        for index in range(len(targets)):
            target = targets[index]
            action, encoding, separator = target["action"], target["encoding"], target["separator"]
            is_text = encoding == Encoding.TEXT or encoding == Encoding.CSV_TEXT
            token, stop = np.uint64(0), np.uint64(0)
            if not fault:
                field = np.uint64(target["field"])
                token, stop = np.uint64(ranges[row, field, 0]), np.uint64(ranges[row, field, 1])
            is_lone = stop == token + np.uint64(1)
            found = start = end = 0
            after, token_end = 1, 0
            while not fault:
                # The next value is the rest of a list in a token, or else the next token.
                if after > token_end:
                    if token >= stop:
                        break
                    after = np.int64(edges[token + token])
                    token_end = np.int64(edges[token + token + np.uint64(1)])
                    token += np.uint64(1)
                    if is_text:
                        after, token_end = _cell(text, after, token_end, encoding)
                    if after == token_end and is_lone:
                        break
                start, end = after, token_end
                after = end + 1
                if separator >= 0:
                    end = find(text, start, end, separator)
                    after = end + 1
                    start, end = trimmed(text, start, end)
                if start == end:
                    if encoding == Encoding.TOKEN:
                        fault = Fault.NOT_A_NUMBER.value
                    found += action >= Action.NUMBER and separator != SPACE
                    continue

                key, number = np.uint64(0), 0.0
                if (action == Action.KEY and encoding == Encoding.TOKEN) or (
                    action == Action.INTEGER and encoding <= Encoding.CSV_TEXT
                ):
                    key, fault = parse_integer(text, start, end)
                elif action <= Action.INTEGER or action == Action.IS_POSITIVE:
                    if encoding >= Encoding.DOUBLE and np.isnan(
                        np.uint64(word_at(text, start)).view(np.float64)
                    ):
                        continue
                    key, fault = _read_key(text, start, end, encoding)
                    for place in range(target["low"], target["high"]):
                        number = 1.0 if positives[place] == key else number
                elif action == Action.SPAN:
                    key = np.uint64(start << 32 | end)
                else:
                    number, valid = _read_number(text, start, end, encoding, point)
                    is_time = action == Action.HOUR_OF_DAY or action == Action.WEEKDAY
                    if is_time and not valid:
                        number, valid = parse_time(text, start, end)
                    if not valid:
                        fault = Fault.NOT_A_TIME.value if is_time else Fault.NOT_A_NUMBER.value
                    elif action == Action.NUMBER:
                        pass
                    elif action == Action.FLOAT_BITS:
                        key = np.float64(number).view(np.uint64)
                    elif np.isnan(number):
                        continue
                    elif np.isinf(number):
                        fault = Fault.INFINITE.value
                    elif is_time:
                        key = _time_key(number, action)
                    else:
                        key = _bucket(bounds, target["low"], target["high"], number)
                        number = float(key)

                if fault:
                    break
                if action >= Action.NUMBER:
                    if found < target["width"]:
                        numbers[row, np.uint64(target["column"] + found)] = number
                elif count >= room:
                    if count < limit:
                        return -1
                    fault = Fault.TOO_MANY_KEYS.value
                elif not (has_padding and key == padding and action == Action.KEY):
                    keys[np.uint64(count)] = key
                    count += 1
                found += 1

            if not fault and found and target["width"] and found != target["width"]:
                fault, start = Fault.WRONG_WIDTH.value, found
            if fault and not faults[row, 0]:
                set_fault(faults, row, fault, index, start, end)
            if action < Action.NUMBER:
                cell += 1
                offsets[np.uint64(cell)] = count
    return count
