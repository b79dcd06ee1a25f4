"""What a model function is given: the slots of a batch, as symbolic tensors."""

import itertools
from collections.abc import Sequence

from slotrain.dataset.slots import Layout, Slot
from slotrain.errors import suggest
from slotrain.trainer.ops.columns import ReadSlots
from slotrain.trainer.ops.functions import concat
from slotrain.trainer.ops.lookup import History, SequenceMask, lookup, sequence
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply


def own_widths(layout: Layout) -> dict[str, int]:
    """By key space, the `embedding_dim` that its slots give."""
    givers: dict[str, Slot] = {}
    for slot in layout.sparse:
        if slot.embedding_dim:
            other = givers.setdefault(space := slot.table or slot.name, slot)
            if other.embedding_dim != slot.embedding_dim:
                raise ModelError(
                    f"slots {other.name} and {slot.name} share the table {space}, so they cannot"
                    " differ in embedding_dim"
                )
    return {space: slot.embedding_dim or 0 for space, slot in givers.items()}


class Inputs:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._widths = own_widths(layout)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self._layout.slots if not slot.beside)

    @property
    def labels(self) -> dict[str, int]:
        """The logits that each label needs: one for each of its classes, or else one."""
        return {slot.name: slot.classes or 1 for slot in self._layout.labels}

    @property
    def outputs(self) -> int:
        """The logits of all labels together."""
        return sum(self.labels.values())

    @property
    def dense(self) -> Tensor:
        """All dense slots side by side: [rows, their total width]."""
        names = tuple(slot.name for slot in self._layout.dense)
        return apply(ReadSlots("dense", names), [], [self._layout.dense_width])

    @property
    def row_weights(self) -> Tensor | None:
        """The weight slot, if the data has one."""
        return None if self._layout.weight is None else self[self._layout.weight.name]

    def __getitem__(self, name: str) -> Tensor:
        """A dense slot in its declared shape, or a label or the weight as [rows, 1]."""
        slot = self._slot(name)
        if slot.kind != "dense" and slot.kind != "label" and slot.kind != "weight":
            remedy = "; look it up with embed()" if slot.holds_keys else ""
            raise ModelError(f"{name} is of the kind {slot.kind} and holds no numbers{remedy}")
        shape = (slot.shape,) if isinstance(slot.shape, int) else slot.shape
        return apply(ReadSlots(slot.kind, (slot.name,)), [], shape)

    def embed(self, name: str, width: int, slots: Sequence[str] | None = None) -> Tensor:
        """The pooled rows of some sparse slots, or of all: [rows, slots, width].

        Each key space among them gets a table called NAME/SPACE.
        """
        return lookup(name, self._chosen(slots), width)

    def embed_flat(self, name: str, width: int, slots: Sequence[str] | None = None) -> Tensor:
        """As `embed`, but side by side, so that a slot can have its own `embedding_dim`."""
        runs = itertools.groupby(self._chosen(slots), lambda slot: self.width(slot.name, width))
        parts = [lookup(name, list(run), own) for own, run in runs] or [lookup(name, [], width)]
        return concat(*(part.flatten() for part in parts))

    def width(self, slot: str, default: int) -> int:
        """The `embedding_dim` of a slot, or of another in its table, or else the default."""
        own = self._sparse(slot)
        return self._widths.get(own.table or own.name, default)

    def sequence(self, name: str, width: int, slot: str) -> History:
        """The rows of one slot's keys, unpooled, from the tables that `embed` would use."""
        return sequence(name, self._sparse(slot), width)

    def sequence_floats(self, slot: str) -> dict[str, Tensor]:
        """A sequence's `floats` by name, each [rows, max_len], with zeros where it has no key."""
        name = self._sparse(slot).name
        return {
            own.weights: apply(SequenceMask(own.name, weighted=True), [], [own.max_len])
            for own in self._layout.sparse
            if own.beside == name and own.weights and own.max_len
        }

    def _chosen(self, slots: Sequence[str] | None) -> Sequence[Slot]:
        if slots is None:
            return [slot for slot in self.slots if slot.holds_keys]
        return [self._sparse(slot) for slot in ([slots] if isinstance(slots, str) else slots)]

    def _slot(self, name: str) -> Slot:
        slots = self._layout.by_name
        if str(name) not in slots:
            raise ModelError(f"there is no slot {name}; {suggest(str(name), slots)}")
        return slots[str(name)]

    def _sparse(self, name: str) -> Slot:
        slot = self._slot(name)
        if not slot.holds_keys:
            raise ModelError(f"{name} holds no keys to look up: it is of the kind {slot.kind}")
        return slot
