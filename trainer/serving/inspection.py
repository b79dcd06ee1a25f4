"""What `slotrain inspect` finds in a model, a checkpoint or a run. It reads no table whole."""

import dataclasses
from typing import Any

import numpy as np

from slotrain.dataset.features.plan import Plan
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError, suggest
from slotrain.pserver.snapshots.dtypes import decode
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.table.records import CLICKS, LAST_STEP, SHOWS, WEIGHTS, HashRange, hashes_of
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.network.saved import MANIFEST, SavedModel
from slotrain.trainer.ops.columns import Reshape
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.output import run_folder
from slotrain.trainer.output.run_folder import RunFolder
from slotrain.trainer.serving.request_names import input_name
from slotrain.trainer.serving.rows import RowReader

Facts = dict[str, Any]


def describe(place: str) -> Facts:
    output = RunFolder(place)
    run = {"run": _run(output)} if output.folder.has(run_folder.IDENTITY) else {}
    saved = _newest_model(output)
    return run | {"model": saved and _model(saved)}


def rows_of_value(place: str, assignment: str) -> Facts:
    """For `SLOT=VALUE`, the value's keys and each one's row in every table of the slot."""
    saved = _newest_model(RunFolder(place))
    if saved is None:
        raise InputError(f"the run in {place} has saved no model and no checkpoint yet")
    spec, graph = saved.description.data, saved.description.graph
    slots = {slot.name: slot for slot in spec.layout.sparse}
    # A slot's name may hold an equals sign too.
    name = max((name for name in slots if assignment.startswith(f"{name}=")), key=len, default=None)
    if name is None:
        name, sign, _ = assignment.partition("=")
        cause = f"no sparse slot is {name}; {suggest(name, slots)}" if sign else "give SLOT=VALUE"
        raise InputError(f"--row: {cause}")
    slot, value = slots[name], assignment.removeprefix(f"{name}=")
    # A key's weight does not matter here.
    unweighted = tuple(dataclasses.replace(own, weights=None) for own in spec.slots)
    spec = spec.model_copy(update={"slots": unweighted})
    reader, snapshot, plan = RowReader(spec, [slot]), Snapshot(saved.tables), Plan(spec)
    parts = (plan.slots[part] for part in plan.parts.get(name, [name]))
    names = list(dict.fromkeys(input_name(plan, part) for part in parts))
    values = value.split(",") if len(names) > 1 else [value]
    if len(values) != len(names):
        raise InputError(f"--row: {name} is a cross, so give {name}={','.join(names)}")
    # The values are the row's own, so it needs no side table's key.
    (batch,) = reader.batches([dict.fromkeys(reader.names) | dict(zip(names, values, strict=True))])
    if not len(batch.keys):
        raise InputError(f"--row: {value!r} gives no key, so the slot reads as zeros")
    rows = [
        {"table": table.name, "key": key, **_row(snapshot, number, key)}
        for key in batch.keys.tolist()
        for number, table in enumerate(graph.tables)
        if table.key_space == (slot.table or slot.name)
    ]
    if not rows:
        raise InputError(f"--row: the model does not look the slot {name} up")
    return {"slot": name, "value": value, "rows": rows}


def _newest_model(output: RunFolder) -> SavedModel | None:
    folder = output.folder
    if not folder.has(run_folder.IDENTITY) or folder.has(f"{run_folder.MODEL}/{MANIFEST}"):
        return SavedModel(folder)
    return next(map(SavedModel, output.checkpoints()), None)


def _run(output: RunFolder) -> Facts:
    output.identity()  # refuses the files of a later release
    status = output.read_json(run_folder.STATUS) or {}
    return {
        "path": str(output.folder),
        "state": status.get("state"),
        "step": status.get("step"),
        "summary": output.read_json(run_folder.SUMMARY),
        "checkpoints": [str(folder).rpartition("/")[2] for folder in output.checkpoints()[::-1]],
        "published": sorted(
            output.entries(run_folder.PUBLISHED), key=lambda name: name.partition("-")[2]
        ),
    }


def _model(saved: SavedModel) -> Facts:
    description, snapshot = saved.description, Snapshot(saved.tables)
    graph = description.graph
    defaults = {field.name: field.default for field in dataclasses.fields(Slot)}
    weight_lists = set(description.data.layout.weight_lists)
    tables = [
        table.model_dump(exclude={"state_floats"})
        | {"dtype": table.row_dtype, "bytes": table.keys * (8 + table.row_bytes)}
        for table in snapshot.manifest.tables
    ]
    return {
        "path": str(saved.folder),
        "kind": "checkpoint" if saved.run else "delta" if snapshot.parent else "model",
        "shrunk": dict(shrunk) if (shrunk := snapshot.manifest.shrunk) else None,
        "steps": saved.steps,
        "checksum": saved.checksum,
        "settings": description.model,
        "format": description.data.format,
        "pipe_command": description.data.pipe_command,
        "slots": [
            {name: value for name, value in vars(slot).items() if value != defaults[name]}
            for slot in description.data.all_slots
            if slot not in weight_lists
        ],
        "join": description.data.model_dump(mode="json", exclude_defaults=True).get("join", []),
        "layers": _layers(graph),
        "dense_parameters": sum(p.size for p in graph.parameters.values() if p.trained),
        "tables": tables,
        "lineage": description.lineage,
        "builds_on": [str(earlier.folder.follow("..")) for earlier in snapshot.chain()[:-1]],
    }


def _layers(graph: Graph) -> list[Facts]:
    """The ops behind the logits, without those that only name or reshape numbers."""
    layers = []
    for index in graph.needed_for(graph.logits.values() or [graph.loss or 0]):
        node = graph.nodes[index]
        sources = (graph.nodes[source].op for source in node.inputs)
        names = [op.name for op in sources if isinstance(op, ReadParameter)]
        if not isinstance(node.op, ReadParameter | Reshape):
            shapes = {name: graph.parameters[name].shape for name in names}
            shape = ["rows"] * node.per_row + list(map(str, node.shape))
            layers.append({"op": str(node.op), "shape": shape, "parameters": shapes})
    return layers


def _row(snapshot: Snapshot, table: int, key: int) -> Facts:
    (hashed,) = hashes_of(np.array([key], np.uint64)).tolist()
    if not snapshot.has_state():
        saved = snapshot.manifest.tables[table]
        for row in decode(snapshot.rows(saved, HashRange(64, hashed)).cells, saved.row_dtype):
            counts = dict.fromkeys(("shows", "last_step", "clicks"))
            return {"state": "trained", **counts, "weights": row.tolist()}
        return {"state": "absent"}
    for waiting in (False, True):
        for cells in snapshot.records(table, waiting, HashRange(64, hashed)).cells:
            floats = cells.view(np.float32).tolist()
            seen = {"shows": floats[SHOWS], "last_step": int(cells[LAST_STEP])}
            if waiting:
                return {"state": "waiting", **seen}
            weights = floats[WEIGHTS:][: snapshot.manifest.tables[table].width]
            return {"state": "trained", **seen, "clicks": floats[CLICKS], "weights": weights}
    return {"state": "absent"}
