"""What all compiled code shares: the decorators, a sound cache, and a few primitives."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

# numba would import this in a kernel's first call, and two threads that do so at once can hit a
# RecursionError (CPython's gh-149728).
import numpy.ma
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numpy.typing import NDArray

from slotrain._native.dispatchers import Cached, Linked

F32: TypeAlias = NDArray[np.float32]
F64: TypeAlias = NDArray[np.float64]
I32: TypeAlias = NDArray[np.int32]
I64: TypeAlias = NDArray[np.int64]
U8: TypeAlias = NDArray[np.uint8]
U64: TypeAlias = NDArray[np.uint64]

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent.parent
_OWN_IMPORT = re.compile(r"^from slotrain\.([\w.]+) import (\([^)]*|.*)", re.MULTILINE)
_COMPILED = re.compile(rb"numba|_native import[^\n]*\b(jit|inline|intrinsic|emits)\b|@jit|@inline")
#: numba freezes a constant's value into the code.
_CONSTANT = re.compile(r"\b[A-Z][A-Z\d_]+\b")


def _gives_compiled_code(file: Path) -> bool:
    return file.name == "__init__.py" or bool(_COMPILED.search(file.read_bytes()))


@functools.cache
def source_stamp(path: str) -> bytes:
    """A digest of a source file and of those that give it compiled code or constants, at any depth.

    numba's own stamp covers one file, so it would serve stale code after a helper changed.
    """
    source = Path(path).read_text(encoding="utf-8")
    digest = hashlib.sha256(source.encode())
    for module, names in _OWN_IMPORT.findall(source):
        place = _PACKAGE.joinpath(*module.split("."))
        # From a package come its modules, and whatever its `__init__.py` defines or passes on.
        within = (place / f"{name}.py" for name in ("__init__", *re.findall(r"\w+", names)))
        for imported in filter(Path.exists, (place.with_suffix(".py"), *within)):
            if _CONSTANT.search(names) or _gives_compiled_code(imported):
                digest.update(source_stamp(str(imported)))
    return digest.digest()


def jit(function: Function) -> Function:
    """Compile on first use, cached on disk, to run without the GIL."""
    return cast(Function, Cached(function, source_stamp(function.__code__.co_filename)))


def inline(function: Function) -> Function:
    """A helper that only compiled code calls, and LLVM inlines. It has no cache of its own."""
    return cast(Function, Linked(function, forceinline=True))


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """numba's `intrinsic`, for code that writes LLVM instructions itself."""
    return cast(Callable[..., Any], extending.intrinsic(typer))


def emits(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An intrinsic of fixed types, from a function of an llvmlite builder and the arguments.

    With no `kinds`, every argument is an int64.
    """

    def define(build: Callable[..., Any]) -> Callable[..., Any]:
        count = len(inspect.signature(build).parameters) - 1

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return build(builder, *arguments)

        # numba reads the parameters from the wrapped function, and would pack `*given` in a tuple.
        @functools.wraps(build)
        def typer(typing_context: Any, *given: Any) -> Any:
            return result(*(kinds or [types.int64] * count)), emit

        return intrinsic(typer)

    return define


def by_address(load: Any) -> Callable[..., Any]:
    """An intrinsic of (`code_address`, arguments) that calls the one signature of a loaded kernel.

    A call by name would copy the kernel into its caller, and compile it a second time. `load` is
    a function that returns the kernel, or else its signature, so that it may never be loaded.
    """

    def typer(typing_context: Any, address: Any, given: Any) -> Any:
        (inner,) = load().nopython_signatures if callable(load) else [load]

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.call_conv.get_function_type(inner.return_type, inner.args)
            code = builder.inttoptr(arguments[0], kind.as_pointer())
            each = zip(cgutils.unpack_tuple(builder, arguments[1]), given, inner.args, strict=True)
            values = [context.cast(builder, *one) for one in each]
            call = context.call_conv.call_function
            status, result = call(builder, code, inner.return_type, inner.args, values)
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return inner.return_type(types.int64, given), emit

    return intrinsic(typer)


def code_address(kernel: Any) -> int:
    (compiled,) = kernel.overloads.values()
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@inline
def mix64(x: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a bijection in which every input bit moves every output bit.

    Saved models depend on it, through shards and first values, so it never changes.
    """
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call a function of LLVM or of the C library, which returns the type `result`."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def emit_prefetch(builder: Any, address: Any, to_write: bool = False) -> None:
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    hints = map(ir.IntType(32), (int(to_write), 3, 1))
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *hints)


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, cgutils.intp_t)

    return types.int64(array), emit


@emits(types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Start loading the cache line at an integer address. A wrong address is harmless."""
    emit_prefetch(builder, address)


@emits(types.void)
def copy_bytes(builder: Any, target: Any, source: Any, size: Any) -> None:
    target, source = (builder.inttoptr(at, cgutils.voidptr_t) for at in (target, source))
    cgutils.raw_memcpy(builder, target, source, size, 1)
