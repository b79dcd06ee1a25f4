"""The names under which a caller gives raw values."""

from collections import Counter
from collections.abc import Collection, Sequence

from slotrain.dataset.features.plan import Plan
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec, Purpose
from slotrain.errors import InputError, suggest


def input_name(plan: Plan, slot: Slot) -> str:
    slot = plan.twins.get(slot.name, slot)
    return slot.column if isinstance(slot.column, str) else slot.name


def reading_spec(plan: Plan, own: Collection[str], purpose: Purpose = "predict") -> DataSpec:
    """The slots to read from rows that have these of the side tables' columns."""
    kinds = ("sparse", "dense", "label", "weight") if purpose == "train" else ("sparse", "dense")
    slots = tuple(slot for slot in plan.own_slots(own) if slot.kind in kinds)
    no_ids = dict.fromkeys(("parse_ins_id", "parse_content", "parse_logkey"), False)
    return plan.spec.model_copy(update={"slots": slots, **no_ids})


class RequestNames:
    """A value goes by its column, or else by a slot that reads the column untransformed."""

    def __init__(self, plan: Plan, purpose: Purpose = "predict") -> None:
        self._plan, self._purpose = plan, purpose
        #: For each column that may be given, the slots that read it.
        self.slots: dict[str, list[Slot]] = {}
        for slot in reading_spec(plan, plan.joined, purpose).wanted_for(purpose):
            self.slots.setdefault(input_name(plan, slot), []).append(slot)
        self.required = self._needed(())
        renamed = [
            slot
            for slot in plan.spec.slots
            if slot.column in self.slots and slot.name not in self.slots
            if slot.kind not in ("label", "weight")
        ]
        self._aliases = {slot.name: str(slot.column) for slot in renamed if not slot.transform}
        # Its value may have been transformed already. Yet the side table's must not win unsaid.
        self._unclear = {
            slot.name: str(slot.column)
            for slot in renamed
            if slot.transform and slot.column in plan.joined
        }
        #: Those whose presence decides how a row is read.
        self.optional = {*self.slots, *self._aliases, *self._unclear}.difference(self.required)

    def _needed(self, own: Collection[str]) -> list[str]:
        slots = reading_spec(self._plan, own, self._purpose).wanted_for(self._purpose)
        return list(dict.fromkeys(input_name(self._plan, slot) for slot in slots))

    def match(self, given: Sequence[str], place: str, remedy: str = "") -> dict[str, str]:
        """For each column to read, which of the given names has it."""
        counts = Counter(given)
        found = {column: name for name, column in self._aliases.items() if counts[name]}
        found |= {column: column for column in self.slots if counts[column]}
        for name, column in self._unclear.items():
            if counts[name] and column not in found:
                raise InputError(
                    f"{place} has {name}, which is computed; give its raw value as {column}, or"
                    " leave it to the side table"
                )
        for column in self._needed(self._plan.joined.intersection(found)):
            if column not in found:
                slot = self.slots[column][0].name
                wanted = f"the slot {column}" if column == slot else f"{column}, for {slot}"
                spare = [other for other in counts if other not in found.values()]
                advice = f"; among its other names, {suggest(column, spare)}" if spare else ""
                raise InputError(f"{place} lacks {wanted}{remedy}{advice}")
            if counts[name := found[column]] > 1:
                raise InputError(f"{place} has {counts[name]} columns named {name}")
        return found
