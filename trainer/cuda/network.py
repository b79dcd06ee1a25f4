"""A network whose weights are on a GPU, and plans bound to that GPU's kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slotrain._native import F32
from slotrain._native.cuda.device import THREADS, Device, source_of
from slotrain._native.cuda.program import Array, CudaGraph, Launch, Product
from slotrain.dataset.slots import Layout
from slotrain.errors import InputError
from slotrain.pserver.cuda.tables import TABLE_KERNELS
from slotrain.trainer.cuda.products import Products, padded_rows
from slotrain.trainer.graph.calls import Buffer, Call, Calls
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.plan import Plan
from slotrain.trainer.network.network import Network, op_name

#: Room for the parts of sums that are made in two passes.
_PARTS_FLOATS = 1 << 22


def kernel_source() -> str:
    return source_of([TABLE_KERNELS, Path(__file__).parent])


class CudaNetwork(Network):
    """The host's arrays of weights, statistics and moments are current only within `on_host`."""

    def __init__(self, graph: Graph, layout: Layout, seed: int, bf16: bool, device: Device) -> None:
        self.device = device
        self._kept: list[tuple[F32, Array]] = []
        self._is_on_host = False
        #: Its programs run one after the other, so they can share this.
        self.parts = Array(device, np.float32).resize(_PARTS_FLOATS)
        super().__init__(graph, layout, seed, bf16)
        size_bytes = self.gradients.nbytes
        self.gradients = device.pinned(size_bytes)[:size_bytes].view(np.float32)
        self.gradients[:] = 0

    def kept(self, array: F32) -> Array:
        """The device's copy, which all programs share."""
        for here, there in self._kept:
            if here is array:
                return there
        self._kept.append((array, Array(self.device, np.float32).write(array)))
        return self._kept[-1][1]

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        if self._is_on_host:
            yield
            return
        for here, there in self._kept:
            here[:] = there.read()[0]
        self._is_on_host = True
        try:
            yield
        finally:
            self._is_on_host = False
        for here, there in self._kept:
            there.write(here)

    def runner(self, calls: Calls) -> "BoundPlan":
        return BoundPlan(self, calls)


