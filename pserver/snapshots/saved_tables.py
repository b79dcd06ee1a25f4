"""A snapshot as a read-only store, for prediction."""

import copy
import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from slotrain._native import F32, I64, U8, U64
from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.pserver.faults import BadRequestError
from slotrain.pserver.kernels.lookup import DTYPES, gather_rows, look_up, merge_delta
from slotrain.pserver.snapshots.dtypes import decode
from slotrain.pserver.snapshots.files import Snapshot, Tensors, over_shards
from slotrain.pserver.snapshots.manifest import Manifest
from slotrain.pserver.snapshots.mapping import is_mapped, own_pages
from slotrain.pserver.snapshots.shrinking import new_share
from slotrain.pserver.store import Finished, Keys, Pending, Pull, Push, Receipt
from slotrain.pserver.table.checks import Shapes, pinned, read_only
from slotrain.pserver.table.records import PIECE_BYTES, HashRange, between, hashes_of

#: Linux allows a process 65,530 maps, and two models are open during an update.
_MAPPED_DELTA_FILES_MAX = 16_384
#: With a smaller share of live rows, a holder is let go and those are copied. A mapped file is
#: kept for longer, since processes share it and the system can take its pages back.
_LIVE_SHARE_MIN, _MAPPED_LIVE_SHARE_MIN = 1 / 2, 1 / 8
#: Finding those shares takes a pass over all changes, so it waits for this share of new rows.
_REVIEW_SHARE = 1 / 4
_REVIEW_KEYS = 1 << 16


class _Kernels(NamedTuple):
    look_up: Any
    merge_delta: Any
    gather_rows: Any


def saved_kernels() -> _Kernels:
    shards, table, written = (
        read_only(types.int64, 3),
        read_only(types.int64, 2),
        types.int64[:, ::1],
    )
    pull = read_only(types.uint64), read_only(types.int64), types.float32[::1]
    return _Kernels(
        pinned(look_up, shards, types.int64, table, table, table, *pull),
        pinned(merge_delta, shards, types.int64, table, table, written, shards, written),
        pinned(gather_rows, table, written, table, types.int64),
    )


class _Changes(NamedTuple):
    """What deltas have done since the full snapshot, as `kernels/lookup.py` describes."""

    entries: I64
    spans: I64
    #: The memory that the entries point into: deltas' files, and rows that were copied out of such.
    holders: tuple[U8, ...] = ()
    #: Of the rows that have come since stale holders were last looked for.
    new_bytes: int = 0


