"""A worker process: some of a run's workers, each in a thread. Locally it has them all."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from slotrain._calls import Result
from slotrain._native import F32
from slotrain.dataset.api.dataset_loader import DatasetLoader, DatasetPass
from slotrain.dataset.batch import Batch
from slotrain.dataset.epoch.split import Step
from slotrain.dataset.position import Position
from slotrain.dataset.readers.reader import warm_up_gather
from slotrain.pserver.borrowing import BorrowedParameters
from slotrain.pserver.faults import AbortedError
from slotrain.pserver.parameters import Parameters
from slotrain.pserver.store import Team
from slotrain.trainer.cpu.bf16 import has_bf16
from slotrain.trainer.cpu.stepping import steps_kernel
from slotrain.trainer.metrics.metrics import Measuring, Metrics
from slotrain.trainer.network.network import DenseState
from slotrain.trainer.worker.borrower import Borrower
from slotrain.trainer.worker.devices import new_worker
from slotrain.trainer.worker.lookahead import Lookahead
from slotrain.trainer.worker.replica import Recipe
from slotrain.trainer.worker.worker import Progress, Stores, Worker

if TYPE_CHECKING:
    from slotrain.pserver.rpc.client import RemoteParameters

#: The end of a poll's wait, in which workers hand their progress in between two steps.
_ANSWERING_SHARE = 0.2
#: A worker takes as many steps at once as it trains in this time, by which they delay a pause.
RUN_S, _RUN_STEPS_MAX = 0.1, 64
_RESCORED_ROWS = 256


class Poll(NamedTuple):
    reports: list[Progress]
    training: bool
    #: By table: rows that the process has made in borrowed tables, and the servers have yet to see.
    new_keys: dict[str, int]


class Salvage(NamedTuple):
    """What a worker process has when it has been stopped."""

    reports: list[Progress]
    #: Those of the worker that is furthest ahead. No position if it has not trained since `join`.
    dense: DenseState
    position: Position | None
    #: From worker 0 alone: running statistics, which have seen the steps before `computed_stop`.
    statistics: dict[str, F32] | None
    computed_stop: int
    borrows: bool


class StepLimit:
    """The step before which workers pause, which the driver may bring forward.

    It has every process `hold`, and moves the limit to the greatest answer. No worker has begun
    that step, so all of them end with exactly the steps before it.
    """

    def __init__(self, first: int, stop: int) -> None:
        self._unbegun, self._stop, self._held = first, stop, False
        self._changed = threading.Condition(threading.Lock())

    def admits(self, step: int, most: int = 1) -> int:
        """How many of the steps from this one on may be begun."""
        with self._changed:
            while self._held:
                self._changed.wait()
            if count := max(min(most, self._stop - step), 0):
                self._unbegun = max(self._unbegun, step + count)
            return count

    def hold(self) -> int:
        """Admit none until `move`. Returns the step after the last one admitted."""
        with self._changed:
            self._held = True
            return self._unbegun

    def move(self, stop: int) -> None:
        with self._changed:
            self._stop, self._held = stop, False
            self._changed.notify_all()


class WorkerProcess:
    """One caller at a time, apart from `stop`. Only `train` leaves work running behind it."""

    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._parameters: Parameters | None = None
        self._team = Team([])
        self._borrower: Borrower | None = None
        #: By worker.
        self._lookaheads: dict[int, Lookahead] = {}
        self._threads = futures.ThreadPoolExecutor(1)
        self._running: list[futures.Future[object]] = []
        #: By worker. They last through an epoch's pauses.
        self._passes: dict[int, DatasetPass] = {}
        self._brief_passes: Mapping[int, DatasetPass] = {}
        self._limit = StepLimit(0, 0)
        self._asked: set[int] = set()
        self._reports: collections.deque[Progress] = collections.deque()
        self._last_trained: Batch | None = None

    def has_bf16(self) -> bool:
        return has_bf16()

    def join(
        self,
        recipe: Recipe,
        indices: Sequence[int],
        parameters: Callable[[], Parameters],
        borrows: bool = False,
    ) -> None:
        """Start afresh with these workers, as a new process would. It closes the parameters.

        Only one that has all the workers, and whose parameters are on servers, can borrow.
        """
        self.close()
        self._reports.clear()
        self._last_trained = None
        self._running, self._parameters = [], (own := parameters())
        self._threads = futures.ThreadPoolExecutor(len(indices), "slotrain-worker")
        borrowed = BorrowedParameters(cast("RemoteParameters", own)) if borrows else None
        self._team = (borrowed or own).connect_team(len(indices))
        self.workers = [
            new_worker(recipe, index, Stores(store, own.connect()))
            for index, store in zip(indices, self._team.stores, strict=True)
        ]
        self._borrower = Borrower(borrowed, self.workers) if borrowed else None
        if own.config.disk and not borrowed:
            self._lookaheads = {one.index: Lookahead(own, one) for one in self.workers}
        warm_up_gather()
        if self.workers[0].takes_runs:
            steps_kernel()

    def restore(self, state: DenseState) -> F32:
        """Take what `state` has, and return the flat weights."""
        return [worker.replica.restore(state) for worker in self.workers].pop()

    def set_weights(self, weights: F32) -> None:
        for worker in self.workers:
            worker.replica.set_weights(weights)

    def dense_state(self, weights: F32 | None) -> DenseState:
        """That of its first worker. In async mode the servers have the `weights`."""
        replica = self.workers[0].replica
        if weights is not None:
            replica.set_weights(weights)
        return replica.dense_state()

    def logit_sizes(self) -> dict[str, float]:
        """By label, the median size of the logits of rows that were trained last, scored anew."""
        if (batch := self._last_trained) is None:
            return {}
        rows = batch.slice(max(batch.rows - _RESCORED_ROWS, 0), batch.rows)
        logits = self.workers[0].scorer.logits(rows)
        labels = (label.name for label in batch.layout.labels if label.name in logits)
        return {label: float(np.median(np.abs(logits[label]))) for label in labels}

    def begin(self, loaders: Mapping[int, DatasetLoader]) -> None:
        """Read the rest of an epoch from these, by worker. They start to fetch at once."""
        for earlier in self._passes.values():
            earlier.stop()
        for lookahead in self._lookaheads.values():
            lookahead.forget()
        self._passes = {index: loader.steps() for index, loader in loaders.items()}

    def train(self, first: int, stop: int, generation: int) -> None:
        """Set the workers going from the step `first`, until `stop` or the end of the epoch."""
        self._limit, borrower = StepLimit(first, stop), self._borrower
        if borrower:
            borrower.begin(self._passes, range(first, stop), generation)

        def train(worker: Worker) -> None:
            worker.train(self._admitted(worker), generation)
            while borrower and borrower.give_back(worker.stopwatch):
                worker.train(self._admitted(worker), generation)
            self._report(worker)

        self._team.expect_all()
        self._running = [self._threads.submit(self._guarded, train, one) for one in self.workers]

    def poll(self, wait_s: float) -> Poll:
        """What the workers have done, after this long or as soon as they have all paused."""
        futures.wait(self._running, wait_s * (1 - _ANSWERING_SHARE), futures.FIRST_EXCEPTION)
        self._asked = {worker.index for worker in self.workers}
        done, busy = futures.wait(self._running, wait_s * _ANSWERING_SHARE, futures.FIRST_EXCEPTION)
        self._asked = self._asked if busy else set()
        if any(task.exception() for task in done):
            self.settle()
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        borrowed = self._borrower.tables.stats() if self._borrower else {}
        return Poll(reports, bool(busy), {name: own.admitted for name, own in borrowed.items()})

    def hold(self) -> int:
        return self._limit.hold()

    def pause_at(self, step: int) -> None:
        self._limit.move(step)

    def evaluate(self, loaders: Mapping[int, DatasetLoader], measuring: Measuring) -> list[Metrics]:
        def measure(worker: Worker) -> Metrics:
            steps = _unless_stopped(passes[worker.index])
            return worker.scorer.measure((step.batch for step in steps), measuring)

        with self._reading(loaders) as passes:
            return self.each(measure)

    def redo(
        self,
        loaders: Mapping[int, DatasetLoader],
        wanted: Container[int],
        stop: int,
        generation: int,
    ) -> list[Progress]:
        """Go up to the step `stop`, and train only those that are wanted."""
        passed: dict[int, Step] = {}

        def steps(index: int) -> Iterator[Step]:
            own = _unless_stopped(passes[index])
            while passes[index].next_step < stop:
                passed[index] = step = next(own)
                if step.number in wanted:
                    yield step

        def redo(worker: Worker) -> Progress:
            worker.redo(steps(worker.index), generation)
            progress = worker.take_progress()
            progress.position = passed[worker.index].position if worker.index in passed else None
            return progress

        with self._reading(loaders) as passes:
            return self.each(redo)

    @contextlib.contextmanager
    def _reading(self, loaders: Mapping[int, DatasetLoader]) -> Iterator[dict[int, DatasetPass]]:
        passes = self._brief_passes = {index: loader.steps() for index, loader in loaders.items()}
        try:
            yield passes
        finally:
            self._brief_passes = {}
            for steps in passes.values():
                steps.stop()

    def each(self, work: Callable[[Worker], Result]) -> list[Result]:
        """Run on all workers at once, the first in this thread. One failure ends them all."""
        first, *others = self.workers
        tasks: list[futures.Future[Result]] = []
        self._team.expect_all()
        try:
            tasks.extend(self._threads.submit(self._guarded, work, one) for one in others)
            return [self._guarded(work, first), *(task.result() for task in tasks)]
        except BaseException as failure:
            self._break_off(failure)
            futures.wait(tasks)
            cause = _root_cause([failure, *(task.exception() for task in tasks)])
        raise cause

    def stop(self) -> None:
        """End all work for good, from any thread. Its caller aborts the parameters."""
        self._end_waits("the worker was stopped")
        for worker in self.workers:
            for store in worker.stores:
                store.close()

    def settle(self) -> None:
        """Wait until no worker runs, and raise the failure that set off the others."""
        if failures := [task.exception() for task in self._running if task.exception()]:
            raise _root_cause(failures)

    def salvage(self) -> Salvage | None:
        """Once it has settled. None if its last `join` failed."""
        if not self.workers:
            return None
        ahead = max(self.workers, key=lambda one: one.position.step if one.position else 0)
        reports = [*self._reports, *(worker.take_progress() for worker in self.workers)]
        dense, first, statistics = ahead.replica.dense_state(), self.workers[0], None
        if first.index == 0:
            values = first.replica.dense_state().parameters
            declared = first.replica.recipe.graph.parameters
            statistics = {name: values[name] for name in declared if not declared[name].trained}
        computed_stop, borrows = first.replica.computed_stop, self._borrower is not None
        return Salvage(reports, dense, ahead.position, statistics, computed_stop, borrows)

    def rows_reached(self) -> int:
        """Those of the run, up to the last step that a worker here trained."""
        return max((one.position.ledger.trained for one in self.workers if one.position), default=0)

    def close(self) -> None:
        self.stop()
        self._threads.shutdown()
        parameters, self._parameters, self.workers, self._passes = self._parameters, None, [], {}
        borrower, self._borrower = self._borrower, None
        while self._lookaheads:
            self._lookaheads.popitem()[1].close()
        if parameters:
            parameters.close()
        if borrower:
            borrower.close()

    def _admitted(self, worker: Worker) -> Iterator[Step]:
        """It runs in the worker's thread, between two steps."""
        steps, limit, borrower = self._passes[worker.index], self._limit, self._borrower
        stride = steps.split.stride
        length = 1
        while count := limit.admits(first := steps.next_step):
            stop = borrower.covered(first, worker.stopwatch) if borrower else sys.maxsize
            if lookahead := self._lookaheads.get(worker.index):
                stop = lookahead.covered(steps)
            if stop <= first:
                return
            # Only steps that have been read are admitted, or a pause would wait for their rows.
            if length > 1 and (run := steps.peek(first, min(stop, first + length * stride))):
                count = max(limit.admits(first, (run.length - 1) * stride + 1), 1)
            if (step := steps.take(first + count)) is None:
                yield from _unless_stopped(steps)
                return
            if worker.index in self._asked:
                self._asked.discard(worker.index)
                self._report(worker)
            began = time.perf_counter()
            yield step
            if step.batch.rows:
                self._last_trained = step.batch
            if worker.takes_runs:
                in_time = int(step.length * RUN_S / (time.perf_counter() - began))
                length = max(min(in_time, 2 * length, _RUN_STEPS_MAX), 1)

    def _report(self, worker: Worker) -> None:
        progress = worker.take_progress()
        progress.queued_blocks = self._passes[worker.index].queued_blocks
        self._reports.append(progress)

    def _guarded(self, work: Callable[[Worker], Result], worker: Worker) -> Result:
        try:
            return work(worker)
        except BaseException as failure:
            self._break_off(failure)
            raise
        finally:
            self._team.leave()

    def _break_off(self, failure: BaseException) -> None:
        """The other workers here may be waiting for the one that failed."""
        reason = str(failure) or "the step was interrupted"
        if self._parameters and len(self.workers) > 1:
            self._parameters.abort(reason)
        self._end_waits(reason)

    def _end_waits(self, reason: str) -> None:
        for steps in *self._passes.values(), *self._brief_passes.values():
            steps.stop()
        self._limit.move(sys.maxsize)  # Those that it held go on to find their passes stopped.
        if self._borrower:  # Last, as it waits for a thread that may be reading them.
            self._borrower.abort(reason)


def _unless_stopped(steps: DatasetPass) -> Iterator[Step]:
    """A pass that was cut short must not be taken for the end of the epoch."""
    yield from steps
    if steps.stopped:
        raise AbortedError("the worker was stopped")


def _root_cause(failures: Sequence[BaseException | None]) -> BaseException:
    """Workers that were only told to stop have the least to say."""
    return min(filter(None, failures), key=lambda failure: isinstance(failure, AbortedError))