class BoundPlan:
    """A `Runner` on a GPU. What is bound, and not kept, travels with every run."""

    def __init__(self, network: CudaNetwork, calls: Calls) -> None:
        self._network, self._calls, device = network, calls, network.device
        self._arrays: dict[Buffer, Array] = {}
        #: What is bound to the buffers that a run reads from the host.
        self.inputs: dict[Array, NDArray[Any]] = {}
        self._outputs: dict[Array, NDArray[Any]] = {}
        self._written: list[Buffer] = []
        if isinstance(calls, Plan):
            self._written += calls.weight_gradients, calls.row_gradients
        self._is_training = isinstance(calls, Plan) and calls.training
        #: The loss and the flag on the gradients, which come back with each run in training.
        self.verdict: dict[Buffer, Array] = {}
        self._fetched: dict[Buffer, NDArray[Any]] = {}
        self._rows: int | None = None
        self._per_block: list[Array] = []
        self._sums, self._peak = Array(device, np.int64), Array(device, np.int32).resize(1)
        self._products = Products(device, calls, self.on_device, network.parts)
        self.launches = [launch for call in calls.calls for launch in self._named(call)]
        if isinstance(calls, Plan) and calls.training and calls.graph.loss is not None:
            verdict = calls.values[calls.graph.loss].data, calls.spoilt
            self.verdict = {buffer: self.on_device(buffer) for buffer in verdict}
        self._program = CudaGraph(device, self.launches)

    def extend(self, launches: Sequence[Launch]) -> None:
        """Make these the end of every run."""
        self.launches += launches
        self._program = CudaGraph(self._network.device, self.launches)

    def per_block(self, dtype: DTypeLike, columns: int) -> Array:
        """A matrix with a row for each THREADS rows of a batch."""
        self._per_block.append(Array(self._network.device, dtype).resize(0, columns))
        self._rows = None
        return self._per_block[-1]

    def on_device(self, buffer: Buffer) -> Array:
        if buffer not in self._arrays:
            base = self.on_device(buffer.base) if buffer.base else None
            array = Array(self._network.device, buffer.dtype, base, buffer.offset)
            if buffer in self._calls.constants:
                array.write(self._calls.constants[buffer])
            elif buffer.per_row:
                array.resize((self._rows or 0) * buffer.rows, buffer.columns)
            elif buffer not in self._calls.external:
                array.resize(buffer.rows, buffer.columns)
            self._arrays[buffer] = array
        return self._arrays[buffer]

    def bind(self, buffer: Buffer, array: NDArray[Any] | Array) -> None:
        own = self.on_device(buffer)
        if isinstance(array, Array):
            own.become(array)
            self.inputs.pop(own, None)
        elif buffer not in self._written:
            self.inputs[own] = array
        elif self._is_training:
            self._outputs[own] = array
            self.make_output(buffer, array.size)

    def keep(self, buffer: Buffer, array: NDArray[Any]) -> None:
        self.on_device(buffer).become(self._network.kept(array))

    def make_output(self, buffer: Buffer, size: int) -> None:
        """Give the weights' or the rows' gradients memory on the device."""
        self.on_device(buffer).resize(1, size)
        if buffer is self._written[-1]:
            self._sums.resize(size)

    def set_rows(self, rows: int) -> None:
        self._fetched = {}
        if rows != self._rows:
            self._rows = None  # in case memory runs out on the way
            for buffer, array in self._arrays.items():
                if buffer.per_row:
                    for room in padded_rows(rows), rows:  # Products write to the padded end.
                        array.resize(room * buffer.rows, buffer.columns)
            self._products.set_rows(rows)
            for array in self._per_block:
                array.resize(-(-rows // THREADS), array.columns)
            self._rows = rows

    def array(self, buffer: Buffer) -> NDArray[Any]:
        if buffer in self._fetched:
            return self._fetched[buffer]
        padded = self._products.read(buffer, self._rows or 0)
        return self.on_device(buffer).read() if padded is None else padded

    def run(self) -> None:
        if not self.launches:
            return
        device = self._network.device
        flight = self._program.run(self.inputs, list(self.verdict.values()))
        if self._outputs:
            for source, target in self._outputs.items():
                device.copy(target.ctypes.data, source.address, target.nbytes)
            device.wait()
            self._fetched = dict(zip(self.verdict, flight.outputs, strict=True))

    def _named(self, call: Call) -> list[Launch | Product]:
        calls, op = self._calls, "the dense optimizer"
        if isinstance(calls, Plan):
            author = calls.authors.get(call)
            op = op_name(calls.graph, *author) if author else "the backward pass"
        launches = self._products.lower(call) or self._lower(call)
        for launch in launches:
            if isinstance(launch, Launch) and launch.kernel not in self._network.device.kernels:
                raise InputError(
                    f"{op} cannot run on a GPU, which has no kernel {launch.kernel}; use the CPU"
                )
        return [launch._replace(op=op) for launch in launches]

    def _lower(self, call: Call) -> Sequence[Launch]:
        """Most calls are one launch. Those in which threads must meet are cut where they do."""
        name, parts, peak, sums = call.kernel.name, self._network.parts, self._peak, self._sums
        arguments = tuple(self.on_device(a) if isinstance(a, Buffer) else a for a in call.arguments)
        match name, arguments:
            case "unpool" | "unpool_weighted", (rows, out, starts, offsets, _, fields, slots, *own):
                bags = (starts, offsets, fields, slots, *own) if own else ()
                return [
                    Launch("fill", (peak, 0.0)),
                    Launch("find_weighted_peak" if own else "find_peak", (peak, out, *bags)),
                    Launch(name, (sums, *arguments[1:], peak)),
                    Launch("join_unpool", (rows, sums, out, offsets, fields, slots, peak)),
                ]
            case "check_finite", (spoilt, *gradients):
                joining = Launch("join_check_finite", (spoilt, parts))
                return [Launch(name, (parts, *gradients)), joining]
            case "measure_columns", _:
                return [Launch(name, arguments[:3]), Launch("track_columns", arguments)]
            case "shuffle_rows", (out, x, index, clock, salt, back):
                moving = Launch(name, (out, x, index, back))
                return [moving] if back else [Launch("draw_cycle", (index, clock, salt)), moving]
        return [Launch(name, arguments)]
