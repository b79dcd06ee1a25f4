"""How to read a set of files: the part of a job that is saved with its model."""

import functools
from collections import Counter
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from slotrain.dataset.formats import format_class, format_names, is_format
from slotrain.dataset.limits import ROW_NUMBERS_MAX, SLOTS_MAX
from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.errors import suggest

#: raw: values as written. train: values checked, and missing ones filled. predict: as train,
#: without labels or weights.
Purpose: TypeAlias = Literal["raw", "train", "predict"]

_PREFIXES = ("ins_id", "content", "logkey")
_FORMAT_OPTIONS = ("header", "delimiter", "decimal", "multiline", "extra_slots", "pipe_command")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


class DataSpec(BaseModel):
    """The format and the slots of some files."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: str = "multislot"
    slots: tuple[Slot, ...] = ()
    #: A shell filter, run once per file with the file on its standard input.
    pipe_command: str | None = None
    #: A key to remove from every sparse slot.
    padding_key: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    #: Whether a CSV file names its columns.
    header: bool = True
    #: By default, whichever of comma, tab, semicolon and bar gives the declared columns.
    delimiter: str | None = None
    decimal: Literal[".", ","] = "."
    #: Whether quoted CSV cells may hold line breaks. One reader then reads a whole file.
    multiline: bool = False
    #: Whether lines may hold further slots after the declared ones.
    extra_slots: bool = False
    #: Paddle's prefixes of a multi-slot line. They become id slots.
    parse_ins_id: bool = False
    parse_content: bool = False
    parse_logkey: bool = False

    @model_validator(mode="before")
    @classmethod
    def _supply_built_in_slots(cls, given: Any) -> Any:
        if isinstance(given, dict) and not given.get("slots"):
            name = given.get("format")
            if isinstance(name, str) and is_format(name):
                return {**given, "slots": format_class(name).built_in_slots}
        return given

    @field_validator("format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if not is_format(name):
            raise ValueError(f"there is no format {name}; {suggest(name, format_names())}")
        return name

    @field_validator("slots")
    @classmethod
    def _expand_ranges(cls, given: tuple[Slot, ...]) -> tuple[Slot, ...]:
        slots: list[Slot] = []
        for slot in given:
            slots += expand(slot)
            if len(slots) > SLOTS_MAX:
                raise ValueError(f"there are more than {SLOTS_MAX:,} slots")
        return tuple(slots)

    @field_validator("pipe_command")
    @classmethod
    def _drop_idle_pipe(cls, command: str | None) -> str | None:
        # `cat` is Paddle's default. Without it, files can be cut into ranges.
        return None if command is None or command.strip() in ("", "cat") else command

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        delimiter = _DELIMITER_NAMES.get(given, given)
        if len(delimiter.encode()) != 1 or delimiter in '"\r\n\0':
            raise ValueError(f"give one ASCII character or `tab`, not {given!r}")
        return delimiter

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if all(slot.kind == "skip" for slot in self.slots):
            raise ValueError(f"the {self.format} format needs `slots`, each with a name and a kind")
        name, count = Counter(slot.name for slot in self.all_slots).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} slots are named {name}; `column` lets two share a column")
        if sum(slot.kind == "weight" for slot in self.slots) > 1:
            raise ValueError("only one slot may be a weight")
        if sum(slot.width for slot in self.slots if slot.kind == "dense") > ROW_NUMBERS_MAX:
            raise ValueError(f"the dense slots hold more than {ROW_NUMBERS_MAX:,} numbers a row")
        reader = format_class(self.format)
        for option in (*_FORMAT_OPTIONS, *(f"parse_{prefix}" for prefix in _PREFIXES)):
            changed = getattr(self, option) != DataSpec.model_fields[option].default
            if changed and option not in reader.options:
                raise ValueError(f"the {self.format} format has no use for `{option}`")
        reader.check(self)
        return self

    @property
    def all_slots(self) -> tuple[Slot, ...]:
        """`slots`, after the prefixes that are switched on."""
        prefixes = (Slot(name, "id") for name in _PREFIXES if getattr(self, f"parse_{name}"))
        return (*prefixes, *self.slots)

    @property
    def layout(self) -> Layout:
        """The layout of delivered batches, in which a bucketized slot is sparse."""
        return self.layout_for("train")

    def layout_for(self, purpose: Purpose) -> Layout:
        return _layout(self.all_slots, purpose == "predict")


@functools.lru_cache(maxsize=16)
def _layout(slots: tuple[Slot, ...], unlabelled: bool) -> Layout:
    left_out = ("skip", "label", "weight") if unlabelled else ("skip",)
    return Layout([slot for slot in slots if slot.kind not in left_out])
