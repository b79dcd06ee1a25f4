"""Jobs whose model is a function and whose data is a frame."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from slotrain import InputError, Predictor, SlotrainError, nn, run_job
from slotrain.trainer.output.run_folder import RunFolder
from tests.support.jobs import contents

SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "price", "kind": "dense", "transform": "standardize"},
    {"name": "city", "kind": "sparse"},
    {"name": "tags", "kind": "sparse", "weights": "strengths"},
    {"name": "hour", "kind": "sparse", "column": "time", "transform": "hour_of_day"},
    {"name": "age", "kind": "sparse", "column": "user.age"},
    {"name": "shelf", "kind": "skip", "column": "place"},
    {"name": "pair", "kind": "sparse", "cross": ["city", "shelf"]},
]


def draw(rows, seed):
    random = np.random.default_rng(seed)
    city = random.choice(["Oslo", "007", "7", None], rows)
    times = 1_700_000_000_000 + random.integers(0, 10**9, rows)
    return pa.table(
        {
            "click": random.random(rows) < np.where(city == "Oslo", 0.8, 0.2),
            "price": random.normal(20, 5, rows),
            "city": city.tolist(),
            "tags": [["a", "b"][: row % 3] for row in range(rows)],
            "strengths": [[0.5, 2.0][: row % 3] for row in range(rows)],
            "time": pa.array(times, pa.timestamp("ms", "Asia/Tokyo")),
            "user": [{"age": row % 7} for row in range(rows)],
            "place": random.integers(0, 3, rows),
            "day": np.arange(rows) // 100,
        }
    )


TRAIN, VALID = draw(1000, 0), draw(300, 1)
FORMS = {
    "arrow": lambda table: pa.Table.from_batches(table.to_batches(77)),
    "pandas": lambda table: table.to_pandas().astype({"city": "category"}).assign(day=object()),
    "polars": lambda table: pl.from_arrow(table).cast({"city": pl.Categorical}),
}


def net(x, units: int = 4):
    return nn.fc(nn.mlp(nn.concat(x.embed("e", 4).flatten(), x.dense), [units]), 1)


@pytest.fixture
def job(tmp_path):
    train = {"batch_size": 50, "workers": 1, "optimizer": {"lr": 0.02}}
    data = {"train": TRAIN, "valid": VALID, "slots": SLOTS}
    return {"output": tmp_path / "run", "model": net, "data": data, "train": train}


@pytest.mark.parametrize("form", FORMS)
def test_a_frame_trains_the_model_that_its_file_trains(form, job, tmp_path):
    pq.write_table(TRAIN, train := tmp_path / "train.parquet")
    pq.write_table(VALID, valid := tmp_path / "valid.parquet")
    files = {"data.format": "parquet", "data.train": train, "data.valid": valid}
    expected = run_job(job, files | {"output": tmp_path / "files"})
    found = run_job(job, {"data.train": FORMS[form](TRAIN), "data.valid": FORMS[form](VALID)})
    assert found["valid"] == expected["valid"] and found["valid"]["auc"] > 0.7
    assert contents(tmp_path / "run/model") == contents(tmp_path / "files/model")
    assert not (tmp_path / "run/_frames").exists()
    assert job["data"] == {"train": TRAIN, "valid": VALID, "slots": SLOTS} and job["model"] is net


def test_rows_of_a_frame_can_be_held_out_and_values_may_be_mixed(job, tmp_path):
    frame = TRAIN.to_pandas()
    frame["city"] = pd.Series([7, "Oslo", None, "7"] * 250, dtype=object)
    summary = run_job(job, {"data.train": frame, "data.valid": {"column": "day", "from": 8}})
    assert (summary["rows"]["trained"], summary["valid"]["rows"]) == (800, 200)
    assert summary["tables"]["e/city"]["keys"] == 2
    assert len(Predictor(tmp_path / "run").predict(frame)) == 1000


def test_a_run_resumes_only_with_the_same_rows_and_network(job, tmp_path, caplog):
    job["checkpoint"] = {"every_steps": 8}
    run_job(job)
    run, whole = tmp_path / "run", contents(tmp_path / "run/model")
    (run / "summary.json").unlink()
    (run / "model/model.json").unlink()
    before = contents(run)

    def other(x, units: int = 4):
        return net(x, units + 1)

    prices = TRAIN["price"].to_numpy().copy()
    prices[500] += 0.01
    for change, message in [
        ({"data.train": TRAIN.set_column(1, "price", [prices])}, "train: the data frame has chan"),
        ({"data.valid": VALID[::-1]}, "data.valid: the data frame has changed"),
        ({"model": functools.wraps(net)(other)}, "builds another network"),
        ({"model.units": 5}, "model.units was 4 and is now 5"),
    ]:
        with pytest.raises(InputError, match=message):
            run_job(job, change)
        assert contents(run) == before
    with pytest.raises(InputError, match="<function net> was given by a program"):
        run_job(run / "job.yaml")
    resumed = run_job(
        job, {"data.train": FORMS["polars"](TRAIN), "data.valid": FORMS["arrow"](VALID)}
    )
    assert "going on from the checkpoint of step 16" in caplog.text
    assert resumed["rows"]["trained"] == 1000 and contents(run / "model") == whole
    assert run_job(job, {"data.train": TRAIN[:500]}, fresh=True)["rows"]["trained"] == 500


def test_the_frames_of_a_live_run_are_left_alone(job, tmp_path):
    with RunFolder(str(tmp_path / "run")).locked():
        (tmp_path / "run/_frames").mkdir()
        (tmp_path / "run/_frames/train.parquet").write_text("in use")
        with pytest.raises(SlotrainError, match="another run"):
            run_job(job)
    assert contents(tmp_path / "run") == {"_frames/train.parquet": b"in use"}


@pytest.mark.long
def test_frames_on_a_cluster_and_at_a_url(job, tmp_path, ray_cluster, s3):
    run_job(job)
    output = s3.bucket("frames")("run")
    summary = run_job(job, {"output": output, "cluster": {"servers": 1, "readers": 2}})
    assert summary["rows"]["trained"] == 1000
    scores = [Predictor(model).predict(VALID) for model in (output, tmp_path / "run")]
    assert np.array_equal(*scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.format": "csv"}, "data.format: a data frame is read as Parquet"),
        ({"data.train": pl.from_arrow(TRAIN).lazy()}, "data.train: .* collect it first"),
        ({"data.train": [TRAIN, VALID]}, "data.train: give one data frame, not a list"),
        ({"follow": {}}, "follow watches a folder"),
        ({"data.valid": VALID[:0]}, "data.valid: the data frame has no rows"),
        ({"data.train": TRAIN.rename_columns({"city": "cty"})}, "no column 'city'; .* mean cty"),
        ({"data.train": TRAIN.to_pandas().assign(city=object())}, "data.train: slot city"),
        ({"data.train": TRAIN.append_column("city", TRAIN["day"])}, "2 columns are named 'city'"),
        ({"data.train": TRAIN.set_column(0, "click", TRAIN["day"])}, "row 201, slot click"),
        ({"model.unit": 3}, "the override model.unit: .* did you mean units"),
        ({"model": lambda x: x["prise"]}, "test_frames.py, line .* price"),
        ({"train.epochs": 0}, "the override train.epochs: train.epochs"),
    ],
)
def test_mistakes(change, message, job, tmp_path):
    with pytest.raises(InputError, match=message):
        run_job(job, change)
    assert not (tmp_path / "run/_frames").exists()
