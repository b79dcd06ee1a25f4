"""The driver's loop. Workers train in short stretches, between which nothing is in flight.

That is where the driver evaluates, saves a checkpoint or stops. In sync mode the model does not
depend on where the stretches end.
"""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from slotrain.dataset.feed import Feed
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.snapshots.folder import Folder
from slotrain.trainer.job.checkpoints import Checkpoints
from slotrain.trainer.job.crew import Crew
from slotrain.trainer.job.curves import Curves
from slotrain.trainer.job.feeds import Feeds
from slotrain.trainer.job.interrupts import Interrupted, Interrupts
from slotrain.trainer.job.output import MODEL, Output
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.job.spec import Job
from slotrain.trainer.job.state import Effort, RunState
from slotrain.trainer.job.status import Status
from slotrain.trainer.metrics.labels import Report
from slotrain.trainer.metrics.metrics import Metrics
from slotrain.trainer.network import DenseState
from slotrain.trainer.saved import SavedModel, save_model
from slotrain.trainer.worker import Progress

log = logging.getLogger(__name__)

_STRETCH_S = 1.0
_FIRST_STRETCH_STEPS = 16
#: A point of the training curve covers this share of the steps so far, so that files stay small.
_CURVE_SHARE = 0.02


class Training:
    def __init__(
        self,
        job: Job,
        setup: Setup,
        crew: Crew,
        feeds: Feeds,
        output: Output,
        status: Status,
        interrupts: Interrupts,
        effort: Effort,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._job, self._setup, self._crew, self._feeds = job, setup, crew, feeds
        self._output, self._status, self._interrupts = output, status, interrupts
        self.effort, self._clock = effort, clock
        self._is_async = job.train.mode == "async"
        self._checkpoints = Checkpoints(
            output, job.checkpoint.keep, lambda step: status.update(checkpoint_step=step)
        )
        self._curves = Curves(output, job.eval.tensorboard)
        self.state = RunState()
        self._generation = 0
        self._restarts_before = effort.restarts
        self._unplotted: Metrics | None = None
        self._plotted_step = self._saved_step = 0
        self._saved_at = clock()
        self._trained_at: float | None = None
        self._failed_at: float | None = None
        self._steps_per_s = 0.0

    def run(self) -> None:
        """Train from the newest checkpoint to the end, and save the model."""
        try:
            with self._interrupts.deferred():
                self._restore()
                self._train()
                self._finish()
        finally:
            self._checkpoints.wait()
            self._curves.close()

    def prepare_rollback(self, failure: SlotrainError) -> None:
        self._status.update(state="recovering")
        self._failed_at = self._failed_at or self._clock()
        reached = self._crew.repair(failure)
        self.effort.rows_reached = max(self.effort.rows_reached, reached)
        self._generation += 1

    def _restore(self) -> None:
        for folder in self._checkpoints.newest_first():
            try:
                checkpoint = SavedModel(folder)
                dense = self._load(checkpoint)
            except InputError as damage:
                self._checkpoints.discard(folder, damage)
                continue
            assert checkpoint.run is not None
            self.state = RunState.from_json(checkpoint.run)
            self._checkpoints.last_step = self.state.position.step
            break
        else:
            self.state, self._checkpoints.last_step = RunState(), None
            setup, parameters = self._setup, self._crew.parameters
            parameters.clear()
            dense = DenseState({})
            if setup.origin:
                dense = setup.origin.load(setup.description, parameters, self._feeds.train)
        position = self.state.position
        self._install(dense)
        self._crew.parameters.start_at(self._generation, self._setup.first_step + position.step)
        undone = max(self.effort.rows_reached - position.ledger.trained, 0)
        self.effort.replayed += undone
        self.effort.rows_reached = position.ledger.trained
        if position.step or undone or self._generation:
            place = f"the checkpoint of step {position.step:,}" if position.step else "the start"
            log.warning("going on from %s; %s rows are trained again", place, f"{undone:,}")
        if self._failed_at is not None:
            self.effort.recovery_seconds.append(round(self._clock() - self._failed_at, 3))
            self._failed_at = None
        self._curves.restart(self.state.curves)
        self._unplotted, self._saved_at = None, self._clock()
        self._plotted_step = self._saved_step = position.step
        self._tell("training", checkpoint_step=self._checkpoints.last_step)

    def _load(self, model: SavedModel) -> DenseState:
        dense = model.dense_state()
        self._crew.parameters.load(model.tables)
        return dense

    def _install(self, dense: DenseState) -> None:
        weights = self._crew.call_all("restore", dense)[0]
        if self._is_async:
            self._crew.parameters.set_dense(weights)

    def _train(self) -> None:
        feed, crew = self._feeds.train, self._crew
        while not self._is_over():
            shares = feed.shares(self.state.position, crew.workers, whole_steps=self._is_async)
            crew.call("begin", {index: (share,) for index, share in enumerate(shares)})
            epoch = self.state.position.epoch
            while self.state.position.epoch == epoch and not self._is_over():
                self._stretch(feed)
                self._between_stretches(epoch_ended=self.state.position.epoch > epoch)

    def _is_over(self) -> bool:
        train, state = self._job.train, self.state
        stopping = train.early_stopping
        return (
            state.position.epoch >= train.epochs
            or (train.max_steps is not None and state.position.step >= train.max_steps)
            or (stopping is not None and state.evaluations_since_best >= stopping.patience)
        )

    def _stretch(self, feed: Feed) -> None:
        state, workers = self.state, self._crew.workers
        first, stop = state.position.step, self._stretch_end()
        arguments = {}
        for index in range(workers):
            own = range(first + (index - first) % workers, stop, workers)
            arguments[index] = len(own) if self._is_async else stop - first, self._generation
        began = self._clock()
        reports: list[Progress] = self._crew.call("train", arguments)
        now = self._clock()
        for report in reports:
            if report.position and report.position.step > state.position.step:
                state.position = report.position
            self._unplotted = (
                report.metrics.merge(self._unplotted) if self._unplotted else report.metrics
            )
            state.staleness_steps += report.steps
            state.staleness_sum += report.staleness_sum
            state.staleness_max = max(state.staleness_max, report.staleness_max)
        if state.position.step > first:
            self.effort.train_seconds += now - (self._trained_at or began)
            self._trained_at = now
            self._steps_per_s = (state.position.step - first) / max(now - began, 1e-6)
        if state.position.step < stop:
            state.position = feed.end_of_epoch()
        self.effort.rows_reached = state.position.ledger.trained

    def _stretch_end(self) -> int:
        job, step, workers = self._job, self.state.position.step, self._crew.workers
        # Many workers lose more by meeting. Early stretches are short, for the curve's sake.
        steps = self._steps_per_s * _STRETCH_S * max(1, workers / 8) or math.inf
        least = workers if self._is_async else 1
        steps = max(least, int(min(steps, max(_FIRST_STRETCH_STEPS * least, step // 2))))
        ends = [step + steps - steps % least, job.train.max_steps]
        for period in job.eval.every_steps, job.checkpoint.every_steps:
            ends.append(period and (step // period + 1) * period)
        return min(filter(None, ends))

    def _between_stretches(self, epoch_ended: bool) -> None:
        job, state = self._job, self.state
        step = state.position.step

        def is_multiple(period: int | None) -> bool:
            return period is not None and step % period == 0

        evaluation_due = epoch_ended or is_multiple(job.eval.every_steps)
        minutes = job.checkpoint.every_minutes or math.inf
        checkpoint_due = (
            self._interrupts.asked
            or (is_multiple(job.checkpoint.every_steps) and step > self._saved_step)
            or self._clock() - self._saved_at >= 60 * minutes
        )
        if evaluation_due or checkpoint_due or step - self._plotted_step >= _CURVE_SHARE * step:
            self._plot()
        self._tell("training")
        if (evaluation_due and self._evaluate() and state.best_step == step) or checkpoint_due:
            self._checkpoint()
        if self._interrupts.asked and not self._is_over():
            self._checkpoints.wait()
            saved = self._checkpoints.last_step
            kept = "nothing is saved" if saved is None else f"step {saved:,} is saved"
            raise Interrupted(f"stopped at step {step:,}; {kept}, and the same command goes on")

    def _plot(self) -> None:
        if self._unplotted is not None and self._unplotted.rows:
            self._record("train", self._unplotted.report())
        self._unplotted, self._plotted_step = None, self.state.position.step

    def _record(self, split: str, report: Report) -> None:
        position = self.state.position
        record = {
            "split": split,
            "step": position.step,
            "epoch": position.epoch + bool(position.row),
        }
        record |= {"seconds": round(self.effort.train_seconds, 3), **report}
        self.state.curves.append(record)
        self._status.update(**{split: report})
        try:
            self._curves.add(record)
        except SlotrainError as error:  # The next record writes the file whole again.
            log.warning("%s", error)

    def _evaluate(self) -> bool:
        """Whether there was anything new to evaluate."""
        feed, crew, state = self._feeds.valid, self._crew, self.state
        if feed is None or state.valid_step == state.position.step:
            return False
        self._tell("evaluating")
        # Every worker scores with the model as it would be saved, running statistics included.
        if crew.workers > 1 or self._is_async:
            crew.call_all("restore", DenseState(self._dense_state().parameters))
        shares = feed.shares(feed.start(), crew.workers, whole_steps=True)
        measuring = self._setup.measuring
        parts = crew.call("evaluate", {i: (share, measuring) for i, share in enumerate(shares)})
        report = functools.reduce(Metrics.merge, parts).report()
        state.note_evaluation(report, self._job.train.early_stopping)
        self._record("valid", report)
        return True

    def _dense_state(self) -> DenseState:
        weights = self._crew.parameters.get_dense() if self._is_async else None
        state: DenseState = self._crew.call("dense_state", {0: (weights,)})[0]
        return state

    def _save(self, folder: Folder, step: int, run: dict[str, Any] | None) -> None:
        steps, description = self._setup.first_step + step, self._setup.description
        save_model(folder, description, steps, self._dense_state(), self._crew.parameters, run)

    def _checkpoint(self) -> None:
        state, step = self.state, self.state.position.step
        self._tell("saving")

        def write(folder: Folder) -> None:
            self._feeds.record_rejected(self._output)
            self._save(folder, step, state.to_json())

        self._checkpoints.save(step, write, pinned=state.best_step)
        self._saved_step, self._saved_at = step, self._clock()

    def _finish(self) -> None:
        state = self.state
        self._plot()
        self._evaluate()
        self._tell("saving")
        self._checkpoints.wait()
        step = state.position.step
        if state.best_step is not None and state.best_step != step:
            log.info("keeping the best model, that of step %s", f"{state.best_step:,}")
            step = state.best_step
            self._install(self._load(SavedModel(self._checkpoints.folder_of(step))))
        self._feeds.record_rejected(self._output)
        self._save(self._output.folder.follow(MODEL), step, None)
        self._tell("saving")

    def _tell(self, activity: str, **fields: Any) -> None:
        train, position = self._job.train, self.state.position
        self.effort.restarts = self._restarts_before + self._crew.restarts
        steps = train.epochs * -(-self._feeds.train.expected_rows() // train.batch_size)
        steps = steps if train.max_steps is None else min(steps, train.max_steps)
        self._status.update(
            state=activity,
            step=position.step,
            expected_steps=position.step if self._is_over() else max(steps, position.step),
            rows_trained=position.ledger.trained,
            **dataclasses.asdict(self.effort),
            **fields,
        )
