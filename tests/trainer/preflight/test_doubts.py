"""What `init`, `check` and the readers say of data that is valid, but would make a run useless."""

import logging
from pathlib import Path

import numpy as np
import pytest

from slotrain import run_job
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.preflight import hold_out, sampling
from slotrain.trainer.preflight.report import check_job
from slotrain.trainer.preflight.starter import starter_job

ROWS = 1000
rng = np.random.default_rng(0)
CLICK = (rng.random(ROWS) < 0.3).astype(int)
AD, PRICE = rng.integers(9, size=ROWS), rng.random(ROWS).round(3)


@pytest.fixture(autouse=True)
def warnings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    told, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: told.append(record.getMessage())
    monkeypatch.setattr(logging.getLogger("slotrain"), "handlers", [handler])
    return told


def write(name="rows.csv", **columns):
    rows = zip(*columns.values(), strict=True)
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *rows]))
    return name


def started(path):
    text = starter_job([path], None)
    Path("job.yaml").write_text(text)
    return text


def job(*slots, **data):
    slots = [{"name": "click", "kind": "label"}, {"name": "ad", "kind": "sparse"}, *slots]
    data = {"format": "csv", "train": "rows.csv", "slots": slots} | data
    return {"output": "run", "data": data, "model": {"name": "lr"}}


def test_healthy_rows_get_no_warning(warnings):
    text = started(write(click=CLICK, ad=AD, price=PRICE))
    check_job(load_job("job.yaml"))
    assert not warnings and "leak" not in text and "hold_out" not in text


def test_init_skips_a_leak_and_check_names_it(warnings):
    seen_at = np.where(CLICK, "2026-01-01 10:00", "")
    codes = {"f1": AD, "f2": AD, "f3": CLICK * (AD == 0), "f4": AD}
    text = started(write(click=CLICK, ad=AD, stars=CLICK + PRICE / 2, seen_at=seen_at, **codes))
    kinds = {slot.name: slot.kind for slot in load_job("job.yaml").data.slots}
    assert [name for name in kinds if kinds[name] != "sparse"] == ["click", "stars", "seen_at"]
    assert kinds["stars"] == kinds["seen_at"] == "skip" and "seen_at_hour" not in kinds
    assert (text.count("would leak"), text.count("may leak"), len(warnings)) == (2, 1, 3)
    warnings.clear()
    check_job(load_job("job.yaml", ["data.slots.2.kind=dense"]))
    assert [warning.split()[1] for warning in warnings] == ["stars", "f3"]
    assert "predicts click with AUC 1.000" in warnings[0]


def test_init_keeps_the_only_feature():
    assert "may leak" in started(write(click=CLICK, copy=CLICK))
    assert load_job("job.yaml").data.layout.sparse


def test_a_leak_in_criteo_rows_spells_the_slots_out():
    rows = (
        f"{y}\t{y}" + f"\t{ad}" * 12 + f"\tab{ad}" * 26 for y, ad in zip(CLICK, AD, strict=True)
    )
    Path("rows").write_text("\n".join(rows))
    started("rows")
    assert len(load_job("job.yaml").data.layout.dense) == 12


@pytest.mark.parametrize(("clicks", "fault"), [(300, "has one class, 1"), (40, "is sorted")])
def test_rows_sorted_by_label(clicks, fault, warnings):
    assert fault in started(write(click=(np.arange(3000) >= 3000 - clicks) + 0, ad=[*AD] * 3))
    warnings.clear()
    check_job(load_job("job.yaml"))
    assert not warnings
    check_job(load_job("job.yaml", ["data.hold_out=last"]))
    assert len(warnings) == 1 and f"{fault}; set `data.hold_out: random`" in warnings[0]
    assert run_job("job.yaml", ["train.epochs=1"])["valid"]["auc"] is not None


@pytest.mark.parametrize(
    ("folders", "at_random"),
    [("site={}/day=1", True), ("all=x/site={}", True), ("day=2026-01-0{1}/site={0}", False)],
)
def test_the_last_partition_is_held_out_only_if_it_may_be_the_latest(folders, at_random):
    for number, site in enumerate("ab", 1):
        (folder := Path("logs", folders.format(site, number))).mkdir(parents=True)
        write(folder / "part.csv", click=CLICK, ad=AD)
    assert ("random  # since the files are in order of site" in started("logs")) == at_random


def test_init_lists_the_files_once(warnings):
    Path("latest.csv").symlink_to(write(click=CLICK, ad=AD))
    started("*.csv")
    assert len(warnings) == 1 and "read only once" in warnings[0]


def test_the_tail_is_found_beyond_the_sample(warnings, monkeypatch):
    monkeypatch.setattr(sampling, "_ROWS", 10)
    write(click=[*CLICK] * 40 + [0] * 5 * ROWS, ad=[*AD] * 45)
    check_job(load_job(job(valid=0.1)))
    assert len(warnings) == 1 and "held out, label click has one class, 0" in warnings[0]


