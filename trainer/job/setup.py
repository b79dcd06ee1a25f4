"""All that follows from a job before any process starts: its chunks, its graph and its tables."""

import dataclasses
import logging
import math
import os
from pathlib import Path
from typing import Any

from slotrain._native.cuda.device import count_gpus
from slotrain._urls import is_url
from slotrain._versions import checksum
from slotrain.dataset.chunks import Chunk, files_of, list_chunks
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.features.side_tables import opened, side_files
from slotrain.dataset.spec import DataSpec
from slotrain.dataset.transforms import fit_transforms
from slotrain.errors import InputError, suggest
from slotrain.pserver.config import TIMEOUT_S_MAX, StoreConfig, TableConfig, TableSettings
from slotrain.trainer.config.model_function import function_of
from slotrain.trainer.config.spec import PROCESSES_MAX, Job, Train
from slotrain.trainer.graph.graph import Table
from slotrain.trainer.graph.plan import parameter_offsets
from slotrain.trainer.job.handover import consumed_in
from slotrain.trainer.job.inheritance import with_fitted_transforms
from slotrain.trainer.job.limits import check_limits
from slotrain.trainer.job.origin import NOTHING, Origin, Taken
from slotrain.trainer.job.partitions import Partitions
from slotrain.trainer.job.pretrained import pretrained_tables
from slotrain.trainer.metrics.metrics import Measuring
from slotrain.trainer.network.saved import Description
from slotrain.trainer.network.training import Training
from slotrain.trainer.nn.trace import trace
from slotrain.trainer.ops.key_counts import KeyCounts
from slotrain.trainer.ops.key_groups import compares_rows
from slotrain.trainer.ops.pairwise_loss import PairwiseLoss
from slotrain.trainer.output.identity import identity_of
from slotrain.trainer.worker.replica import Merging, Recipe

log = logging.getLogger(__name__)

#: With fewer rows than this, a worker's matrix products are too small to pay for the barrier.
WORKER_ROWS = 256
#: In one process nothing can be lost, so a long wait means slow data.
_LOCAL_TIMEOUT_S = 86_400.0


