"""A side table's column that the first rows of a JSON Lines or TFRecord file lack."""

import pytest

from slotrain.dataset.chunks import list_chunks, read_chunk
from tests.support.parsing import spec_of
from tests.support.tables import write_records

FORMATS = ["jsonl", "tfrecord"]
PLAIN = [{"item": 1}] * 70


def read(name, rows, side, tmp_path, column="colour", prefix=""):
    """The column's keys in each row, and the notes on late columns."""
    join = [{"path": str(side), "key": "item", "prefix": prefix}]
    spec = spec_of(f"{column}:sparse", format=name, join=join)
    (chunk,) = list_chunks(spec, write_records(name, rows, tmp_path / "rows"))
    (part,) = read_chunk(spec, chunk, "predict")
    assert not part.rejected
    return part.batch[column].values.tolist(), [n for n in part.notes if "passed over" in n]


@pytest.fixture
def side(tmp_path):
    (tmp_path / "side.csv").write_text("item,colour\n1,5\n")
    return tmp_path / "side.csv"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("values", [[7], ["red", 7, [7, 8]]])
def test_a_later_rows_own_value_is_not_passed_over_in_silence(tmp_path, side, name, values):
    rows = PLAIN + [{"item": 1, "colour": value} for value in values]
    keys, (note,) = read(name, rows, side, tmp_path)
    assert keys == [5] * len(rows) and "'colour'" in note and "first rows" in note


@pytest.mark.parametrize(
    ("row", "prefix", "is_own"),
    [
        ({"colour": [[7]]}, "", True),
        ({"its": {"colour": 7}}, "its.", True),
        ({"its": {"colour": 7}}, "", False),
        ({"colour": 7, "word": "its.colour"}, "its.", False),
        ({"its": 7}, "its.", False),
        ({"colour": None}, "", False),
    ],
)
def test_only_a_value_in_the_columns_own_place_counts(tmp_path, side, row, prefix, is_own):
    rows = [*PLAIN, {"item": 1} | row]
    keys, notes = read("jsonl", rows, side, tmp_path, f"{prefix}colour", prefix)
    assert (keys, len(notes)) == ([5] * len(rows), is_own)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("files", [1, 2])
def test_a_side_table_gives_a_column_that_only_its_later_rows_have(tmp_path, name, files):
    early, late = [{"item": n} for n in range(2, 80)], [{"item": 1, "colour": 5}]
    (tmp_path / "side").mkdir()
    for number, records in enumerate([early + late] if files == 1 else [early, late]):
        write_records(name, records, tmp_path / f"side/{number}")
    assert read("jsonl", PLAIN, tmp_path / "side", tmp_path) == ([5] * len(PLAIN), [])
