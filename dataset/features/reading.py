"""A chunk's rows, with their features."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator

from slotrain.dataset.features.assembly import Assembler
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.formats import format_class
from slotrain.dataset.formats.base import Format, column_name
from slotrain.dataset.io.sources import Chunk
from slotrain.dataset.parsed import Parsed, brief
from slotrain.dataset.spec import DataSpec, Purpose
from slotrain.errors import InputError, suggest


def read_chunk(
    spec: DataSpec, chunk: Chunk, purpose: Purpose = "train"
) -> Generator[Parsed, None, None]:
    """A chunk's rows in order, a few megabytes at a time. Closing it closes the file."""
    kind = format_class(spec.format)
    if not spec.has_features:
        yield from kind(spec, chunk, purpose).read()
        return
    plan = Plan(spec)
    reader = kind(plan.file_spec(), chunk, purpose)
    reader.awaited, parts = plan.joined, reader.read()
    # Only reading shows a file's columns. Few files have one of a side table's, and start again.
    try:
        first = list(itertools.islice(parts, 1))
    except InputError as error:
        raise InputError(f"{error}{_side_advice(plan, reader)}") from None
    if own := plan.joined.intersection(reader.columns):
        names, are_all = ", ".join(map(brief, sorted(own))), reader.has_all_columns
        reader = kind(plan.file_spec(own), chunk, purpose)
        reader.awaited, parts, first = plan.joined, reader.read(), []
        if not are_all:
            reader.notes.append(
                f"where a file's first rows have their own {names}, its rows without get no value,"
                " and not the side table's; give it in all rows, or in none"
            )
        if purpose == "train":
            reader.notes.append(
                f"the files' own {names} is read in place of a side table's, which a request"
                " without it will get; if they mean different things, give the table a `prefix`"
            )
    yield from _assembled(plan, reader, itertools.chain(first, parts))


def _side_advice(plan: Plan, reader: Format) -> str:
    """A misspelt column of a side table is looked for in the files."""
    lacking = [name for name in map(column_name, reader.wanted) if name not in reader.columns]
    if not (reader.columns and lacking):
        return ""
    name, offered = lacking[0], sorted(own for table in plan.tables for own in table.unnamed)
    if name in plan.joined or name in offered:
        return (
            f"\nA side table has {brief(name)}, but a label, a row's weight and the time of a split"
            " come only from the training files"
        )
    return f"\nNo side table has {brief(name)} either; {suggest(name, offered)}" if offered else ""


def _assembled(plan: Plan, reader: Format, parts: Iterable[Parsed]) -> Iterator[Parsed]:
    purpose, rows_before, told = reader.purpose, 0, set[str]()
    layouts = reader.spec.layout_for(purpose), plan.spec.layout_for(purpose)
    assemble = Assembler(plan, *layouts, fills=purpose != "raw")
    for part in parts:
        part.notes.extend(
            f"where a file's first rows lack {brief(name)}, a later row's own is passed over for"
            " the side table's; give it in all rows, or in none, or give the table a `prefix`"
            for name in sorted(reader.late - told)
        )
        told |= reader.late
        yield from assemble(part, functools.partial(_place, reader.chunk, rows_before, part))
        rows_before += part.batch.rows + len(part.rejected)


def _place(chunk: Chunk, rows_before: int, part: Parsed, row: int) -> str:
    number = rows_before + row + sum(line.row <= row for line in part.rejected) + 1
    within = f" of the part from byte or row group {chunk.start:,}" * bool(chunk.start)
    return f"{chunk.path}, row {number}{within}"