class SavedTables:
    """Looks keys up in the memory-mapped files of weights, and needs no file of their state.

    Pulls list the tables in the order of `tables`. A key with no row reads as zeros. Any number of
    threads may share one. A snapshot at a URL is read into memory.
    """

    overlaps = False

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        full, *deltas = Snapshot(Folder(folder)).chain()
        manifest, self._bits, self._kernels = full.manifest, full.manifest.bits, saved_kernels()
        files = over_shards(
            lambda at: Tensors(full.folder, "weights", at.number, manifest.shards[at.number]),
            self._bits,
        )
        #: By a table's form, the keys and the rows of each shard.
        self._full = {
            table.form: [file.rows(number, table) for file in files]
            for number, table in enumerate(manifest.tables)
        }
        shares = _new_shares(full.folder, manifest, files[0])
        self._new_shares = {t.name: s for t, s in zip(manifest.tables, shares, strict=True)}
        self._adopt(manifest)
        self._place_shards()
        self._changes = _Changes(np.empty((2, 0), np.int64), np.zeros((len(self.tables), 2), "i8"))
        for delta in deltas:
            self._apply(delta.folder, delta.manifest)

    def followed_by(self, folder: Folder) -> "SavedTables":
        """The tables of a full snapshot, or of a delta of these. These stay as they are."""
        manifest = Manifest.read(folder)
        if manifest.parent is None:
            return SavedTables(folder)
        if manifest.parent.checksum != self._manifest.checksum:
            raise InputError(
                f"{folder} is a delta with another parent: it was made from"
                f" {folder.follow(manifest.parent.path)}, and the tables in use, of step"
                f" {self._manifest.steps:,}, are not those. Apply each delta once, and in order"
            )
        following = copy.copy(self)
        following._apply(folder, manifest)
        return following

    def _adopt(self, manifest: Manifest) -> None:
        self._manifest = manifest
        #: Each has `name`, `width`, and the counts `keys`, `waiting`, `admitted` and `evicted`.
        self.tables, self.steps = manifest.tables, manifest.steps
        self._shapes = Shapes(self.tables)
        forms = [(t.width, DTYPES.index(t.row_dtype), t.row_bytes) for t in self.tables]
        self._forms = np.array(forms, np.int64).reshape(-1, 3)

    def _place_shards(self) -> None:
        self._full = {t.form: self._full[t.form] for t in self.tables if t.form in self._full}
        self._shards = np.zeros((1 << self._bits, len(self.tables), 3), np.int64)
        for number, table in enumerate(self.tables):
            for shard, (keys, rows) in enumerate(self._full.get(table.form, ())):
                self._shards[shard, number] = *_listed(keys), rows.ctypes.data

    def _apply(self, folder: Folder, delta: Manifest) -> None:
        """Its rows stay in its files, which processes share, until nearly all there are stale."""
        entries, spans, holders, new_bytes = self._changes
        maps = sum(map(is_mapped, holders)) + len(delta.shards)
        files = over_shards(
            lambda at: _delta_shard(folder, delta, at, maps <= _MAPPED_DELTA_FILES_MAX), delta.bits
        )
        lists = np.array([file.lists for file in files], np.int64).reshape(len(files), -1, 5)
        before = dict(zip((table.form for table in self.tables), spans.tolist(), strict=True))
        self._adopt(delta)
        if list(before) != [table.form for table in self.tables]:
            self._place_shards()
        spans = np.array([before.get(t.form, (0, 0)) for t in self.tables], "i8").reshape(-1, 2)
        room = int(np.diff(spans).sum() + lists[:, :, [1, 4]].sum())
        merged, sizes = own_pages(16 * room).view(np.int64).reshape(2, room), self._forms[:, 2]
        self._kernels.merge_delta(
            self._shards, self._bits, self._forms, entries, spans, lists, merged
        )
        holders += tuple(file.content for file in files)
        new_bytes += int((lists[:, :, 1] @ sizes).sum())
        if new_bytes >= _REVIEW_SHARE * (np.diff(spans)[:, 0] @ sizes):
            holders, new_bytes = self._without_stale(holders, merged[1], spans), 0
        self._changes = _Changes(merged, spans, holders, new_bytes)

    def _without_stale(self, holders: Sequence[U8], addresses: I64, spans: I64) -> tuple[U8, ...]:
        """The holders to keep. The rows that are left in the others move to a new one."""
        holders = sorted(holders, key=lambda holder: holder.ctypes.data)
        # The holders count from 1. A key that is gone has the address 0, which lies before all.
        starts, live_bytes = [one.ctypes.data for one in holders], np.zeros(len(holders) + 1, "i8")
        pieces = [
            (table, addresses[first : min(first + _REVIEW_KEYS, end)])
            for table, (start, end) in enumerate(spans.tolist())
            for first in range(start, end, _REVIEW_KEYS)
        ]
        places = functools.partial(np.array(starts).searchsorted, side="right")
        for table, own in pieces:
            live_bytes += np.bincount(places(own), None, len(live_bytes)) * self._forms[table, 2]
        least = [
            len(one) * (_MAPPED_LIVE_SHARE_MIN if is_mapped(one) else _LIVE_SHARE_MIN)
            for one in holders
        ]
        is_stale = live_bytes < [0, *least]
        kept = tuple(itertools.compress(holders, ~is_stale[1:]))
        if not (size_bytes := int(live_bytes[is_stale].sum())):
            return kept
        target = (gathered := own_pages(size_bytes)).ctypes.data
        for table, own in pieces:
            moving = np.flatnonzero(is_stale[places(own)])
            entries, span = np.stack([moving, own[moving]]), np.array([[0, len(moving)]])
            self._kernels.gather_rows(self._forms[table : table + 1], entries, span, target)
            own[moving] = entries[1]
            target += len(moving) * int(self._forms[table, 2])
        return *kept, gathered

    def rows(self, table: int) -> Iterator[tuple[U64, F32]]:
        """All keys of a table, with their weights, in pieces."""
        changed, addresses = self._changes.entries[:, slice(*self._changes.spans[table])]
        hashes = hashes_of(changed.view(np.uint64))
        for number, (keys, _) in enumerate(self._full.get(self.tables[table].form, ())):
            own = HashRange(self._bits, number)
            stale = changed[between(hashes, own.first, own.last)].view(np.uint64)
            kept = keys[~np.isin(keys, stale)]
            yield kept, self._pull(table, kept)[0]
        written = changed[addresses != 0].view(np.uint64)
        for keys in np.array_split(
            written, 4 * len(written) * self._forms[table, 0] // PIECE_BYTES + 1
        ):
            yield keys, self._pull(table, keys)[0]

    def new_share(self, table: int) -> float:
        """The share of keys in new data that are likely to read as zeros. NaN if it is unknown."""
        return self._new_shares.get(self.tables[table].name, math.nan)

    def has_row(self, table: int, key: int) -> bool:
        return not self._pull(table, np.array([key], np.uint64))[1]

    def _pull(self, table: int, keys: U64) -> tuple[F32, int]:
        """The rows, and the number of keys that have none."""
        starts = (np.arange(len(self.tables) + 1) > table) * len(keys)
        rows = np.empty((len(keys), self.tables[table].width), np.float32)
        return rows, self._look_up(Keys(keys, starts), rows.reshape(-1))

    def _look_up(self, keys: Keys, rows: F32) -> int:
        places = self._shards, self._bits, self._forms, self._changes.entries, self._changes.spans
        missing: int = self._kernels.look_up(*places, *keys, rows)
        return missing

    def exchange(self, push: Push | None, pull: Pull | None) -> Pending:
        if push is not None:
            raise BadRequestError("saved tables cannot be trained; load them into parameters")
        missing = 0
        if pull is not None:
            self._shapes.check_pull(pull)
            missing = self._look_up(pull.keys, pull.rows)
        return Finished(Receipt(self._manifest.steps, missing))

    def close(self) -> None:
        """The files are unmapped with the last reference, as other threads may be reading them."""


