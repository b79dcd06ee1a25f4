"""The trainer's deduplication and pooling, on arrays that live as long as an autograd graph."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from slotrain._native import F32, I32, I64, U64, jit
from slotrain.dataset.batch import Batch
from slotrain.dataset.slots import Layout, Slot
from slotrain.pserver.store import Keys
from slotrain.pserver.table.checks import pinned
from slotrain.torch.bags import Bags
from slotrain.trainer.cpu.entry import parameter_types
from slotrain.trainer.cpu.staging import StagedBatch
from slotrain.trainer.graph.graph import Graph, Table
from slotrain.trainer.graph.kernel import Kernel
from slotrain.trainer.ops.lookup import pool, pool_weighted, unpool, unpool_weighted


@functools.cache
def _callable(kernel: Kernel) -> Any:
    """A kernel that Python can call, and whose matrix may be some columns of a wider one."""
    rows_apart = {types.float32[:, ::1]: types.float32[:, :]}
    return pinned(jit(kernel.function), *(rows_apart.get(t, t) for t in parameter_types(kernel)))


class Distinct(NamedTuple):
    """Some keys, each once."""

    keys: Keys
    shows: F32
    #: Where each table's floats begin among the keys' rows.
    row_starts: I64
    #: For each key that was given, its place among its table's.
    places: I32

    def matrix(self, floats: F32, table: int, width: int) -> F32:
        return floats[self.row_starts[table] : self.row_starts[table + 1]].reshape(-1, width)


class Gradient(NamedTuple):
    of: Distinct
    floats: F32


class _Run(NamedTuple):
    """Features of one width that lie side by side, and so take one call of a kernel."""

    columns: slice
    fields: I32


class _Deduplicator:
    def __init__(self, widths: Sequence[int], table_of_slot: Sequence[int]) -> None:
        slots = [Slot(str(n), "sparse", table=str(table)) for n, table in enumerate(table_of_slot)]
        self._layout = Layout(slots)
        graph = Graph(tables=[Table("", str(table), width) for table, width in enumerate(widths)])
        self._stage = StagedBatch(graph, self._layout)

    def __call__(self, keys: U64, offsets: I32) -> Distinct:
        stage = self._stage
        nothing = np.empty(((len(offsets) - 1) // len(self._layout.sparse), 0), np.float32)
        stage.load(Batch(self._layout, keys, offsets, nothing, nothing))
        own = Keys(stage.keys.values.copy(), stage.keys.starts.copy())
        places = stage.places[: len(keys)].copy()
        return Distinct(own, stage.shows.copy(), stage.row_starts.copy(), places)


class Pooling:
    """The features of a module. It serves one thread at a time."""

    def __init__(self, widths: Sequence[int], tables: Sequence[int], mean: bool) -> None:
        """`widths` are by table, and `tables` by feature."""
        self.widths, self.tables, self.mean = widths, tables, mean
        self.columns = [0, *itertools.accumulate(widths[table] for table in tables)]
        self._of_features = _Deduplicator(widths, tables)
        self._of_tables = _Deduplicator(widths, range(len(widths)))
        self._planned_rows = -1
        for kernel in pool, unpool:
            _callable(kernel)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pooling, (self.widths, self.tables, self.mean)

    def lookup(self, bags: Bags) -> "Lookup":
        if bags.rows != self._planned_rows:
            self._plan(bags.rows)
        # A feature's keys lie together, so all of them are one slot of a single row.
        distinct = self._of_features(bags.keys, bags.offsets[self._first_bags])
        return Lookup(self, bags, distinct, self._runs)

    def _plan(self, rows: int) -> None:
        self._first_bags = firsts = np.arange(len(self.tables) + 1) * rows
        # The kernels find a bag at row * slots + slot. With one slot, a field's is its first bag.
        fields = [(firsts[n], table, self.mean, 0, -1) for n, table in enumerate(self.tables)]
        runs = itertools.groupby(self.widths[table] for table in self.tables)
        ends = itertools.accumulate((len(list(run)) for _, run in runs), initial=0)
        self._runs = [
            _Run(slice(self.columns[a], self.columns[b]), np.array(fields[a:b], np.int32).ravel())
            for a, b in itertools.pairwise(ends)
        ]
        self._planned_rows = rows

    def total(self, parts: Sequence[Gradient]) -> Gradient:
        """Their sum by key, which takes over their shows. A lone part is its own sum."""
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate([np.empty(0, np.uint64), *(part.of.keys.values for part in parts)])
        offsets = np.concatenate([[0], *(np.diff(part.of.keys.starts) for part in parts)]).cumsum()
        merged = self._of_tables(keys, offsets.astype(np.int32))
        floats = np.zeros(merged.row_starts[-1], np.float32)
        merged.shows[:] = 0
        cells = itertools.product(parts, enumerate(self.widths))
        for cell, ((own, gradients), (table, width)) in enumerate(cells):
            places = merged.places[offsets[cell] : offsets[cell + 1]]
            merged.matrix(floats, table, width)[places] += own.matrix(gradients, table, width)
            shows = own.shows[own.keys.starts[table] : own.keys.starts[table + 1]]
            merged.shows[merged.keys.starts[table] + places] += shows
            shows[:] = 0
        return Gradient(merged, floats)


class Lookup:
    """One call's keys. Below, `above` is the gradient of what `pool` gave."""

    def __init__(self, pooling: Pooling, bags: Bags, distinct: Distinct, runs: list[_Run]) -> None:
        self._pooling, self._bags, self.distinct, self._runs = pooling, bags, distinct, runs
        self._keys = distinct.row_starts, bags.offsets, distinct.places
        self._weights = [] if bags.weights is None else [bags.weights.numpy(force=True)]

    def pool(self, rows: F32) -> F32:
        kernel = _callable(pool_weighted if self._weights else pool)
        out = np.empty((self._bags.rows, self._pooling.columns[-1]), np.float32)
        for columns, fields in self._runs:
            kernel(out[:, columns], rows, *self._keys, fields, 1, *self._weights)
        return out

    def row_gradients(self, above: F32) -> Gradient:
        kernel = _callable(unpool_weighted if self._weights else unpool)
        floats = np.zeros(self.distinct.row_starts[-1], np.float32)
        for columns, fields in self._runs:
            kernel(floats, above[:, columns], *self._keys, fields, 1, *self._weights)
        return Gradient(self.distinct, floats)

    def weight_gradients(self, rows: F32, above: F32) -> F32:
        pooling, bags, distinct = self._pooling, self._bags, self.distinct
        gradients = np.empty(len(distinct.places), np.float32)
        for feature, table in enumerate(pooling.tables):
            bounds = bags.offsets[feature * bags.rows : (feature + 1) * bags.rows + 1]
            own, counts = slice(bounds[0], bounds[-1]), np.diff(bounds)
            vectors = distinct.matrix(rows, table, pooling.widths[table])[distinct.places[own]]
            of_bags = above[:, pooling.columns[feature] : pooling.columns[feature + 1]]
            gradients[own] = np.einsum("kw,kw->k", vectors, of_bags.repeat(counts, 0))
            if pooling.mean:
                gradients[own] /= counts.repeat(counts)
        return gradients
