"""Files and generators to batches. Paddle's older readers are in `slotrain.dataset.compat`."""

import importlib
from typing import TYPE_CHECKING, Any

# Imported by its bare name, it would cache kernels that no other process can load.
if __name__ != "slotrain.dataset":
    raise ImportError("import this package as slotrain.dataset")

if TYPE_CHECKING:
    from slotrain.dataset.batch import Batch, Ragged
    from slotrain.dataset.data_generator import MultiSlotDataGenerator
    from slotrain.dataset.datasets import InMemoryDataset, QueueDataset
    from slotrain.dataset.feed_desc import DataFeedDesc
    from slotrain.dataset.loaders import DataLoader, DatasetLoader
    from slotrain.dataset.slots import Slot
    from slotrain.dataset.threads import EOFException

__all__ = [
    "Batch",
    "DataFeedDesc",
    "DataLoader",
    "DatasetLoader",
    "EOFException",
    "InMemoryDataset",
    "MultiSlotDataGenerator",
    "QueueDataset",
    "Ragged",
    "Slot",
]

# Names load on first use: a pipe_command script starts once per file, and needs no compiler.
_MODULES = {
    "Batch": "batch",
    "DataFeedDesc": "feed_desc",
    "DataLoader": "loaders",
    "DatasetLoader": "loaders",
    "EOFException": "threads",
    "InMemoryDataset": "datasets",
    "MultiSlotDataGenerator": "data_generator",
    "QueueDataset": "datasets",
    "Ragged": "batch",
    "Slot": "slots",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
