"""Random orders and draws that are computed, never stored, so that anyone can compute any part.

Saved positions depend on these numbers, so they never change.
"""

import hashlib

import numpy as np

from slotrain._native import F64, I64, jit, mix64

# A Feistel network on fewer bits gives visibly uneven orders.
_BITS_MIN = 8


def key_of(*parts: int | str) -> np.uint64:
    """An independent random stream for each list of parts."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def permuted(places: I64, size: int, key: np.uint64) -> I64:
    """What stands at `places` in the random order of `range(size)` that `key` names."""
    order = np.array(places, np.int64)
    _permute(order, size, max(int(size - 1).bit_length(), _BITS_MIN), key)
    return order


def uniforms(first: int, count: int, key: np.uint64) -> F64:
    """Numbers `first` to `first + count` of the stream of draws in [0, 1) that `key` names."""
    draws = np.empty(count, np.float64)
    _draw(draws, first, key)
    return draws


@jit
def _permute(order: I64, size: int, bits: int, key: np.uint64) -> None:
    low_bits = np.uint64(bits // 2)
    low_mask = np.uint64((1 << (bits // 2)) - 1)
    high_mask = np.uint64((1 << (bits - bits // 2)) - 1)
    key_1 = mix64(key)
    key_2 = mix64(key_1)
    key_3 = mix64(key_2)
    # The network permutes a power of two, and is applied again to whatever lands past `size`.
    # Sweeping over the unfinished ones avoids a mispredicted branch for each.
    unfinished = np.empty(len(order), np.int64)
    for i in range(len(order)):
        unfinished[i] = i
    count = len(order)
    while count:
        kept = 0
        for j in range(count):
            i = unfinished[j]
            high, low = np.uint64(order[i]) >> low_bits, np.uint64(order[i]) & low_mask
            high = (high + mix64(low + key)) & high_mask
            low = (low + mix64(high + key_1)) & low_mask
            high = (high + mix64(low + key_2)) & high_mask
            low = (low + mix64(high + key_3)) & low_mask
            value = np.int64(high << low_bits | low)
            order[i] = value
            unfinished[kept] = i
            kept += int(value >= size)
        count = kept


@jit
def _draw(draws: F64, first: int, key: np.uint64) -> None:
    for i in range(len(draws)):
        bits = mix64(np.uint64(first + i) * np.uint64(0x9E3779B97F4A7C15) + key)
        draws[i] = np.int64(bits >> np.uint64(11)) * 2.0**-53
