"""The driver's loop. Workers train on until something is due, and meanwhile it only polls them.

At a pause nothing is in flight, so that is where it evaluates, saves a checkpoint or stops. In sync
mode the model does not depend on where the pauses fall.
"""

import contextlib
import functools
import sys
from collections.abc import Callable

from slotrain.dataset.api.dataset_loader import DatasetLoader
from slotrain.dataset.batch import concatenate
from slotrain.dataset.position import Position
from slotrain.dataset.readers.group import NoRowsError
from slotrain.dataset.survey.leaks import Leak, find_leaks
from slotrain.errors import SlotrainError
from slotrain.pserver.table.records import TableStats
from slotrain.trainer.job.checkpointer import Checkpointer
from slotrain.trainer.job.data import JobData
from slotrain.trainer.job.diagnosis import Finding, diagnose
from slotrain.trainer.job.first_rows import first_batches
from slotrain.trainer.job.interrupts import Interrupts
from slotrain.trainer.job.monitor import Monitor
from slotrain.trainer.job.regrouping import Regrouping
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.job.validation import Validation
from slotrain.trainer.ops.key_groups import compares_rows
from slotrain.trainer.output.run_folder import RunFolder
from slotrain.trainer.runtime.base import Runtime
from slotrain.trainer.worker.process import WorkerProcess

#: Early polls come sooner, so that a short run has a curve too.
_FIRST_POLL_S, _POLL_GROWTH, _POLL_S_MAX = 0.02, 1.5, 0.5


