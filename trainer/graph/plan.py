"""From a graph to a plan: buffers, the backward pass, and a flat list of kernel calls.

A plan holds no memory and knows no device. A back end allocates and runs it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.graph import Backward, Graph
from slotrain.trainer.graph.kernel import Floats, Kernel, kernel

#: Parameters start on cache lines.
_ALIGNMENT = 16
_FLOAT_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Buffer:
    """A C-contiguous matrix. If it is `per_row`, it has `rows` rows for each row of the batch."""

    rows: int
    columns: int
    per_row: bool = False
    dtype: str = "float32"
    #: The buffer whose memory this one is a part of, from the element `offset` on.
    base: "Buffer | None" = None
    offset: int = 0

    def with_columns(self, columns: int) -> "Buffer":
        """The same memory, cut into rows of another length."""
        rows = self.rows * self.columns // columns if columns else self.rows
        return replace(self, rows=rows, columns=columns, base=self.base or self)


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Buffer | int | float, ...]


@dataclass(eq=False)
class Value:
    """A node, as its op sees it. An op that computes nothing may replace `data`."""

    data: Buffer
    shape: tuple[int, ...]
    #: Whether anything trained lies behind it, so that it needs a gradient.
    trained: bool
    gradient: Buffer | None = None
    #: Where a parameter's gradient has to end up.
    gradient_home: Buffer | None = None


class Calls:
    """A list of kernel calls, and the buffers that they use."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.constants: dict[Buffer, NDArray[Any]] = {}
        #: Buffers whose memory the caller binds.
        self.external: list[Buffer] = []

    def call(self, kernel: Kernel, *arguments: Buffer | int | float) -> None:
        self.calls.append(Call(kernel, arguments))

    def constant(self, values: Iterable[float], dtype: str = "int32") -> Buffer:
        array = np.array(list(values), dtype)
        buffer = Buffer(1, len(array), dtype=dtype)
        self.constants[buffer] = array
        return buffer

    def bound(self, columns: int = 0, dtype: str = "float32") -> Buffer:
        """A buffer that takes its memory and its shape from an array bound to it."""
        self.external.append(Buffer(1, columns, dtype=dtype))
        return self.external[-1]


class Runner(Protocol):
    """Some calls with their memory, on a back end."""

    def bind(self, buffer: Buffer, array: NDArray[Any]) -> None: ...

    def keep(self, buffer: Buffer, array: NDArray[Any]) -> None:
        """Bind state that lasts from run to run. A device may work on a copy of its own."""

    def set_rows(self, rows: int) -> None: ...

    def array(self, buffer: Buffer) -> NDArray[Any]: ...

    def run(self) -> None: ...


def parameter_offsets(graph: Graph, trained: bool) -> tuple[dict[str, int], int]:
    """Where the parameters lie in the flat buffer of weights or of statistics, and its size."""
    offsets, size = {}, 0
    for name, parameter in graph.parameters.items():
        if parameter.trained == trained:
            offsets[name] = size
            size += -(-parameter.size // _ALIGNMENT) * _ALIGNMENT
    return offsets, size


class Plan(Calls):
    """The calls that compute `outputs` and, in training, the loss and all its gradients."""

    def __init__(
        self,
        graph: Graph,
        layout: Layout,
        outputs: Iterable[int],
        training: bool,
        bf16: bool = False,
    ):
        super().__init__()
        self.graph, self.layout, self.training = graph, layout, training
        #: Whether matrix products round their factors to bf16.
        self.bf16 = bf16
        self.weights, self.weight_gradients, self.statistics = (self.bound() for _ in range(3))
        self.dense, self.labels, self.row_weights = (self.bound() for _ in range(3))
        #: As a batch's offsets, but always present and from 0.
        self.offsets = self.bound(dtype="int32")
        #: For each key of the batch, its place among the distinct keys of its key space.
        self.places = self.bound(dtype="int32")
        #: The pulled rows of all tables. Table t's begin at the element `row_starts[t]`.
        self.rows, self.row_gradients = self.bound(), self.bound()
        self.row_starts = self.bound(dtype="int64")
        #: The seed, the step, and the place in the step of the batch's first row.
        self.clock = self.bound(dtype="int64")
        #: The batch's share of the step's rows, which is the gradient of its loss, and those rows.
        self.share, self.step_rows = self.bound(), self.bound()
        #: Zero, unless a gradient is not finite.
        self.spoilt = Buffer(1, 1)
        self.values: dict[int, Value] = {}
        self._shared: dict[str, Buffer] = {}
        self._sums: list[tuple[Buffer, Buffer]] = []

        loss = [graph.loss] if training and graph.loss is not None else []
        tape = [self._forward(index) for index in graph.needed_for([*outputs, *loss])]
        if loss:
            self._backward(self.values[loss[0]], tape)

    def scratch(self, name: str, size: int) -> Buffer:
        """Working memory that all calls which ask for `name` share."""
        return self._shared.setdefault(name, Buffer(1, size))

    def gradient_for(self, value: Value) -> Buffer:
        """A buffer that the op must fill, whole, with its part of an input's gradient."""
        if value.gradient is None and value.gradient_home is not None:
            value.gradient = value.gradient_home
            return value.gradient
        gradient = Buffer(value.data.rows, value.data.columns, value.data.per_row)
        self.hand_over(value, gradient)
        return gradient

    def hand_over(self, value: Value, gradient: Buffer) -> None:
        """Give an input its part of the gradient in a buffer that no other input is given."""
        gradient = gradient.with_columns(value.data.columns)
        if value.gradient is None:
            if value.gradient_home is None:
                value.gradient = gradient
                return
            value.gradient = value.gradient_home
            self.call(fill, value.gradient, 0.0)
        self._sums.append((value.gradient, gradient))

    def _forward(self, index: int) -> tuple[Value, Backward | None]:
        node = self.graph.nodes[index]
        inputs = [self.values[source] for source in node.inputs]
        size = math.prod(node.shape)
        columns = size if node.per_row or not node.shape else node.shape[-1]
        data = Buffer(size // columns if columns else 1, columns, node.per_row)
        out = Value(data, node.shape, trained=any(value.trained for value in inputs))
        self.values[index] = out
        return out, node.op.emit(self, out, inputs)

    def _backward(self, loss: Value, tape: list[tuple[Value, Backward | None]]) -> None:
        if self.graph.tables:
            self.call(fill, self.row_gradients, 0.0)
        self.hand_over(loss, Buffer(1, 1, base=self.share))
        for value, backward in reversed(tape):
            for total, part in self._sums:
                self.call(add_into, total, part)
            self._sums.clear()
            if backward is not None and value.trained and value.gradient is not None:
                backward(value.gradient)
        self.call(check_finite, self.spoilt, self.weight_gradients, self.row_gradients)


def _fill_twin(out: Floats, value: float) -> None:
    out[:] = value


@kernel(_fill_twin)
def fill(out: Floats, value: float) -> None:
    for i in range(len(out)):
        out[i] = value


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
