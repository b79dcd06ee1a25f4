"""Finding keys in place in a snapshot's files, where they lie in the order of their hashes.

shards[shard, table]   the address of the keys, their number, and the address of their rows
forms[table]           the width, the place of the dtype in `DTYPES`, and the bytes of a row
changes                two lists: the keys that deltas have changed, and the address of each
                       one's row, or 0 if it is gone
spans[table]           where the table's changes start and end
"""

from typing import Any

import numpy as np

from slotrain._native import F32, I64, U64, address_of, copy_bytes, inline, jit, mix64, prefetch
from slotrain._native.memory import float32s, int64s, struct_at, zero_bytes

DTYPES = "fp32", "fp16", "int8"
_FP32, _FP16 = 0, 1

#: After these many guesses the search halves its range, which no spread of keys can slow.
_GUESSES = 8
#: Keys are sought in groups, a few guesses at a time, so that their cache misses overlap.
_GROUP, _SHARED_GUESSES = 64, 3
_ONE = np.uint64(1)
_NOT_FOUND = -1

_byte_at, _half_at = (struct_at(np.dtype([("bits", kind)])) for kind in ("u1", "u2"))


@inline
def _hash_at(keys: int, place: int) -> np.uint64:
    return mix64(np.uint64(int64s(keys)[place]))


@inline
def _first_guess(count: int, hashed: np.uint64, bits: int) -> int:
    return int((hashed << np.uint64(bits)) * 2.0**-64 * count)


@inline
def _better_guess(keys: int, count: int, hashed: np.uint64, bits: int, place: int) -> int:
    """Hashes are spread evenly, so the gap between two tells how far apart their keys lie."""
    if not count:
        return 0
    place = min(max(place, 0), count - 1)
    gap = np.int64(hashed >> _ONE) - np.int64(_hash_at(keys, place) >> _ONE)
    return place + int(np.rint(gap * (count * float(2 << bits) * 2.0**-64)))


@inline
def _place(keys: int, count: int, hashed: np.uint64, bits: int, place: int) -> int:
    """Where a key lies, or -1. The search starts at `place`."""
    per_hash = count * float(1 << bits) * 2.0**-64
    low, high, guesses = 0, count, 0
    while low < high:
        place = min(max(place, low), high - 1) if guesses < _GUESSES else (low + high) // 2
        found = _hash_at(keys, place)
        if found == hashed:
            return place
        if found < hashed:
            low, place = place + 1, place + 1 + int((hashed - found) * per_hash)
        else:
            high, place = place, place - 1 - int((found - hashed) * per_hash)
        guesses += 1
    return -1


@inline
def _shard_of(hashed: np.uint64, bits: int) -> int:
    return int(np.int64(hashed >> _ONE >> np.uint64(63 - bits)))


@inline
def _float_of(bits: Any) -> np.float32:
    return np.uint32(bits).view(np.float32)


@inline
def _decode(row: int, source: int, width: int, dtype: int) -> None:
    floats = float32s(row)
    if dtype == _FP32:
        copy_bytes(row, source, 4 * width)
    elif dtype == _FP16:
        # By hand, since LLVM would call a library where the processor has no such instruction.
        for i in range(width):
            half = np.int32(_half_at(source + 2 * i).bits)
            size = np.int32(half & 0x7FFF)
            normal, tiny = (
                _float_of((size << 13) + (112 << 23)),
                np.float32(size) * np.float32(2**-24),
            )
            value = tiny if size < 1024 else normal
            floats[i] = -value if half >> 15 else value
    else:
        scale = _float_of(_half_at(source).bits << 16)
        bias = _float_of(_half_at(source + 2).bits << 16)
        for i in range(width):
            floats[i] = np.float32(_byte_at(source + 4 + i).bits) * scale + bias


