import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from slotrain.trainer.cli import options, terminal
from slotrain.trainer.output.printing import table

_HEADINGS = "model", "value", "difference", "95% interval", "verdict"


class CompareCommand(options.Command):
    """`--data` takes every word up to the next option, as a shell's glob gives them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            goes_on = words[-2:-1] == ["--data"] or (words and words[-1].startswith("--data="))
            words += ["--data", word] if goes_on and not word.startswith("-") else [word]
        return super().parse_args(ctx, words)


def compare(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Two or more. The first is the baseline."),
    ],
    data: Annotated[
        list[str], typer.Option(metavar="FILE...", help="Labelled files, folders, globs or URLs.")
    ],
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="SLOT",
            help="The slot or column, such as the user, whose rows are correlated. By default the"
            " models' eval.group_by; '' is none.",
        ),
    ] = None,
    as_json: options.AsJson = False,
    max_bad_lines: options.MaxBadLines = 0,
    pipe_command: options.PipeCommand = None,
) -> None:
    """Score the same rows with several models, and give each difference with a 95% interval."""
    from slotrain.trainer.cli.progress import showing_counts
    from slotrain.trainer.serving.comparison import Comparison

    with terminal.noting_compilation(), showing_counts() as watch:
        report = Comparison(models, data, max_bad_lines, pipe_command).report(group_by, watch)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        terminal.show(_lines(report))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    weighted = f", weighted by {report['weight']}" if report["weight"] else ""
    skipped = f", without {report['skipped']:,} bad lines" if report["skipped"] else ""
    yield f"comparison: {report['rows']:,} rows{weighted}{skipped}"
    for label, measures in report["labels"].items():
        rows = [
            (measure.replace("auc", "AUC"), entry["model"], *_cells(measure, entry))
            for measure, entries in measures.items()
            for entry in entries
        ]
        yield from table((label, *_HEADINGS), rows, to_right=(2, 3))
    yield ""
    if report["group_by"]:
        yield f"the intervals allow for {report['groups']:,} groups by {report['group_by']}"
    else:
        yield "the intervals take rows as independent; if a user has many, --group-by that slot"


def _cells(measure: str, entry: dict[str, Any]) -> tuple[str, str, str, str]:
    from slotrain.trainer.metrics.paired import HIGHER_IS_BETTER

    value = "undefined" if entry["value"] is None else f"{entry['value']:.5f}"
    if entry.get("difference") is None:
        return value, "", "", ""
    difference = f"{entry['difference']:+.5f}"
    if entry["interval"] is None:
        return value, difference, "", "too few rows or groups"
    low, high = entry["interval"]
    verdict = "better" if (low > 0) == (measure in HIGHER_IS_BETTER) else "worse"
    return (
        value,
        difference,
        f"{low:+.5f} to {high:+.5f}",
        "unclear" if low <= 0 <= high else verdict,
    )
