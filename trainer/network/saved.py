"""A saved model's folder. A checkpoint is one too, with the state of its run added."""

import contextlib
import copy
import hashlib
import os
import posixpath
from dataclasses import dataclass, field
from typing import Any

import safetensors.numpy
from pydantic import ValidationError

from slotrain._native import F32
from slotrain._storage import Folder, UnreadableError
from slotrain._versions import FileVersion, checksum
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.features.side_tables import SavedTable, SideTable
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError, first_fault
from slotrain.pserver.parameters import Parameters, PendingSave
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.snapshots.manifest import Manifest, Shrunk
from slotrain.pserver.snapshots.shrinking import shrink
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.network.network import DenseState

ENTRIES = "model.json", "dense.safetensors", "optimizer.safetensors", "tables", "side_tables"
MANIFEST, DENSE, OPTIMIZER, TABLES, SIDE_TABLES = ENTRIES
FORMAT = FileVersion("slotrain-model", 1, "the manifest of a slotrain model")


@dataclass(frozen=True)
class Description:
    """What a model is, apart from its numbers."""

    #: With its transforms fitted.
    data: DataSpec
    graph: Graph
    #: The job's `model` section. It is a record: `graph` is what runs.
    model: dict[str, Any]
    #: By label, what corrects the logit for thinned negatives.
    logit_shifts: dict[str, float]
    group_by: str | None
    #: The models that it went on from, oldest first, each with its path, steps and checksum.
    lineage: list[dict[str, Any]] = field(default_factory=list)
    #: Models of 0.1.0 have none, and take the default.
    at_k: tuple[int, ...] = (10,)
    #: A `Training`, as plain data. Release 0.1.0 wrote none.
    training: dict[str, Any] | None = None


def begin_model(
    folder: Folder,
    description: Description,
    steps: int,
    dense: DenseState,
    parameters: Parameters,
    run: dict[str, Any] | None = None,
    parent: Folder | None = None,
    shrunk: Shrunk | None = None,
) -> PendingSave:
    """Training may go on before it is finished. Until the manifest is there, it is no model.

    With a `parent`, an earlier model, the tables hold only what differs from its. A checkpoint,
    which has a `run`, takes that as an offer. A `shrunk` model is for serving only.
    """
    content = {
        **vars(description),
        "steps": steps,
        "dense_updates": dense.updates,
        "run": copy.deepcopy(run),
    }
    with contextlib.ExitStack() as stack:
        if run is None:  # A checkpoint's folder is made later, and cleaned by its own keeper.
            stack.enter_context(folder.adding(*ENTRIES))
        earlier = parent and parent.follow(TABLES)
        tables = parameters.begin_save(folder.follow(TABLES), earlier, run is not None, shrunk)
        cleaning = stack.pop_all()

    def finish() -> None:
        with cleaning:
            tables.finish()
            checksums = {TABLES: Manifest.read(folder.follow(TABLES)).checksum}
            dense_files = {DENSE: dense.parameters} | ({} if shrunk else {OPTIMIZER: dense.moments})
            for name, arrays in dense_files.items():
                folder.write(name, payload := safetensors.numpy.save(arrays))
                checksums[name] = hashlib.sha256(payload).hexdigest()
            plan = Plan(description.data)
            for lookup in plan.lookups:
                folder.follow(SIDE_TABLES).create()
                folder.write(name := side_file(lookup.number), payload := lookup.rows().stored)
                checksums[name] = hashlib.sha256(payload).hexdigest()
            if plan.tables:
                content["side_columns"] = [sorted(table.columns) for table in plan.tables]
            content["data"] = plan.spec.model_dump(mode="json", exclude_defaults=True)
            content["graph"] = description.graph.to_json()
            FORMAT.write(folder, MANIFEST, content | {"checksums": checksums})

    return tables._replace(finish=finish)


def side_file(number: int) -> str:
    return f"{SIDE_TABLES}/{number}.parquet"


class SavedModel:
    def __init__(self, place: str | os.PathLike[str]) -> None:
        folder = Folder(place)
        # A run's output stands for the model in it.
        if not folder.has(MANIFEST) and folder.has(f"model/{MANIFEST}"):
            folder = folder.follow("model")
        self.folder, self.tables = folder, folder.follow(TABLES)
        if not folder.has(MANIFEST):
            cause = f"it has no {MANIFEST}" if folder.files() else "there is no such folder"
            raise InputError(f"{folder} is not a saved model: {cause}")
        self._content = content = FORMAT.read(folder, MANIFEST)
        self.checksum = checksum(content)
        self.description = _description(content, folder)
        #: Over all runs in its lineage.
        self.steps: int = content["steps"]
        #: In a checkpoint, what its run needs to go on.
        self.run: dict[str, Any] | None = content["run"]
        self._updates, self._checksums = content["dense_updates"], content["checksums"]
        self._tables_manifest = Manifest.read(self.tables)
        if self._tables_manifest.checksum != self._checksums[TABLES]:
            raise InputError(f"{self.tables} holds the tables of another model")

    def weights(self) -> dict[str, F32]:
        return safetensors.numpy.load(self._checked(DENSE))

    def dense_state(self) -> DenseState:
        self._tables_manifest.refuse_shrunk(self.folder)
        moments = safetensors.numpy.load(self._checked(OPTIMIZER))
        return DenseState(self.weights(), moments, self._updates)

    def write_shrunk(self, folder: Folder, shrunk: Shrunk) -> None:
        checksums = {TABLES: shrink(Snapshot(self.tables), folder.follow(TABLES), shrunk).checksum}
        for name in DENSE, *map(side_file, range(len(self.description.data.join))):
            if name in self._checksums:
                folder.follow(posixpath.dirname(name)).create()
                folder.write(name, self._checked(name))
                checksums[name] = self._checksums[name]
        FORMAT.write(folder, MANIFEST, self._content | {"run": None, "checksums": checksums})

    def _checked(self, name: str) -> bytes:
        payload = self.folder.read(name).tobytes()
        if hashlib.sha256(payload).hexdigest() != self._checksums[name]:
            raise InputError(f"{self.folder}/{name} is damaged or cut off: its checksum differs")
        return payload


def _with_side_tables(spec: DataSpec, content: dict[str, Any], folder: Folder) -> DataSpec:
    """They are read when they are first needed. One that no slot reads has no file."""
    tables = []
    for number, join in enumerate(spec.join):
        saved = SavedTable(content["checksums"].get(name := side_file(number), ""), folder, name)
        tables.append(SideTable.of(join, content["side_columns"][number], saved))
    return spec.model_copy(update={"join": tuple(tables)})


def _description(content: dict[str, Any], folder: Folder) -> Description:
    """The checksum holds, so whatever is unknown here came from a later release."""
    try:
        return Description(
            _with_side_tables(DataSpec.model_validate(content["data"]), content, folder),
            Graph.from_json(content["graph"]),
            **{name: content[name] for name in ("model", "logit_shifts", "group_by", "lineage")},
            at_k=tuple(content.get("at_k", Description.at_k)),
            training=content.get("training"),
        )
    except ValidationError as error:
        cause = first_fault(error, "data")
    except (InputError, TypeError) as error:
        cause = str(error)
    raise UnreadableError(f"{folder}/{MANIFEST} needs a newer slotrain: {cause}")
