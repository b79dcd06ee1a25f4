"""The settings of tables and of the store that holds them."""

from collections import Counter
from typing import Literal, Self

import pydantic
from pydantic import Field

from slotrain._settings import Settings
from slotrain.pserver.kernels.optimizers import HUGE, RowOptimizerConfig

WORKERS_MAX = TABLES_MAX = 4096
TABLE_NAME_MAX = 1000
DENSE_MAX = 2**31 - 1
TIMEOUT_S_MAX = 1e6
FROZEN = "frozen"


class TableSettings(Settings):
    """What a job may set for a table. Decay and eviction happen in sweeps, at fixed steps."""

    optimizer: RowOptimizerConfig = RowOptimizerConfig()
    init_range: float = Field(
        default=0.01,
        ge=0,
        le=HUGE,
        description="First values are uniform within plus or minus this.",
    )
    admit_after: int = Field(
        default=1, ge=1, le=1_000_000, description="The sighting at which a key gets its row."
    )
    sweep_every_steps: int = Field(
        default=1000, ge=1, lt=2**31, description="Steps between sweeps."
    )
    decay: float = Field(
        default=1.0, gt=0, le=1, description="Each sweep multiplies the counts by this."
    )
    max_unseen_steps: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description="A sweep evicts keys unseen for more steps than this.",
    )
    min_score: float = Field(
        default=0.0, ge=0, le=HUGE, description="A sweep evicts rows whose score is under this."
    )
    click_weight: float = Field(
        default=9.0, ge=0, le=1e6, description="A row's score is shows + click_weight * clicks."
    )
    max_keys: int | None = Field(
        default=None,
        ge=1,
        lt=2**62,
        description="A sweep keeps this many rows, those of highest score.",
    )
    precision: Literal["fp32", "fp16"] = Field(
        default="fp32", description="How weights and their optimizer state are stored."
    )
    frozen: bool = Field(
        default=False, description="Keep the loaded rows as they are, and add or evict none."
    )

    @property
    def evicts(self) -> bool:
        return not self.frozen and bool(self.max_unseen_steps or self.min_score or self.max_keys)

    @property
    def optimizer_name(self) -> str:
        """As a snapshot records it."""
        return FROZEN if self.frozen else str(self.optimizer.name)


class TableConfig(Settings):
    name: str = Field(min_length=1, max_length=TABLE_NAME_MAX)
    width: int = Field(ge=1, le=4096)
    settings: TableSettings = TableSettings()


class Tls(Settings):
    """Paths of PEM files. Servers need the certificate and its key; clients need neither."""

    certificate: str | None = Field(default=None, description="The servers' certificate chain.")
    key: str | None = Field(default=None, description="The private key of the certificate.")
    authority: str | None = Field(default=None, description="The certificates that clients trust.")
    server_name: str | None = Field(default=None, description="The name in the certificate.")


class StoreConfig(Settings):
    #: In the order of `Keys`.
    tables: tuple[TableConfig, ...] = Field(max_length=TABLES_MAX)
    seed: int = 0
    mode: Literal["sync", "async"] = "sync"
    workers: int = Field(default=1, ge=1, le=WORKERS_MAX)
    #: Floats in the dense buffer.
    dense_size: int = Field(default=0, ge=0, lt=DENSE_MAX + 1)
    #: Async mode: how many steps a push may be ahead of the oldest step not yet pushed.
    max_staleness: int = Field(default=64, ge=0, le=1_000_000)
    #: The deadline of every wait and every call.
    timeout_s: float = Field(default=300.0, gt=0, le=TIMEOUT_S_MAX)
    #: The most that one server's tables may take. Never more than 80% of its machine's memory.
    budget_bytes: int | None = Field(default=None, ge=1, lt=2**62)
    #: A folder for the rows that do not fit the budget. Servers use the one they were started with.
    disk: str | None = Field(default=None, min_length=1)
    #: Keeps clients whose settings are otherwise alike from joining each other's store.
    owner: str = Field(default="", max_length=100)

    @property
    def sweep_periods(self) -> set[int]:
        """Of the sweeps that evict, and so must be run."""
        return {one.settings.sweep_every_steps for one in self.tables if one.settings.evicts}

    @pydantic.model_validator(mode="after")
    def _names_differ(self) -> Self:
        for name, count in Counter(table.name for table in self.tables).items():
            if count > 1:
                raise ValueError(f"{count} tables are named {name}")
        return self
