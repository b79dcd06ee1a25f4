"""Runs a list of calls on the kernels' NumPy twins, in float64. It needs no compiler."""

import typing
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrain.trainer.graph.calls import Buffer, Call, Calls


class Twins:
    """A `Runner` for batches of one size. It copies a float32 array at its first use."""

    def __init__(self, calls: Calls) -> None:
        self.calls, self._memory, self._rows = calls, dict(calls.constants), 0

    def bind(self, buffer: Buffer, array: NDArray[Any]) -> None:
        self._memory[buffer] = array

    keep = bind

    def set_rows(self, rows: int) -> None:
        self._rows = rows

    def array(self, buffer: Buffer) -> NDArray[Any]:
        root = buffer.root
        if root not in self._memory:
            size = self._lines(root) * root.columns
            # NaN shows up any kernel that reads what nothing wrote.
            is_float = root.dtype == "float32"
            self._memory[root] = np.full(size, np.nan) if is_float else np.zeros(size, root.dtype)
        elif self._memory[root].dtype == np.float32:
            self._memory[root] = self._memory[root].astype(float)
        if buffer in self.calls.external:
            return np.atleast_2d(self._memory[buffer])
        flat, lines = self._memory[root].reshape(-1), self._lines(buffer)
        return flat[buffer.offset :][: lines * buffer.columns].reshape(lines, buffer.columns)

    def run(self, calls: Iterable[Call] | None = None) -> None:
        for kernel, arguments in self.calls.calls if calls is None else calls:
            hints = kernel.function.__annotations__.values()
            kernel.twin(*map(self._argument, arguments, hints))

    def round(self) -> None:
        """Make all that is stored what a float32 would hold."""
        for array in self._memory.values():
            if array.dtype == float:
                array[...] = array.astype(np.float32)

    def _argument(self, item: Buffer | int | float, hint: Any) -> Any:
        if not isinstance(item, Buffer):
            return item
        return self.array(item) if typing.get_args(hint)[2] == 2 else self.array(item).reshape(-1)

    def _lines(self, buffer: Buffer) -> int:
        return buffer.rows * (self._rows if buffer.per_row else 1)
