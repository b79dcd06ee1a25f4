"""A binary tensor of BYTES, in which each element follows its length."""

from typing import Any

import numpy as np
import pyarrow as pa

from slotrain._native import I64, U8, jit
from slotrain.errors import InputError

_LENGTH_BYTES = 4


def elements_in(content: bytes | memoryview) -> Any:
    text, offsets = _split(np.frombuffer(content, np.uint8))
    if not len(offsets):
        raise InputError("its last element is cut off")
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


@jit
def _split(content: U8) -> tuple[U8, I64]:
    """Their bytes and their offsets. There are no offsets if the last one is cut off."""
    text = np.empty(len(content), np.uint8)
    offsets = np.zeros(len(content) // _LENGTH_BYTES + 1, np.int64)
    at = count = 0
    while at + _LENGTH_BYTES <= len(content):
        size = 0
        for byte in range(_LENGTH_BYTES):
            size |= int(content[at + byte]) << 8 * byte
        at += _LENGTH_BYTES + size
        if at <= len(content):
            for byte in range(size):
                text[offsets[count] + byte] = content[at - size + byte]
            offsets[count + 1], count = offsets[count] + size, count + 1
    return text, offsets[: count + 1 if at == len(content) else 0]
