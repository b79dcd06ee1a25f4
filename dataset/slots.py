"""Slots: the named fields of a row, and where each one lies in a batch."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
)
from pydantic.dataclasses import dataclass

from slotrain.dataset.limits import BUCKETS_MAX, SLOTS_MAX
from slotrain.errors import InputError, first_fault, suggest

_INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FLOAT_DTYPES = ("float", "float32", "float64")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
#: The settings that only one kind of slot has a use for.
_SETTINGS_OF = {
    "sparse": (
        "table",
        "pool",
        "max_len",
        "keep",
        "target",
        "embedding_dim",
        "weights",
        "cross",
        "floats",
    ),
    "label": ("classes", "continuous", "loss_weight", "positive", "negative", "threshold"),
}

TIME_TRANSFORMS = ("hour_of_day", "weekday")
#: The `time_format` of the times that need none.
USUAL_TIMES = "iso_or_unix"
#: The `weights` of a cross whose parts have some.
PRODUCT = "product"

_READING_SETTINGS = (
    "column",
    "separator",
    "transform",
    "time_format",
    "weights",
    "floats",
    "dtype",
)
_RANGED_SETTINGS = ("name", "column", "weights", "cross", "floats")

_Class = TypeVar("_Class", bound=type[Any])


def _explaining(kind: _Class) -> _Class:
    """Make the constructor raise `InputError`. pydantic does not call it for a job's slots."""
    construct, names = kind.__init__, [field.name for field in dataclasses.fields(kind)]

    @functools.wraps(construct)
    def explained(self: Any, *values: Any, **settings: Any) -> None:
        try:
            construct(self, *values, **settings)
        except ValidationError as error:
            name = values[0] if values else settings.get("name", "without a name")
            # A fault in the slot as a whole names it already.
            place = f"slot {name}: " if error.errors()[0]["loc"] else ""
            raise InputError(place + first_fault(error, known=names)) from None

    kind.__init__ = explained
    return kind


