"""Running measures of one label's logits. Each is a set of sums, so merging is adding."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from slotrain._native import F32, F64, jit
from slotrain.dataset.formats.scaling import unscaled
from slotrain.dataset.slots import Slot

#: A measure is None where it is undefined, such as AUC with one class.
Report: TypeAlias = dict[str, Any]

#: Bins are even in the logit, so that tiny probabilities are told apart as well as any.
#: Beyond EVEN_LIMIT they widen, and so reach logits in the millions.
EVEN_LIMIT, LOGIT_LIMIT = 20.0, 24.0
SUMS = 4
_WEIGHT, _LOSS, _PREDICTED, _ACTUAL = range(SUMS)


def by_score_name(labels: Iterable[Slot], scored: Iterable[str]) -> dict[str, Slot]:
    """The labels that a model scores, by the name of their scores.

    A rate that no label of the data measures, such as ESMM's, gets a slot that is made up.
    """
    known = {label.name: label for label in labels}
    own = [known.get(name) or Slot(name, "label") for name in scored]
    return {"score" if len(own) == 1 else f"score_{label.name}": label for label in own}


def scores(label: Slot, logits: F32 | F64) -> F64:
    """What a user is told for [rows, outputs] logits: probabilities, or the predicted number."""
    if label.continuous:
        return unscaled(label, logits)
    values = logits.astype(np.float64)
    if label.classes:
        return np.exp(values - np.logaddexp.reduce(values, axis=1, keepdims=True))
    return np.exp(-np.logaddexp(0, -values))


def _ratio(numerator: float, denominator: float) -> float | None:
    defined = denominator > 0 and math.isfinite(numerator)
    return float(numerator / denominator) if defined else None


@jit
def _add_binary(histogram: F64, sums: F64, logits: F32, labels: F32, weights: F32) -> None:
    bins = len(histogram)
    for row in range(len(logits)):
        logit, label, weight = float(np.float64(logits[row])), labels[row], np.float64(weights[row])
        place, excess = logit, abs(logit) - EVEN_LIMIT
        if excess > 0:
            place = math.copysign(EVEN_LIMIT + math.log1p(excess) / 4, logit)
        place = (place + LOGIT_LIMIT) * (bins / (2 * LOGIT_LIMIT))
        cell = int(min(place, bins - 1)) if place > 0 else 0
        histogram[cell, 0] += weight * (1 - label)
        histogram[cell, 1] += weight * label
        tail = math.exp(-abs(logit))
        sums[_WEIGHT] += weight
        sums[_LOSS] += weight * (max(logit, 0.0) - label * logit + math.log1p(tail))
        sums[_PREDICTED] += weight * (1.0 if logit > 0 else tail) / (1 + tail)
        sums[_ACTUAL] += weight * label


class Baseline(NamedTuple):
    """What the measured rows say without a model."""

    #: The logloss or RMSE of the best constant score.
    loss: float
    #: Of the rows' weight, outside the commonest class.
    rarer_share: float


class LabelMetrics:
    def __init__(self, label: Slot, bins: int) -> None:
        self._label = label
        self._sums = np.zeros(SUMS)
        self._histogram = np.zeros((0 if label.classes or label.continuous else bins, 2))
        #: The weight of each class, or the sum of a continuous label's squares.
        self._spread = np.zeros(label.classes or 1)

    def add(self, logits: F32, labels: F32, weights: F32) -> None:
        """`logits` is [rows, outputs]; the others are contiguous vectors."""
        if len(self._histogram):
            _add_binary(self._histogram, self._sums, logits.reshape(-1), labels, weights)
        elif self._label.continuous:
            predicted, actual = unscaled(self._label, logits[:, 0]), unscaled(self._label, labels)
            with np.errstate(over="ignore", invalid="ignore"):
                columns = np.ones(len(labels)), (predicted - actual) ** 2, predicted, actual
                self._sums += np.array(columns) @ weights
            self._spread += np.square(actual) @ weights
        else:
            right = np.take_along_axis(logits, labels.astype(np.int64)[:, None], axis=1)[:, 0]
            with np.errstate(invalid="ignore"):  # A diverged model is named in other words.
                losses = np.logaddexp.reduce(logits.astype(np.float64), axis=1) - right
            hits = logits.argmax(axis=1) == labels
            self._sums[:3] += np.stack([np.ones(len(labels)), losses, hits]) @ weights
            self._spread += np.bincount(labels.astype(np.int64), weights, len(self._spread))

    def add_totals(self, totals: F64) -> None:
        """What `add` would have gathered: the sums, and then the histogram."""
        self._sums += totals[:SUMS]
        self._histogram += totals[SUMS:].reshape(-1, 2)

    def merge(self, other: Self) -> None:
        # Not in place: arrays that have crossed Ray are read-only.
        self._sums = self._sums + other._sums
        self._histogram = self._histogram + other._histogram
        self._spread = self._spread + other._spread

    def report(self) -> Report:
        weight, loss, predicted, actual = self._sums
        if self._label.classes:
            return {"accuracy": _ratio(predicted, weight), "logloss": _ratio(loss, weight)}
        calibration = _ratio(predicted, actual)
        if self._label.continuous:
            return {"rmse": _ratio(math.sqrt(loss), math.sqrt(weight)), "calibration": calibration}
        negatives, positives = self._histogram.T
        wins = (positives * (negatives.cumsum() - negatives / 2)).sum()
        # A logit that is NaN has no rank.
        auc = None if math.isnan(loss) else _ratio(wins, positives.sum() * negatives.sum())
        return {"auc": auc, "logloss": _ratio(loss, weight), "calibration": calibration}

    def baseline(self) -> Baseline | None:
        weight, actual = self._sums[[_WEIGHT, _ACTUAL]].tolist()
        if not weight:
            return None
        if self._label.continuous:
            return Baseline(math.sqrt(max(self._spread[0] / weight - (actual / weight) ** 2, 0)), 1)
        shares = (self._spread if self._label.classes else self._histogram.sum(axis=0)) / weight
        shares = shares[shares > 0]
        return Baseline(float(-shares @ np.log(shares)), float(1 - shares.max()))

    def reliability(self) -> list[list[float]]:
        """The mean score and the share of positives in each tenth of the rows, by rising score."""
        bins = np.flatnonzero(self._histogram[:, 0] + self._histogram[:, 1])
        if not len(bins):
            return []
        weights, positives = self._histogram[bins].sum(axis=1), self._histogram[bins, 1]
        logits = ((bins + 0.5) * 2 / len(self._histogram) - 1) * LOGIT_LIMIT
        tenths = ((weights.cumsum() - weights) * 10 / weights.sum()).astype(int).clip(0, 9)
        columns = weights, weights * scores(self._label, logits), positives
        sums = np.transpose([np.bincount(tenths, column) for column in columns])
        return [[score / weight, hits / weight] for weight, score, hits in sums.tolist() if weight]
