"""Typed Arrow columns, from a Parquet file or from a caller: how each type is read."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from slotrain._native import I64
from slotrain.dataset.formats.arrow import FORMS, is_list
from slotrain.dataset.formats.cells import Encoding
from slotrain.dataset.slots import TIME_TRANSFORMS, Slot
from slotrain.errors import InputError

_BYTES_AT_ONCE = 32 << 20
_WEEK_SECONDS, _RECENT_WEEK = 7 * 24 * 3600, 3000
_STORED_AS = {
    Encoding.INT: pa.int64(),
    Encoding.UINT: pa.uint64(),
    Encoding.BOOL: pa.int64(),
    Encoding.DOUBLE: pa.float64(),
    Encoding.SINGLE: pa.float64(),
}


def _is_moment(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def encoding_of(slot: Slot, column_type: Any, place: str) -> Encoding:
    kind = flattened(pa.nulls(0, column_type))[0].type
    if pa.types.is_nested(kind):
        raise InputError(
            f"{place}: its column holds {kind}, "
            "but only numbers, text, times and lists of them can be read"
        )
    if slot.kind == "id":
        return Encoding.TEXT
    if pa.types.is_boolean(kind):
        return Encoding.BOOL
    if pa.types.is_integer(kind):
        return Encoding.UINT if pa.types.is_unsigned_integer(kind) else Encoding.INT
    if pa.types.is_floating(kind):
        return Encoding.DOUBLE if pa.types.is_float64(kind) else Encoding.SINGLE
    if _is_moment(kind) and (slot.kind != "sparse" or slot.makes_key):
        return Encoding.INT
    return Encoding.TEXT


def _unlisted(lists: Any) -> tuple[Any, I64]:
    """The values of some lists, where each list begins among them, and where the last one ends."""
    if lists.null_count or not len(lists):
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        return lists.flatten(), np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
    # A slice costs a tenth of `flatten`, which counts in a small request.
    if pa.types.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        first, bounds = lists.offset * size, np.arange(len(lists) + 1) * size
    else:
        bounds = lists.offsets.to_numpy().astype(np.int64)
        bounds -= (first := int(bounds[0]))
    return lists.values.slice(first, int(bounds[-1])), bounds


def flattened(values: Any) -> tuple[Any, I64 | None]:
    """The innermost values of a column, and for a list column where each row's begin.

    An extension type, such as a tensor, counts as what it is stored as.
    """
    offsets = None
    while is_list((values := getattr(values, "storage", values)).type):
        values, bounds = _unlisted(values)
        offsets = bounds if offsets is None else bounds[offsets]
    if pa.types.is_dictionary(values.type):
        words = values.dictionary
        # Polars gives views, from which Arrow cannot take.
        is_view = pa.types.is_string_view(words.type)
        values = (words.cast(pa.string()) if is_view else words).take(values.indices)
    return values, offsets


def stored(values: Any, slot: Slot, encoding: Encoding) -> tuple[Any, I64 | None]:
    """A column in the form that `cells_of` takes."""
    values, offsets = flattened(values)
    kind = values.type
    if encoding <= Encoding.TEXT:
        wanted = pa.binary() if "binary" in str(kind) else pa.string()
    else:
        wanted = kind if kind.id in FORMS else _STORED_AS[encoding]
    if _is_moment(kind) and encoding == Encoding.INT:
        if slot.transform in TIME_TRANSFORMS and getattr(kind, "tz", None):
            values = pc.local_timestamp(values)
        values = values.cast(pa.timestamp("s"), safe=False)
        if slot.transform in TIME_TRANSFORMS:
            values = _in_a_recent_week(values.cast(pa.int64()))
    return values if kind == wanted else values.cast(wanted), offsets


def _in_a_recent_week(seconds: Any) -> Any:
    """The same weekday and hour, in a year that the kernel can only take for Unix seconds."""
    weeks_ahead = pc.subtract(pc.divide(seconds, _WEEK_SECONDS), _RECENT_WEEK)
    return pc.subtract(seconds, pc.multiply(weeks_ahead, _WEEK_SECONDS))


def in_bounded_parts(batch: Any) -> Iterator[Any]:
    # The first measure counts what lies outside a slice too, but is far quicker.
    if (
        batch.get_total_buffer_size() <= _BYTES_AT_ONCE
        or batch.nbytes <= _BYTES_AT_ONCE
        or batch.num_rows == 1
    ):
        yield batch
    else:
        yield from in_bounded_parts(batch[: batch.num_rows // 2])
        yield from in_bounded_parts(batch[batch.num_rows // 2 :])
