import csv
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from slotrain import InputError, Predictor, SlotrainError
from slotrain.trainer.export import folder, network
from slotrain.trainer.export.folder import export_model
from slotrain.trainer.graph.graph import Op
from tests.support.jobs import contents
from tests.support.models import GENERAL

EXAMPLE = Path(__file__).parents[3] / "docs/score_export.py"
Export = runpy.run_path(str(EXAMPLE))["Export"]

EVERY_OP = """
import numpy as np
from slotrain import nn

def net(x, hidden):
    e = x.embed("e", 4, ["city", "item", "tags"])
    a = nn.tanh(nn.fc(x["place"], 4)) / (1 + nn.exp(-x["price"])) - nn.parameter("p", (4,))
    b = nn.where(e.max(axis=1) > 0, nn.sqrt(abs(a) + 1), nn.log(a * a + 2))
    c = nn.softmax(e.mean(axis=2))[:, ::-1] + nn.sigmoid(nn.parameter("q", (2, 3))[1])
    return nn.fc(nn.concat(b, c, nn.batch_norm(e).flatten(), nn.relu(x.dense)), x.outputs)

def transformer(x, hidden):
    e, ramp = x.embed("e", 4, ["city", "item", "tags"]), np.arange(12).reshape(4, 3) / 9
    pairs = nn.gelu(e @ nn.transpose(e) + ramp[1:]) @ nn.transpose(nn.parameter("p", (4, 3)))
    vectors, mask = x.sequence("e", 4, "seen")
    a = nn.self_attention(nn.layer_norm(vectors + 9 * e), mask[:, ::-1], heads=3)
    b = nn.transpose((ramp @ nn.self_attention(pairs)).reshape(-1, 4, 2, 2), [0, 3, 1, 2])
    return nn.fc(nn.silu(nn.concat(a.flatten(), b.flatten(), nn.stop_gradient(x.dense))), 1)

def shuffled(x, hidden):
    return nn.fc(nn.shuffle_batch(x.dense), 1)

def centred(x, hidden):
    return nn.fc(x.dense - x.dense.mean(axis=0), 1)
"""


