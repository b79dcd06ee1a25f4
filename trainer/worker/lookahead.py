"""For tables with a disk: a worker names its coming keys, so that their rows are read in time."""

import collections
import contextlib
import sys
from collections.abc import Sequence
from concurrent import futures

import numpy as np

from slotrain.dataset.api.dataset_loader import DatasetPass
from slotrain.dataset.batch import Batch
from slotrain.pserver.faults import StoreError
from slotrain.pserver.parameters import Parameters
from slotrain.pserver.table.rows import row_bytes
from slotrain.trainer.cpu.key_set import KeySet
from slotrain.trainer.worker.worker import Worker

#: The one being trained, and those after it.
_WINDOWS, _WINDOW_ROWS_MAX = 3, 4096
#: Of the budget, for all workers' windows. With more, rows would leave before their step.
_BUDGET_SHARE = 1 / 4
_LOOK_EVERY_S = 0.1


class Lookahead:
    """It only saves time: a step reads for itself whatever has not come."""

    def __init__(self, parameters: Parameters, worker: Worker) -> None:
        network, config = worker.replica.network, parameters.config
        self._parameters, self._stopwatch = parameters, worker.stopwatch
        self._keys = KeySet(network.graph, network.layout)
        self._row_bytes = np.array([row_bytes(table) for table in config.tables], np.int64)
        budget = config.budget_bytes or sys.maxsize
        self._window_bytes = _BUDGET_SHARE * budget / (_WINDOWS * config.workers)
        self._thread = futures.ThreadPoolExecutor(1, "slotrain-ahead")
        #: Each with the step after it.
        self._windows: collections.deque[tuple[int, futures.Future[None]]] = collections.deque()
        self._length = 1

    def covered(self, steps: DatasetPass) -> int:
        """Wait for the next step's rows, and return the step before which all have come."""
        windows, stride = self._windows, steps.split.stride
        while windows and windows[0][0] <= steps.next_step:
            windows.popleft()
        while len(windows) < _WINDOWS:
            stop = windows[-1][0] if windows else steps.next_step
            end, batches = stop + self._length * stride, []
            while stop < end and (run := steps.peek(stop, end)):
                stop += run.length * stride
                batches.append(run.batch)
            if not batches:
                break
            windows.append((stop, self._thread.submit(self._ask, batches, self._length)))
        self._stopwatch.lap("data")
        if not windows:
            return sys.maxsize
        stop, asked = windows[0]
        while not steps.stopped:
            with contextlib.suppress(TimeoutError):
                asked.result(_LOOK_EVERY_S)
                break
        self._stopwatch.lap("pull")
        return stop

    def forget(self) -> None:
        """The steps will come from another pass."""
        self._windows.clear()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _ask(self, batches: Sequence[Batch], length: int) -> None:
        self._keys.clear(sum(batch.key_count for batch in batches))
        for batch in batches:
            self._keys.add(batch)
        keys, rows = self._keys.take_new(), sum(batch.rows for batch in batches)
        size_bytes = int(np.diff(keys.starts) @ self._row_bytes)
        growth = min(2, _WINDOW_ROWS_MAX / max(rows, 1), self._window_bytes / max(size_bytes, 1))
        self._length = min(max(int(length * growth), 1), _WINDOW_ROWS_MAX)
        with contextlib.suppress(StoreError):  # The step's own exchange meets it, and raises it.
            self._parameters.prefetch(keys)
