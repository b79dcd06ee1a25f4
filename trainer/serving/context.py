"""Reads a request's context once, and its rows without it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from slotrain.dataset.batch import Batch
from slotrain.errors import InputError
from slotrain.trainer.serving.table_reader import TableReader


class Split:
    """For the tables of one schema, beside a context of certain names. Threads may share one."""

    def __init__(self, whole: TableReader, schema: Any, context: tuple[str, ...]) -> None:
        self.schema, self.context = schema, context
        names, slots = whole.names, whole.layout.slots
        found, given = names.match(schema.names, "the table", context), names.find(context)
        is_own = {s.name: not names.columns_behind(s.name).isdisjoint(found) for s in slots}
        is_own[slots[0].name] |= not any(is_own.values())  # or nothing would count the rows
        shared = [slot for slot in slots if not is_own[slot.name]]
        self._own = whole.only([slot for slot in slots if is_own[slot.name]])
        self._shared = whole.only(shared) if shared else None
        #: The table's columns, and the context's that a cross or a join mixes with them.
        self._columns = [column for column in self._own.names.slots if column in found]
        self._places = [schema.get_field_index(found[column]) for column in self._columns]
        self._is_renamed = any(found[column] != column for column in self._columns)
        self._repeated = [column for column in given if column in self._own.names.slots]
        self._once = [own for own in given if self._shared and own in self._shared.names.slots]
        self._needs_all_values = self._once == list(given)
        self._needs_all_columns = sorted(self._places) == list(range(len(schema)))

    def read(self, table: Any, first_row: int, values: Any) -> Iterator[tuple[Batch, Batch | None]]:
        """`values` is the context's one row."""
        once = values if self._needs_all_values else values.select(self._once)
        try:
            (shared,) = self._shared.read(once) if self._shared else [None]
        except InputError as error:
            cause = str(error).removeprefix("row 0").lstrip(",: ")
            raise InputError(f"the context, {cause}") from None
        if self._repeated or self._is_renamed:
            everywhere, own = np.zeros(len(table), np.int64), table.select(self._places).columns
            repeats = [values[column].take(everywhere) for column in self._repeated]
            table = pa.table([*own, *repeats], [*self._columns, *self._repeated])
        elif not self._needs_all_columns:
            table = table.select(self._places)
        return ((batch, shared) for batch in self._own.read(table, first_row))
