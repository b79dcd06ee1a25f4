"""One model of a `Predictor`, with the readers of its requests. Threads may share one."""

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F64
from slotrain.dataset.batch import Batch
from slotrain.trainer.cpu.entry import compiled_entry
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.ops.columns import copy_columns
from slotrain.trainer.ops.reduce import repeat_runs
from slotrain.trainer.ops.take import take_columns
from slotrain.trainer.serving.fetching import Fetch, as_fetch, scoring_spec, spec_for
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.request_scorer import joined
from slotrain.trainer.serving.rows import RowReader
from slotrain.trainer.serving.table_reader import input_slots

_READERS_KEPT = 16


class _Tally:
    def __init__(self) -> None:
        self.count, self._lock = 0, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.count += count


class Version:
    def __init__(self, saved: SavedModel, earlier: LoadedModel | None) -> None:
        graph, spec = saved.description.graph, saved.description.data
        self.model = LoadedModel(saved, spec_for(spec, graph), earlier, packs=True)
        #: The keys for which a side table has had no row.
        self.unmatched = _Tally()
        #: Gives the reader of the slots that a `fetch` needs, or with None the scores.
        self.reader = functools.lru_cache(_READERS_KEPT)(
            functools.partial(_reader, self.model, self.unmatched)
        )
        # A model that was trained by a loss alone may still have tensors to fetch.
        self.columns = self.model.columns() if graph.logits or not graph.names else []
        # These load the kernels, which the first request would otherwise wait for.
        if self.columns:
            self.scores(dict.fromkeys(self.reader(None).names), None)
        for kernel in copy_columns, repeat_runs, take_columns:
            compiled_entry(kernel)

    def scores(self, rows: Any, context: Any) -> F64:
        model, width = self.model, len(self.columns or self.model.columns())
        parts = [model.scores(*batches) for batches in self._batches(rows, context, None)]
        scores = parts[0] if len(parts) == 1 else np.concatenate([np.empty((0, width)), *parts])
        return scores[:, 0] if width == 1 else scores

    def fetch(self, rows: Any, context: Any, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        fetch = as_fetch(names) or ()
        model, tensors = self.model, self.model.saved.description.graph.names
        batches = self._batches(rows, context, fetch)
        parts = [model.results(own, fetch, shared) for own, shared in batches]
        found = joined(parts or [model.results(Batch.empty(model.network.layout), fetch)])
        is_whole = {name: name in tensors or model.outputs[name].classes for name in fetch}
        return {name: found[name] if is_whole[name] else found[name][:, 0] for name in fetch}

    def _batches(
        self, rows: Any, context: Any, fetch: Fetch
    ) -> Iterator[tuple[Batch, Batch | None]]:
        yield from self.reader(fetch).batches_with(rows, {} if context is None else context)
        self.model.unknown_keys.review_if_due()


def _reader(model: LoadedModel, unmatched: _Tally, fetch: Fetch) -> RowReader:
    spec = scoring_spec(model.saved.description, fetch)
    return RowReader(spec, input_slots(spec), model.unknown_keys.has_row, unmatched.add)
