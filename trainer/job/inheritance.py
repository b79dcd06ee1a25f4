"""What of an earlier model still means the same in today's job, which starts the rest afresh."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Iterator

from slotrain._native import F32
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.formats.base import column_name
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.dataset.transforms import DEFAULT_QUANTILES, was_fitted_on_a_constant
from slotrain.errors import InputError
from slotrain.trainer.network.network import DenseState
from slotrain.trainer.network.saved import Description
from slotrain.trainer.nn.matching import FeatureNames, carried
from slotrain.trainer.nn.roles import Roles

log = logging.getLogger(__name__)

#: The slot settings that give a meaning to a table's rows, and to the weights that read the slot.
ROW_SETTINGS = ("transform", "bounds", "pool", "cross")
WEIGHT_SETTINGS = (*ROW_SETTINGS, "kind", "shape", "mean", "std", "table", "target")
#: These may well give the same kind of values, as another day's data would.
_LABEL_RULES = ("positive", "negative", "threshold")
_READING = ("column", "separator", "weights", "time_format")
DATA_SETTINGS = (*_READING, "max_len", "keep", "clip", *_LABEL_RULES)
#: These turn a logit into something else.
LABEL_SETTINGS = ("classes", "continuous", "transform", "mean", "std")
ONLY_TABLES = "`train.init_only: tables` takes just the tables, and starts the network afresh"
#: The one change after which the first scores are certain to be the earlier model's.
_NEW_SLOTS = "new slots"


def with_fitted_transforms(spec: DataSpec, earlier: DataSpec | None, resumes: bool) -> DataSpec:
    """Yesterday's rows and weights mean something only with yesterday's statistics.

    A column that was constant has taught them nothing, so a new run fits it again.
    """

    def fitting(slot: Slot) -> object:
        return slot.name, slot.transform, slot.width, slot.quantiles or DEFAULT_QUANTILES

    before = {fitting(slot): slot for slot in earlier.slots} if earlier else {}
    slots, unfitted = [], {slot.name for slot in spec.unfitted}
    for slot in spec.slots:
        old = before.get(fitting(slot)) if slot.name in unfitted else None
        if old and (resumes or slot.clip or not was_fitted_on_a_constant(old)):
            clip = slot.clip or old.clip
            slot = dataclasses.replace(
                slot, mean=old.mean, std=old.std, clip=clip, bounds=old.bounds
            )
        slots.append(slot)
    return spec.model_copy(update={"slots": tuple(slots)})


def _join_keys(spec: DataSpec) -> dict[str, list[str | None]]:
    """For each slot, the column that finds its side table's row, or that of each part's."""
    plan = Plan(spec)
    keys = {s.name: spec.column_of(one.table.key) for one in plan.lookups for s in one.slots}
    names = spec.layout.by_name
    return {name: list(map(keys.get, plan.parts.get(name, [name]))) for name in names}


def _scored_labels(day: Description) -> list[str]:
    return [label.name for label in day.data.layout.labels if label.name in day.graph.logits]


@contextlib.contextmanager
def _naming_the_remedy() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}. Otherwise {ONLY_TABLES}") from None


class Inheritance:
    """It logs every difference, and raises `InputError` for one that it cannot bridge."""

    def __init__(self, before: Description, today: Description, state: DenseState | None) -> None:
        """With no `state`, only the tables are taken."""
        self._before, self._today = before, today
        self._old, self._new = before.data.layout.by_name, today.data.layout.by_name
        self._kept = [name for name in self._new if name in self._old]
        #: Tables that the earlier model has too, but whose rows meant something else.
        self.emptied = self._emptied_tables()
        self.dense = DenseState({})
        #: Whether the layers are the trained ones.
        self.keeps_network = False
        changed = {name: said for name in self._kept if (said := self._changes(name))}
        changes = self._table_changes(changed)
        if state is not None:
            self._roles = old, new = Roles(before.graph, changed), Roles(today.graph)
            self.keeps_network = all(
                old.ops_before.get(role, ops) == ops for role, ops in new.ops_before.items()
            )
            with _naming_the_remedy():
                self._labels = self._paired_labels()
                self.dense = self._dense_state(state)
                self._keep_calibration(self.dense.parameters)
            changes |= self._network_changes(changed)
        #: Whether it scores as the earlier model did, before its first step.
        self.keeps_scores = self.keeps_network and not any(
            names for change, names in changes.items() if change != _NEW_SLOTS
        )
        warn_of(changes)

    def _changes(self, name: str, settings: Iterable[str] = WEIGHT_SETTINGS) -> list[str]:
        def value(slot: Slot, setting: str) -> object:
            own = {"shape": slot.width, "table": slot.table or slot.name}
            own["column"] = column_name(slot)
            return own.get(setting, getattr(slot, setting))

        def meaning(day: Description, slot: Slot, setting: str) -> object:
            if setting != "cross" or not slot.cross:
                return value(slot, setting)
            # A bucket's number means something else with other bounds.
            rules = {own.name: (own.transform, own.bounds) for own in day.data.slots}
            return [(part, *rules.get(part, (None, None))) for part in slot.cross]

        old, new = (self._before, self._old[name]), (self._today, self._new[name])
        return [setting for setting in settings if meaning(*old, setting) != meaning(*new, setting)]

    def _paired_labels(self) -> dict[str, str]:
        """For each of today's labels that goes on from an earlier one, that one's name."""
        old, new = _scored_labels(self._before), _scored_labels(self._today)
        pairs = {name: name for name in new if name in old}
        pairs |= {b: a for a, b in zip(old, new, strict=False) if b not in old and a not in new}
        for name, earlier in pairs.items():
            for setting in LABEL_SETTINGS:
                if getattr(self._old[earlier], setting) != getattr(self._new[name], setting):
                    raise InputError(
                        f"the label {name} has another `{setting}` than {earlier} had, so the"
                        " model's outputs would mean something else"
                    )
            moved = old.index(earlier) != new.index(name)
            if moved and self._roles[0].head(earlier) != self._roles[1].head(name):
                raise InputError(
                    f"this model's weights follow the order of its labels, which was"
                    f" {', '.join(old)} and is now {', '.join(new)}; list them in the earlier order"
                )
        return pairs

    def _emptied_tables(self) -> list[str]:
        layouts = self._before.data.layout, self._today.data.layout
        emptied = set()
        for space, numbers in layouts[1].key_spaces.items():
            earlier = [layouts[0].sparse[n].name for n in layouts[0].key_spaces.get(space, ())]
            slots = [name for n in numbers if (name := layouts[1].sparse[n].name) in earlier]
            changed = {name: said for name in slots if (said := self._changes(name, ROW_SETTINGS))}
            if changed and len(changed) < len(slots):
                name, settings = changed.popitem()
                raise InputError(
                    f"slot {name} has another `{settings[0]}`, but shares the table {space} with"
                    " slots that are unchanged; undo that, or give the slot a new `table`"
                )
            emptied |= {space} if changed else set()
        return [table.name for table in self._today.graph.tables if table.key_space in emptied]

    def _dense_state(self, state: DenseState) -> DenseState:
        old, new = self._roles
        days = zip(self._roles, (self._before, self._today), strict=True)
        features = [FeatureNames(roles, day.data.layout) for roles, day in days]
        earlier = {role: name for name, role in old.of.items()}
        kinds = dict.fromkeys(key.rpartition("/")[2] for key in state.moments)
        parameters, moments = {}, {}
        for name, wanted in self._today.graph.parameters.items():
            if (source := earlier.get(role := new.of[name])) is None:
                continue
            # A new feature gets no weight, but a gain or a variance starts where it always does.
            fill = wanted.scale if wanted.init == "constant" and len(wanted.shape) == 1 else 0.0
            value = carried(role, state.parameters[source], wanted.shape, fill, *features)
            if value is None:
                raise InputError(
                    f"{source} has the shape {list(state.parameters[source].shape)} in that model,"
                    f" but {list(wanted.shape)} in this job's; {self._shape_cause()}"
                )
            if not self.keeps_network and role in new.ops_before:
                continue
            parameters[name] = value
            for kind in kinds:
                if (moment := state.moments.get(f"{source}/{kind}")) is not None:
                    moment = carried(role, moment, wanted.shape, 0.0, *features)
                    assert moment is not None
                    moments[f"{name}/{kind}"] = moment
        return DenseState(parameters, moments, state.updates)

    def _shape_cause(self) -> str:
        old, new = (", ".join(_scored_labels(day)) for day in (self._before, self._today))
        labels = [f"its labels were {old}, and are now {new}"] * (old != new)
        return "; ".join([*labels, *self._model_changes()]) or "the model's function has changed"

    def _model_changes(self) -> Iterator[str]:
        old, new = self._before.model, self._today.model
        for key in old:
            if new.get(key, old[key]) != old[key]:
                yield f"model.{key} was {old[key]}, and is now {new[key]}"

    def _keep_calibration(self, parameters: dict[str, F32]) -> None:
        """A logit is learnt on thinned rows, so another rate moves it by a constant."""
        old, new = self._before.logit_shifts, self._today.logit_shifts
        roles = self._roles[1]
        for label, earlier in self._labels.items():
            if not (change := old.get(earlier, 0.0) - new.get(label, 0.0)):
                continue
            if bias := roles.bias(label, parameters):
                name, place = bias
                parameters[name] = parameters[name].copy()
                parameters[name].flat[place] += change
                log.info("negatives are thinned at another rate, so %s moves by %.3f", name, change)
            elif not roles.bias(label, roles.graph.parameters):
                raise InputError(
                    "that model had another data.sample_negatives or data.negative_rate, and the"
                    f" logit of {label} has no bias of its own to correct; keep the earlier rates"
                )

    def _table_changes(self, changed: dict[str, list[str]]) -> dict[str, list[str]]:
        unchanged = [name for name in self._kept if name not in changed]
        read_otherwise = _with_settings({n: self._changes(n, DATA_SETTINGS) for n in unchanged})
        keys = _join_keys(self._before.data), _join_keys(self._today.data)
        read_otherwise += [f"{n} (data.join)" for n in unchanged if keys[0][n] != keys[1][n]]
        for key, slots in ("padding_key", "every sparse one"), ("pipe_command", "every one"):
            if getattr(self._before.data, key) != getattr(self._today.data, key):
                read_otherwise.append(f"{slots} (data.{key})")
        return {
            _NEW_SLOTS: [name for name in self._new if name not in self._old],
            "dropped slots": [name for name in self._old if name not in self._new],
            "tables of changed slots, which start empty": self.emptied,
            "slots that keep their weights, though read in another way": read_otherwise,
        }

    def _network_changes(self, changed: dict[str, list[str]]) -> dict[str, list[str]]:
        old, new = self._roles
        roles = set(new.of.values())
        trained = {t.key_space for t in self._before.graph.tables if t.name not in self.emptied}
        return {
            "changed slots, whose weights start afresh": _with_settings(changed),
            "slots that start on a shared table's trained rows, which may move the first scores": [
                slot.name
                for slot in self._today.data.layout.sparse
                if (slot.name in changed or slot.name not in self._old) and slot.table in trained
            ],
            "labels that go on from another's weights": [
                f"{name} from {earlier}"
                for name, earlier in self._labels.items()
                if name != earlier
            ],
            "the network has changed, so its first scores may differ": list(self._model_changes()),
            "new dense weights, or those of layers built in another way, which start afresh": [
                name for name in new.of if name not in self.dense.parameters
            ],
            "dropped dense weights": [name for name, role in old.of.items() if role not in roles],
        }


def _with_settings(slots: dict[str, list[str]]) -> list[str]:
    return [f"{name} ({', '.join(said)})" for name, said in slots.items() if said]


def warn_of(changes: dict[str, list[str]]) -> None:
    for change, names in changes.items():
        if names:
            log.warning("%s: %s", change, ", ".join(names))
