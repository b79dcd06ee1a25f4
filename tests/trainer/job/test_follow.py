import gzip
import shutil

import numpy as np
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain._storage import Folder
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job.run import run
from slotrain.trainer.network.saved import SavedModel
from tests.support.jobs import contents

ROWS = 1000


class CrashError(Exception):
    pass


@pytest.fixture
def job(tmp_path):
    (tmp_path / "days").mkdir()
    slots = [
        {"name": "y", "kind": "label"},
        {"name": "x", "kind": "dense", "transform": "standardize"},
        {"name": "site", "kind": "sparse"},
        {"name": "day", "kind": "sparse"},
    ]
    return {
        "output": tmp_path / "run",
        "data": {"train": tmp_path / "days", "slots": slots},
        "model": {"name": "lr"},
        "train": {"batch_size": 50, "workers": 2},
        "follow": {"idle_minutes": 0, "full_every": 3},
        "checkpoint": {"every_steps": 7, "keep": 1},
    }


@pytest.fixture
def arrive(tmp_path):
    def write(day, flipped=False, finished=True):
        folder = tmp_path / "days" / f"day={day}"
        folder.mkdir(exist_ok=True)
        lines = (
            f"1 {int((n % 5 < 2) != flipped)} 1 {n % 3 + day} 1 {n % 5} 1 {day}\n"
            for n in range(ROWS)
        )
        (folder / "part-0").write_text("".join(lines))
        if finished:
            (folder / "_SUCCESS").touch()
        return folder

    return write


def fates(summary):
    return [(record["name"], record["published"]) for record in summary["partitions"]]


def test_each_finished_partition_is_measured_trained_and_published_once(job, arrive, tmp_path):
    first = arrive(1)
    arrive(2, finished=False)
    arrive(3)
    assert fates(run_job(job)) == [("day=1", "full-000000"), ("day=3", "delta-000001")]
    shutil.rmtree(first)
    arrive(2)
    arrive(4)
    summary = run_job(job)
    assert fates(summary)[2:] == [("day=2", "delta-000002"), ("day=4", "full-000003")]
    assert summary["rows"]["read"] == summary["rows"]["trained"] == 4 * ROWS
    assert [record["before"] and record["before"]["auc"] for record in summary["partitions"]] == [
        None,
        1,
        1,
        1,
    ]
    assert contents(tmp_path / "run/published/full-000003") == contents(tmp_path / "run/model")


def test_a_partition_that_arrives_while_it_waits_is_taken(job, arrive):
    arrive(1)

    def watch(status):
        if status["state"] == "waiting":
            arrive(2)

    overrides = "follow.idle_minutes=0.03", "follow.poll_seconds=0.1"
    assert len(run(load_job(job, overrides), False, watch)["partitions"]) == 2


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_flipped_labels_are_held_back_and_unlearnt(job, arrive, tmp_path, caplog, mode):
    for day in 1, 2, 3:
        arrive(day, flipped=day == 2)
    # Unshuffled, since the order of a partition's rows depends on how many came before it.
    job["data"]["shuffle"] = False
    summary = run_job(job, [f"train.mode={mode}"])
    assert fates(summary) == [("day=1", "full-000000"), ("day=2", None), ("day=3", "delta-000001")]
    assert "day=2 is held back, and unlearnt: AUC on the partition" in caplog.text
    assert (summary["rows"]["trained"], summary["rows"]["held_out"]) == (2 * ROWS, ROWS)
    assert summary["tables"]["linear/day"]["keys"] == 2
    if mode == "sync":
        shutil.rmtree(tmp_path / "days/day=2")
        run_job(job, [f"output={tmp_path / 'spared'}"])
        weights = (SavedModel(tmp_path / name).weights() for name in ("run", "spared"))
        run_weights, spared_weights = weights
        np.testing.assert_equal(run_weights, spared_weights)


def test_validation_data_guards_even_the_first_update(job, arrive):
    arrive(1, flipped=True)
    summary = run_job(job, [f"data.valid={arrive(2)}", "follow.gate.rewind=false"])
    assert "AUC on data.valid" in summary["partitions"][0]["held_back"][0]
    assert summary["rows"]["trained"] == 2 * ROWS