def test_a_sorted_file_whose_end_is_out_of_reach(monkeypatch):
    monkeypatch.setattr(sampling, "_ROWS", 10)
    monkeypatch.setattr(hold_out, "_CHUNK_BYTES_MAX", 10)
    assert "hold_out: random" in started(write(click=np.sort([*CLICK] * 60), ad=[*AD] * 60))


def test_init_says_so_where_no_split_would_help():
    assert "will say little" in started(write(click=[1] + [0] * 11, ad=AD[:12]))
    assert load_job("job.yaml").data.hold_out == "last"


@pytest.mark.parametrize(
    ("weights", "valid", "said"),
    [
        (0 * CLICK, 0.1, "in the rows of data.train, all weights are 0"),
        (1 - CLICK, 0.1, "in the rows of data.train, label click has one class, 0"),
        ((np.arange(ROWS) < 800) + 0, 0.1, "held out, all weights are 0"),
        (1 + CLICK, "other.csv", "in the rows of data.valid, label click has one class, 1"),
    ],
)
def test_check_names_rows_that_measure_nothing(weights, valid, said, warnings):
    write(click=CLICK, ad=AD, w=weights)
    write("other.csv", click=[1, 1], ad=[1, 2], w=[1, 1])
    check_job(load_job(job({"name": "w", "kind": "weight"}, valid=valid)))
    assert len(warnings) == 1 and said in warnings[0]


def test_a_random_hold_out_splits_the_rows_the_same_way_in_both_datasets():
    for part in 0, 1:
        write(f"part{part}.csv", click=np.sort(CLICK), ad=np.arange(ROWS) + part * ROWS)
    own = job(train="part*.csv", valid=0.2, hold_out="random")
    held = set()
    for dataset, kept in ("in_memory", 1), ("queue", 1), ("in_memory", 0.5), ("queue", 0.5):
        changes = [f"data.dataset={dataset}", f"data.sample_negatives={kept}", "train.epochs=2"]
        summary = run_job(own | {"output": f"{dataset}{kept}"}, changes)
        rows, valid = summary["rows"], summary["valid"]
        assert rows["trained"] + rows["sampled_out"] + rows["held_out"] == 4 * ROWS
        assert rows["held_out"] == 2 * valid["rows"] and bool(rows["sampled_out"]) == (kept < 1)
        # Each row has a key of its own, so none that was validated on was trained on.
        assert valid["unseen_key_share"] == 1 and valid["auc"] is not None
        held.add(valid["rows"])
    assert len(held) == 1 and held.pop() == pytest.approx(400, abs=50)


def test_init_pins_both_words_of_a_label():
    started(write(click=np.where(CLICK, np.where(AD, "yes", "Yes"), "no"), ad=AD))
    [label] = load_job("job.yaml").data.layout.labels
    assert (set(label.positive), label.negative) == ({"yes", "Yes"}, "no")
    write(label=np.array(["view", "click", "cart"])[AD % 3], price=PRICE)
    assert "negative" not in starter_job(["rows.csv"], "label")


@pytest.mark.parametrize(
    ("first", "kind", "time_format"),
    [
        (2024123100, "sparse", "%Y%m%d%H"),
        (202412310000, "sparse", "%Y%m%d%H%M"),
        (20241231000000, "sparse", "%Y%m%d%H%M%S"),
        # The last day of 2024, or a second of 2046.
        (2412310000, "skip", None),
    ],
)
def test_init_takes_no_packed_digits_for_a_unix_time(first, kind, time_format):
    started(write(click=CLICK, ad=AD, time=first + AD, unix_time=1798000000 + 9999 * AD))
    slots = {slot.name: slot for slot in load_job("job.yaml").data.slots}
    assert (slots["time"].kind, slots["time"].time_format) == (kind, time_format)
    assert (slots["unix_time"].transform, slots["unix_time"].time_format) == ("weekday", None)


def test_each_warning_comes_once_and_says_what_the_files_hold(warnings):
    write(click=CLICK, ad=AD, spare=AD, bid=[5] * ROWS, loss=-AD, zero=0 * AD)
    transforms = {"bid": "standardize", "loss": "log1p", "zero": None}
    slots = [{"name": name, "kind": "dense", "transform": own} for name, own in transforms.items()]
    check_job(load_job(job(*slots, valid="rows.csv")))
    assert sum("spare" in warning for warning in warnings) == 1
    warnings.clear()
    run_job(job(*slots, valid="rows.csv"))
    assert [warning.partition(" in every row")[0] for warning in warnings[:4]] == [
        "skipping columns that no slot declares: 'spare'",
        "slot bid is constant or missing",
        "slot loss is missing or at most 0",
        "slot zero is missing or 0",
    ]
    assert len(set(warnings)) == len(warnings)
