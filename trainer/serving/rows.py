"""A caller's raw values to batches, by the key rule and the transforms that training used."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from slotrain.dataset.batch import Batch
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.arrow import cells_of
from slotrain.dataset.formats.cells import Cells, Encoding
from slotrain.dataset.formats.columns import encoding_of, in_bounded_parts, stored
from slotrain.dataset.formats.convert import Converter, Source
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError, suggest
from slotrain.trainer.serving.plain_columns import PlainColumns
from slotrain.trainer.serving.plain_rows import PlainRows

#: The numbers of some slots, and their columns end to end. A call into Arrow or NumPy costs as
#: much as a hundred values, so columns of one type are read together.
Block: TypeAlias = tuple[tuple[int, ...], Any]

_ROWS_AT_ONCE = 4096
_CONVERTERS_KEPT = 64
_ARROW_FAULTS = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)
_LISTS = (list, tuple, np.ndarray)
_PLAIN_TYPES = {
    frozenset([str]): pa.string(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}


class _Schema(NamedTuple):
    arrow: Any
    #: For each block, its slots and their columns.
    places: list[tuple[tuple[int, ...], list[int]]]
    plain: PlainColumns
    encodings: tuple[int, ...]


def input_slots(spec: DataSpec) -> list[Slot]:
    return [slot for slot in spec.layout.slots if slot.kind in ("sparse", "dense")]


def input_name(slot: Slot) -> str:
    """The name under which a caller gives a slot's raw values."""
    return slot.column if isinstance(slot.column, str) else slot.name


def text_rules(spec: DataSpec) -> tuple[Encoding, str | None]:
    """How the training's format read a value's text, and what it took to part several values.

    Where its files could hold only decimal keys, 007 is 7 and a word is a mistake.
    """
    reader = format_class(spec.format)
    return getattr(reader, "encoding", Encoding.TEXT), getattr(reader, "separator", None)


class RowReader:
    """Reads some of a spec's sparse and dense slots. Any number of threads may share one."""

    def __init__(self, spec: DataSpec, slots: Sequence[Slot]) -> None:
        no_ids = dict.fromkeys(("parse_ins_id", "parse_content", "parse_logkey"), False)
        self._spec = spec.model_copy(update={"slots": tuple(slots), **no_ids})
        self._slots = self._spec.layout.slots
        self.names = [input_name(slot) for slot in self._slots]
        self._text, self._separator = text_rules(spec)
        alike: dict[Any, list[int]] = {}
        for number, slot in enumerate(self._slots):
            family = slot.name if slot.makes_key else (slot.kind, slot.width > 1)
            alike.setdefault(family, []).append(number)
        self._families = [tuple(family) for family in alike.values()]
        #: A server's requests nearly always share one.
        self._last_schema: _Schema | None = None
        self._converter = functools.lru_cache(_CONVERTERS_KEPT)(self._new_converter)
        self._plain = PlainRows(self._slots, self.names)
        self._plain_converter = functools.lru_cache(_CONVERTERS_KEPT)(self._new_plain_converter)

    def batches(self, rows: Any) -> Iterator[Batch]:
        if isinstance(rows, Mapping):
            try:
                yield from self._of_dicts([rows])
            except InputError as error:
                if all(isinstance(value, _LISTS) for value in rows.values()):
                    remedy = "a dict is one row, so give whole columns as pyarrow.table(columns)"
                    raise InputError(f"{error}; {remedy}") from None
                raise
        elif isinstance(rows, list | tuple):
            yield from self._of_dicts(rows)
        elif isinstance(rows, pa.Table | pa.RecordBatch):
            yield from self._of_table(rows)
        elif hasattr(rows, "columns") and hasattr(rows, "__arrow_c_stream__"):
            yield from self._of_frame(rows)
        else:
            raise InputError(
                "give a dict, a list of dicts, an Arrow table or a data frame, not"
                f" {type(rows).__name__}"
            )

    def _check_names(self, given: Sequence[str], place: str, remedy: str = "") -> None:
        counts = Counter(given)
        for slot, name in zip(self._slots, self.names, strict=True):
            if counts[name] > 1:
                raise InputError(f"{place} has {counts[name]} columns named {name}")
            if not counts[name]:
                wanted = f"the slot {name}" if name == slot.name else f"{name}, for {slot.name}"
                spare = [other for other in counts if other not in self.names]
                advice = f"; among its other names, {suggest(name, spare)}" if spare else ""
                raise InputError(f"{place} lacks {wanted}{remedy}{advice}")

    def _of_frame(self, frame: Any) -> Iterator[Batch]:
        given = list(frame.columns)
        self._check_names(list(map(str, given)), "the data frame")
        columns = {str(name): _of_series(frame[name]) for name in given if str(name) in self.names}
        yield from self._of_table(pa.Table.from_arrays(list(columns.values()), list(columns)))

    def _new_schema(self, schema: Any) -> _Schema:
        self._check_names(schema.names, "the table")
        fields = [schema.get_field_index(name) for name in self.names]
        types = [schema.field(field).type for field in fields]
        groups = [own for family in self._families for own in _by_type(family, types)]
        places = [(own, [fields[number] for number in own]) for own in groups]
        _, encodings = self._converter(tuple((own, types[own[0]]) for own in groups))
        by_slot = {at: each for own, each in zip(groups, encodings, strict=True) for at in own}
        plain = PlainColumns(schema, fields)
        return _Schema(schema, places, plain, tuple(by_slot[at] for at in range(len(fields))))

    def _of_table(self, table: Any) -> Iterator[Batch]:
        schema = self._last_schema
        if schema is None or not schema.arrow.equals(table.schema):
            schema = self._last_schema = self._new_schema(table.schema)
        first_row = 0
        for whole in table.to_batches(_ROWS_AT_ONCE) if isinstance(table, pa.Table) else [table]:
            for part in in_bounded_parts(whole) if whole.num_rows else ():
                if cells := schema.plain.cells(part):
                    yield _converted(self._plain_converter(schema.encodings), cells, first_row)
                else:
                    blocks = [(own, _joined([*map(part.column, at)])) for own, at in schema.places]
                    yield self._convert(blocks, part.num_rows, first_row)
                first_row += part.num_rows

    def _of_dicts(self, rows: Sequence[Any]) -> Iterator[Batch]:
        for first_row in range(0, len(rows), _ROWS_AT_ONCE):
            part = list(rows[first_row : first_row + _ROWS_AT_ONCE])
            if plain := self._plain.cells(part):
                batch, rejections, _ = self._plain_converter(plain[1])(plain[0], {})
                if not rejections:  # which would quote an int as the float that it became
                    yield batch
                    continue
            try:
                columns = [list(map(operator.itemgetter(name), part)) for name in self.names]
            except (LookupError, TypeError):
                part = [self._checked(row, at) for at, row in enumerate(part, first_row)]
                columns = [[row[name] for row in part] for name in self.names]
            blocks: list[Block] = []
            for family in self._families:
                values = list(itertools.chain.from_iterable(columns[at] for at in family))
                if (array := _plain_array(values)) is not None:
                    blocks.append((family, array))
                else:
                    arrays = {at: _array(columns[at], self.names[at]) for at in family}
                    for own in _by_type(family, {at: array.type for at, array in arrays.items()}):
                        blocks.append((own, _joined([arrays[at] for at in own])))
            yield self._convert(blocks, len(part), first_row)

    def _checked(self, row: Any, number: int) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise InputError(f"row {number} should be a dict, not {type(row).__name__}")
        self._check_names(list(map(str, row)), f"row {number}", " (None stands for no value)")
        return {str(name): value for name, value in row.items()}

    def _convert(self, blocks: list[Block], rows: int, first_row: int) -> Batch:
        converter, encodings = self._converter(tuple((own, array.type) for own, array in blocks))
        columns = []
        for (own, array), encoding in zip(blocks, encodings, strict=True):
            slot = self._slots[own[0]]
            try:
                columns.append(stored(array, slot, encoding))
            except pa.ArrowException as error:
                raise InputError(f"slot {slot.name}: its values cannot be read: {error}") from None
        return _converted(converter, cells_of(columns, rows), first_row)

    def _new_converter(self, types: tuple[Block, ...]) -> tuple[Converter, list[Encoding]]:
        fields: list[tuple[Slot, Encoding]] = []
        encodings = []
        for numbers, kind in types:
            slots = [self._slots[number] for number in numbers]
            encoding = encoding_of(slots[0], kind, f"slot {slots[0].name}")
            if encoding == Encoding.BOOL and slots[0].holds_keys and self._spec.format == "csv":
                raise InputError(
                    f"slot {slots[0].name}: true and false have many spellings, each with its own"
                    " key; give the text that the training files held"
                )
            encodings.append(encoding)
            fields += ((slot, encoding) for slot in slots)
        return self._converter_of(fields), encodings

    def _new_plain_converter(self, encodings: tuple[int, ...]) -> Converter:
        return self._converter_of(zip(self._slots, map(Encoding, encodings), strict=True))

    def _converter_of(self, fields: Iterable[tuple[Slot, Encoding]]) -> Converter:
        sources = {
            slot.name: Source(field, self._text if own == Encoding.TEXT else own, self._separator)
            for field, (slot, own) in enumerate(fields)
        }
        return Converter(self._spec, "predict", sources)


