"""Arrays on a device, and a list of launches that runs as one CUDA graph."""

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slotrain._native.cuda.cublas import Gemm, Operand
from slotrain._native.cuda.device import Device, Memory, Task

_ALIGNMENT_BYTES = 256
#: `Argument` in prelude.cuh.
_ARGUMENT_BYTES = 24
#: The matrices of one call. A grid's third axis, which counts them, ends at 65,535.
_STACK_MAX = 1 << 15


class Array:
    """A matrix that kernels see. It has memory of its own, is part of another, or is an input."""

    def __init__(
        self, device: Device, dtype: DTypeLike, base: "Array | None" = None, offset: int = 0
    ) -> None:
        self._device, self.dtype = device, np.dtype(dtype)
        self.base, self._offset_bytes = base, offset * self.dtype.itemsize
        self.rows = self.columns = self._address = 0
        self._memory: Memory | None = None

    @property
    def address(self) -> int:
        return self.base.address + self._offset_bytes if self.base else self._address

    @property
    def size_bytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    def resize(self, rows: int, columns: int = 1) -> "Array":
        """Memory of its own grows by doubling, and then holds zeros."""
        if self.base is None:
            needed, held = rows * columns * self.dtype.itemsize, self._memory
            if held is None or needed > held.size_bytes:
                size_bytes = max(needed, 2 * held.size_bytes if held else 0)
                self._memory = held = self._device.zeros(size_bytes)
            self._address = held.address
        self.rows, self.columns = rows, columns
        return self

    def become(self, other: "Array") -> None:
        self.base, self.rows, self.columns = other, other.rows, other.columns

    def lie_at(self, address: int, shape: tuple[int, ...]) -> None:
        self.base, self._address, self._memory = None, address, None
        self.rows, self.columns = (1, *shape)[-2:]

    def fetch(self, pinned: NDArray[Any]) -> None:
        """Queue a copy of the host's array into memory of its own."""
        self.base = None
        self.resize(*(1, *pinned.shape)[-2:])
        self._device.copy(self.address, pinned.ctypes.data, pinned.nbytes)

    def write(self, values: NDArray[Any]) -> "Array":
        """Take the shape and the values of a vector or a matrix. This waits for the device."""
        values = np.ascontiguousarray(values, self.dtype)
        self.resize(*(1, *values.shape)[-2:])
        self._device.copy(self.address, values.ctypes.data, values.nbytes)
        self._device.wait()
        return self

    def read(self, rows: int | None = None) -> NDArray[Any]:
        """A copy of the first rows, or of all. This waits for the device."""
        values = np.empty((self.rows if rows is None else rows, self.columns), self.dtype)
        self._device.copy(values.ctypes.data, self.address, values.nbytes)
        self._device.wait()
        return values


class Launch(NamedTuple):
    kernel: str
    arguments: tuple[Array | int | float, ...]
    #: What it is a part of, for a message.
    op: str = "a step"


class Product(NamedTuple):
    """A call of cuBLASLt. Unlike a kernel, it heeds no gate, and a graph fixes its shapes."""

    #: The output, the two factors, and any bias. None may be an input of the run.
    arguments: tuple[Array, ...]
    turn_a: bool
    turn_b: bool
    relu: bool
    #: Where the first three are stacks of matrices: the rows of one matrix in each.
    heights: tuple[int, int, int] | None = None
    op: str = "a step"

    def gemms(self) -> Iterator[Gemm]:
        arrays, bias = self.arguments[:3], sum(one.address for one in self.arguments[3:])
        heights = self.heights or [array.rows for array in arrays]
        count = arrays[0].rows // heights[0]
        for first in range(0, count, _STACK_MAX):
            operands = []
            for array, rows in zip(arrays, heights, strict=True):
                size = array.dtype.itemsize
                address = array.address + first * rows * array.columns * size
                operands.append(Operand(address, rows, array.columns, size))
            out, a, b = operands
            matrices = min(count - first, _STACK_MAX)
            yield Gemm(out, a, b, bias, self.turn_a, self.turn_b, self.relu, matrices)


class Flight(NamedTuple):
    """A run that the device may not have finished."""

    device: Device
    mark: Any
    outputs: list[NDArray[Any]]

    def wait(self) -> list[NDArray[Any]]:
        """The outputs, as matrices that stay valid until the second run after this one."""
        self.device.wait(self.mark)
        return self.outputs


class _Lane:
    """What one run in flight needs for itself."""

    def __init__(self) -> None:
        self.outgoing = self.incoming = np.empty(0, np.uint8)
        self.landing = Memory(0, 0, None)
        #: By the shapes of the products' arrays: their addresses, and the graph that has those.
        self.graphs: dict[bytes, tuple[bytes, Callable[[], None]]] = {}
        self.mark: Any = None


