"""How a saved model was being trained, which `Trainer.load` goes on with."""

from typing import Any

from slotrain._settings import Settings
from slotrain.pserver.config import TableSettings
from slotrain.trainer.network.optimizer import Optimizer, Schedule


class Training(Settings):
    seed: int = 0
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    #: By table.
    tables: dict[str, TableSettings] = {}  # noqa: RUF012
    #: A `Trainer`'s, which decide the rounding.
    places: int = 1
    #: False for a `Trainer` that was never told of any files.
    has_format: bool = True

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
