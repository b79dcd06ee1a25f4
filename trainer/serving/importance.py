"""What a model loses when one slot's values are shuffled among the rows."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from slotrain._native import F32
from slotrain.dataset.batch import Batch, concatenate, weights_of
from slotrain.trainer.metrics.grouped import grouped_auc
from slotrain.trainer.metrics.labels import LabelMetrics, Report
from slotrain.trainer.network.scoring import SCORING_ROWS
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.swapping import Swapper
from slotrain.trainer.serving.table_reader import input_slots

SAMPLE_ROWS = 200_000

#: Is told of an activity, how much of it is done, and how much there is if that is known.
Watch: TypeAlias = Callable[[str, int, int | None], None]


class _Ranking:
    """AUC by sorting. A slot's logits take less room and time than a histogram would."""

    def __init__(self) -> None:
        self._parts: list[tuple[F32, F32, F32]] = []

    def add(self, logits: F32, labels: F32, weights: F32) -> None:
        self._parts.append((logits[:, 0].copy(), labels, weights))

    def report(self) -> Report:
        if not self._parts:
            return {"auc": None}
        logits, labels, weights = map(np.concatenate, zip(*self._parts, strict=True))
        one_group = np.zeros(len(logits), bool)
        return {"auc": grouped_auc(one_group, logits, labels, weights, len(logits))["gauc"]}


class Importance:
    """Keeps a uniform sample of the rows. Logs are often sorted, so neighbours will not do."""

    def __init__(
        self, model: LoadedModel, sample_rows: int = SAMPLE_ROWS, watch: Watch = lambda *_: None
    ) -> None:
        self._model, self._sample_rows, self._watch = model, sample_rows, watch
        self._label = next(iter(model.outputs.values()))
        self._random = np.random.default_rng(0)
        self._batches: list[Batch] = []
        #: A lot for each row held. The lowest ones win.
        self._lots = np.empty(0)
        self._rows = 0

    def add(self, batch: Batch) -> None:
        # A copy, as the loader may reuse the batch's memory.
        self._batches.append(concatenate([batch]))
        self._rows += batch.rows
        if self._rows >= 2 * self._sample_rows:
            self._draw()

    def report(self) -> Report:
        """By slot, the worst first: how much worse the first label's chief measure gets."""
        label = self._label
        measure = "accuracy" if label.classes else "rmse" if label.continuous else "auc"
        sample = self._draw()
        names = [slot.name for slot in input_slots(self._model.saved.description.data)]
        unshuffled, *shuffled = self._score(sample, names)
        whole, lost = unshuffled.report()[measure], {}
        for name, metrics in zip(names, shuffled, strict=True) if whole is not None else ():
            value = metrics.report()[measure]
            lost[name] = value - whole if label.continuous else whole - value
            self._watch("measuring slots", len(lost), len(names))
        slots = dict(sorted(lost.items(), key=lambda entry: -entry[1]))
        return {"label": label.name, "measure": measure, "rows": sample.rows, "slots": slots}

    def _draw(self) -> Batch:
        lots = np.append(self._lots, self._random.random(self._rows - len(self._lots)))
        winners = np.sort(np.argsort(lots)[: self._sample_rows])
        held = self._batches or [Batch.empty(self._model.saved.description.data.layout)]
        self._batches = [concatenate(held).take(winners)]
        self._lots, self._rows = lots[winners], len(winners)
        return self._batches[0]

    def _score(self, sample: Batch, names: list[str]) -> list[LabelMetrics | _Ranking]:
        """The sample as it is, and then with each slot shuffled."""
        label, rows = self._label, sample.rows
        summed = label.classes or label.continuous
        every = [LabelMetrics(label, 0) if summed else _Ranking() for _ in range(len(names) + 1)]
        swapper, donors = Swapper(self._model, label.name, names), self._random.permutation(rows)
        for start in range(0, rows, SCORING_ROWS):
            piece = sample.slice(start, min(start + SCORING_ROWS, rows))
            donor = sample.take(donors[start : start + SCORING_ROWS])
            labels, weights = piece[label.name][:, 0].copy(), weights_of(piece)
            for number, logits in enumerate(swapper.logits(piece, donor)):
                every[number].add(logits, labels, weights)
                self._watch("shuffling rows", start + piece.rows * number // len(every), rows)
        return every
