"""Records in bulk, as they pass between tables, servers and files: always in hash order."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, U64, mix64

#: The columns of cells. A waiting key has only the first two. All but the first are float32.
LAST_STEP, SHOWS, CLICKS, WEIGHTS = range(4)
WAITING_CELLS = 2
#: What is held, sent or written at a time.
PIECE_BYTES = 8 << 20
_UNMIXING = [
    (np.uint64(pow(multiplier, -1, 2**64)), shift)
    for multiplier, shift in ((0x94D049BB133111EB, 27), (0xBF58476D1CE4E5B9, 30))
]


class Records(NamedTuple):
    hashes: U64
    cells: NDArray[np.uint32]

    @classmethod
    def blank(cls, count: int, cell_count: int) -> Self:
        return cls(np.empty(count, np.uint64), np.empty((count, cell_count), np.uint32))

    def where(self, chosen: Any) -> Self:
        if isinstance(chosen, slice):
            return type(self)(self.hashes[chosen], self.cells[chosen])
        # `take` copies whole rows, several times as fast as indexing does.
        places = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return type(self)(self.hashes.take(places), self.cells.take(places, axis=0))


class HashRange(NamedTuple):
    """The hashes whose top `bits` bits are `number`."""

    bits: int
    number: int

    @property
    def first(self) -> int:
        return self.number << (64 - self.bits)

    @property
    def last(self) -> int:
        return ((self.number + 1) << (64 - self.bits)) - 1

    def parts(self, bits: int) -> Iterator["HashRange"]:
        """The narrower ranges that make it up."""
        more = bits - self.bits
        return (HashRange(bits, self.number << more | low) for low in range(1 << more))


class TableStats(NamedTuple):
    #: Keys that have a row.
    keys: int
    #: Rows ever made.
    admitted: int
    #: Keys that have been seen too seldom to have a row.
    waiting: int
    #: Rows ever evicted.
    evicted: int
    #: The memory of the records and their index.
    bytes: int


def range_bits(size_bytes: int) -> int:
    """How finely to cut a table of this size, so that a range is at most a piece on average."""
    return (max(size_bytes - 1, 0) // PIECE_BYTES).bit_length()


def hash_ranges(bits: int) -> Iterator[HashRange]:
    return (HashRange(bits, number) for number in range(1 << bits))


def between(hashes: U64, first: int, last: int) -> slice:
    """Where the hashes from `first` to `last` lie among sorted ones."""
    return slice(
        hashes.searchsorted(np.uint64(first)), hashes.searchsorted(np.uint64(last), "right")
    )


def joined(pieces: Sequence[Records]) -> Records:
    if len(pieces) == 1:
        return pieces[0]
    hashes, cells = zip(*pieces, strict=True)
    return Records(np.concatenate(hashes), np.concatenate(cells))


def new_records(keys: U64, weights: F32, cell_count: int, steps: int) -> Records:
    """With no counts and no state. They age from the last of the tables' `steps`."""
    cells = np.zeros((len(keys), cell_count), np.uint32)
    cells[:, LAST_STEP] = max(steps - 1, 0)
    cells[:, WEIGHTS : WEIGHTS + weights.shape[1]] = weights.view(np.uint32)
    hashes = hashes_of(keys)
    return Records(hashes, cells).where(hashes.argsort())


def hashes_of(keys: U64) -> U64:
    hashes: U64 = mix64.py_func(keys)  # type: ignore[attr-defined]
    return hashes


def keys_of(hashes: U64) -> U64:
    """The inverse of `hashes_of`."""
    if not len(hashes):  # Most of a shard's lists are empty.
        return hashes
    x: U64 = hashes ^ (hashes >> np.uint64(31)) ^ (hashes >> np.uint64(62))
    for multiplier, shift in _UNMIXING:
        x *= multiplier
        x ^= (x >> np.uint64(shift)) ^ (x >> np.uint64(2 * shift))
    return x
