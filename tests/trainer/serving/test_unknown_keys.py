"""Keys that the model does not know: counted by slot, and warned of only where that is a fault."""

import datetime
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain.trainer.serving.inference import Inference


def draw(seed, count=1500):
    random = np.random.default_rng(seed)
    users, member = random.integers(150, size=count), random.random(count) < 0.5
    columns = {
        "click": (users % 2 + member - 1 > random.logistic(size=count)).astype(int),
        "user": [f"u{user}" for user in users],
        "item": [f"i{item % 30}" for item in range(count)],
        "member": member,
        "request": [f"r{seed}-{number}" for number in range(count)],
        "page": [f"p{seed}-{number // 5}" for number in range(count)],
        "day": [f"d{seed}"] * count,
    }
    return pd.DataFrame(columns)


def train(frame, folder, *overrides, data_format="csv"):
    file = folder / f"train.{data_format}"
    getattr(frame, f"to_{data_format}")(file, index=False)
    slots = [{"name": name, "kind": "label" if name == "click" else "sparse"} for name in frame]
    data = {"format": data_format, "train": file, "slots": slots}
    settings = {"batch_size": 64, "workers": 1, "epochs": 3}
    job = {"output": folder / "run", "data": data, "model": {"name": "lr"}, "train": settings}
    run_job(job, overrides)
    return folder / "run/model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(draw(0), tmp_path_factory.mktemp("keys"))


@pytest.fixture
def warned(caplog):
    """The slots that have been warned of."""
    return lambda: [m.split()[1][:-1] for m in caplog.messages if "no trained row" in m]


def counts_of(predictor):
    return predictor._version.model.unknown_keys.by_slot()


def swapped(frame):
    return frame.rename(columns={"user": "item", "item": "user"})


@pytest.mark.parametrize("use", ["predict", "eval", "one call", "many calls"])
@pytest.mark.parametrize(("change", "expected"), [(swapped, ["item", "user"]), (pd.DataFrame, [])])
def test_swapped_columns_are_warned_of_once(model, tmp_path, warned, use, change, expected):
    rows = change(draw(1, 300))
    rows.to_csv(tmp_path / "new.csv", index=False)
    inference = Inference(str(model), [str(tmp_path / "new.csv")], 0, None)
    if use == "predict":
        list(inference.predict())
    elif use == "eval":
        inference.evaluate(importance=True, by=["user"])
    else:
        predictor = Predictor(model)
        for _ in range(2):
            for part in [rows] if use == "one call" else rows.to_dict("records"):
                predictor.predict(part)
            predictor.update(model)
    assert sorted(warned()) == expected


def test_cold_users_are_no_fault(model, warned):
    predictor, rows = Predictor(model), draw(1)
    for _ in range(30):
        predictor.predict(rows[:50].assign(user="new"))
    predictor = Predictor(model)
    predictor.predict(rows.assign(user=rows.user.where(rows.index % 4 == 0, rows.request)))
    assert warned() == []


def test_two_values_in_another_spelling_are_enough(model, warned):
    rows = draw(1, 30)
    Predictor(model).predict(rows.assign(member=rows.member.map({True: "true", False: "false"})))
    assert warned() == ["member"]


@pytest.mark.parametrize(
    "setting",
    [
        "tables.admit_after=4",
        "train.max_steps=40",
        "train.sparse_optimizer={name: ftrl, l1: 1000}",
        "tables={decay: 0.8, sweep_every_steps: 10, min_score: 0.001}",
    ],
)
def test_no_setting_of_the_tables_brings_a_false_alarm(tmp_path, warned, setting):
    Predictor(train(draw(0).drop(columns="page"), tmp_path, setting)).predict(draw(1))
    assert warned() == []


def test_the_weights_alone_are_enough(model, tmp_path, warned):
    shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("state-*"))
    Predictor(tmp_path / "m").predict(draw(1).assign(item=lambda rows: rows.user))
    assert warned() == ["item"]


