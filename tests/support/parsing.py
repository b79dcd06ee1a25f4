"""Reading a file into plain lists, and plain Python twins of the parsers."""

import csv
import math
import re
from typing import NamedTuple

import numpy as np
import xxhash

from slotrain.dataset.batch import Ragged
from slotrain.dataset.chunks import CHUNK_BYTES, list_chunks, read_chunk
from slotrain.dataset.spec import DataSpec

BLANKS = " \t\r"
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)


class Reading(NamedTuple):
    #: A dict for each good row, from slot name to a list of values, or to an id.
    rows: list
    rejected: list
    notes: list
    missing_dense: int

    def column(self, name):
        return [row[name] for row in self.rows]


def spec_of(slots, **settings):
    """Slots may be given in short, as "label:label ids:sparse"."""
    if isinstance(slots, str):
        slots = [dict(zip(("name", "kind"), s.split(":"), strict=True)) for s in slots.split()]
    return DataSpec(slots=slots, **settings)


def rows_of(batch):
    columns = {}
    for name in batch:
        column = batch[name]
        if isinstance(column, Ragged):
            columns[name] = [
                part.tolist() for part in np.split(column.values, column.offsets[1:-1])
            ]
        else:
            columns[name] = column.tolist()
    return [{name: columns[name][row] for name in columns} for row in range(batch.rows)]


def read(spec, paths, purpose="train", chunk_bytes=CHUNK_BYTES):
    rows, rejected, notes, missing_dense = [], [], {}, 0
    for chunk in list_chunks(spec, paths, chunk_bytes):
        for part in read_chunk(spec, chunk, purpose):
            assert part.batch.layout == spec.layout_for(purpose)
            rejected += [(len(rows) + bad.row, bad) for bad in part.rejected]
            rows += rows_of(part.batch)
            notes |= dict.fromkeys(part.notes)
            missing_dense += part.missing_dense
    return Reading(rows, rejected, list(notes), missing_dense)


class Bad(Exception):
    pass


def require(condition):
    if not condition:
        raise Bad


def category_key(text):
    if re.fullmatch(r"(0|-?[1-9][0-9]*)(\.0+)?", text):
        number = int(text.split(".")[0])
        if -(2**63) <= number < 2**64:
            return number % 2**64
    return xxhash.xxh64_intdigest(text.encode())


def decimal_key(text):
    require(re.fullmatch(r"[-+]?[0-9]+", text) and -(2**63) <= int(text) < 2**64)
    return int(text) % 2**64


def number(text, loose):
    if loose and text.lower() in ("", "na", "n/a", "null", "\\n"):
        return math.nan
    require(NUMBER.fullmatch(text))
    with np.errstate(over="ignore"):
        return float(np.float32(float(text)))


def _tokens(line):
    return re.findall(f"[^{BLANKS}]+", line)


def _multislot(line, slots):
    tokens, fields = _tokens(line), {}
    for slot in slots:
        require(tokens and re.fullmatch("[0-9]+", tokens[0]) and int(tokens[0]) < len(tokens))
        stop = int(tokens[0]) + 1
        fields[slot.name], tokens = tokens[1:stop], tokens[stop:]
    require(not tokens)
    return fields


def _in_order(cells, slots):
    require(len(cells) == len(slots))
    return {slot.name: [cell] for slot, cell in zip(slots, cells, strict=True)}


def _pairs(tokens, slots, slot_first):
    fields = {slot.name: [] for slot in slots}
    for token in tokens:
        name, _, value = token.partition(":") if slot_first else token.rpartition(":")[::-1]
        require(name and value)
        fields.get(name, []).append(value)
    return fields


def _svm(line, slots):
    tokens = _tokens(line)
    require(len(tokens) >= 3)
    require(NUMBER.fullmatch(tokens[2]) and math.isfinite(float(tokens[2])))
    label = str(int(float(tokens[2]) > 0))
    return _pairs(tokens[3:], slots, False) | {"label": [label], "id": tokens[:1]}


def _criteo(line, slots):
    return _in_order([re.sub(r'^ *"(.*)" *$', r"\1", cell) for cell in line.split("\t")], slots)


def _csv(line, slots):
    rows = list(csv.reader([line + "\n", "end\n"]))
    require(len(rows) == 2)
    cells = [re.sub(r'^[ \t]+"(.*)"[ \t]*$', r"\1", cell) for cell in rows[0]]
    return _in_order(cells, slots)


CUTTERS = {
    "multislot": _multislot,
    "criteo": _criteo,
    "csv": _csv,
    "slot_value": lambda line, slots: _pairs(_tokens(line), slots, True),
    "value_slot": lambda line, slots: _pairs(_tokens(line), slots, False),
    "paddle_ctr_svm": _svm,
    "paddle_ctr_csv": lambda line, slots: _in_order(_tokens(line), slots),
}


def _values(slot, tokens, spec):
    loose = spec.format in ("criteo", "csv")
    tokens = [token.strip(BLANKS) for token in tokens if token.strip(BLANKS)]
    if slot.kind == "id":
        require(len(tokens) <= 1)
        return "".join(tokens)
    if separator := "," if spec.format == "paddle_ctr_csv" else slot.separator:
        tokens = [piece.strip(BLANKS) for token in tokens for piece in token.split(separator)]
    if slot.kind == "sparse":
        keys = [category_key(t) for t in tokens if t] if loose else map(decimal_key, tokens)
        return [key for key in keys if key != spec.padding_key]
    values = [number(token, loose) for token in tokens] or [math.nan] * slot.width
    require(len(values) == slot.width and not any(map(math.isinf, values)))
    require(slot.kind == "dense" or 0 <= values[0] <= 1)
    return [0.0 if math.isnan(value) else value for value in values]


def read_plainly(spec, text):
    """The rows of some text, and for each bad line its number and the good rows before it."""
    rows, rejected = [], []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip(BLANKS + "," * (spec.format == "csv")):
            continue
        try:
            fields = CUTTERS[spec.format](line.removesuffix("\r"), spec.slots)
            rows.append({s.name: _values(s, fields[s.name], spec) for s in spec.layout.slots})
        except Bad:
            rejected.append((len(rows), line_number))
    return rows, rejected
