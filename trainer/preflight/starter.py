"""The job file that `slotrain init` prints."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from slotrain.dataset.sources import list_files
from slotrain.dataset.survey.guess import Guess, guess_slots
from slotrain.dataset.survey.tables import Table, survey

_HELD_OUT = 0.1
_ROWS_TO_HOLD_OUT = 10
#: With fewer rows, a deep model overfits before it beats logistic regression.
_ROWS_FOR_DEPTH = 50_000
_ROWS_FOR_WIDE_LAYERS = 1_000_000
_QUEUE_BYTES = 4 << 30
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})", re.DOTALL)
_PLAIN = re.compile(r"[A-Za-z_/][A-Za-z0-9_./-]*")
_YAML_WORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
_COMMENT_COLUMN_MAX = 56


def starter_job(paths: Sequence[str], label: str | None) -> str:
    table = survey(list_files(paths))
    guesses = guess_slots(table, label)
    stem = PurePosixPath(paths[0].partition("?")[0]).name.partition(".")[0]
    name = re.sub(r"[^A-Za-z0-9_]+", "-", stem).strip("-") or "first"
    lines = [
        f"# About {table.row_count:,} rows. The slots are guesses from {len(table.rows):,} of them.",
        "# Save this as job.yaml, then: slotrain check job.yaml && slotrain train job.yaml",
        f"output: {_yaml(f'runs/{name}')}",
        "data:",
        *(f"  {key}: {_yaml(value)}" for key, value in table.settings.items()),
        f"  train: {_yaml(paths[0] if len(paths) == 1 else list(paths))}",
    ]
    if table.row_count >= _ROWS_TO_HOLD_OUT:
        lines.append(f"  valid: {_HELD_OUT}  # the last rows; or name files of their own")
    values = sum(len(cell) for row in table.rows for cell in row.values())
    if 8 * values * table.row_count > _QUEUE_BYTES * len(table.rows):
        lines.append("  dataset: queue  # streams the files; in_memory is faster where they fit")
    lines += _slot_lines(table, guesses)
    lines += _training_lines(table.row_count)
    return "\n".join(lines) + "\n"


def _slot_lines(table: Table, guesses: list[Guess]) -> Iterator[str]:
    label = next(guess for guess in guesses if guess.slot["kind"] == "label")
    if table.format == "criteo" and label.slot == {"name": "label", "kind": "label"}:
        yield "  # Built-in slots: label, I1 to I13 (dense, with log1p) and C1 to C26 (sparse)."
        return
    yield "  # A sparse slot holds categories, a dense one numbers. `kind: skip` leaves one out."
    yield "  slots:" + ("" if table.has_names else "  # in the order of the file")
    entries = [(_yaml(guess.slot), guess.reason) for guess in _as_ranges(guesses)]
    width = max((len(e) for e, _ in entries if len(e) <= _COMMENT_COLUMN_MAX), default=1)
    for entry, reason in entries:
        yield f"    - {entry:{width}}  # {reason}".rstrip(" #")


def _as_ranges(guesses: list[Guess]) -> Iterator[Guess]:
    """Three or more slots in a row that differ only in their number become `C{1..26}`."""

    def family(numbered: tuple[int, Guess]) -> Any:
        place, guess = numbered
        found = _NUMBERED.fullmatch(guess.slot["name"])
        return (found[1], int(found[2]) - place, guess.slot | {"name": ""}) if found else place

    for shared, members in itertools.groupby(enumerate(guesses), family):
        places, alike = zip(*members, strict=True)
        if len(alike) < 3:
            yield from alike
        else:
            stem, shift, settings = shared
            name = f"{stem}{{{places[0] + shift}..{places[-1] + shift}}}"
            yield Guess(settings | {"name": name}, f"{len(alike)} slots")


def _training_lines(rows: int) -> list[str]:
    return ["model:", "  name: lr", "train:", "  epochs: 1"]


def _yaml(value: Any) -> str:
    """On one line, with all text quoted that YAML could take for something else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value) and value.lower() not in _YAML_WORDS:
        return value
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in escaped) + '"'
