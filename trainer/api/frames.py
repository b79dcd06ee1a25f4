"""A job's data frames as Parquet files, which readers on any node can read, and read again."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from slotrain.dataset.formats.base import column_name
from slotrain.errors import InputError
from slotrain.trainer.config.spec import Data, TimeSplit
from slotrain.trainer.serving.python_values import ArrayMaker

_GROUP_ROWS = 1 << 16


def is_frame(given: Any) -> bool:
    """A pandas or Polars data frame, or an Arrow table or record batch."""
    return hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns")


def take_frames(job: dict[str, Any]) -> dict[str, Any]:
    """Those under `data`, by their key there. A word takes the place of each."""
    data = job.get("data")
    if not isinstance(data, dict):
        return {}
    given = {key: data.get(key) for key in ("train", "valid")}
    frames = {key: own for key, own in given.items() if is_frame(own)}
    for key in given.keys() - frames.keys():
        if hasattr(given[key], "collect"):
            raise InputError(f"data.{key}: a lazy frame has no rows yet; collect it first")
        if isinstance(own := given[key], list) and any(map(is_frame, own)):
            raise InputError(f"data.{key}: give one data frame, not a list; concatenate them")
    if frames and data.setdefault("format", "parquet") != "parquet":
        raise InputError(
            f"data.format: a data frame is read as Parquet, not as {data['format']}; set it to"
            " parquet, and give all other rows as frames or as Parquet files"
        )
    if "train" in frames and job.get("follow") is not None:
        raise InputError("follow watches a folder, so data.train cannot be a data frame")
    data |= dict.fromkeys(frames, "a data frame")
    return frames


def as_parquet(frame: Any, data: Data, key: str) -> bytes:
    """The same rows give the same bytes, however they lie in memory."""
    sink = pa.BufferOutputStream()
    try:
        table = _table(frame, data)
        if not table.num_rows:
            raise InputError("the data frame has no rows")
        with pq.ParquetWriter(sink, table.schema) as writer:
            for start in range(0, table.num_rows, _GROUP_ROWS):
                writer.write_table(table.slice(start, _GROUP_ROWS).combine_chunks())
    except (InputError, pa.ArrowException) as error:
        raise InputError(f"data.{key}: {error}") from None
    return bytes(sink.getvalue().to_pybytes())


def _table(frame: Any, data: Data) -> Any:
    """A column that nothing reads may hold anything. Only its name stays, for messages."""
    is_arrow = isinstance(frame, pa.Table | pa.RecordBatch)
    names = list(map(str, frame.schema.names if is_arrow else frame.columns))
    wanted, columns = _columns_read(data), []
    for at, name in enumerate(names):
        if not any(f"{own}.".startswith(f"{name}.") for own in wanted):
            column = pa.nulls(len(frame))
        elif is_arrow:
            column = frame.column(at)
        else:
            readers = [slot for slot in data.all_slots if column_name(slot) == name]
            series = frame.iloc[:, at] if hasattr(frame, "iloc") else frame[:, at]
            column = ArrayMaker(name, readers).of_series(series)
        columns.append(column)
    table = pa.Table.from_arrays(columns, names)
    # Arrow cannot decode categories whose text lies in views, so that is copied first.
    for decodes in False, True:
        table = table.cast(pa.schema(_stored(field, decodes) for field in table.schema))
    return table


def _stored(field: Any, decodes: bool) -> Any:
    """One type for each kind of value. A category's code depends on what else a program has met."""
    kind = field.type
    if pa.types.is_dictionary(kind):
        values = _stored(field.with_type(kind.value_type), decodes).type
        kind = values if decodes else pa.dictionary(kind.index_type, values)
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.large_list(_stored(kind.value_field, decodes).type)
    elif pa.types.is_struct(kind):
        kind = pa.struct([_stored(own, decodes) for own in kind])
    elif kind in (pa.string(), pa.string_view()):
        kind = pa.large_string()
    return pa.field(field.name, kind)


def _columns_read(data: Data) -> set[str]:
    named = {join.key for join in data.join}
    named |= {name for slot in data.slots for name in slot.cross or ()}
    if isinstance(data.valid, TimeSplit):
        named.add(data.valid.column)
    slots = [slot for slot in data.slots if slot.kind != "skip" or slot.name in named]
    return named | set(map(column_name, slots)) | {slot.weights for slot in slots if slot.weights}
