"""The registry of file formats. A new format is one module here, and one line below."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotrain.dataset.formats.base import Format

#: Each is the name of a module, which is imported on first use, and its class there.
FORMATS = {
    "multislot": "MultiSlot",
    "criteo": "Criteo",
    "csv": "Csv",
    "parquet": "Parquet",
    "slot_value": "SlotValue",
    "value_slot": "ValueSlot",
    "paddle_ctr_svm": "PaddleCtrSvm",
    "paddle_ctr_csv": "PaddleCtrCsv",
}


def format_class(name: str) -> "type[Format]":
    found: type[Format] = getattr(importlib.import_module(f"{__name__}.{name}"), FORMATS[name])
    return found
