"""The one way in which workers change processes: when one is lost, and when nodes come or go.

All stop, and the driver takes the dense state from a survivor. The processes that are ready share
the workers anew, and finish the steps that only some servers have applied. The tables stay.
"""

import logging
from collections.abc import Sequence

from slotrain.dataset.api.dataset_loader import DatasetLoader
from slotrain.dataset.epoch.split import Sharding
from slotrain.dataset.position import Position
from slotrain.errors import SlotrainError
from slotrain.pserver.faults import AbortedError
from slotrain.trainer.job.data import JobData
from slotrain.trainer.job.live_model import LiveModel
from slotrain.trainer.job.monitor import Monitor
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.network.network import DenseState
from slotrain.trainer.runtime.base import Runtime
from slotrain.trainer.worker.process import Salvage, WorkerProcess

log = logging.getLogger(__name__)

_ATTEMPTS = 4


class Regrouping:
    def __init__(self, setup: Setup, runtime: Runtime, data: JobData, monitor: Monitor) -> None:
        self._setup, self._runtime, self._data, self._monitor = setup, runtime, data, monitor
        self._is_sync = setup.job.train.mode == "sync"
        self.sharding: Sharding = "even_parts" if self._is_sync else "whole_steps"
        self.model = LiveModel(setup, runtime, self.regroup)

    def regroup(self, failure: SlotrainError | None, trail: Sequence[Position] = ()) -> None:
        """Ends at a pause, or raises a failure that needs a rollback.

        Amid training, `trail` has the last pause and the latest positions that workers reported.
        """
        monitor, began = self._monitor, self._monitor.clock()
        paused, *reported = trail or [monitor.state.position]
        survivors = self._runtime.halt(failure)
        monitor.status.update(state="recovering")
        monitor.note([report for one in survivors for report in one.reports])
        if reason := self._obstacle(survivors, amid_steps=bool(trail)):
            raise _beyond_mending(reason, failure)
        # Of equal steps the pause comes first, since it may be in the next epoch.
        known = [paused, *(one.position for one in survivors if one.position)]
        known += [] if self._is_sync else reported
        for _ in range(_ATTEMPTS):
            try:
                redone = self._go_on(failure, survivors, known)
                break
            except SlotrainError as again:
                self._runtime.halt(failure := again)
        else:
            raise _beyond_mending(f"{_ATTEMPTS} attempts to go on have failed", failure)
        log.log(
            logging.WARNING if failure else logging.INFO,
            "going on from step %s with %s, after %.1f s; steps done again: %d",
            f"{monitor.state.position.step:,}",
            self._runtime.grouping(),
            monitor.clock() - began,
            redone,
        )

    def _obstacle(self, survivors: Sequence[Salvage], amid_steps: bool) -> str | None:
        if not survivors:
            return "no worker process is left with the dense weights"
        if amid_steps and survivors[0].borrows:
            return "the only worker process had records on loan"
        has_statistics = any(not one.trained for one in self._setup.graph.parameters.values())
        if self._is_sync and has_statistics and survivors[0].statistics is None:
            return "only worker 0 had the running statistics of batch_norm or log_q"
        return None

    def _go_on(
        self, failure: SlotrainError | None, survivors: Sequence[Salvage], known: list[Position]
    ) -> int:
        """It may be repeated after another failure. Returns the steps that it did again."""
        runtime, model, offset = self._runtime, self.model, self._setup.first_step
        model.generation += 1
        applied = runtime.regroup(failure, model.generation)
        stop = max(one.stop for one in applied) - offset
        first = min(min(one.missing | {one.stop}) for one in applied) - offset
        start = max((one for one in known if one.step <= first), key=lambda one: one.step)
        ahead = max(survivors, key=lambda one: one.position.step if one.position else 0)
        statistics, computed_stop = survivors[0].statistics or {}, survivors[0].computed_stop
        runtime.call(WorkerProcess.restore, ahead.dense)
        runtime.call(WorkerProcess.restore, DenseState(statistics))
        if self._is_sync:
            # A survivor has finished a step only if all servers have, and none is two ahead.
            stop = max(stop, computed_stop if statistics else 0)
            wanted = set(range(start.step, stop))
            runtime.repeat(offset + start.step)
        else:
            wanted = {n for n in range(first, stop) if any(a.lacks(offset + n) for a in applied)}
            runtime.call(WorkerProcess.set_weights, runtime.parameters.get_dense())
        self._redo(start, wanted, stop)
        if computed_stop == stop:  # They had seen that step already.
            runtime.call(WorkerProcess.restore, DenseState(statistics))
        model.expect_step(stop)
        return len(wanted)

    def _redo(self, start: Position, wanted: set[int], stop: int) -> None:
        runtime, monitor, reports = self._runtime, self._monitor, []
        if start.step < stop:
            loader, generation = DatasetLoader(self._data.train), self.model.generation
            with loader.shards(runtime.workers, self.sharding, start) as loaders:
                answers = runtime.hand_out(WorkerProcess.redo, loaders, wanted, stop, generation)
            reports = [report for answer in answers for report in answer]
        monitor.state.position = start
        monitor.note(reports)
        monitor.costs.replayed += sum(report.metrics.rows for report in reports)


def _beyond_mending(reason: str, failure: SlotrainError | None) -> SlotrainError:
    log.warning("the tables must roll back, since %s", reason)
    return failure or AbortedError(reason)
