"""One model's logits for labelled files, with each row's place among the files' rows."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, F64
from slotrain.dataset.batch import Ragged, join_columns, weights_of
from slotrain.dataset.chunks import read_chunk
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.scaling import unscaled
from slotrain.dataset.parsed import Parsed
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError
from slotrain.trainer.metrics.metrics import grouping_slot
from slotrain.trainer.network.scoring import SCORING_ROWS
from slotrain.trainer.serving.importance import Watch
from slotrain.trainer.serving.inference import Inference

log = logging.getLogger(__name__)


class ScoredRows(NamedTuple):
    #: By file, in order: its rows, with the bad lines.
    files: Counter[str]
    #: For each of those, whether it was read. The arrays below have only these.
    is_good: NDArray[np.bool_]
    #: By label. The labels are in the units of the files.
    logits: dict[str, F32]
    labels: dict[str, F64]
    weights: F32
    groups: NDArray[Any] | Ragged | None


class Scoring(Inference):
    @property
    def labels(self) -> dict[str, Slot]:
        """Those that the model scores."""
        scored = self._saved.description.graph.logits
        return {label.name: label for label in self._spec.layout.labels if label.name in scored}

    @property
    def weight(self) -> Slot | None:
        return self._spec.layout.weight

    @property
    def group_by(self) -> str | None:
        return self._saved.description.group_by

    def declares(self, name: str) -> bool:
        return any(slot.name == name for slot in self._spec.all_slots)

    def rows(self, group_by: str | None, watch: Watch) -> ScoredRows:
        spec = _with_groups(self._spec, group_by) if group_by else self._spec
        model, labels = self._load(spec), self.labels
        scorer = model.scorer(counted=True)
        files: Counter[str] = Counter()
        goods, logits, actual, weights, groups = [], [], [], [], []
        for path, part in self._parts(spec):
            count, bad = part.batch.rows, [line.row for line in part.rejected]
            goods.append(np.insert(np.ones(count, bool), bad, False))
            files[path] += len(goods[-1])
            watch("scoring rows", files.total(), None)
            for start in range(0, count, SCORING_ROWS):
                batch = part.batch.slice(start, min(start + SCORING_ROWS, count))
                logits.append(scorer.logits(batch))
                actual.append({n: unscaled(own, batch[n][:, 0]) for n, own in labels.items()})
                weights.append(weights_of(batch))
                groups += [batch[group_by]] if group_by else []
        if not logits:
            raise InputError("there are no rows in the files, apart from any bad lines")
        model.unknown_keys.review()
        return ScoredRows(
            files,
            np.concatenate(goods),
            {name: np.concatenate([part[name] for part in logits]) for name in labels},
            {name: np.concatenate([part[name] for part in actual]) for name in labels},
            np.concatenate(weights),
            join_columns(groups) if groups else None,
        )

    def _parts(self, spec: DataSpec) -> Iterator[tuple[str, Parsed]]:
        """A dataset would not tell where among its rows the bad lines were."""
        told: set[str] = set()
        left = allowed = self._max_bad_lines
        for chunk in self._chunks:
            for part in read_chunk(spec, chunk):
                if len(part.rejected) > left:
                    more = f"\nthere are more bad lines than --max-bad-lines ({allowed:,}) allows"
                    raise InputError(f"{part.rejected[left]}{more if allowed else ''}")
                left -= len(part.rejected)
                for note in (*part.notes, *(f"skipped {line}" for line in part.rejected)):
                    if note not in told:
                        told.add(note)
                        log.warning("%s: %s", self._saved.folder, note)
                yield chunk.path, part


def _with_groups(spec: DataSpec, name: str) -> DataSpec:
    """A user's id is often no feature, so a skipped slot or an undeclared column will do."""
    slots = [
        dataclasses.replace(slot, kind="sparse")
        if (slot.name, slot.kind) == (name, "skip")
        else slot
        for slot in spec.slots
    ]
    is_declared = any(slot.name == name for slot in spec.all_slots)
    if not is_declared and format_class(spec.format).has_names and spec.header:
        slots.append(Slot(name, "id"))
    spec = spec.model_copy(update={"slots": tuple(slots)})
    grouping_slot(spec.layout, name, "--group-by")
    return spec
