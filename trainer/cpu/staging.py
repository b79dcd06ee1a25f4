"""Readies a batch for a step: finds its distinct keys, once, for the pull and the push alike."""

from typing import Any

import numpy as np
from numba import types

from slotrain._native import F32, I32, I64, U64, address_of, inline, jit
from slotrain._native.memory import float32s, int64s, uint32s
from slotrain._native.scanning import borrowed
from slotrain.dataset.batch import Batch
from slotrain.dataset.slots import Layout
from slotrain.pserver.store import Keys, Pull
from slotrain.pserver.table.checks import pinned, read_only
from slotrain.trainer.cpu.program import aligned_zeros
from slotrain.trainer.graph.graph import Graph

_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_CELLS_PER_KEY = 8
NO_OFFSETS = np.zeros(0, np.int32)
#: The rows of what `count_unseen` gives.
KEYS, UNSEEN, MARKS = range(3)


@inline
def _place_key(key: np.uint64, cells: Any, shift: int, values: U64, start: int, end: int) -> int:
    """Where the key is in `values[start:end]`, or else `end`, where it is then written.

    A cell below `start` is left from an earlier table, and so is empty. New and known keys take
    the same path, as no processor could guess which comes next.
    """
    listed = int64s(address_of(values))
    listed[end] = np.int64(key)
    folded = (key ^ (key >> np.uint64(32))) * np.uint64(_GOLDEN_RATIO)
    cell = folded >> np.uint64(shift)
    while True:
        found = np.int64(cells[cell]) - 1
        found += (end - found) & (found - start) >> 63
        if listed[found] == np.int64(key):
            cells[cell] = found + 1
            return int(found)
        cell = (cell + np.uint64(1)) & ~np.uint64(0) >> np.uint64(shift)


@jit
def _index_keys(
    keys: U64,
    batch_offsets: I32,
    labels: F32,
    slots: int,
    members: I32,
    tables: I32,
    offsets: I32,
    places: I32,
    cells: I32,
    values: U64,
    shows: F32,
    clicks: F32,
    starts: I64,
    row_starts: I64,
) -> tuple[int, int]:
    """List each table's keys in the order in which its slots first show them.

    A table is (its slots' range in `members`, its width, an earlier table with its keys or -1).
    Returns the number of distinct keys, and the floats of their rows.
    """
    rows, ragged = len(labels), len(batch_offsets) > 0
    base = batch_offsets[0] if ragged else 0
    for i in range(rows * slots + 1):
        offsets[i] = batch_offsets[i] - base if ragged else i
    values, cell_at = borrowed(values), uint32s(address_of(cells))
    bounds, place_of = uint32s(address_of(offsets)), uint32s(address_of(places))
    show_of, click_of = float32s(address_of(shows)), float32s(address_of(clicks))
    end = cleared = 0
    for table in range(len(tables)):
        start, twin = end, tables[table, 3]
        if twin >= 0:
            for i in range(starts[twin], starts[twin + 1]):
                values[end], shows[end], clicks[end] = values[i], shows[i], clicks[i]
                end += 1
        else:
            own = members[tables[table, 0] : tables[table, 1]]
            count = 0 if ragged else rows * len(own)
            for slot in own:
                for row in range(rows if ragged else 0):
                    count += bounds[row * slots + slot + 1] - bounds[row * slots + slot]
            bits = 1
            while 1 << bits < _CELLS_PER_KEY * count:
                bits += 1
            cells[cleared : 1 << bits] = 0
            cleared = max(cleared, 1 << bits)
            shows[start : start + count] = clicks[start : start + count] = 0
            for slot in own:
                for row in range(rows):
                    click = labels[row, 0] if labels.shape[1] else np.float32(0)
                    i = row * slots + slot
                    stop = i + 1
                    if ragged:
                        i, stop = int(np.int64(bounds[i])), int(np.int64(bounds[stop]))
                    while i < stop:
                        key = keys[np.uint64(base + i)]
                        found = _place_key(key, cell_at, 64 - bits, values, start, end)
                        end += found == end
                        show_of[found] += np.float32(1)
                        click_of[found] += click
                        place_of[i] = found - start
                        i += 1
        starts[table + 1] = end
        row_starts[table + 1] = row_starts[table] + (end - start) * tables[table, 2]
    return end, row_starts[-1]


INDEX_TYPES = (
    *(read_only(types.uint64), read_only(types.int32), read_only(types.float32, 2)),
    *(types.int64, types.int32[::1], types.int32[:, ::1], *[types.int32[::1]] * 3),
    *(types.uint64[::1], *[types.float32[::1]] * 2, *[types.int64[::1]] * 2),
)


def index_kernel() -> Any:
    return pinned(_index_keys, *INDEX_TYPES)


