"""What a format is, and what the formats of text lines share."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from slotrain.dataset.formats.cells import Cells, Encoding
from slotrain.dataset.formats.convert import Converted, Converter, Source
from slotrain.dataset.formats.faults import Rejection, explain
from slotrain.dataset.formats.settings import FormatSettings, Purpose
from slotrain.dataset.io.lines import Lines, lines_of, read_head, read_lines
from slotrain.dataset.io.sources import Chunk, File, codec_of
from slotrain.dataset.limits import SLOTS_MAX
from slotrain.dataset.parsed import BadLine, Parsed, brief
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError, suggest

#: The `size_bytes`, `start` and `stop` of a chunk.
Range: TypeAlias = tuple[int, int, int | None]

_ROWS_AT_ONCE = 1 << 15
_VALUES_AT_ONCE = 1 << 20
_HEAD_LINES = 64
_NAMES_SHOWN = 20
_QUOTED_CHARACTERS_MAX = 10_000


class Format(ABC):
    """Reads one chunk."""

    #: The settings of a `DataSpec` that it honours, besides `slots` and `padding_key`.
    options: ClassVar[tuple[str, ...]] = ()
    #: The slots of a job that declares none.
    built_in_slots: ClassVar[tuple[Slot, ...]] = ()
    #: Whether its files can be tables with named columns of any text or number.
    has_names: ClassVar[bool] = False

    def __init__(self, spec: FormatSettings, chunk: Chunk, purpose: Purpose) -> None:
        self.spec, self.chunk, self.purpose = spec, chunk, purpose
        #: The slots to deliver.
        self.wanted = spec.wanted_for(purpose)
        #: Those of the file, once it is being read, where it has names for them.
        self.columns: Sequence[str] = ()
        #: Whether every row has them, and no others.
        self.has_all_columns = True
        #: If not: the names to look out for in later rows, and those of them that have come.
        self.awaited: Collection[str] = ()
        self.late: set[str] = set()
        self.notes: list[str] = []
        widths = sum(slot.width for slot in spec.all_slots)
        self.rows_at_once = min(max(_VALUES_AT_ONCE // widths, 1), _ROWS_AT_ONCE)

    @classmethod
    def check(cls, spec: FormatSettings) -> None:
        """Raise ValueError where the slots cannot be those of this format."""
        return

    @classmethod
    @abstractmethod
    def ranges(cls, spec: FormatSettings, file: File, chunk_bytes: int) -> list[Range]:
        """Cut a file into one or more chunks."""

    @abstractmethod
    def read(self) -> Iterator[Parsed]: ...

    def warm_up(self) -> None:
        """Compile or load the kernels that reading needs."""
        sources = {slot.name: Source(0, Encoding.TEXT) for slot in self.wanted}
        Converter(self.spec, self.purpose, sources)(Cells.for_lines(lines_of(b"").filled(), 1), {})

    def match_columns(self, names: Sequence[str], are_all: bool = True) -> dict[str, Any]:
        """Make sure that each wanted slot has exactly one column, and note the other columns.

        Gives the partition values that stand in for columns. The file's own come first. Unless the
        names `are_all`, they are those of the first rows, and later rows may bring others.
        """
        self.columns, self.has_all_columns = [*names, *self.chunk.partition], are_all
        counts, declared = Counter(names), set(map(column_name, self.spec.all_slots))
        known = declared.union(*(_wholes(name) for name in declared))
        spare = [n for n in counts if n and n not in known and declared.isdisjoint(_wholes(n))]
        given = {name: value for name, value in self.chunk.partition.items() if not counts[name]}
        unused = [*spare, *(name for name in given if name not in declared)]
        is_foreign = bool(spare) and known.isdisjoint(names)
        for slot in self.wanted:
            name, place = column_name(slot), f"{self.chunk.path}, slot {slot.name}"
            if counts[name] > 1:
                raise InputError(f"{place}: {counts[name]} columns are named {brief(name)}")
            if not counts[name] and name not in given:
                alike = [other for other in unused if other.casefold() == name.casefold()]
                advice = f"did you mean {alike[0]}?" if alike else suggest(name, unused or counts)
                if are_all or is_foreign or (slot.kind == "label" and unused):
                    raise InputError(f"{place}: there is no column {brief(name)}; {advice}")
                if unused and advice.endswith("?") and counts.keys().isdisjoint(_wholes(name)):
                    self.notes.append(f"slot {slot.name}: the first rows lack it; {advice}")
        if spare:
            shown = ", ".join(map(brief, sorted(spare)[:_NAMES_SHOWN]))
            more = f" and {len(spare) - _NAMES_SHOWN} more" if len(spare) > _NAMES_SHOWN else ""
            self.notes.append(f"skipping columns that no slot declares: {shown}{more}")
        return given

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes


class TextFormat(Format):
    """A row is a line."""

    options: ClassVar[tuple[str, ...]] = ("pipe_command",)

    @classmethod
    def ranges(cls, spec: FormatSettings, file: File, chunk_bytes: int) -> list[Range]:
        count = -(-file.size_bytes // chunk_bytes)
        if count <= 1 or spec.pipe_command or spec.multiline or codec_of(file.path):
            return [(file.size_bytes, 0, None)]
        cuts = [file.size_bytes * number // count for number in range(count + 1)]
        return [(stop - start, start, stop) for start, stop in itertools.pairwise(cuts)]

    @property
    def needs_head(self) -> bool:
        """Whether `prepare` looks at the first lines of the file."""
        return False

    @abstractmethod
    def prepare(self, head: Lines) -> None:
        """Work out where the slots are."""

    @abstractmethod
    def parse(self, lines: Lines) -> Iterable[Parsed]:
        """The rows of some lines, of which none is blank."""

    def arrangements(self) -> list[dict[str, int]]:
        """The positions that a file may use: to predict, it may lack labels, and weights too."""
        places = positions(self.spec.all_slots)
        choices = [places]
        for kinds in [("label",), ("label", "weight")] if self.purpose == "predict" else []:
            absent = {places[slot.name] for slot in self.spec.all_slots if slot.kind in kinds}
            absent -= {places[slot.name] for slot in self.wanted}
            choice = {
                name: place - sum(other < place for other in absent)
                for name, place in places.items()
                if place not in absent
            }
            if choice and choice not in choices:
                choices.append(choice)
        shifts = any(choices[-1][slot.name] != places[slot.name] for slot in self.wanted)
        self._labels_shift = shifts
        if shifts and self.spec.extra_slots:
            self.notes.append(
                "with `extra_slots`, a line that is long enough is read as having its labels; "
                "if the files have none, put a 0 in their place"
            )
        return choices

    def note_short_head(self, has_labels: bool) -> None:
        """With `short_lines`, where none of the first lines is long enough to show its labels."""
        if self._labels_shift:
            self.notes.append(
                f"{self.chunk.path}: with `short_lines`, its first lines do not show whether it has"
                f" labels; it is read as having {'them' if has_labels else 'none'}"
            )

    def data_lines(self, lines: Lines) -> Lines:
        return lines.filled()

    def without_blank_lines(self, lines: Lines) -> Lines:
        """For a format in which a blank line might be meant as a row with no values."""
        filled = lines.filled()
        if len(filled) < len(lines) and self.purpose == "predict":
            self.notes.append(
                f"{self.chunk.path} has blank lines, which get no score; if they are rows with no"
                " values, the later scores are out of step with the lines"
            )
        return filled

    def read(self) -> Iterator[Parsed]:
        spec, prepared = self.spec, False
        with contextlib.closing(
            read_lines(self.chunk, spec.pipe_command, spec.multiline, spec.quoting == "backslash")
        ) as blocks:
            for block in blocks:
                if not prepared:
                    is_elsewhere = self.chunk.stop is not None and self.needs_head
                    head = read_head(self.chunk, _HEAD_LINES) if is_elsewhere else block.filled()
                    if not len(head):
                        continue
                    self.prepare(head[:_HEAD_LINES])
                    prepared = True
                    del head
                lines = self.data_lines(block)
                for start in range(0, len(lines), self.rows_at_once):
                    # A queue keeps many chunks open, and a paused `parse` would keep its buffers.
                    yield from list(self.parse(lines[start : start + self.rows_at_once]))

    def parsed(self, lines: Lines, converted: Converted) -> Parsed:
        rejected = [
            BadLine(
                line - order,
                self.chunk.path,
                lines.number(line),
                *rejection,
                lines.decoded(line)[:_QUOTED_CHARACTERS_MAX],
            )
            for order, (line, rejection) in enumerate(converted.rejections.items())
        ]
        notes = [*self.take_notes(), *converted.notes]
        return Parsed(converted.batch, rejected, converted.missing, notes)


class CompiledFormat(TextFormat):
    """A kernel cuts the lines into cells."""

    encoding: ClassVar[Encoding] = Encoding.TOKEN
    #: For each field of a line, the slot that a message about it names.
    fields: list[Slot | None]
    converter: Converter

    @abstractmethod
    def cut(self, lines: Lines) -> Cells: ...

    def reject(self, cells: Cells, lines: Lines, line: int) -> Rejection:
        field = cells.faults[line, 1]
        slot = self.fields[field] if field >= 0 else None
        return explain(cells.text, cells.faults[line], slot, self.encoding)

    def parse(self, lines: Lines) -> Iterable[Parsed]:
        cells = self.cut(lines)
        bad = np.flatnonzero(cells.faults[:, 0]).tolist()
        rejections = {line: self.reject(cells, lines, line) for line in bad}
        return [self.parsed(lines, self.converter(cells, rejections))]

    def warm_up(self) -> None:
        nothing = lines_of(b"").filled()
        self.prepare(nothing)
        list(self.parse(nothing))


class PositionalFormat(CompiledFormat):
    """The slots come in their declared order."""

    options: ClassVar[tuple[str, ...]] = ("pipe_command", "extra_slots")
    #: Between the values of one field.
    separator: ClassVar[str | None] = None

    @classmethod
    def check(cls, spec: FormatSettings) -> None:
        positions(spec.all_slots)

    @property
    def needs_head(self) -> bool:
        return self.purpose == "predict"

    def prepare(self, head: Lines) -> None:
        def misfits(places: dict[str, int]) -> int:
            self.fields = slots_by_position(self.spec.all_slots, places)
            return self.misfits(head, places)

        choices = self.arrangements()
        places = min(choices, key=misfits) if len(choices) > 1 else choices[0]
        self.fields = slots_by_position(self.spec.all_slots, places)
        self.converter = self.converter_for(places)

    def misfits(self, head: Lines, places: dict[str, int]) -> int:
        """How many lines are bad, with the slots in these places."""
        return int(np.count_nonzero(self.cut(head).faults[:, 0]))

    def converter_for(self, places: dict[str, int]) -> Converter:
        sources = {name: Source(at, self.encoding, self.separator) for name, at in places.items()}
        return Converter(self.spec, self.purpose, sources)


def _wholes(name: str) -> Iterator[str]:
    """What a dotted name may be a field of."""
    return itertools.accumulate(name.split(".")[:-1], "{}.{}".format)


def column_name(slot: Slot) -> str:
    """What a slot is called in a format that has names."""
    return slot.name if slot.column is None else str(slot.column)


def positions(slots: Sequence[Slot]) -> dict[str, int]:
    """Each slot's field in a format that has no names."""
    own = [slot.name for slot in slots if slot.column in (None, slot.name)]
    places = {name: place for place, name in enumerate(own)}
    places |= {slot.name: slot.column for slot in slots if isinstance(slot.column, int)}
    if max(places.values(), default=0) >= SLOTS_MAX:
        raise ValueError(f"a `column` lies past the limit of {SLOTS_MAX:,} slots")
    for slot in slots:
        if slot.name not in places and slot.column not in places:
            raise ValueError(
                f"slot {slot.name}: the columns have no names, so `column` must be a position or "
                f"another slot; {suggest(str(slot.column), places)}"
            )
    return {slot.name: places.get(slot.name, places.get(str(slot.column), 0)) for slot in slots}


def slots_by_position(slots: Sequence[Slot], places: dict[str, int]) -> list[Slot | None]:
    fields: list[Slot | None] = [None] * (max(places.values()) + 1)
    for slot in reversed(slots):
        if slot.name in places:
            fields[places[slot.name]] = slot
    return fields