class CudaGraph:
    """A run is one copy to the device, one graph, and a copy back of each output.

    Runs take turns in two lanes, so one's inputs travel while the one before it computes.
    While `gate` holds anything but 0, the kernels do nothing.
    """

    def __init__(
        self, device: Device, launches: Sequence[Launch | Product], gate: Array | None = None
    ) -> None:
        self._device, self._launches = device, launches
        arguments = [item for launch in launches for item in (gate or 0, *launch.arguments)]
        self._arrays = list(dict.fromkeys(item for item in arguments if isinstance(item, Array)))
        numbers = {array: number for number, array in enumerate(self._arrays)}
        places = [place for place, item in enumerate(arguments) if isinstance(item, Array)]
        self._places = np.array(places, np.intp)
        self._numbers = np.array([numbers[i] for i in arguments if isinstance(i, Array)], np.intp)
        self._arguments = np.array([(_word(item), 0, 0) for item in arguments], np.int64)
        products = (launch for launch in launches if isinstance(launch, Product))
        self._operands = np.array([numbers[a] for one in products for a in one.arguments], np.intp)
        self._lanes = itertools.cycle([_Lane(), _Lane()])

    def run(self, inputs: Mapping[Array, NDArray[Any]], outputs: Sequence[Array] = ()) -> Flight:
        """The inputs are vectors or matrices.

        Pinned ones must stay as they are until the run is over. Others are copied at once.
        """
        device, lane = self._device, next(self._lanes)
        if lane.mark is not None:
            device.wait(lane.mark)
        given, inputs = inputs, {}
        for array, values in given.items():
            if values.dtype != array.dtype:
                raise TypeError(f"expected an array of {array.dtype}, not of {values.dtype}")
            if device.is_pinned(values):
                array.fetch(values)
            else:
                inputs[array] = values
        *starts, end = _starts([self._arguments.nbytes, *(a.nbytes for a in inputs.values())])
        if end > lane.landing.size_bytes:
            self._widen(lane, 2 * end)
        for (array, values), start in zip(inputs.items(), starts[1:], strict=True):
            _view(lane.outgoing, start, values.dtype, values.shape)[...] = values
            array.lie_at(lane.landing.address + start, values.shape)
        described = np.array([(a.address, a.rows, a.columns) for a in self._arrays], np.int64)
        self._arguments[self._places] = described[self._numbers]
        _view(lane.outgoing, 0, np.int64, self._arguments.shape)[...] = self._arguments
        *returns, size_bytes = _starts([array.size_bytes for array in outputs])
        if size_bytes > len(lane.incoming):
            lane.incoming = device.pinned(2 * size_bytes)
        operands = described[self._operands]
        addresses, shapes = operands[:, 0].tobytes(), operands[:, 1:].tobytes()
        if shapes not in lane.graphs or lane.graphs[shapes][0] != addresses:
            lane.graphs[shapes] = addresses, device.capture(list(self._tasks(lane)))

        device.bring(lane.landing.address, lane.outgoing.ctypes.data, end)
        lane.graphs[shapes][1]()
        views = []
        for array, start in zip(outputs, returns, strict=True):
            views.append(_view(lane.incoming, start, array.dtype, (array.rows, array.columns)))
            device.copy(views[-1].ctypes.data, array.address, array.size_bytes)
        lane.mark = device.mark()
        return Flight(device, lane.mark, views)

    def _widen(self, lane: _Lane, size_bytes: int) -> None:
        device = self._device
        outgoing, landing = device.pinned(size_bytes), device.zeros(size_bytes)
        # Queued work zeroes this memory, and may have used it before. Inputs must not overtake it.
        device.wait()
        lane.outgoing, lane.landing, lane.graphs = outgoing, landing, {}

    def _tasks(self, lane: _Lane) -> Iterator[Task]:
        address = lane.landing.address
        for launch in self._launches:
            if isinstance(launch, Product):
                yield from (Task(f"{launch.op}, in cuBLASLt", gemm) for gemm in launch.gemms())
            else:
                yield Task(f"{launch.op}, in the kernel {launch.kernel}", (launch.kernel, address))
            address += _ARGUMENT_BYTES * (1 + len(launch.arguments))


def _word(argument: Array | int | float) -> int:
    if isinstance(argument, float):
        return int(struct.unpack("q", struct.pack("d", argument))[0])
    return 0 if isinstance(argument, Array) else argument


def _starts(sizes_bytes: Sequence[int]) -> list[int]:
    """Where each begins when they lie one behind the other, and where the last ends."""
    padded = (-(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for size in sizes_bytes)
    return list(itertools.accumulate(padded, initial=0))


def _view(
    memory: NDArray[np.uint8], start: int, dtype: DTypeLike, shape: tuple[int, ...]
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, memory.data, start)
