"""The stages of a step. The training loop puts one step in, and takes the one before it out."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from slotrain._native import F32
from slotrain.dataset.epoch.split import Step
from slotrain.pserver.store import Keys, Push, PushId, Store
from slotrain.trainer.cpu.staging import StagedBatch
from slotrain.trainer.worker.replica import DenseMerge, Replica
from slotrain.trainer.worker.stopwatch import Stopwatch

#: One batch is computed while the last one's push and the next one's pull are in flight.
STAGED_BATCHES = 3


class Trained(NamedTuple):
    step: Step
    #: The mean, for a run of steps.
    loss: float
    #: Async mode, by step: other workers' pushes that landed between its pull and the next.
    staleness: Sequence[int] = ()
    #: By label. Those of a single step are still in the program.
    logits: Mapping[str, F32] | None = None


class Pipeline(Protocol):
    def advance(self, step: Step | None) -> Trained | None:
        """Begin this step, and finish the one before. After None, nothing is in flight."""

    def abandon(self) -> None:
        """Clear up after a failure."""


class ExchangePipeline:
    """For tables behind a store. One exchange carries a step's push and the next one's pull."""

    def __init__(
        self,
        replica: Replica,
        store: Store,
        buffers: Sequence[StagedBatch],
        stopwatch: Stopwatch,
        generation: int,
        worker: int,
    ) -> None:
        self._replica, self._store, self._stopwatch = replica, store, stopwatch
        self._buffers = itertools.cycle(buffers)
        self._generation, self._part = generation, 0 if replica.merge else worker
        #: Whether a step is computed during the exchange, and pushed with the next.
        self._overlaps = replica.merge is not None and store.overlaps
        self._pulled: tuple[Step, StagedBatch] | None = None
        self._unsent: Push | None = None
        self._version = 0

    def advance(self, step: Step | None) -> Trained | None:
        replica, store, stopwatch = self._replica, self._store, self._stopwatch
        current, self._pulled, staged = self._pulled, None, None
        if step is not None:
            staged = next(self._buffers)
            staged.load(step.batch)
            self._pulled = step, staged
            stopwatch.lap("compute")
        if current is None:
            if staged is not None:
                self._version = store.exchange(None, staged.pull()).wait().version
                stopwatch.lap("pull")
            return None
        if self._overlaps:
            pending = store.exchange(
                self._with_dense(self._unsent), staged.pull() if staged else None
            )
            stopwatch.exchange_started()
        push, loss = self._compute(*current)
        if self._overlaps:
            self._unsent = push
        else:
            pending = store.exchange(self._with_dense(push), staged.pull() if staged else None)
        receipt = pending.wait()
        stopwatch.exchange_ended(receipt.timing)
        if replica.merge is None:
            replica.optimizer.update(push.lr_scale)
            return Trained(current[0], loss)
        replica.merge.receive()
        if staged is None:
            self._drain(replica.merge, push.id)
            return Trained(current[0], loss)
        landed, self._version = receipt.version - self._version, receipt.version
        return Trained(current[0], loss, [max(landed - (not self._overlaps), 0)])

    def abandon(self) -> None:
        pass

    def _compute(self, step: Step, staged: StagedBatch) -> tuple[Push, float]:
        replica = self._replica
        number = replica.recipe.first_step + step.number
        replica.training.run(staged, number, step.first_row, step.batch.rows / step.rows)
        loss, replica.computed_stop = replica.training.loss(), step.number + 1
        if not math.isfinite(loss):
            raise replica.training.not_finite(step.number)
        scale = replica.recipe.schedule.scale(number)
        if replica.merge is not None:
            replica.optimizer.update(scale)
            replica.merge.unmerged_steps += 1
        self._stopwatch.lap("compute")
        return self._push(staged, number, scale), loss

    def _push(self, staged: StagedBatch, number: int, scale: float) -> Push:
        name = PushId(self._generation, number, self._part)
        return Push(name, staged.keys, staged.gradients, staged.shows, staged.clicks, scale)

    def _with_dense(self, push: Push | None) -> Push | None:
        merge = self._replica.merge
        if push is not None and merge is None:
            push.dense = self._replica.network.gradients
        elif push is not None and merge is not None and merge.is_due:
            push.dense = merge.change()
        return push

    def _drain(self, merge: DenseMerge, last: PushId) -> None:
        push = self._unsent
        if push is None and merge.unmerged_steps:
            nothing = np.zeros(0, np.float32)
            starts = np.zeros(len(self._replica.recipe.graph.tables) + 1, np.int64)
            keys = Keys(np.zeros(0, np.uint64), starts)
            push = Push(last._replace(part=1), keys, nothing, nothing, nothing)
        if push is not None:
            push.dense = merge.change()
            self._store.exchange(push, None).wait()
            merge.receive()
        self._stopwatch.lap("push")