@jit
def _count_unseen(
    members: I32,
    tables: I32,
    offsets: I32,
    places: I32,
    values: U64,
    starts: I64,
    rows: F32,
    counts: U64,
) -> None:
    slots, first_float = counts.shape[1], 0
    for table in range(len(tables)):
        first_key, width = starts[table], tables[table, 2]
        for slot in members[tables[table, 0] : tables[table, 1]]:
            total, unseen, marks = 0, 0, np.uint64(0)
            for cell in range(slot, len(offsets) - 1, slots):
                total += offsets[cell + 1] - offsets[cell]
                for i in range(offsets[cell], offsets[cell + 1]):
                    start = first_float + places[i] * width
                    end = start + width
                    while start < end and rows[start] == 0:
                        start += 1
                    if start == end:
                        mixed = values[first_key + places[i]] * np.uint64(_GOLDEN_RATIO)
                        marks |= np.uint64(1) << (mixed >> np.uint64(58))
                        unseen += 1
            counts[KEYS, slot], counts[UNSEEN, slot], counts[MARKS, slot] = total, unseen, marks
        first_float += (starts[table + 1] - first_key) * width


class StagedBatch:
    """One batch with its keys, their pulled rows and their gradients. Buffers grow by doubling."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._slots, self._index = len(layout.sparse), index_kernel()
        members: list[int] = []
        tables = []
        first_of_space: dict[str, int] = {}
        widths: dict[int, list[int]] = {}
        for number, table in enumerate(graph.tables):
            first, begin = first_of_space.setdefault(table.key_space, number), len(members)
            if first == number:
                members += layout.key_spaces.get(table.key_space, [])
            widths.setdefault(first, []).append(table.width)
            tables.append((begin, len(members), table.width, -1 if first == number else first))
        self._members = np.array(members, np.int32)
        self._tables = np.array(tables, np.int32).reshape(-1, 4)
        self._tables_per_key = max(map(len, widths.values()), default=0)
        self._floats_per_key = max(map(sum, widths.values()), default=0)
        self._starts = np.zeros(len(tables) + 1, np.int64)
        self.row_starts = np.zeros(len(tables) + 1, np.int64)
        self.offsets = np.zeros(1, np.int32)
        self._reserve(0)

    def load(self, batch: Batch) -> None:
        cells = batch.rows * self._slots
        count = cells if batch.offsets is None else int(batch.offsets[cells] - batch.offsets[0])
        if count > len(self.places):
            self._reserve(max(count, 2 * len(self.places)))
        if cells >= len(self.offsets):
            self.offsets = np.zeros(2 * cells + 1, np.int32)
        offsets = NO_OFFSETS if batch.offsets is None else batch.offsets
        self._hold(batch, *self._index(batch.keys, offsets, batch.labels, *self.index_arguments()))

    def pull(self) -> Pull:
        """For training on the batch that was loaded."""
        return Pull(self.keys, self.rows, training=True)

    def index_arguments(self) -> tuple[Any, ...]:
        """What `index_kernel` takes after a batch's keys, offsets and labels."""
        return (
            self._slots,
            self._members,
            self._tables,
            self.offsets,
            self.places,
            self._cells,
            self._values,
            self._shows,
            self._clicks,
            self._starts,
            self.row_starts,
        )

    def room(self) -> tuple[F32, F32, F32, F32]:
        """All its memory for rows and gradients, and as much again as shows and clicks have."""
        return self._rows, self._gradients, self._spare_shows, self._spare_clicks

    def loaded(self, batch: Batch) -> None:
        """Compiled code has run `index_kernel` on this batch."""
        self._hold(batch, self._starts[-1], self.row_starts[-1])

    def _hold(self, batch: Batch, distinct: int, floats: int) -> None:
        self.batch, self.keys = batch, Keys(self._values[:distinct], self._starts)
        self.shows, self.clicks = self._shows[:distinct], self._clicks[:distinct]
        self.rows, self.gradients = self._rows[:floats], self._gradients[:floats]

    def count_unseen(self) -> U64:
        """After a pull, for each slot: its keys, those that read as zeros, and their marks.

        Each such key sets one bit of 64, so the marks tell a few distinct keys from many.
        """
        counts = np.zeros((3, self._slots), np.uint64)
        offsets = self.offsets[: self.batch.rows * self._slots + 1]
        tables = self._members, self._tables
        _count_unseen(*tables, offsets, self.places, *self.keys, self.rows, counts)
        return counts

    def _reserve(self, keys: int) -> None:
        self.places = np.zeros(keys, np.int32)
        self._cells = np.zeros(2 * _CELLS_PER_KEY * keys + 2, np.int32)
        self._values = np.zeros(keys * self._tables_per_key, np.uint64)
        counts = np.zeros((4, keys * self._tables_per_key), np.float32)
        self._shows, self._clicks, self._spare_shows, self._spare_clicks = counts
        self._rows = aligned_zeros(keys * self._floats_per_key)
        self._gradients = aligned_zeros(keys * self._floats_per_key)
