"""Training from Python, one step at a time, with the workers and the tables that jobs use."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32
from slotrain._settings import Checked, validated
from slotrain._storage import Folder
from slotrain.dataset.api.dataset_loader import DatasetLoader
from slotrain.dataset.api.datasets import Dataset
from slotrain.dataset.api.devices import gpu_of
from slotrain.dataset.api.loader import Loader, Places, places_of
from slotrain.dataset.api.settings import slots_of
from slotrain.dataset.batch import Batch, concatenate
from slotrain.dataset.epoch.split import Step
from slotrain.dataset.position import Position
from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError, suggest
from slotrain.pserver import TOKEN_VARIABLE
from slotrain.pserver.config import StoreConfig, TableConfig, TableSettings, Tls
from slotrain.pserver.faults import OutOfTurnError, UnreachableError
from slotrain.pserver.kernels.optimizers import RowOptimizerConfig
from slotrain.pserver.parameters import Parameters
from slotrain.pserver.snapshots.manifest import Manifest
from slotrain.pserver.store import Keys, Pull, Store
from slotrain.trainer.api.given_rows import GivenRows, Rows, columns_of
from slotrain.trainer.config.model_function import arguments_schema
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.plan import parameter_offsets
from slotrain.trainer.metrics.labels import Report, by_score_name, scores
from slotrain.trainer.metrics.metrics import Measuring, Metrics
from slotrain.trainer.models import built_in
from slotrain.trainer.network.network import Computation
from slotrain.trainer.network.optimizer import Optimizer, Schedule
from slotrain.trainer.network.saved import Description, SavedModel, begin_model
from slotrain.trainer.network.training import Training
from slotrain.trainer.nn.trace import trace
from slotrain.trainer.ops.key_groups import compares_rows
from slotrain.trainer.worker.devices import local_parameters
from slotrain.trainer.worker.process import WorkerProcess
from slotrain.trainer.worker.replica import Recipe
from slotrain.trainer.worker.worker import Worker

log = logging.getLogger(__name__)

#: A section of a job file, or just its `name`.
Section: TypeAlias = Mapping[str, Any] | str


class Trainer:
    """Trains in this process. Each place has a thread, and together they make one sync step.

    `model` is a model function or a built-in model's name, and `arguments` go to it. `slots` are
    the slots of the batches, or a dataset or a loader that has them. With `servers`, the addresses
    of `slotrain pserver` processes, those hold the tables.
    """

    def __init__(
        self,
        model: Callable[..., Any] | str,
        slots: Sequence[Slot] | Dataset | Loader,
        optimizer: Section = "adam",
        places: Places = "cpu",
        *,
        arguments: Mapping[str, Any] | None = None,
        sparse_optimizer: Section = "rowwise_adagrad",
        schedule: Mapping[str, Any] | None = None,
        seed: int = 0,
        servers: Sequence[str] | None = None,
        tls: Tls | None = None,
    ) -> None:
        if isinstance(slots, Dataset | Loader):
            layout = slots.layout
        else:
            layout = Layout([s for slot in slots_of("slots", slots) for s in expand(slot)])
        data = dict(slots.spec) if isinstance(slots, Dataset) else {"slots": layout.slots}
        function = built_in(model) if isinstance(model, str) else model
        if isinstance(model, str):
            checked = _settings(arguments_schema(function), "arguments", arguments or {})
            arguments = checked.model_dump(by_alias=True)
        graph = trace(function, layout, arguments or {})
        name = {"name": getattr(function, "__name__", "")}
        described = Description(DataSpec.model_construct(), graph, name, {}, None)
        training = _changed(Training(), graph, optimizer, sparse_optimizer, schedule, seed)
        self._start(described, layout, data, training, places, servers, tls)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        optimizer: Section | None = None,
        places: Places | None = None,
        *,
        sparse_optimizer: Section | None = None,
        schedule: Mapping[str, Any] | None = None,
        seed: int | None = None,
        servers: Sequence[str] | None = None,
        tls: Tls | None = None,
    ) -> Self:
        """Go on from what `save` wrote, or from a job's model, checkpoint or output.

        A setting that is not given stays as it was in training.
        """
        saved = SavedModel(folder)
        described, dense = saved.description, saved.dense_state()
        before = _training_of(saved)
        training = _changed(before, described.graph, optimizer, sparse_optimizer, schedule, seed)
        data = dict(described.data) if before.has_format else {"slots": described.data.slots}
        places = ["cpu"] * before.places if places is None else places
        self = cls.__new__(cls)
        self._start(described, described.data.layout, data, training, places, servers, tls)
        try:
            if fresh := self._tables.load(saved.tables).fresh_optimizer:
                log.warning("tables whose optimizer starts afresh: %s", ", ".join(fresh))
            self._process.restore(dense)
            self._steps = saved.steps
            self._tables.start_at(self._generation, self._steps)
        except BaseException:
            self.close()
            raise
        return self

    def _start(
        self,
        described: Description,
        layout: Layout,
        data: Mapping[str, Any],
        training: Training,
        places: Places,
        servers: Sequence[str] | None,
        tls: Tls | None,
    ) -> None:
        """`data` counts, and not the description's, which only `save` can complete."""
        self._described, self._layout, self._training = described, layout, training
        self._places, self._graph = places_of(places), (graph := described.graph)
        self._scored = by_score_name(layout.labels, graph.logits)
        if len(self._places) > 1 and (loss := compares_rows(graph)):
            log.warning("%s compares only each place's part of a step; one place sees all", loss)
        gpus = enumerate(map(gpu_of, self._places))
        recipe = Recipe(
            graph,
            layout.slots,
            training.seed,
            training.optimizer,
            training.schedule,
            logit_shifts=described.logit_shifts,
            gpus={index: gpu for index, gpu in gpus if gpu is not None},
        )
        tables = tuple(
            TableConfig(name=table.name, width=table.width, settings=training.tables[table.name])
            for table in graph.tables
        )
        count, dense_size = len(self._places), parameter_offsets(graph, trained=True)[1]
        config = StoreConfig(
            tables=tables, seed=training.seed, workers=count, dense_size=dense_size
        )
        local = servers is None and tls is None
        self._tables = (
            local_parameters(recipe, config) if local else _on_servers(config, servers, tls)
        )
        self._clear_servers = weakref.finalize(self, _clear, None if local else self._tables)
        self._generation, self._steps, self._disturbed = 0, 0, False
        self._process = WorkerProcess()
        self._process.join(recipe, range(count), lambda: self._tables)
        store = self._workers[0].stores.scoring
        self._given = GivenRows(layout, data, functools.partial(_has_row, graph, store))

    @property
    def steps(self) -> int:
        """How many steps it has trained."""
        return self._steps

    def step(self, rows: Rows, fetch: Sequence[str] = ()) -> dict[str, Any]:
        """Train one step. Returns its `loss` and the fetched tensors, from before the update."""
        batches = self._given.batches(rows, labelled=True)
        names, total = self._fetchable(fetch), sum(batch.rows for batch in batches)
        if not total:
            raise InputError("a step needs at least one row")
        if len(batches) != len(self._workers):
            whole, cuts = concatenate(batches), np.linspace(0, total, len(self._workers) + 1)
            batches = [whole.slice(*cut) for cut in itertools.pairwise(map(int, cuts))]
        self._train(batches, total)
        if self._given.were_raw:
            self._given.data.setdefault("format", "parquet")
        parts = [
            (worker.replica.training, batch.rows / total)
            for worker, batch in zip(self._workers, batches, strict=True)
            if batch.rows
        ]
        loss = sum(computed.loss() * share for computed, share in parts)
        return {"loss": loss} | {name: self._fetch(name, parts) for name in names}

    def infer(self, rows: Rows, fetch: Sequence[str] = ()) -> dict[str, Any]:
        """The scores and the fetched tensors, with no dropout and no update. Needs no labels."""
        names, scorer = self._fetchable(fetch), self._workers[0].scorer
        scorer.logits(concatenate(self._given.batches(rows, labelled=False)))
        return {name: self._fetch(name, [(scorer.forward, 1)]) for name in [*self._scored, *names]}

    def train_from_dataset(self, dataset: Dataset) -> Report:
        """Train one pass over every row. Returns its measures, each taken before its update."""
        for worker in self._workers:
            worker.take_progress()
        for step in DatasetLoader(dataset, self._places, drop_last=False):
            self.step(step)
        parts = (worker.take_progress().metrics for worker in self._workers)
        return functools.reduce(Metrics.merge, parts).report()

    def infer_from_dataset(self, dataset: Dataset, group_by: str | None = None) -> Report:
        """Measure the model on every row, and change nothing. `group_by` adds GAUC."""
        measuring = Measuring.of(self._layout, self._graph.logits, group_by=group_by)
        steps = DatasetLoader(dataset, self._places, drop_last=False)
        batches = (batch for step in steps for batch in self._given.batches(step, labelled=True))
        return self._workers[0].scorer.measure(batches, measuring).report()

    def get_parameters(self) -> dict[str, F32]:
        """A copy of the dense parameters, by name."""
        return self._workers[0].replica.dense_state().parameters

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Replace some of the dense parameters."""
        arrays = {name: np.asarray(value, np.float32) for name, value in values.items()}
        for worker in self._workers:
            worker.replica.network.assign(arrays)

    def save(self, folder: str | os.PathLike[str], **data: Any) -> None:
        """Write the model into a new folder, as a job would.

        `data` are a job's keys for the files that it will score, such as `format="csv"`. They
        default to the dataset's, if the trainer was built from one.
        """
        given = self._given.data | data
        spec, target = _settings(DataSpec, "data", given), Folder(folder)
        if columns_of(spec.layout) != columns_of(self._layout):
            raise InputError("data.slots: they must be the slots that the model was trained on")
        if target.files():
            raise InputError(f"{target} already holds files; choose a new folder")
        training = self._training.model_copy(
            update={"places": len(self._places), "has_format": given.keys() != {"slots"}}
        )
        description = dataclasses.replace(self._described, data=spec, training=training.to_json())
        dense = self._workers[0].replica.dense_state()
        begin_model(target, description, self._steps, dense, self._tables).finish()

    def close(self) -> None:
        """Drop the tables, on servers too, which can then serve another trainer."""
        self._clear_servers()
        self._process.close()

    @property
    def _workers(self) -> list[Worker]:
        if not self._process.workers:
            raise InputError("the trainer has been closed")
        return self._process.workers

    def _train(self, batches: Sequence[Batch], total: int) -> None:
        def train(worker: Worker) -> None:
            first_row = sum(batch.rows for batch in batches[: worker.index])
            step = Step(self._steps, batches[worker.index], total, first_row, Position())
            worker.train([step], self._generation)

        # A notebook goes on after an error or an interrupt, so the places must agree again.
        if self._disturbed:
            self._generation += 1
            self._tables.start_at(self._generation, self._steps)
            self._process.restore(self._workers[0].replica.dense_state())
        self._disturbed = True
        self._process.each(train)
        self._steps, self._disturbed = self._steps + 1, False

    def _fetchable(self, fetch: Sequence[str]) -> list[str]:
        names, known = [fetch] if isinstance(fetch, str) else fetch, [*self._graph.names]
        for name in names:
            if name not in (*known, *self._scored, "loss"):
                remedy = suggest(str(name), [*known, *self._scored])
                raise InputError(f"no tensor is named {name} by .named(); {remedy}")
        return [name for name in names if name != "loss" or name in known]

    def _fetch(self, name: str, parts: Sequence[tuple[Computation, float]]) -> NDArray[Any]:
        """The places' rows in order, or the mean by rows of a tensor that has none."""
        if name not in self._graph.names:
            label = self._scored[name]
            logits = np.concatenate([one.logits()[label.name] for one, _ in parts])
            shift = np.float32(self._described.logit_shifts.get(label.name, 0))
            values = scores(label, logits + shift)
            return values if label.classes else values[:, 0]
        node = self._graph.names[name]
        if self._graph.nodes[node].per_row:
            return np.concatenate([computed.value(node) for computed, _ in parts])
        return np.asarray(sum(computed.value(node) * share for computed, share in parts))


