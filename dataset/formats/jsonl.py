"""A JSON object on each line. pyarrow parses them, once every value has been made text.

pyarrow wants one type for each field. It would round a large key to a float, take some texts for
times, and refuse a field that is `7` in one line and `"a7"` or `[7, 8]` in the next.
"""

import enum
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.json

from slotrain._native import I64, U8, address_of, copy_bytes, inline, jit
from slotrain._native.scanning import borrowed, byte_at, is_blank, trimmed, word_at
from slotrain.dataset.formats import nested
from slotrain.dataset.formats.arrays import flattened
from slotrain.dataset.formats.base import TextFormat, column_name
from slotrain.dataset.formats.faults import Rejection
from slotrain.dataset.formats.nested import Route
from slotrain.dataset.formats.typed import BatchFormat
from slotrain.dataset.io.kinds import text_kind
from slotrain.dataset.io.lines import Lines, lines_of
from slotrain.dataset.parsed import Parsed
from slotrain.errors import InputError

#: The keys on the way to a value, and how many lists follow each.
Way: TypeAlias = tuple[Route, tuple[int, ...]]

_QUOTE, _BACKSLASH, _COLON, _COMMA, _MINUS, _PLUS, _POINT, _ZERO, _ONE, _E = b'"\\:,-+.01e'
_SQUARE, _SQUARE_END, _CURLY, _CURLY_END, _LF = b"[]{}\n"
_ESCAPES = tuple(b'"\\/bfnrtu')
#: Python writes the last two as well.
_TRUE, _FALSE, _NULL, _NAN, _INFINITY = (
    np.uint64(int.from_bytes(word, "little"))
    for word in (b"true", b"false", b"null", b"NaN", b"Infinity")
)
_DEPTH_MAX = 60


class _Next(enum.IntEnum):
    VALUE = 0
    KEY = 1
    COLON = 2
    #: Or the end of a list or an object.
    COMMA = 3


@inline
def _after_digits(text: U8, at: int) -> int:
    while 0 <= byte_at(text, at) - _ZERO <= 9:
        at += 1
    return at


@inline
def _begins(text: U8, at: int, word: np.uint64, size: int) -> bool:
    return bool((word_at(text, at) ^ word) << np.uint64(64 - 8 * size) == 0)


@inline
def _after_number(text: U8, start: int) -> int:
    """Or `start` for none."""
    first = start + (byte_at(text, start) == _MINUS)
    at = first + 1 if byte_at(text, first) == _ZERO else _after_digits(text, first)
    if at == first:
        return first + 8 if _begins(text, first, _INFINITY, 8) else start
    if byte_at(text, at) == _POINT and 0 <= byte_at(text, at + 1) - _ZERO <= 9:
        at = _after_digits(text, at + 1)
    if byte_at(text, at) | 32 == _E:
        digits = at + 1 + (byte_at(text, at + 1) == _PLUS or byte_at(text, at + 1) == _MINUS)
        end = _after_digits(text, digits)
        at = end if end > digits else at
    return at


@inline
def _put(out: U8, size: int, byte: int, is_wanted: bool = True) -> int:
    out[np.uint64(size)] = byte
    return size + is_wanted


@inline
def _after_text(text: U8, at: int, end: int) -> int:
    """Where the string ends that a quote opens. Past `end` if it does not, or has a bad escape."""
    at += 1
    while at < end and byte_at(text, at) != _QUOTE:
        if byte_at(text, at) == _BACKSLASH:
            at += 1
            if byte_at(text, at) not in _ESCAPES:
                return end + 1
        at += 1
    return at + 1


