"""Reading and writing snapshots, a shard at a time.

A shard is two safetensors files. For the table at place T in the manifest they hold, in hash order:

    weights   T.keys, T.weights
    state     T.last_step, T.counts (shows, clicks), T.optimizer,
              T.waiting_keys, T.waiting_last_step, T.waiting_counts (shows),
              T.removed, T.waiting_removed (keys that the parent has and this snapshot lacks)

T.weights are in the table's dtype. A shrunk shard is only the first file, and a delta's
T.removed is there too. Where T.keys would repeat another table's, T.keys_as has that table's
place instead. The first shard of a full snapshot adds new_shares, which stands in for the counts.
"""

import contextlib
import functools
import hashlib
import json
import math
import re
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from slotrain._native import F32, U64
from slotrain._storage import Folder
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.snapshots import dtypes
from slotrain.pserver.snapshots.manifest import (
    MANIFEST,
    Manifest,
    SavedFile,
    SavedTable,
    Shard,
)
from slotrain.pserver.snapshots.mapping import mapped
from slotrain.pserver.table.records import (
    LAST_STEP,
    SHOWS,
    WAITING_CELLS,
    WEIGHTS,
    HashRange,
    Records,
    between,
    hash_ranges,
    hashes_of,
    joined,
    keys_of,
)

Result = TypeVar("Result")
#: A table's rows or waiting keys within a range, and those that its parent has and it lacks.
Source = Callable[[int, bool, HashRange], tuple[Records, U64]]

#: The most that a shard holds on average, or four times that with many shards or tables.
SHARD_BYTES = 8 << 20
#: The longest chain of deltas. A file of each is held in memory while it is read.
DELTAS_MAX = 200
THREADS = 4
_MANY_TABLES = 100
_OWN_FILE = re.compile(r"((weights|state)-\d{5,}-\w{12}\.safetensors|probe-\w{12})(\.partial)?")
_TYPES = {"U64": np.uint64, "U32": np.uint32, "F32": np.float32, "F16": np.float16, "U8": np.uint8}
_ROW_TYPES = {"fp32": "F32", "fp16": "F16", "int8": "U8"}


def cell_count(table: SavedTable, waiting: bool) -> int:
    return WAITING_CELLS if waiting else WEIGHTS + table.width + table.state_floats


class Tensors:
    """A checked file, whose tensors are views. The library would copy each one."""

    def __init__(
        self, folder: Folder, kind: str, number: int, shard: Shard, may_map: bool = True
    ) -> None:
        saved: SavedFile | None = getattr(shard, kind)
        if saved is None:
            raise InputError(f"{folder} has no {kind} files")
        self._place = f"{folder}/{saved.name(kind, number)}"
        self._hashes: dict[str, U64] = {}
        content = mapped(folder, saved.name(kind, number))
        self.content = content = content if may_map or not folder.is_local else np.array(content)
        if len(content) != saved.size_bytes:
            raise InputError(
                f"{self._place} is damaged or cut off: it has {len(content):,} bytes,"
                f" not {saved.size_bytes:,}"
            )
        if hashlib.sha256(content.data).hexdigest() != saved.sha256:
            raise InputError(f"{self._place} is damaged: its checksum does not match")
        self._start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        try:
            self._header = json.loads(content[8 : self._start].tobytes())
        except (ValueError, RecursionError):
            raise InputError(f"{self._place} is not a safetensors file") from None

    def hashes(self, name: str) -> U64:
        """Those of a list of keys. A delta's shard is asked for each narrower one of its parent."""
        if name not in self._hashes:
            self._hashes[name] = hashes_of(self.get(name, "U64"))
        return self._hashes[name]

    def get(self, name: str, dtype: str, *shape: int) -> NDArray[Any]:
        """A tensor of this type and shape. With no shape, a list of any length."""
        try:
            entry = self._header[name]
            shape = shape or (entry["shape"][0],)
            if (entry["dtype"], tuple(entry["shape"])) == (dtype, shape):
                offset = self._start + entry["data_offsets"][0]
                flat = np.frombuffer(self.content, _TYPES[dtype], math.prod(shape), offset)
                return flat.reshape(shape)
        except (LookupError, TypeError, ValueError, OverflowError):
            pass
        raise InputError(f"{self._place} is damaged: tensor {name} does not fit the manifest")

    def keys_name(self, number: int) -> str:
        shared = f"{number}.keys_as"
        return f"{self.get(shared, 'U32', 1)[0] if shared in self._header else number}.keys"

    def rows(self, number: int, table: SavedTable) -> tuple[U64, NDArray[Any]]:
        """A table's keys, and the bytes of their weights. A delta holds only changes."""
        keys, dtype = self.get(self.keys_name(number), "U64"), _ROW_TYPES[table.row_dtype]
        columns = table.row_bytes if dtype == "U8" else table.width
        return keys, self.get(f"{number}.weights", dtype, len(keys), columns).view(np.uint8)

    def shows(self, number: int, waiting: bool) -> F32:
        prefix = f"{number}.waiting_" if waiting else f"{number}."
        count = len(self.get(f"{prefix}last_step", "U32"))
        return self.get(f"{prefix}counts", "F32", count, 1 if waiting else 2)[:, 0]


