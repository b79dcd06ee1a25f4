from typing import Annotated

import typer

from slotrain.trainer.cli import options, terminal


def predict(
    model: options.Model,
    files: options.Files,
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="OUT", help="The file of scores: .csv, .tsv or .parquet."
        ),
    ],
    max_bad_lines: options.MaxBadLines = 0,
    pipe_command: options.PipeCommand = None,
    fetch: options.Fetch = None,
) -> None:
    """Score files with a saved model: the id slots and a score for each row, in input order."""
    from slotrain.trainer.serving.inference import Inference
    from slotrain.trainer.serving.score_file import write_scores

    with terminal.noting_compilation():
        inference = Inference(model, files, max_bad_lines, pipe_command)
        rows = write_scores(inference.predict(fetch), output, inference.paths)
    terminal.say(f"wrote {rows:,} {'rows' if fetch else 'scores'} to {output}")