@inline
def _put_value(text: U8, at: int, end: int, out: U8, size: int, in_list: bool) -> tuple[int, int]:
    """Copy a string, a number or a word. Gives where it ends, or `at`, and the new size."""
    start, stop, digit = at, at, 0
    if byte_at(text, at) == _QUOTE:
        after = _after_text(text, at, end)
        start, stop = at + 1, min(after - 1, end)
    elif _begins(text, at, _NULL, 4):
        for place in range(at, at + 4):
            size = _put(out, size, byte_at(text, place))
        return at + 4, size
    elif _begins(text, at, _TRUE, 4):
        after, digit = at + 4, _ONE
    elif _begins(text, at, _FALSE, 5):
        after, digit = at + 5, _ZERO
    elif _begins(text, at, _NAN, 3):
        after = at + 3
    else:
        after = stop = _after_number(text, at)
    size = _put(out, _put(out, size, _SQUARE, in_list), _QUOTE)
    size = _put(out, size, digit, digit > 0)
    copy_bytes(address_of(out) + size, address_of(text) + start, stop - start)
    return after, _put(out, _put(out, size + stop - start, _QUOTE), _SQUARE_END, in_list)


@inline
def _rewrite_line(text: U8, at: int, end: int, out: U8, size: int) -> int:
    """Gives the new size, or -1 unless the line is an object. pyarrow checks only what it keeps."""
    # Each level has a bit in `objects`, the innermost lowest.
    depth, objects, wanted, is_empty = 0, 0, _Next.VALUE.value, False
    while at < end:
        byte, in_object, after = byte_at(text, at), objects & 1 == 1, at + 1
        if is_blank(byte):
            at += 1
            continue
        was_empty, is_empty = is_empty, False
        if byte | 32 == _CURLY and wanted == _Next.VALUE and (depth or byte == _CURLY):
            depth, objects, is_empty = depth + 1, 2 * objects + (byte == _CURLY), True
            wanted = _Next.KEY.value if byte == _CURLY else _Next.VALUE.value
        elif not 0 < depth <= _DEPTH_MAX:
            return -1
        elif byte == (_CURLY_END if in_object else _SQUARE_END):
            if wanted != _Next.COMMA and not was_empty:
                return -1
            depth, objects, wanted = depth - 1, objects >> 1, _Next.COMMA.value
        elif wanted == _Next.COMMA and byte == _COMMA:
            wanted = _Next.KEY.value if in_object else _Next.VALUE.value
        elif wanted == _Next.COLON and byte == _COLON:
            wanted = _Next.VALUE.value
        elif wanted == _Next.VALUE or (wanted == _Next.KEY and byte == _QUOTE):
            is_value = wanted == _Next.VALUE
            after, size = _put_value(text, at, end, out, size, in_object and is_value)
            if not at < after <= end:
                return -1
            at, wanted = after, _Next.COMMA.value if is_value else _Next.COLON.value
            continue
        else:
            return -1
        at, size = after, _put(out, size, byte)
    return -1 if depth else size


@jit
def _rewrite(text: U8, starts: I64, ends: I64, out: U8, is_bad: U8) -> int:
    """`{"a": 1, "b": [true]}` as `{"a": ["1"], "b": ["1"]}`, and a bad line as `{}`.

    Gives the new text's size. It is at most three times the old.
    """
    text, out, size = borrowed(text), borrowed(out), 0
    for line in range(len(starts)):
        start, end = trimmed(text, starts[line], ends[line])
        reached = -1 if is_bad[line] else _rewrite_line(text, start, end, out, size)
        is_bad[line] = reached < 0
        size = reached if reached >= 0 else _put(out, _put(out, size, _CURLY), _CURLY_END)
        size = _put(out, size, _LF)
    return size


def record_of(line: str) -> dict[str, Any] | None:
    """With its numbers as they are written. None unless the line is a JSON object."""
    try:
        record = json.loads(line, parse_int=str, parse_float=str, parse_constant=_constant)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _constant(word: str) -> str:
    return "" if word == "NaN" else word


def values_in(record: dict[str, Any]) -> Iterator[tuple[Way, Any]]:
    """Each innermost value, in order. An empty list or object gives None."""
    waiting: list[tuple[Route, tuple[int, ...], Any]] = [((), (), record)]
    while waiting:
        keys, lists, value = waiting.pop()
        if isinstance(value, list):
            deeper = (*lists[:-1], lists[-1] + 1)
            waiting += [(keys, deeper, item) for item in reversed(value or [None])]
        elif isinstance(value, dict) and value:
            waiting += [((*keys, key), (*lists, 0), own) for key, own in reversed(value.items())]
        elif keys:
            yield (keys, lists), None if value == {} else value


