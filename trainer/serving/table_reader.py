"""Columns of raw values to batches, by the key rule, transforms and features that training used."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from slotrain.dataset.batch import Batch
from slotrain.dataset.features.assembly import Assembler
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.features.side_tables import KEY
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.cells import Encoding
from slotrain.dataset.formats.columns import ColumnReader
from slotrain.dataset.parsed import Parsed
from slotrain.dataset.slots import Layout, Slot
from slotrain.dataset.spec import DataSpec, Purpose
from slotrain.trainer.serving.request_names import RequestNames, input_name, reading_spec
from slotrain.trainer.serving.spellings import Speller, has_spellings

ROWS_AT_ONCE = 4096
_SCHEMAS_KEPT = 64


def input_slots(spec: DataSpec) -> list[Slot]:
    return [slot for slot in spec.layout.slots if slot.kind in ("sparse", "dense")]


def text_rules(spec: DataSpec) -> tuple[Encoding, str | None]:
    """How the training's format read a value's text, and what it took to part several values.

    Where its files could hold only decimal keys, 007 is 7 and a word is a mistake.
    """
    reader = format_class(spec.format)
    return getattr(reader, "encoding", Encoding.TEXT), getattr(reader, "separator", None)


def slot_text_rules(plan: Plan, slot: Slot) -> tuple[Encoding, str | None]:
    """A side table's columns follow the key rule, whatever the format of the training files."""
    is_joined = input_name(plan, slot) in plan.joined
    return (Encoding.TEXT, None) if is_joined else text_rules(plan.spec)


class _Reading(NamedTuple):
    """How to read the tables of one schema."""

    schema: Any
    #: The columns to spell out. The reader finds their text after the table's own columns.
    spelled: list[tuple[int, Speller]]
    reader: ColumnReader
    assembler: Assembler | None


class TableReader:
    """Reads some of a spec's inputs, and all or none of its labels. Threads may share one."""

    def __init__(
        self,
        spec: DataSpec,
        slots: Sequence[Slot],
        has_row: Callable[[Slot, int], bool],
        on_unmatched: Callable[[int], None],
    ) -> None:
        """`on_unmatched` is told how many keys had no row in a side table."""
        self.layout, self._has_row, self._on_unmatched = Layout(slots), has_row, on_unmatched
        unwanted = {slot.name for slot in input_slots(spec)}.difference(self.layout.by_name)
        kept = (replace(s, kind="skip") if s.name in unwanted else s for s in spec.slots)
        self._plan = plan = Plan(spec.model_copy(update={"slots": tuple(kept)}))
        is_labelled = self.layout.labels or self.layout.weight
        self._purpose: Purpose = "train" if is_labelled else "predict"
        self.names = RequestNames(plan, self._purpose)
        tables = [(one.key, one.rows(), KEY) for one in plan.lookups]
        tables += [(slot.name, one.rows(), slot.name) for one in plan.lookups for slot in one.slots]

        def is_known(slot: Slot, key: int) -> bool:
            """A join's key and a cross's part may have no rows of their own to tell by."""
            sides = (rows.holds(own, key) for name, rows, own in tables if name == slot.name)
            return has_row(slot, key) or any(sides)

        self.spellers = {
            slot.name: Speller(slot, spec.format == "csv", is_known)
            for slot in plan.slots.values()
            if slot.holds_keys and not slot.makes_key
        }
        #: The newest first. Comparing schemas is far quicker than hashing them.
        self._readings: tuple[_Reading, ...] = ()

    def only(self, slots: Sequence[Slot]) -> "TableReader":
        return TableReader(self._plan.spec, slots, self._has_row, self._on_unmatched)

    def read(self, table: Any, first_row: int = 0) -> Iterator[Batch]:
        _, spelled, reader, assembler = self._reading(table.schema)
        for part in table.to_batches(ROWS_AT_ONCE) if isinstance(table, pa.Table) else [table]:
            for column, speller in spelled:
                part = part.append_column("", speller.column(part.column(column)))
            for batch in reader.read_strictly(part, first_row) if part.num_rows else ():
                yield from self._assembled(assembler, batch, first_row) if assembler else [batch]
                first_row += batch.rows

    def _assembled(self, assembler: Assembler, batch: Batch, first_row: int) -> Iterator[Batch]:
        parsed = Parsed(batch, [], np.zeros(batch.layout.dense_width, np.int64), [])
        for part in assembler(parsed, lambda row: f"row {first_row + row}"):
            self._on_unmatched(sum(part.unmatched))
            yield part.batch

    def _reading(self, schema: Any) -> _Reading:
        for reading in self._readings:
            if reading.schema.equals(schema):
                return reading
        plan, found = self._plan, self.names.match(schema.names, "the table")
        spec = reading_spec(plan, plan.joined.intersection(found), self._purpose)
        columns, spelled, widened = [], [], schema
        for slot in spec.wanted_for(self._purpose):
            columns.append(column := schema.get_field_index(found[input_name(plan, slot)]))
            kind, speller = schema.field(column).type, self.spellers.get(slot.name)
            if speller and has_spellings(kind):
                spelled.append((column, speller))
                columns[-1] = len(widened)
                widened = widened.append(pa.field("", speller.column(pa.nulls(0, kind)).type))
        rules = functools.partial(slot_text_rules, plan)
        reader = ColumnReader(spec, self._purpose, widened, columns, "", rules)
        assembler = Assembler(plan, spec.layout, self.layout) if plan.spec.has_features else None
        reading = _Reading(schema, spelled, reader, assembler)
        self._readings = (reading, *self._readings[: _SCHEMAS_KEPT - 1])
        return reading
