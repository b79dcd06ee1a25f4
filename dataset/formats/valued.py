"""What libsvm, libffm and VW share: a label, and then features that each have a value."""

import enum
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from slotrain._native import F32, I32, U8, U64, inline
from slotrain.dataset.batch import Ragged, join_columns, places_in_runs, without_idle_offsets
from slotrain.dataset.formats.base import column_name
from slotrain.dataset.formats.cells import Cells, Encoding
from slotrain.dataset.formats.convert import Converted, Converter, Source, key_of_text, texts_of
from slotrain.dataset.formats.faults import Rejection, written
from slotrain.dataset.formats.keyed import KeyedCells, Room, Use, keyed_cells, room_for, value_at
from slotrain.dataset.formats.named import NamedFormat, Names, sharing
from slotrain.dataset.formats.settings import FormatSettings, Purpose
from slotrain.dataset.io.lines import Lines
from slotrain.dataset.parsed import brief
from slotrain.dataset.slots import Slot

_HALF = np.uint64(32)


class Flaw(enum.IntEnum):
    """These formats' own faults, which are numbered after every `Fault`."""

    NOT_A_LABEL = 100
    NOT_A_FEATURE = enum.auto()
    NOT_A_VALUE = enum.auto()
    UNUSED_VALUE = enum.auto()
    NO_VALUE = enum.auto()
    NO_NAME = enum.auto()
    NO_BAR = enum.auto()
    LABEL_IS_TAG = enum.auto()
    NOT_AN_IMPORTANCE = enum.auto()
    AFTER_IMPORTANCE = enum.auto()
    SCALED_NUMBER = enum.auto()


@inline
def read_feature(
    text: U8, start: int, colon: int, end: int, use: int
) -> tuple[int, int, float, int]:
    """For `index:value`: the span that its field reads, its weight, and its flaw."""
    if use == Use.NUMBER:
        return colon + 1, end, 1.0, 0 if colon + 1 < end else Flaw.NOT_A_VALUE.value
    value, valid = value_at(text, colon + 1, end)
    flaw = Flaw.UNUSED_VALUE.value if use == Use.KEY and value != 1 else 0
    return start, colon, value, flaw if valid else Flaw.NOT_A_VALUE.value


def _use(slot: Slot) -> Use:
    if slot.makes_key or not (slot.holds_keys or slot.kind == "id"):
        return Use.NUMBER
    return Use.WEIGHTED if slot.weights else Use.KEY


def spells_keys(slot: Slot) -> bool:
    """Whether it holds the names of some features, with its separator between them."""
    return slot.kind == "id" and bool(slot.separator)


class _Converter(Converter):
    """Reads the slots that have `sources` from the cells, and adds the `lists` of the others."""

    def __init__(
        self,
        spec: FormatSettings,
        purpose: Purpose,
        sources: Mapping[str, Source],
        lists: Mapping[str, int],
    ) -> None:
        read = (slot for slot in spec.slots if slot.name in sources)
        own = tuple(replace(slot, weights=None) if slot.weights else slot for slot in read)
        super().__init__(spec.model_copy(update={"slots": own}), purpose, sources)
        self._whole, self._width = spec.layout_for(purpose), len(set(lists.values()))
        #: For each sparse slot: its list, or after those, its place among the cells' keys.
        self._picks = [
            lists[slot.name] if slot.name in lists else self._width + self._layout.places[slot.name]
            for slot in self._whole.sparse
        ]
        self._spelled = [(slot, lists[slot.name]) for slot in self._whole.ids if slot.name in lists]

    def __call__(self, cells: Cells, rejections: dict[int, Rejection]) -> Converted:
        assert isinstance(cells, KeyedCells)
        converted = super().__call__(cells, rejections)
        keys, offsets, weights = cells.keys, cells.offsets, cells.weights
        if rejections or self._picks != list(range(self._width)):
            others, width = converted.batch, len(self._layout.sparse)
            rows = np.delete(np.arange(len(cells.ranges)), list(rejections))[:, None]
            theirs = len(offsets) - 1 + width * np.arange(others.rows)[:, None] + np.arange(width)
            picks = np.hstack([self._width * rows + np.arange(self._width), theirs])[:, self._picks]
            both = join_columns([Ragged(keys, offsets), Ragged(others.keys, others.full_offsets())])
            picks = picks.ravel()
            places, offsets = places_in_runs(both.offsets[picks], both.offsets[picks + 1])
            keys = both.values[places]
            weights = np.append(weights, np.ones(len(others.keys), np.float32))[places]
        key_weights = weights.copy() if self._whole.weighted else None
        for slot, number in self._spelled:
            at = self._width * np.delete(np.arange(len(cells.ranges)), list(rejections)) + number
            places, ends = places_in_runs(cells.offsets[at], cells.offsets[at + 1])
            spans = Ragged(cells.spans[places] << _HALF | cells.spans[places] >> _HALF, ends)
            converted.batch.extras[slot.name] = texts_of(cells.text, spans, slot.separator or "")
        batch = replace(
            converted.batch, layout=self._whole, keys=keys, offsets=offsets, key_weights=key_weights
        )
        return converted._replace(batch=without_idle_offsets(batch))

    def finish(self, keys: U64, offsets: I32, numbers: F32, *more: Any) -> Converted:
        layout = self._layout
        for column, slot in enumerate(layout.labels, layout.dense_width):
            if not slot.classes and not slot.continuous:
                numbers[numbers[:, column] == -1, column] = 0
        if layout.weight:
            numbers[np.isnan(numbers[:, -1]), -1] = 1
        return super().finish(keys, offsets, numbers, *more)