class Setup:
    def __init__(self, job: Job, resumed: DataSpec | None = None) -> None:
        """`resumed` is the data of the run's checkpoint, whose fitted transforms must stay."""
        self.job, data = job, job.data
        _check_device(job)
        _check_output(job)
        self.origin = Origin(job) if job.train.init_from else None
        lineage = self.origin.lineage if self.origin else []
        earlier = resumed or (self.origin.data if self.origin else None)
        spec = with_fitted_transforms(opened(data.spec), earlier, resumes=resumed is not None)
        self.partitions = None
        paths = data.train
        if job.follow:
            self.partitions = Partitions(str(data.train), spec, consumed_in(lineage))
            waits = not resumed or spec.unfitted
            seconds = job.follow.poll_seconds, job.follow.idle_seconds
            paths = self.partitions.first_files(*seconds, bool(spec.unfitted)) if waits else []
        self.train_chunks = self._chunks("train", paths)
        self.valid_chunks = None
        if isinstance(data.valid, str | list):
            self.valid_chunks = self._chunks("valid", data.valid)
        self.spec = fit_transforms(spec.only(data.side(later=False)), self.train_chunks).only(None)
        #: Read now, so that a fault in one shows at once, and the model saves what it learnt from.
        self.side_tables = [(lookup.table, lookup.rows()) for lookup in Plan(self.spec).lookups]
        layout = self.spec.layout
        if not layout.labels:
            raise InputError("data.slots: no slot is of the kind `label`, so nothing can be learnt")
        self._model = function_of(job.model)
        kept = data.sample_negatives * data.negative_rate
        self.graph = trace(self._model, layout, job.model.arguments, kept)
        self._tables = self._table_configs()
        self.pretrained = pretrained_tables(job.tables, self.graph, layout)
        training = Training(
            seed=job.seed,
            optimizer=job.train.optimizer,
            schedule=job.train.schedule,
            tables={table.name: table.settings for table in self._tables},
        )
        self.description = Description(
            self.spec,
            self.graph,
            job.to_json()["model"],
            {layout.labels[0].name: math.log(kept)} if kept < 1 else {},
            job.eval.group_by,
            [*lineage, *(one.lineage for one in self.pretrained)],
            at_k=tuple(job.eval.at_k),
            training=training.to_json(),
        )
        # Held-out rows are as thin as the files. Files of their own are taken to be whole traffic.
        thinned = data.negative_rate if data.holds_out else 1.0
        self.measuring = Measuring.of(
            layout,
            self.graph.logits,
            group_by=job.eval.group_by,
            at_k=job.eval.at_k,
            negative_weight=1 / thinned,
        )
        self.first_step = self.origin.steps if self.origin else 0
        _check_stopping_metric(job, self.measuring)
        groups = [node.op.slot for node in self.graph.nodes if isinstance(node.op, PairwiseLoss)]
        if data.shuffle and groups:
            log.warning(
                "pairwise_loss pairs the rows of one %s only within a step, and data.shuffle parts"
                " them. Unless the groups are few, sort the files by it, with data.shuffle: false",
                groups[0],
            )
        frozen = [table.name for table in self._tables if table.settings.frozen]
        if self.origin:
            for one in self.pretrained:
                self.origin.give_way(one.table, one.vectors.checksum, one.table in frozen)
        if not resumed:
            self._check_rows_of(frozen)
        schedule = job.train.schedule
        if schedule.decay_steps and self.first_step >= schedule.warmup_steps + schedule.decay_steps:
            log.warning(
                "train.schedule: the model has %s steps behind it, so the decay is over and the"
                " rates stay at final_scale",
                f"{self.first_step:,}",
            )

    @property
    def taken(self) -> Taken:
        return self.origin.meet(self.description) if self.origin else NOTHING

    @property
    def earlier_updates(self) -> list[str | None]:
        """The last of each follow job that this one goes on from."""
        return [earlier.get("update") for earlier in self.description.lineage]

    def identity(self) -> dict[str, Any]:
        origin = self.origin.checksum if self.origin else None
        graph, layout = self.graph, self.spec.layout
        if self.description.logit_shifts and len(layout.labels) > 1:
            # Runs of 0.1.0 lack the other labels' weights for thinning, and must still resume.
            graph = trace(self._model, layout, self.job.model.arguments)
        files = {} if self.job.follow else {"data.train": files_of(self.train_chunks)}
        files["data.valid"] = files_of(self.valid_chunks or [])
        if self.spec.join and not self.job.follow:
            files["data.join"] = side_files(self.spec)
        files |= {one.key: one.vectors.files for one in self.pretrained}
        return identity_of(self.job, files, checksum(graph.to_json()), origin)

    def resolved(self, cores: int, workers_before: int | None) -> Job:
        """The job with no `auto` left. For a job on GPUs, `cores` counts those."""
        train = self.job.train
        workers = train.workers
        device = "gpu" if train.device == "gpu" else "cpu"
        if train.device == "auto":
            log.info("train.device is auto, which trains on the CPU")
        loss = compares_rows(self.graph) if train.mode == "sync" else None
        if workers == "auto" and loss:
            workers = workers_before or 1
            log.info("train.workers is auto, which is 1 so that %s sees each step whole", loss)
        elif workers == "auto":
            workers = workers_before or useful_workers(train, cores)
            if device == "gpu":  # the run may have begun on more cores than there are GPUs
                workers = max(1, min(workers, cores))
        if loss and workers > 1:
            log.warning(
                "%s compares only the %s rows that each of the %s workers has of a step. For whole"
                " steps, set train.workers: 1, or train.mode: async",
                loss,
                f"{-(-train.batch_size // workers):,}",
                workers,
            )
            if any(isinstance(node.op, KeyCounts) for node in self.graph.nodes):
                log.warning(
                    "each worker counts its own items for log_q, and a checkpoint keeps worker 0's."
                    " So a run that resumes or recovers is not bit-identical to one that does not"
                )
        chosen: dict[str, Any] = {"workers": workers, "device": device}
        if train.mode == "async":
            # Averaging is best for a few workers. More of them add more, and exchange more often.
            few = workers <= 4
            steps, scale = (12, 1 / workers) if few else (max(1, 16 // workers), 2 / workers)
            chosen["dense_sync_steps"] = train.dense_sync_steps or steps
            chosen["dense_merge_scale"] = train.dense_merge_scale or scale
        return self.job.model_copy(update={"train": train.model_copy(update=chosen)})

    def recipe(self, job: Job) -> Recipe:
        train, description = job.train, self.description
        recipe = Recipe(
            self.graph,
            self.spec.layout.slots,
            job.seed,
            train.optimizer,
            train.schedule,
            logit_shifts=description.logit_shifts,
            first_step=self.first_step,
            precision=train.precision,
        )
        if train.device == "gpu" and train.workers != "auto":
            gpus = {index: index for index in range(train.workers)}
            recipe = dataclasses.replace(recipe, gpus=gpus)
        if train.mode == "async" and train.dense_sync_steps and train.dense_merge_scale:
            merging = Merging(train.dense_sync_steps, train.dense_merge_scale)
            return dataclasses.replace(recipe, merging=merging)
        return recipe

    def store_config(self, job: Job) -> StoreConfig:
        assert job.train.workers != "auto"
        cluster, budget_gb = job.cluster, job.tables.server_memory_gb
        # Workers wait at the barrier while a lost reader's replacement starts and parses.
        timeout_s = cluster.timeout_s + cluster.start_timeout_s if cluster else _LOCAL_TIMEOUT_S
        return StoreConfig(
            tables=self._tables,
            seed=job.seed,
            mode=job.train.mode,
            workers=job.train.workers,
            dense_size=parameter_offsets(self.graph, trained=True)[1],
            max_staleness=job.train.max_staleness,
            timeout_s=min(timeout_s, TIMEOUT_S_MAX),
            budget_bytes=math.ceil(budget_gb * 2**30) if budget_gb else None,
            disk=_disk_folder(job),
        )

    def _check_rows_of(self, frozen: list[str]) -> None:
        filled = self.taken.tables | {one.table for one in self.pretrained}
        for name in frozen:
            if name not in filled:
                raise InputError(
                    f"tables.by_name: {name} is frozen but starts with no rows, so it would always"
                    " read as zeros; give it an init_from, or `frozen: false`"
                )

    def _chunks(self, key: str, paths: str | list[str]) -> list[Chunk]:
        try:
            return list_chunks(self.job.data.spec, paths)
        except InputError as error:
            raise InputError(f"data.{key}: {error}") from None

    def _table_configs(self) -> tuple[TableConfig, ...]:
        tables = self.graph.tables
        check_limits(self.job, self.graph)
        names = dict.fromkeys([*(t.embedding for t in tables), *(t.name for t in tables)])
        for name in self.job.tables.by_name:
            if name not in names:
                remedy = suggest(name, names)
                raise InputError(f"tables.by_name: the model has no table {name}; {remedy}")
        return tuple(
            TableConfig(name=table.name, width=table.width, settings=self._settings_of(table))
            for table in tables
        )

    def _settings_of(self, table: Table) -> TableSettings:
        tables = self.job.tables
        settings = {key: value for key, value in tables if key in TableSettings.model_fields}
        settings["optimizer"] = self.job.train.sparse_optimizer
        for name in table.embedding, table.name:
            if own := tables.by_name.get(name):
                settings |= {key: getattr(own, key) for key in own.model_fields_set}
        settings.pop("init_from", None)
        return TableSettings(**settings)


def useful_workers(train: Train, cores: int) -> int:
    most = train.batch_size // WORKER_ROWS if train.mode == "sync" else cores
    return max(1, min(cores, most, PROCESSES_MAX))


def _disk_folder(job: Job) -> str | None:
    """Absolute, since a server's process may start in another folder."""
    if (folder := job.tables.disk) and is_url(folder):
        raise InputError("tables.disk: give a folder on a local disk, not a URL")
    return folder and os.path.abspath(os.path.expanduser(folder))


def _check_output(job: Job) -> None:
    """Otherwise the run's own files would be data to the command that resumes it."""
    output = Path(os.path.realpath(os.path.expanduser(job.output)))
    places = {"train": None if job.follow else job.data.train, "valid": job.data.valid}
    for key, given in places.items():
        for place in given if isinstance(given, list) else [given]:
            if not isinstance(place, str) or not output.is_relative_to(
                folder := os.path.realpath(os.path.expanduser(place))
            ):
                continue
            if not any(part.startswith(("_", ".")) for part in output.relative_to(folder).parts):
                raise InputError(
                    f"output: {job.output} is inside data.{key}, so the run's files would be"
                    " read as data; choose a folder outside it"
                )


def _check_stopping_metric(job: Job, measuring: Measuring) -> None:
    if job.train.early_stopping and measuring.labels:
        metric, label = job.train.early_stopping.metric, measuring.labels[0]
        fitting = ["accuracy", "logloss"] if label.classes else ["auc", "gauc", "logloss"]
        if not label.classes:
            fitting += [f"{name}@{k}" for k in job.eval.at_k for name in ("ndcg", "recall")]
        if metric not in (fitting := ["rmse"] if label.continuous else fitting):
            raise InputError(
                f"train.early_stopping.metric: {label.name} has no {metric};"
                f" choose from {', '.join(fitting)}"
            )


def _check_device(job: Job) -> None:
    train = job.train
    if train.device == "gpu" and job.cluster is None:
        try:
            gpus = count_gpus()
        except InputError as missing:
            raise InputError(f"train.device: {missing}") from None
        if train.workers != "auto" and train.workers > gpus:
            raise InputError(
                f"train.workers: each worker needs a GPU of its own, and this machine has {gpus};"
                f" set it to {gpus} or to auto"
            )
