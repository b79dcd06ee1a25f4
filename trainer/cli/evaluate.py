import json
from typing import Annotated

import typer

from slotrain.trainer.cli import options, terminal


def evaluate(
    model: options.Model,
    files: options.Files,
    as_json: Annotated[bool, typer.Option("--json", help="Print the measures as JSON.")] = False,
    max_bad_lines: options.MaxBadLines = 0,
    pipe_command: options.PipeCommand = None,
) -> None:
    """Measure a saved model on labelled files."""
    from slotrain.trainer.inference import Inference

    with terminal.noting_compilation():
        report = Inference(model, files, max_bad_lines, pipe_command).evaluate()
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(terminal.printable("\n".join(terminal.evaluation_lines("evaluation", report))))
