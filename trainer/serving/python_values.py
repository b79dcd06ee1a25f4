"""Columns of Python's values as Arrow arrays that hold them exactly."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from slotrain._native import I64, U64
from slotrain.dataset.formats.arrays import from_numpy, in_lists
from slotrain.dataset.formats.nested import VECTOR_FIELDS
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError
from slotrain.trainer.serving.nested_dicts import is_vector_dict
from slotrain.trainer.serving.spellings import SPELLED_CLASSES, Speller

LISTS = (list, tuple, np.ndarray)

_NONE = frozenset([NoneType])
_ARROW_FAULTS = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)
#: Arrow's types to try, by the values' classes. Those must be looked at first: given a type, Arrow
#: cuts 1.5 to 1 and a word into a list of letters without a warning.
_TYPES = {
    frozenset([str]): [pa.string()],
    frozenset([int]): [pa.int64(), pa.uint64()],
    frozenset([float]): [pa.float64()],
    frozenset([int, float]): [pa.float64()],
}
_TYPES_OF_NUMBERS = _TYPES | {frozenset([int]): [pa.float64(), pa.int64(), pa.uint64()]}


class ArrayMaker:
    """For the column that some slots read. Any number of threads may share one.

    A new schema needs a new reader, so a column keeps its last type wherever that fits.
    """

    def __init__(self, name: str, slots: Sequence[Slot], speller: Speller | None = None) -> None:
        are_numbers = all(not slot.holds_keys or slot.transform == "bucketize" for slot in slots)
        self._name, self._types = name, _TYPES_OF_NUMBERS if are_numbers else _TYPES
        self._are_keys = all(slot.holds_keys and not slot.makes_key for slot in slots)
        self._has_keys = any(slot.holds_keys and not slot.makes_key for slot in slots)
        self._last_type, self._speller = pa.float64(), speller if self._are_keys else None

    def known_type(self, values: list[Any]) -> Any:
        """The last type, or lists of it, if the values' classes fit that. Otherwise None."""
        last, classes = self._last_type, frozenset(map(type, values)) - _NONE
        if classes != {list}:
            return last if not classes or last in self._types.get(classes, ()) else None
        classes = frozenset(map(type, itertools.chain.from_iterable(filter(None, values))))
        fits = not classes or last in self._types.get(classes - _NONE, ())
        return pa.large_list(last) if fits else None

    def is_plain(self, value: Any) -> bool:
        """Whether its class and the type of its array say how any other like it is read."""
        return self.known_type([value]) is not None

    def of_series(self, series: Any) -> Any:
        try:
            # pandas' own stream is this array, at three times the cost.
            return pa.array(series) if hasattr(series, "iloc") else pa.chunked_array(series)
        except _ARROW_FAULTS:
            return self.of_values(series.to_list())

    def of_integers(self, values: I64 | U64) -> Any:
        """A negative key wraps."""
        return from_numpy(values, np.uint64) if self._are_keys else self.of_values(values.tolist())

    def of_values(self, values: list[Any]) -> Any:
        try:
            return self._array(values)
        except (*_ARROW_FAULTS, RecursionError) as error:
            raise InputError(f"slot {self._name}: its values cannot be read: {error}") from None

    def _array(self, values: list[Any]) -> Any:
        classes = frozenset(map(type, values)) - _NONE
        if not classes:
            return pa.nulls(len(values), pa.float64())
        last, choices = self._last_type, self._types.get(classes, [])
        for choice in [last, *choices] if last in choices else choices:
            try:
                array = pa.array(values, choice)
            except _ARROW_FAULTS:
                continue
            self._last_type = choice
            return array
        if (
            self._are_keys
            and classes == {int}
            and all(-(2**63) <= (v or 0) < 2**64 for v in values)
        ):
            # Signed keys beside unsigned ones. A negative key wraps.
            return pa.array([value and value % 2**64 for value in values], pa.uint64())
        if classes == {dict} and all(value is None or is_vector_dict(value) for value in values):
            return pa.array(values, pa.struct(VECTOR_FIELDS))
        if self._has_keys and float in classes and any(rounded := list(map(_if_rounded, values))):
            # Alone, the reader refuses it by its row. Among words it would be read as one.
            return pa.array(rounded, pa.float64())
        if not any(issubclass(kind, LISTS) for kind in classes):
            is_mixed = len(classes) > 1 and any(issubclass(k, SPELLED_CLASSES) for k in classes)
            # Among numbers Arrow would take True for 1, and among dates it would cut a time short.
            return _scalars(self._speller.values(values) if self._speller and is_mixed else values)
        lists = values if set(map(type, values)) == {list} else list(map(_as_list, values))
        items = self._array(list(itertools.chain.from_iterable(lists)))
        return in_lists(items, np.cumsum([0, *map(len, lists)]))


def arrays_of(makers: Sequence[ArrayMaker], columns: Sequence[Any]) -> list[Any]:
    """Each column is a list, or an array of 64-bit integers.

    A call into Arrow costs as much as a hundred values, so columns of one type share one.
    """
    alike: dict[Any, list[int]] = {}
    arrays: dict[int, Any] = {}
    for at, values in enumerate(columns):
        if isinstance(values, list):
            alike.setdefault(makers[at].known_type(values), []).append(at)
        else:
            arrays[at] = makers[at].of_integers(values)
    alike.pop(None, None)
    for kind, places in alike.items():
        rows = len(columns[places[0]])
        with contextlib.suppress(*_ARROW_FAULTS):  # such as an integer that is too large
            joined = pa.array(list(itertools.chain(*(columns[at] for at in places))), kind)
            arrays |= {at: joined.slice(order * rows, rows) for order, at in enumerate(places)}
    return [
        arrays[at] if at in arrays else makers[at].of_values(values)
        for at, values in enumerate(columns)
    ]


class RowMaker:
    """One row of some columns. Values of the last row's classes take a single call into Arrow."""

    def __init__(self, makers: Mapping[str, ArrayMaker]) -> None:
        self._makers = makers
        self._last: tuple[list[Any], Any] = [], None

    def of_values(self, values: tuple[Any, ...]) -> Any:
        classes = [frozenset(map(type, v)) if type(v) is list else type(v) for v in values]
        last_classes, kind = self._last
        if classes == last_classes:
            with contextlib.suppress(*_ARROW_FAULTS):  # such as an integer that is too large
                return pa.RecordBatch.from_struct_array(pa.array([values], kind))
        makers = list(self._makers.values())
        arrays = arrays_of(makers, [[value] for value in values])
        row = pa.RecordBatch.from_arrays(arrays, list(self._makers))
        if all(map(ArrayMaker.is_plain, makers, values)):
            self._last = classes, pa.struct(row.schema)
        return row


def _if_rounded(value: Any) -> float | None:
    """A float too large to be exact, such as a JSON parser makes of an integer beyond 64 bits."""
    return value if type(value) is float and abs(value) >= 2**53 else None


def _as_list(value: Any) -> Sequence[Any]:
    if isinstance(value, np.ndarray):
        value = value.reshape(-1).tolist()
    return value if isinstance(value, list | tuple) else [value]


def _scalars(values: list[Any]) -> Any:
    try:
        return pa.array(values, from_pandas=True)
    except _ARROW_FAULTS:
        # Words among numbers, or integers that no one type holds: the key rule reads their text.
        if not all(isinstance(value, str | int | float | np.number | None) for value in values):
            raise
        values = [int(value) if isinstance(value, bool) else value for value in values]
        return pa.array([None if v is None or v != v else str(v) for v in values], pa.string())
