"""The one type in which rows travel, from a parser to a kernel."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from slotrain._native import F32, I32, U64
from slotrain.dataset.slots import Layout


class Ragged(NamedTuple):
    """Row r holds `values[offsets[r]:offsets[r + 1]]`."""

    values: NDArray[Any]
    offsets: I32


@dataclass(frozen=True, slots=True)
class Batch:
    """Some rows, as flat C-contiguous arrays.

    With S sparse slots and i = r * S + s, slot s of row r is `keys[offsets[i]:offsets[i + 1]]`.
    A row's keys lie together, so a run of rows is a view and a shuffle moves whole rows.
    In a view, `offsets[0]` need not be 0. `offsets` is None where every slot of every row holds
    exactly one key; the key is then `keys[i]`.
    """

    layout: Layout
    keys: U64
    offsets: I32 | None
    #: [rows, layout.dense_width], the dense slots side by side.
    dense: F32
    #: [rows, len(layout.labels)]
    labels: F32
    #: [rows], where there is a weight slot.
    weights: F32 | None = None
    #: By slot name, what the arrays above cannot hold exactly, such as ids.
    extras: dict[str, NDArray[Any] | Ragged] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(self.dense)
