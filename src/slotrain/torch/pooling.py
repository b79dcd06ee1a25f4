"""The trainer's deduplication and pooling, on arrays that live as long as an autograd graph."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numba import types

from slotrain._native import F32, I32, I64, jit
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


@dataclass(eq=False)
class Distinct:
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


class _Deduplicator:
    def __init__(self, widths: Sequence[int], table_of_slot: Sequence[int]) -> None:
        slots = [Slot(str(n), "sparse", table=str(table)) for n, table in enumerate(table_of_slot)]
        self._layout = Layout(slots)
        graph = Graph(tables=[Table("", str(table), width) for table, width in enumerate(widths)])
        self._stage = StagedBatch(graph, self._layout)

    def __call__(self, keys: Any, offsets: I32) -> Distinct:
        stage = self._stage
        nothing = np.empty(((len(offsets) - 1) // len(self._layout.sparse), 0), np.float32)
        stage.load(Batch(self._layout, keys, offsets, nothing, nothing))
        own = Keys(stage.keys.values.copy(), stage.keys.starts.copy())
        places = stage.places[: len(keys)].copy()
        return Distinct(own, stage.shows.copy(), stage.row_starts.copy(), places)


class Pooling:
    """`distinct` and `total` serve one thread at a time."""

    def __init__(self, widths: Sequence[int], features: Sequence[int], mean: bool) -> None:
        """`features` has each one's table."""
        self._widths, self._features, self._mean = widths, features, mean
        self._of_features = _Deduplicator(widths, features)
        self._of_tables = _Deduplicator(widths, range(len(widths)))
        self._fields = np.array([(0, table, mean, 0, -1) for table in features], np.int32)
        self._columns = [0, *itertools.accumulate(widths[table] for table in features)]
        self.width = self._columns[-1]
        runs = itertools.groupby(widths[table] for table in features)
        #: Features of one width that lie side by side take one call.
        self._runs = [0, *itertools.accumulate(len(list(run)) for _, run in runs)]
        self._pool, self._unpool = _callable(pool), _callable(unpool)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pooling, (self._widths, self._features, self._mean)

    def distinct(self, bags: Bags) -> Distinct:
        # A feature's keys lie together, so all of them are one slot of a single row.
        firsts = np.arange(len(self._features) + 1) * bags.rows
        return self._of_features(bags.keys, bags.offsets[firsts])

    def pool(
        self, bags: Bags, distinct: Distinct, rows: F32, weights: F32 | None, out: F32
    ) -> None:
        kernel = self._pool if weights is None else _callable(pool_weighted)
        for columns, *rest in self._calls(bags, distinct, weights):
            kernel(out[:, columns], rows, *rest)

    def row_gradients(self, bags: Bags, distinct: Distinct, weights: F32 | None, out: F32) -> F32:
        """`out` is the gradient of what `pool` wrote."""
        kernel = self._unpool if weights is None else _callable(unpool_weighted)
        gradients = np.zeros(distinct.row_starts[-1], np.float32)
        for columns, *rest in self._calls(bags, distinct, weights):
            kernel(gradients, out[:, columns], *rest)
        return gradients

    def weight_gradients(self, bags: Bags, distinct: Distinct, rows: F32, out: F32) -> F32:
        gradients = np.empty(len(bags.keys), np.float32)
        for feature, table in enumerate(self._features):
            bounds = bags.offsets[feature * bags.rows : (feature + 1) * bags.rows + 1]
            own, counts = slice(bounds[0], bounds[-1]), np.diff(bounds)
            vectors = distinct.matrix(rows, table, self._widths[table])[distinct.places[own]]
            above = out[:, self._columns[feature] : self._columns[feature + 1]].repeat(counts, 0)
            gradients[own] = np.einsum("kw,kw->k", vectors, above)
            if self._mean:
                gradients[own] /= counts.repeat(counts)
        return gradients

    def total(self, parts: Sequence[Gradient]) -> Gradient:
        """Their sum by key, which may share a lone part's memory."""
        if len(parts) == 1:
            return parts[0]
        keys = np.concatenate([np.empty(0, np.uint64), *(part.of.keys.values for part in parts)])
        offsets = np.concatenate([[0], *(np.diff(part.of.keys.starts) for part in parts)]).cumsum()
        merged = self._of_tables(keys, offsets.astype(np.int32))
        floats = np.zeros(merged.row_starts[-1], np.float32)
        merged.shows[:] = 0
        cells = itertools.product(parts, enumerate(self._widths))
        for cell, ((own, gradients), (table, width)) in enumerate(cells):
            places = merged.places[offsets[cell] : offsets[cell + 1]]
            merged.matrix(floats, table, width)[places] += own.matrix(gradients, table, width)
            shows = own.shows[own.keys.starts[table] : own.keys.starts[table + 1]]
            merged.shows[merged.keys.starts[table] + places] += shows
        return Gradient(merged, floats)

    def _calls(self, bags: Bags, distinct: Distinct, weights: F32 | None) -> Iterator[Any]:
        # The kernels find a bag at row * slots + slot. With one slot, a field's is its first bag.
        fields = self._fields.copy()
        fields[:, 0] = np.arange(len(fields)) * bags.rows
        keys = distinct.row_starts, bags.offsets, distinct.places
        for first, end in itertools.pairwise(self._runs):
            call = (
                slice(self._columns[first], self._columns[end]),
                *keys,
                fields[first:end].ravel(),
                1,
            )
            yield call if weights is None else (*call, weights)
