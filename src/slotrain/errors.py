"""Faults that are explained to the user by their message alone, with no traceback."""

import difflib
from collections.abc import Iterable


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
