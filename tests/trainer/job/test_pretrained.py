"""`tables.by_name.NAME.init_from` and `frozen`."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain._storage import Folder
from slotrain.dataset.formats.convert import key_of_text
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.export.folder import export_model
from slotrain.trainer.job.run import run
from slotrain.trainer.preflight.report import check_job
from tests.support.vectors import (
    FROZEN,
    ITEMS,
    NAMES,
    OWN,
    TABLE,
    VECTORS,
    WIDTH,
    given_rows,
    rows_of,
    saved_table,
    tensors_of,
    vector_job,
    write_rows,
    write_vectors,
)

UNTRAINED = "train.max_steps=0"


@pytest.fixture
def job(tmp_path):
    return vector_job(tmp_path)


class CrashError(Exception):
    pass


def crash(job, *overrides):
    """Leave an unfinished run with a checkpoint."""

    def watch(status):
        if status.get("checkpoint_step") and status["state"] == "saving":
            raise CrashError

    with pytest.raises(CrashError):
        run(load_job(job, overrides), False, watch)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_frozen_rows_stay_have_no_state_and_tell_of_items_never_trained_on(job, tmp_path, mode):
    job["tables"] |= {"sweep_every_steps": 4, "max_keys": 5, "max_unseen_steps": 2, "min_score": 1}
    summary = run_job(job, [FROZEN, f"train.mode={mode}", "train.epochs=3", "tables.admit_after=2"])
    model = tmp_path / "run/model"
    assert rows_of(model) == given_rows()
    assert (saved_table(model).state_floats, saved_table(model).waiting) == (0, 0)
    assert summary["tables"]["embedding/site"]["evicted"]
    assert summary["valid"]["auc"] > 0.95
    cold = run_job(job, ["tables={}", f"output={tmp_path / 'cold'}", "train.epochs=3"])
    assert cold["valid"]["auc"] < 0.7


def test_rows_that_are_not_frozen_learn_on_and_new_keys_join_them(job, tmp_path):
    run_job(job)
    rows, given = rows_of(tmp_path / "run/model"), given_rows()
    moved = [name for name in NAMES if rows[key_of_text(name)] != given[key_of_text(name)]]
    assert len(rows) > ITEMS and len(moved) > 250 and set(moved) <= set(NAMES[:300])


def test_a_key_with_no_frozen_row_reads_as_zeros_in_training_too(job, tmp_path):
    run_job(job, [FROZEN])
    run_job(job, [FROZEN, f"{OWN}.init_range=9", f"output={tmp_path / 'wide'}"])
    assert tensors_of(tmp_path / "wide/model") == tensors_of(tmp_path / "run/model")


def test_a_frozen_model_predicts_and_its_exported_tables_load_as_they_are(job, tmp_path):
    run_job(job, [FROZEN, "model.name=deepfm", "train.epochs=3"])
    scores = Predictor(tmp_path / "run").predict([{"item": name, "site": 1} for name in NAMES])
    assert np.mean((scores > 0.5) == (VECTORS[:, 0] > 0)) > 0.8
    export_model(str(tmp_path / "run"), str(export := tmp_path / "export"))
    tables = json.loads((export / "manifest.json").read_text())["tables"]
    job["tables"]["by_name"] = {
        name: {"init_from": export / t["file"]} for name, t in tables.items()
    }
    run_job(job, ["model.name=deepfm", UNTRAINED, f"output={tmp_path / 'again'}"])
    assert len(tables) == 4
    for name in tables:
        assert rows_of(tmp_path / "again/model", name) == rows_of(tmp_path / "run/model", name)


def _from_pandas(path):
    frame = pd.DataFrame({"id": NAMES, "emb": list(VECTORS.astype(float))})
    frame.astype({"id": "category"}).sample(frac=1, random_state=0).to_parquet(path)


def _in_parts(path):
    path.mkdir()
    (path / "_SUCCESS").touch()
    for n, own in enumerate([slice(150), slice(150, 150), slice(150, None)]):
        vectors = pa.array(list(VECTORS[own]), pa.list_(pa.float32()))
        write_vectors(path / f"part-{n}", id=pa.array(NAMES[own], pa.string()), vector=vectors)


WRITERS = {
    "pandas, shuffled, with categories and doubles": _from_pandas,
    "pandas, by its index": lambda path: pd.DataFrame({"v": list(VECTORS)}, NAMES).to_parquet(path),
    "polars": lambda path: pl.DataFrame({"v": VECTORS, "id": NAMES}).write_parquet(path),
    "a folder": _in_parts,
    "a tensor": lambda path: write_vectors(
        path, id=NAMES, v=pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS)
    ),
    "Spark's vectors": lambda path: write_vectors(
        path,
        id=NAMES,
        v=pa.array(
            [{"type": 1, "values": row} for row in VECTORS.tolist()],
            pa.struct(
                {
                    "type": pa.int8(),
                    "size": pa.int32(),
                    "indices": pa.list_(pa.int32()),
                    "values": pa.list_(pa.float64()),
                }
            ),
        ),
    ),
    "signed keys": lambda path: write_vectors(
        path, k=np.array(list(given_rows()), np.uint64).view(np.int64), v=list(VECTORS)
    ),
    "the slot's name among others": lambda path: write_vectors(
        path, title=NAMES[::-1], item=[f" {name}" for name in NAMES], v=list(VECTORS)
    ),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_files_as_people_write_them_give_the_same_rows(job, tmp_path, monkeypatch, writer):
    monkeypatch.chdir(tmp_path)
    WRITERS[writer](tmp_path / "2026")
    run_job(job, [f"{OWN}.init_from=2026", UNTRAINED])
    assert rows_of(tmp_path / "run/model") == given_rows()


def test_half_floats_load_from_a_url(job, tmp_path, s3):
    halves = VECTORS.astype(np.float16)
    file = write_vectors(tmp_path / "halves", item=NAMES, vector=list(halves))
    (folder := Folder(s3.bucket("vectors")("items"))).write("v.parquet", file.read_bytes())
    job["tables"]["by_name"][TABLE]["init_from"] = folder.follow("v.parquet")
    run_job(job, [FROZEN])
    assert rows_of(tmp_path / "run/model") == given_rows(halves)


GOOD = [1.0] * WIDTH
TWO = NAMES[:2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"k": TWO, "v": [GOOD, [1.0] * 3]},
            "row 2, column 'v': .*3.*the table's rows have width 4",
        ),
        ({"k": TWO, "v": [[1.0] * 5] * 2}, "row 1, column 'v': .*5.*the table's rows have width 4"),
        ({"k": ["7", "a", "7.0"], "v": [GOOD] * 3}, "row 3: it has the same key, 7, as .*row 1"),
        ({"k": ["a", None], "v": [GOOD] * 2}, "row 2, column 'k': it is empty"),
        ({"k": ["a", " "], "v": [GOOD] * 2}, "row 2, column 'k': it is empty"),
        ({"k": [1, 1.5], "v": [GOOD] * 2}, "row 2, column 'k': .*1.5"),
        ({"k": TWO, "v": [GOOD, None]}, "row 2, column 'v': .* null, NaN or infinite"),
        ({"k": TWO, "v": [GOOD, []]}, "row 2, column 'v': "),
        *(
            ({"k": TWO, "v": [GOOD, [1.0, bad, 1.0, 1.0]]}, "row 2, column 'v': .* NaN or infinite")
            for bad in (None, np.nan, -np.inf, 1e300)
        ),
        ({"a": TWO, "b": TWO, "v": [GOOD] * 2}, "could be any of 'a', 'b'"),
        ({"key": TWO, "item": TWO, "v": [GOOD] * 2}, "could be any of 'key', 'item'"),
        ({"sku": TWO, "value": [2, 4], "v": [GOOD] * 2}, "could be any of 'sku', 'value'"),
        ({"__index_level_0__": [2, 4], "v": [GOOD] * 2}, "may be row numbers.*rename_axis"),
        ({"v": [GOOD] * 2}, "values or keys, and there is none"),
        ({"k": TWO, "v": [GOOD] * 2, "w": [GOOD] * 2}, "lists of numbers, and it has 'v', 'w'"),
        ({"k": TWO, "e0": [1.0, 2.0]}, "lists of numbers, and none of 'k', 'e0' does"),
        ({"k": pa.nulls(0, pa.string()), "v": pa.nulls(0, pa.list_(pa.float32()))}, "has no rows"),
        ({"k": ["Item 1"], "v": [GOOD]}, r"none of the \d+ keys of item in the first rows"),
    ],
)
def test_a_bad_file_is_named_by_check_and_before_training(job, tmp_path, columns, message):
    write_vectors(tmp_path / "vectors.parquet", **columns)
    for attempt in lambda: check_job(load_job(job)), lambda: run_job(job):
        with pytest.raises(InputError, match=f"{OWN}.init_from: .*{message}"):
            attempt()


def test_a_fault_far_into_a_file_has_its_row(job, tmp_path):
    rows = np.ones((100_000, WIDTH), np.float32)
    rows[90_000, 1] = np.nan
    vectors = pa.FixedSizeListArray.from_arrays(rows.ravel(), WIDTH)
    write_vectors(tmp_path / "vectors.parquet", key=np.arange(len(rows)), weights=vectors)
    with pytest.raises(InputError, match="row 90001,"):
        check_job(load_job(job))


def test_settings_that_cannot_work_are_refused(job, tmp_path):
    file = tmp_path / "vectors.parquet"
    for overrides, message in {
        (f"tables.by_name.embedding.init_from={file}",): f"embedding has 2; name one, as in {OWN}",
        ("data.slots.site.kind=skip", f"tables.by_name.embedding.init_from={file}"): "table too",
        ("tables.by_name.embedding.frozen=true",): "embedding/site is frozen but starts with no",
        (f"{OWN}.init_from={tmp_path / 'train.csv'}",): "init_from: cannot read .*train.csv",
        (f"{OWN}.init_from={tmp_path / 'none'}",): "init_from: no file matches",
        ("tables.frozen=true",): "there is no such key",
    }.items():
        with pytest.raises(InputError, match=message):
            check_job(load_job(job, overrides))


def test_check_tells_how_many_keys_have_a_vector(job):
    report = "\n".join(check_job(load_job(job, [FROZEN])))
    assert re.search(rf"table {TABLE}: 400 rows from .*, which has 29\d of the 4\d\d keys", report)
    assert "for 407 keys" in report


@pytest.mark.parametrize("frozen", ["true", "false"])
def test_a_resumed_run_gives_the_same_model_unless_the_file_has_changed(
    job, tmp_path, monkeypatch, caplog, frozen
):
    settings = f"{OWN}.frozen={frozen}", "checkpoint.every_steps=7"
    run_job(job, [*settings, f"output={tmp_path / 'undisturbed'}"])
    crash(job, *settings)
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    shutil.copytree(tmp_path / "run", tmp_path / "changed")
    for file in (tmp_path / "damaged/checkpoints").rglob("dense.safetensors"):
        file.write_bytes(b"")
    monkeypatch.chdir(tmp_path)
    for output in "run", "damaged":
        run_job(job, [*settings, f"output={output}", f"{OWN}.init_from=vectors.parquet"])
        assert tensors_of(tmp_path / output / "model") == tensors_of(tmp_path / "undisturbed/model")
    write_vectors(tmp_path / "vectors.parquet", item=NAMES[1:], vector=list(VECTORS[1:]))
    changed = f"{OWN}.init_from: {tmp_path / 'vectors.parquet'} has changed"
    with pytest.raises(InputError, match=changed):
        run_job(job, [*settings, "output=changed"])
    check_job(load_job(job, [*settings, "output=changed"]))
    assert changed in caplog.text


def test_a_table_from_an_earlier_model_can_be_frozen_and_thawed(job, tmp_path, caplog):
    job["tables"] = {}

    def go_on(earlier, name, *overrides):
        origin = [f"train.init_from={tmp_path / earlier}"] * bool(earlier)
        run_job(job, [f"output={tmp_path / name}", *origin, *overrides])
        return rows_of(tmp_path / name / "model"), saved_table(tmp_path / name / "model")

    first, _ = go_on("", "first", "train.sparse_optimizer=adam")
    rows, saved = go_on("first", "frozen", FROZEN, "train.sparse_optimizer=adam")
    assert (rows, saved.state_floats) == (first, 0) and "starts afresh" not in caplog.text
    rows, saved = go_on("frozen", "thawed")
    assert rows != first and saved.state_floats == 1


def test_day_after_day_the_same_file_undoes_nothing_but_another_replaces_the_table(job, tmp_path):
    def rows(earlier, name, *overrides):
        origin = f"train.init_from={tmp_path / earlier}", f"output={tmp_path / name}"
        run_job(job, [*origin, UNTRAINED, *overrides])
        return rows_of(tmp_path / name / "model")

    run_job(job)
    learnt = rows_of(tmp_path / "run/model")
    assert rows("run", "second") == rows("second", "third") == learnt != given_rows()
    assert rows("run", "frozen", FROZEN) == given_rows()
    write_vectors(tmp_path / "vectors.parquet", item=NAMES, vector=list(-VECTORS))
    assert rows("third", "fourth") == given_rows(-VECTORS)


def test_deltas_leave_frozen_rows_out(job, tmp_path):
    for day in "12":
        (folder := tmp_path / "days" / day).mkdir(parents=True)
        write_rows(folder / "rows.csv", range(300))
        (folder / "_SUCCESS").touch()
    following = "follow={idle_minutes: 0, gate: null}", f"data.train={tmp_path / 'days'}"
    run_job(job, [FROZEN, *following])
    full, delta = (tmp_path / "run/published" / name for name in ("full-000000", "delta-000001"))
    assert rows_of(delta) == given_rows()
    assert rows_of(delta, "embedding/site") != rows_of(full, "embedding/site")
    (weights,) = delta.glob("tables/weights-*")
    assert weights.stat().st_size < VECTORS.nbytes / 4


def test_inspect_names_the_file_of_a_pretrained_table(job, tmp_path, command):
    run_job(job, [UNTRAINED])
    printed = command("inspect", tmp_path / "run")
    assert f"pretrained rows of {TABLE}: " in printed and "went on from" not in printed
