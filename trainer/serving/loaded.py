"""A saved model in memory, whose scores never change. Any number of threads may share one."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F64
from slotrain.dataset.batch import Batch
from slotrain.dataset.slots import Layout, Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.trainer.metrics.labels import by_score_name, scores
from slotrain.trainer.network.network import Network
from slotrain.trainer.network.saved import Description, SavedModel
from slotrain.trainer.network.scoring import Scorer
from slotrain.trainer.ops.packed_fc import PackedFc
from slotrain.trainer.serving.fetching import Fetch, fetched_graph
from slotrain.trainer.serving.request_scorer import RequestScorer
from slotrain.trainer.serving.rewriting import Rewriter
from slotrain.trainer.serving.unknown_keys import UnknownKeys

_SCORERS_KEPT = 16


class LoadedModel:
    def __init__(
        self,
        saved: SavedModel,
        spec: DataSpec | None = None,
        earlier: "LoadedModel | None" = None,
        packs: bool = False,
    ) -> None:
        """It scores batches of `spec`, or of the saved one. It may be a delta of `earlier`.

        With `packs` its weights are packed once, which pays where batches are small.
        """
        description = saved.description
        self.saved, self.spec = saved, spec or description.data
        self.tables: SavedTables = (
            earlier.tables.followed_by(saved.tables) if earlier else SavedTables(saved.tables)
        )
        self.network = Network(description.graph, self.spec.layout_for("predict"), seed=0)
        self.network.assign(saved.weights())
        self.unknown_keys: UnknownKeys = UnknownKeys(
            self.network, self.tables, earlier.unknown_keys if earlier else None
        )
        self._labels = by_score_name(description.data.layout.labels, description.graph.logits)
        # A bound method would make a cycle, which keeps a replaced model in memory.
        packed: dict[tuple[str, bool], PackedFc] | None = {} if packs else None
        parts = description, self.network, self.tables, self.unknown_keys, packed
        self._scorer_for = functools.lru_cache(_SCORERS_KEPT)(
            functools.partial(_request_scorer, *parts)
        )

    def scorer(self, fetch: Iterable[int] = (), counted: bool = False) -> Scorer:
        """With `counted`, its keys go into `unknown_keys`."""
        shifts, on_keys = self.saved.description.logit_shifts, self.unknown_keys.add
        return Scorer(self.network, self.tables, shifts, fetch, on_keys if counted else None)

    @property
    def outputs(self) -> dict[str, Slot]:
        """The labels that the model scores, by the name of their scores."""
        if not self._labels:
            raise InputError(f"{self.saved.folder} gives no logits, so there is nothing to predict")
        return self._labels

    def columns(self, names: Iterable[str] | None = None) -> list[str]:
        """Of `scores`, or of those so named: one for each label, or for each of its classes."""
        columns = [
            f"{name}_{number}" if self.outputs[name].classes else name
            for name in (self.outputs if names is None else names)
            for number in range(self.outputs[name].classes or 1)
        ]
        for name, count in Counter(columns).most_common(1):
            if count > 1:
                raise InputError(f"two labels would both have a column named {name}")
        return columns

    def results(
        self, batch: Batch, fetch: Fetch = None, context: Batch | None = None
    ) -> dict[str, NDArray[Any]]:
        """By name, each score as [rows, outputs], and each tensor."""
        shared = tuple(context.layout.places) if context else ()
        scorer = self._scorer_for(fetch, tuple(batch.layout.places), shared)
        logits, found = scorer.run(batch, context)
        labels = (own for own in self._labels.items() if own[1].name in logits)
        return {name: scores(label, logits[label.name]) for name, label in labels} | found

    def scores(self, batch: Batch, context: Batch | None = None) -> F64:
        columns = list(self.results(batch, None, context).values())
        return columns[0] if len(columns) == 1 else np.hstack(columns)


def _request_scorer(
    description: Description,
    network: Network,
    tables: SavedTables,
    unknown_keys: UnknownKeys,
    packed: dict[tuple[str, bool], PackedFc] | None,
    fetch: Fetch,
    own: tuple[str, ...],
    shared: tuple[str, ...],
) -> RequestScorer:
    """For batches of the slots `own`, beside one row of those in `shared`."""
    layout, weights = description.data.layout, None if packed is None else network.parameters
    graph = Rewriter(fetched_graph(description, fetch), layout, shared, weights, packed).graph
    sides = [Layout([layout.by_name[name] for name in names]) for names in (own, shared)]
    shifts, context = description.logit_shifts, sides[1] if shared else None
    return RequestScorer(network, graph, sides[0], context, tables, shifts, unknown_keys.add)
