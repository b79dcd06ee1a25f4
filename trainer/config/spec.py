"""Every key of a job file, with its default."""

import math
from datetime import UTC
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    ConfigDict,
    Field,
    NaiveDatetime,
    create_model,
    field_validator,
    model_validator,
)

from slotrain._settings import Settings
from slotrain.dataset.formats import format_class
from slotrain.dataset.slots import Slot
from slotrain.dataset.spec import DataSpec, Split
from slotrain.pserver.config import TableSettings, Tls
from slotrain.pserver.kernels.optimizers import RowOptimizerConfig
from slotrain.pserver.snapshots.files import DELTAS_MAX
from slotrain.trainer.network.optimizer import Optimizer, Schedule

PROCESSES_MAX = 256
BATCH_ROWS_MAX = 2**20

Text: TypeAlias = Annotated[str, Field(min_length=1)]
Paths: TypeAlias = Text | Annotated[list[Text], Field(min_length=1)]
Count: TypeAlias = Annotated[int, Field(ge=1, lt=2**31)]
Rate: TypeAlias = Annotated[float, Field(gt=0, le=1)]
Auc: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Processes: TypeAlias = Annotated[int, Field(ge=1, le=PROCESSES_MAX)]
Port: TypeAlias = Annotated[int, Field(ge=1, lt=2**16)]
AtRank: TypeAlias = Annotated[str, Field(pattern=r"^(ndcg|recall)@[1-9][0-9]{0,9}$")]
Timeout: TypeAlias = Annotated[float, Field(ge=1, le=1e6)]


class TimeSplit(Settings):
    model_config = ConfigDict(serialize_by_alias=True)

    column: Text = Field(description="The slot or column that holds each row's time.")
    start: float | NaiveDatetime = Field(
        alias="from", description="A number, or a time such as `2024-03-16 12:00`."
    )

    def side(self, later: bool) -> Split:
        if isinstance(self.start, float):
            return Split(self.column, self.start, False, later)
        return Split(self.column, self.start.replace(tzinfo=UTC).timestamp(), True, later)


class Data(DataSpec):
    train: Paths = Field(description="Files, folders, globs or URLs.")
    valid: Annotated[float, Field(gt=0, lt=1)] | Paths | TimeSplit | None = Field(
        default=None,
        description="Data paths, the share of `train`'s rows to hold out, or `{column, from}` to"
        " hold out those from a time on.",
    )
    hold_out: Literal["last", "random"] = Field(
        default="last", description="Which rows a share in `valid` takes."
    )
    dataset: Literal["in_memory", "queue"] = Field(
        default="in_memory", description="Parse once into memory, or stream in every epoch."
    )
    shuffle: bool = Field(
        default=True, description="Whether each epoch takes the rows in a new order."
    )
    max_bad_lines: int = Field(default=0, ge=0, description="How many lines may be set aside.")
    sample_negatives: Rate = Field(
        default=1.0, description="The share of negative rows to train on."
    )
    negative_rate: Rate = Field(
        default=1.0, description="The share of negatives that the files kept."
    )

    @property
    def spec(self) -> DataSpec:
        settings = {name: getattr(self, name) for name in DataSpec.model_fields}
        if (
            isinstance(self.valid, TimeSplit)
            and format_class(self.format).has_names
            and self.header
        ):
            # So that no message calls the column undeclared.
            time = Slot(self.valid.column, "skip")
            if not any(time.name in (slot.name, slot.column) for slot in self.all_slots):
                settings["slots"] = (*self.slots, time)
        return DataSpec(**settings)

    @property
    def holds_out(self) -> bool:
        """Whether the validation rows are some of `train`'s."""
        return isinstance(self.valid, float | TimeSplit)

    def side(self, later: bool) -> Split | None:
        return self.valid.side(later) if isinstance(self.valid, TimeSplit) else None

    @model_validator(mode="after")
    def _thins_clicks(self) -> Self:
        if self.sample_negatives * self.negative_rate < 1:
            labels = self.layout.labels
            if not labels or labels[0].classes or labels[0].continuous:
                raise ValueError("sample_negatives and negative_rate need a first label of 0 or 1")
        return self


class Model(Settings):
    """Every key but `name` is an argument of the model's function."""

    model_config = ConfigDict(extra="allow")

    name: Text = Field(default="dnn", description="A built-in model, or `path/file.py:function`.")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class EarlyStopping(Settings):
    patience: Count = Field(
        default=1, description="Stop after this many evaluations with no new best."
    )
    metric: Literal["auc", "gauc", "logloss", "accuracy", "rmse"] | AtRank = Field(
        default="auc",
        description="The first label's measure on the validation data, or one such as `ndcg@10`.",
    )

    @field_validator("metric", mode="wrap")
    @classmethod
    def _in_words(cls, given: Any, check: Any) -> Any:
        """A pattern would make a poor message."""
        try:
            return check(given)
        except ValueError:
            raise ValueError(
                "should be auc, gauc, logloss, accuracy, rmse, or one such as ndcg@10 or recall@10"
            ) from None


