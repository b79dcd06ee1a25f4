"""The CSV file that `predict` writes. It appears whole or not at all."""

import contextlib
import csv
import io
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from slotrain.errors import InputError, SlotrainError

log = logging.getLogger(__name__)

#: What a spreadsheet would run. Ids such as -12 and @name are left alone, for joins.
_FORMULA = r"(?s)^(\s*(?:=|[-+@].*[(|!]))"
_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d{1,9})")


def write_scores(
    runs: Iterable[Mapping[str, NDArray[Any]]], place: str, inputs: Collection[str]
) -> int:
    """Returns the number of rows."""
    if "://" in place:
        raise InputError(f"cannot write {place}: scores go to a file on this machine")
    path = Path(place).expanduser()
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise InputError(f"{place} is one of the files to score; choose another output")
    rows = formulas = 0
    with _whole_or_nothing(path) as file:
        for columns in runs:
            if not rows:
                header = io.StringIO()
                csv.writer(header, lineterminator="\n").writerow(
                    _as_text([*columns])[0].to_pylist()
                )
                file.write(header.getvalue().encode())
            arrays = []
            for column in columns.values():
                if column.dtype.kind != "f":
                    column, changed = _as_text(column)
                    formulas += changed
                arrays.append(column)
            table = pa.table(arrays, names=list(columns))
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))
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
