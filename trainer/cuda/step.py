"""A whole training step as one CUDA graph, next to tables that are on the device."""

import numpy as np

from slotrain._native.cuda.program import Array, CudaGraph, Flight, Launch
from slotrain.dataset.batch import Batch
from slotrain.pserver.cuda.tables import DeviceTables
from slotrain.trainer.cuda.keys import SPREAD, KeyCells
from slotrain.trainer.cuda.network import BoundPlan, CudaNetwork
from slotrain.trainer.network.network import Computation
from slotrain.trainer.network.optimizer import DenseOptimizer


class WholeStep:
    """Finds the distinct keys, pulls, computes, pushes and updates, with no wait in between."""

    def __init__(
        self,
        network: CudaNetwork,
        training: Computation,
        optimizer: DenseOptimizer,
        tables: DeviceTables,
    ) -> None:
        assert isinstance(training.program, BoundPlan) and isinstance(optimizer.program, BoundPlan)
        self.tables, self._training, self._optimizer = tables, training, optimizer
        self._computing, self._updating = computing, updating = training.program, optimizer.program
        plan, device, there = training.plan, network.device, computing.on_device
        self._cells = cells = KeyCells(network, there(plan.labels))
        self._items = items = tables.new_items()._replace(keys=cells.keys, shows=cells.shows)
        self._rows, self._step = Array(device, np.float32), Array(device, np.float64)
        self._halted = Array(device, np.int32).resize(1)
        self._outputs = [tables.counts, *computing.verdict.values()]
        in_training = Array(device, np.int32).write(np.ones(1))
        launches = [
            *cells.launches,
            tables.pull_launch(items, self._rows, in_training),
            *computing.launches,
            Launch("halt_unless_finite", (self._halted, *computing.verdict.values())),
            tables.push_launch(items, there(plan.row_gradients), cells.clicks, self._step),
            *updating.launches,
        ]
        self._program = CudaGraph(device, launches, gate=self._halted)
        #: The optimizer reads the gradients where the backward pass leaves them.
        (self._gradients,) = (a for a, own in updating.inputs.items() if own is network.gradients)
        self._gradients.become(there(plan.weight_gradients))

    def start(self, batch: Batch, step: int, lr_scale: float) -> Flight:
        """Queue a step. If memory runs out, nothing has changed."""
        self._training.set_batch(batch, step, first_row=0, share=1.0)
        plan, computing, cells = self._training.plan, self._computing, self._cells
        inputs, sizes, firsts = cells.fit(batch)
        inputs[self._items.starts], row_starts = self.tables.starts(self._items, sizes, firsts)
        floats, keys = int(row_starts[-1]), sizes // SPREAD
        computing.bind(plan.offsets, cells.offsets)
        computing.bind(plan.places, cells.places)
        computing.bind(plan.rows, self._rows.resize(1, floats))
        computing.bind(plan.row_starts, row_starts)
        computing.make_output(plan.row_gradients, floats)
        self.tables.make_room(keys)
        inputs[self._step] = np.array([self.tables.next_step, lr_scale], np.float64)
        inputs |= self._computing.inputs | self._updating.inputs
        del inputs[self._gradients]
        self._optimizer.advance(lr_scale)
        try:
            flight = self._program.run(inputs, self._outputs)
        except BaseException:
            self._optimizer.updates -= 1
            raise
        self.tables.took_off(keys)
        return flight

    def finish(self, flight: Flight) -> float:
        """The oldest step's loss. If it is not finite, that step and all later ones are undone."""
        counts, loss, spoilt = flight.wait()
        verdict = float((loss + spoilt).item())
        if np.isfinite(verdict):
            self.tables.landed(counts)
        else:
            self._optimizer.updates -= self.tables.next_step - self.tables.steps
            self.tables.drop_flights()
            self._halted.write(np.zeros(1))
        return verdict
