"""GAUC: the AUC within each group of rows, averaged by the groups' impressions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32
from slotrain.trainer.metrics.labels import Report


def grouped_auc(groups: NDArray[Any], logits: F32, labels: F32, weights: F32, rows: int) -> Report:
    """A group with one class has no AUC. The coverage is the share of `rows` in the others."""
    numbers = np.unique(groups, return_inverse=True)[1]
    order = np.lexsort((logits, numbers))
    numbers, logits = numbers[order], logits[order]
    positives = (weights.astype(np.float64) * labels)[order]
    negatives = weights[order] - positives

    # A run is the rows of one group with one score, which tie.
    opens_run = np.ones(len(order), bool)
    opens_run[1:] = (numbers[1:] != numbers[:-1]) | (logits[1:] != logits[:-1])
    runs = opens_run.cumsum() - 1
    run_positives, run_negatives = np.bincount(runs, positives), np.bincount(runs, negatives)
    group_positives, group_negatives = (np.bincount(numbers, w) for w in (positives, negatives))
    in_earlier_groups = (group_negatives.cumsum() - group_negatives)[numbers[opens_run]]
    beaten = run_negatives.cumsum() - run_negatives / 2 - in_earlier_groups
    wins = np.bincount(numbers[opens_run], run_positives * beaten)

    pairs = group_positives * group_negatives
    covered = pairs > 0
    if not covered.any() or np.isnan(logits).any():
        return {"gauc": None, "gauc_coverage": 0.0}
    impressions = (group_positives + group_negatives)[covered]
    return {
        "gauc": float(np.average(wins[covered] / pairs[covered], weights=impressions)),
        "gauc_coverage": float(np.bincount(numbers)[covered].sum() / rows),
    }
