"""Faults that are explained to the user by their message alone, with no traceback."""

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class SlotrainError(Exception):
    """A failure that we can explain. The command line exits with status 1."""


class InputError(SlotrainError, ValueError):
    """A fault in a job file, a model or the data. The command line exits with status 2."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`: the nearest one, or else all."""
    names = list(choices)
    nearest = difflib.get_close_matches(word, names, n=1)
    if nearest:
        return f"did you mean {nearest[0]}?"
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"choose from {', '.join(names[:20])}{more}" if names else "there is none to choose"


def first_fault(error: "ValidationError", *section: str) -> tuple[str, str]:
    """The dotted key and the cause of the first thing that pydantic refused."""
    fault = error.errors()[0]
    return ".".join(map(str, [*section, *fault["loc"]])), fault["msg"].removeprefix("Value error, ")
