"""Training metrics that add up on the device, as the last launches of each step's gradients."""

import numpy as np

from slotrain._native.cuda.program import Array, Launch
from slotrain.trainer.cuda.network import BoundPlan, CudaNetwork
from slotrain.trainer.metrics.labels import EVEN_LIMIT, LOGIT_LIMIT, SUMS
from slotrain.trainer.metrics.metrics import Measuring, Metrics
from slotrain.trainer.network.network import Computation

#: The kinds of label in metrics.cu.
_BINARY, _CONTINUOUS, _CLASSES = range(3)
_TRANSFORMED = {"log1p": 3, "signed_log1p": 4}


class DeviceMetrics:
    """From now on, every run of `training` whose loss is finite adds to it."""

    def __init__(self, network: CudaNetwork, training: Computation, measuring: Measuring) -> None:
        program, plan, graph = training.program, training.plan, network.graph
        assert isinstance(program, BoundPlan)
        device, there = network.device, program.on_device
        verdict = program.verdict.values()
        parts, peak = program.per_block(np.float64, SUMS), Array(device, np.int32).resize(1)
        weights = Array(device, np.float32)
        launches: list[Launch] = []
        if network.layout.weight:
            weights = there(plan.row_weights)
            launches += Launch("fill", (peak, 0.0)), Launch("find_peak", (peak, weights))
        self._totals: dict[str, Array] = {}
        for slot in measuring.labels:
            kind = _CLASSES if slot.classes else _CONTINUOUS if slot.continuous else _BINARY
            kind = _TRANSFORMED.get(slot.transform or "", kind)
            bins = measuring.bins if kind == _BINARY else 0
            counts = Array(device, np.int64).resize(bins, 2)
            totals = self._totals[slot.name] = Array(device, np.float64).resize(1, SUMS + 2 * bins)
            logits = there(plan.values[graph.logits[slot.name]].data)
            step = parts, counts, *verdict, logits, weights, peak
            label = there(plan.labels), network.layout.labels.index(slot), kind
            scale = *(slot.mean or [0.0]), *(slot.std or [1.0])
            launches.append(
                Launch("measure_label", (*step, *label, *scale, EVEN_LIMIT, LOGIT_LIMIT))
            )
            launches.append(Launch("join_measure_label", (totals, *step)))
        program.extend([launch._replace(op="the metrics") for launch in launches])

    def move_to(self, metrics: Metrics) -> None:
        """Hand over the sums, and start again from 0. This waits for the device."""
        for name, totals in self._totals.items():
            (values,) = totals.read()
            metrics.add_totals(name, values)
            totals.write(np.zeros_like(values))
