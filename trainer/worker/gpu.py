"""A worker on a GPU. With the tables on that GPU too, a step is one CUDA graph."""

import collections
import logging
import math
from collections.abc import Callable

from slotrain._native.cuda.device import Device, DeviceMemoryError
from slotrain._native.cuda.program import Flight
from slotrain.dataset.epoch.split import Step
from slotrain.dataset.slots import Layout
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.cuda.overlap import OverlappingParameters
from slotrain.pserver.cuda.parameters import DeviceParameters, DeviceStore, why_not_on_device
from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.trainer.cuda.keys import DeviceStage
from slotrain.trainer.cuda.metrics import DeviceMetrics
from slotrain.trainer.cuda.network import CudaNetwork, kernel_source
from slotrain.trainer.cuda.step import WholeStep
from slotrain.trainer.metrics.metrics import Metrics
from slotrain.trainer.worker.pipeline import Pipeline, Trained
from slotrain.trainer.worker.replica import Recipe, Replica
from slotrain.trainer.worker.self_check import check_device
from slotrain.trainer.worker.worker import Progress, Stores, Worker

log = logging.getLogger(__name__)


def parameters_beside(gpu: int, config: StoreConfig) -> EmbeddedParameters:
    """Local parameters for workers of which the first is on this GPU."""
    if reason := why_not_on_device(config):
        log.info("training on the GPU; the tables are in host memory, since %s", reason)
        return OverlappingParameters(config)
    parameters = DeviceParameters(config, Device(gpu, kernel_source()))
    log.info("training on gpu:%d, with the tables in its memory", gpu)
    return parameters


class CudaWorker(Worker):
    def __init__(self, recipe: Recipe, index: int, stores: Stores, gpu: int) -> None:
        store = stores.training
        self._parameters = store.parameters if isinstance(store, DeviceStore) else None
        device = self._parameters.device if self._parameters else Device(gpu, kernel_source())
        self.device = device
        tables = self._parameters.config if self._parameters else None
        self.is_wholly_checked = check_device(device, recipe, tables)
        graph, bf16 = recipe.graph, recipe.precision == "bf16"
        self._network = CudaNetwork(graph, Layout(recipe.slots), recipe.seed, bf16, device)
        self._whole: WholeStep | None = None
        super().__init__(recipe, index, stores, self._network)
        self._buffers = [DeviceStage(self._network) for _ in self._buffers]
        self._metrics = DeviceMetrics(self._network, self.replica.training, self._curves)

    def take_progress(self) -> Progress:
        progress = super().take_progress()
        self._metrics.move_to(progress.metrics)
        return progress

    def _measure(self, metrics: Metrics, trained: Trained) -> None:
        metrics.count(trained.step.batch.rows, trained.loss)

    def _pipeline(self, generation: int) -> Pipeline:
        parameters, replica, host = self._parameters, self.replica, super()._pipeline(generation)
        if parameters is None:
            return host
        if self._whole is None or self._whole.tables is not parameters.tables:
            self._whole = None  # which frees tables that have been replaced
            if (tables := parameters.move_in()) is None:
                return host
            self._whole = WholeStep(self._network, replica.training, replica.optimizer, tables)

        def move_out(step: int) -> Pipeline:
            self._whole = None
            parameters.move_out(f"gpu:{parameters.device.number} is full", generation, step)
            return host

        return GraphPipeline(replica, self._whole, parameters, move_out)


class GraphPipeline:
    """The host queues a step's graph, and only then waits for the one before."""

    def __init__(
        self,
        replica: Replica,
        whole: WholeStep,
        parameters: DeviceParameters,
        move_out: Callable[[int], Pipeline],
    ) -> None:
        """Should memory run out, `move_out` gives the pipeline that goes on from a step."""
        self._replica, self._parameters, self._move_out = replica, parameters, move_out
        self._whole = whole
        self._flying: collections.deque[tuple[Step, Flight]] = collections.deque()
        self._host: Pipeline | None = None

    def advance(self, step: Step | None) -> Trained | None:
        if self._host:
            return self._host.advance(step)
        recipe, merge, trained = self._replica.recipe, self._replica.merge, None
        # A lone worker that adds its whole change gets back the weights that it has.
        if step is None or (merge and merge.is_due and merge.scale != 1):
            trained = self._finish()
            if merge and merge.unmerged_steps:
                self._parameters.merge_dense(merge.change())
                merge.receive()
        if step is None:
            return trained
        number = recipe.first_step + step.number
        try:
            flight = self._whole.start(step.batch, number, recipe.schedule.scale(number))
        except DeviceMemoryError:
            flight = None
        if flight is None:
            trained = trained or self._finish()
            del self._whole  # It holds the device's tables.
            self._host = self._move_out(number)
            self._host.advance(step)
            return trained
        self._flying.append((step, flight))
        if merge:
            merge.unmerged_steps += 1
        return self._finish() if len(self._flying) > 1 else trained

    def abandon(self) -> None:
        while self._flying:
            self._finish()

    def _finish(self) -> Trained | None:
        if not self._flying:
            return None
        # It stays in the queue while we wait, which is where an interrupt will come.
        loss = self._whole.finish(self._flying[0][1])
        step, _ = self._flying.popleft()
        if not math.isfinite(loss):
            self._flying.clear()
            raise self._replica.training.not_finite(step.number)
        return Trained(step, loss)
