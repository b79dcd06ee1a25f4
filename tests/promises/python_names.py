"""The public Python names, as the code has them now."""

import ast
import inspect
import re
import textwrap

from pydantic import BaseModel

import slotrain
from slotrain import dataset, nn, pserver, torch
from slotrain.dataset import compat
from slotrain.dataset.api import generator_loader, settings
from slotrain.pserver import store
from slotrain.pserver.snapshots import loading
from slotrain.pserver.table import records
from slotrain.trainer.ops import lookup, shuffle_batch
from tests.promises.schemas import keys_of

MODULES = {
    "slotrain": slotrain,
    "slotrain.nn": nn,
    "slotrain.dataset": dataset,
    "slotrain.dataset.compat": compat,
    "slotrain.pserver": pserver,
    "slotrain.torch": torch,
}
#: Users get these from public calls. Their members are public, but not their names.
RETURNED = {
    "<DataLoader.from_generator>": generator_loader.GeneratorLoader,
    "<py_reader>": compat.PyReader,
    "<py_reader.queue>": generator_loader.FeedQueue,
    "<Inputs.sequence>": lookup.History,
    "<shuffle_batch>": shuffle_batch.Shuffled,
    "<Parameters.connect>": store.Store,
    "<Parameters.connect.exchange>": store.Pending,
    "<Parameters.connect.exchange.wait>": store.Receipt,
    "<Parameters.load>": loading.Loaded,
    "<Parameters.stats>": records.TableStats,
}
#: Only slotrain makes these.
NOT_CONSTRUCTED = (dataset.Batch, nn.Inputs, nn.Tensor, *RETURNED.values())
#: These may gain fields, so they are read by name.
_REPORTS = (store.Receipt, loading.Loaded, records.TableStats)
#: Members that other modules of slotrain need, and that may change in any release.
INTERNAL = {
    "Batch": "dense empty extras full_offsets key_count keys labels layout offsets size_bytes"
    " key_weights key_weights_of slice take weights",
    "Dataset": "group has_private_order held_out layout of plan reading",
    "DatasetLoader": "end_of_epoch shards steps",
    "DatasetSettings": "spec",
    "EmbeddedParameters": "begin_save connect_team disk_stats insert save_while_idle steps",
    "EmbeddingBag": "extra_repr join_device join_hook join_process_group",
    "FeedQueue": "current",
    "GeneratorLoader": "joined",
    "Loader": "layout",
    "Receipt": "timing",
    "RemoteParameters": "begin_save connect_records connect_team disk_stats insert peers"
    " save_while_idle steps use_hosts",
    "Server": "work",
    "Slot": "as_keys beside holds_integers makes_key needs_fitting weight_list",
    "Store": "overlaps",
    "StoreConfig": "sweep_periods",
    "StoreError": "status",
}
#: Of the members with an underscore, the public ones.
_SPECIAL = re.compile(
    "_init_distributed_settings"
    "|__(call|iter|getitem|enter|exit|r?add|r?sub|r?mul|r?truediv|neg|abs|pow|[gl][te])__"
)


def python_names():
    for prefix, module in MODULES.items():
        for name in module.__all__:
            yield from _entries(f"{prefix}.{name}", getattr(module, name))
    for name, kind in RETURNED.items():
        yield from _entries(name, kind)
    for setting in settings.SETTINGS:
        yield f"dataset setting {setting}", []


def _entries(name, value):
    if not inspect.isclass(value):
        yield name, [_signature(value)] if callable(value) else []
    elif issubclass(value, BaseModel):
        yield name, []
        yield from keys_of(f"{name}.", value)
    else:
        facts = []
        if issubclass(value, Exception):
            facts = [f"extends {base.__name__}" for base in value.__mro__[1:-3]]
        elif value not in NOT_CONSTRUCTED:
            facts = [_signature(value)]
        if issubclass(value, tuple) and value not in _REPORTS:
            facts.append(f"unpacks to {', '.join(value._fields)}")
        yield name, facts
        for member in sorted(_members(value)):
            found = inspect.getattr_static(value, member, None)
            if isinstance(found, staticmethod | classmethod):
                yield f"{name}.{member}", [_signature(getattr(value, member))]
            else:
                yield f"{name}.{member}", [_signature(found, 1)] if callable(found) else []


def _members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("slotrain")]
    names = set()
    for base in own:
        names |= {*vars(base), *inspect.get_annotations(base), *_assigned(base)}
    names = {name for name in names if name[0] != "_" or _SPECIAL.fullmatch(name)}
    if kind is nn.Tensor:  # Its `==` is an op, and its `__iter__` only refuses.
        names = names - {"__iter__"} | ({"__eq__", "__ne__"} & set(vars(kind)))
    return names - {name for base in own for name in INTERNAL.get(base.__name__, "").split()}


def _assigned(kind):
    """The attributes that its methods set on `self`."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _signature(function, skipped=0):
    parameters = list(inspect.signature(function).parameters.values())[skipped:]
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))
