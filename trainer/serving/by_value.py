"""A model's measures for each value of one slot."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain.dataset.batch import Batch, Ragged, join_columns, offsets_of, weights_of
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.formats.base import column_name
from slotrain.dataset.formats.cells import Encoding
from slotrain.dataset.formats.convert import key_of_text
from slotrain.dataset.formats.lists import items_of
from slotrain.dataset.slots import text_twin
from slotrain.dataset.spec import DataSpec
from slotrain.trainer.metrics.labels import LabelMetrics, Report
from slotrain.trainer.metrics.metrics import EXACT_BINS, grouping_slot
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.table_reader import text_rules


class ByValue:
    """Holds each row's values, logits and label until the end, when the top values are known."""

    def __init__(self, model: LoadedModel, spec: DataSpec, name: str, top: int) -> None:
        self._scorer, self._top = model.scorer(), top
        self._label = next(iter(model.outputs.values()))
        self._slot = slot = grouping_slot(spec.layout, name, "--by")
        #: What the files must be read with. A key may be a hash, so its cell is read as text too.
        self.spec, self._twin, plan = spec, None, Plan(spec)
        #: A saved side table has no cells, but knows the spelling of its common values.
        self._words = [word for lookup in plan.lookups for word in lookup.rows().words]
        is_read = slot.kind == "sparse" and not slot.cross and column_name(slot) not in plan.joined
        if is_read and not slot.makes_key and text_rules(spec)[0] != Encoding.TOKEN:
            self._twin = text_twin(slot)
            self.spec = spec.model_copy(update={"slots": (*spec.slots, self._twin)})
        self._columns: list[tuple[Any, ...]] = []
        #: Some keys, each with a cell that holds it.
        self._examples: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def add(self, batch: Batch) -> None:
        values = batch[self._slot.name]
        if not isinstance(values, Ragged):
            values = Ragged(values[values != ""], offsets_of(values != ""))
        if self._twin:
            keys, first = np.unique(values.values, return_index=True)
            self._examples.append((keys, batch[self._twin.name][_rows_of(values)[first]]))
        name = self._label.name
        weights = weights_of(batch).copy()
        logits = self._scorer.logits(batch)[name]
        self._columns.append((values, logits, batch[name][:, 0].copy(), weights))

    def report(self) -> Report:
        """The most frequent values, and then the rows with none. A row counts for each value."""
        report: Report = {"slot": self._slot.name, "label": self._label.name, "distinct": 0}
        if not self._columns:
            return report | {"values": []}
        values, logits, labels, weights = map(join_columns, zip(*self._columns, strict=True))
        distinct, numbers = np.unique(values.values, return_inverse=True)
        # A row that repeats a value counts for it once.
        numbers, rows = np.divmod(np.unique(numbers * len(labels) + _rows_of(values)), len(labels))
        top = np.argsort(-np.bincount(numbers), kind="stable")[: self._top]
        groups = [(self._text(distinct[number]), rows[numbers == number]) for number in top]
        entries = []
        for value, own in (*groups, (None, np.flatnonzero(np.diff(values.offsets) == 0))):
            if len(own):
                metrics = LabelMetrics(self._label, EXACT_BINS)
                metrics.add(logits[own], labels[own], weights[own])
                entries.append({"value": value, "rows": len(own), **metrics.report()})
        return report | {"distinct": len(distinct), "values": entries}

    def _text(self, value: Any) -> str:
        if self._slot.bounds is not None:
            bounds = (-np.inf, *self._slot.bounds, np.inf)
            return f"[{bounds[int(value)]:g}, {bounds[int(value) + 1]:g})"
        cells = (cell for keys, own in self._examples for cell in own[keys == value])
        texts = items_of(next(cells, ""), self._twin.separator or "") if self._twin else self._words
        return next((text for text in texts if key_of_text(text) == value), str(value))


def _rows_of(column: Ragged) -> NDArray[Any]:
    return np.repeat(np.arange(len(column.offsets) - 1), np.diff(column.offsets))