def _ways_in(records: Iterable[dict[str, Any]]) -> list[tuple[Way, bool]]:
    """Each once, with whether it leads to a value."""
    values = (found for record in records for found in values_in(record))
    return list(dict.fromkeys((way, value is not None) for way, value in values))


def _has_value(batch: Any, route: Route) -> bool:
    values, _ = flattened(nested.select(batch, {route[0]: route}).column(0))
    return bool(values.null_count < len(values))


class Jsonl(BatchFormat, TextFormat):
    @property
    def needs_head(self) -> bool:
        return True

    def prepare(self, head: Lines) -> None:
        texts = [head.decoded(line) for line in range(len(head))]
        records = [record for record in map(record_of, texts) if record is not None]
        kind = text_kind("\n".join(texts))
        if kind and not kind.format and 2 * len(records) < len(texts):
            raise InputError(f"{self.chunk.path} is {kind}")
        seen: dict[str, set[Route]] = {}
        for (keys, _), is_filled in (ways := _ways_in(records)):
            seen.setdefault(".".join(keys), set()).update([keys] * is_filled)
        vectors = nested.vectors_among(seen)
        listed = [name for name in seen if name.rpartition(".")[0] not in vectors]
        names = self.find_columns(list(dict.fromkeys([*listed, *vectors])), False, vectors)
        are_flat = any("." in keys[0] for routes in seen.values() for keys in routes)
        self._vectors = [v for v in vectors if {v, f"{v}.indices"}.intersection(names)]
        parts = [f"{vector}.{part}" for vector in self._vectors for part in nested.VECTOR_FIELDS]
        names = [name for name in names if name not in self._vectors] + parts

        def route_of(name: str) -> Route:
            if len(routes := seen.get(name, set())) > 1:
                raise InputError(f"{self.chunk.path}: {name} is nested in two ways; keep to one")
            is_flat = are_flat or seen.get(name.partition(".")[0])
            return min(routes, default=(name,) if is_flat else (*name.split("."),))

        self._routes = {name: route_of(name) for name in names}
        # No schema can have both a value and a field of it.
        unseen = {name: route_of(name) for name in self.awaited if name not in self.columns}
        taken = {*self._routes.values(), *(keys for (keys, _), _ in ways)}
        above = {route[:size] for route in (*taken, *unseen.values()) for size in range(len(route))}
        self._awaited = {
            name: route
            for name, route in unseen.items()
            if route not in taken | above
            and not any(route[: len(own)] == own for own in self._routes.values())
        }
        #: How many lists follow each key, as far as the lines have shown.
        self._lists: dict[Route, int] = {}
        self._learn(ways)

    def _learn(self, values: Iterable[tuple[Way, bool]]) -> None:
        """Expect the lists of these values, filled or not, in the lines to come."""
        own: dict[Route, int] = {}
        for (keys, lists), is_filled in values:
            for size, count in enumerate(lists, 1):
                if count or is_filled or size < len(keys):
                    own[keys[:size]] = max(own.get(keys[:size], 0), count)
        self._lists |= own

    def _fields(self, routes: Sequence[Route], above: Route) -> list[Any]:
        groups: dict[Route, list[Route]] = {}
        for route in routes:
            groups.setdefault(route[: len(above) + 1], []).append(route)
        fields = []
        for keys, own in groups.items():
            if keys in own and len(own) > 1:
                name = ".".join(keys)
                raise InputError(f"{self.chunk.path}: slots read both {name} and a field of it")
            kind = pa.string() if keys in own else pa.struct(self._fields(own, keys))
            for _ in range(max(self._lists.get(keys, 0), keys in own)):
                kind = pa.list_(kind)
            fields.append((keys[-1], kind))
        return fields

    def warm_up(self) -> None:
        super().warm_up()
        self._as_text(lines_of(b"").filled(), np.zeros(0, np.uint8))

    def parse(self, lines: Lines) -> Iterator[Parsed]:
        is_bad = np.zeros(len(lines), np.uint8)
        batch = self._read_batch(lines, is_bad)
        if isinstance(batch, str) and len(lines) > 1:
            # pyarrow does not always say which line it cannot take, so halving finds it.
            yield from self.parse(lines[: len(lines) // 2])
            yield from self.parse(lines[len(lines) // 2 :])
            return
        if isinstance(batch, str):
            self._learn(_ways_in([record_of(lines.decoded(0)) or {}]))
            batch = self._read_batch(lines, is_bad)
        said = ""
        if isinstance(batch, str):
            said, is_bad[0] = batch, True
            batch = self._read_batch(lines, is_bad)
        bad = np.flatnonzero(is_bad).tolist()
        rejections = {line: self._reject(lines.decoded(line), said) for line in bad}
        reader, batch = self.completed(batch)
        yield self.parsed(lines, reader.convert(batch, rejections))

    def _as_text(self, lines: Lines, is_bad: U8) -> Any:
        # In Arrow's own memory: its threads would need the GIL to free Python's, even at exit.
        room = pa.allocate_buffer(3 * int((lines.ends - lines.starts + 3).sum()))
        out = np.frombuffer(room, np.uint8)
        return room.slice(0, _rewrite(lines.text, lines.starts, lines.ends, out, is_bad))

    def _read_batch(self, lines: Lines, is_bad: U8) -> Any:
        """A row for each line, or else what pyarrow has against them."""
        text = self._as_text(lines, is_bad)
        try:
            batch = nested.select(self._read_watching(text), self._routes)
            for name in self._vectors:
                parts = [batch.column(f"{name}.{part}") for part in nested.VECTOR_FIELDS]
                batch = batch.append_column(name, nested.vectors_of_texts(parts))
                batch = nested.widened(batch.drop_columns(f"{name}.indices"), [f"{name}.indices"])
        except pa.ArrowInvalid as error:
            return str(error)
        return batch

    def _read_fields(self, text: Any, routes: Iterable[Route]) -> Any:
        schema = pa.schema(self._fields(list(routes), ()))
        table = pyarrow.json.read_json(
            text,
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
        return table.combine_chunks().to_batches()[0]

    def _read_watching(self, text: Any) -> Any:
        """The slots' fields. The awaited ones come in the same pass, but make no line bad."""
        awaited = {name: route for name, route in self._awaited.items() if name not in self.late}
        try:
            batch = self._read_fields(text, [*self._routes.values(), *awaited.values()])
        except pa.ArrowInvalid:
            if not awaited:
                raise
            batch = self._read_fields(text, self._routes.values())
            self.late.update(name for name, own in awaited.items() if self._has_field(text, own))
        else:
            self.late.update(name for name, own in awaited.items() if _has_value(batch, own))
        return batch

    def _has_field(self, text: Any, route: Route) -> bool:
        try:
            return _has_value(self._read_fields(text, [route]), route)
        except pa.ArrowInvalid as error:  # It names the field that has another form.
            return f"/{route[-1]}" in str(error)

    def _reject(self, line: str, said: str) -> Rejection:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            cause = error.msg.removesuffix(" at").partition(" (")[0]
            return Rejection(None, f"it is not JSON: {cause} at character {error.pos + 1}")
        except (ValueError, RecursionError):
            record = {}
        if not isinstance(record, dict):
            return Rejection(None, "it is not a JSON object")
        for slot in self.wanted:
            route = self._routes.get(column_name(slot), ("",))
            for (keys, _), value in values_in(record):
                name, shared = ".".join(keys), min(len(keys), len(route))
                if keys[:shared] == route[:shared] and len(keys) > len(route):
                    cause = f"it holds an object; name a field, as in `column: {name}`"
                    return Rejection(slot.name, cause)
                if keys[:shared] == route[:shared] and len(keys) < len(route) and value is not None:
                    return Rejection(slot.name, f"{name} holds a value, and should hold an object")
        if "\ufffd" in line:
            return Rejection(None, "it is not UTF-8 text; save the file as UTF-8")
        said = said.removeprefix("JSON parse error: ").removesuffix(" in row 0")
        if not said:
            return Rejection(None, f"it is nested more than {_DEPTH_MAX} deep")
        return Rejection(None, "a list mixes lists and values" if "changed from" in said else said)
