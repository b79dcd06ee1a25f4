"""The compiled walk over dicts must read what Arrow reads from the same values, or stand back."""

import collections
import random
import sys

import numpy as np
import pytest

from slotrain import InputError
from slotrain.dataset.spec import DataSpec
from slotrain.trainer.serving.plain_rows import PlainRows
from slotrain.trainer.serving.rows import RowReader

SLOTS = [
    {"name": "x", "kind": "dense"},
    {"name": "pair", "kind": "dense", "shape": 2},
    {"name": "band", "kind": "dense", "column": "x", "transform": "bucketize", "bounds": [0, 7]},
    {"name": "key", "kind": "sparse"},
    {"name": "tags", "kind": "sparse", "separator": "|"},
]
INTS = [0, 7, -1, -3, 2**53 + 1, 2**63, 2**64 - 1, -(2**63)]
FLOATS = [0.0, 7.0, -3.0, float("nan")]
WORDS = ["7", "007", " -3 ", ""]
ODD = [2**64, -(2**63) - 1, 0.5, 1e300, True, np.int8(7), "São|b" * 40, "\ud800", b"7", (1, 2), {}]
KINDS = [INTS, INTS[:4], FLOATS, WORDS, INTS[:4] + FLOATS, INTS + WORDS, [None], ODD]


def reader_of(data_format):
    spec = DataSpec(format=data_format, slots=SLOTS)
    return RowReader(spec, spec.layout.slots)


def outcome(reader, rows):
    try:
        (batch,) = reader.batches(rows)
    except InputError as error:
        return str(error)
    return batch.keys.tolist(), batch.full_offsets().tolist(), batch.dense.tolist()


@pytest.mark.parametrize("data_format", ["csv", "parquet"])
def test_dicts_read_as_other_mappings_do(data_format):
    reader, draw, walked = reader_of(data_format), random.Random(0), 0
    plain = PlainRows(DataSpec(format=data_format, slots=SLOTS).layout.slots, reader.names)
    for _ in range(600):
        rows = [{} for _ in range(draw.randint(1, 4))]
        for name, lengths in {"x": [1], "pair": [2], "key": [0, 1], "tags": [0, 3, 90]}.items():
            kind = [*draw.choice(KINDS), None]
            for row in rows:
                values = draw.choices(kind, k=draw.choice(lengths))
                row[name] = values[0] if len(values) == 1 and draw.random() < 0.8 else values
        assert outcome(reader, rows) == outcome(reader, list(map(collections.UserDict, rows)))
        walked += plain.cells(rows) is not None
    assert 100 < walked < 500


def test_the_walk_keeps_no_reference_and_drops_none():
    row = {"x": 1.5, "pair": [1, 2**40], "key": "São Paulo", "tags": [2**63, None]}
    reader, held = reader_of("csv"), [row, *row.values(), row["tags"][0]]
    before = list(map(sys.getrefcount, held))
    outcome(reader, [row] * 50)
    assert list(map(sys.getrefcount, held)) == before
