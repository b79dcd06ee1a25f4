from importlib.util import find_spec
from typing import Annotated

import typer

from slotrain.errors import SlotrainError
from slotrain.trainer.cli import options, terminal


def export(
    model: options.Model,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")
    ],
    fetch: options.Fetch = None,
) -> None:
    """Write a model as ONNX and Parquet, for serving without slotrain."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise SlotrainError("export needs: pip install 'slotrain[onnx]'")
    from slotrain.trainer.export.folder import export_model

    with terminal.noting_compilation():
        difference = export_model(model, output, fetch)
    results = "outputs" if fetch else "scores"
    terminal.say(f"wrote {output}; its {results} are within {difference:.1e} of the trainer's")
