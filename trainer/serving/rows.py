"""A caller's rows, in any form, to Arrow's columns and so to batches."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from slotrain.dataset.batch import Batch
from slotrain.dataset.formats import format_class, nested
from slotrain.dataset.formats.typed import TableFormat
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError
from slotrain.trainer.serving.context import Split
from slotrain.trainer.serving.nested_dicts import NestedDicts
from slotrain.trainer.serving.python_values import LISTS, ArrayMaker, RowMaker, arrays_of
from slotrain.trainer.serving.request_names import RequestNames
from slotrain.trainer.serving.table_reader import ROWS_AT_ONCE, TableReader

_NAMINGS_KEPT, _SPLITS_KEPT = 64, 16


def _table(arrays: list[Any], names: Iterable[str], rows: int, kind: Any = pa.RecordBatch) -> Any:
    """Where a context gives all values, a column of nothing still counts the rows."""
    return kind.from_arrays(arrays or [pa.nulls(rows)], list(names) or [""])


def _whole(frame: Any) -> Any:
    """As a table, or as dicts where pandas holds values that no one Arrow type fits."""
    try:
        return pa.table(frame)
    except (pa.ArrowException, OverflowError):
        return frame.to_dict("records")


def _context_maker(
    names: RequestNames, makers: Mapping[str, ArrayMaker], given: tuple[str, ...]
) -> tuple[list[str], RowMaker]:
    """Those of a context's names that are of use, and what makes a row of their values."""
    found = names.find(given)
    return list(found.values()), RowMaker({column: makers[column] for column in found})


