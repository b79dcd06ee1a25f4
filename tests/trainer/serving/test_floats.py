"""Floats beside a history, from a file to every way of scoring."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest

from slotrain import InputError, Predictor, Trainer, run_job
from slotrain.dataset import DatasetLoader, QueueDataset, Slot
from slotrain.trainer import nn
from slotrain.trainer.export.folder import export_model
from tests.support.tables import write_records

Export = runpy.run_path(str(Path(__file__).parents[3] / "docs/score_export.py"))["Export"]
SEEN = {"name": "seen", "kind": "sparse", "max_len": 2, "floats": ["dwell", "age"]}
ROWS = [
    {"y": 1, "seen": [5, 6, 7], "dwell": [1.0, 2.0, 3.0], "age": [9.0, 8.0, 7.0]},
    {"y": 0, "seen": [5, 0, 7, 0], "dwell": [4.0, 5.0, 6.0, 0.0], "age": [-1.0, -2.0]},
    {"y": 0, "seen": [0, 6], "dwell": [1.0, 0.5], "age": [3.0]},
    {"y": 1, "seen": [0], "dwell": [0.0], "age": [0.0]},
]
RECORDS = "jsonl", "parquet", "orc", "arrow", "tfrecord"
TOKENS = {"slot_value": "{0}:{1}", "value_slot": "{1}:{0}"}
FORMATS = "csv", "multislot", *RECORDS, *TOKENS


def write(path, rows):
    if (form := path.suffix[1:]) in RECORDS:
        write_records(form, rows, path)
    elif form in TOKENS:
        lines = (
            [TOKENS[form].format(k, one) for k in row for one in np.ravel(row[k])] for row in rows
        )
        path.write_text("\n".join(map(" ".join, lines)))
    elif form == "csv":
        with path.open("w") as stream:
            csv.writer(stream).writerows([rows[0], *map(dict.values, as_text(rows))])
    else:
        cells = ([np.size(v), *np.ravel(v)] for row in rows for v in row.values())
        texts = [" ".join(map(str, cell)) for cell in cells]
        path.write_text("\n".join(map(" ".join, zip(*[iter(texts)] * len(rows[0]), strict=True))))
    return str(path)


def as_text(rows):
    return [{name: "|".join(map(str, np.ravel(v))) for name, v in row.items()} for row in rows]


def fetched(x):
    for name, values in x.sequence_floats("seen").items():
        values.named(name)
    return nn.fc(x.embed("e", 2).named("embedded").flatten(), 1)


def dataset_of(rows, form, folder, keep="last"):
    slots = [Slot("y", "label"), Slot(**SEEN, keep=keep, separator="|" if form == "csv" else None)]
    slots += [Slot("dwell", "skip"), Slot("age", "skip")] * (form == "multislot")
    dataset = QueueDataset()
    dataset.init(batch_size=9, use_var=slots, format=form, padding_key=0)
    dataset.set_filelist([write(folder / f"rows.{form}", rows)])
    return dataset


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("keep", ["first", "last"])
def test_floats_follow_their_keys_through_padding_and_the_cut(form, keep, tmp_path):
    dataset = dataset_of(ROWS, form, tmp_path, keep)
    (step,) = DatasetLoader(dataset, drop_last=False)
    found = Trainer(fetched, dataset).infer(step, ["dwell", "age", "embedded"])
    dwell, age = ([1, 2], [9, 8]) if keep == "first" else ([2, 3], [8, 7])
    assert found["dwell"].tolist() == [dwell, [4, 6], [0.5, 0], [0, 0]]
    assert found["age"].tolist() == [age, [-1, -2], [3, 0], [0, 0]]
    assert found["embedded"].shape == (4, 1, 2)


def job_for(rows, folder):
    slots = [{"name": "y", "kind": "label"}, {"name": "item", "kind": "sparse"}]
    slots += [SEEN | {"separator": "|", "table": "item", "target": "item"}]
    data = {"format": "csv", "train": write(folder / "rows.csv", rows), "slots": slots}
    model, train = {"name": "bst", "hidden": [8]}, {"batch_size": 32, "optimizer": {"lr": 0.01}}
    return {"output": str(folder / "run"), "data": data, "model": model, "train": train}


def test_bst_learns_from_floats_and_scores_alike_everywhere(shop, tmp_path):
    random, rows = np.random.default_rng(0), []
    for count in random.integers(0, 5, 1500):
        dwell, age = random.exponential(30, (2, count)).round(1).tolist()
        seen = random.integers(0, 9, count).tolist()
        rows += [{"y": int(sum(dwell[-2:-1]) > 20), "item": 1, "seen": seen, "dwell": dwell}]
        rows[-1]["age"] = age
    rows = [row for row in rows if len(row["seen"]) != 1]
    summary = run_job(job_for(rows, tmp_path), ["train.epochs=3", "data.valid=0.2"])
    assert summary["valid"]["auc"] > 0.97
    expected, predictor = (
        shop.scores(tmp_path / "run", str(tmp_path / "rows.csv")),
        Predictor(tmp_path / "run"),
    )
    assert predictor.inputs == ["item", "seen", "dwell", "age"]
    np.testing.assert_allclose(predictor.predict(rows), expected[:, 0], 0, 1e-6)
    row = next(row for row in rows if row["seen"])
    context = {name: row[name] for name in ("seen", "dwell", "age")}
    scores = predictor.predict([{"item": 1}] * 2, context=context)
    np.testing.assert_allclose(scores, expected[rows.index(row), 0], 0, 1e-6)
    export_model(str(tmp_path / "run"), str(tmp_path / "out"))
    np.testing.assert_allclose(Export(tmp_path / "out").score(as_text(rows)), expected, 0, 1e-5)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("count", [2, 4])
def test_too_few_or_too_many_floats_make_a_bad_line(form, count, tmp_path):
    dataset = dataset_of([ROWS[1], ROWS[0] | {"dwell": [1.0] * count}], form, tmp_path)
    with pytest.raises(
        InputError, match=f"{form}, \\w+ [23], .*3 keys, but dwell has {count} numb"
    ):
        list(DatasetLoader(dataset, drop_last=False))


def test_an_infinite_float_makes_a_bad_line(tmp_path):
    with pytest.raises(InputError, match=r"rows.csv.*a key's number in dwell is infinite"):
        run_job(job_for([ROWS[0] | {"item": 1, "dwell": [1.0, np.inf, 2.0]}], tmp_path))


@pytest.mark.parametrize("form", ["libsvm", "libffm", "vw"])
@pytest.mark.parametrize("weights", [None, "values"])
def test_a_features_one_value_is_not_taken_for_each_of_its_floats(form, weights):
    slots = [Slot("y", "label"), Slot(**SEEN, weights=weights)]
    with pytest.raises(InputError, match=f"slot seen: {form} has no columns for `floats`"):
        QueueDataset().init(batch_size=9, use_var=slots, format=form)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"max_len": None}, "needs a max_len"),
        ({"kind": "dense", "max_len": None}, "needs a max_len"),
        ({"dtype": "float32"}, "floats need a list of keys"),
        ({"cross": ["a", "b"]}, "a cross reads no column"),
    ],
)
def test_floats_need_a_sequence(change, cause):
    with pytest.raises(InputError, match=cause):
        Slot(**SEEN | change)