class ValuedFormat(NamedFormat):
    """A label of -1 is 0, and a row with no weight has the weight 1."""

    #: `{}` stands for the token.
    messages: ClassVar[dict[Flaw, str]] = {
        Flaw.NOT_A_LABEL: "{} is not a label, which is one number",
        Flaw.NOT_A_VALUE: "the value of {} is not a finite number that fits a 32-bit float",
        Flaw.UNUSED_VALUE: "{} has a value other than 1; to multiply each key's row by its value,"
        " give the slot `weights: {slot}_values`",
    }

    @classmethod
    def placed(cls, slots: Sequence[Slot]) -> list[Slot | None]:
        """The slots of the leading fields."""
        return [next((slot for slot in slots if slot.kind == "label"), None)]

    @classmethod
    def named(cls, spec: FormatSettings) -> list[Slot]:
        """The other slots that are read."""
        placed = cls.placed(spec.slots)
        read = (slot for slot in spec.slots if slot.kind != "skip")
        return [slot for slot in read if slot not in placed and not sharing(slot, placed)]

    @classmethod
    def check(cls, spec: FormatSettings) -> None:
        if spec.padding_key is not None:
            raise ValueError(f"the {spec.format} format has no use for `padding_key`")
        inputs = [slot.column if isinstance(slot.column, str) else slot.name for slot in spec.slots]
        for slot in spec.slots:
            if slot.beside:
                raise ValueError(
                    f"slot {slot.beside}: {spec.format} has no columns for `floats`; a feature's"
                    " one value can be read as its `weights`"
                )
            if slot.separator and not spells_keys(slot):
                raise ValueError(f"slot {slot.name}: {spec.format} has no use for a `separator`")
            if slot.weights in inputs:
                raise ValueError(
                    f"slot {slot.name}: in {spec.format}, `weights` gives the features' values a"
                    f" name of their own, and {slot.weights} is taken"
                )
            inputs += [slot.weights] if slot.weights else []
        readers: dict[int, Slot] = {}
        for slot in sorted(cls.named(spec), key=spells_keys):
            other = readers.setdefault(key_of_text(column_name(slot)), slot)
            if _use(other) != _use(slot) and not (spells_keys(slot) and other.weights):
                raise ValueError(
                    f"slots {other.name} and {slot.name} share a {cls.noun}, so both must read its"
                    " keys, its weighted keys, or its values"
                )

    def leading(self, head: Lines) -> list[Slot | None]:
        return self.placed(self.spec.slots)

    def source(self, slot: Slot, field: int) -> Source:
        is_number = _use(slot) == Use.NUMBER
        return Source(field, Encoding.TOKEN if is_number else self.encoding)

    def in_order(self) -> Sequence[Slot]:
        """Those read from cells, those that are lists of keys, and those not read at all."""
        slots, placed = self.spec.layout_for(self.purpose).slots, self.placed(self.spec.slots)
        leading = {slot.name for slot in placed if slot}
        listed = {key_of_text(column_name(s)) for s in slots if s.holds_keys}
        others = [
            column_name(s)
            for s in slots
            if s.kind == "id" or _use(s) == Use.NUMBER
            if not (spells_keys(s) and key_of_text(column_name(s)) in listed)
        ]
        celled = set(map(key_of_text, [*others, *self.chunk.partition]))
        self._celled: list[Slot] = []
        self._listed: list[Slot] = []
        for slot in slots:
            is_leading = slot.name in leading or sharing(slot, placed)
            is_celled = is_leading or key_of_text(column_name(slot)) in celled
            (self._celled if is_celled else self._listed).append(slot)
        return [*self._celled, *self._listed, *self.spec.slots]

    def converter_for(self, places: dict[str, int]) -> Converter:
        self.places = places
        #: By field, and last for undeclared names.
        self.uses = np.full(len(self.fields) + 1, Use.UNREAD, np.int64)
        for slot in filter(spells_keys, self._celled):
            self.uses[places[slot.name]] = Use.WEIGHTED
        for slot in itertools.filterfalse(spells_keys, self._celled):
            self.uses[places[slot.name]] = max(_use(slot), Use.KEY)
        for slot in itertools.filterfalse(spells_keys, self._listed):
            self.uses[places[slot.name]] = _use(slot)
        sources = {slot.name: self.source(slot, places[slot.name]) for slot in self._celled}
        self._cell_fields = max([self.leading_count, *(s.field + 1 for s in sources.values())])
        lists = {slot.name: places[slot.name] - self._cell_fields for slot in self._listed}
        #: The number of lists of keys in a row.
        self.width = len(set(lists.values()))
        return _Converter(self.spec, self.purpose, sources, lists)

    def data_lines(self, lines: Lines) -> Lines:
        return self.without_blank_lines(lines)

    @abstractmethod
    def fill(self, lines: Lines, names: Names, room: Room) -> None: ...

    def cut_named(self, lines: Lines, names: Names) -> Cells:
        room = room_for(lines, self._cell_fields, self.width)
        self.fill(lines, names, room)
        return keyed_cells(lines.text, room, self.encoding == Encoding.TEXT)

    def reject(self, cells: Cells, lines: Lines, line: int) -> Rejection:
        flaw, field, start, end = cells.faults[line].tolist()
        if flaw not in self.messages:
            return super().reject(cells, lines, line)
        slot = self.fields[field] if field >= 0 else None
        name, token = slot.name if slot else None, written(cells.text[start:end], Encoding.TEXT)
        return Rejection(name, self.messages[flaw].format(brief(token), slot=name))
