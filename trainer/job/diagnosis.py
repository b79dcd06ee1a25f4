"""What is wrong with a run that has finished, in plain sentences. A healthy one gets none."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from slotrain.dataset.slots import Slot
from slotrain.dataset.survey.leaks import Leak
from slotrain.trainer.config.spec import Job
from slotrain.trainer.metrics.labels import Baseline, Report
from slotrain.trainer.output.state import RunState

#: From the first, a slot that explains it is a likely leak. The second is suspect by itself.
_GOOD, _TOO_GOOD = 0.95, 0.999
#: With fewer rows of a class, a perfect score or a calibration that is off may be luck.
_ROWS_MIN = 20
_AUC_OF_CHANCE = 0.51
_CALIBRATION_MAX = 1.25
#: How far validation must fall from its best, and training lead it: in AUC, or a loss's share.
_FALL, _GAP = 0.01, 0.02
#: A typical logit of this size is a probability of exactly 0 or 1.
_SATURATED = 100.0


class Finding(NamedTuple):
    kind: str
    message: str


def diagnose(
    job: Job,
    labels: Sequence[Slot],
    state: RunState,
    logit_sizes: Mapping[str, float],
    leaks: Callable[[], list[Leak]],
    ranks: bool = False,
) -> list[Finding]:
    """`leaks` reads rows, so it is called only for a label that does very well.

    A model that `ranks` rows against each other needs no negatives, and its scores are no rates.
    """
    findings: dict[Finding, None] = {}
    for label in labels:
        own = _LabelDiagnosis(job, label, state, ranks)
        # Each of these makes the later ones meaningless.
        causes = own.unusable_data(), own.divergence(logit_sizes), own.leak(leaks), own.weakness()
        findings |= dict.fromkeys(next(filter(None, map(list, causes)), ()))
    return list(findings)


class _LabelDiagnosis:
    def __init__(self, job: Job, label: Slot, state: RunState, ranks: bool) -> None:
        self._job, self._label, self._name, self._ranks = job, label, label.name, ranks
        self._is_binary = not (label.classes or label.continuous)
        self._loss = "rmse" if label.continuous else "logloss"
        kept = [p for p in state.curves if p["step"] <= (state.best_step or state.position.step)]
        self._train, self._evaluations = (
            [self._own(point) for point in kept if point["split"] == split]
            for split in ("train", "valid")
        )
        valid = state.best or state.valid
        self._valid = self._own(valid) if valid and valid["rows"] else None
        baseline = state.baselines.get(label.name)
        self._baseline = Baseline(*baseline) if baseline and self._valid else None

    def _own(self, report: Report) -> Report:
        return {**report, **report.get("labels", {}).get(self._name, {})}

    def unusable_data(self) -> Iterator[Finding]:
        train, valid, name = self._train, self._valid, self._name
        if train and all(point[self._loss] is None for point in train):
            yield Finding("zero_weights", "every training row has weight 0, so nothing was learnt")
        elif train and self._is_binary and _has_one_class(train) and not self._has_only_clicks():
            yield Finding(
                "one_class",
                f"the label {name} never varied in training; check its slot and `positive`",
            )
        elif valid and self._is_binary and valid["auc"] is None and valid["logloss"] is not None:
            share = isinstance(self._job.data.valid, float) and self._job.data.hold_out == "last"
            remedy = "check data.valid, or validate on more rows"
            if share:
                remedy = "if the files are sorted by it, set data.hold_out: random"
            yield Finding(
                "one_class",
                f"the validation rows have one class of {name}, so they give no AUC; {remedy}",
            )
        elif valid and valid[self._loss] is None and self._job.data.layout.weight:
            yield Finding(
                "zero_weights", "every validation row has weight 0, so nothing was measured"
            )

    def _has_only_clicks(self) -> bool:
        return self._ranks and all(point["calibration"] is not None for point in self._train)

    def divergence(self, logit_sizes: Mapping[str, float]) -> Iterator[Finding]:
        size = logit_sizes.get(self._name, 0.0)
        if size > _SATURATED and not self._label.continuous:
            yield Finding(
                "diverged",
                f"most scores of {self._name} are exactly 0 or 1, with logits near {size:.3g}."
                " Lower the learning rates, or give large dense slots a transform",
            )

    def leak(self, leaks: Callable[[], list[Leak]]) -> Iterator[Finding]:
        if self._valid:
            split, skill = "validation", self._skill(self._valid)
        else:
            # Only in the first epoch is each row scored before it has been trained on.
            unseen = _last_third([point for point in self._train if point["epoch"] <= 1])
            split, skill = "training", _mean(unseen, "accuracy" if self._label.classes else "auc")
        if skill is None or skill < _GOOD:
            return
        measure = "AUC" if self._is_binary else "accuracy" if self._label.classes else "R²"
        said = f"a likely leak: {split} {measure} of {self._name} is {skill:.4f}"
        remedy = "Give `kind: skip` to any slot that is known only after the event"
        if suspects := [leak for leak in leaks() if leak.label == self._name]:
            yield Finding("leak", f"{said}, and {suspects[0]}. {remedy}")
        elif skill >= _TOO_GOOD and self._rarer_rows() >= _ROWS_MIN:
            yield Finding("leak", f"{said}. {remedy}, and look for rows that are repeated")

    def weakness(self) -> Iterator[Finding]:
        overfitting = list(self._overfitting())
        yield from overfitting
        if no_skill := list(self._no_skill()):
            yield from no_skill
        elif self._is_binary and not overfitting and not self._ranks:
            yield from self._calibration()

    def _no_skill(self) -> Iterator[Finding]:
        said = f"the model is no better than the base rate of {self._name}"
        remedy = "Check the label and the slots, or train for more steps at another learning rate"
        if self._valid and self._baseline:
            loss, constant, auc = (
                self._valid[self._loss],
                self._baseline.loss,
                self._valid.get("auc"),
            )
            ranks = auc is not None and auc > max(_AUC_OF_CHANCE, 0.5 + 2 * self._auc_error())
            if loss is not None and loss >= constant and not ranks:
                yield Finding(
                    "base_rate",
                    f"{said}: its validation {self._loss} is {loss:.4f}, and a constant score has"
                    f" {constant:.4f}. {remedy}",
                )
        elif not self._valid:
            auc = _mean(_last_third(self._train), "auc")
            if auc is not None and auc < _AUC_OF_CHANCE:
                yield Finding("base_rate", f"{said}: training ended at AUC {auc:.4f}. {remedy}")

    def _overfitting(self) -> Iterator[Finding]:
        measure = "auc" if self._is_binary else self._loss
        values = [point[measure] for point in self._evaluations if point[measure] is not None]
        # Later partitions differ from the validation files for reasons of their own.
        if len(values) < 2 or not self._train or self._job.follow:
            return
        last_epoch = [point for point in self._train if point["epoch"] == self._train[-1]["epoch"]]
        if (trained := _mean(last_epoch, measure)) is None:
            return
        best, last = (max if self._is_binary else min)(values), values[-1]
        unit, noise = (1.0, self._auc_error()) if self._is_binary else (-last, 0.0)
        if unit and (best - last) / unit > max(_FALL, noise) and (trained - last) / unit > _GAP:
            name = "AUC" if self._is_binary else measure
            yield Finding(
                "overfitting",
                f"overfitting: training {name} of {self._name} reached {trained:.3f}, while"
                f" validation went from {best:.3f} to {last:.3f}. Lower train.epochs, or set"
                " train.early_stopping",
            )

    def _calibration(self) -> Iterator[Finding]:
        if not self._valid or not self._baseline or (rows := self._rarer_rows()) < _ROWS_MIN:
            return
        ratio, loss = self._valid["calibration"], self._valid["logloss"]
        noise = 3 / math.sqrt(rows)
        if not ratio or abs(math.log(ratio)) > max(math.log(_CALIBRATION_MAX), noise):
            yield Finding(
                "calibration",
                f"bad calibration: the scores of {self._name} add up to {ratio or 0:.2f} times its"
                " positives in validation. Train for more steps, or if the training files were"
                " thinned, set data.negative_rate",
            )
        elif loss > self._baseline.loss * (1 + _GAP):
            yield Finding(
                "calibration",
                f"bad calibration: the scores of {self._name} are too sure of themselves, with a"
                f" validation logloss of {loss:.4f} where a constant has {self._baseline.loss:.4f}."
                " Lower train.epochs or the learning rates",
            )

    def _skill(self, report: Report) -> float | None:
        """1 for a perfect model."""
        if not self._label.continuous:
            return report.get("auc", report.get("accuracy"))
        if not self._baseline or not self._baseline.loss or report["rmse"] is None:
            return None
        return float(1 - (report["rmse"] / self._baseline.loss) ** 2)

    def _rarer_rows(self) -> float:
        """The measured rows that are not of the commonest class."""
        if not self._valid or not self._baseline:
            return sum(point["rows"] for point in _last_third(self._train)) / 2
        return float(self._valid["rows"] * self._baseline.rarer_share)

    def _auc_error(self) -> float:
        """The standard error of an AUC near 0.5, which is also about its largest."""
        return 1 / math.sqrt(12 * max(self._rarer_rows(), 1) * 0.75)


def _has_one_class(points: Sequence[Report]) -> bool:
    """Sorted rows give no AUC at any one point either, but then only some have a positive."""
    weighed = [point for point in points if point["logloss"] is not None]
    kinds = {point["calibration"] is None for point in weighed}
    return len(kinds) == 1 and all(point["auc"] is None for point in weighed)


def _last_third(points: Sequence[Report]) -> list[Report]:
    return [point for point in points if 3 * point["step"] > 2 * points[-1]["step"]]


def _mean(points: Sequence[Report], measure: str) -> float | None:
    known = [point for point in points if point.get(measure) is not None]
    rows = sum(point["rows"] for point in known)
    return sum(point[measure] * point["rows"] for point in known) / rows if rows else None
