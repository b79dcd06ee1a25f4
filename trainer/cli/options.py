"""The arguments that several commands share, and how all of them read their options."""

import logging
from collections import Counter
from typing import Annotated, Any, TypeAlias

import typer
from typer.core import TyperCommand, TyperOption

log = logging.getLogger(__name__)

JobFile: TypeAlias = Annotated[str, typer.Argument(metavar="JOB.yaml", help="The job file.")]
Overrides: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=2. The last wins."),
]
Model: TypeAlias = Annotated[
    str, typer.Argument(metavar="MODEL", help="A saved model, a checkpoint or a run's output.")
]
Files: TypeAlias = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Files, folders, globs or URLs.")
]
MaxBadLines: TypeAlias = Annotated[
    int, typer.Option(min=0, help="Skip, and name, up to this many bad lines.")
]
PipeCommand: TypeAlias = Annotated[
    str | None, typer.Option(help="A filter in place of the model's own. `cat` is none.")
]
Fetch: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Give this named tensor or score, in place of all scores. Repeatable."
    ),
]
AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class Command(TyperCommand):
    """Warns where a repeated option loses a value. It is no error, as scripts override this way."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if count > 1 and takes_one:
                log.warning(
                    "%s takes one value, and was given %d: only the last, %s, is used",
                    *(option.opts[0], count, values[str(option.name)]),
                )
        return super().parse_args(ctx, args)
