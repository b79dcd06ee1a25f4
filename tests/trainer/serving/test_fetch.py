"""Named tensors from `Predictor`, `predict` and `export`."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from slotrain import InputError, Predictor
from slotrain.trainer.export.folder import export_model
from slotrain.trainer.serving.inference import Inference

Export = runpy.run_path(str(Path(__file__).parents[3] / "docs/score_export.py"))["Export"]

TOWERS = """
from slotrain import nn

def net(x, hidden, scored=True):
    # One lookup and one block of dense slots serve both towers.
    v = x.embed("e", 4, ["city", "item", "seen", "tags"])
    user = nn.fc(nn.concat(v[:, 0], v[:, 2], x.dense[:, 2:]), 3, "tanh").named("user_vector")
    item = nn.fc(nn.concat(v[:, 1::2].flatten(), x.dense[:, :1]), 3).named("item_vector")
    v[:, 1::2].named("item_rows")
    logit = (user * item).sum(axis=1).named("logit")
    (logit[:, None] - x["click"]).named("error")
    logit.mean().named("mean")
    (item * 2).named("dense_0")
    x.embed("side", 2, ["noise"]).flatten().named("noise_vector")
    return logit if scored else nn.logistic_loss(logit[:, None], x["click"])
"""
ITEM = "item", "tags", "price"


def train(shop, folder, *settings):
    (folder / "net.py").write_text(TOWERS)
    return shop.train(folder / "run", f"model.name={folder}/net.py:net", *settings)


@pytest.fixture(scope="module")
def towers(shop, tmp_path_factory):
    return train(shop, tmp_path_factory.mktemp("towers"))


def only(rows, names):
    return [{name: row[name] for name in names} for row in rows]


def test_the_vectors_are_those_behind_the_scores(shop, towers):
    predictor = Predictor(towers)
    found = predictor.predict(shop.rows * 8, fetch=["user_vector", "score", "item_vector", "logit"])
    assert list(found) == ["user_vector", "score", "item_vector", "logit"]
    assert [own.shape for own in found.values()] == [(4800, 3), (4800,), (4800, 3), (4800,)]
    logits = (found["user_vector"] * found["item_vector"]).sum(axis=1)
    assert logits.std() > 0.1
    np.testing.assert_allclose(found["logit"], logits, 0, 1e-5)
    np.testing.assert_allclose(found["score"], 1 / (1 + np.exp(-logits)), 0, 1e-6)
    assert np.array_equal(found["score"], predictor.predict(shop.rows * 8))


def test_a_tensor_needs_only_its_own_slots(shop, towers):
    predictor, items = Predictor(towers), only(shop.rows, ITEM)
    whole = predictor.predict(shop.rows, fetch=["item_vector", "score"])["item_vector"]
    assert np.array_equal(predictor.predict(items, fetch="item_vector")["item_vector"], whole)
    assert predictor.predict([], fetch=["item_rows"])["item_rows"].shape == (0, 2, 4)
    assert "noise" not in predictor.inputs
    assert predictor.predict({"noise": 1}, fetch=["noise_vector"])["noise_vector"].shape == (1, 2)
    with pytest.raises(InputError, match="lacks the slot"):
        predictor.predict(items, fetch=["item_vector", "score"])


def test_tensors_with_a_context(shop, towers):
    predictor, items = Predictor(towers), only(shop.rows[:9], ITEM)
    context, fetch = only(shop.rows, ["city", "seen", "place"])[5], ["user_vector", "item_vector"]
    expected = predictor.predict([item | context for item in items], fetch=fetch)
    for names in fetch, fetch[:1], fetch[1:]:
        for name, values in predictor.predict(items, context=context, fetch=names).items():
            np.testing.assert_allclose(values, expected[name], 0, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("fetch", "message"),
    [
        (["item_vectors"], "no tensor or score named item_vectors; did you mean item_vector"),
        ([], "fetch names nothing"),
        (["error"], "error depends on click, which only training reads"),
        (["mean"], "mean has no value for each row"),
    ],
)
def test_what_cannot_be_fetched_is_named(shop, towers, fetch, message):
    with pytest.raises(InputError, match=message):
        Predictor(towers).predict(shop.rows, fetch=fetch)


def test_a_model_without_scores_still_has_its_tensors(shop, tmp_path):
    predictor = Predictor(train(shop, tmp_path, "model.scored=false"))
    assert predictor.predict(shop.rows, fetch=["item_vector"])["item_vector"].std() > 0
    assert predictor.outputs == []
    with pytest.raises(InputError, match="gives no logits"):
        predictor.predict(shop.rows)
    assert export_model(str(tmp_path / "run"), str(tmp_path / "out"), ["item_vector"]) < 1e-5


def test_predict_writes_vectors_from_a_catalogue(shop, towers, tmp_path, command):
    expected = Predictor(towers).predict(shop.rows, fetch=["item_vector", "score"])
    catalogue = shop.write(tmp_path / "items.csv", only(shop.rows, ITEM))
    command("predict", towers, catalogue, "-o", tmp_path / "v.parquet", "--fetch", "item_vector")
    table = pq.read_table(tmp_path / "v.parquet")
    assert table.schema.names == ["item_vector"]
    assert np.array_equal(table["item_vector"].to_pylist(), expected["item_vector"])

    fetch = "--fetch", "item_vector", "--fetch", "score"
    command("predict", towers, shop.file, "-o", tmp_path / "v.csv", *fetch)
    frame = pd.read_csv(tmp_path / "v.csv")
    assert list(frame) == ["request", *(f"item_vector_{n}" for n in range(3)), "score"]
    np.testing.assert_allclose(frame.iloc[:, 1:], np.column_stack([*expected.values()]), 1e-6)


def test_ids_are_written_where_the_files_have_them(shop, towers):
    (run,) = Inference(str(towers), [shop.file], 0, None).predict(["item_rows"])
    assert {name: own.shape for name, own in run.items()} == {
        "request": (600,),
        "item_rows": (600, 8),
    }


def test_an_export_of_one_tower(shop, towers, tmp_path, command):
    command("export", towers, "-o", tmp_path / "out", "--fetch", "item_vector")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["outputs"] == [{"name": "item_vector", "shape": ["rows", 3], "label": None}]
    assert (set(manifest["slots"]), set(manifest["tables"])) == ({*ITEM}, {"e/item", "e/tags"})
    expected = Predictor(towers).predict(shop.rows, fetch=["item_vector"])["item_vector"]
    exported = Export(tmp_path / "out").score(only(shop.rows, ITEM))
    np.testing.assert_allclose(exported, expected, 1e-5, 1e-5)

    assert export_model(str(towers), str(tmp_path / "out"), ["item_rows", "logit", "score"]) < 1e-5
    with pytest.raises(InputError, match="cannot export dense_0"):
        export_model(str(towers), str(tmp_path / "out"), ["dense_0"])