class Train(Settings):
    epochs: Count = Field(default=1, description="Passes over the training data.")
    batch_size: int = Field(
        default=512, ge=1, le=BATCH_ROWS_MAX, description="The rows of one step, over all workers."
    )
    max_steps: int | None = Field(default=None, ge=0, description="Stop after this many steps.")
    workers: Literal["auto"] | Processes = Field(
        default="auto", description="`auto` is one a core; in sync mode each must get 256 rows."
    )
    mode: Literal["sync", "async"] = Field(
        default="sync", description="Workers split each step, or take whole steps without waiting."
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        default="auto", description="Where workers compute."
    )
    precision: Literal["fp32", "bf16"] = Field(
        default="fp32", description="The precision of matrix products."
    )
    optimizer: Optimizer = Optimizer()
    sparse_optimizer: RowOptimizerConfig = RowOptimizerConfig()
    schedule: Schedule = Schedule()
    early_stopping: EarlyStopping | None = Field(
        default=None,
        description="Stop when validation no longer improves, and keep the best model.",
    )
    init_from: Text | None = Field(default=None, description="A model or checkpoint to go on from.")
    init_only: Literal["tables"] | None = Field(
        default=None, description="Take only this from `init_from`, and start the network afresh."
    )
    dense_sync_steps: Count | None = Field(
        default=None, description="Async: a worker's steps between dense merges."
    )
    dense_merge_scale: Rate | None = Field(
        default=None, description="Async: the share of a dense change to add."
    )
    max_staleness: int = Field(
        default=64, ge=0, le=1_000_000, description="Async: the steps that a worker may run ahead."
    )

    @field_validator("optimizer", "sparse_optimizer", mode="before")
    @classmethod
    def _bare_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_an_origin(self) -> Self:
        if self.init_only and not self.init_from:
            raise ValueError("init_only needs init_from, the model to take the tables from")
        return self


#: A job has one place for the row optimizer of all tables: `train.sparse_optimizer`.
_shared: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in TableSettings.model_fields.items()
    if name not in ("optimizer", "frozen")
}
_SharedTableSettings: Any = create_model("SharedTableSettings", __base__=Settings, **_shared)


class OwnTableSettings(TableSettings):
    init_from: Text | None = Field(
        default=None, description="Parquet files with the table's first rows, by value or key."
    )


class Tables(_SharedTableSettings):  # type: ignore[misc]
    server_memory_gb: float | None = Field(
        default=None,
        gt=0,
        le=2**20,
        description="Memory for one server's tables. Past it rows go to `disk`, or the job stops.",
    )
    disk: Text | None = Field(
        default=None, description="A folder on each server's local disk, for the other rows."
    )
    by_name: dict[str, OwnTableSettings] = Field(
        default={},
        description="Settings that differ, for an embedding or one `EMBEDDING/SLOT` table.",
    )


class Evaluation(Settings):
    every_steps: Count | None = Field(
        default=None, description="Evaluate this often, and after an epoch."
    )
    group_by: Text | None = Field(
        default=None, description="The sparse or id slot that GAUC, NDCG and recall group by."
    )
    at_k: Annotated[list[Count], Field(max_length=8)] = Field(
        default=[10], description="With `group_by`: the ranks at which NDCG and recall are cut."
    )
    tensorboard: bool = Field(default=False, description="Also write the curves for TensorBoard.")


class Checkpointing(Settings):
    every_steps: Count | None = Field(default=None, description="Save at multiples of this step.")
    every_minutes: float | None = Field(default=10.0, gt=0, description="Save after this long.")
    keep: Count = Field(default=2, description="How many stay, besides those that they build on.")
    deltas: bool = Field(default=True, description="Build on the one before, where that pays.")


class Gate(Settings):
    """Bounds on the first label's measures, outside which an update is held back."""

    min_auc: Auc = Field(default=0.5, description="The lowest AUC that passes.")
    max_auc_drop: Auc = Field(
        default=0.05, description="How far AUC may fall from the last accepted partition's."
    )
    min_calibration: float = Field(default=0.5, ge=0, description="Least predicted/actual clicks.")
    max_calibration: float = Field(default=2.0, gt=0, description="Most predicted/actual clicks.")
    rewind: bool = Field(
        default=True, description="Whether a held-back partition is also unlearnt."
    )


class Shrinking(Settings):
    min_shows: float = Field(default=0, ge=0, description="Leave out keys shown less often.")
    dtype: Literal["fp32", "fp16", "int8"] = Field(
        default="fp32", description="How the rows are stored."
    )


