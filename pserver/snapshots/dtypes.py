"""The bytes of a saved row. `kernels/lookup.py` decodes them to the same bits."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, U8

Dtype = Literal["fp32", "fp16", "int8"]
ELEMENTS = {"fp32": np.float32, "fp16": np.float16, "int8": np.uint8}

#: An int8 row starts with its scale and its bias. They are bfloat16, which has float32's range.
_HEAD_BYTES, _CODE_MAX = 4, 255
_LOW_HALF = 0xFFFF


def row_bytes(dtype: Dtype, width: int) -> int:
    return {"fp32": 4 * width, "fp16": 2 * width, "int8": _HEAD_BYTES + width}[dtype]


def dtype_for(asked: Dtype, width: int) -> Dtype:
    """A narrow row gains nothing from int8, because of its scale and bias."""
    gains = row_bytes("int8", width) < row_bytes("fp16", width)
    return "fp16" if asked == "int8" and not gains else asked


def encode(weights: F32, dtype: Dtype) -> U8:
    """A row that does not fit decodes to numbers that are not finite."""
    with np.errstate(all="ignore"):
        if dtype != "int8":
            return weights.astype(ELEMENTS[dtype], "C").view(np.uint8)
        # Both are rounded outwards, so that the codes span the row.
        columns = np.ascontiguousarray(weights.T)  # NumPy is slow to reduce short rows.
        least = columns.min(axis=0)
        bias = _bfloat16(least, away_from_zero=least < 0)
        scale = _bfloat16((columns.max(axis=0) - bias) / _CODE_MAX, away_from_zero=True)
        codes = np.rint((columns - bias) / np.where(scale > 0, scale, 1)).clip(0, _CODE_MAX)
        heads = (np.column_stack([scale, bias]).view(np.uint32) >> 16).astype(np.uint16)
        rows = np.empty((len(weights), row_bytes(dtype, len(columns))), np.uint8)
        rows[:, :_HEAD_BYTES], rows[:, _HEAD_BYTES:] = heads.view(np.uint8), codes.T
        return rows


def decode(rows: NDArray[Any], dtype: Dtype) -> F32:
    if dtype != "int8":
        return rows.view(ELEMENTS[dtype]).astype(np.float32, copy=False)
    heads = (rows[:, :_HEAD_BYTES].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        weights: F32 = rows[:, _HEAD_BYTES:] * heads[:, :1] + heads[:, 1:]
    return weights


def _bfloat16(values: F32, away_from_zero: Any) -> F32:
    bits = values.view(np.uint32) + np.uint32(_LOW_HALF) * away_from_zero
    rounded: F32 = (bits & ~np.uint32(_LOW_HALF)).view(np.float32)
    return rounded
