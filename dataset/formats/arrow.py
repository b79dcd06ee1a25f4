"""Arrow columns as cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from slotrain._native import I64, U8
from slotrain.dataset.formats.cells import Cells
from slotrain.dataset.lines import PADDING_BYTES


def is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _tokens(values: Any) -> tuple[U8, I64, I64]:
    """The bytes of an array of strings or of eight-byte numbers, and each one's start and end."""
    count, first, buffers = len(values), values.offset, values.buffers()
    data = np.frombuffer(buffers[-1] or b"", np.uint8)
    if not count:
        bounds = np.zeros(1, np.int64)
    elif len(buffers) == 3:
        bounds = np.frombuffer(buffers[1], np.int32, count + 1, 4 * first).astype(np.int64)
    else:
        bounds = 8 * np.arange(first, first + count + 1)
    starts, ends = bounds[:-1] - bounds[0], bounds[1:] - bounds[0]
    if values.null_count:
        ends = np.where(values.is_null().to_numpy(zero_copy_only=False), starts, ends)
    return data[bounds[0] : bounds[-1]], starts, ends


def cells_of(columns: Sequence[tuple[Any, I64 | None]], rows: int) -> Cells:
    """A field for each array of values. A list column has offsets, which cut them into rows.

    An array that holds several columns, end to end, gives a field for each.
    """
    cells = [len(values) if offsets is None else len(offsets) - 1 for values, offsets in columns]
    ranges = np.empty((sum(cells), 2), np.int32)
    edges = np.empty((sum(len(values) for values, _ in columns), 2), np.int32)
    texts, size_bytes, tokens, first = [], 0, 0, 0
    for count, (values, offsets) in zip(cells, columns, strict=True):
        text, starts, ends = _tokens(values)
        own = edges[tokens : tokens + len(values)]
        own[:, 0], own[:, 1] = starts + size_bytes, ends + size_bytes
        bounds = tokens + (np.arange(count + 1) if offsets is None else offsets)
        own = ranges[first : first + count]
        own[:, 0], own[:, 1] = bounds[:-1], bounds[1:]
        texts.append(text)
        size_bytes, tokens, first = size_bytes + len(text), tokens + len(values), first + count
    by_field = ranges.view(np.int64).reshape(len(ranges) // max(rows, 1), rows, 1)
    by_row = np.ascontiguousarray(by_field.transpose(1, 0, 2)).view(np.int32)
    text = np.concatenate([*texts, np.zeros(PADDING_BYTES, np.uint8)])
    return Cells(text, edges.ravel(), by_row, np.zeros((rows, 4), np.int32))