def _new_shares(folder: Folder, full: Manifest, first: Tensors) -> list[float]:
    """The first shard stands for all."""
    if full.shrunk:
        return list(map(float, first.get("new_shares", "F32", len(full.tables))))
    try:
        state = Tensors(folder, "state", 0, full.shards[0])
    except InputError:  # A server may have been given only the weights.
        return [math.nan] * len(full.tables)
    return [
        new_share(
            decode(first.rows(n, table)[1], table.row_dtype),
            state.shows(n, False),
            state.shows(n, True),
        )
        for n, table in enumerate(full.tables)
    ]


class _DeltaShard(NamedTuple):
    #: By table, as `merge_delta` takes them.
    lists: list[tuple[int, ...]]
    #: What those point into.
    content: U8
    removed: list[U64]


def _delta_shard(folder: Folder, delta: Manifest, at: HashRange, may_map: bool) -> _DeltaShard:
    shard = delta.shards[at.number]
    weights = Tensors(folder, "weights", at.number, shard, may_map)
    removals = weights if delta.shrunk else Tensors(folder, "state", at.number, shard)
    written = [weights.rows(number, table) for number, table in enumerate(delta.tables)]
    removed = [removals.get(f"{n}.removed", "U64").copy() for n in range(len(written))]
    lists: list[tuple[int, ...]] = [
        (*_listed(keys), rows.ctypes.data, *_listed(gone))
        for (keys, rows), gone in zip(written, removed, strict=True)
    ]
    return _DeltaShard(lists, weights.content, removed)


def _listed(keys: NDArray[Any]) -> tuple[int, int]:
    return keys.ctypes.data, len(keys)