@_explaining
@dataclass(frozen=True, config=ConfigDict(extra="forbid", coerce_numbers_to_str=True))
class Slot:
    """One named field of a row."""

    name: Annotated[str, Field(min_length=1)]
    kind: Literal["sparse", "dense", "label", "weight", "id", "skip"]
    shape: PositiveInt | tuple[PositiveInt, ...] = 1
    dtype: str | None = None
    _: dataclasses.KW_ONLY
    transform: (
        Literal["log1p", "signed_log1p", "standardize", "bucketize", "hour_of_day", "weekday"]
        | None
    ) = None
    #: Sparse slots that name the same table share a key space.
    table: str | None = None
    pool: Literal["sum", "mean"] = "sum"
    #: For a slot that a model reads as a sequence: how many keys it sees, and from which end.
    max_len: PositiveInt | None = None
    keep: Literal["first", "last"] = "last"
    #: For a sequence: the sparse slot that attention compares its keys with.
    target: str | None = None
    #: A label lies in [0, 1], unless it is one of `classes` whole numbers, or `continuous`.
    classes: PositiveInt | None = None
    continuous: bool = False
    loss_weight: Annotated[FiniteFloat, Field(ge=0)] = 1.0
    #: The column to read, if not `name`. Where columns have no names: the name of the slot whose
    #: column this one shares, or a position counted from 0.
    column: NonNegativeInt | str | None = None
    #: The character between the values of one cell.
    separator: str | None = None
    #: A label is 1 where its text is one of these, or where its number is at least `threshold`.
    positive: str | tuple[str, ...] | None = None
    threshold: FiniteFloat | None = None
    #: The texts that mean 0. Without them all others do, and with them another makes a bad line.
    negative: str | tuple[str, ...] | None = None
    #: For `bucketize`: rising bounds, or else how many equally full buckets to fit.
    bounds: Annotated[tuple[FiniteFloat, ...], Field(max_length=BUCKETS_MAX)] | None = None
    quantiles: Annotated[int, Field(ge=2, le=BUCKETS_MAX)] | None = None
    #: For `standardize`, one each per number of the slot. They are fitted where not given.
    mean: tuple[FiniteFloat, ...] | None = None
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    #: How many deviations from the mean a value may lie. It is fitted along with them.
    clip: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] | None = None
    #: The column with a number for each key, by which its row is multiplied. Where columns have
    #: no names: a skipped slot.
    weights: Annotated[str, Field(min_length=1)] | None = None
    #: How its times are written, in the codes of `strptime`.
    time_format: Annotated[str, Field(min_length=1)] | None = None
    #: The width of its rows, if not the model's.
    embedding_dim: PositiveInt | None = None
    #: Two or more slots or columns. It has a key for each way to take one key from each.
    cross: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    #: For a sequence: columns with a number for each key, which are read as `weights` are.
    floats: tuple[Annotated[str, Field(min_length=1)], ...] | None = None

    @field_validator("positive", "negative", mode="before")
    @classmethod
    def _spell_booleans(cls, value: Any) -> Any:
        # YAML has turned the user's word into a boolean, so its spelling is lost.
        if isinstance(value, bool):
            return (str(value), str(value).lower(), str(value).upper(), str(int(value)))
        return value

    @field_validator("mean", "std", "clip", "floats", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float | str) else value

    def __post_init__(self) -> None:
        for fault in self._faults():
            raise ValueError(f"slot {self.name}: {fault}")

    def _faults(self) -> Iterator[str]:
        if self.dtype not in (None, *_INTEGER_DTYPES, *_FLOAT_DTYPES):
            choices = suggest(str(self.dtype), _INTEGER_DTYPES + _FLOAT_DTYPES)
            yield f"there is no dtype {self.dtype}; {choices}"
        if self.width != 1 and (self.kind in ("label", "weight", "id") or self.makes_key):
            yield "it holds one value, so its shape must be 1"
        if self.separator is not None and len(self.separator.encode()) != 1:
            yield f"separator must be one ASCII character, not {self.separator!r}"
        if self.transform and self.kind == "label" and not self.makes_key:
            if not self.continuous:
                yield f"{self.transform} needs a dense slot, or a label with `continuous: true`"
            if self.clip:
                yield "a label has no clip, since its scores could not be turned back"
        elif self.transform and self.kind not in ("dense", "skip", self.makes_key and "sparse"):
            yield f"{self.transform} needs a dense slot, and this is a {self.kind} slot"
        for setting in "weights", "floats":
            if getattr(self, setting) and (self.transform or self.dtype in _FLOAT_DTYPES):
                yield f"{setting} need a list of keys, so it can have no transform or float dtype"
        if self.floats and self.max_len is None:
            yield "floats stand beside a sequence, so it needs a max_len"
        if self.time_format and self.kind in ("sparse", "id") and not self.makes_key:
            yield "time_format needs a transform, such as `weekday`, or a dense slot"
        for setting in _READING_SETTINGS if self.cross else ():
            value = getattr(self, setting)
            if value is not None and (setting, value) != ("weights", PRODUCT):
                yield f"a cross reads no column; give `{setting}` to a slot that it names"
        for kind, settings in _SETTINGS_OF.items():
            if self.kind not in (kind, "skip") and not (kind == "sparse" and self.makes_key):
                for setting in settings:
                    if getattr(self, setting) != getattr(Slot, setting):
                        yield f"{setting} is for {kind} slots, and its kind is {self.kind}"
        if self.classes and self.continuous:
            yield "give classes or continuous, not both"
        if self.classes == 1:
            yield "classes must be at least 2; a label of 0 and 1 needs none"
        if self.positive is not None or self.threshold is not None:
            if self.positive is not None and self.threshold is not None:
                yield "give positive or threshold, not both"
            if self.classes or self.continuous:
                yield "positive and threshold make a label 0 or 1: drop classes and continuous"
        if self.negative is not None and self.positive is None:
            yield "negative needs `positive` too"
        if self.transform != "bucketize" and (self.bounds is not None or self.quantiles):
            yield "bounds and quantiles need `transform: bucketize`"
        if any(low >= high for low, high in itertools.pairwise(self.bounds or ())):
            yield "bounds must rise"
        if self.mean is not None or self.std is not None:
            if self.transform != "standardize":
                yield "mean and std need `transform: standardize`"
            if not len(self.mean or ()) == len(self.std or ()) == self.width:
                yield f"give both mean and std, with {self.width} number(s) each"
        if self.clip and (self.transform != "standardize" or len(self.clip) != self.width):
            yield f"clip needs `transform: standardize`, and {self.width} number(s)"

    @property
    def width(self) -> int:
        """The numbers in one row of a dense slot."""
        return self.shape if isinstance(self.shape, int) else math.prod(self.shape)

    @property
    def makes_key(self) -> bool:
        """Whether its transform turns a number into a key, which makes the slot sparse."""
        return self.transform == "bucketize" or self.transform in TIME_TRANSFORMS

    @property
    def needs_fitting(self) -> bool:
        """Whether its transform still lacks statistics of the data."""
        fitted = {"standardize": self.mean, "bucketize": self.bounds}
        return self.kind != "skip" and fitted.get(self.transform or "", ()) is None

    @property
    def holds_integers(self) -> bool:
        return self.dtype in _INTEGER_DTYPES

    @property
    def holds_keys(self) -> bool:
        """Whether a batch has it among its keys. A sparse slot of floats is in `extras`."""
        if self.makes_key:
            return self.kind != "skip"
        return self.kind == "sparse" and self.dtype not in _FLOAT_DTYPES

    @property
    def as_keys(self) -> "Slot":
        """A skipped slot, as a cross or a join reads it."""
        return dataclasses.replace(self, kind="sparse")

    @property
    def beside(self) -> str | None:
        """For a slot that `expand` made of a sequence's `floats`: that sequence."""
        sequence = self.name.removesuffix(f"[{self.weights}]")
        return sequence if self.weights and sequence != self.name else None

    @property
    def weight_list(self) -> "Slot":
        """What a format reads for its `weights`."""
        name, separator = f"{self.name}.weights", self.separator
        return Slot(name, "sparse", dtype="float32", column=self.weights, separator=separator)


