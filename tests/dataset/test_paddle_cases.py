"""Our batches beside those that paddlepaddle 2.6.2 gave for the same files."""

import json
from pathlib import Path

import numpy as np
import pytest

from slotrain.dataset import DataLoader, InMemoryDataset, QueueDataset, Ragged, Slot
from slotrain.errors import InputError

GOLDEN = Path(__file__).parent / "golden" / "feed"
PREFIXES = {"parse_ins_id": "ins_id", "parse_content": "content", "parse_logkey": "logkey"}
SAME = ["basic", "crlf", "drop_last", "gzip", "no_last_newline", "pipe_command", "unused_last"]
#: The line, the slot and a word of the cause.
REFUSED = {
    "bad_count_negative": "line 2, slot ids: .*-1",
    "bad_dense_width": "line 1, slot dense: .*3",
    "bad_float_as_key": r"line 2, slot label: .*1\.0",
    "bad_missing_file": "no file matches .*absent",
    "bad_missing_slot": "line 2, slot ids",
    "bad_pipe_fails": "status 3",
    "bad_short_last_slot": "line 2, slot ids: .*3",
    "bad_text_last_slot": "line 2, slot ids: .*abc",
    "bad_text_middle_slot": "line 2, slot dense: .*abc",
    "extra_tokens": "line 2.*extra_slots",
    "float_forms": "line 2, slot dense: .*0x1p2",
    "odd_keys": "line 2, slot ids: .*18446744073709551616",
}

pytestmark = pytest.mark.parametrize("kind", ["queue", "in_memory"])


def case_of(name):
    return json.loads((GOLDEN / name / "case.json").read_text())


def paddles(name, kind="queue"):
    """Paddle's steps: for each place and slot, the offsets and the flat values."""
    return [
        [
            {slot: (t["lod"], t["values"], t["lod"] or t["shape"]) for slot, t in p.items()}
            for p in step
        ]
        for step in case_of(name)[kind]["epochs"][0]
    ]


def slot_of(given):
    kind = "skip" if not given["is_used"] else "dense" if given["is_dense"] else "sparse"
    return Slot(given["name"], kind, tuple(given["shape"][1:]) or 1, given["type"])


def recorded(column):
    if isinstance(column, Ragged):
        return [column.offsets.tolist()], column.values.tolist(), [column.offsets.tolist()]
    values = column.ravel().tolist()
    if column.dtype == np.float32:
        values = [value if np.isfinite(value) else str(value) for value in values]
    return [], values, list(column.shape)


def ours(name, kind, folder=None, **settings):
    case = case_of(name)
    dataset = QueueDataset() if kind == "queue" else InMemoryDataset()
    dataset.init(
        batch_size=case["batch_size"],
        use_var=[slot_of(slot) for slot in case["slots"]],
        pipe_command=case["pipe_command"],
        **{switch: True for switch in PREFIXES if case.get(switch)},
        **settings,
    )
    dataset.set_filelist([(folder or GOLDEN / name) / file for file in case["files"]])
    if kind == "in_memory":
        dataset.load_into_memory()
    loader = DataLoader.from_dataset(dataset, ["cpu"] * case["places"], case["drop_last"])
    return [[{slot: recorded(rows[slot]) for slot in rows} for rows in step] for step in loader]


def values_of(steps, slot):
    return [value for step in steps for place in step for value in place[slot][1]]


@pytest.mark.parametrize("name", SAME)
def test_well_formed_files_give_paddles_batches(name, kind):
    assert ours(name, kind) == paddles(name, kind)


@pytest.mark.parametrize("name", REFUSED)
def test_what_paddle_misreads_or_dies_of_is_an_error(name, kind):
    with pytest.raises(InputError, match=REFUSED[name]):
        ours(name, kind)


@pytest.mark.parametrize("name", ["ins_id", "ins_id_content", "logkey"])
def test_prefixes_work_in_both_datasets_and_are_delivered_too(name, kind):
    steps = ours(name, kind)
    lines = [line.split() for line in (GOLDEN / name / "part-0.txt").read_text().splitlines()]
    for index, slot in enumerate(slot for key, slot in PREFIXES.items() if case_of(name).get(key)):
        assert values_of(steps, slot) == [line[2 * index + 1] for line in lines]
        for (place,) in steps:
            del place[slot]
    assert steps == paddles(name, "in_memory")


def test_zeros_are_kept_unless_they_are_named_as_padding(kind):
    assert ours("zero_keys", kind) == paddles("zero_keys", "queue")
    ((place,),) = ours("zero_keys", kind, padding_key=0)
    assert place["ids"][:2] == ([[0, 1, 1, 1]], [5])


def test_extra_tokens_pass_with_the_switch(kind):
    assert ours("extra_tokens", kind, extra_slots=True) == paddles("extra_tokens", kind)


@pytest.mark.parametrize(
    ("name", "respelled"),
    [
        ("float_forms", {"0x1p2": "4"}),
        ("odd_keys", dict.fromkeys([str(2**64), "9" * 23], str(2**64 - 1))),
    ],
)
def test_all_other_spellings_read_as_in_paddle(tmp_path, name, respelled, kind):
    text = (GOLDEN / name / "part-0.txt").read_text()
    for odd, plain in respelled.items():
        text = text.replace(odd, plain)
    (tmp_path / "part-0.txt").write_text(text)
    assert ours(name, kind, tmp_path) == paddles(name, kind)


def test_blank_lines_are_skipped(kind):
    assert ours("bad_blank_last_line", kind) == paddles("basic")
    assert values_of(ours("bad_blank_line", kind), "ids") == [11, 12, 31, 32, 33]


def test_a_count_of_zero_is_an_empty_slot(kind):
    assert ours("bad_count_zero", kind)[0][0]["ids"][:2] == ([[0, 2, 2]], [11, 12])


def test_an_unused_slot_in_the_middle_is_passed_over(kind):
    steps = ours("unused_middle", kind)
    assert list(steps[0][0]) == ["a", "b"]
    assert (values_of(steps, "a"), values_of(steps, "b")) == ([5, 6], [9, 3, 4])


@pytest.mark.parametrize("name", ["two_places", "two_places_drop_last"])
def test_two_places_get_every_row_in_file_order(name, kind):
    keys = [[place["ids"][1] for place in step] for step in ours(name, kind)]
    assert keys == [[[101, 102], [103, 104]], [[105, 201], [202, 203]]]
