"""Each slot's count of keys that have no trained row, and a warning where nearly none has one."""

import logging
import threading
from typing import NamedTuple, Self

import numpy as np

from slotrain._native import U64
from slotrain.dataset.slots import Slot
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.trainer.cpu.staging import KEYS, MARKS, UNSEEN
from slotrain.trainer.network.network import Network

log = logging.getLogger(__name__)

_NEARLY_ALL = 0.95
#: Less shows nothing: a new user's one key may fill any number of rows.
_KEYS_MIN, _DISTINCT_MIN = 20, 16
#: Where training's own rows would miss this share, the slot's keys are new by nature.
_EXPECTED_MAX = 0.5
_REVIEW_ROWS_MAX = 10_000


class KeyCount(NamedTuple):
    """Of occurrences, so a key counts in each row that holds it."""

    keys: int
    unknown: int


class UnknownKeys:
    """Sums what the scorers of one model count. Any number of threads may share one."""

    def __init__(self, network: Network, tables: SavedTables, earlier: Self | None = None) -> None:
        """A slot gets no second warning after one from `earlier`."""
        self._slots, self._tables = network.layout.sparse, tables
        numbered = reversed(list(enumerate(network.graph.tables)))
        #: The tables of one key space have the same keys, so the first stands for all.
        self._first_tables = {table.key_space: number for number, table in numbered}
        self._counts = np.zeros((3, len(self._slots)), np.uint64)
        self._names, self._told = tuple(slot.name for slot in self._slots), self._counts[:2].copy()
        self._rows, self._review_rows = 0, _KEYS_MIN
        #: The slots that have had their warning, or that need none.
        self._settled: set[str] = earlier._settled if earlier else set()
        self._lock: threading.Lock = earlier._lock if earlier else threading.Lock()

    def has_row(self, slot: Slot, key: int) -> bool:
        table = self._first_tables.get(slot.table or slot.name)
        return table is not None and self._tables.has_row(table, key)

    def add(self, rows: int, counts: U64) -> None:
        with self._lock:
            self._rows += rows
            self._counts[:MARKS] += counts[:MARKS]
            self._counts[MARKS] |= counts[MARKS]

    def by_slot(self) -> dict[str, KeyCount]:
        with self._lock:
            counts = self._counts[[KEYS, UNSEEN]].T.tolist()
        return {slot.name: KeyCount(*own) for slot, own in zip(self._slots, counts, strict=True)}

    def news(self) -> tuple[tuple[str, ...], U64]:
        """The slots' names, and two rows of counts since the last call: keys, and unknown ones."""
        with self._lock:
            earlier, self._told = self._told, self._counts[[KEYS, UNSEEN]]
            return self._names, self._told - earlier

    def review_if_due(self) -> None:
        """For rows that never end. Reviews grow rarer, so that they cost a call nothing."""
        if self._rows >= self._review_rows:
            self._review_rows = self._rows + min(self._rows, _REVIEW_ROWS_MAX)
            self.review()

    def review(self) -> None:
        """Warn of each slot that should have known keys, and has had nearly none."""
        with self._lock:
            counts = self._counts.T.tolist()
        for slot, (keys, unknown, marks) in zip(self._slots, counts, strict=True):
            # A bucket or an hour has no spelling to get wrong.
            if keys < _KEYS_MIN or unknown < _NEARLY_ALL * keys or slot.makes_key:
                continue
            table = self._first_tables[slot.table or slot.name]
            size = self._tables.tables[table].keys
            is_varied = marks.bit_count() >= min(max(size // 2, 2), _DISTINCT_MIN)
            if size and is_varied and self._settle(slot) and not self._new_by_nature(table):
                log.warning(
                    "slot %s: %s of its %s keys have no trained row, and read as zeros. Check that"
                    " it gets the right column, spelled as in training. If its values never come"
                    " back, train without it",
                    *(slot.name, f"{unknown:,}", f"{keys:,}"),
                )

    def _settle(self, slot: Slot) -> bool:
        """True only the first time."""
        with self._lock:
            is_first = slot.name not in self._settled
            self._settled.add(slot.name)
        return is_first

    def _new_by_nature(self, table: int) -> bool:
        if np.isnan(share := self._tables.new_share(table)):
            # Keys that come only once outnumber the steps.
            return self._tables.tables[table].keys > self._tables.steps
        return share > _EXPECTED_MAX