def text_twin(slot: Slot) -> Slot:
    """An id slot that reads a sparse slot's cell as text, with the separator between its values."""
    column = slot.name if slot.column is None else slot.column
    return Slot(f"{slot.name} (text)", "id", column=column, separator=slot.separator or "\x1f")


def expand(slot: Slot) -> list[Slot]:
    """The slots that `C{1..26}` stands for, each followed by those of its `floats`."""
    each = spelled_out({setting: getattr(slot, setting) for setting in _RANGED_SETTINGS})
    if each[0]["name"] == slot.name:
        return _with_floats(slot)
    return [one for settings in each for one in _with_floats(dataclasses.replace(slot, **settings))]


def _with_floats(slot: Slot) -> list[Slot]:
    """Each of the floats becomes the same keys again, weighted by it, and so stays aligned."""
    if not slot.floats or slot.kind == "skip":
        return [slot]
    shared = {name: getattr(slot, name) for name in ("dtype", "separator", "max_len", "keep")}
    shared["column"] = slot.name if slot.column is None else slot.column
    own = [Slot(f"{slot.name}[{name}]", "sparse", weights=name, **shared) for name in slot.floats]
    return [dataclasses.replace(slot, floats=None), *own]


def spelled_out(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A slot's settings for each name in its range. Ranges in the other settings keep step."""
    name = settings["name"]
    if (names := _expand_range(name)) == [name]:
        return [dict(settings)]

    def in_step(given: Any) -> list[Any]:
        if given and isinstance(given, list | tuple):
            return list(map(list, zip(*map(in_step, given), strict=True)))
        if not isinstance(given, str) or not _RANGE.search(given):
            return [given] * len(names)
        if len(own := _expand_range(given)) != len(names):
            raise InputError(f"slot {name}: the range in {given} has another length")
        return own

    ranged = {key: in_step(value) for key, value in settings.items() if key in _RANGED_SETTINGS}
    return [{**settings, **{key: ranged[key][at] for key in ranged}} for at in range(len(names))]


def _expand_range(pattern: str) -> list[str]:
    found = _RANGE.search(pattern)
    if not found:
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    first, last = int(found[1]), int(found[2])
    if _RANGE.search(after):
        raise InputError(f"slot {pattern}: a name may hold only one range")
    if not 0 <= last - first < SLOTS_MAX:
        raise InputError(f"slot {pattern}: a range must rise, and give at most {SLOTS_MAX:,} slots")
    digits = len(found[1]) if found[1].startswith("0") else 1
    return [f"{before}{number:0{digits}}{after}" for number in range(first, last + 1)]


class Layout:
    """Which slots a batch's arrays hold, in their order there."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = tuple(
            dataclasses.replace(slot, kind="sparse")
            if slot.makes_key and slot.kind == "dense"
            else slot
            for slot in slots
        )
        self.sparse = tuple(slot for slot in self.slots if slot.holds_keys)
        self.dense = tuple(slot for slot in self.slots if slot.kind == "dense")
        self.labels = tuple(slot for slot in self.slots if slot.kind == "label")
        self.weight = next((slot for slot in self.slots if slot.kind == "weight"), None)
        self.ids = tuple(slot for slot in self.slots if slot.kind == "id")
        self.dense_width = sum(slot.width for slot in self.dense)
        #: The names of the sparse slots whose keys may weigh other than 1.
        self.weighted = frozenset(slot.name for slot in self.sparse if slot.weights)
        self.weight_lists = tuple(s.weight_list for s in self.sparse if s.weights and not s.cross)

    @functools.cached_property
    def by_name(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.slots}

    @functools.cached_property
    def places(self) -> dict[str, int]:
        """By name: a slot's number among the sparse ones, or its first column among its kind."""
        places = {slot.name: number for number, slot in enumerate(self.sparse)}
        for slots in self.dense, self.labels, [self.weight] if self.weight else []:
            starts = itertools.accumulate((slot.width for slot in slots), initial=0)
            places.update(zip((slot.name for slot in slots), starts, strict=False))
        return places

    @functools.cached_property
    def key_spaces(self) -> dict[str, list[int]]:
        """The numbers of the sparse slots that share each key space."""
        spaces: dict[str, list[int]] = {}
        for number, slot in enumerate(self.sparse):
            spaces.setdefault(slot.table or slot.name, []).append(number)
        return spaces

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.slots == other.slots

    def __hash__(self) -> int:
        return hash(self.slots)
