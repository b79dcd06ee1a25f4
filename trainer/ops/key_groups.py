"""Which rows of a batch have the same first key in a slot, for the losses that compare rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slotrain._native import inline, mix64
from slotrain.trainer.graph.calls import Buffer, Draft
from slotrain.trainer.graph.graph import Graph, Op
from slotrain.trainer.graph.kernel import Ints, Longs, kernel

_CELLS_PER_ROW = 2


@inline
def first_key(offsets: Ints, row: int, slot: int, slots: int) -> int:
    """Its place among the batch's keys, or -1 where the slot is empty."""
    cell = row * slots + slot
    return int(offsets[cell] if offsets[cell] < offsets[cell + 1] else -1)


def plain_first_keys(
    keys: Longs, offsets: Ints, rows: int, slot: int, slots: int
) -> dict[int, int]:
    """For the twins: by row, the first key of each row that has one."""
    bounds = (offsets[row * slots + slot :][:2] for row in range(rows))
    return {row: int(keys[start]) for row, (start, end) in enumerate(bounds) if start < end}


def _link_twin(
    first: Ints, following: Ints, _: Ints, keys: Longs, offsets: Ints, slot: int, slots: int
) -> None:
    first[:], following[:] = np.arange(len(first)), -1
    last: dict[int, int] = {}
    for row, key in plain_first_keys(keys, offsets, len(first), slot, slots).items():
        if key in last:
            first[row], following[last[key]] = first[last[key]], row
        last[key] = row


@kernel(_link_twin)
def link_groups(
    first: Ints, following: Ints, cells: Ints, keys: Longs, offsets: Ints, slot: int, slots: int
) -> None:
    """`cells` is a hash table of each group's last row so far."""
    for cell in range(len(cells)):
        cells[cell] = -1
    for row in range(len(first)):
        first[row], following[row] = row, -1
        place = first_key(offsets, row, slot, slots)
        if place < 0:
            continue
        cell = int(np.int64(mix64(np.uint64(keys[place])) % np.uint64(len(cells))))
        while cells[cell] >= 0:
            last = cells[cell]
            if keys[offsets[last * slots + slot]] == keys[place]:
                first[row], following[last] = first[last], row
                break
            cell = (cell + 1) % len(cells)
        cells[cell] = row


class Groups(NamedTuple):
    """Each holds a row's number for each row. A row with no key is a group of its own."""

    first: Buffer
    #: The next row of the same group, or -1.
    following: Buffer


@dataclass(frozen=True)
class ComparesRows(Op, saved=False):
    """A loss that learns from the other rows of a worker's batch, and from a slot's keys."""

    slot: str

    def groups(self, plan: Draft) -> Groups:
        groups = Groups(*(Buffer(1, 1, per_row=True, dtype="int32") for _ in range(2)))
        cells = Buffer(1, _CELLS_PER_ROW, per_row=True, dtype="int32")
        plan.call(link_groups, *groups, cells, *plan.keys_of(self.slot))
        return groups


def compares_rows(graph: Graph) -> ComparesRows | None:
    """The first such op, if the model has one."""
    return next((node.op for node in graph.nodes if isinstance(node.op, ComparesRows)), None)
