"""`load` and `put` for loops along a run of floats: they mask only its tail, as masks are slow."""

from typing import Any

from slotrain._native import inline
from slotrain._native.vector import SPAN, load, put
from slotrain.trainer.cpu.vectors import FLOAT_BYTES


@inline
def read(address: int, start: int, count: int) -> Any:
    at = address + start * FLOAT_BYTES
    return load(at, 0, SPAN) if start + SPAN <= count else load(at, 0, count - start)


@inline
def write(address: int, start: int, count: int, value: Any) -> None:
    if start + SPAN <= count:
        put(address + start * FLOAT_BYTES, 0, SPAN, value)
    else:
        put(address + start * FLOAT_BYTES, 0, count - start, value)
