"""The model in training, whose parts lie with the workers and the parameters, as one thing."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from slotrain._calls import Result
from slotrain._storage import Folder
from slotrain.dataset.api.dataset_loader import DatasetLoader
from slotrain.dataset.api.datasets import Dataset
from slotrain.dataset.position import Position
from slotrain.errors import SlotrainError
from slotrain.pserver.parameters import PendingSave
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.trainer.job.first_rows import first_batches
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.metrics.metrics import Measuring, Metrics
from slotrain.trainer.network.network import DenseState
from slotrain.trainer.network.saved import SavedModel, begin_model
from slotrain.trainer.runtime.base import Runtime
from slotrain.trainer.worker.process import WorkerProcess

log = logging.getLogger(__name__)

#: No input that trains at all gives logits of this size. A continuous label may be this large.
_LOGIT_MAX, _NUMBER_MAX = 1e9, 1e18


class LiveModel:
    """No step may be in flight during any call."""

    def __init__(
        self, setup: Setup, runtime: Runtime, regroup: Callable[[SlotrainError], None]
    ) -> None:
        self._setup, self._runtime, self._regroup = setup, runtime, regroup
        self._is_async = setup.job.train.mode == "async"
        #: It rises when the model goes back or workers regroup, so that servers refuse stragglers.
        self.generation = 0
        #: By label, the median logit's size when the dense state was last taken for saving.
        self.logit_sizes: dict[str, float] = {}

    def expect_step(self, step: int) -> None:
        self._runtime.parameters.start_at(self.generation, self._setup.first_step + step)

    def start(self, dataset: Dataset) -> None:
        """Be as before the run's first step. The workers must be fresh."""
        setup, parameters = self._setup, self._runtime.parameters
        parameters.clear()
        # A follow job that goes on from another may have no partition yet.
        origin, rows = setup.origin, dataset if setup.train_chunks else None
        dense = origin.load(setup.description, parameters, rows) if origin else DenseState({})
        for one in setup.pretrained:
            if not parameters.stats()[one.table].keys:
                log.info("%s", one.coverage(first_batches(rows) if rows else ()))
                one.load(parameters)
        self._install(dense)

    def load(self, saved: SavedModel, keep_if_damaged: bool = False) -> None:
        """To keep the present model in that case, the files have to be read twice."""
        dense = saved.dense_state()
        if not keep_if_damaged:
            self._runtime.parameters.clear()
        self._runtime.parameters.load(saved.tables)
        if keep_if_damaged:
            self._surviving(lambda: self._install(dense))
        else:  # This is a rollback already.
            self._install(dense)

    def begin_save(
        self,
        folder: Folder,
        step: int,
        dense: DenseState,
        run: dict[str, Any] | None = None,
        parent: Folder | None = None,
        shrunk: Shrunk | None = None,
    ) -> PendingSave:
        setup, parameters = self._setup, self._runtime.parameters
        return begin_model(
            folder,
            setup.description,
            setup.first_step + step,
            dense,
            parameters,
            run,
            parent,
            shrunk,
        )

    def measure(self, dataset: Dataset, measuring: Measuring) -> Metrics:
        return self._surviving(lambda: self._measure(dataset, measuring))

    def _surviving(self, work: Callable[[], Result]) -> Result:
        """Do it again if a worker process is lost meanwhile."""
        while True:
            try:
                return work()
            except SlotrainError as failure:
                self._regroup(failure)

    def _measure(self, dataset: Dataset, measuring: Measuring) -> Metrics:
        runtime = self._runtime
        # Every worker scores with the model as it would be saved, running statistics included.
        if runtime.workers > 1 or self._is_async:
            runtime.call(WorkerProcess.restore, DenseState(self._finite_state().parameters))
        with DatasetLoader(dataset).shards(runtime.workers, "whole_steps", Position()) as loaders:
            parts = runtime.hand_out(WorkerProcess.evaluate, loaders, measuring)
        return functools.reduce(Metrics.merge, itertools.chain.from_iterable(parts))

    def _install(self, dense: DenseState) -> None:
        weights = self._runtime.call(WorkerProcess.restore, dense)[0]
        if self._is_async:
            self._runtime.parameters.set_dense(weights)

    def dense_state(self) -> DenseState:
        """It refuses a model that has diverged, which no loss shows after the last step."""
        state, self.logit_sizes = self._surviving(
            lambda: (self._finite_state(), self._runtime.call_first(WorkerProcess.logit_sizes))
        )
        for name, size in self.logit_sizes.items():
            continuous = self._setup.spec.layout.by_name[name].continuous
            if not size < (_NUMBER_MAX if continuous else _LOGIT_MAX):
                sizes = f"near {size:.3g}" if np.isfinite(size) else "not finite"
                raise SlotrainError(
                    f"training has diverged: the outputs for {name} are {sizes} on the rows that"
                    " were trained last. Lower train.optimizer.lr and train.sparse_optimizer.lr,"
                    " or give large dense slots a transform"
                )
        return state

    def _finite_state(self) -> DenseState:
        weights = self._runtime.parameters.get_dense() if self._is_async else None
        state = self._runtime.call_first(WorkerProcess.dense_state, weights)
        for name, value in state.parameters.items():
            if not np.isfinite(value).all():
                raise SlotrainError(
                    f"the last step left {name} not finite; lower train.optimizer.lr"
                )
        return state
