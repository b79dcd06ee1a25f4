"""Runs a rewritten graph: the context's part for one row, and the rest for all."""

import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, U64
from slotrain.dataset.batch import Batch
from slotrain.dataset.slots import Layout
from slotrain.pserver.store import Store
from slotrain.trainer.cpu.staging import MARKS
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.network.network import Network
from slotrain.trainer.network.scoring import SCORING_ROWS, Scorer
from slotrain.trainer.serving.rewriting import FromContext


class RequestScorer:
    """Any number of threads may share one."""

    def __init__(
        self,
        network: Network,
        graph: Graph,
        layout: Layout,
        context: Layout | None,
        store: Store,
        logit_shifts: Mapping[str, float],
        on_keys: Callable[[int, U64], None],
    ) -> None:
        """`on_keys` is told of the network's slots, as if the context were spelled out."""
        self._store, self._shifts, self._on_keys = store, logit_shifts, on_keys
        self._names, self._slots = graph.names, len(network.layout.sparse)
        needed = graph.needed_for([*graph.logits.values(), *graph.names.values()])
        ops = ((index, graph.nodes[index].op) for index in needed)
        self._handed = {index: op.source for index, op in ops if isinstance(op, FromContext)}
        self._sides = [(network.rewritten(graph, layout), list(graph.names.values()))]
        if context:
            once = network.rewritten(dataclasses.replace(graph, logits={}), context)
            self._sides.append((once, list(self._handed.values())))
        self._places = [
            np.array([network.layout.places[slot.name] for slot in side.layout.sparse], np.int64)
            for side, _ in self._sides
        ]
        #: A scorer has buffers, so each call in progress takes its own.
        self._idle: deque[list[Scorer]] = deque()

    def run(self, batch: Batch, context: Batch | None) -> tuple[dict[str, F32], dict[str, F32]]:
        """The logits by label, and the tensors by name."""
        try:
            scorers = self._idle.pop()
        except IndexError:
            scorers = [Scorer(side, self._store, self._shifts, own) for side, own in self._sides]
        counts, each = np.zeros((3, self._slots), np.uint64), scorers[0]
        if context:
            (once := scorers[1]).logits(context)
            counts[:, self._places[1]] = once.counts
            for index, source in self._handed.items():
                each.forward.value(index)[...] = once.forward.value(source)[0]
        parts = []
        for start in range(0, max(batch.rows, 1), SCORING_ROWS):
            stop = min(start + SCORING_ROWS, batch.rows)
            part = batch if stop - start == batch.rows else batch.slice(start, stop)
            logits, value = each.logits(part), each.forward.value
            parts.append((logits, {name: value(at).copy() for name, at in self._names.items()}))
            own = counts.copy()
            own[:MARKS] *= np.uint64(part.rows)
            own[:, self._places[0]] = each.counts
            self._on_keys(part.rows, own)
        self._idle.append(scorers)
        if len(parts) == 1:
            return parts[0]
        logits, tensors = (joined(own) for own in zip(*parts, strict=True))
        return logits, tensors


def joined(parts: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
