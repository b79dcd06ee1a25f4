"""`train.init_from`: the model that a run goes on from."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from slotrain._storage import Folder
from slotrain.dataset.api.datasets import Dataset
from slotrain.dataset.spec import DataSpec
from slotrain.errors import InputError
from slotrain.pserver.config import FROZEN
from slotrain.pserver.parameters import Parameters
from slotrain.pserver.snapshots.loading import Loaded
from slotrain.pserver.snapshots.manifest import MANIFEST, Manifest
from slotrain.pserver.store import Pull
from slotrain.trainer.config.spec import Job
from slotrain.trainer.cpu.staging import StagedBatch
from slotrain.trainer.job.first_rows import first_batches
from slotrain.trainer.job.handover import find_handover, real_place
from slotrain.trainer.job.inheritance import ONLY_TABLES, Inheritance, warn_of
from slotrain.trainer.network import saved
from slotrain.trainer.network.network import DenseState

log = logging.getLogger(__name__)

_NAMES_SHOWN = 3


class Taken(NamedTuple):
    #: Today's tables that get rows.
    tables: set[str]
    #: Those that are passed over on purpose.
    without: set[str]
    dense: DenseState
    #: Whether its scores mean anything before the first step.
    is_trained: bool
    #: The record that a follow job's gate compares its first partition with.
    accepted: dict[str, Any]


NOTHING = Taken(set(), set(), DenseState({}), False, {})


class Origin:
    def __init__(self, job: Job) -> None:
        assert job.train.init_from
        folder = Folder(os.path.expanduser(job.train.init_from))
        output = Folder(os.path.expanduser(job.output))
        if f"{real_place(folder)}/".startswith(f"{real_place(output)}/"):
            raise InputError(
                f"train.init_from: {folder} is inside output, which this run replaces;"
                " give the new run an output of its own"
            )
        self._only_tables = job.train.init_only == "tables"
        self._model: saved.SavedModel | None = None
        with _naming_the_key():
            self._handover = find_handover(folder) if job.follow else None
            folder = self._handover.model if self._handover else folder
            self._tables = folder if folder.has(MANIFEST) else folder.follow(saved.TABLES)
            # A snapshot, or an import from Paddle, has tables alone.
            if folder.has(saved.DENSE) or not self._tables.has(MANIFEST):
                self._model = saved.SavedModel(folder)
                folder, self._tables = self._model.folder, self._model.tables
            manifest = Manifest.read(self._tables)
            manifest.refuse_shrunk(folder)
        self._folder, self._saved = folder, {table.name: table for table in manifest.tables}
        self.checksum: str = (self._model or manifest).checksum
        steps = self._model.steps if self._model else 0
        #: Where the schedule goes on. A new network needs its warm-up.
        self.steps = 0 if self._only_tables else steps
        earlier = self._model.description.lineage if self._model else []
        #: By table, the checksum of the vectors that its job named.
        self._vectors = {one["table"]: one["checksum"] for one in earlier if "table" in one}
        own = {"path": str(folder), "steps": steps, "checksum": self.checksum}
        self.lineage: list[dict[str, Any]] = [
            *(one for one in earlier if "table" not in one),
            own | (self._handover.lineage if self._handover else {}),
        ]
        #: The tables that start from files of vectors.
        self._replaced: list[str] = []
        self._taken: Taken | None = None
        self._reported = False

    @property
    def data(self) -> DataSpec | None:
        """With the slots whose fitted transforms give a meaning to what is taken."""
        spec = self._model.description.data if self._model else None
        if spec and self._only_tables:
            return spec.model_copy(update={"slots": tuple(s for s in spec.slots if s.makes_key)})
        return spec

    def give_way(self, table: str, checksum: str, frozen: bool) -> None:
        """Before `meet`: leave a table to a file of vectors, unless its rows here began as those.

        A job that runs day after day keeps naming its file, and must keep what it has learnt.
        """
        is_frozen = table in self._saved and self._saved[table].optimizer == FROZEN
        if self._vectors.get(table) != checksum or (frozen and not is_frozen):
            self._replaced.append(table)

    def meet(self, today: saved.Description) -> Taken:
        """Say what today's job can take over, or refuse it. Only the first call does the work."""
        if self._taken is None:
            with _naming_the_key():
                self._taken = self._take(today)
        return self._taken

    def _take(self, today: saved.Description) -> Taken:
        resized, model, inheritance = self._resized(today), self._model, None
        if model:
            state = None if self._only_tables else model.dense_state()
            inheritance = Inheritance(model.description, today, state)
        replaced = [name for name in self._replaced if name in self._saved]
        changes = {
            "tables with a number for each output, which start empty": resized,
            "tables that start from their own init_from, and not from that model": replaced,
        }
        warn_of(changes)
        without = {*resized, *self._replaced, *(inheritance.emptied if inheritance else ())}
        names = {table.name for table in today.graph.tables} - without
        tables = {name for name, table in self._saved.items() if name in names and table.keys}
        if self._only_tables and not tables and not replaced:
            raise InputError(
                f"no table in {self._tables} fits one of this job's in name and width; its first"
                f" are {', '.join(list(self._saved)[:_NAMES_SHOWN])}"
            )
        if inheritance is None:
            return NOTHING._replace(tables=tables, without=without)
        is_alike = inheritance.keeps_scores and not replaced
        last = self._handover.last_published if self._handover and is_alike else {}
        # `data.valid` may be other rows now, so only the measures on partitions compare.
        accepted = {"before": last.get("before")}
        return Taken(tables, without, inheritance.dense, inheritance.keeps_network, accepted)

    def _resized(self, today: saved.Description) -> list[str]:
        """The tables whose width follows the labels, as those of `nn.linear` do."""
        graph, resized = today.graph, []
        outputs = sum(math.prod(graph.nodes[node].shape) for node in graph.logits.values())
        for table in graph.tables:
            width = self._saved.get(table.name, table).width
            if width == table.width or table.name in self._replaced:
                continue
            if not (self._only_tables and table.width == outputs):
                raise InputError(
                    f"table {table.name} has width {width} in {self._tables}, but {table.width}"
                    " here; keep that model's "
                    + (
                        f"labels. Otherwise {ONLY_TABLES}"
                        if table.width == outputs
                        else "embedding_dim"
                    )
                )
            resized.append(table.name)
        return resized

    def load(
        self, today: saved.Description, parameters: Parameters, dataset: Dataset | None
    ) -> DenseState:
        """Fill the tables, and return as much of the dense state as the origin has."""
        taken = self.meet(today)
        with _naming_the_key():
            loaded = parameters.load(self._tables, without=taken.without)
        if not self._reported:
            frozen = {table.name for table in parameters.config.tables if table.settings.frozen}
            self._report(loaded, taken.without, frozen)
            if dataset and (loaded.keys or not taken.without):
                self._check_keys(today, parameters, dataset)
            self._reported = True
        return taken.dense

    def _report(self, loaded: Loaded, without: set[str], frozen: set[str]) -> None:
        keys, tables = sum(loaded.keys.values()), len(loaded.keys)
        log.info("loaded %s keys in %d tables from %s", f"{keys:,}", tables, self._folder)
        if self._model is None and not self._only_tables:
            log.warning("%s has no dense weights, so they start fresh", self._folder)
        fresh = [name for name in loaded.fresh_optimizer if name not in frozen]
        changes = {
            "new tables, which start empty": [name for name in loaded.new if name not in without],
            "dropped tables": loaded.dropped,
            "tables whose optimizer starts afresh": fresh,
        }
        warn_of(changes)

    def _check_keys(
        self, today: saved.Description, parameters: Parameters, dataset: Dataset
    ) -> None:
        """A warm start that finds no key is a cold one, and most likely a mistake."""
        stage, store = StagedBatch(today.graph, today.data.layout), parameters.connect()
        keys = missing = 0
        with contextlib.closing(store), contextlib.closing(first_batches(dataset)) as batches:
            for batch in batches:
                stage.load(batch)
                pull = Pull(stage.keys, stage.rows, training=False)
                missing += store.exchange(None, pull).wait().missing
                keys += len(stage.keys.values)
        if keys and missing == keys:
            raise InputError(
                f"train.init_from: none of the keys in this job's first batches is in"
                f" {self._folder}; check that the slots have the same names and values"
            )
        if keys:
            log.info(
                "%.1f%% of the keys in the first batches were found", 100 * (1 - missing / keys)
            )


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"train.init_from: {error}") from None
