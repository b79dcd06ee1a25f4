"""Raw memory, locks and the floating-point mode, for compiled code. An address is an int64."""

import mmap
import platform
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from slotrain._native import emit_call, emit_prefetch, emits, intrinsic

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLUSH_DENORMALS = 0x9FC0


def _view_as(kind: Any) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(kind))

    def view(typing_context: Any, address: Any) -> Any:
        return kind(types.int64), emit

    return intrinsic(view)


def struct_at(dtype: np.dtype[np.void]) -> Callable[..., Any]:
    """A compiled function that views an address as one element of a structured array."""
    return _view_as(numba.from_dtype(dtype))


int64s = _view_as(types.CPointer(types.int64))
uint32s = _view_as(types.CPointer(types.uint32))
float32s = _view_as(types.CPointer(types.float32))


@emits(types.void)
def zero_bytes(builder: Any, target: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, cgutils.voidptr_t), size, 0)


@emits(types.int64)
def fetch_add(builder: Any, address: Any, amount: Any) -> Any:
    pointer = builder.inttoptr(address, cgutils.intp_t.as_pointer())
    return builder.atomic_rmw("add", pointer, amount, "monotonic")


@emits(types.void)
def advise(builder: Any, address: Any, size: Any, advice: Any) -> None:
    emit_call(builder, "madvise", _I32, address, size, builder.trunc(advice, _I32))


@emits(types.int64)
def map_pages(builder: Any, size: Any) -> Any:
    """Zeroed memory, in huge pages where the system has them, or -1."""
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    given = _I64(0), size, _I32(access), _I32(flags), _I32(-1), _I64(0)
    address = emit_call(builder, "mmap", _I64, *given)
    emit_call(builder, "madvise", _I32, address, size, _I32(getattr(mmap, "MADV_HUGEPAGE", 0)))
    return address


@emits(types.void)
def unmap_pages(builder: Any, address: Any, size: Any) -> None:
    emit_call(builder, "munmap", _I32, address, size)


@emits(types.int64)
def system_call(builder: Any, number: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Linux only. Returns its result, or minus the error's number."""
    result = emit_call(builder, "syscall", _I64, number, a, b, c, d, e)
    error = builder.load(emit_call(builder, "__errno_location", _I32.as_pointer()))
    failed = builder.icmp_signed("<", result, _I64(0))
    return builder.select(failed, builder.neg(builder.sext(error, _I64)), result)


def _mutex_call(name: str) -> Callable[..., Any]:
    @emits(types.boolean)
    def call(builder: Any, address: Any) -> Any:
        return builder.icmp_signed("==", emit_call(builder, name, _I32, address), _I32(0))

    return call


# The system's mutexes, since a waiter must sleep: the holder may need its core.
lock = _mutex_call("pthread_mutex_lock")
try_lock = _mutex_call("pthread_mutex_trylock")
unlock = _mutex_call("pthread_mutex_unlock")
notify_all = _mutex_call("pthread_cond_broadcast")


def _time(builder: Any, clock: int) -> Any:
    cells = cgutils.alloca_once(builder, _I64, size=2)
    emit_call(builder, "clock_gettime", _I32, _I32(clock), cells)
    whole, part = (builder.load(builder.gep(cells, [_I64(i)])) for i in range(2))
    return builder.add(builder.mul(whole, _I64(10**9)), part)


@emits(types.boolean)
def wait(builder: Any, condition: Any, mutex: Any, most_ns: Any) -> Any:
    """Wait on a condition variable. False if the time ran out."""
    until = builder.add(_time(builder, time.CLOCK_REALTIME), most_ns)
    cells = cgutils.alloca_once(builder, _I64, size=2)
    for i, part in enumerate((builder.sdiv, builder.srem)):
        builder.store(part(until, _I64(10**9)), builder.gep(cells, [_I64(i)]))
    status = emit_call(builder, "pthread_cond_timedwait", _I32, condition, mutex, cells)
    return builder.icmp_signed("==", status, _I32(0))


def _swap_mode(builder: Any, mode: Any) -> Any:
    if platform.machine() != "x86_64":
        return mode
    cell = cgutils.alloca_once(builder, _I32)
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), cell)
    previous = builder.load(cell)
    builder.store(mode, cell)
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), cell)
    return previous


@emits(types.int32)
def flush_denormals(builder: Any) -> Any:
    """Make results independent of the calling thread's mode, and return that mode."""
    return _swap_mode(builder, _I32(_FLUSH_DENORMALS))


restore_mode = emits(types.int32, types.int32)(_swap_mode)


@emits(types.void)
def prefetch_to_write(builder: Any, address: Any) -> None:
    """Take a cache line from any other core now, which a store would otherwise wait for."""
    emit_prefetch(builder, address, to_write=True)


@emits(types.void)
def sleep_us(builder: Any, microseconds: Any) -> None:
    emit_call(builder, "usleep", _I32, builder.trunc(microseconds, _I32))


@emits(types.int64)
def nanoseconds(builder: Any) -> Any:
    """The clock of `time.monotonic`."""
    return _time(builder, time.CLOCK_MONOTONIC)
