"""Side tables in models of other origins than a plain job on named columns."""

import datetime

import pytest

from slotrain import InputError, Predictor, Trainer, run_job
from slotrain.dataset import QueueDataset, Slot
from slotrain.trainer.serving.inspection import rows_of_value

SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "item", "kind": "skip"},
    {"name": "colour", "kind": "sparse", "column": "look.colour"},
    {"name": "pair", "kind": "sparse", "cross": ["colour", "is_new"]},
]
ITEMS = "item,look.colour,is_new\n1,red,True\n2,007,False\n3,red,False\n"
LINES = "1 1 1 1\n1 0 1 2\n1 0 1 3\n" * 20


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "items.csv").write_text(ITEMS)
    (tmp_path / "rows").write_text(LINES)
    data = {"train": "rows", "slots": SLOTS, "join": [{"path": "items.csv", "key": "item"}]}
    return {"output": "run", "data": data, "model": {"name": "lr"}, "train": {"batch_size": 8}}


def test_a_request_spells_a_tables_columns_as_the_table_did(job):
    run_job(job)
    predictor = Predictor("run")
    scores = predictor.predict([{"item": n} for n in (1, 2, 3)]).tolist()
    assert scores[0] > scores[2] > scores[1]
    own = [
        {"item": 9, "colour": "red", "is_new": True},
        {"item": 3, "look": {"colour": "007"}},
        {"item": "001", "is_new": False},
    ]
    assert predictor.predict(own).tolist() == scores


def test_a_shrunk_model_has_its_side_tables(job, command, tmp_path):
    run_job(job)
    (tmp_path / "items.csv").unlink()
    command("shrink", "run", "-o", "small")
    rows = [{"item": n} for n in (1, 2, 3)]
    assert Predictor("small").predict(rows).tolist() == Predictor("run").predict(rows).tolist()


def test_an_object_that_lacks_a_tables_column_leaves_it_to_the_table(job, tmp_path):
    lines = (f'{{"click": {int(n == 1)}, "item": {{"id": {n}}}}}\n' for n in (1, 2, 3))
    (tmp_path / "rows").write_text("".join(lines) * 20)
    join = {"path": "items.csv", "key": "item.id", "column": "item", "prefix": "item."}
    slots = [SLOTS[0], {"name": "item.is_new", "kind": "sparse"}]
    job["data"] |= {"format": "jsonl", "slots": slots, "join": [join]}
    run_job(job)
    items = {"id": 1}, {"id": 2, "is_new": "True"}, {"id": 1, "is_new": None}, {"id": 9}
    joined, own, emptied, unknown = Predictor("run").predict([{"item": item} for item in items])
    assert joined == own > emptied == unknown


def test_a_date_finds_its_row_however_the_request_holds_it(job, tmp_path):
    (tmp_path / "rows").write_text("click,day\n" + "1,2024-03-16\n0,2024-03-18\n" * 20)
    (tmp_path / "items.csv").write_text("day,kind\n2024-03-16,off\n2024-03-18,work\n")
    slots = [SLOTS[0], {"name": "kind", "kind": "sparse"}]
    job["data"] |= {"format": "csv", "slots": slots}
    run_job(job, ["data.join.0.key=day"])
    predictor = Predictor("run")
    days = "2024-03-16", datetime.date(2024, 3, 16), datetime.datetime(2024, 3, 16)
    assert len({predictor.predict({"day": day})[0] for day in days}) == 1
    assert predictor.unmatched_keys == 0


def test_a_follow_job_publishes_the_table_that_it_last_started_with(job, tmp_path):
    settings = ["data.train=days", "follow.idle_minutes=0", "follow.gate=null"]
    for day, more in enumerate(["", "4,red,True\n"]):
        (tmp_path / "items.csv").write_text(ITEMS + more)
        (tmp_path / f"days/{day}").mkdir(parents=True)
        (tmp_path / f"days/{day}/part").write_text(LINES)
        (tmp_path / f"days/{day}/_SUCCESS").touch()
        run_job(job, settings)
    predictor, rows = Predictor("run/published/full-000000"), [{"item": 1}, {"item": 4}]
    assert (len(set(predictor.predict(rows))), predictor.unmatched_keys) == (2, 1)
    predictor.update("run/published/delta-000001")
    assert (len(set(predictor.predict(rows))), predictor.unmatched_keys) == (1, 0)
    assert Predictor("run").predict(rows).tolist() == predictor.predict(rows).tolist()


def test_a_program_saves_its_datasets_table(job, tmp_path):
    dataset = QueueDataset()
    dataset.init(batch_size=6, use_var=[Slot(**slot) for slot in SLOTS], join=job["data"]["join"])
    dataset.set_filelist("rows")
    trainer = Trainer("lr", dataset)
    trainer.train_from_dataset(dataset)
    trainer.save("model")
    with pytest.raises(InputError, match="slot pair: arrays are not crossed"):
        trainer.infer({"colour": [1], "pair": [2]})
    (tmp_path / "items.csv").unlink()
    liked, other = Predictor("model").predict([{"item": 1}, {"item": 3}])
    assert liked > other


def test_a_warm_start_empties_a_cross_whose_buckets_have_moved(job, caplog):
    band = {"name": "band", "kind": "skip", "column": "item", "transform": "bucketize"}
    cross = {"name": "banded", "kind": "sparse", "cross": ["colour", "band"]}
    job["data"]["slots"] = [*SLOTS, band | {"bounds": [2]}, cross]
    run_job(job)
    run_job(job, ["output=next", "train.init_from=run", "data.slots.band.bounds=[3]"])
    assert "which start empty: linear/banded\n" in caplog.text


def test_a_warm_start_names_the_slots_that_another_key_now_finds(job, caplog):
    run_job(job)
    settings = ["data.slots.item.name=film", "data.join.0.key=film", "data.join.0.column=item"]
    run_job(job, ["output=next", "train.init_from=run", *settings])
    assert "in another way: colour (data.join), pair (data.join)\n" in caplog.text


def test_inspect_takes_a_crosss_values_in_its_order_and_as_the_table_spelt_them(job):
    job["data"]["slots"] = [*SLOTS[:3], SLOTS[3] | {"cross": ["is_new", "colour"]}]
    run_job(job)
    for assignment in "pair=False,007", "colour=007":
        (row,) = rows_of_value("run", assignment)["rows"]
        assert row["shows"] == 20
