"""Cuts of a set of tables: what they held at one step, while training goes on, and what changed."""

import mmap
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native import I64, U64
from slotrain.pserver.faults import OutOfTurnError
from slotrain.pserver.kernels import layout
from slotrain.pserver.table.records import HashRange

#: Of the keys. Past this share a journal is given up, as a delta would save little.
_NOTED_SHARE, _NOTES_MIN = 0.25, 128
_JOURNALS_MAX = 64
#: Of the tables' memory. Past this, pushes wait for the writer.
_COPIED_SHARE, _COPIED_MIN = 1 / 6, 8 << 20
#: Lets addresses be set aside for more than the machine's memory.
MAP_NORESERVE = 0x4000


class View(NamedTuple):
    """Names cuts by the numbers that their client gave them. 0 is none."""

    cut: int = 0
    #: Only what differs from this earlier one.
    since: int = 0


class _Journal(NamedTuple):
    #: The cut with which it begins.
    cut: int
    #: A row for each shard.
    notes: NDArray[Any]
    counts: I64


class Cuts:
    """It owns all that the kernels reach from `changes`. Any thread may call it."""

    def __init__(self, store: NDArray[Any], locked: Callable[[], AbstractContextManager[None]]):
        self._store, self._locked, self._changing = store, locked, threading.RLock()
        self._changes = np.zeros(layout.SHARDS, layout.CHANGES)
        store["changes"] = self._changes.ctypes.data
        #: Oldest first. The last is still being written.
        self._journals: list[_Journal] = []
        self._held = 0
        self._copies: mmap.mmap | None = None
        self._starts = self._latest = np.zeros(0, np.int64)
        #: With their view, since the writer of a cut that has ended may still add its own.
        self._sorted: dict[HashRange, tuple[View, NDArray[Any]]] = {}

    @property
    def steps(self) -> int:
        return int(self._store["cut_steps"][0])

    def make(self, cut: int, steps: int, keys: I64, row_bytes: I64, most_bytes: int) -> bool:
        """Hold the records as they are. `keys` is by shard and table. False without the room.

        A journal, and the copies, should each take no more than `most_bytes`.
        """
        with self._changing:
            if self._journals and self._journals[-1].cut == cut:
                return self._held == cut
            self.release(self._held, HashRange(0, 0))
            sizes = -(-(keys @ (row_bytes + layout.COPY_HEAD_BYTES)) // mmap.PAGESIZE)
            sizes *= mmap.PAGESIZE
            share = min(_NOTED_SHARE, most_bytes / layout.NOTE_BYTES / max(keys.sum(), 1))
            notes_max = int(keys.sum(axis=1).max() * share) + _NOTES_MIN
            try:  # Only addresses are set aside.
                copies = _reserved(int(sizes.sum()))
                notes = np.frombuffer(_reserved(len(keys) * notes_max * layout.NOTE_BYTES), "u1")
            except OSError:
                self.forget()
                return False
            counts = np.zeros(len(keys), np.int64)
            journal = _Journal(cut, notes.view(layout.NOTE).reshape(len(keys), -1), counts)
            self._starts, self._latest = sizes.cumsum() - sizes, np.zeros_like(keys, order="C")
            changes, allowed = self._changes, _COPIED_SHARE * self._store["taken"][0]
            with self._locked():
                self._close_journal(notes_max)
                changes["notes"], changes["notes_max"] = _addresses(journal.notes), notes_max
                changes["copies"] = np.frombuffer(copies, "u1").ctypes.data + self._starts
                changes["copies_max"], changes["latest"] = sizes, _addresses(self._latest)
                self._store["cut_steps"] = steps
                self._store["copies_allowed"] = max(min(allowed, most_bytes), _COPIED_MIN)
                self._journals.append(journal)
            self._held, self._copies = cut, copies
            return True

    def release(self, cut: int, hash_range: HashRange) -> None:
        """Stop holding the shards that end within the range."""
        shards = slice(hash_range.first >> 56, (hash_range.last + 1) >> 56)
        with self._changing:
            if cut != self._held or self._copies is None:
                return
            with self._locked():
                self._changes["copies"][shards] = self._changes["copied"][shards] = 0
            self._sorted.pop(hash_range, None)
            if size := int(self._changes["copies_max"][shards].sum()):
                self._copies.madvise(mmap.MADV_DONTNEED, self._starts[shards.start], size)
            if not self._changes["copies"].any():
                self._store["copies_allowed"], self._held, self._copies = 0, 0, None
                self._sorted = {}

    def forget(self) -> None:
        """The records are about to change in a way that their last steps do not show."""
        with self._changing:
            if self._journals:
                self.release(self._held, HashRange(0, 0))
                with self._locked():
                    self._changes["notes_max"] = self._store["cut_steps"] = 0
                    self._journals = []

    def check(self, cut: int, hash_range: HashRange) -> None:
        """That what has just been read of the range was still held."""
        with self._changing:
            own = self._changes[hash_range.first >> 56 : (hash_range.last >> 56) + 1]
            is_whole = own["copies"].all() and (own["copied"] <= own["copies_max"]).all()
            if cut != self._held or not is_whole:
                raise OutOfTurnError("the tables were replaced, or cut again, while being saved")

    def changed_since(self, cut: int) -> int | None:
        """How many changes came between that cut and the latest, if all of them are known."""
        journals = self._between(cut)
        return None if journals is None else sum(int(one.counts.sum()) for one in journals)

    def changed(self, view: View, table: int, hash_range: HashRange) -> tuple[U64, NDArray[Any]]:
        """A table's keys that changed after `view.since`, in order, and what each one was then."""
        sorted_for, notes = self._sorted.get(hash_range, (None, None))
        if notes is None or sorted_for != view:
            if (journals := self._between(view.since)) is None:
                raise OutOfTurnError("the changes since that cut are no longer known")
            shards = range(hash_range.first >> 56, (hash_range.last >> 56) + 1)
            parts = [one.notes[n, : one.counts[n]] for one in journals for n in shards]
            notes = np.concatenate(parts, dtype=layout.NOTE)
            hashes = notes["hash"].view(np.uint64)
            notes = notes[(hash_range.first <= hashes) & (hashes <= hash_range.last)]
            # The sort is stable, so a key's oldest note comes first.
            notes = notes[np.lexsort([notes["hash"].view(np.uint64), notes["table"]])]
            self._sorted[hash_range] = view, notes
        own = notes[slice(*notes["table"].searchsorted([table, table + 1]))]
        hashes, oldest = np.unique(own["hash"].view(np.uint64), return_index=True)
        return hashes, own["was"][oldest]

    def _between(self, since: int) -> list[_Journal] | None:
        journals = self._journals
        cuts = [one.cut for one in journals[:-1]]
        return journals[cuts.index(since) : len(cuts)] if since in cuts else None

    def _close_journal(self, notes_max: int) -> None:
        """Earlier ones stay while all together are no longer than one may be."""
        journals, noted = self._journals, self._changes["noted"]
        if journals and (noted <= self._changes["notes_max"]).all():
            journals[-1].counts[:] = noted
            lengths = np.cumsum([one.counts.max() for one in journals[::-1]])
            kept = min(max(int(np.sum(lengths <= notes_max)), 1), _JOURNALS_MAX)
            self._journals = journals[-kept:]
        else:
            self._journals = []
        noted[:] = 0


def _reserved(size_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)


def _addresses(rows: NDArray[Any]) -> I64:
    return rows.ctypes.data + rows.strides[0] * np.arange(len(rows))
