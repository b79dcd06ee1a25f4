"""Slots: the named fields of a row, and where each one lies in a batch."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ConfigDict, PositiveInt
from pydantic.dataclasses import dataclass


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Slot:
    """One named field of a row."""

    name: str
    kind: Literal["sparse", "dense", "label", "weight", "id", "skip"]
    shape: PositiveInt | tuple[PositiveInt, ...] = 1
    dtype: str | None = None
    transform: str | None = None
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
    loss_weight: float = 1.0

    @property
    def width(self) -> int:
        """The numbers in one row of a dense slot."""
        width = 1
        for size in (self.shape,) if isinstance(self.shape, int) else self.shape:
            width *= size
        return width


class Layout:
    """Which slots a batch's arrays hold, in their order there."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = tuple(slots)
        self.sparse = tuple(slot for slot in slots if slot.kind == "sparse")
        self.dense = tuple(slot for slot in slots if slot.kind == "dense")
        self.labels = tuple(slot for slot in slots if slot.kind == "label")
        self.weight = next((slot for slot in slots if slot.kind == "weight"), None)
        self.ids = tuple(slot for slot in slots if slot.kind == "id")
        self.dense_width = sum(slot.width for slot in self.dense)