def _converted(converter: Converter, cells: Cells, first_row: int) -> Batch:
    batch, rejections, _ = converter(cells, {})
    for row, (name, cause) in rejections.items():
        raise InputError(f"row {first_row + row}, slot {name}: {cause}")
    return batch


def _by_type(family: Sequence[int], types: Any) -> list[tuple[int, ...]]:
    groups: dict[Any, list[int]] = {}
    for number in family:
        # Joined dictionaries may outgrow the type of their indices, so each stays alone.
        alone = "dictionary" in str(types[number])
        groups.setdefault(number if alone else types[number], []).append(number)
    return [tuple(group) for group in groups.values()]


def _joined(arrays: list[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)


def _plain_array(values: list[Any]) -> Any:
    """None unless the values are all text, or all numbers that one Arrow type holds exactly."""
    kind = _PLAIN_TYPES.get(frozenset(map(type, values)) - {NoneType})
    for choice in (kind, pa.uint64()) if kind == pa.int64() else filter(None, [kind]):
        try:
            return pa.array(values, choice)
        except _ARROW_FAULTS:
            continue
    return None


def _array(values: list[Any], name: str) -> Any:
    if (plain := _plain_array(values)) is not None:
        return plain
    try:
        types = set(map(type, values))
        if not any(issubclass(kind, _LISTS) for kind in types):
            return _scalars(values)
        lists = values if types == {list} else list(map(_as_list, values))
        offsets = np.cumsum([0, *map(len, lists)])
        inner = _array(list(itertools.chain.from_iterable(lists)), name)
        return pa.LargeListArray.from_arrays(offsets, inner)
    except (*_ARROW_FAULTS, RecursionError) as error:
        cause = f"slot {name}: its values cannot be read: {error}"
        raise error if isinstance(error, InputError) else InputError(cause) from None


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


def _of_series(series: Any) -> Any:
    try:
        # pandas' own stream is this array, at three times the cost.
        return pa.array(series) if hasattr(series, "iloc") else pa.chunked_array(series)
    except _ARROW_FAULTS:
        return _array(series.to_list(), str(series.name))