@pytest.mark.parametrize(("min_shows", "expected"), [(0, ["item", "user"]), (45, ["item"])])
def test_a_shrunk_model_knows_which_keys_come_back(
    model, command, tmp_path, warned, min_shows, expected
):
    """Few users have 45 shows, so that most are unknown even in the right column."""
    command("shrink", model, "-o", tmp_path, "--dtype", "fp16", "--min-shows", min_shows)
    Predictor(tmp_path).predict(draw(1))
    assert warned() == []
    Predictor(tmp_path).predict(swapped(draw(1)))
    assert sorted(warned()) == expected


def test_threads_lose_no_count(model):
    predictor, rows = Predictor(model), draw(1, 1100)
    rows.loc[:99, "user"], rows.loc[:9, "item"] = "new", None
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(predictor.predict, [pa.table(rows)] * 40))
    counts = counts_of(predictor)
    assert (counts["user"], counts["item"]) == ((44000, 4000), (43600, 0))
    assert counts["request"] == (44000, 44000)


def typed(count=240):
    number = np.arange(count)
    hours = pd.Series(pd.date_range("2024-01-01", periods=4, freq="6h")[number % 4])
    days = pd.Series(pd.date_range("2024-01-01", periods=3)[number % 3])
    columns = {
        "click": (number % 12 < 5).astype(int),
        "truth": number % 2 == 0,
        "maybe": pd.array(np.array([True, False, None])[number % 3], "boolean"),
        "hour": hours,
        "exact": (hours + pd.Timedelta(milliseconds=250)).astype("datetime64[ms]"),
        "utc": hours.dt.tz_localize("UTC"),
        "local": hours.dt.tz_localize(datetime.timezone(datetime.timedelta(hours=5.5))),
        "midnight": days,
        "date": days.dt.date,
        "clock": hours.dt.time,
        "whole": (number % 5).astype(float),
    }
    return pd.DataFrame(columns)


@pytest.mark.parametrize("data_format", ["csv", "parquet"])
def test_typed_values_score_as_the_file_that_pandas_wrote_of_them(tmp_path, shop, data_format):
    frame = typed()
    model = train(frame, tmp_path, data_format=data_format)
    expected = shop.scores(model, str(tmp_path / f"train.{data_format}"))[:, 0]
    predictor, dicts = Predictor(model), pa.table(frame).to_pylist()
    forms = [
        frame,
        frame.astype({"truth": "category", "hour": "datetime64[ns]", "maybe": object}),
        frame.assign(date=frame.midnight, midnight=frame.date),
        pa.table(frame),
        dicts,
        [row | {"truth": np.bool_(row["truth"]), "maybe": [row["maybe"]]} for row in dicts],
    ]
    for rows in forms:
        np.testing.assert_array_equal(predictor.predict(rows), expected)
    np.testing.assert_allclose([predictor.predict(row)[0] for row in dicts[:12]], expected[:12])
    assert not any(count.unknown for count in counts_of(predictor).values())


@pytest.mark.parametrize("words", [("True", "False"), ("true", "false"), ("1", "0"), ("Y", "N")])
def test_a_truth_value_takes_the_spelling_that_the_model_knows(tmp_path, words):
    frame = typed()[["click", "truth"]]
    predictor = Predictor(train(frame.assign(truth=np.where(frame.truth, *words)), tmp_path))
    expected = predictor.predict([{"truth": word} for word in (*words, "7")]).tolist()
    assert len(set(expected)) == 3
    for values in [True, False], [True, words[1]], [np.True_, False, 7.0], [True, False, 7]:
        dicts = [{"truth": value} for value in values]
        for rows in dicts, pd.DataFrame(dicts, dtype=object), pd.DataFrame(dicts[::-1])[::-1]:
            if words[0] == "Y":
                with pytest.raises(InputError, match="true and false have many spellings"):
                    predictor.predict(rows)
            else:
                assert predictor.predict(rows).tolist() == expected[: len(values)]
