"""`tables.by_name.NAME.init_from`: a table's first rows, from a file of vectors."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from slotrain._storage import Folder
from slotrain.dataset.batch import Batch
from slotrain.dataset.formats.base import column_name
from slotrain.dataset.slots import Layout
from slotrain.errors import InputError
from slotrain.pserver.parameters import Parameters
from slotrain.trainer.config.spec import Tables
from slotrain.trainer.graph.graph import Graph, Table


class Pretrained:
    def __init__(self, name: str, place: str, table: Table, layout: Layout) -> None:
        # A job on text files has no other need of pyarrow.
        from slotrain.dataset.features.vectors import Vectors

        self.key, self.table = f"tables.by_name.{name}.init_from", table.name
        self._folder = Folder(os.path.expanduser(place))
        self._slots = [layout.sparse[number] for number in layout.key_spaces[table.key_space]]
        names = {own for slot in self._slots for own in (slot.name, column_name(slot))}
        with self._naming_the_key():
            self.vectors = Vectors(place, table.width, names | {table.key_space})

    @property
    def lineage(self) -> dict[str, Any]:
        checksum = self.vectors.checksum
        return {"path": str(self._folder), "steps": 0, "checksum": checksum, "table": self.table}

    def load(self, parameters: Parameters) -> None:
        with self._naming_the_key():
            for keys, rows in self.vectors.parts():
                parameters.insert(self.table, keys, rows, len(self.vectors.keys))

    def coverage(self, batches: Iterable[Batch]) -> str:
        """In words. Vectors that no key finds are most likely a mistake."""
        known, seen = self.vectors.keys, [np.empty(0, np.uint64)]
        seen += [batch[slot.name].values for batch in batches for slot in self._slots]
        keys = np.unique(np.concatenate(seen))
        found = np.count_nonzero(known.take(known.searchsorted(keys), mode="clip") == keys)
        if len(keys) and not found:
            raise InputError(
                f"{self.key}: none of the {len(keys):,} keys of {self._slots[0].name} in the first"
                f" rows is in {self._folder}; check that it spells the values as the data does"
            )
        return (
            f"table {self.table}: {len(known):,} rows from {self._folder}, which has {found:,} of"
            f" the {len(keys):,} keys in the first rows"
        )

    @contextlib.contextmanager
    def _naming_the_key(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.key}: {error}") from None


def pretrained_tables(settings: Tables, graph: Graph, layout: Layout) -> list[Pretrained]:
    found: dict[str, Pretrained] = {}
    for name, own in settings.by_name.items():
        if own.init_from is None:
            continue
        table, *others = (one for one in graph.tables if name in (one.embedding, one.name))
        if others:
            raise InputError(
                f"tables.by_name.{name}.init_from: a file fills one table, and {name} has"
                f" {len(others) + 1}; name one, as in tables.by_name.{table.name}.init_from"
            )
        if earlier := found.get(table.name):
            raise InputError(f"tables.by_name.{name}.init_from: {earlier.key} fills that table too")
        found[table.name] = Pretrained(name, own.init_from, table, layout)
    return list(found.values())
