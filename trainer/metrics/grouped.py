"""Measures of the order within each group of rows: GAUC, NDCG and recall."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, F64
from slotrain.trainer.metrics.labels import Report


class Ranked:
    """The rows that have any weight, by group and then by rising score."""

    def __init__(self, groups: NDArray[Any], logits: F32, labels: F32, weights: F32) -> None:
        numbers = np.unique(groups, return_inverse=True)[1]
        self._is_ordered = not np.isnan(logits).any()
        #: By group, with its rows of weight 0.
        self._rows = np.bincount(numbers)
        order = np.lexsort((logits, numbers))
        order = order[weights[order] > 0]
        self._groups, logits = numbers[order], logits[order]
        self._labels, self._weights = labels[order].astype(np.float64), weights[order]
        # A run is the rows of one group with one score, which tie.
        self._opens_run = np.ones(len(order), bool)
        self._opens_run[1:] = (np.diff(self._groups) != 0) | (logits[1:] != logits[:-1])
        self._runs = self._opens_run.cumsum() - 1

    def auc(self, rows: int) -> Report:
        """The groups' AUCs, averaged by impressions. One with a single class has none.

        The coverage is the share of `rows` in the others.
        """
        positives = self._weights * self._labels
        negatives = self._weights - positives
        run_positives, run_negatives = (np.bincount(self._runs, w) for w in (positives, negatives))
        group_positives, group_negatives = self._by_group(positives), self._by_group(negatives)
        of_run = self._groups[self._opens_run]
        in_earlier_groups = (group_negatives.cumsum() - group_negatives)[of_run]
        beaten = run_negatives.cumsum() - run_negatives / 2 - in_earlier_groups
        wins = np.bincount(of_run, run_positives * beaten, len(self._rows))

        pairs = group_positives * group_negatives
        covered = pairs > 0
        if not covered.any() or not self._is_ordered:
            return {"gauc": None, "gauc_coverage": 0.0}
        impressions = (group_positives + group_negatives)[covered]
        return {
            "gauc": float(np.average(wins[covered] / pairs[covered], weights=impressions)),
            "gauc_coverage": float(self._rows[covered].sum() / rows),
        }

    def at_top(self, cuts: Sequence[int]) -> Report:
        """NDCG and recall, over the groups with a positive. Each weighs as its mean positive.

        Rows that tie share their labels, which gives the mean over all their orders.
        """
        labels, groups = self._labels, self._groups
        relevant = self._by_group(labels)
        covered = relevant > 0
        if not covered.any() or not self._is_ordered:
            return {f"{name}@{k}": None for k in cuts for name in ("ndcg", "recall")}
        weights = self._by_group(labels * self._weights)[covered] / relevant[covered]
        gains = (np.bincount(self._runs, labels) / np.bincount(self._runs))[self._runs]
        ranks = np.bincount(groups).cumsum()[groups] - np.arange(len(groups))
        # Only the positives need sorting for the ideal order, and they fill each group's top.
        positive = np.flatnonzero(labels)
        ideal = np.zeros(len(labels))
        ideal[ranks <= np.bincount(groups[positive], minlength=len(relevant))[groups]] = labels[
            positive[np.lexsort((labels[positive], groups[positive]))]
        ]

        def mean(parts: F64, wholes: F64) -> float:
            return float(
                np.average(self._by_group(parts)[covered] / wholes[covered], None, weights)
            )

        report: Report = {}
        for k in cuts:
            discounts = (ranks <= k) / np.log2(ranks + 1)
            report[f"ndcg@{k}"] = mean(gains * discounts, self._by_group(ideal * discounts))
            report[f"recall@{k}"] = mean(gains * (ranks <= k), relevant)
        return report

    def _by_group(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(self._groups, values, len(self._rows))
