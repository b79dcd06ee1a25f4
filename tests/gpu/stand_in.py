"""Stands in for the few calls of CuPy that slotrain makes, and runs the kernels through host.h.

It is as late as CUDA may be: queued work runs only once something waits for it. Or, with
`eager_inputs`, copies from the host overtake all other work. Either shows up a missing wait.
g++ compiles the kernels' own source with host.h, which checks indices and runs threads in a
changing order. cublas_stand_in.py does the same for cuBLASLt.

`make test` holds ops, models, optimizers, metrics, steps and jobs to the CPU's over this stand-in,
test_compile.py has NVRTC compile every kernel for sm_80 and sm_90, and real_cublas.py gives our
descriptors to the real library. `make test-long` adds jobs on Ray with two such GPUs. Every kernel
runs here, but this cannot cover:

- cuBLASLt's own kernels, and whether it has an algorithm for each product;
- CuPy and the driver themselves, the device's `expf` and the like, and its flushing of denormals;
- races that need threads to run at the same moment.

`make test-gpu` repeats the tests on a device. It also checks that the AUC is within 0.002 of the
CPU's and that a rerun is bit-identical: on synthetic rows, and on the Criteo sample if present.
"""

import collections
import contextlib
import ctypes
import functools
import random
import subprocess
import tempfile
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np

from tests.gpu.cublas_stand_in import CublasLt

#: What it stands in for.
MODULES = "cupy", "cupyx", "nvmath.bindings"
#: host.h runs one launch at a time.
_LOCK = threading.RLock()


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        names = {2: "cudaErrorMemoryAllocation", 100: "cudaErrorNoDevice"}
        super().__init__(names.get(status, "cudaErrorUnknown"))
        self.status = status


class CUDADriverError(RuntimeError):
    pass


def _aligned(size_bytes):
    """As CuPy's, it starts at a multiple of 512, and is not a view of another array."""
    memory = bytearray(b"\xff") * (size_bytes + 512)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % 512
    return np.ndarray(size_bytes, np.uint8, memory, start)


@functools.cache
def _library(code):
    with tempfile.TemporaryDirectory() as folder:
        header, library = Path(__file__).with_name("host.h"), f"{folder}/kernels.so"
        options = "-std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -x c++"
        command = ["g++", *options.split(), "-include", header, "-o", library, "-"]
        subprocess.run(command, input=code, text=True, check=True)
        loaded = ctypes.CDLL(library)
    loaded.host_launch.restype = ctypes.c_char_p
    return loaded


class DeviceArray:
    """What `cupy.zeros` and `cupy.asarray` give. Its values are reached by `get`."""

    def __init__(self, values, device):
        self._values, self.device = values, device
        self.data = types.SimpleNamespace(ptr=values.ctypes.data)

    def get(self):
        return self._values.copy()


def blocks_of(weak):
    """Its items. `items` would fail if another thread added one meanwhile."""
    return [(ref.key, block) for ref in weak.valuerefs() if (block := ref()) is not None]


