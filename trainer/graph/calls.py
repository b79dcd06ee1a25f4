"""Buffers, and lists of kernel calls on them. They hold no memory and know no device."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.kernel import Floats, Kernel, kernel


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

    @property
    def root(self) -> "Buffer":
        return self.base or self

    def with_columns(self, columns: int) -> "Buffer":
        """The same memory, cut into rows of another length."""
        rows = self.rows * self.columns // columns if columns else self.rows
        return replace(self, rows=rows, columns=columns, base=self.root)


#: Given the gradient of an op's output, which it may overwrite, emits the calls for its inputs'.
Backward: TypeAlias = Callable[[Buffer], None]


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Buffer | int | float, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return [item for item in self.arguments if isinstance(item, Buffer)]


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
        #: Buffers that the caller reads. Each may be a view that no call names.
        self.results: list[Buffer] = []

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


class Draft(Calls):
    """A plan in the making: all that an op sees of it."""

    def __init__(self, layout: Layout, training: bool, bf16: bool):
        super().__init__()
        self.layout, self.training = layout, training
        #: Whether matrix products round their factors to bf16.
        self.bf16 = bf16
        self.weights, self.weight_gradients, self.statistics = (self.bound() for _ in range(3))
        self.dense, self.labels, self.row_weights = (self.bound() for _ in range(3))
        #: As a batch's offsets, but always present and from 0.
        self.offsets = self.bound(dtype="int32")
        #: For each key of the batch, its place among the distinct keys of its key space.
        self.places = self.bound(dtype="int32")
        #: For each key of the batch too, where the layout has weighted slots.
        self.key_weights = self.bound()
        #: The keys themselves. They are bound only for a plan that `reads_keys`.
        self.keys, self.reads_keys = self.bound(dtype="int64"), False
        #: The pulled rows of all tables. Table t's begin at the element `row_starts[t]`.
        self.rows, self.row_gradients = self.bound(), self.bound()
        self.row_starts = self.bound(dtype="int64")
        #: The seed, the step, and the place in the step of the batch's first row.
        self.clock = self.bound(dtype="int64")
        #: The batch's share of the step's rows, which is the gradient of its loss, and those rows.
        self.share, self.step_rows = self.bound(), self.bound()
        #: For each parameter, `weights` or `statistics`, and its offset there.
        self.parameters: dict[str, tuple[Buffer, int]] = {}
        self._shared: dict[str, Buffer] = {}
        self._sums: list[tuple[Buffer, Buffer]] = []

    def scratch(self, name: str, size: int) -> Buffer:
        """Working memory that all calls which ask for `name` share."""
        return self._shared.setdefault(name, Buffer(1, size))

    def keys_of(self, slot: str) -> tuple[Buffer, Buffer, int, int]:
        """For a kernel: the keys, their offsets, the slot's number and the number of slots."""
        self.reads_keys = True
        return self.keys, self.offsets, self.layout.places[slot], len(self.layout.sparse)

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


def _fill_twin(out: Floats, value: float) -> None:
    out[:] = value


@kernel(_fill_twin)
def fill(out: Floats, value: float) -> None:
    for i in range(len(out)):
        out[i] = value