class Snapshot:
    """A full snapshot, or a delta together with its ancestors."""

    def __init__(self, folder: Folder, depth: int = 0) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        self._numbers = {table.form: number for number, table in enumerate(manifest.tables)}
        self.parent: Snapshot | None = None
        if manifest.parent:
            if depth >= DELTAS_MAX:
                raise InputError(f"{folder} is in a chain of more than {DELTAS_MAX} deltas")
            try:
                self.parent = Snapshot(folder.follow(manifest.parent.path), depth + 1)
            except InputError as error:
                if depth:
                    raise
                cause = f"{folder} is a delta, and needs all that it builds on beside it: {error}"
                raise type(error)(cause) from None
            found = self.parent.manifest
            if found.checksum != manifest.parent.checksum:
                raise InputError(
                    f"{self.parent.folder}/{MANIFEST} is not the snapshot that the delta"
                    f" {folder} was made from"
                )
        #: Those of the chain's narrowest shards.
        self.bits: int = max(manifest.bits, self.parent.bits if self.parent else 0)
        self._thread = threading.local()

    def chain(self) -> list["Snapshot"]:
        return [*(self.parent.chain() if self.parent else ()), self]

    def verify(self) -> None:
        for snapshot in self.chain():
            for number, shard in enumerate(snapshot.manifest.shards):
                for kind in (kind for kind, file in shard if file):
                    Tensors(snapshot.folder, kind, number, shard)

    def has_files(self) -> bool:
        return set(self.manifest.file_names()) <= set(self.folder.names())

    def has_state(self) -> bool:
        """A server may have been given only the weights."""
        return any(name.startswith("state-") for name in self.folder.names())

    def records(self, table: int, waiting: bool, hash_range: HashRange) -> Records:
        own = functools.partial(Snapshot._own_records, waiting=waiting)
        return self._newest(self.manifest.tables[table], hash_range, own)

    def rows(self, table: SavedTable, hash_range: HashRange) -> Records:
        """The bytes of the weights alone, of the table with this name and form, if there is one."""
        if table.form in self._numbers:
            return self._newest(table, hash_range, Snapshot._own_rows)
        return Records(np.empty(0, np.uint64), np.empty((0, table.row_bytes), np.uint8))

    def _newest(
        self,
        table: SavedTable,
        hash_range: HashRange,
        read: Callable[["Snapshot", int, HashRange], tuple[Records, U64]],
    ) -> Records:
        if hash_range.bits < self.bits:
            return joined([self._newest(table, own, read) for own in hash_range.parts(self.bits)])
        form, parts = table.form, []
        hashes: list[U64] = []
        snapshot: Snapshot | None = self
        while snapshot and form in snapshot._numbers:
            own, removed = read(snapshot, snapshot._numbers[form], hash_range)
            parts.append(own)
            hashes += own.hashes, removed
            snapshot = snapshot.parent
        if len(parts) == 1:
            return parts[0]
        # The newest word on each key counts: a record, or that it is gone.
        has_record = np.repeat([True, False] * len(parts), list(map(len, hashes)))
        newest = np.unique(np.concatenate(hashes), return_index=True)[1]
        return joined(parts).where((has_record.cumsum() - 1)[newest[has_record[newest]]])

    def _own_rows(self, table: int, hash_range: HashRange) -> tuple[Records, U64]:
        weights = self._open("weights", hash_range)
        hashes = weights.hashes(weights.keys_name(table))
        own = Records(hashes, weights.rows(table, self.manifest.tables[table])[1])
        inside = between(hashes, hash_range.first, hash_range.last)
        return own.where(inside), self._removed(f"{table}.", hash_range)

    def _own_records(self, table: int, hash_range: HashRange, waiting: bool) -> tuple[Records, U64]:
        saved = self.manifest.tables[table]
        weights, state = self._open("weights", hash_range), self._open("state", hash_range)
        prefix = f"{table}.waiting_" if waiting else f"{table}."
        hashes = (state if waiting else weights).hashes(f"{prefix}keys")
        columns = [
            state.get(f"{prefix}last_step", "U32", len(hashes))[:, None],
            state.get(f"{prefix}counts", "F32", len(hashes), 1 if waiting else 2),
        ]
        if not waiting:
            columns.append(weights.rows(table, saved)[1])
            columns.append(state.get(f"{prefix}optimizer", "F32", len(hashes), saved.state_floats))
        inside = between(hashes, hash_range.first, hash_range.last)
        columns = [column[inside] for column in columns]
        if not waiting:
            columns[2] = dtypes.decode(columns[2], saved.row_dtype)
        own = Records(hashes[inside], np.hstack([column.view(np.uint32) for column in columns]))
        return own, self._removed(prefix, hash_range)

    def _removed(self, prefix: str, hash_range: HashRange) -> U64:
        if not self.parent:
            return np.empty(0, np.uint64)
        file = self._open("weights" if self.manifest.shrunk else "state", hash_range)
        removed = file.hashes(f"{prefix}removed")
        return removed[between(removed, hash_range.first, hash_range.last)]

    def records_like(self, table: SavedTable, waiting: bool, hash_range: HashRange) -> Records:
        """Those of the table with this name and form, or none if there is no such table."""
        if table.form in self._numbers:
            return self.records(self._numbers[table.form], waiting, hash_range)
        return Records.blank(0, cell_count(table, waiting))

    def _open(self, kind: str, hash_range: HashRange) -> Tensors:
        number = hash_range.number >> (hash_range.bits - self.manifest.bits)
        latest: tuple[int, Tensors] | None = getattr(self._thread, kind, None)
        if latest is None or latest[0] != number:
            latest = number, Tensors(self.folder, kind, number, self.manifest.shards[number])
            setattr(self._thread, kind, latest)
        return latest[1]


