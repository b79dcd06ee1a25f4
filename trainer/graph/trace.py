"""Run a model function once, on symbols, to get its graph."""

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import slotrain
from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.heads import attach_heads
from slotrain.trainer.graph.inputs import Inputs
from slotrain.trainer.graph.tensor import ModelError, tracing


def trace(model: Callable[..., Any], layout: Layout, arguments: Mapping[str, Any] = {}) -> Graph:
    name = getattr(model, "__name__", repr(model))
    with tracing() as graph:
        inputs = Inputs(layout)
        try:
            attach_heads(graph, inputs, model(inputs, **arguments))
        except Exception as error:
            raise ModelError(explain(error, f"the model {name}")) from error
    return graph


def explain(error: Exception, otherwise: str) -> str:
    """An error's message, behind the last line of the user's own code that led to it."""
    cause = str(error) if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
    ours = str(Path(slotrain.__file__).parent)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (
            not frame.filename.startswith((ours, "<frozen"))
            and "site-packages" not in frame.filename
        ):
            return f"{frame.filename}, line {frame.lineno}: {cause}\n    {frame.line}"
    return f"{otherwise}: {cause}"