def _training_of(saved: SavedModel) -> Training:
    if (record := saved.description.training) is None:
        log.warning(
            "%s does not record its settings, so those not given are defaults", saved.folder
        )
        tables = Manifest.read(saved.tables).tables
        record = {"tables": {own.name: {"optimizer": {"name": own.optimizer}} for own in tables}}
    return validated(Training, record, f"{saved.folder}: training")


def _changed(
    training: Training,
    graph: Graph,
    optimizer: Section | None,
    sparse_optimizer: Section | None,
    schedule: Mapping[str, Any] | None,
    seed: int | None,
) -> Training:
    """With the settings that are given, and with settings for every table."""
    changes: dict[str, Any] = {} if seed is None else {"seed": seed}
    if optimizer is not None:
        changes["optimizer"] = _settings(Optimizer, "optimizer", optimizer)
    if schedule is not None:
        changes["schedule"] = _settings(Schedule, "schedule", schedule)
    rows = {}
    if sparse_optimizer is not None:
        rows["optimizer"] = _settings(RowOptimizerConfig, "sparse_optimizer", sparse_optimizer)
    changes["tables"] = {
        table.name: training.tables.get(table.name, TableSettings()).model_copy(update=rows)
        for table in graph.tables
    }
    return validated(Training, dict(training) | changes)


