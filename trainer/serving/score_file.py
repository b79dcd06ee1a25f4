"""The file that `predict` writes. It appears whole or not at all."""

import contextlib
import csv
import io
import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from slotrain._urls import is_url
from slotrain.dataset.io.sources import codec_of
from slotrain.errors import InputError, SlotrainError

log = logging.getLogger(__name__)

#: What a spreadsheet would run. Ids such as -12 and @name are left alone, for joins.
_FORMULA = r"(?s)^(\s*(?:=|[-+@].*[(|!]))"
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")
_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
_PARQUET = ".parquet", ".parq", ".pq"
#: What these promise is not written. Any other name, such as scores.txt, gets CSV.
_OTHER_FORMAT = re.compile(
    r"\.(jsonl?|ndjson|ya?ml|xml|html?|xls[xmb]?|ods|arrows?|feather|ipc|orc|avro|np[yz]|pkl|pickle"
    r"|h5|hdf5?|db|sqlite3?|duckdb|tfrecords?|zip|tar|tgz|7z|rar|xz|lzma|lz4|lzo|snappy|br)"
)
_GROUP_RUNS = 128

Runs: TypeAlias = Iterable[Mapping[str, NDArray[Any]]]


def write_scores(runs: Runs, place: str, inputs: Collection[str]) -> int:
    """In the format that the name promises. Returns the number of rows."""
    if is_url(place):
        raise InputError(f"cannot write {place}: scores go to a file on this machine")
    path, codec = Path(place).expanduser(), codec_of(place)
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise InputError(f"{place} is one of the files to score; choose another output")
    suffix = (path.with_suffix("") if codec else path).suffix.lower()
    if _OTHER_FORMAT.fullmatch(suffix) or (codec and suffix in _PARQUET):
        raise InputError(
            f"cannot write {place}: scores are written as .parquet, or as .csv or .tsv, which .gz,"
            " .zst or .bz2 may follow"
        )
    with _whole_or_nothing(path) as file:
        if suffix in _PARQUET:
            return _write_parquet(runs, file)
        with pa.CompressedOutputStream(file, codec) if codec else file as stream:
            return _write_text(runs, stream, _DELIMITERS.get(suffix, ","))


def _write_parquet(runs: Runs, file: BinaryIO) -> int:
    batches = (pa.record_batch(list(map(_array, run.values())), list(run)) for run in runs)
    rows = 0
    first = next(batches)
    remaining = itertools.chain([first], batches)
    with pq.ParquetWriter(file, first.schema) as writer:
        while group := list(itertools.islice(remaining, _GROUP_RUNS)):
            writer.write_table(table := pa.Table.from_batches(group))
            rows += len(table)
    return rows


def _array(column: NDArray[Any]) -> Any:
    if column.ndim == 1:
        return column
    return pa.FixedSizeListArray.from_arrays(column.reshape(-1), column.shape[1])


def _spread(run: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """With a column for each of a tensor's numbers."""
    columns: dict[str, NDArray[Any]] = {}
    for name, values in run.items():
        own = {name: values}
        if values.ndim > 1:
            own = {f"{name}_{number}": column for number, column in enumerate(values.T)}
        for twice in own.keys() & columns.keys():
            raise InputError(f"two columns would be named {twice}; write Parquet instead")
        columns |= own
    return columns


def _write_text(runs: Runs, file: BinaryIO, delimiter: str) -> int:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter)
    rows = formulas = 0
    for columns in map(_spread, runs):
        if not rows:
            header, names = io.StringIO(), _as_text([*columns])[0].to_pylist()
            csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
            file.write(header.getvalue().encode())
        arrays = []
        for column in columns.values():
            if column.dtype.kind != "f":
                column, changed = _as_text(column)
                formulas += changed
            arrays.append(column)
        table = pa.table(arrays, names=list(columns))
        pyarrow.csv.write_csv(table, file, options)
        rows += len(table)
    if formulas:
        log.warning("%d ids read like a spreadsheet's formula, and got a ' in front", formulas)
    return rows


def _as_text(values: Any) -> tuple[Any, int]:
    text = pa.array(values).cast(pa.string())
    changed = pc.sum(pc.match_substring_regex(text, _FORMULA)).as_py() or 0
    return pc.replace_substring_regex(text, _FORMULA, r"'\1") if changed else text, changed


@contextlib.contextmanager
def _whole_or_nothing(path: Path) -> Iterator[BinaryIO]:
    # A pipe or a device cannot be replaced, nor can a file that the shell has opened for us.
    descriptor = _DESCRIPTOR.fullmatch(_STREAMS.get(str(path), str(path)))
    in_place = descriptor or (path.exists() and not path.is_file())
    target = path if in_place else path.resolve()
    partial = target if in_place else target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = os.fdopen(os.dup(int(descriptor[1])), "wb") if descriptor else partial.open("wb")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not in_place:
            partial.replace(target)
    except OSError as error:
        raise SlotrainError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if not in_place:
            partial.unlink(missing_ok=True)