@jit
def look_up(
    shards: I64, bits: int, forms: I64, changes: I64, spans: I64, keys: U64, starts: I64, rows: F32
) -> int:
    """Decode the rows, and count the keys that have none."""
    missing, row = 0, address_of(rows)
    hashes = np.empty(_GROUP, np.uint64)
    scratch = np.empty((5, _GROUP), np.int64)
    lists, counts, places = scratch[0], scratch[1], scratch[2]
    first_rows, sources = scratch[3], scratch[4]
    for table in range(len(forms)):
        width, dtype, size = forms[table, 0], forms[table, 1], forms[table, 2]
        first, changed = spans[table, 0], spans[table, 1] - spans[table, 0]
        for start in range(starts[table], starts[table + 1], _GROUP):
            group = min(_GROUP, starts[table + 1] - start)
            for i in range(group):
                hashes[i], sources[i] = mix64(keys[start + i]), _NOT_FOUND
            # First among the changes, if there are any, and then the rest in the shards.
            for in_shards in range(0 if changed else 1, 2):
                own_bits = bits * in_shards
                for i in range(group):
                    if in_shards:
                        home = _shard_of(hashes[i], bits)
                        lists[i], first_rows[i] = shards[home, table, 0], shards[home, table, 2]
                        counts[i] = shards[home, table, 1] * (sources[i] == _NOT_FOUND)
                    else:
                        lists[i], counts[i] = address_of(changes) + 8 * first, changed
                    places[i] = _first_guess(counts[i], hashes[i], own_bits)
                    prefetch(lists[i] + 8 * places[i])
                for _ in range(_SHARED_GUESSES):
                    for i in range(group):
                        places[i] = _better_guess(
                            lists[i], counts[i], hashes[i], own_bits, places[i]
                        )
                        prefetch(lists[i] + 8 * places[i])
                for i in range(group):
                    place = _place(lists[i], counts[i], hashes[i], own_bits, places[i])
                    if place >= 0:
                        sources[i] = (
                            first_rows[i] + place * size if in_shards else changes[1, first + place]
                        )
                        prefetch(sources[i])
                        prefetch(sources[i] + size - 1)
            for i in range(group):
                if sources[i] > 0:
                    _decode(row, sources[i], width, dtype)
                else:
                    missing += 1
                    zero_bytes(row, 4 * width)
                row += 4 * width
    return missing


@inline
def _in_shards(shards: I64, bits: int, table: int, hashed: np.uint64) -> bool:
    home = _shard_of(hashed, bits)
    keys, count = shards[home, table, 0], shards[home, table, 1]
    return _place(keys, count, hashed, bits, _first_guess(count, hashed, bits)) >= 0


@jit
def merge_delta(
    shards: I64, bits: int, forms: I64, changes: I64, spans: I64, delta: I64, merged: I64
) -> None:
    """Fill `merged` with the changes after a delta, and set `spans` to match it.

    `delta` is as `shards`, and then has the address and the number of the keys that it removes.
    """
    count = 0
    for table in range(len(forms)):
        old, end, first = spans[table, 0], spans[table, 1], count
        for shard in range(len(delta)):
            own, written, removed = delta[shard, table], 0, 0
            while written < own[1] or removed < own[4]:
                if removed == own[4] or (
                    written < own[1] and _hash_at(own[0], written) < _hash_at(own[3], removed)
                ):
                    key, row = int64s(own[0])[written], own[2] + written * forms[table, 2]
                    written += 1
                else:
                    key, row = int64s(own[3])[removed], 0
                    removed += 1
                hashed = mix64(np.uint64(key))
                while old < end and mix64(np.uint64(changes[0, old])) < hashed:
                    merged[0, count], merged[1, count] = changes[0, old], changes[1, old]
                    old, count = old + 1, count + 1
                old += old < end and changes[0, old] == key
                # A key that came and went leaves no trace.
                if row or _in_shards(shards, bits, table, hashed):
                    merged[0, count], merged[1, count] = key, row
                    count += 1
        for rest in range(old, end):
            merged[0, count], merged[1, count] = changes[0, rest], changes[1, rest]
            count += 1
        spans[table, 0], spans[table, 1] = first, count


@jit
def gather_rows(forms: I64, changes: I64, spans: I64, target: int) -> None:
    """Copy the changed rows to one place, and point the changes at the copies."""
    for table in range(len(forms)):
        for i in range(spans[table, 0], spans[table, 1]):
            if changes[1, i]:
                copy_bytes(target, changes[1, i], forms[table, 2])
                changes[1, i] = target
                target += forms[table, 2]
