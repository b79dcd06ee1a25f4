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


@pytest.fixture
def go_on(job, tmp_path):
    def run(origin="run", *overrides, into="next"):
        places = f"train.init_from={tmp_path / origin}", f"output={tmp_path / into}"
        return run_job(job, [*places, *overrides])

    return run


def test_a_job_that_adds_a_feature_skips_what_the_one_before_consumed(job, arrive, go_on, tmp_path):
    for day in 1, 2, 3:
        arrive(day, flipped=day == 2)
    run_job(job)
    # The earlier partitions lack the new slot, whose transform must be fitted without them.
    job["data"]["slots"].append({"name": "new", "kind": "dense", "transform": "standardize"})
    with pytest.raises(InputError, match=r"apart from those that train\.init_from consumed"):
        go_on()

    def arrive_wider(day):
        file = arrive(day) / "part-0"
        file.write_text(file.read_text().replace("\n", f" 1 {day}\n"))

    for day in 0, 4:
        arrive_wider(day)
    summary = go_on()
    assert fates(summary) == [("day=0", "full-000002"), ("day=4", "delta-000003")]
    assert summary["rows"]["read"] == 2 * ROWS
    arrive_wider(5)
    assert fates(go_on())[2:] == [("day=5", "delta-000004")]
    arrive_wider(6)
    assert fates(go_on("next", into="third")) == [("day=6", "full-000005")]
    row = {"x": 1, "site": 1, "day": 1, "new": 1}
    served = Predictor(tmp_path / "next/published/delta-000004")
    assert served.predict(row) == Predictor(tmp_path / "next").predict(row)


def test_with_nothing_new_it_finishes_and_later_goes_on(job, arrive, go_on):
    arrive(1)
    run_job(job)
    assert go_on()["rows"]["read"] == 0
    arrive(2)
    assert fates(go_on("next", into="third")) == fates(go_on()) == [("day=2", "full-000001")]


def test_each_model_of_a_job_brings_the_partitions_that_came_before_it(
    job, arrive, go_on, tmp_path
):
    arrive(1)
    run_job(job)
    arrive(2)
    arrive(3)

    def crash_amid_the_third(status):
        if status["checkpoint_step"] == 49:
            raise CrashError

    with pytest.raises(CrashError):
        run(load_job(job), False, crash_amid_the_third)
    for number, (origin, first) in enumerate(
        {
            "run": ("day=3", "full-000002"),
            "run/checkpoints/step-0000000040": ("day=3", "full-000002"),
            "run/published/full-000000": ("day=2", "full-000001"),
            "run/model/tables": ("day=1", "full-000000"),
        }.items()
    ):
        assert fates(go_on(origin, into=f"next-{number}"))[0] == first
    assert SavedModel(tmp_path / "next-0").steps == 60
    with pytest.raises(InputError, match="has gone on since it wrote"):
        go_on("run/model")


def test_partitions_of_the_same_name_in_another_folder_are_new(
    job, arrive, go_on, tmp_path, caplog
):
    arrive(1)
    run_job(job)
    (tmp_path / "link").symlink_to(tmp_path / "days")
    assert not fates(go_on("run", f"data.train={tmp_path / 'link'}", into="linked"))
    shutil.copytree(tmp_path / "days", tmp_path / "others")
    assert fates(go_on("run", f"data.train={tmp_path / 'others'}")) == [("day=1", "full-000001")]
    assert "so every partition here counts as new" in caplog.text


def test_the_gate_goes_on_only_as_far_as_the_scores_do(job, arrive, go_on):
    arrive(1)
    arrive(2)
    run_job(job)
    # A fifth of the labels turn, so the AUC falls from 1, but stays over `min_auc`.
    file = arrive(3) / "part-0"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text(
        "".join([f"1 {1 - int(line[2])}{line[3:]}" for line in lines[:200]] + lines[200:])
    )
    (same,) = go_on()["partitions"]
    assert "fell from 1.0000" in same["held_back"][0]
    (changed,) = go_on("run", "data.slots.x.kind=skip", into="changed")["partitions"]
    assert changed["before"]["auc"] < 0.9 and changed["published"] == "full-000002"
    # An untrained network would fail this bound, be rewound, and so fail it for ever.
    fresh = "train.init_only=tables", "model.name=wide_deep", "follow.gate.min_auc=0.99"
    (untrained,) = go_on("run", *fresh, into="untrained")["partitions"]
    assert (untrained["before"], untrained["published"]) == (None, "full-000002")


def test_a_job_that_publishes_shrunk_updates_hands_over_its_output_only(
    job, arrive, go_on, command, tmp_path
):
    job["follow"]["shrink"] = {"dtype": "fp16"}
    arrive(1)
    arrive(2)
    run_job(job)
    arrive(3)
    with pytest.raises(InputError, match="delta-000001 is shrunk for serving"):
        go_on("run/published/delta-000001", "train.init_only=tables")
    assert fates(go_on()) == [("day=3", "full-000002")]
    served, row = Predictor(tmp_path / "run/published/delta-000001"), {"x": 1, "site": 1, "day": 3}
    served.update(tmp_path / "next/published/full-000002")
    command("shrink", tmp_path / "next", "-o", tmp_path / "small", "--dtype", "fp16")
    assert served.predict(row) == Predictor(tmp_path / "small").predict(row)
