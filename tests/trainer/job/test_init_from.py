import csv
import shutil

import numpy as np
import pytest

from slotrain import InputError, run_job
from slotrain._storage import Folder
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.table.records import hash_ranges
from slotrain.trainer.network.saved import SavedModel
from tests.support.jobs import contents
from tests.support.models import GENERAL
from tests.support.vectors import rows_of, tensors_of

SLOTS = {
    "y": {"kind": "label"},
    "price": {"kind": "dense", "transform": "standardize"},
    "age": {"kind": "dense"},
    "item": {"kind": "sparse"},
    "seen": {"kind": "sparse", "separator": "|", "table": "item", "max_len": 3, "target": "item"},
    "site": {"kind": "sparse"},
    "city": {"kind": "sparse"},
    "rank": {"kind": "dense"},
}
MONDAY = ["y", "price", "age", "item", "seen", "site"]


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("days"), np.random.default_rng(0)
    for day, name in enumerate(["monday", "tuesday"]):
        with (folder / name).open("w") as file:
            csv.writer(file).writerow(SLOTS)
            for price, age, rank, *keys in random.integers(9, size=(500, 8)):
                item, site, city, *seen = keys
                label = int(price + item + city > 12)
                row = (
                    label,
                    price + 3 * day,
                    age / 9,
                    item,
                    f"{seen[0]}|{seen[1]}",
                    site,
                    city,
                    rank,
                )
                csv.writer(file).writerow(row)
    return folder


@pytest.fixture
def day(days, tmp_path):
    def run(name, slots, *overrides):
        declared = [{"name": slot, **SLOTS[slot]} for slot in slots]
        data = {"format": "csv", "train": days / name, "valid": days / "tuesday", "slots": declared}
        job = {"output": tmp_path / name, "data": data, "model": {"hidden": [12]}}
        origin = [f"train.init_from={tmp_path / 'monday/model'}"] * (name == "tuesday")
        return run_job(job, ["train.batch_size=50", "train.optimizer.lr=0.02", *origin, *overrides])

    return run


@pytest.mark.parametrize(
    "model",
    [
        *([f"model.name={name}"] for name in GENERAL if name != "wukong"),
        ["model.name=dcn_v2", "model.structure=parallel", "model.cross_rank=3"],
        ["model.name=final_mlp", "model.context=[site]", "model.batch_norm=true"],
    ],
    ids=" ".join,
)
def test_with_new_and_reordered_slots_the_scores_are_yesterdays(day, model, caplog):
    monday = day("monday", MONDAY, *model)["valid"]
    slots = ["city", "site", "rank", "age", "seen", "price", "item", "y"]
    tuesday = day("tuesday", slots, *model, "train.max_steps=0")["valid"]
    for measure in "auc", "logloss", "calibration":
        assert tuesday[measure] == pytest.approx(monday[measure], abs=1e-5)
    assert "new slots: city, rank" in caplog.text


def test_a_new_slot_learns_and_a_dropped_one_is_reported(day, tmp_path, caplog):
    caplog.set_level("INFO")
    monday = day("monday", MONDAY, "train.epochs=5")
    tuesday = day("tuesday", ["y", "price", "item", "seen", "city"], "train.epochs=5")
    assert tuesday["valid"]["auc"] > monday["valid"]["auc"] + 0.03
    for line in "dropped slots: age, site", "dropped tables: embedding/site", "% of the keys":
        assert line in caplog.text
    first, second = (SavedModel(tmp_path / name) for name in ("monday", "tuesday"))
    assert second.description.data.slots[1].mean == first.description.data.slots[1].mean
    assert second.description.lineage[0]["checksum"] == first.checksum


def test_two_runs_equal_one_over_both_days(train, clicks, tmp_path):
    """So rows, optimizer state, counts and the schedule's place all carry over."""
    job = "data.shuffle=false", "train.batch_size=100", "train.schedule.warmup_steps=50"
    train(*job, into="both")
    train(*job, f"data.train={clicks.parent}/train/part-0000[01]", into="first")
    rest = f"data.train={clicks.parent}/train/part-00002", f"train.init_from={tmp_path / 'first'}"
    train(*job, *rest, into="second")
    both, second = (contents(tmp_path / name / "model") for name in ("both", "second"))
    assert [name for name in both if both[name] != second.get(name)] == ["model.json"]


def test_an_origin_that_cannot_serve_is_refused(day, days, tmp_path):
    day("monday", MONDAY)
    (tmp_path / "strangers").write_text("y,price,age,item,seen,site\n1,1,1,a,b,c\n")
    for override, message in {
        "model.hidden=[7]": r"fc_?\d*\.weight has the shape \[\d+, 12\] in .* but \[\d+, 7\]",
        "model.embedding_dim=3": "has width 8 in",
        f"data.train={tmp_path / 'strangers'}": "none of the keys",
        f"train.init_from={tmp_path / 'tuesday/model'}": "is inside output",
        f"train.init_from={days}": "is not a saved model",
    }.items():
        with pytest.raises(InputError, match=message):
            day("tuesday", MONDAY, override)


