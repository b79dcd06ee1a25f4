"""A saved model over files, in this process, with no cluster."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from slotrain.dataset.batch import Batch
from slotrain.dataset.chunks import list_chunks
from slotrain.dataset.feed import Feed, FeedOptions
from slotrain.dataset.spec import DataSpec, Purpose
from slotrain.errors import InputError
from slotrain.pserver.saved import SavedTables
from slotrain.trainer.metrics.labels import Report, scores
from slotrain.trainer.metrics.metrics import Measuring
from slotrain.trainer.network import Network
from slotrain.trainer.saved import SavedModel
from slotrain.trainer.scoring import SCORING_ROWS, Scorer

log = logging.getLogger(__name__)


class Inference:
    def __init__(
        self, model: str, files: Sequence[str], max_bad_lines: int, pipe_command: str | None
    ) -> None:
        self._model = SavedModel(model)
        self._description = self._model.description
        self._spec = self._description.data
        if pipe_command is not None:
            self._spec = _with_pipe(self._spec, pipe_command)
        elif self._spec.pipe_command:
            log.info(
                "filtering the files with the model's pipe_command: %s", self._spec.pipe_command
            )
        self._chunks = list_chunks(self._spec, files)
        self._max_bad_lines = max_bad_lines
        self.paths = {chunk.path for chunk in self._chunks}

    def evaluate(self) -> Report:
        description = self._description
        measuring = Measuring.of(
            self._spec.layout, description.graph.logits, group_by=description.group_by
        )
        return self._scorer("train").measure(self._batches("train"), measuring).report()

    def predict(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Runs of rows in input order, each as its id columns and then its score columns."""
        layout, logits = self._spec.layout, self._description.graph.logits
        labels = [slot for slot in layout.labels if slot.name in logits]
        if not labels:
            raise InputError(
                f"{self._model.folder} gives no logits, so there is nothing to predict"
            )
        scorer = self._scorer("predict")
        for batch in self._batches("predict"):
            columns = {slot.name: batch[slot.name] for slot in layout.ids}
            outputs = scorer.logits(batch)
            for label in labels:
                name = "score" if len(labels) == 1 else f"score_{label.name}"
                for number, column in enumerate(scores(label, outputs[label.name]).T):
                    heading = f"{name}_{number}" if label.classes else name
                    if heading in columns:
                        raise InputError(f"the id slot {heading} has the name of a score's column")
                    columns[heading] = column
            yield columns

    def _scorer(self, purpose: Purpose) -> Scorer:
        network = Network(self._description.graph, self._spec.layout_for(purpose), seed=0)
        network.assign(self._model.weights())
        return Scorer(network, SavedTables(self._model.tables), self._description.logit_shifts)

    def _batches(self, purpose: Purpose) -> Iterator[Batch]:
        options = FeedOptions(
            SCORING_ROWS, "queue", purpose=purpose, max_bad_lines=self._max_bad_lines
        )
        with contextlib.closing(Feed(self._spec, self._chunks, options)) as feed:
            (share,) = feed.shares(feed.start(), 1, whole_steps=True)
            with contextlib.closing(share):
                yield from (step.batch for step in share)
                feed.end_of_epoch()
            for bad_line in feed.rejected_lines():
                log.warning("skipped %s", bad_line)


def _with_pipe(spec: DataSpec, command: str) -> DataSpec:
    try:
        return DataSpec(**dict(spec) | {"pipe_command": command})
    except ValueError:
        raise InputError(f"--pipe-command: the {spec.format} format takes no filter") from None
