"""The short cuts of `--importance`, against running the whole model for each slot."""

import json

import numpy as np
import pytest

from slotrain.dataset.batch import concatenate, weights_of, with_slots_of
from slotrain.pserver.snapshots.saved_tables import SavedTables
from slotrain.trainer import models
from slotrain.trainer.cli import progress
from slotrain.trainer.cli.main import app
from slotrain.trainer.metrics.labels import LabelMetrics
from slotrain.trainer.metrics.metrics import EXACT_BINS
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.ops.fc import Fc
from slotrain.trainer.ops.fm import Fm
from slotrain.trainer.serving.inference import Inference
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.swapping import Swapper
from slotrain.trainer.serving.table_reader import input_slots

OWN_MODELS = """
from slotrain import nn

def one_layer(x):
    return nn.fc(x.embed("e", 4, ["city", "tags"]).flatten(), 1)

def tangled(x):
    vectors, history = x.embed("e", 2), x.sequence("e", 2, "seen")
    mixed = nn.concat(x["price"], x["place"], x["views"]).reshape(-1, 2, 2)
    parts = [
        nn.fm(mixed),
        nn.fm(nn.concat(vectors[:, ::-2], history.vectors, vectors[:, :1], axis=1)),
        mixed.sum(axis=1),
        vectors.sum(axis=2),
        vectors.mean(axis=1),
        history.mask.sum(axis=1, keepdims=True),
        history.mask,
        nn.fc(vectors, 1).flatten(),
        nn.fc(nn.concat(x.dense, x["price"], vectors[:, 3]), 3, "tanh"),
    ]
    return nn.fc(nn.concat(*parts), 1)
"""
SUMMING = "lr", "fm", "dnn", "deepfm", "wide_deep", "mmoe"


def opened(run, file):
    model = LoadedModel(SavedModel(run))
    spec = model.saved.description.data
    rows = concatenate(list(Inference(str(run), [file], 0, None)._batches(spec, "train")))
    return model, rows, [slot.name for slot in input_slots(spec)]


@pytest.mark.parametrize("name", [*models.NAMES, "one_layer", "tangled"])
def test_a_swap_gives_the_logits_of_the_whole_model(shop, tmp_path, name):
    (tmp_path / "own.py").write_text(OWN_MODELS)
    function = name if name in models.NAMES else f"{tmp_path}/own.py:{name}"
    model, rows, names = opened(
        shop.train(tmp_path / "run", f"model={{name: '{function}'}}"), shop.file
    )
    swapper = Swapper(model, "click", names)
    for start, stop in (0, 7), (7, 300), (300, 301):
        batch, donor = rows.slice(start, stop), rows.slice(start + 250, stop + 250)
        swaps = [[], *([slot] for slot in names)]
        for slots, logits in zip(swaps, swapper.logits(batch, donor), strict=True):
            expected = model.scorer().logits(with_slots_of(batch, donor, slots))["click"]
            np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-5, err_msg=str(slots))
    if name in SUMMING:
        plan, nodes = swapper._later.plan, model.network.graph.nodes
        features = model.network.layout.dense_width + 8 * len(model.network.layout.sparse)
        again = [plan.graph.nodes[index] for index in plan.values]
        assert not any(isinstance(node.op, Fm) for node in again)
        assert not any(
            isinstance(node.op, Fc) and nodes[node.inputs[0]].shape == (features,) for node in again
        )


@pytest.mark.parametrize(
    ("label", "measure"),
    [({}, "auc"), ({"classes": 2}, "accuracy"), ({"continuous": True}, "rmse")],
)
def test_importance_equals_its_twin(shop, tmp_path, monkeypatch, label, measure):
    slots = [shop.slots[0] | label, *shop.slots[1:], {"name": "w", "kind": "weight"}]
    slots[-1]["column"] = "item"
    run = shop.train(tmp_path / "run", slots=slots)
    model, rows, names = opened(run, shop.train_file)
    random = np.random.default_rng(0)
    random.random(rows.rows)  # the sample's lots
    donor = rows.take(random.permutation(rows.rows))

    def measured(*shuffled):
        metrics, batch = LabelMetrics(model.outputs["score"], EXACT_BINS), rows
        logits = model.scorer().logits(with_slots_of(batch, donor, shuffled))["click"]
        metrics.add(logits, batch.labels[:, 0].copy(), weights_of(batch))
        return metrics.report()[measure] * (-1 if measure == "rmse" else 1)

    expected = {name: measured() - measured(name) for name in names}
    pulls, exchange = [], SavedTables.exchange
    monkeypatch.setattr(SavedTables, "exchange", lambda *given: pulls.append(1) or exchange(*given))
    found = Inference(str(run), [shop.train_file], 0, None).evaluate(importance=True)["importance"]
    assert found["measure"] == measure and found["slots"] == pytest.approx(expected, abs=1e-5)
    # Each of two pieces: to evaluate it, and then its own rows and their donors.
    assert len(pulls) == 2 * 3


def test_rows_that_a_swap_makes_alike_tie(shop, tmp_path):
    slots = [shop.slots[0], {"name": "city", "kind": "sparse"}, {"name": "noise", "kind": "sparse"}]
    model, rows, names = opened(shop.train(tmp_path / "run", slots=slots), shop.file)
    swaps = Swapper(model, "click", names).logits(rows.slice(0, 300), rows.slice(300, 600))
    assert [len(np.unique(logits)) for logits in swaps] == [6 * 5] * 3


def test_importance_tells_of_its_progress(model, shop, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    app(["eval", str(model), shop.file, "--importance", "--json"], standalone_mode=False)
    printed, said = capsys.readouterr()
    slots = len(json.loads(printed)["importance"]["slots"])
    assert "scoring rows: 600\n" in said and f"measuring slots: {slots} of {slots}\n" in said
    assert f"shuffling rows: {600 * 2 // (slots + 1)} of 600\n" in said
