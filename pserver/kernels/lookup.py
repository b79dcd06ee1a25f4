"""Finding keys in place in a snapshot's files, where they lie in the order of their hashes."""

import numpy as np

from slotrain._native import F32, I64, U64, inline, jit, mix64
from slotrain.pserver.kernels.memory import address_of, copy_bytes, int64s, zero_bytes

#: After these many guesses the search halves its range, which no spread of keys can slow.
_GUESSES = 8


@inline
def _place(keys: int, count: int, hashed: np.uint64, bits: int) -> int:
    """Hashes are spread evenly, so the gap between two tells how far apart their keys lie."""
    per_hash = count * 2.0 ** (bits - 64)
    low, high, guesses = 0, count, 0
    place = int((hashed << np.uint64(bits)) * 2.0**-64 * count)
    while low < high:
        place = min(max(place, low), high - 1) if guesses < _GUESSES else (low + high) // 2
        found = mix64(np.uint64(int64s(keys)[place]))
        if found == hashed:
            return place
        if found < hashed:
            low, place = place + 1, place + 1 + int((hashed - found) * per_hash)
        else:
            high, place = place, place - 1 - int((found - hashed) * per_hash)
        guesses += 1
    return -1


@jit
def look_up(
    shards: I64, bits: int, patches: I64, widths: I64, keys: U64, starts: I64, rows: F32
) -> int:
    """Copy out the rows, and count the keys that have none.

    `shards[shard, table]` is the address of the keys, their number, and the address of the weights.
    `patches[table]` is the same for rows that deltas have written since, and then the address and
    the number of the keys that they have removed.
    """
    missing, row = 0, address_of(rows)
    for table in range(len(widths)):
        size = 4 * widths[table]
        for i in range(starts[table], starts[table + 1]):
            hashed = mix64(keys[i])
            place = _place(patches[table, 0], patches[table, 1], hashed, 0)
            weights = patches[table, 2]
            if place < 0 and _place(patches[table, 3], patches[table, 4], hashed, 0) < 0:
                shard = np.int64(hashed >> np.uint64(1) >> np.uint64(63 - bits))
                place = _place(shards[shard, table, 0], shards[shard, table, 1], hashed, bits)
                weights = shards[shard, table, 2]
            if place < 0:
                missing += 1
                zero_bytes(row, size)
            else:
                copy_bytes(row, weights + place * size, size)
            row += size
    return missing
