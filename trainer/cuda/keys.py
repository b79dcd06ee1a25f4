"""Finds a batch's distinct keys on the device, for tables there and for tables behind a store."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import I64
from slotrain._native.cuda.program import Array, CudaGraph, Launch
from slotrain.dataset.batch import Batch
from slotrain.pserver.cuda.tables import START, item_starts
from slotrain.pserver.store import Keys, Pull
from slotrain.trainer.cpu.staging import NO_OFFSETS, StagedBatch
from slotrain.trainer.cuda.network import CudaNetwork

#: Cells of a key space's hash table for each occurrence of a key.
SPREAD = 2
_FINDING = "the search for distinct keys"


class KeyCells:
    """A hash table for each key space, which `launches` fill with a batch's keys."""

    def __init__(self, network: CudaNetwork, labels: Array) -> None:
        tables, device = network.graph.tables, network.device
        spaces = {name: n for n, name in enumerate(dict.fromkeys(t.key_space for t in tables))}
        #: A slot that the model does not look up is in one more space, which gets no cells.
        of_slots = [spaces.get(s.table or s.name, len(spaces)) for s in network.layout.sparse]
        self._space_of_slot, self._space_count = np.array(of_slots, np.intp), len(spaces)
        self.space_of_table = np.array([spaces[t.key_space] for t in tables], np.intp)
        #: As a plan wants them. A place is a cell of the key's space.
        self.offsets, self.places = Array(device, np.int32), Array(device, np.int32)
        kinds = np.int32, np.uint64, np.int32, np.int64
        self.cells = tuple(Array(device, kind) for kind in kinds)
        self.owners, self.keys, self.shows, self.clicks = self.cells
        self._given_keys, self._given_offsets = Array(device, np.uint64), Array(device, np.int32)
        self.spaces = Array(device, np.int64)
        batch = self._given_keys, self.offsets, labels, self.spaces
        self.launches = [
            Launch("rebase_offsets", (self.offsets, self._given_offsets), _FINDING),
            Launch("clear_cells", (self.owners, self.shows, self.clicks), _FINDING),
            Launch("place_keys", (self.places, *self.cells, *batch), _FINDING),
        ]

    def fit(self, batch: Batch) -> tuple[dict[Array, NDArray[Any]], I64, I64]:
        """The inputs of the launches; and by table, its number of cells and the first of them."""
        slots = len(self._space_of_slot)
        if batch.offsets is None:
            keys, offsets = batch.keys, NO_OFFSETS
            of_slots = np.full(slots, batch.rows)
        else:
            keys, offsets = batch.keys[batch.offsets[0] : batch.offsets[-1]], batch.offsets
            of_slots = np.diff(offsets).reshape(batch.rows, slots).sum(axis=0)
        cells = np.zeros(self._space_count + 1, np.int64)
        np.add.at(cells, self._space_of_slot, SPREAD * of_slots)
        cells[-1] = 0
        firsts = cells.cumsum() - cells
        for array in self.cells:
            array.resize(int(firsts[-1]))
        self.offsets.resize(batch.rows * slots + 1)
        self.places.resize(len(keys))
        inputs: dict[Array, NDArray[Any]] = {
            self._given_keys: keys,
            self._given_offsets: offsets,
            self.spaces: np.stack([firsts, cells], axis=1)[self._space_of_slot],
        }
        return inputs, cells[self.space_of_table], firsts[self.space_of_table]


class DeviceStage(StagedBatch):
    """For training. The offsets and places stay on the device, and all that travels is pinned.

    `load` only queues the search. The keys, and the room for their rows, are there after `pull`.
    """

    def __init__(self, network: CudaNetwork) -> None:
        self._device = device = network.device
        self._widths = np.array([table.width for table in network.graph.tables], np.int64)
        self._labels = Array(device, np.float32)
        self._search = cells = KeyCells(network, self._labels)
        self._items, self._counts = Array(device, START), Array(device, np.int32)
        spaces = Array(device, np.int32).write(cells.space_of_table)
        bounds = Array(device, np.int64).resize(len(self._widths) + 1)
        self._lists = [Array(device, kind) for kind in (np.uint64, np.float32, np.float32)]
        self._outputs = [bounds, *self._lists]
        numbering = {
            "number_cells": (cells.owners, self._counts, self._items, spaces),
            "sum_counts": (bounds, self._counts, spaces),
            "list_keys": (*self._lists, *cells.cells, self._items, bounds),
            "renumber_places": (cells.places, cells.owners, cells.offsets, cells.spaces),
        }
        launches = (Launch(*one, _FINDING) for one in numbering.items())
        self._graph = CudaGraph(device, [*cells.launches, *launches])
        # A plan on the device binds these as it does the host's arrays.
        self.offsets, self.places = cells.offsets, cells.places  # type: ignore[assignment]
        self._rows = self._gradients = np.zeros(0, np.float32)

    def load(self, batch: Batch) -> None:
        inputs, sizes, firsts = self._search.fit(batch)
        inputs[self._labels], inputs[self._counts] = batch.labels, np.zeros(len(sizes), np.int32)
        inputs[self._items] = item_starts(sizes, firsts, self._widths).view(START)
        for array in self._lists:
            array.resize(int(sizes.sum()) // SPREAD)
        self.batch, self._flight = batch, self._graph.run(inputs, self._outputs)

    def pull(self) -> Pull:
        bounds, keys, shows, clicks = (array.ravel() for array in self._flight.wait())
        self.row_starts = np.append(0, (np.diff(bounds) * self._widths).cumsum())
        count, floats = bounds[-1], int(self.row_starts[-1])
        if floats > len(self._rows):
            both = self._device.pinned(2 * 2 * floats * self._rows.itemsize).view(np.float32)
            self._rows, self._gradients = both.reshape(2, -1)
        self.keys = Keys(keys[:count], bounds)
        self.shows, self.clicks = shows[:count], clicks[:count]
        self.rows, self.gradients = self._rows[:floats], self._gradients[:floats]
        return super().pull()
