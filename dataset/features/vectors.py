"""Pretrained vectors in Parquet files: a column of values or keys, and one of lists of numbers."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from slotrain._native import F32, U64
from slotrain.dataset.formats import nested
from slotrain.dataset.formats.arrays import flattened
from slotrain.dataset.formats.parquet import Parquet
from slotrain.dataset.io.sources import Chunk, File, list_files, open_stored
from slotrain.dataset.parsed import brief
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError

_KEY, _VECTOR = "key", "vector"
#: pandas saves an index that has no name under this one, as it does a filtered frame's row numbers.
_PANDAS_INDEX = "__index_level_0__"
_NAMES_SHOWN = 8


class Vectors:
    """All are read and checked at once, but only their keys are kept in memory."""

    def __init__(self, place: str, width: int, key_names: Collection[str]) -> None:
        """Of several columns that could hold the keys, the one among `key_names` does."""
        self.files = list_files(place)
        self._specs = [_spec_of(file, width, {_KEY, *key_names}) for file in self.files]
        keys, digests = [np.empty(0, np.uint64)], (hashlib.sha256(), hashlib.sha256())
        for own, rows in self.parts():
            keys.append(own)
            digests[0].update(own.data)
            digests[1].update(rows.data)
        #: Of the keys and the numbers, however they are stored.
        self.checksum = hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest()
        #: In rising order.
        self.keys = np.sort(np.concatenate(keys))
        if not len(self.keys):
            raise InputError(f"{self.files[0].path} has no rows")
        for key in self.keys[1:][self.keys[1:] == self.keys[:-1]][:1]:
            raise self._repeated(key)

    def parts(self) -> Iterator[tuple[U64, F32]]:
        """Keys with their rows. A file that has changed since it was listed is an error."""
        for file, spec in zip(self.files, self._specs, strict=True):
            yield from _read(file, spec)

    def _repeated(self, key: np.uint64) -> InputError:
        places = []
        for file, spec in zip(self.files, self._specs, strict=True):
            rows = np.flatnonzero(np.concatenate([[], *(k == key for k, _ in _read(file, spec))]))
            places += [f"{file.path}, row {row + 1}" for row in rows[:2]]
        return InputError(
            f"{places[1]}: it has the same key, {key}, as {places[0]}; keep one row for each"
        )


def _read(file: File, spec: DataSpec) -> Iterator[tuple[U64, F32]]:
    before, (key_slot, vector_slot) = 0, spec.slots

    def fault(row: int, slot: Slot, cause: str) -> InputError:
        return InputError(f"{file.path}, row {row}, column {brief(str(slot.column))}: {cause}")

    for part in Parquet(spec, Chunk(file.path, 0, file.size_bytes, file=file), "raw").read():
        for bad in part.rejected[:1]:
            if bad.slot == _KEY:
                raise fault(bad.line_number, key_slot, bad.cause)
            cause = f"{bad.cause}; the table's rows have width {vector_slot.width}"
            raise fault(bad.line_number, vector_slot, cause)
        (keys, offsets), rows = part.batch[_KEY], part.batch.dense
        for row in np.flatnonzero(np.diff(offsets) != 1)[:1]:
            raise fault(before + row + 1, key_slot, "it is empty, and each row needs a key")
        for row in np.flatnonzero(~np.isfinite(rows).all(axis=1))[:1]:
            cause = "the vector or one of its numbers is null, NaN or infinite"
            raise fault(before + row + 1, vector_slot, cause)
        yield np.ascontiguousarray(keys), rows
        before += len(keys)


def _spec_of(file: File, width: int, key_names: Collection[str]) -> DataSpec:
    with open_stored(file.path) as stream:
        schema = Parquet.open(stream, file.path).schema
    vectors = [field.name for field in schema if _holds_vectors(field.type)]
    if len(vectors) != 1:
        found = f"it has {_shown(vectors)}" if vectors else f"none of {_shown(schema.names)} does"
        raise InputError(f"{file.path}: one column must hold lists of numbers, and {found}")
    others = [field.name for field in schema if not _is_nested(field.type)]
    others = [name for name in others if name != _PANDAS_INDEX] or others
    keys = [name for name in others if name in key_names] or others
    if len(keys) != 1:
        found = f"it could be any of {_shown(keys)}" if keys else "there is none"
        raise InputError(
            f"{file.path}: one column must hold the values or keys, and {found}; keep only that"
            f" one beside {_shown(vectors)}"
        )
    if keys == [_PANDAS_INDEX] and pa.types.is_integer(schema.field(_PANDAS_INDEX).type):
        raise InputError(
            f"{file.path}: beside {_shown(vectors)} it has only an index with no name, which may be"
            " row numbers; if those are the values, save it after `rename_axis('key')`"
        )
    slots = Slot(_KEY, "sparse", column=keys[0]), Slot(_VECTOR, "dense", width, column=vectors[0])
    return DataSpec.model_construct(format="parquet", slots=slots)


def _is_nested(kind: Any) -> bool:
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _holds_vectors(kind: Any) -> bool:
    values, offsets = flattened(pa.nulls(0, kind))
    is_number = pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
    return nested.is_vector(kind) or (offsets is not None and is_number)


def _shown(names: list[str]) -> str:
    return ", ".join(map(brief, names[:_NAMES_SHOWN])) + " and more" * (len(names) > _NAMES_SHOWN)
