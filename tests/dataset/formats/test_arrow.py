import numpy as np
import pyarrow as pa
import pytest

from slotrain.dataset.formats.arrow import cells_of
from slotrain.dataset.formats.columns import encoding_of, stored
from slotrain.dataset.slots import Slot
from slotrain.trainer.serving.plain_columns import PlainColumns

SLOT = Slot("x", "sparse")
SHAPES = {
    "values": (lambda kind: kind, None),
    "lists": (pa.list_, range(4)),
    "large lists": (pa.large_list, range(4)),
    "triples": (lambda kind: pa.list_(kind, 3), [3]),
}


def token_of(value):
    if value is None or isinstance(value, str):
        return (value or "").encode()
    return np.array(value).tobytes()


def tokens_of(cells, field):
    edges = cells.edges.reshape(-1, 2)
    rows = cells.ranges[:, field]
    return [[cells.text[a:b].tobytes() for a, b in edges[start:stop]] for start, stop in rows]


@pytest.mark.parametrize(("null_share", "null_lists"), [(0, False), (0.2, False), (0.2, True)])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_slice_of_columns_becomes_their_cells(shape, null_share, null_lists):
    random, (nested, lengths) = np.random.default_rng(0), SHAPES[shape]
    kinds = {"string": str, "int8": int, "int32": int, "int64": int, "float32": float}

    def maybe(value):
        return None if random.random() < null_share else value

    def cell(make):
        values = [maybe(make(n)) for n in random.integers(-99, 99, random.choice(lengths or [1]))]
        return (maybe(values) if null_lists else values) if lengths else values[0]

    whole = [
        pa.array([cell(make) for _ in range(30)], nested(pa.type_for_alias(name)))
        for name, make in kinds.items()
    ]
    for start, stop in (0, 30), (3, 4), (9, 26):
        columns = [column[start:stop] for column in whole]
        cells = cells_of(
            [stored(own, SLOT, encoding_of(SLOT, own.type, "x")) for own in columns], stop - start
        )
        batch = pa.record_batch(columns, list(kinds))
        for field, column in enumerate(columns):
            rows = [(given or []) if lengths else [given] for given in column.to_pylist()]
            expected = [list(map(token_of, row)) for row in rows]
            assert tokens_of(cells, field) == expected
            plain = PlainColumns(batch.schema, [0, field]).cells(batch)
            if shape == "large lists" or list(kinds)[field] == "int8":
                assert plain is None
            elif plain or not (lengths and null_lists):
                assert tokens_of(plain, 1) == expected
