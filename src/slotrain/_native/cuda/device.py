"""One GPU. The back end's only calls of CuPy are here."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native.cuda.cublas import WORKSPACE_BYTES, Cublas, Gemm
from slotrain.errors import InputError, SlotrainError

THREADS = 256
OPTIONS = ("--std=c++17",)
_BLOCKS_PER_PROCESSOR = 4
#: The first with tensor cores for bf16.
_LEAST_CAPABILITY = 80
#: How the runtime, the driver and cuBLASLt say it. All three take memory past CuPy's pool.
_NO_MEMORY = re.compile("cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|STATUS_ALLOC_FAILED")


class DeviceMemoryError(SlotrainError):
    pass


class Task(NamedTuple):
    """A node of a graph."""

    #: For a message.
    name: str
    #: A kernel with the address of its arguments, or a product.
    work: tuple[str, int] | Gemm


class Memory(NamedTuple):
    address: int
    size_bytes: int
    #: The memory is freed with it.
    owner: Any


def source_of(folders: Iterable[Path]) -> str:
    """The kernels in some folders, as one text."""
    own = Path(__file__).parent
    files = [file for folder in folders for file in sorted(folder.glob("*.cu"))]
    texts = (f'#line 1 "{f.name}"\n{f.read_text()}' for f in (own / "prelude.cuh", *files))
    return f"#define THREADS {THREADS}\n" + "".join(texts)


@functools.cache
def suit_driver() -> None:
    """CuPy and nvmath take what is loaded, and else any of CUDA 13's libraries that PyTorch has."""
    with contextlib.suppress(OSError, importlib.metadata.PackageNotFoundError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
        for wheel in ("nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12") * (version.value < 13_000):
            for file in importlib.metadata.files(wheel) or ():
                if re.fullmatch(r"lib(nvrtc|nvrtc-builtins|cublasLt)\.so[.\d]+", file.name):
                    ctypes.CDLL(str(file.locate()))


def count_gpus() -> int:
    """At least 1. Otherwise an `InputError` says what is missing."""
    suit_driver()  # The import of CuPy already loads cuBLASLt.
    try:
        import cupy
        from nvmath.bindings import cublasLt  # noqa: F401
    except Exception as error:  # A broken installation raises more than ImportError.
        raise InputError(
            f"a GPU needs CuPy and nvmath-python, which cannot be imported ({error}); install"
            " slotrain with its `gpu` extra for CUDA 12, as in pip install '.[gpu]', or with"
            " `gpu-cuda13`, or use the CPU"
        ) from None
    try:
        count, cause = cupy.cuda.runtime.getDeviceCount(), "it counts 0 devices"
    except RuntimeError as error:
        count, cause = 0, str(error)
    if not count:
        raise InputError(
            f"CuPy finds no GPU ({cause}); check the NVIDIA driver with nvidia-smi, and"
            " CUDA_VISIBLE_DEVICES, or use the CPU"
        )
    return int(count)


class Device:
    """Work is queued in order on one stream, beside which a second only brings inputs.

    One thread at a time may use it.
    """

    def __init__(self, number: int, source: str) -> None:
        if number >= (count := count_gpus()):
            raise InputError(f"there is no gpu:{number}; the last is gpu:{count - 1}")
        import cupy
        import cupyx
        from nvmath.bindings import cublasLt

        self.number, self._cupy, self._cupyx, self._lt = number, cupy, cupyx, cublasLt
        self.kernels = frozenset(re.findall(r"^KERNEL\((\w+)", source, re.MULTILINE))
        #: While it is set, new graphs wait after each task, so that a fault has the task's name.
        self.one_by_one = False
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        with self._explaining("its start"):
            self._device = cupy.cuda.Device(number)
            if (capability := int(self._device.compute_capability)) < _LEAST_CAPABILITY:
                raise InputError(
                    f"gpu:{number} has compute capability {capability / 10}, and slotrain needs"
                    f" {_LEAST_CAPABILITY / 10} or later; use another GPU, or the CPU"
                )
            self._blocks = _BLOCKS_PER_PROCESSOR * self._device.attributes["MultiProcessorCount"]
            with self._device:
                self._work, self._inputs = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        with self._current("compiling the kernels"):
            module = cupy.RawModule(code=source, options=OPTIONS)
            module.compile()
        self._kernel = functools.cache(module.get_function)
        self._workspace = self.zeros(WORKSPACE_BYTES)
        with self._current("the start of cuBLASLt"):
            self._cublas = Cublas(cublasLt, number, self._work.ptr, self._workspace.address)

    def versions(self) -> str:
        """The device's name and its software, as far as they can still be asked."""
        cuda, parts = self._cupy.cuda, []
        questions: list[Callable[[], str]] = [
            lambda: cuda.runtime.getDeviceProperties(self.number)["name"].decode(),
            lambda: f"driver for CUDA {_dotted(cuda.runtime.driverGetVersion())}",
            lambda: f"runtime {_dotted(cuda.runtime.runtimeGetVersion())}",
            lambda: "NVRTC {}.{}".format(*cuda.nvrtc.getVersion()),
            lambda: f"cuBLASLt {self._lt.get_version()}",
            lambda: f"CuPy {self._cupy.__version__}",
            lambda: f"nvmath-python {importlib.metadata.version('nvmath-python')}",
        ]
        for question in questions:
            with contextlib.suppress(Exception):
                parts.append(question())
        return ", ".join(parts)

    def fault(self, what: str) -> SlotrainError:
        return SlotrainError(
            f"gpu:{self.number} {what}. Versions: {self.versions()}. Check that the driver suits"
            " them, and that the `gpu` or `gpu-cuda13` extra is whole; or use the CPU"
        )

    def zeros(self, size_bytes: int) -> Memory:
        with self._current():
            array = self._cupy.zeros(max(size_bytes, 1), np.uint8)
        return Memory(array.data.ptr, size_bytes, array)

    def pinned(self, size_bytes: int) -> NDArray[np.uint8]:
        """Host memory that the device can copy from and to while the host goes on."""
        with self._current():
            try:
                array: NDArray[np.uint8] = self._cupyx.empty_pinned(max(size_bytes, 1), np.uint8)
            except self._cupy.cuda.runtime.CUDARuntimeError as error:
                raise SlotrainError(
                    f"the host cannot pin {size_bytes:,} bytes for gpu:{self.number} ({error})."
                    " Lower train.batch_size, or free some of the host's memory"
                ) from None
        self._pinned[id(array)] = array
        return array

    def is_pinned(self, array: NDArray[Any]) -> bool:
        """Whether it is a contiguous view of what `pinned` gave."""
        return id(array.base) in self._pinned and array.flags.c_contiguous

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        """Between any two addresses. Host memory must be left alone until a `mark` is reached."""
        self._copy(target, source, size_bytes, self._work)

    def bring(self, target: int, source: int, size_bytes: int) -> None:
        """Copy beside the work queued so far, which must not use `target`. Later work waits."""
        self._copy(target, source, size_bytes, self._inputs)
        with self._current():
            self._work.wait_event(self._inputs.record(self._cupy.cuda.Event(disable_timing=True)))

    def capture(self, tasks: Sequence[Task]) -> Callable[[], None]:
        """A call that queues these as one graph. Products are run once now, as they stand."""
        if self.one_by_one:
            singles = [(task.name, self._graph_of([task])) for task in tasks]
            return functools.partial(self._walk, singles)
        return functools.partial(self._replay, self._graph_of(tasks))

    def _graph_of(self, tasks: Sequence[Task]) -> Any:
        with contextlib.suppress(DeviceMemoryError):
            return self._captured(tasks)
        self.wait()
        with self._current():  # The driver and cuBLASLt cannot use what CuPy's pool has kept.
            self._cupy.get_default_memory_pool().free_all_blocks()
        return self._captured(tasks)

    def _captured(self, tasks: Sequence[Task]) -> Any:
        with self._current("the capture of a graph"), contextlib.ExitStack() as descriptors:
            calls = [(task.name, self._prepare(task, descriptors)) for task in tasks]
            self._work.begin_capture()
            try:
                for name, call in calls:
                    with self._explaining(name):
                        call()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It would hide the cause.
                    self._work.end_capture()
                raise
            return self._work.end_capture()

    def _prepare(self, task: Task, descriptors: contextlib.ExitStack) -> Callable[[], None]:
        """Do all that a capture might not allow, such as the loading of a kernel."""
        with self._explaining(task.name):
            if not isinstance(task.work, Gemm):
                kernel, arguments = self._kernel(f"run_{task.work[0]}"), (np.uint64(task.work[1]),)
                return functools.partial(kernel, (self._blocks,), (THREADS,), arguments)
            multiply = self._cublas.prepare(task.work, descriptors)
            multiply()
            if self.one_by_one:
                self._work.synchronize()
            return multiply

    def _replay(self, graph: Any) -> None:
        with self._current():
            graph.launch(self._work)

    def _walk(self, graphs: Sequence[tuple[str, Any]]) -> None:
        for name, graph in graphs:
            with self._current(name):
                graph.launch(self._work)
                self._work.synchronize()

    def mark(self) -> Any:
        """The end of the work queued so far."""
        with self._current():
            return self._work.record(self._cupy.cuda.Event(disable_timing=True))

    def wait(self, mark: Any = None) -> None:
        """For a mark, or for all work."""
        with self._current():
            (self._work if mark is None else mark).synchronize()

    def _copy(self, target: int, source: int, size_bytes: int, stream: Any) -> None:
        runtime = self._cupy.cuda.runtime
        if size_bytes:
            with self._current():
                runtime.memcpyAsync(target, source, size_bytes, runtime.memcpyDefault, stream.ptr)

    @contextlib.contextmanager
    def _current(self, doing: str = "its queued work") -> Iterator[None]:
        with self._explaining(doing), self._device, self._work:
            yield

    @contextlib.contextmanager
    def _explaining(self, doing: str) -> Iterator[None]:
        try:
            yield
        except SlotrainError:
            raise
        except Exception as error:  # The libraries' errors have no other base in common.
            cause = f"{type(error).__name__}: {error}"
            if not isinstance(error, MemoryError) and not _NO_MEMORY.search(cause):
                raise self.fault(f"failed in {doing} ({cause})") from None
            raise DeviceMemoryError(
                f"gpu:{self.number} is out of memory ({error}). Lower train.batch_size,"
                " model.embedding_dim or model.hidden, give long slots a max_len, or share the"
                " step among more GPUs with train.workers"
            ) from None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