class Follow(Settings):
    """`data.train` is then a folder, and each folder in it with a `_SUCCESS` is a partition."""

    poll_seconds: float = Field(default=30.0, gt=0, description="How often to look for partitions.")
    idle_minutes: float | None = Field(
        default=None, ge=0, description="Finish after this long with no new partition."
    )
    full_every: int = Field(
        default=24, ge=1, le=DELTAS_MAX, description="One update in this many is a full model."
    )
    gate: Gate | None = Gate()
    shrink: Shrinking | None = Field(
        default=None, description="Publish models for serving only, as `slotrain shrink` writes."
    )

    @property
    def idle_seconds(self) -> float:
        return math.inf if self.idle_minutes is None else 60 * self.idle_minutes


class Needs(Settings):
    """What Ray reserves for each reader, worker or server."""

    cores: float = Field(default=0, ge=0, le=4096, description="Cores to reserve.")
    memory_gb: float = Field(default=0, ge=0, le=2**20, description="Memory to reserve.")
    gpus: int = Field(default=0, ge=0, le=64, description="GPUs to reserve.")


class Resources(Settings):
    reader: Needs = Needs()
    worker: Needs = Needs()
    server: Needs = Needs()


class Cluster(Settings):
    servers: Processes = Field(default=1, description="Parameter servers.")
    readers: Processes = Field(default=1, description="Processes that parse data.")
    worker_processes: Processes | None = Field(
        default=None,
        description="Processes that share the workers. By default one a node, or one a GPU.",
    )
    address: Text | None = Field(default=None, description="The Ray cluster to run on.")
    resources: Resources = Resources()
    tls: Tls | None = Field(default=None, description="Encrypts the servers' traffic.")
    server_ports: Annotated[list[Port], Field(min_length=2, max_length=2)] | None = Field(
        default=None, description="The first and the last port that servers take. By default any."
    )
    max_restarts: int = Field(default=10, ge=0, description="How many lost processes are replaced.")
    timeout_s: Timeout = Field(
        default=60.0, description="A process that is silent for this long counts as dead."
    )
    start_timeout_s: Timeout = Field(
        default=300.0, description="How long a process may wait for a place on the cluster."
    )

    @model_validator(mode="after")
    def _has_ports_for_all(self) -> Self:
        if self.server_ports and self.server_ports[1] - self.server_ports[0] + 1 < self.servers:
            raise ValueError(
                f"server_ports is a range, [first, last], and needs a port for each of the"
                f" {self.servers} servers, since they may share a node"
            )
        return self


class Job(Settings):
    output: Text = Field(description="The folder or URL that the run writes into.")
    seed: int = Field(default=0, ge=-(2**63), lt=2**63, description="Decides every random draw.")
    data: Data
    model: Model = Model()
    train: Train = Train()
    tables: Tables = Tables()
    eval: Evaluation = Evaluation()
    checkpoint: Checkpointing = Checkpointing()
    cluster: Cluster | None = Field(
        default=None, description="Run on Ray. Without it, in this process."
    )
    follow: Follow | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, given: Any) -> Any:
        """A heading whose keys are all commented out reads as null."""
        sections = ("model", "train", "tables", "eval")
        if not isinstance(given, dict):
            return given
        return {
            key: value for key, value in given.items() if value is not None or key not in sections
        }

    @model_validator(mode="after")
    def _has_data_to_evaluate(self) -> Self:
        if self.data.valid is None and (self.train.early_stopping or self.eval.every_steps):
            raise ValueError("train.early_stopping and eval.every_steps need data.valid")
        stopping = self.train.early_stopping
        metric, _, k = stopping.metric.partition("@") if stopping else ("", "", "")
        if (k or metric == "gauc") and not self.eval.group_by:
            raise ValueError(f"early stopping by {metric} needs eval.group_by")
        if k and int(k) not in self.eval.at_k:
            raise ValueError(f"early stopping by {metric}@{k} needs {k} in eval.at_k")
        return self

    @model_validator(mode="after")
    def _has_workers_to_share(self) -> Self:
        processes, workers = self.cluster and self.cluster.worker_processes, self.train.workers
        if processes and workers != "auto" and processes > workers:
            raise ValueError(
                f"cluster.worker_processes is {processes}, and train.workers is only {workers}"
            )
        return self

    @model_validator(mode="after")
    def _can_follow(self) -> Self:
        if self.follow and not isinstance(self.data.train, str):
            raise ValueError("follow watches one folder, so data.train cannot be a list")
        if self.follow and (self.data.holds_out or self.train.early_stopping):
            raise ValueError("follow cannot hold out rows by a share or a time, or stop early")
        return self

    def to_json(self) -> dict[str, Any]:
        """Every key with its value, as a job file would hold it."""
        content = self.model_dump(mode="json")
        content["data"]["slots"] = self.data.model_dump(mode="json", exclude_defaults=True)["slots"]
        content["tables"]["by_name"] = {
            name: settings.model_dump(mode="json", exclude_unset=True)
            for name, settings in self.tables.by_name.items()
        }
        return content
