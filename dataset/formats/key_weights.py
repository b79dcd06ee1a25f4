"""The weights of a batch's keys, from a column beside theirs."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from slotrain._native import F32, I32, U64
from slotrain.dataset.batch import Ragged, offsets_of, places_in_runs
from slotrain.dataset.formats.cells import Cells
from slotrain.dataset.formats.faults import Rejection, counted
from slotrain.dataset.formats.kernel import Action
from slotrain.dataset.slots import Layout, Slot

#: Reads one slot of some cells, and gives its values and their offsets first.
Run: TypeAlias = Callable[[Cells, dict[int, Rejection]], tuple[U64, I32, F32]]


class KeyWeights:
    def __init__(self, layout: Layout, run_of: Callable[[Slot, Action], Run]) -> None:
        self._count = len(layout.sparse)
        self._slots = [
            (place, slot, run_of(slot, Action.KEPT), run_of(slot.weight_list, Action.WEIGHT))
            for place, slot in enumerate(layout.sparse)
            if slot.weights
        ]

    def read(self, cells: Cells, offsets: I32, rejections: dict[int, Rejection]) -> F32 | None:
        """A weight for each key that `offsets` counts. Those of rejected rows mean nothing."""
        if not self._slots:
            return None
        out = np.ones(offsets[-1], np.float32)
        for place, slot, *runs in self._slots:
            starts, stops = offsets[place : -1 : self._count], offsets[place + 1 :: self._count]
            weights = _paired(slot, stops - starts, cells, runs[0], runs[1], rejections)
            out[places_in_runs(starts, stops).values] = weights
        return out


def _floats(run: Run, cells: Cells, rejections: dict[int, Rejection]) -> Ragged:
    bits, offsets, _ = run(cells, rejections)
    with np.errstate(over="ignore"):
        return Ragged(bits.view(np.float64).astype(np.float32), offsets)


def _paired(
    slot: Slot,
    counts: I32,
    cells: Cells,
    read_kept: Run,
    read_weights: Run,
    rejections: dict[int, Rejection],
) -> F32:
    """As many weights as each row has keys.

    A row gives one for each key, or else one for each place of a list that has gaps or padding.
    """
    weights, starts = _floats(read_weights, cells, rejections)
    given, noun = np.diff(starts), "number" if slot.beside else "weight"
    if (uneven := given != counts).any():
        marks, bounds = _floats(read_kept, cells, rejections)
        is_placed = uneven & (given == np.diff(bounds))
        is_placed[list(rejections)] = False
        for row in np.flatnonzero(uneven & ~is_placed & (counts > 0)).tolist():
            has = f"it has {counted(counts[row], 'key')}, but {slot.weights} has"
            cause = f"{has} {counted(given[row], noun)}"
            rejections.setdefault(row, Rejection(slot.name, cause))
        is_used = np.repeat(~uneven, given)
        is_used[np.repeat(is_placed, given)] = marks[np.repeat(is_placed, np.diff(bounds))] == 1
        found, weights = weights[is_used], np.ones(counts.sum(), np.float32)
        weights[np.repeat(~uneven | is_placed, counts)] = found
        starts = offsets_of(counts)
    bad = np.flatnonzero(~np.isfinite(weights))
    rows, firsts = np.unique(np.searchsorted(starts, bad, "right") - 1, return_index=True)
    for row, weight in zip(rows.tolist(), weights[bad[firsts]], strict=True):
        fault = "missing" if np.isnan(weight) else "infinite, or too large for a 32-bit float"
        cause = f"a key's {noun} in {slot.weights} is {fault}"
        rejections.setdefault(row, Rejection(slot.name, cause))
    return np.asarray(weights)