class RowReader:
    """Reads some of a spec's sparse and dense slots. Any number of threads may share one."""

    def __init__(
        self,
        spec: DataSpec,
        slots: Sequence[Slot],
        has_row: Callable[[Slot, int], bool] = lambda *_: False,
        on_unmatched: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._whole = TableReader(spec, slots, has_row, on_unmatched)
        self._names = self._whole.names
        #: Those that each row must have.
        self.names = self._names.required
        has_maps = issubclass(format_class(spec.format), TableFormat)
        self._nested = NestedDicts(self._names.slots, self._names.optional, has_maps)
        self._dotted = self._nested.names
        self._makers = {
            name: ArrayMaker(name, own, self._whole.spellers.get(own[0].name))
            for name, own in self._names.slots.items()
        }
        self._splits: tuple[Split, ...] = ()
        self._match_dict = functools.lru_cache(_NAMINGS_KEPT)(self._names.match)
        self._context_maker = functools.lru_cache(_NAMINGS_KEPT)(
            functools.partial(_context_maker, self._names, self._makers)
        )

    def batches(self, rows: Any) -> Iterator[Batch]:
        return (batch for batch, _ in self.batches_with(rows, {}))

    def batches_with(self, rows: Any, context: Any) -> Iterator[tuple[Batch, Batch | None]]:
        """Each batch lacks the slots that the context decides, which come as one row beside it."""
        names, values = self._context(context)
        try:
            for table, first_row in self._tables(rows, names):
                if values is None:
                    yield from ((batch, None) for batch in self._whole.read(table, first_row))
                else:
                    yield from self._split(table.schema, names).read(table, first_row, values)
        except InputError as error:
            if isinstance(rows, Mapping) and all(isinstance(own, LISTS) for own in rows.values()):
                remedy = "a dict is one row, so give whole columns as pyarrow.table(columns)"
                raise InputError(f"{error}; {remedy}") from None
            raise

    def _context(self, context: Any) -> tuple[tuple[str, ...], Any]:
        """Its names, and a row of the columns that it gives, if any."""
        if not isinstance(context, Mapping):
            raise InputError(f"the context should be a dict, not {type(context).__name__}")
        if not context:
            return (), None
        values = {str(name): value for name, value in self._nested.flat(context).items()}
        used, maker = self._context_maker(names := tuple(values))
        try:
            return names, maker.of_values(tuple(map(values.get, used))) if used else None
        except InputError as error:
            raise InputError(f"the context, {error}") from None

    def _split(self, schema: Any, context: tuple[str, ...]) -> Split:
        for split in self._splits:
            if split.context == context and split.schema.equals(schema):
                return split
        split = Split(self._whole, schema, context)
        self._splits = (split, *self._splits[: _SPLITS_KEPT - 1])
        return split

    def _tables(self, rows: Any, context: tuple[str, ...]) -> Iterator[tuple[Any, int]]:
        """Arrow's columns, each with the number of its first row."""
        if isinstance(rows, Mapping | list | tuple):
            yield from self._of_dicts([rows] if isinstance(rows, Mapping) else rows, context)
        elif isinstance(rows, pa.Table | pa.RecordBatch):
            yield nested.widened(rows, self._dotted) if self._dotted else rows, 0
        elif hasattr(rows, "columns") and hasattr(rows, "__arrow_c_stream__"):
            if self._is_nested(rows):
                yield from self._tables(_whole(rows), context)
            else:
                yield self._of_frame(rows, context), 0
        else:
            raise InputError(
                "give a dict, a list of dicts, an Arrow table or a data frame, not"
                f" {type(rows).__name__}"
            )

    def _is_nested(self, frame: Any) -> bool:
        given = set(map(str, frame.columns)) if self._dotted else set()
        return any(name not in given and name.partition(".")[0] in given for name in self._dotted)

    def _of_frame(self, frame: Any, context: tuple[str, ...]) -> Any:
        found = self._names.match(list(map(str, frame.columns)), "the data frame", context)
        labels = {str(label): label for label in frame.columns}
        arrays = [self._makers[own].of_series(frame[labels[name]]) for own, name in found.items()]
        return _table(arrays, found, len(frame), pa.Table)

    def _of_dicts(self, rows: Sequence[Any], context: tuple[str, ...]) -> Iterator[tuple[Any, int]]:
        for first_row in range(0, len(rows), ROWS_AT_ONCE):
            part = rows[first_row : first_row + ROWS_AT_ONCE]
            try:
                runs = self._runs(part, context)
            except (LookupError, TypeError, AttributeError, InputError):
                checked = [
                    self._checked(row, at, context) for at, row in enumerate(part, first_row)
                ]
                runs = self._runs(checked, context)
            for names, columns, count in runs:
                arrays = arrays_of([self._makers[name] for name in names], columns)
                yield _table(arrays, names, count), first_row
                first_row += count

    def _runs(
        self, rows: Sequence[Any], context: tuple[str, ...]
    ) -> list[tuple[list[str], list[list[Any]], int]]:
        """The names, the columns and the length of each run of rows that give the same names."""
        if self._dotted:
            rows = [self._nested.flat(row) for row in rows]
        optional, runs = self._names.optional, []
        if context:
            # Any row may repeat one of its names, which is an error.
            shared = self._names.find(context).keys()
            if not all(map(shared.isdisjoint, map(dict.keys, rows))):
                raise LookupError
        groups = itertools.groupby(rows, optional.intersection) if optional else [(set(), rows)]
        for given, group in groups:
            run = list(group)
            names = frozenset(given.union(filter(run[0].__contains__, self.names)))
            found = self._match_dict(names, "a row", context)
            columns = [list(map(operator.itemgetter(name), run)) for name in found.values()]
            runs.append((list(found), columns, len(run)))
        return runs

    def _checked(self, row: Any, number: int, context: tuple[str, ...]) -> dict[str, Any]:
        """The row, by the names of the columns."""
        if not isinstance(row, Mapping):
            raise InputError(f"row {number} should be a dict, not {type(row).__name__}")
        row = self._nested.flat(row)
        remedy = " (None stands for no value)"
        found = self._names.match(list(map(str, row)), f"row {number}", context, remedy)
        values = {str(name): value for name, value in row.items()}
        return {column: values[name] for column, name in found.items()}