def _has_row(graph: Graph, store: Store, slot: Slot, key: int) -> bool:
    """The tables of one key space have the same keys, so the first stands for all."""
    spaces = [table.key_space for table in graph.tables]
    if (space := slot.table or slot.name) not in spaces:
        return False
    number = spaces.index(space)
    starts = (np.arange(len(spaces) + 1) > number).astype(np.int64)
    row = np.empty(graph.tables[number].width, np.float32)
    pull = Pull(Keys(np.array([key], np.uint64), starts), row, training=False)
    return not store.exchange(None, pull).wait().missing


def _on_servers(config: StoreConfig, servers: Any, tls: Tls | None) -> Parameters:
    from slotrain.pserver.rpc.client import RemoteParameters

    if not isinstance(servers, list | tuple) or not all(isinstance(one, str) for one in servers):
        raise InputError(f'servers must be a list such as ["host:7370"], not {servers!r}')
    tls = None if tls is None else validated(Tls, tls, "tls")
    own = config.model_copy(update={"owner": secrets.token_hex(8)})
    try:
        return RemoteParameters(own, servers, os.environ.get(TOKEN_VARIABLE), tls)
    except OutOfTurnError as taken:
        server = str(taken).partition(": ")[0]
        raise InputError(
            f"servers: {server} holds the keys of another trainer; close that one, or restart it"
        ) from None


def _clear(tables: Parameters | None) -> None:
    # Servers that are gone, or that a later trainer has taken, hold nothing of ours.
    with contextlib.suppress(OutOfTurnError, UnreachableError):
        if tables:
            tables.clear()


def _settings(kind: type[Checked], argument: str, given: Section) -> Checked:
    return validated(kind, {"name": given} if isinstance(given, str) else given, argument)
