"""Parquet files, whose columns are matched to slots by name."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slotrain._native import I64
from slotrain.dataset.formats.arrow import cells_of, is_list
from slotrain.dataset.formats.base import Format, Range, column_name
from slotrain.dataset.formats.cells import Encoding
from slotrain.dataset.formats.convert import Converter, Source
from slotrain.dataset.parsed import BadLine, Parsed
from slotrain.dataset.slots import TIME_TRANSFORMS, Slot
from slotrain.dataset.sources import File, explained, open_stored
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError

_BYTES_AT_ONCE = 32 << 20
_READ_BUFFER_BYTES = 1 << 20
_STORED_AS = {
    Encoding.INT: pa.int64(),
    Encoding.UINT: pa.uint64(),
    Encoding.BOOL: pa.int64(),
    Encoding.DOUBLE: pa.float64(),
    Encoding.SINGLE: pa.float64(),
}


def _element_type(kind: Any) -> Any:
    return flattened(pa.nulls(0, kind))[0].type


def _is_moment(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _encoding(slot: Slot, kind: Any) -> Encoding:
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


def flattened(values: Any) -> tuple[Any, I64 | None]:
    """The innermost values of a column, and for a list column where each row's begin.

    An extension type, such as a tensor, counts as what it is stored as.
    """
    offsets = None
    while is_list((values := getattr(values, "storage", values)).type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        bounds = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
        values, offsets = values.flatten(), bounds if offsets is None else bounds[offsets]
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values, offsets


def _column(values: Any, slot: Slot, encoding: Encoding) -> tuple[Any, I64 | None]:
    values, offsets = flattened(values)
    kind = values.type
    if encoding == Encoding.TEXT:
        return values.cast(pa.binary() if "binary" in str(kind) else pa.string()), offsets
    if _is_moment(kind):
        if slot.transform in TIME_TRANSFORMS and getattr(kind, "tz", None):
            values = pc.local_timestamp(values)
        values = values.cast(pa.timestamp("s"), safe=False)
    return values.cast(_STORED_AS[encoding]), offsets


def _in_bounded_parts(batch: Any) -> Iterator[Any]:
    if batch.nbytes <= _BYTES_AT_ONCE or batch.num_rows == 1:
        yield batch
    else:
        yield from _in_bounded_parts(batch[: batch.num_rows // 2])
        yield from _in_bounded_parts(batch[batch.num_rows // 2 :])


class Parquet(Format):
    @classmethod
    def ranges(cls, spec: DataSpec, file: File, chunk_bytes: int) -> list[Range]:
        if file.size_bytes <= chunk_bytes:
            return [(file.size_bytes, 0, None)]
        with explained(file.path), open_stored(file.path) as stored:
            metadata = pq.read_metadata(stored)
        ranges: list[Range] = []
        start = size_bytes = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            size_bytes += file.size_bytes * group.num_rows // max(metadata.num_rows, 1)
            if size_bytes >= chunk_bytes or number + 1 == metadata.num_row_groups:
                ranges.append((size_bytes, start, number + 1))
                start, size_bytes = number + 1, 0
        return ranges or [(file.size_bytes, 0, None)]

    def read(self) -> Iterator[Parsed]:
        chunk = self.chunk
        if not chunk.size_bytes and chunk.stop is None:
            return
        with explained(chunk.path), open_stored(chunk.path) as stored:
            file = pq.ParquetFile(stored, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            sources = self._sources(file.schema_arrow)
            converter = Converter(self.spec, self.purpose, sources)
            rows_before = sum(file.metadata.row_group(at).num_rows for at in range(chunk.start))
            groups = range(chunk.start, file.num_row_groups if chunk.stop is None else chunk.stop)
            names = list(dict.fromkeys(map(column_name, self.wanted)))
            for whole in file.iter_batches(self.rows_at_once, groups, names, use_threads=False):
                for batch in _in_bounded_parts(whole):
                    yield self._parse(batch, sources, converter, rows_before)
                    rows_before += batch.num_rows

    def _sources(self, schema: Any) -> dict[str, Source]:
        self.match_columns(schema.names)
        sources = {}
        for field, slot in enumerate(self.wanted):
            kind = _element_type(schema.field(column_name(slot)).type)
            if pa.types.is_nested(kind):
                raise InputError(
                    f"{self.chunk.path}, slot {slot.name}: its column holds {kind}, "
                    "but only numbers, text, times and lists of them can be read"
                )
            sources[slot.name] = Source(field, _encoding(slot, kind))
        return sources

    def _parse(
        self, batch: Any, sources: dict[str, Source], converter: Converter, rows_before: int
    ) -> Parsed:
        columns = [
            _column(batch.column(column_name(slot)), slot, sources[slot.name].encoding)
            for slot in self.wanted
        ]
        rows, rejections, missing = converter(cells_of(columns, batch.num_rows), {})
        rejected = [
            BadLine(row - order, self.chunk.path, rows_before + row + 1, *rejection, "", "row")
            for order, (row, rejection) in enumerate(rejections.items())
        ]
        return Parsed(rows, rejected, missing, self.take_notes())
