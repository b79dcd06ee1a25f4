"""From a graph to a plan: buffers, the backward pass, and a flat list of kernel calls."""

import math
from collections.abc import Iterable

import numpy as np

from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.calls import Backward, Buffer, Call, Draft, Value, fill
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.kernel import Floats, kernel

#: Parameters start on cache lines.
_ALIGNMENT = 16
_FLOAT_MAX = float(np.finfo(np.float32).max)


def parameter_offsets(graph: Graph, trained: bool) -> tuple[dict[str, int], int]:
    """Where the parameters lie in the flat buffer of weights or of statistics, and its size."""
    offsets, size = {}, 0
    for name, parameter in graph.parameters.items():
        if parameter.trained == trained:
            offsets[name] = size
            size += -(-parameter.size // _ALIGNMENT) * _ALIGNMENT
    return offsets, size


class Plan(Draft):
    """The calls that compute `outputs` and, in training, the loss and all its gradients."""

    def __init__(
        self,
        graph: Graph,
        layout: Layout,
        outputs: Iterable[int],
        training: bool,
        bf16: bool = False,
    ):
        super().__init__(layout, training, bf16)
        self.graph = graph
        for flat, trained in (self.weights, True), (self.statistics, False):
            offsets, _ = parameter_offsets(graph, trained)
            self.parameters |= {name: (flat, offset) for name, offset in offsets.items()}
        #: Zero, unless a gradient is not finite.
        self.spoilt = Buffer(1, 1)
        self.values: dict[int, Value] = {}
        #: For each call that an op emitted: its node, and whether it is of the backward pass.
        self.authors: dict[Call, tuple[int, bool]] = {}

        loss = [graph.loss] if training and graph.loss is not None else []
        results = [*outputs, *loss]
        tape = [self._forward(index) for index in graph.needed_for(results)]
        self.results += [self.values[index].data for index in results]
        if loss:
            self._backward(self.values[loss[0]], tape)

    def _forward(self, index: int) -> tuple[int, Backward | None]:
        node = self.graph.nodes[index]
        inputs = [self.values[source] for source in node.inputs]
        size = math.prod(node.shape)
        columns = size if node.per_row or not node.shape else node.shape[-1]
        data = Buffer(size // columns if columns else 1, columns, node.per_row)
        out = Value(data, node.shape, trained=any(value.trained for value in inputs))
        self.values[index] = out
        first, backward = len(self.calls), node.op.emit(self, out, inputs)
        self.authors |= dict.fromkeys(self.calls[first:], (index, False))
        return index, backward

    def _backward(self, loss: Value, tape: list[tuple[int, Backward | None]]) -> None:
        self.hand_over(loss, Buffer(1, 1, base=self.share))
        for index, backward in reversed(tape):
            for total, part in self._sums:
                self.call(add_into, total, part)
            self._sums.clear()
            first, value = len(self.calls), self.values[index]
            if backward is not None and value.trained and value.gradient is not None:
                backward(value.gradient)
            self.authors |= dict.fromkeys(self.calls[first:], (index, True))
        self.call(check_finite, self.spoilt, self.weight_gradients, self.row_gradients)
        if self.graph.tables:
            # Only just before their first use, which then finds them in the cache.
            uses = [self.row_gradients in call.arguments for call in self.calls]
            self.calls.insert(uses.index(True), Call(fill, (self.row_gradients, 0.0)))


def _check_finite_twin(spoilt: Floats, first: Floats, second: Floats) -> None:
    spoilt[0] = 0 if first @ first + second @ second <= _FLOAT_MAX else np.nan


@kernel(_check_finite_twin)
def check_finite(spoilt: Floats, first: Floats, second: Floats) -> None:
    """A square that overflows counts too, as it would spoil an optimizer's state."""
    total = np.float32(0)
    for i in range(len(first)):
        total += first[i] * first[i]
    for i in range(len(second)):
        total += second[i] * second[i]
    spoilt[0] = 0 if total <= _FLOAT_MAX else np.nan


def _add_into_twin(total: Floats, part: Floats) -> None:
    total += part


@kernel(_add_into_twin)
def add_into(total: Floats, part: Floats) -> None:
    for i in range(len(total)):
        total[i] += part[i]
