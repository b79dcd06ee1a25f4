"""`slotrain shrink`, and what the other commands make of its models."""

import json
import os
import re
import shutil

import numpy as np
import pytest

from slotrain import InputError, Predictor
from slotrain._storage import Folder
from tests.support.jobs import contents, slotrain


@pytest.fixture
def small(command, model, tmp_path):
    command("shrink", model, "-o", tmp_path / "small", "--dtype", "int8")
    return tmp_path / "small"


def serving_bytes(model):
    return sum(file.stat().st_size for file in model.glob("tables/weights-*"))


@pytest.mark.parametrize(("dtype", "bound"), [("fp32", 0), ("fp16", 1e-3), ("int8", 1e-2)])
def test_it_scores_nearly_as_its_source_and_says_so(command, model, shop, tmp_path, dtype, bound):
    small, valid = tmp_path / "new/small", [shop.file, shop.train_file]
    printed = command("shrink", model.parent, "-o", small, "--dtype", dtype, "--valid", *valid)
    names = [re.sub(r"-.*", "", name) for name in sorted(contents(small))]
    assert names == ["dense.safetensors", "model.json", "tables/manifest.json", "tables/weights"]
    difference = np.abs(shop.scores(small) - shop.scores(model)).max()
    assert bound / 1000 <= difference <= bound
    np.testing.assert_allclose(
        Predictor(small).predict(shop.rows), shop.scores(small)[:, 0], 0, 1e-6
    )
    assert f"{serving_bytes(model):,} before, {serving_bytes(small):,} after" in printed
    for title, own in ("before", model), ("after", small):
        auc = json.loads(command("eval", own, *valid, "--json"))["auc"]
        assert f"{title}: 2,600 rows, AUC {auc:.4f}" in printed


def test_export_and_inspect_open_it(command, model, small, tmp_path):
    command("export", small, "-o", tmp_path / "exported")
    assert (tmp_path / "exported/model.onnx").exists()
    facts = json.loads(command("inspect", small, "--json"))["model"]
    assert facts["shrunk"] == {"min_shows": 0, "dtype": "int8"}
    assert all(one["bytes"] == one["keys"] * (12 + one["width"]) for one in facts["tables"])
    assert "shrunk for serving: min_shows 0, dtype int8" in command("inspect", small)
    (was,), (now,) = (
        json.loads(command("inspect", own, "--row", "city=Oslo", "--json"))["rows"]
        for own in (model, small)
    )
    np.testing.assert_allclose(now["weights"], was["weights"], 0, np.ptp(was["weights"]) / 400)
    assert "has no counts" in command("inspect", small, "--row", "city=Oslo")
    assert "has no row" in command("inspect", small, "--row", "city=Bern")


def test_a_delta_or_a_checkpoint_gives_a_model_of_its_own(command, published, tmp_path):
    run = published[0].parents[1]
    sources = run, published[-1], max((run / "checkpoints").iterdir())
    for number, source in enumerate(sources):
        command("shrink", source, "-o", tmp_path / str(number), "--dtype=int8", "--min-shows=30")
    assert contents(tmp_path / "0") == contents(tmp_path / "1") == contents(tmp_path / "2")


def test_the_weights_alone_do_but_for_min_shows(command, model, small, shop, tmp_path):
    left_out = shutil.ignore_patterns("state-*", "optimizer*")
    bare = shutil.copytree(model, tmp_path / "bare", ignore=left_out)
    with pytest.raises(InputError, match=r"--min-shows needs the keys' counts.*bare/tables"):
        command("shrink", bare, "-o", tmp_path / "out", "--min-shows", 2)
    command("shrink", bare, "-o", tmp_path / "out", "--dtype", "int8")
    assert np.array_equal(shop.scores(tmp_path / "out"), shop.scores(small))


def test_leaving_out_every_key_is_warned_of(command, model, shop, tmp_path, caplog):
    command("shrink", model, "-o", tmp_path, "--min-shows", 1e300)
    assert "every key now reads as zeros" in caplog.text
    assert np.isfinite(shop.scores(tmp_path)).all()


def test_a_refusal_changes_nothing(command, model, small, tmp_path):
    source, out = shutil.copytree(model, tmp_path / "source"), tmp_path / "out"
    damaged = shutil.copytree(model, tmp_path / "damaged")
    (damaged / "dense.safetensors").write_text("cut")
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for arguments, message in (
        ([source, "-o", source], "source holds dense.safetensors; choose a new or empty"),
        ([source, "-o", small], "small holds"),
        ([source, "-o", tmp_path], "holds damaged"),
        ([source, "-o", tmp_path / "notes.txt"], "it is not a folder"),
        ([source, "-o", tmp_path / "notes.txt/out"], "cannot write"),
        ([small, "-o", out], "small is shrunk already"),
        ([source, "-o", out, "--valid", tmp_path / "none.csv"], "none.csv"),
        ([source, "-o", out, "--min-shows", "inf"], "min_shows: should be a finite"),
        ([source, "valid.csv", "-o", out], "to measure on valid.csv, give --valid"),
        ([damaged, "-o", out], "dense.safetensors is damaged"),
        ([damaged, "-o", tmp_path / "empty"], "dense.safetensors is damaged"),
    ):
        with pytest.raises(InputError, match=message):
            command("shrink", *arguments)
        assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_the_folder_appears_only_when_it_is_whole(command, model, tmp_path, monkeypatch):
    write, seen = Folder.write, []

    def watched(folder, *rest):
        write(folder, *rest)
        seen.append((tmp_path / "out").exists())

    monkeypatch.setattr(Folder, "write", watched)
    command("shrink", model, "-o", tmp_path / "out")
    assert seen == [False] * 4 and os.listdir(tmp_path) == ["out"]


def test_training_refuses_it(small, shop, tmp_path):
    with pytest.raises(InputError, match=r"train\.init_from: .*small is shrunk for serving"):
        shop.train(tmp_path / "next", f"train.init_from={small}")
    shop.train(tmp_path / "run", "train.max_steps=2", "checkpoint.every_steps=1")
    shutil.rmtree(tmp_path / "run/model")
    (tmp_path / "run/summary.json").unlink()
    shutil.rmtree(checkpoint := max((tmp_path / "run/checkpoints").iterdir()))
    shutil.copytree(small, checkpoint)
    with pytest.raises(InputError, match="is shrunk for serving"):
        shop.train(tmp_path / "run", "train.max_steps=2")
    assert contents(checkpoint) == contents(small)


def test_it_reads_and_writes_urls(command, model, small, shop, s3):
    url = s3.bucket("shrunk")
    for name, content in contents(model).items():
        Folder(url("whole")).write(name, content)
    printed = command(
        "shrink", url("whole"), "-o", url("small"), "--dtype=int8", "--valid", shop.file
    )
    assert "hush" not in printed
    folder = Folder(url("small"))
    assert {name: folder.read(name).tobytes() for name in folder.files()} == contents(small)
    with pytest.raises(InputError, match="s3://shrunk/whole holds"):
        command("shrink", model, "-o", url("whole"))


def test_an_unknown_dtype_is_a_usage_error(model, tmp_path):
    assert "int8" in slotrain("shrink", model, "-o", tmp_path, "--dtype", "int4", status=2).stderr
