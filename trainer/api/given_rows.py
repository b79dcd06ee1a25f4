"""The rows that a caller gives a `Trainer`, as batches that kernels can trust."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from slotrain._settings import validated
from slotrain.dataset.api.arrays import batch_of_columns
from slotrain.dataset.api.devices import on_host
from slotrain.dataset.batch import Batch, concatenate
from slotrain.dataset.slots import Layout, Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError
from slotrain.trainer.api.frames import is_frame
from slotrain.trainer.serving.python_values import LISTS, ArrayMaker
from slotrain.trainer.serving.rows import RowReader

#: A loader's step, one batch, arrays by slot name, or raw rows as `Predictor` takes them.
Rows: TypeAlias = Sequence[Batch] | Batch | Mapping[str, Any] | Any

_INPUTS = "sparse", "dense"


class GivenRows:
    def __init__(
        self, layout: Layout, data: Mapping[str, Any], has_row: Callable[[Slot, int], bool]
    ) -> None:
        self._layout, self._has_row = layout, has_row
        #: The keys of a `DataSpec`. Where they name no format, raw rows are read as Parquet's are.
        self.data = dict(data)
        #: Whether the latest rows went by the key rule, which a saved model must then keep.
        self.were_raw = False
        self._readers: dict[tuple[Slot, ...], RowReader] = {}

    def batches(self, rows: Rows, labelled: bool) -> list[Batch]:
        rows, self.were_raw = [rows] if isinstance(rows, Batch) else rows, False
        if isinstance(rows, Sequence) and rows and all(isinstance(b, Batch) for b in rows):
            # A reader remembers how the tables spell a value, which these rows may teach them.
            self._readers.clear()
            batches = rows
        elif isinstance(rows, Mapping) and not self._is_one_row(rows):
            batches = [self._of_arrays(rows)]
        elif isinstance(rows, Mapping) or _is_dicts(rows) or is_frame(rows):
            kinds = (*_INPUTS, "label", "weight") if labelled else _INPUTS
            slots = tuple(slot for slot in self._layout.slots if slot.kind in kinds)
            batches = [self._read(rows, slots, self.data)]
        else:
            raise InputError(
                "give a loader's step, a batch, a dict of arrays by slot name, a list of dicts,"
                f" a data frame or an Arrow table, not {type(rows).__name__}"
            )
        return [_filled(_checked(on_host(batch), self._layout, labelled)) for batch in batches]

    def _is_one_row(self, given: Mapping[str, Any]) -> bool:
        """Arrays have no single value for a slot, unless it is an id."""
        slots = (slot for slot in self._layout.slots if slot.kind not in ("id", "skip"))
        names = {name for slot in slots for name in (slot.name, slot.column, *(slot.cross or ()))}
        names |= {join.key for join in self.data.get("join", ())}
        return any(
            isinstance(value, str | bytes | Mapping) or not isinstance(value, Sized)
            for name, value in given.items()
            if name in names and not isinstance(value, Iterator)
        )

    def _of_arrays(self, given: Mapping[str, Any]) -> Batch:
        needed = [s for s in self._layout.slots if s.kind in _INPUTS or s.name in given]
        needed = [slot for slot in needed if slot.kind != "skip"]
        remedy = "give raw values as a data frame, an Arrow table or a list of dicts"
        if raw := next((slot for slot in needed if slot.transform), None):
            raise InputError(f"slot {raw.name}: arrays would bypass its {raw.transform}; {remedy}")
        if cross := next((slot for slot in needed if slot.cross), None):
            raise InputError(f"slot {cross.name}: arrays are not crossed; {remedy}")
        columns = dict(given)
        for slot in self._layout.sparse:
            if _holds_text(given.get(slot.name)):
                columns[slot.name] = self._keys_of(slot, given[slot.name])
            elif slot.beside and slot.beside in columns:
                columns.setdefault(slot.name, columns[slot.beside])
            if slot.weights and slot.weight_list.name not in given:
                if slot.weights not in given:
                    owner = slot.beside or slot.name
                    raise InputError(f"a batch lacks {slot.weights}, a number for each of {owner}")
                columns[slot.weight_list.name] = given[slot.weights]
        return batch_of_columns(Layout(needed), columns)

    def _keys_of(self, slot: Slot, texts: Any) -> Any:
        bare = (Slot(slot.name, "sparse", separator=slot.separator),)
        values = np.asarray(texts).tolist() if hasattr(texts, "__array__") else list(texts)
        table = pa.table({slot.name: ArrayMaker(slot.name, bare).of_values(values)})
        data = {key: self.data[key] for key in ("format", "padding_key") if key in self.data}
        return self._read(table, bare, data | {"slots": bare})[slot.name]

    def _read(self, rows: Any, slots: tuple[Slot, ...], data: Mapping[str, Any]) -> Batch:
        if slots not in self._readers:
            spec = validated(DataSpec, {"format": "parquet", **data}, "slots")
            self._readers[slots] = RowReader(spec, slots, self._has_row)
        self.were_raw = True
        parts = list(self._readers[slots].batches(rows)) or [Batch.empty(Layout(slots))]
        return parts[0] if len(parts) == 1 else concatenate(parts)


def _is_dicts(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and (not rows or isinstance(rows[0], Mapping))


def _holds_text(column: Any) -> bool:
    """An array of numbers is not looked through."""
    if hasattr(column, "__array__") and (column := np.asarray(column)).dtype.kind != "O":
        return bool(column.dtype.kind in "US")
    return isinstance(column, LISTS) and any(
        isinstance(row, str | bytes) or (isinstance(row, LISTS) and _holds_text(row))
        for row in column
    )


def _checked(batch: Batch, layout: Layout, labelled: bool) -> Batch:
    """Kernels trust a batch's shape, and loaders deliver labels as they were written."""
    if batch.layout is not layout:
        given, wanted = columns_of(batch.layout), columns_of(layout)
        for kind in wanted if labelled else ("sparse", "dense"):
            if given[kind] != wanted[kind]:
                found, expected = (", ".join(side[kind]) or "none" for side in (given, wanted))
                raise InputError(
                    f"the model's {kind} slots are {expected}, but the batch has {found}"
                )
        if given != wanted:  # only in labels or weights, which are not needed
            unknown = np.full((batch.rows, len(layout.labels)), np.nan, np.float32)
            weights = np.ones(batch.rows, np.float32) if layout.weight else None
            return dataclasses.replace(batch, layout=layout, labels=unknown, weights=weights)
    for slot, labels in zip(layout.labels if labelled else (), batch.labels.T, strict=False):
        if slot.continuous:
            good, rule = np.isfinite(labels), "finite"
        elif slot.classes:
            good = (labels >= 0) & (labels < slot.classes) & (labels == labels.round())
            rule = f"a whole number from 0 to {slot.classes - 1}"
        else:
            good, rule = (labels >= 0) & (labels <= 1), "from 0 to 1, unless it has `classes`"
        if not good.all():
            raise InputError(f"the label {slot.name} is {labels[~good][0]:g}; it must be {rule}")
    if labelled and batch.weights is not None and not (batch.weights >= 0).all():
        raise InputError(f"a row's weight is {batch.weights.min():g}; it must be at least 0")
    return batch


def _filled(batch: Batch) -> Batch:
    """A missing dense value is 0, as it is for jobs and for the saved model."""
    missing = np.isnan(batch.dense)
    if not missing.any():
        return batch
    return dataclasses.replace(batch, dense=np.where(missing, np.float32(0), batch.dense))


def columns_of(layout: Layout) -> dict[str, list[str]]:
    return {
        "sparse": [slot.name + " (weighted)" * bool(slot.weights) for slot in layout.sparse],
        "dense": [f"{slot.name}[{slot.width}]" for slot in layout.dense],
        "label": [slot.name for slot in layout.labels],
        "weight": [layout.weight.name] if layout.weight else [],
    }
