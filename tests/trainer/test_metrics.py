import itertools
import pickle

import numpy as np
import pytest

from slotrain import InputError
from slotrain.dataset.batch import Batch, offsets_of
from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer.metrics.metrics import Measuring, Metrics

CLICK = Slot("click", "label")


def exact_auc(labels, logits, weights):
    """By its definition: the weighted share of pairs that are in order, with ties as half."""
    positive, negative = labels == 1, labels == 0
    order = np.sign(logits[positive, None] - logits[negative])
    pairs = weights[positive].sum() * weights[negative].sum()
    return (weights[positive] @ (order + 1) @ weights[negative]) / 2 / pairs


def batch_of(labels, weights=None, slots=(CLICK,), users=None):
    """A user below 0 is missing."""
    labels = np.array(labels, np.float32).reshape(-1, len(slots))
    users = np.zeros(len(labels), int) if users is None else users
    return Batch(
        Layout([*slots, Slot("user", "sparse"), Slot("name", "id"), Slot("weight", "weight")]),
        users[users >= 0].astype(np.uint64),
        offsets_of(users >= 0),
        np.zeros((len(labels), 0), np.float32),
        labels,
        None if weights is None else np.array(weights, np.float32),
        {"name": np.where(users < 0, "", users.astype(str)).astype(object)},
    )


def measure(batch, logits, **options):
    if not isinstance(logits, dict):
        logits = {"click": np.array(logits, np.float32)[:, None]}
    metrics = Metrics(Measuring.of(batch.layout, logits, **options))
    metrics.add(batch, logits)
    return metrics


def clicks(rows=3000, seed=0):
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < 0.2).astype(float)
    logits = (labels + random.normal(size=rows)).astype(np.float32)
    return labels, logits, random.integers(0, 9, rows) / 4, random.integers(-20, 400, rows)


@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 1), (-12, 1), (-7, 0.002), (-40, 3), (30, 2), (0, 200), (1, 0)]
)
def test_auc_is_exact_to_1e_4_wherever_the_scores_lie(centre, spread):
    labels, logits, weights, _ = clicks()
    logits = logits * spread + centre
    auc = measure(batch_of(labels, weights), logits).report()["auc"]
    assert auc == pytest.approx(exact_auc(labels, logits, weights), abs=1e-4)


def test_logloss_and_calibration():
    labels, logits, weights, _ = clicks()
    report = measure(batch_of(labels, weights), logits).report()
    chances = 1 / (1 + np.exp(-logits.astype(float)))
    losses = -np.log(np.where(labels, chances, 1 - chances))
    assert report["rows"] == len(labels)
    assert report["logloss"] == pytest.approx(np.average(losses, weights=weights))
    assert report["calibration"] == pytest.approx(chances @ weights / (labels @ weights))


@pytest.mark.parametrize(
    ("labels", "weights", "logits", "undefined"),
    [
        ([1, 1], None, [0, 1], {"auc"}),
        ([0, 0], None, [0, 1], {"auc", "calibration"}),
        ([0, 1], [1, 0], [0, 1], {"auc", "calibration"}),
        ([], None, [], {"auc", "calibration", "logloss"}),
        ([0, 1], None, [0, np.nan], {"auc", "calibration", "logloss"}),
    ],
)
def test_what_is_undefined_is_none(labels, weights, logits, undefined):
    report = measure(batch_of(labels, weights), logits, group_by="user").report()
    if "calibration" in undefined:
        undefined = undefined | {"ndcg@10", "recall@10"}
    assert {name for name, value in report.items() if value is None} == undefined | {"gauc"}


def test_workers_merge_to_the_whole():
    labels, logits, weights, users = clicks()
    batch = batch_of(labels, weights, users=users)
    parts = [
        measure(batch.slice(start, stop), logits[start:stop], group_by="user")
        for start, stop in [(0, 0), (0, 1), (1, 1700), (1700, 3000)]
    ]
    for part in parts[1:]:
        parts[0].merge(pickle.loads(pickle.dumps(part)))
    assert parts[0].report() == pytest.approx(measure(batch, logits, group_by="user").report())


