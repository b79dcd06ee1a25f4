"""A kernel: a function that writes into its arguments, with a plain twin that specifies it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from slotrain._native import F32, I32, I64

# A kernel's annotations say how it sees each buffer: as rows and columns, or flat.
Matrix: TypeAlias = Annotated[F32, "float32", 2]
Floats: TypeAlias = Annotated[F32, "float32", 1]
Ints: TypeAlias = Annotated[I32, "int32", 1]
Longs: TypeAlias = Annotated[I64, "int64", 1]

KERNELS: dict[str, "Kernel"] = {}


@dataclass(frozen=True)
class Kernel:
    name: str
    #: Source for numba. Its parameters are of the four types above, `int` or `float`.
    function: Callable[..., None]
    #: NumPy, with the same parameters.
    twin: Callable[..., None]


def kernel(twin: Callable[..., None]) -> Callable[[Callable[..., None]], Kernel]:
    def register(function: Callable[..., None]) -> Kernel:
        declared = Kernel(function.__name__, function, twin)
        if KERNELS.setdefault(declared.name, declared) is not declared:
            raise ValueError(f"two kernels are named {declared.name}")
        return declared

    return register
