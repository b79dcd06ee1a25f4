"""Several saved models on the same rows: how each differs from the first."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from slotrain._native import F64, I64
from slotrain.dataset.batch import Ragged
from slotrain.errors import InputError
from slotrain.trainer.metrics.labels import Report
from slotrain.trainer.metrics.paired import Estimate, estimates, interval
from slotrain.trainer.serving.importance import Watch
from slotrain.trainer.serving.scored_rows import ScoredRows, Scoring

log = logging.getLogger(__name__)

#: A continuous label has been through each model's transform and back, in 32 bits.
_LABEL_ROUNDING = 1e-5


class Comparison:
    def __init__(
        self,
        models: Sequence[str],
        files: Sequence[str],
        max_bad_lines: int = 0,
        pipe_command: str | None = None,
    ) -> None:
        if len(models) < 2:
            raise InputError("give at least two models, and then --data and the files")
        # A file that is named twice would pass for new rows, and narrow the intervals.
        self._names, files = list(models), list(dict.fromkeys(files))
        self._models = [Scoring(model, files, max_bad_lines, pipe_command) for model in models]
        #: For each label that is compared, its name in each model.
        self._labels = self._shared_labels()

    def report(self, group_by: str | None = None, watch: Watch = lambda *_: None) -> Report:
        """An empty `group_by` takes every row alone, whatever the models were evaluated by."""
        models = self._models
        if group_by is None:
            group_by = next(filter(None, (model.group_by for model in models)), None)
        # Groups and weights belong to the rows, so one model reads them for all.
        grouper = next((n for n, own in enumerate(models) if own.declares(group_by or "")), 0)
        scored = []
        for number, model in enumerate(models):
            with _naming(self._names[number]):
                scored.append(model.rows(group_by if number == grouper else None, watch))
        is_shared, kept = self._aligned(scored)
        weight, weights = self._weights(scored, kept)
        column = scored[grouper].groups
        groups = None if column is None else _numbered(column)[kept[grouper]]
        report: Report = {
            "rows": len(weights),
            "skipped": int((~is_shared).sum()),
            "weight": weight,
            "group_by": group_by or None,
            "groups": None if groups is None else int(np.count_nonzero(np.bincount(groups))),
            "labels": {},
        }
        for names in self._labels:
            actual = self._actual(names, scored, kept, is_shared)
            firsts: dict[str, Estimate | None] = {}
            measures = report["labels"].setdefault(names[0], {})
            for at, name in enumerate(names):
                label, logits = models[at].labels[name], scored[at].logits[name][kept[at]]
                for measure, own in estimates(label, logits, actual, weights):
                    entry: Report = {"model": self._names[at], "value": own and own.value}
                    first = firsts.setdefault(measure, own)
                    if at:
                        entry["difference"] = own and first and own.value - first.value
                        entry["interval"] = own and first and interval(first, own, groups)
                    measures.setdefault(measure, []).append(entry)
        return report

    def _shared_labels(self) -> list[list[str]]:
        each = [model.labels for model in self._models]
        shared = [[name] * len(each) for name in each[0] if all(name in own for own in each)]
        if all(len(own) == 1 for own in each):  # The names may differ; the values are checked.
            shared = [[next(iter(own)) for own in each]]
        if not shared:
            pairs = zip(self._names, each, strict=True)
            scored = "; ".join(f"{name} scores {', '.join(own) or 'none'}" for name, own in pairs)
            raise InputError(f"the models have no label in common: {scored}")
        for names in shared:
            labels = (own[name] for own, name in zip(each, names, strict=True))
            if len({(label.classes, label.continuous) for label in labels}) > 1:
                raise InputError(
                    f"the label {names[0]} differs between the models in `classes` or"
                    " `continuous`, so their measures cannot be compared"
                )
        if others := {name for own in each for name in own}.difference(*shared):
            log.warning("left out, since not every model scores it: %s", ", ".join(sorted(others)))
        return shared

    def _aligned(self, scored: Sequence[ScoredRows]) -> tuple[NDArray[np.bool_], list[I64]]:
        """Which of the files' rows every model has read, and their numbers among each one's."""
        first = scored[0].files
        for name, own in zip(self._names, scored, strict=True):
            for path in (path for path in first | own.files if first[path] != own.files[path]):
                raise InputError(
                    f"{self._names[0]} finds {first[path]:,} rows in {path} and {name} finds"
                    f" {own.files[path]:,}, so they cannot be paired; their formats or their"
                    " pipe_commands differ"
                )
        is_shared = np.logical_and.reduce([own.is_good for own in scored])
        if not is_shared.any():
            raise InputError("every row is a bad line to one of the models")
        return is_shared, [np.flatnonzero(is_shared[own.is_good]) for own in scored]

    def _weights(self, scored: Sequence[ScoredRows], kept: Sequence[I64]) -> tuple[str | None, F64]:
        """Those of the first model that has a weight slot, and its name."""
        slots = {at: model.weight for at, model in enumerate(self._models) if model.weight}
        chosen = next(iter(slots), 0)
        weights = scored[chosen].weights[kept[chosen]]
        for at in slots:
            if (scored[at].weights[kept[at]] != weights).any():
                log.warning(
                    "%s weighs the rows otherwise; the weights of %s are used for all",
                    *(self._names[at], self._names[chosen]),
                )
        return slots[chosen].name if slots else None, weights.astype(np.float64)

    def _actual(
        self,
        names: Sequence[str],
        scored: Sequence[ScoredRows],
        kept: Sequence[I64],
        is_shared: NDArray[np.bool_],
    ) -> F64:
        """A label's values, which all the models must have read alike."""
        first = scored[0].labels[names[0]][kept[0]]
        for at, name in enumerate(names):
            own = scored[at].labels[name][kept[at]]
            if len(wrong := np.flatnonzero(abs(own - first) > _LABEL_ROUNDING * abs(first).max())):
                files, row = scored[0].files, np.flatnonzero(is_shared)[wrong[0]]
                starts = np.cumsum([0, *files.values()])
                file = np.searchsorted(starts, row, "right") - 1
                raise InputError(
                    f"{list(files)[file]}, row {row - starts[file] + 1}: the label {name} is"
                    f" {first[wrong[0]]:g} to {self._names[0]} and {own[wrong[0]]:g} to"
                    f" {self._names[at]}; the models must read the same labels in the same order"
                )
        return first


@contextlib.contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{model}: {error}") from None


def _numbered(column: NDArray[Any] | Ragged) -> I64:
    """Each row's group, by its id or its first key. A row with none is a group by itself."""
    if isinstance(column, Ragged):
        has_one = np.diff(column.offsets) > 0
        values = column.values[column.offsets[:-1][has_one]]
    else:
        values = column[has_one := column != ""]
    numbers = np.arange(len(has_one)) + len(has_one)
    numbers[has_one] = pa.array(values).dictionary_encode().indices if len(values) else 0
    return numbers
