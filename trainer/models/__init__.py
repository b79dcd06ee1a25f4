"""The built-in models. Each is the one function of the file that bears its name."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from slotrain.errors import InputError, suggest

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")


def built_in(name: str) -> Callable[..., Any]:
    if name not in NAMES:
        raise InputError(f"there is no built-in model {name}; {suggest(name.lower(), NAMES)}")
    model: Callable[..., Any] = getattr(importlib.import_module(f"{__name__}.{name}"), name)
    return model
