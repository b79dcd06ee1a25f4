"""A saved model over files, in this process, with no cluster."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from slotrain._compiling import WarmUp, compiling_ahead
from slotrain.dataset.api.dataset_loader import DatasetLoader
from slotrain.dataset.api.datasets import QueueDataset
from slotrain.dataset.batch import Batch
from slotrain.dataset.chunks import list_chunks
from slotrain.dataset.features.plan import Plan, file_spec
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.base import column_name
from slotrain.dataset.readers.group import RowSource
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec, Purpose
from slotrain.errors import InputError
from slotrain.trainer.metrics.labels import Report
from slotrain.trainer.metrics.metrics import Measuring
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.network.scoring import SCORING_ROWS
from slotrain.trainer.serving.by_value import ByValue
from slotrain.trainer.serving.fetching import as_fetch, scoring_spec
from slotrain.trainer.serving.importance import Importance, Watch
from slotrain.trainer.serving.loaded import LoadedModel

log = logging.getLogger(__name__)


class Inference:
    def __init__(
        self, model: str, files: Sequence[str], max_bad_lines: int, pipe_command: str | None
    ) -> None:
        self._saved = SavedModel(model)
        self._spec = self._saved.description.data
        if pipe_command is not None:
            self._spec = _with_pipe(self._spec, pipe_command)
        elif self._spec.pipe_command:
            log.info(
                "filtering the files with the model's pipe_command: %s", self._spec.pipe_command
            )
        self._chunks = list_chunks(self._spec, files)
        self._max_bad_lines, self._unmatched = max_bad_lines, 0
        self.paths = {chunk.path for chunk in self._chunks}

    def evaluate(
        self,
        importance: bool = False,
        by: Sequence[str] = (),
        top: int = 20,
        watch: Watch = lambda *_: None,
    ) -> Report:
        """The report's `by` is a list where there are several slots to measure by."""
        spec, description = self._spec, self._saved.description
        model = self._load(spec)
        measuring = Measuring.of(
            spec.layout, description.graph.logits, group_by=description.group_by
        )
        by_values = []
        for name in dict.fromkeys(by):
            by_values.append(ByValue(model, spec, name, top))
            spec = by_values[-1].spec
        importances = [Importance(model, watch=watch)] if importance else []
        studies: list[ByValue | Importance] = [*by_values, *importances]

        def batches() -> Iterator[Batch]:
            rows = 0
            for batch in self._batches(spec, "train"):
                yield batch
                for study in studies:
                    study.add(batch)
                watch("scoring rows", rows := rows + batch.rows, None)

        report = model.scorer(counted=True).measure(batches(), measuring).report()
        model.unknown_keys.review()
        if spec.join:
            report["unmatched_keys"] = self._unmatched
        if values := [study.report() for study in by_values]:
            report["by"] = values if len(values) > 1 else values[0]
        return report | {"importance": importances[0].report()} if importance else report

    def predict(self, names: Sequence[str] | None = None) -> Iterator[dict[str, NDArray[Any]]]:
        """Runs of rows in input order, each as its id columns and then its results.

        A score's column has one number a row, and a tensor's is [rows, its numbers].
        """
        description, fetch = self._saved.description, as_fetch(names)
        spec = self._spec.model_copy(update={"slots": scoring_spec(description, fetch).slots})
        tensors = description.graph.names.keys() & (fetch or ())
        if fetch and tensors.issuperset(fetch):
            spec = self._without_absent_ids(spec)
        model, ids = self._load(spec), [slot.name for slot in spec.layout.ids]
        columns = model.columns(fetch and [name for name in fetch if name not in tensors])
        for name in set(ids) & {*columns, *tensors}:
            raise InputError(f"the id slot {name} has the name of a score's column")
        for name in tensors.intersection(columns):
            raise InputError(f"the tensor {name} has the name of a score's column")
        for batch in self._batches(spec, "predict"):
            found, run = model.results(batch, fetch), {name: batch[name] for name in ids}
            for name in fetch or found:
                if name in tensors:
                    run[name] = found[name].reshape(batch.rows, -1)
                else:
                    run |= zip(model.columns([name]), found[name].T, strict=True)
            yield run
        model.unknown_keys.review()
        if self._unmatched:
            log.warning(
                "keys that no side table had, whose columns were taken as missing: %s",
                f"{self._unmatched:,}",
            )

    def _without_absent_ids(self, spec: DataSpec) -> DataSpec:
        """A catalogue of items has no request ids. Only reading shows a file's columns."""

        def without(ids: Iterable[Slot]) -> DataSpec:
            names = {slot.name for slot in ids}
            slots = (replace(s, kind="skip") if s.name in names else s for s in spec.slots)
            return spec.model_copy(update={"slots": tuple(slots)})

        bare = without(spec.layout.ids)
        reader = format_class(spec.format)(file_spec(bare), self._chunks[0], "predict")
        with contextlib.suppress(InputError):  # the real reading reports it
            next(reader.read(), None)
        if not reader.columns:
            return spec
        known = {
            *reader.columns,
            *(name for one in Plan(bare).lookups for name in one.table.columns),
        }
        return without(slot for slot in spec.layout.ids if column_name(slot) not in known)

    def _load(self, spec: DataSpec) -> LoadedModel:
        with compiling_ahead(lambda: _warm_ups(self._saved)):
            return LoadedModel(self._saved, spec)

    def _batches(self, spec: DataSpec, purpose: Purpose) -> Iterator[Batch]:
        source = RowSource(spec, self._chunks, purpose, max_bad_lines=self._max_bad_lines)
        with contextlib.closing(QueueDataset.of(source, SCORING_ROWS)) as dataset:
            for (batch,) in (loader := DatasetLoader(dataset, drop_last=False)):
                yield batch
            assert loader.position
            self._unmatched = loader.position["ledger"]["unmatched"]
            for bad_line in (bad_lines := dataset.plan().group.rejected_lines()):
                log.warning("skipped %s", bad_line)
        if bad_lines and purpose == "predict":
            log.warning(
                "no score was written for the %s skipped above, so later scores move up: leave"
                " the same out of the input, or join on an id slot",
                f"{len(bad_lines):,} rows" if len(bad_lines) > 1 else "row",
            )


def _warm_ups(saved: SavedModel) -> list[WarmUp]:
    # Only a cold start pays for importing the workers.
    from slotrain.trainer.runtime.warming import for_scoring

    return for_scoring(saved.description.data, saved.description.graph)


def _with_pipe(spec: DataSpec, command: str) -> DataSpec:
    try:
        return DataSpec.model_validate(dict(spec) | {"pipe_command": command})
    except ValueError:
        raise InputError(f"--pipe-command: the {spec.format} format takes no filter") from None