def changes(before: Records, now: Records) -> tuple[Records, U64]:
    """The records that are new or differ, and the hashes that are gone."""
    _, old, new = np.intersect1d(before.hashes, now.hashes, True, return_indices=True)
    same = new[(before.where(old).cells == now.where(new).cells).all(axis=1)]
    return now.where(np.delete(np.arange(len(now.hashes)), same)), np.delete(before.hashes, old)


def over_shards(work: Callable[[HashRange], Result], bits: int) -> list[Result]:
    """A few shards at a time, which bounds the memory. The first failure ends the rest."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, hash_ranges(bits)))


def bits_for(size_bytes: int, tables: int) -> int:
    """Small shards take little memory to write, but each costs two files, and work by the table."""
    small, large = ((max(size_bytes - 1, 0) // (n * SHARD_BYTES)).bit_length() for n in (1, 4))
    return max(min(small, 8), large) if tables < _MANY_TABLES else large


def write_shard(
    folder: Folder, tables: Sequence[SavedTable], hash_range: HashRange, source: Source
) -> Shard:
    tensors: dict[str, dict[str, NDArray[Any]]] = {"weights": {}, "state": {}}
    for number, table in enumerate(tables):
        for waiting in (False, True):
            for name, tensor in _tensors_of(
                table, waiting, *source(number, waiting, hash_range)
            ).items():
                kind = "weights" if name in ("keys", "weights") else "state"
                tensors[kind][f"{number}.{name}"] = np.ascontiguousarray(tensor)
    number = hash_range.number
    return Shard(**{k: write_file(folder, k, number, tensors.pop(k)) for k in list(tensors)})


def write_file(
    folder: Folder, kind: str, shard: int, tensors: dict[str, NDArray[Any]]
) -> SavedFile:
    content = safetensors.numpy.save(tensors)
    file = SavedFile(size_bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
    folder.write(file.name(kind, shard), content)
    return file


def probe_name() -> str:
    return f"probe-{secrets.token_hex(6)}"


@contextlib.contextmanager
def replacing(folder: Folder) -> Iterator[set[str]]:
    """Afterwards only the files named in the set remain, or after a failure the earlier ones."""

    def delete_all_but(kept: Collection[str]) -> None:
        for name in folder.names():
            if _OWN_FILE.fullmatch(name) and name not in kept:
                folder.delete(name)

    written: set[str] = set()
    folder.create()
    found = folder.files()
    try:
        yield written
    except BaseException:
        with contextlib.suppress(SlotrainError):
            delete_all_but(found)
        raise
    delete_all_but(written)


def _tensors_of(
    table: SavedTable, waiting: bool, records: Records, removed: U64
) -> dict[str, NDArray[Any]]:
    floats = records.cells.view(np.float32)
    tensors: dict[str, NDArray[Any]] = {
        "keys": keys_of(records.hashes),
        "last_step": records.cells[:, LAST_STEP],
        "counts": floats[:, SHOWS:WEIGHTS],
        "removed": keys_of(removed),
    }
    if waiting:
        return {f"waiting_{name}": tensor for name, tensor in tensors.items()}
    state = WEIGHTS + table.width
    weights = floats[:, WEIGHTS:state].astype(dtypes.ELEMENTS[table.row_dtype], "C")
    return tensors | {"weights": weights, "optimizer": floats[:, state:]}
