"""The intervals of `compare`: against the textbooks, and against the truth in simulations."""

import math
from statistics import NormalDist

import numpy as np
import pytest

from slotrain.dataset import Slot
from slotrain.trainer.metrics.paired import estimates, interval

CLICK = Slot("click", "label")
TRIALS = 1500
#: Three and a half standard errors of a share of 95% among the trials.
LUCK = 3.5 * math.sqrt(0.95 * 0.05 / TRIALS)


def measured(logits, labels, weights=None, label=CLICK):
    weights = np.ones(len(labels)) if weights is None else weights
    logits = np.asarray(logits, np.float32).reshape(len(labels), -1)
    return dict(estimates(label, logits, np.asarray(labels, float), weights))


def test_it_is_delongs_interval_and_the_paired_t_interval():
    random = np.random.default_rng(0)
    labels = np.arange(51) < 21
    old, new = np.round(labels + random.normal(size=(2, 51)), 1)  # with ties
    wins = [(np.sign(own[labels, None] - own[~labels]) + 1) / 2 for own in (old, new)]
    gain = wins[1] - wins[0]
    error = math.sqrt(gain.mean(1).var(ddof=1) / 21 + gain.mean(0).var(ddof=1) / 30)
    before, after = measured(old, labels), measured(new, labels)
    assert [before["auc"].value, after["auc"].value] == pytest.approx([w.mean() for w in wins])
    expected = gain.mean() + np.array([-1, 1]) * 2.085963 * error  # Student's t, 20 degrees
    assert interval(before["auc"], after["auc"], None) == pytest.approx(expected)

    gain = np.logaddexp(0, new) - labels * new - (np.logaddexp(0, old) - labels * old)
    expected = gain.mean() + np.array([-1, 1]) * 2.008559 * gain.std(ddof=1) / math.sqrt(51)
    assert interval(before["logloss"], after["logloss"], None) == pytest.approx(expected, 1e-5)


def test_a_weight_counts_as_a_group_of_copies_does():
    random = np.random.default_rng(1)
    labels, counts = random.random(200) < 0.4, random.integers(0, 4, 200)
    logits, copies = labels + random.normal(size=(2, 200)), np.repeat(np.arange(200), counts)
    weighted = [measured(own, labels, counts * 1.0) for own in logits]
    copied = [measured(own[copies], labels[copies]) for own in logits]
    for name in "auc", "logloss":
        assert weighted[0][name].value == pytest.approx(copied[0][name].value)
        assert interval(*(own[name] for own in weighted), None) == pytest.approx(
            interval(*(own[name] for own in copied), copies)
        )


def test_what_is_undefined_is_none():
    assert measured([1, 2], [1, 1])["auc"] is None
    assert measured([1, 2], [0, 1], np.zeros(2)) == {"auc": None, "logloss": None}
    with np.errstate(invalid="ignore"):
        assert measured([1, np.nan], [0, 1]) == {"auc": None, "logloss": None}
    rare, even = (measured(np.arange(100), np.arange(100) < n)["auc"] for n in (4, 5))
    assert interval(rare, rare, None) is None
    assert interval(even, even, None) == (0, 0)
    assert interval(even, even, np.arange(100) % 4) is None


#: Each model's logit is -1 for a negative and higher by this for a positive, with a noise of 1.
GAPS = 1.0, 1.1


def clicks(random, users, rows_each, spread):
    """Two correlated models, whose gaps differ from user to user by `spread`."""
    user = np.repeat(np.arange(users), random.integers(1, 2 * rows_each, users))
    labels = random.random(len(user)) < random.uniform(0.1, 0.5, users)[user]
    noise = 0.9 * random.normal(size=len(user)) + math.sqrt(0.19) * random.normal(
        size=(2, len(user))
    )
    gaps = np.array(GAPS)[:, None] + spread * random.normal(size=(2, users))[:, user]
    return labels * gaps - 1 + noise, labels, user


def truths(spread):
    """The differences over all users, in closed form and by quadrature."""
    points, shares = np.polynomial.hermite_e.hermegauss(60)
    aucs = [NormalDist().cdf(gap / math.sqrt(2 + spread**2)) for gap in GAPS]
    logits = [gap - 1 + math.hypot(1, spread) * points for gap in GAPS]
    losses = [0.3 * np.average(np.logaddexp(0, -own), weights=shares) for own in logits]
    return {"auc": aucs[1] - aucs[0], "logloss": losses[1] - losses[0]}


def coverage(users, rows_each=1, spread=0.0, weighted=False, grouped=False):
    random, truth = np.random.default_rng(0), truths(spread)
    hits = dict.fromkeys(truth, 0)
    for _ in range(TRIALS):
        logits, labels, user = clicks(random, users, rows_each, spread)
        weights = random.exponential(size=len(labels)) if weighted else None
        before, after = (measured(own, labels, weights) for own in logits)
        for name in truth:
            low, high = interval(before[name], after[name], user if grouped else None)
            hits[name] += low <= truth[name] <= high
    return [count / TRIALS for count in hits.values()]


@pytest.mark.parametrize(
    "case",
    [
        {"users": 1000},
        {"users": 100},
        {"users": 1000, "weighted": True},
        {"users": 150, "rows_each": 12, "spread": 0.6, "grouped": True},
        {"users": 20, "rows_each": 40, "spread": 0.6, "grouped": True},
        {"users": 150, "rows_each": 12, "grouped": True},
    ],
    ids=str,
)
def test_the_interval_covers_the_truth_as_often_as_it_says(case):
    assert coverage(**case) == pytest.approx([0.95, 0.95], abs=LUCK)


def test_without_their_groups_correlated_rows_give_too_narrow_an_interval():
    assert max(coverage(users=20, rows_each=40, spread=0.6)) < 0.8


def test_the_intervals_of_rmse_and_accuracy_cover_the_truth():
    random, hits = np.random.default_rng(0), np.zeros(2)
    number, kind = Slot("n", "label", continuous=True), Slot("k", "label", classes=2)
    gain = NormalDist().cdf(1 / 1.2) - NormalDist().cdf(1)
    for _ in range(TRIALS):
        noise = np.array([[1], [1.2]]) * (
            0.8 * random.normal(size=500) + 0.6 * random.normal(size=(2, 500))
        )
        errors = [measured(own, np.zeros(500), label=number)["rmse"] for own in noise]
        pairs = [np.c_[np.zeros(500), 1 + own] for own in noise]
        rights = [measured(own, np.ones(500), label=kind)["accuracy"] for own in pairs]
        found = np.array([interval(*errors, None), interval(*rights, None)])
        hits += (found[:, 0] <= [0.2, gain]) & (found[:, 1] >= [0.2, gain])
    assert hits / TRIALS == pytest.approx([0.95, 0.95], abs=LUCK)
