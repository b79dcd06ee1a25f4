"""How two models' measures differ on the same rows, with a 95% interval.

To first order a measure's error is a sum with one term for each row, its influence. So the error of
a difference is the sum of the differences of those terms, whose variance the rows themselves show.
For AUC this is DeLong's method, and for logloss the paired t-test. Rows of one group are summed
first, which allows for any correlation among them.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slotrain._native import F32, F64, I64
from slotrain.dataset.formats.scaling import unscaled
from slotrain.dataset.slots import Slot

HIGHER_IS_BETTER = "auc", "accuracy"

_Z = 1.959963984540054
#: With fewer independent units than this, in effect, there is no interval.
_UNITS_MIN = 5


class Sample(NamedTuple):
    """The rows behind a mean. AUC has two, the positives and the negatives."""

    #: By row. They add up to 1.
    shares: F64
    influence: F64


class Estimate(NamedTuple):
    value: float
    samples: list[Sample]


def estimates(
    label: Slot, logits: F32, actual: F64, weights: F64
) -> Iterator[tuple[str, Estimate | None]]:
    """Each measure that `eval` gives, if it is defined. `actual` is in the units of the files."""
    wide = logits.astype(np.float64)
    if label.continuous:
        yield "rmse", _root(_mean((unscaled(label, wide[:, 0]) - actual) ** 2, weights))
    elif label.classes:
        right = np.take_along_axis(wide, actual.astype(np.int64)[:, None], axis=1)[:, 0]
        yield "accuracy", _mean((wide.argmax(axis=1) == actual) * 1.0, weights)
        yield "logloss", _mean(np.logaddexp.reduce(wide, axis=1) - right, weights)
    else:
        yield "auc", _auc(logits[:, 0], weights * actual, weights * (1 - actual))
        yield "logloss", _mean(np.logaddexp(0, wide[:, 0]) - actual * wide[:, 0], weights)


def _mean(values: F64, weights: F64) -> Estimate | None:
    if not weights.any() or not np.isfinite(values).all():
        return None
    shares = weights / weights.sum()
    mean = float(shares @ values)
    return Estimate(mean, [Sample(shares, shares * (values - mean))])


def _root(square: Estimate | None) -> Estimate | None:
    if square is None or not square.value:
        return square
    root, (sample,) = math.sqrt(square.value), square.samples
    return Estimate(root, [sample._replace(influence=sample.influence / (2 * root))])


def _auc(logits: F32, positives: F64, negatives: F64) -> Estimate | None:
    if not (positives.any() and negatives.any()) or np.isnan(logits).any():
        return None
    ranks = np.unique(logits, return_inverse=True)[1]

    def below(shares: F64) -> F64:
        """For each row, the share that scores less, and half of that which ties."""
        tied = np.bincount(ranks, shares)
        return np.asarray((tied.cumsum() - tied / 2)[ranks])

    positives, negatives = positives / positives.sum(), negatives / negatives.sum()
    wins, losses = below(negatives), 1 - below(positives)
    auc = float(positives @ wins)
    sides = (positives, wins), (negatives, losses)
    return Estimate(auc, [Sample(shares, shares * (own - auc)) for shares, own in sides])


def interval(first: Estimate, other: Estimate, groups: I64 | None) -> tuple[float, float] | None:
    """For `other` less `first`. `groups` numbers each row's group; without it rows stand alone."""
    errors, units = np.zeros(1), math.inf
    for before, after in zip(first.samples, other.samples, strict=True):
        shares, influence = before.shares, after.influence - before.influence
        if groups is not None:
            shares, influence = (
                np.bincount(groups, own).astype(float) for own in (shares, influence)
            )
        # A few heavy units count for less than their number.
        units = min(units, 1 / float(shares @ shares))
        if round(units, 6) < _UNITS_MIN:
            return None
        # A unit draws the mean towards itself. With equal shares this is the usual n / (n - 1).
        errors = errors + influence / np.sqrt(1 - shares)
    difference, reach = other.value - first.value, _t(units - 1) * math.sqrt(errors @ errors)
    return difference - reach, difference + reach


def _t(freedom: float) -> float:
    """Student's 97.5% point, by Fisher's series, which is within 0.1% from 4 degrees on."""
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