@pytest.mark.parametrize("shrink", [None, {"dtype": "fp16", "min_shows": 300}])
def test_a_restart_at_any_point_neither_skips_nor_repeats(job, arrive, tmp_path, shrink):
    job["follow"]["shrink"] = shrink
    for day in 1, 2, 3:
        arrive(day, flipped=day == 2)
    undisturbed, seen = run_job(job, [f"output={tmp_path / 'undisturbed'}"]), set()

    def crash_at_each_new_point(status):
        point = status["state"], status["step"], status["checkpoint_step"]
        if status["state"] in ("saving", "loading") and point not in seen:
            seen.add(point)
            raise CrashError

    summary = None
    while summary is None:
        try:
            summary = run(load_job(job), False, crash_at_each_new_point)
        except CrashError:
            continue
    assert len(seen) > 15
    assert summary["partitions"] == undisturbed["partitions"]
    assert contents(tmp_path / "run/published") == contents(tmp_path / "undisturbed/published")


def test_a_folder_with_no_partition_is_named(job, tmp_path):
    with pytest.raises(InputError, match=r"no folder in .*days has data and a _SUCCESS"):
        run_job(job)
    with pytest.raises(InputError, match="follow needs a folder"):
        run_job(job, [f"data.train={tmp_path / 'dyas'}"])


def test_a_partition_whose_files_hold_no_rows_is_passed_over(job, arrive):
    for day in 1, 3:
        (arrive(day) / "part-0").rename(packed := arrive(day) / "part-0.gz")
        packed.write_bytes(gzip.compress(b""))
    arrive(2)
    arrive(4)
    assert [name for name, _ in fates(run_job(job))] == ["day=2", "day=4"]


def test_a_partition_that_max_steps_cut_short_is_not_trained_again(job, arrive):
    arrive(1)
    assert (
        run_job(job, ["train.max_steps=9"])["rows"] == run_job(job, ["train.max_steps=9"])["rows"]
    )


@pytest.mark.parametrize("dataset", ["in_memory", "queue"])
def test_a_partition_with_nothing_to_train_on_is_counted_and_passed_over(
    job, arrive, tmp_path, dataset
):
    (arrive(1) / "part-0").write_text("1 7 1 1 1 1 1 1\n" * 3)
    arrive(2)
    (arrive(3) / "part-0").write_text("1 0 1 1 1 1 1 1\n" * 70_000)
    job["data"] |= {"dataset": dataset, "max_bad_lines": 5, "sample_negatives": 1e-9}
    job["follow"]["gate"] = None
    summary = run_job(job)
    assert fates(summary) == [("day=1", None), ("day=2", "full-000000"), ("day=3", None)]
    assert summary["partitions"][1]["before"] is None
    assert (summary["rows"]["rejected"], summary["rows"]["read"]) == (3, ROWS + 70_003)
    assert len((tmp_path / "run/rejected.jsonl").read_text().splitlines()) == 3
    arrive(4)
    summary = run_job(job)
    assert fates(summary)[2:] == [("day=3", None), ("day=4", "delta-000001")]
    assert summary["rows"]["read"] == 2 * ROWS + 70_003


def test_a_rerun_that_fails_as_it_saves_leaves_the_earlier_model(
    job, arrive, tmp_path, monkeypatch
):
    arrive(1)
    run_job(job)
    earlier, write = SavedModel(tmp_path / "run"), Folder.write

    def fail_at_the_models_manifest(folder, name, *rest):
        if name == "model.json" and "/run/model" in str(folder):
            raise CrashError
        write(folder, name, *rest)

    arrive(2)
    with monkeypatch.context() as patch, pytest.raises(CrashError):
        patch.setattr(Folder, "write", fail_at_the_models_manifest)
        run_job(job, ["follow.full_every=1"])
    assert SavedModel(tmp_path / "run").checksum == earlier.checksum
    assert len(Predictor(tmp_path / "run").predict({"x": 1, "site": 1, "day": 1})) == 1
    run_job(job)
    assert contents(tmp_path / "run/published/full-000001") == contents(tmp_path / "run/model")
