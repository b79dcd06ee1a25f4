"""All measures of a model over some rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, F64
from slotrain.dataset.batch import Batch, Ragged, weights_of
from slotrain.dataset.slots import Layout, Slot
from slotrain.errors import InputError, suggest
from slotrain.trainer.metrics.grouped import Ranked
from slotrain.trainer.metrics.labels import Baseline, LabelMetrics, Report

#: Enough for an AUC within 1e-4, even if all logits lie within a hundredth of each other.
EXACT_BINS = 2**20
#: For training curves, which cross the network several times a second.
CURVE_BINS = 2**12


@dataclass(frozen=True)
class Measuring:
    labels: tuple[Slot, ...]
    bins: int = EXACT_BINS
    group_by: str | None = None
    #: With `group_by`: the ranks at which NDCG and recall are cut.
    at_k: Sequence[int] = (10,)
    #: For thinned data: how many rows each one whose first label is 0 stands for.
    negative_weight: float = 1.0

    @staticmethod
    def of(layout: Layout, scored: Iterable[str], **options: Any) -> "Measuring":
        names = set(scored)
        measuring = Measuring(tuple(s for s in layout.labels if s.name in names), **options)
        if measuring.group_by is not None:
            grouping_slot(layout, measuring.group_by, "eval.group_by")
        return measuring


def grouping_slot(layout: Layout, name: str, setting: str) -> Slot:
    """The sparse or id slot that a setting names, or else an `InputError`."""
    choices = {slot.name: slot for slot in (*layout.sparse, *layout.ids)}
    if name not in choices:
        raise InputError(f"{setting}: no sparse or id slot is {name}; {suggest(name, choices)}")
    return choices[name]


class Metrics:
    def __init__(self, measuring: Measuring) -> None:
        self._measuring = measuring
        self._labels = {slot.name: LabelMetrics(slot, measuring.bins) for slot in measuring.labels}
        #: For the measures within groups, which have to sort every row.
        self._kept: dict[str, list[tuple[NDArray[Any], ...]]] = {
            slot.name: []
            for slot in measuring.labels
            if measuring.group_by and not (slot.classes or slot.continuous)
        }
        self.rows = 0
        #: The model's own loss, summed over the rows.
        self.loss: float | None = None
        #: Occurrences of keys, and how many of them had no row.
        self.keys = self.unseen_keys = 0.0

    def add(self, batch: Batch, logits: Mapping[str, F32], loss: float | None = None) -> None:
        self.count(batch.rows, loss)
        weights = weights_of(batch)
        if self._measuring.negative_weight != 1:
            thinned = batch.labels[:, 0] == 0
            weights = np.where(thinned, weights * self._measuring.negative_weight, weights)
        for column, slot in enumerate(batch.layout.labels):
            if slot.name not in self._labels:
                continue
            labels = np.ascontiguousarray(batch.labels[:, column])
            self._labels[slot.name].add(logits[slot.name], labels, weights)
            if self._measuring.group_by and slot.name in self._kept:
                groups, rows = _groups(batch[self._measuring.group_by])
                kept = groups, logits[slot.name][rows, 0], labels[rows], weights[rows]
                self._kept[slot.name].append(kept)

    def count(self, rows: int, loss: float | None) -> None:
        self.rows += rows
        if loss is not None:
            self.loss = (self.loss or 0.0) + loss * rows

    def add_totals(self, label: str, totals: F64) -> None:
        """A label's sums from a device, over rows that are counted separately."""
        self._labels[label].add_totals(totals)

    def merge(self, other: Self) -> Self:
        self.rows += other.rows
        self.keys += other.keys
        self.unseen_keys += other.unseen_keys
        if other.loss is not None:
            self.loss = (self.loss or 0.0) + other.loss
        for name, label in self._labels.items():
            label.merge(other._labels[name])
        for name, kept in self._kept.items():
            kept += other._kept[name]
        return self

    def report(self) -> Report:
        """The first label's measures, and under `labels` those of each if there are several."""
        labels = {name: label.report() for name, label in self._labels.items()}
        for name, kept in self._kept.items():
            if kept:
                ranked = Ranked(*map(np.concatenate, zip(*kept, strict=True)))
                labels[name] |= ranked.auc(self.rows) | ranked.at_top(self._measuring.at_k)
        report: Report = {"rows": self.rows}
        if self.loss is not None and self.rows:
            report["loss"] = self.loss / self.rows if math.isfinite(self.loss) else None
        report |= next(iter(labels.values()), {})
        if self.keys:
            report["unseen_key_share"] = self.unseen_keys / self.keys
        return report | {"labels": labels} if len(labels) > 1 else report

    def baselines(self) -> dict[str, Baseline | None]:
        return {name: label.baseline() for name, label in self._labels.items()}

    def reliability(self) -> dict[str, list[list[float]]]:
        return {name: label.reliability() for name, label in self._labels.items()}


def _groups(column: NDArray[Any] | Ragged) -> tuple[NDArray[Any], NDArray[Any]]:
    """The rows that have a group, with their id or their first key."""
    if isinstance(column, Ragged):
        rows = np.flatnonzero(np.diff(column.offsets))
        return column.values[column.offsets[rows]], rows
    rows = np.flatnonzero(column != "")
    return column[rows], rows
