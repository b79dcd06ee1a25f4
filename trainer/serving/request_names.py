"""The names under which a caller gives raw values."""

from collections import Counter
from collections.abc import Collection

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
        self._keys = {slot.name: lookup.key for lookup in plan.lookups for slot in lookup.slots}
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

    def columns_behind(self, name: str) -> set[str]:
        """All that may have a part in a slot's values."""
        plan = self._plan
        if name in plan.parts:
            return set().union(*map(self.columns_behind, plan.parts[name]))
        slot, key = plan.slots[name], self._keys.get(name)
        read = [slot, slot.weight_list] if slot.weights else [slot]
        columns = {input_name(plan, own) for own in read}
        return columns | self.columns_behind(key) if key else columns

    def find(self, given: Collection[str], place: str = "the context") -> dict[str, str]:
        """For each column that is given, which of the names has it."""
        found = {column: name for name, column in self._aliases.items() if name in given}
        found |= {column: column for column in self.slots if column in given}
        for name, column in self._unclear.items():
            if name in given and column not in found:
                raise InputError(
                    f"{place} has {name}, which is computed; give its raw value as {column}, or"
                    " leave it to the side table"
                )
        return found

    def match(
        self, given: Collection[str], place: str, context: Collection[str] = (), remedy: str = ""
    ) -> dict[str, str]:
        """As `find`, for rows that must have all that the names in `context` leave out."""
        counts = Counter(given)
        found, shared = self.find(counts, place), self.find(context)
        for column in found.keys() & shared.keys():
            raise InputError(f"{place} and the context both have {column}; give it in one of them")
        for column in self._needed(self._plan.joined.intersection(found | shared)):
            if column in shared:
                continue
            if column not in found:
                slot = self.slots[column][0].name
                wanted = f"the slot {column}" if column == slot else f"{column}, for {slot}"
                used = {*found.values(), *shared.values()}
                spare = [other for other in (*counts, *context) if other not in used]
                advice = f"; among its other names, {suggest(column, spare)}" if spare else ""
                raise InputError(f"{place} lacks {wanted}{remedy}{advice}")
            if counts[name := found[column]] > 1:
                raise InputError(f"{place} has {counts[name]} columns named {name}")
        return found
