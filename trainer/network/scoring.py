"""A model's logits for batches, from any store: a job's, or a saved model's."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from slotrain._native import F32, U64
from slotrain.dataset.batch import Batch
from slotrain.pserver.store import Pull, Store
from slotrain.trainer.cpu.staging import KEYS, UNSEEN
from slotrain.trainer.metrics.metrics import Measuring, Metrics
from slotrain.trainer.network.network import Network

#: Rows that are scored at once. The result does not depend on it.
SCORING_ROWS = 1024


class Scorer:
    def __init__(
        self,
        network: Network,
        store: Store,
        logit_shifts: Mapping[str, float],
        fetch: Iterable[int] = (),
        on_keys: Callable[[int, U64], None] | None = None,
    ) -> None:
        """`on_keys` is told each batch's number of rows, and its stage's `count_unseen`."""
        self._store, self._shifts, self._on_keys = store, logit_shifts, on_keys
        self._stage = network.stage()
        graph = network.graph
        #: A model without logits has only its loss to be measured by.
        self._loss = [] if graph.logits or graph.loss is None else [graph.loss]
        self.forward = network.compile([*graph.logits.values(), *self._loss, *fetch], False)

    def logits(self, batch: Batch) -> dict[str, F32]:
        """By label: [rows, outputs]."""
        self._stage.load(batch)
        self._store.exchange(None, Pull(self._stage.keys, self._stage.rows, training=False)).wait()
        #: What `count_unseen` gave for the last batch.
        self.counts = self._stage.count_unseen()
        if self._on_keys:
            self._on_keys(batch.rows, self.counts)
        self.forward.run(self._stage)
        return {
            label: logits + np.float32(self._shifts.get(label, 0.0))
            for label, logits in self.forward.logits().items()
        }

    def measure(self, batches: Iterable[Batch], measuring: Measuring) -> Metrics:
        metrics = Metrics(measuring)
        for batch in batches:
            logits = self.logits(batch)
            metrics.add(batch, logits, self.forward.loss() if self._loss and batch.rows else None)
            metrics.keys += int(self.counts[KEYS].sum())
            metrics.unseen_keys += int(self.counts[UNSEEN].sum())
        return metrics