def assert_export_scores_alike(shop, model, place):
    assert export_model(str(model), str(place)) < 1e-5
    expected = shop.scores(model)[:200]
    assert expected.std(axis=0).min() > 1e-3
    np.testing.assert_allclose(Export(place).score(shop.rows[:200]), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("name", GENERAL)
def test_raw_rows_score_alike_from_the_files(name, shop, tmp_path):
    extras = [] if name in ("lr", "fm") else ["model.batch_norm=true", "model.dropout=0.1"]
    settings = [f"model.name={name}", "data.valid=null", "data.sample_negatives=0.5", *extras]
    assert_export_scores_alike(shop, shop.train(tmp_path / "run", *settings), tmp_path / "out")


def test_a_users_model_with_every_kind_of_label(shop, tmp_path):
    (tmp_path / "net.py").write_text(EVERY_OP)
    slots = [
        *shop.slots,
        {"name": "kind", "kind": "label", "column": "click", "classes": 3},
        {"name": "amount", "kind": "label", "column": "views", "continuous": True},
    ]
    settings = f"model.name={tmp_path}/net.py:net", "data.padding_key=7"
    model = shop.train(tmp_path / "run", *settings, slots=slots)
    assert_export_scores_alike(shop, model, tmp_path / "out")
    predictor = Predictor(model)
    kinds = [f"score_kind_{number}" for number in range(3)]
    assert predictor.outputs == ["score_click", *kinds, "score_amount"]
    np.testing.assert_allclose(predictor.predict(shop.rows), shop.scores(model), 1e-6, 1e-6)


def test_the_ops_of_transformers(shop, tmp_path):
    (tmp_path / "net.py").write_text(EVERY_OP)
    model = shop.train(tmp_path / "run", f"model.name={tmp_path}/net.py:transformer")
    assert_export_scores_alike(shop, model, tmp_path / "out")


def test_a_delta_is_exported_whole(published, shop, tmp_path):
    assert_export_scores_alike(shop, published[-1], tmp_path / "out")


def test_the_example_runs_without_slotrain(model, shop, tmp_path, command):
    command("export", model, "-o", tmp_path / "out")
    script = (
        "import runpy, sys; sys.modules['slotrain'] = None; sys.argv.pop(0);"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    arguments = [sys.executable, "-c", script, EXAMPLE, tmp_path / "out", shop.file]
    scores = np.array(subprocess.check_output(arguments).split(), float)
    np.testing.assert_allclose(scores, shop.scores(model)[:, 0], 0, 1e-5)


def test_only_losses_and_ops_across_rows_have_no_translation():
    ops = {name for name, op in Op.registry.items() if op not in network._emit.registry}
    ranking = {"InBatchSoftmax", "KeyCounts", "PairwiseLoss"}
    assert ops == {"CrossEntropy", "LogisticLoss", "ShuffleBatch", "StepRows"} | ranking


@pytest.mark.parametrize(
    ("function", "cause"), [("shuffled", "shuffle_batch"), ("centred", "a mean over the rows")]
)
def test_scores_that_depend_on_other_rows_are_refused(shop, tmp_path, function, cause):
    (tmp_path / "net.py").write_text(EVERY_OP)
    shop.train(tmp_path / "run", f"model.name={tmp_path}/net.py:{function}", "train.max_steps=1")
    with pytest.raises(InputError, match=f"cannot be exported.*{cause}"):
        export_model(str(tmp_path / "run"), str(tmp_path / "out"))


def test_an_export_that_fails_its_check_replaces_nothing(model, tmp_path, monkeypatch):
    for _ in range(2):
        export_model(str(model), str(tmp_path / "out"))
    before = contents(tmp_path)

    def with_other_weights(loaded, fetch):
        weights = {name: value * 1.01 for name, value in loaded.saved.weights().items()}
        monkeypatch.setattr(loaded.saved, "weights", lambda: weights)
        return network.to_onnx(loaded, fetch)

    monkeypatch.setattr(folder, "to_onnx", with_other_weights)
    with pytest.raises(SlotrainError, match="differ from the trainer's"):
        export_model(str(model), str(tmp_path / "out"))
    assert contents(tmp_path) == before


def test_a_folder_with_other_files_is_left_alone(model, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for place, cause in (tmp_path, "which no export wrote"), (tmp_path / "manifest.json", "a file"):
        with pytest.raises(InputError, match=cause):
            export_model(str(model), str(place))
    assert contents(tmp_path) == {"manifest.json": b"{}"}


def test_lists_in_brackets_and_times_score_alike_from_the_files(shop, tmp_path):
    cells = ["[1, 7]", "[1 7]", "['a, b', \"it's\"]", "(1, 7)", "[np.int64(1), None]", "{1,7}"]
    cells += ['["\\u00e9", null]', "[]", "[UNK]", "[a],[b]", "[[1], [7]]", "1,7", "['a]']"]
    times = ["2024-03-16 20:15", "1710000000", "1720000000000", "2023-01-02T03:04:05+01:00"]
    rows = [
        {"y": str(n % 2), "tags": cells[n % len(cells)], "time": times[n % len(times)]}
        | {"pair": "[3, None, 4]", "shares": f"[{n % 3}, 9, 0.5]", "place": f"[{n % 5}, 1.5]"}
        for n in range(208)
    ]
    with (file := tmp_path / "rows.csv").open("w") as stream:
        csv.writer(stream).writerows([rows[0], *map(dict.values, rows)])
    slots = [
        {"name": "y", "kind": "label"},
        {"name": "tags", "kind": "sparse", "separator": ","},
        {"name": "pair", "kind": "sparse", "separator": ",", "weights": "shares"},
        {"name": "place", "kind": "dense", "separator": ",", "shape": 2},
        {"name": "time", "kind": "dense", "time_format": "iso_or_unix", "transform": "standardize"},
        {"name": "hour", "kind": "sparse", "column": "time", "transform": "hour_of_day"},
    ]
    model = shop.train(tmp_path / "run", f"data.train={file}", "data.valid=null", slots=slots)
    export_model(str(model), str(tmp_path / "out"))
    export = Export(tmp_path / "out")
    assert "brackets" in export.manifest["features"]["separator"]
    np.testing.assert_allclose(export.score(rows), shop.scores(model, str(file)), 0, 1e-5)