def keys_of(model):
    snapshot = Snapshot(Folder(model / "tables"))
    return {
        (table, key)
        for table in range(len(snapshot.manifest.tables))
        for span in hash_ranges(snapshot.manifest.bits)
        for key in snapshot.records(table, False, span).hashes.tolist()
    }


@pytest.mark.long
def test_two_days_of_real_clicks_come_close_to_one_run(real_data, tmp_path):
    parts = sorted((real_data / "criteo/train").iterdir())

    def auc(name, files, **train):
        data = {"format": "criteo", "train": files, "valid": real_data / "criteo/valid.tsv.gz"}
        return run_job({"output": tmp_path / name, "data": data, "train": train})["valid"]["auc"]

    whole = auc("whole", parts)
    auc("first", parts[:2])
    second = auc("second", parts[2:], init_from=tmp_path / "first/model")
    print(f"one run: {whole:.4f}; two days: {second:.4f}")
    assert second == pytest.approx(whole, abs=0.003)
    assert keys_of(tmp_path / "first/model") < keys_of(tmp_path / "second/model")


def test_with_only_the_tables_the_network_and_the_labels_can_change(day, tmp_path, caplog):
    day("monday", MONDAY, "model.name=deepfm")
    monday, tuesday = tmp_path / "monday/model", tmp_path / "tuesday/model"
    classes = "data.slots.y.kind=skip", "data.slots.rank={name: rank, kind: label, classes: 9}"
    for number, change in enumerate([["model.hidden=[7, 5]"], classes]):
        slots, change = [*MONDAY, "rank"], ["model.name=deepfm", *change]
        with pytest.raises(InputError, match=r"`train\.init_only: tables` takes just the tables"):
            day("tuesday", slots, *change)
        day("tuesday", slots, *change, "train.init_only=tables", "train.max_steps=0")
        assert rows_of(tuesday) == rows_of(monday)
        assert rows_of(tuesday, "linear/item") == ({} if number else rows_of(monday, "linear/item"))
        cold = tmp_path / f"cold-{number}"
        day("tuesday", slots, *change, "train.init_from=", "train.max_steps=0", f"output={cold}")
        np.testing.assert_equal(SavedModel(tuesday).weights(), SavedModel(cold).weights())
        shutil.rmtree(tuesday.parent)
    assert "a number for each output, which start empty: linear/item" in caplog.text


def test_a_bare_snapshot_gives_what_the_tables_of_its_model_do(day, tmp_path):
    """So the schedule starts again in both, and dense transforms are fitted again."""
    day("monday", MONDAY)
    shutil.copytree(tmp_path / "monday/model/tables", tmp_path / "snapshot")
    only = "train.init_only=tables", "train.schedule.warmup_steps=8"
    day("tuesday", MONDAY, *only)
    bare = f"train.init_from={tmp_path / 'snapshot'}", f"output={tmp_path / 'bare'}"
    day("tuesday", MONDAY, *only, *bare)
    assert tensors_of(tmp_path / "bare/model") == tensors_of(tmp_path / "tuesday/model")


def test_tables_alone_keep_their_buckets_and_lose_rows_whose_meaning_changed(day, tmp_path):
    buckets = "data.slots.price={name: price, kind: dense, transform: bucketize, quantiles: 3}"
    day("monday", MONDAY, buckets)
    only = "train.init_only=tables", "train.max_steps=0"
    summary = day("tuesday", MONDAY, buckets, *only, "data.slots.site.pool=mean")
    monday, tuesday = (SavedModel(tmp_path / name).description for name in ("monday", "tuesday"))
    assert tuesday.data.slots[1].bounds == monday.data.slots[1].bounds
    keys = {name: table["keys"] for name, table in summary["tables"].items()}
    assert keys == {"embedding/price": 3, "embedding/item": 9, "embedding/site": 0}


def test_tables_that_cannot_be_taken_are_refused(day):
    day("monday", MONDAY)
    for slots, override, message in [
        (MONDAY, "model.embedding_dim=3", "has width 8 in .* keep that model's embedding_dim"),
        (["y", "city"], "seed=0", "no table in .* fits one of this job's"),
        (MONDAY, "train.init_from=", "init_only needs init_from"),
    ]:
        with pytest.raises(InputError, match=message):
            day("tuesday", slots, "train.init_only=tables", override)


@pytest.mark.parametrize("origin", ["small", "small/tables"])
@pytest.mark.parametrize("only", ["tables", "null"])
def test_a_shrunk_origin_is_refused_before_any_work(train, clicks, command, tmp_path, origin, only):
    train()
    command("shrink", tmp_path / "run", "-o", tmp_path / "small")
    settings = f"train.init_from={tmp_path / origin}", f"train.init_only={only}"
    for name in "check", "train":
        with pytest.raises(InputError, match=f"train.init_from: .*{origin} is shrunk for serving"):
            command(name, clicks, f"output={tmp_path / 'next'}", *settings)
    assert not (tmp_path / "next").exists()
