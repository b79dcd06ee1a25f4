from typing import Annotated, Literal

import typer

from slotrain.errors import InputError
from slotrain.trainer.cli import options, terminal


def shrink(
    model: options.Model,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A new or empty folder, or a URL.")
    ],
    min_shows: Annotated[
        float, typer.Option(min=0, metavar="N", help="Leave out keys shown less often.")
    ] = 0,
    dtype: Annotated[
        Literal["fp32", "fp16", "int8"], typer.Option(help="How the rows are stored.")
    ] = "fp32",
    valid: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE...", help="Measure the model on these, before and after."),
    ] = None,
    more_valid: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="FILE")] = None,
) -> None:
    """Write a smaller model for serving only, with no optimizer state."""
    from slotrain._settings import validated
    from slotrain._storage import Folder
    from slotrain._urls import is_url
    from slotrain.pserver.snapshots.manifest import Shrunk
    from slotrain.trainer.serving.shrinking import shrink_model

    # A shell turns `--valid part-*` into one value of the option, and arguments.
    if more_valid and not valid:
        raise InputError(f"shrink takes one model; to measure on {more_valid[0]}, give --valid")
    shrunk = validated(Shrunk, {"min_shows": min_shows, "dtype": dtype})
    with terminal.noting_compilation():
        before, after = shrink_model(model, output, shrunk, [*(valid or ()), *(more_valid or ())])
    lines = [
        f"wrote {Folder(output) if is_url(output) else output}",
        f"keys: {_change(before.keys, after.keys)}",
        f"bytes of the tables' serving files: {_change(before.serving_bytes, after.serving_bytes)}",
    ]
    if before.valid and after.valid:
        lines += terminal.evaluation_lines("before", before.valid)
        lines += terminal.evaluation_lines("after", after.valid)
    terminal.show(lines)


def _change(before: int, after: int) -> str:
    return f"{before:,} before, {after:,} after" + (f" ({after / before:.1%})" if before else "")