class Driver:
    def __init__(
        self,
        setup: Setup,
        runtime: Runtime,
        data: JobData,
        output: RunFolder,
        monitor: Monitor,
        interrupts: Interrupts,
    ) -> None:
        self.setup, self.data, self.output, self.monitor = setup, data, output, monitor
        self._job, self._runtime, self.interrupts = setup.job, runtime, interrupts
        self._regrouping = Regrouping(setup, runtime, data, monitor)
        self.model = self._regrouping.model
        self.checkpointer = Checkpointer(setup.job.checkpoint, output, self.model, data, monitor)
        self._validation = Validation(setup, self.model, data, monitor)
        self._poll_s = _FIRST_POLL_S
        #: Once the run has finished.
        self.findings: list[Finding] = []

    def run(self, train: Callable[[], None]) -> dict[str, TableStats]:
        """`train` from the newest checkpoint, again after each failure, and save the model."""
        monitor, costs, failed_at = self.monitor, self.monitor.costs, None
        while True:
            try:
                self._runtime.connect()
                with self.interrupts.deferred(), self.checkpointer.stored.attended():
                    self.checkpointer.restore(after_failure=failed_at is not None)
                    if failed_at is not None:
                        costs.recovery_seconds.append(round(monitor.clock() - failed_at, 3))
                        failed_at = None
                    monitor.status.update(checkpoint_step=self.checkpointer.stored.last_step)
                    train()
                    self._finish()
                return self._runtime.parameters.stats()
            except SlotrainError as failure:
                monitor.status.update(state="recovering")
                failed_at = failed_at or monitor.clock()
                costs.rows_reached = max(costs.rows_reached, self._runtime.repair(failure))
                self.model.generation += 1

    def train_epochs(self, epoch_stop: int) -> None:
        """Go on until the epoch of this number would start, or the run ends before that."""
        monitor, train, dataset = self.monitor, self._job.train, self.data.train
        while not self._is_over(epoch_stop):
            start = monitor.state.position
            epoch_steps = -(-dataset.plan().expected_rows() // train.batch_size)
            steps = start.step - start.row // train.batch_size
            steps += (epoch_stop - start.epoch) * epoch_steps
            monitor.expected_steps = min(steps, train.max_steps or steps)
            monitor.tell("training")
            self._train_from(start, epoch_stop)
        monitor.expected_steps = 0

    def _train_from(self, start: Position, epoch_stop: int) -> None:
        """Until the epoch or the run ends, or the workers have regrouped and need new loaders."""
        runtime, state, generation = self._runtime, self.monitor.state, self.model.generation
        loader, has_begun = DatasetLoader(self.data.train), False
        with loader.shards(runtime.workers, self._regrouping.sharding, start) as loaders:
            while (state.position.epoch, self.model.generation) == (start.epoch, generation):
                if self._is_over(epoch_stop):
                    return
                trail, epoch_ended = [state.position], False
                try:
                    if not has_begun:
                        runtime.hand_out(WorkerProcess.begin, loaders)
                        has_begun = True
                    epoch_ended = self._train_until_due(trail)
                except SlotrainError as failure:
                    self._regrouping.regroup(failure, trail)
                    if state.position.step == trail[0].step:
                        return
                if epoch_ended:
                    state.position = loaders[0].end_of_epoch()
                self._at_pause(epoch_ended, epoch_stop)

    def _is_over(self, epoch_stop: int) -> bool:
        position, last = self.monitor.state.position, self._job.train.max_steps
        return (
            position.epoch >= epoch_stop
            or (last is not None and position.step >= last)
            or self._validation.says_stop
        )

    def _train_until_due(self, trail: list[Position]) -> bool:
        """Returns at a pause, and says whether the epoch ran out of rows before it."""
        job, runtime, monitor = self._job, self._runtime, self.monitor
        first = monitor.state.position.step
        periods = filter(None, [job.eval.every_steps, job.checkpoint.every_steps])
        multiples = ((first // period + 1) * period for period in periods)
        stop = min([job.train.max_steps or sys.maxsize, *multiples])
        monitor.start_clock()
        runtime.call(WorkerProcess.train, first, stop, self.model.generation)
        while True:
            polls = runtime.poll(self._poll_s)
            monitor.note(reports := [report for poll in polls for report in poll.reports])
            # So many reach back past the oldest step that may be in flight.
            reported = {*trail[1:], *(report.position for report in reports if report.position)}
            trail[1:] = sorted(reported)[-job.train.max_staleness - 3 * runtime.workers :]
            if not any(poll.training for poll in polls):
                return monitor.state.position.step < stop
            self._poll_s = min(self._poll_s * _POLL_GROWTH, _POLL_S_MAX)
            if (
                self.interrupts.asked
                or self.checkpointer.is_due_by_time()
                or runtime.wants_change()
            ):
                stop = max(runtime.call(WorkerProcess.hold))
                runtime.call(WorkerProcess.pause_at, stop)
            monitor.plot(however_short=False)
            monitor.tell("training")

    def _at_pause(self, epoch_ended: bool, epoch_stop: int) -> None:
        job, checkpointer, step = self._job, self.checkpointer, self.monitor.state.position.step

        def is_multiple(period: int | None) -> bool:
            return period is not None and step % period == 0

        self.monitor.plot()
        self.monitor.tell("training")
        evaluation_due = epoch_ended or is_multiple(job.eval.every_steps)
        is_best = evaluation_due and self._validation.evaluate()
        is_due = is_multiple(job.checkpoint.every_steps) and not checkpointer.stored.waits_for_store
        if is_best or is_due or checkpointer.is_due_by_time():
            checkpointer.save_if_new()
        if self.interrupts.asked:
            checkpointer.save_if_new()
            if not self._is_over(epoch_stop):
                raise checkpointer.interrupted()
        if not self._is_over(epoch_stop) and self._runtime.wants_change():
            self._follow_nodes()

    def _follow_nodes(self) -> None:
        """Servers move by a rollback to this very step. If that cannot be saved, they stay."""
        stored = self.checkpointer.stored
        if eviction := self._runtime.eviction():
            self.checkpointer.save_if_new()
            stored.wait()
            if (stored.last_step or 0) == self.monitor.state.position.step:
                raise eviction
        self._regrouping.regroup(None)

    def _finish(self) -> None:
        monitor = self.monitor
        self._validation.evaluate()
        monitor.tell("saving")
        self.checkpointer.stored.wait()
        step = self._validation.return_to_best(self.checkpointer)
        self.data.record_rejected()
        dense, labels = self.model.dense_state(), self.setup.measuring.labels
        leaks = functools.cache(self._leaks)
        sizes, ranks = self.model.logit_sizes, compares_rows(self.setup.graph) is not None
        self.findings = diagnose(self._job, labels, monitor.state, sizes, leaks, ranks)
        with self.output.new_model() as folder:
            self.model.begin_save(folder, step, dense).finish()
        monitor.tell("saving")

    def _leaks(self) -> list[Leak]:
        # A follow job may have found no partition, or only one without rows.
        with contextlib.suppress(NoRowsError):
            return find_leaks(concatenate([*first_batches(self.data.train)]))
        return []
