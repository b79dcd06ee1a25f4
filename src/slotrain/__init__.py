"""slotrain: a parameter-server trainer for click-through-rate models."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    sys.exit("slotrain does not run on Windows itself; install it on Linux, for example in WSL 2")

from slotrain._memory import explaining_memory
from slotrain.errors import InputError, SlotrainError

if TYPE_CHECKING:
    from slotrain.trainer import nn
    from slotrain.trainer.api.jobs import run_job
    from slotrain.trainer.api.trainer import Trainer
    from slotrain.trainer.serving.predictor import Predictor

__all__ = ["InputError", "Predictor", "SlotrainError", "Trainer", "nn", "run_job"]
__version__: str

#: Imported on first use, so that a data script or a server does not load the trainer.
_HOMES = {
    "Predictor": "slotrain.trainer.serving.predictor",
    "Trainer": "slotrain.trainer.api.trainer",
    "run_job": "slotrain.trainer.api.jobs",
}
_PACKAGES = {
    "dataset": "slotrain.dataset",
    "nn": "slotrain.trainer.nn",
    "pserver": "slotrain.pserver",
    "torch": "slotrain.torch",
}


@explaining_memory()
def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(_PACKAGES[name])
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    # What walks over these, as `help` does, must not need PyTorch.
    return list({*__all__, *_PACKAGES, "__version__"} - {"torch"})