@pytest.mark.parametrize("group_by", ["user", "name"])
def test_gauc_weighs_groups_by_impressions(group_by):
    labels, logits, weights, users = clicks()
    logits = logits.round(1)
    report = measure(batch_of(labels, weights, users=users), logits, group_by=group_by).report()
    groups = [users == user for user in range(400)]
    groups = [rows for rows in groups if len(set(labels[rows & (weights > 0)])) == 2]
    aucs = [exact_auc(labels[rows], logits[rows], weights[rows]) for rows in groups]
    impressions = [weights[rows].sum() for rows in groups]
    assert report["gauc"] == pytest.approx(np.average(aucs, weights=impressions))
    assert report["gauc_coverage"] == pytest.approx(np.sum(groups) / len(labels))
    assert 0.5 < report["gauc_coverage"] < 0.9


def at_top(labels, logits, k):
    """One group's NDCG and recall by their definitions, over every order that breaks its ties."""
    discounts, found = 1 / np.log2(np.arange(len(labels))[:k] + 2), []
    for order in map(list, itertools.permutations(range(len(labels)))):
        if (np.diff(logits[order]) <= 0).all():
            top, ideal = labels[order][:k], np.sort(labels)[::-1][:k]
            found.append([top @ discounts / (ideal @ discounts), top.sum() / labels.sum()])
    return np.mean(found, axis=0)


@pytest.mark.parametrize(("group_by", "grades"), [("user", 1), ("name", 4)])
def test_ndcg_and_recall_are_the_mean_over_the_orders_of_ties(group_by, grades):
    labels, logits, weights, _ = clicks(600)
    random = np.random.default_rng(1)
    users = random.permutation(np.repeat(np.arange(-10, 190), np.tile([1, 2, 3, 4, 5], 40)))
    labels, logits = labels * random.integers(1, grades + 1, 600) / grades, logits.round()
    batch, cuts = batch_of(labels, weights, users=users), (1, 3, 2**31 - 1)
    report = measure(batch, logits, group_by=group_by, at_k=cuts).report()
    groups = [(users == user) & (weights > 0) for user in range(190)]
    groups = [rows for rows in groups if labels[rows].any()]
    shares = [np.average(weights[rows], weights=labels[rows]) for rows in groups]
    for k in cuts:
        expected = np.average([at_top(labels[r], logits[r], k) for r in groups], 0, shares)
        assert [report[f"ndcg@{k}"], report[f"recall@{k}"]] == pytest.approx(expected)


@pytest.mark.parametrize("place", [0, 39])
def test_a_constant_score_gains_nothing_from_the_order_of_the_rows(place):
    report = measure(batch_of(np.arange(40) == place), np.zeros(40), group_by="user").report()
    assert report["recall@10"] == pytest.approx(10 / 40)


def test_an_unknown_group_names_the_nearest():
    with pytest.raises(InputError, match="did you mean user"):
        measure(batch_of([1]), [0], group_by="users")


def test_a_thinned_negative_stands_for_many():
    labels, logits, _, _ = clicks()
    thinned = measure(batch_of(labels), logits, negative_weight=10).report()
    assert thinned == measure(batch_of(labels, 10 - 9 * labels), logits).report()


def test_each_label_has_the_measures_of_its_kind():
    slots = CLICK, Slot("kind", "label", classes=3), Slot("price", "label", continuous=True)
    batch = batch_of([[1, 2, 10], [0, 0, 2]], [1, 3], slots)
    chances = [[0.25, 0.25, 0.5], [0.125, 0.75, 0.125]]
    logits = {"click": [[1], [0]], "kind": np.log(chances), "price": [[6], [4]]}
    report = measure(batch, {name: np.float32(value) for name, value in logits.items()}).report()
    assert report["auc"] == report["labels"]["click"]["auc"] == 1
    assert report["labels"]["kind"] == pytest.approx({"accuracy": 0.25, "logloss": 2.5 * np.log(2)})
    assert report["labels"]["price"] == pytest.approx({"rmse": 7**0.5, "calibration": 18 / 16})