class StandIn:
    """Has the attributes of all MODULES."""

    __version__ = "14.2.0"

    def __init__(self, gpus=2, capability="90"):
        self.eager_inputs = False
        self.limit_bytes, self.used_bytes = None, 0
        #: What the pool keeps of freed memory, and what a graph needs from outside the pool.
        self.pooled_bytes = self.graph_bytes = 0
        self.launched, self.calls = set(), collections.Counter()
        #: If set, the only kernels that are queued. And the processor time spent as a device.
        self.only, self.busy_s = None, 0.0
        #: Kernels that do nothing, as on a faulty device.
        self.idle = set()
        self.cublasLt = CublasLt(self)
        #: By address.
        self.memory, self.pinned = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        self.order = random.Random(0)
        self._streams, self._current = weakref.WeakValueDictionary(), threading.local()
        machine = self

        class Device:
            compute_capability = capability
            attributes = types.MappingProxyType({"MultiProcessorCount": 1})

            def __init__(self, number):
                self.id = number

            def __enter__(self):
                machine.stack("devices").append(self)

            def __exit__(self, *failure):
                machine.stack("devices").pop()

        self.cuda = types.SimpleNamespace(
            Device=Device,
            Stream=functools.partial(_Stream, self),
            Event=functools.partial(_Event, self),
            is_available=lambda: gpus > 0,
            nvrtc=types.SimpleNamespace(getVersion=lambda: (12, 9)),
            runtime=types.SimpleNamespace(
                CUDARuntimeError=CUDARuntimeError,
                getDeviceCount=functools.partial(self._count, gpus),
                getDeviceProperties=lambda number: {"name": b"Stand-in"},
                driverGetVersion=lambda: 13010,
                runtimeGetVersion=lambda: 12090,
                memcpyAsync=self._copy,
                memcpyDefault=4,
            ),
        )

    def stack(self, name):
        return vars(self._current).setdefault(name, [])

    def stream(self):
        stream = self.stack("streams")[-1]
        assert stream.device == self.stack("devices")[-1].id
        return stream

    @contextlib.contextmanager
    def playing(self):
        with _LOCK:
            began, before = time.thread_time(), self.busy_s
            yield
            self.busy_s = before + time.thread_time() - began

    def _count(self, gpus):
        if not gpus:
            raise CUDARuntimeError(100)
        return gpus

    def zeros(self, shape, dtype):
        if self.limit_bytes is not None and self.used_bytes + shape > self.limit_bytes:
            raise OutOfMemoryError(f"Out of memory allocating {shape:,} bytes")
        values, stream = _aligned(shape).view(dtype), self.stream()
        self.used_bytes += shape
        self.pooled_bytes = max(self.pooled_bytes - shape, 0)
        stream.add(functools.partial(values.fill, 0))
        array = DeviceArray(values, self.stack("devices")[-1])
        self.memory[array.data.ptr] = array
        weakref.finalize(array, self._free, stream, values)
        return array

    def _free(self, stream, values):
        """CuPy's pool gives freed memory only to later work on the same stream."""
        self.used_bytes -= values.nbytes
        self.pooled_bytes += values.nbytes
        stream.queue.append(functools.partial(values.fill, 0xFF))

    def get_default_memory_pool(self):
        assert self.stream().captured is None, "freeing may not be captured"
        return types.SimpleNamespace(free_all_blocks=lambda: setattr(self, "pooled_bytes", 0))

    def asarray(self, a):
        assert a.dtype.kind in "biuf"
        return DeviceArray(a.copy(), self.stack("devices")[-1])

    def empty_pinned(self, shape, dtype):
        assert dtype is np.uint8 and self.stream().captured is None, "this may not be captured"
        array = _aligned(shape)
        self.pinned[array.ctypes.data] = array
        return array

    def holds(self, device, address, size_bytes):
        return any(
            one.device.id == device and 0 <= address - start <= one._values.nbytes - size_bytes
            for start, one in blocks_of(self.memory)
        )

    def RawModule(self, code, options):
        device = self.stack("devices")[-1].id

        def get_function(name):
            assert self.stream().captured is None, "loading a kernel may not be captured"
            return functools.partial(self._launch, _library(code), name, device)

        return types.SimpleNamespace(compile=lambda: _library(code), get_function=get_function)

    def _launch(self, library, name, device, grid, block, args):
        (address,), kernel = args, getattr(library, name)
        assert type(address) is np.uint64 and self.stream().device == device

        def run():
            self.launched.add(own)
            order = self.order.getrandbits(31)
            fault = library.host_launch(kernel, ctypes.c_void_p(int(address)), *grid, *block, order)
            assert fault is None, f"{name}: {fault.decode()}"

        own = name.removeprefix("run_")
        if own not in self.idle and (self.only is None or own in self.only):
            self.stream().add(run, capturable=True)

    def _copy(self, dst, src, size, kind, stream):
        assert all(type(word) is int for word in (dst, src, size)) and size > 0
        queue = self._streams[stream]
        with self.playing():
            blocks = blocks_of(self.pinned)
            pinned = [one for at, one in blocks for x in (dst, src) if 0 <= x - at < one.nbytes]
        self.calls["pinned copy" if pinned else "other copy"] += 1
        # CuPy's pool keeps pinned memory mapped once it is freed.
        queue.add(lambda kept=pinned: ctypes.memmove(dst, src, size))
        if self.eager_inputs and queue is not self.stream():
            queue.run_until(queue.added)


class _Event:
    def __init__(self, machine, disable_timing):
        self._machine = machine

    def synchronize(self):
        self._machine.calls["wait for a mark"] += 1
        self.reach()


class _Stream:
    def __init__(self, machine, non_blocking):
        self._machine, self.ptr, self.device = machine, id(self), machine.stack("devices")[-1].id
        machine._streams[self.ptr] = self
        self.queue, self.captured = collections.deque(), None
        self.added = self._done = 0

    def __enter__(self):
        assert self.device == self._machine.stack("devices")[-1].id
        self._machine.stack("streams").append(self)

    def __exit__(self, *failure):
        self._machine.stack("streams").pop()

    def add(self, work, capturable=False, touches=()):
        if self.captured is not None:
            assert capturable, "this call may not be captured"
            self.captured.append((work, touches))
            return
        for span in touches:
            assert self._machine.holds(self.device, *span), "not within live memory of this device"
        self.added += 1
        self.queue.extend([work, self._count])

    def _count(self):
        self._done += 1

    def run_until(self, count):
        assert self.captured is None, "a stream that is captured cannot be waited for"
        with self._machine.playing():
            while self._done < count:
                self.queue.popleft()()

    def synchronize(self):
        self._machine.calls["wait for all"] += 1
        self.run_until(self.added)

    def record(self, event):
        assert self.captured is None, "a captured event cannot be waited for"
        event.reach = functools.partial(self.run_until, self.added)
        return event

    def wait_event(self, event):
        self.add(event.reach)

    def begin_capture(self):
        assert self.captured is None
        self._machine.calls["capture"] += 1
        self.captured = []

    def end_capture(self):
        works, self.captured, machine = self.captured, None, self._machine
        needed = machine.used_bytes + machine.pooled_bytes + machine.graph_bytes
        if machine.graph_bytes and needed > machine.limit_bytes:
            raise CUDARuntimeError(2)

        def launch(stream):
            self._machine.calls["replay"] += 1
            with self._machine.playing():
                for work, touches in works:
                    stream.add(work, touches=touches)

        return types.SimpleNamespace(launch=launch)
