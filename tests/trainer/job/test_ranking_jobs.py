"""Jobs that rank: their workers, their measures and their scores."""

import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job.run import run
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.network.saved import DENSE, SavedModel
from slotrain.trainer.worker import process
from slotrain.trainer.worker.compiled import CompiledPipeline
from tests.support.jobs import contents, read_json
from tests.support.models import RANKING, ranking_job

SLOTS = [
    {"name": "click", "kind": "label"},
    {"name": "buy", "kind": "label"},
    {"name": "user", "kind": "sparse"},
    {"name": "item", "kind": "sparse"},
]
OWN = """
from slotrain import nn

def pairs(x):
    scores = x.embed("e", 1, ["item"]).flatten()
    return nn.Output(nn.pairwise_loss(x, scores, "user"), {"click": scores})
"""


@pytest.fixture
def job(tmp_path):
    """Clicks follow the item's parity and the user's. Half of the clicks on items 0 to 4 buy."""
    random, rows = np.random.default_rng(0), 8000
    user, item = random.integers(0, 20, (2, rows))
    click = random.random(rows) < 0.05 + 0.4 * (item % 2) + 0.3 * (user % 2 == item % 2)
    buy = click & (random.random(rows) < np.where(item < 5, 0.5, 0.1))
    table = pa.table({"click": click * 1, "buy": buy * 1, "user": user, "item": item})
    files = {"train": table[1000:], "valid": table[:1000], "clicks": table.filter(click)}
    files["sorted"] = table.sort_by("user")
    for name, part in files.items():
        pyarrow.csv.write_csv(part, tmp_path / name)
    (tmp_path / "own.py").write_text(OWN)
    data = {name: str(tmp_path / name) for name in ("train", "valid")}
    return {
        "output": str(tmp_path / "run"),
        "data": {"format": "csv", "slots": SLOTS} | data,
        "model": {"name": "two_tower"},
        "train": {"batch_size": 128},
        "eval": {"group_by": "user"},
    }


@pytest.mark.parametrize("name", RANKING)
def test_a_model_learns_in_async_mode(name, tmp_path):
    settings = "train.mode=async", "train.workers=2", "train.epochs=8"
    assert run_job(ranking_job(name, tmp_path), settings)["valid"]["auc"] > 0.65


@pytest.mark.parametrize("name", RANKING)
def test_a_step_in_bf16_is_close_to_one_in_fp32(name, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "has_bf16", lambda: True)
    job, weights = ranking_job(name, tmp_path), []
    for steps, precision in (0, "fp32"), (1, "fp32"), (1, "bf16"):
        train = f"train={{max_steps: {steps}, precision: {precision}, optimizer: {{name: sgd}}}}"
        run_job(job, [train, "tables.init_range=0.5", "model.hidden=[64]"], fresh=True)
        saved = SavedModel(job["output"]).weights()
        learnt = [saved[own] for own in sorted(saved) if not own.startswith("log_q")]
        weights.append(np.concatenate(learnt, axis=None))
    start, exact, rounded = weights
    error, change = (np.linalg.norm(one - exact) for one in (rounded, start))
    assert 0 < error < 0.05 * change


@pytest.mark.parametrize("name", RANKING)
def test_a_model_is_studied_exported_and_served_with_a_context(name, tmp_path, command):
    job = ranking_job(name, tmp_path)
    valid, output, file = run_job(job)["valid"], job["output"], job["data"]["valid"]
    report = json.loads(command("eval", output, file, "--json", "--importance", "--by", "seen"))
    assert report["ndcg@10"] == pytest.approx(valid["ndcg@10"])
    assert report["by"]["distinct"] == 20 and next(iter(report["importance"]["slots"])) == "item"
    command("export", output, "-o", tmp_path / "out")

    predictor, rows = Predictor(output), pq.read_table(file).to_pylist()
    assert predictor.predict([], context=rows[0]).size == 0
    for length, count in (0, 1), (0, 9), (4, 9):
        user = next(row for row in rows if len(row["seen"]) == length)
        context = {own: user[own] for own in ("user", "seen", "dwell")}
        items = [{"item": row["item"], "price": row["price"]} for row in rows[:count]]
        spelled = predictor.predict([item | context for item in items])
        np.testing.assert_allclose(predictor.predict(items, context=context), spelled, 0, 1e-6)


def test_a_saved_model_is_measured_at_its_own_ranks(job, command, tmp_path):
    stopping = "train.early_stopping.metric=ndcg@3", "train.epochs=4"
    summary = run_job(job, ["model={name: lr}", "eval.at_k=[3, 20]", *stopping])
    valid = summary["valid"]
    at_k = {name: value for name, value in valid.items() if "@" in name}
    assert list(at_k) == ["ndcg@3", "recall@3", "ndcg@20", "recall@20"]
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert valid["ndcg@3"] == max(line["ndcg@3"] for line in lines if line["split"] == "valid")
    again = json.loads(command("eval", job["output"], job["data"]["valid"], "--json"))
    assert {name: again[name] for name in again if "@" in name} == pytest.approx(at_k)
    said = command("eval", job["output"], job["data"]["valid"])
    assert f"NDCG@3 {valid['ndcg@3']:.4f}, recall@3 {valid['recall@3']:.4f}" in said
    assert "validation NDCG@20" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["recall@5"], "recall@5 needs 5 in eval.at_k"),
        (["ndcg@10", "eval.group_by=null"], "ndcg needs eval.group_by"),
        (["ndcg"], "ndcg@10"),
        (["ndcg@010"], "ndcg@10"),
    ],
)
def test_a_stopping_metric_that_is_not_measured_is_refused(job, settings, message):
    with pytest.raises(InputError, match=message):
        load_job(job, [f"train.early_stopping.metric={settings[0]}", *settings[1:]])


@pytest.mark.parametrize(
    ("setting", "workers", "is_warned"),
    [("seed=0", 1, False), ("train.mode=async", 8, False), ("train.workers=4", 4, True)],
)
def test_a_worker_sees_whole_steps_or_the_user_is_told(job, setting, workers, is_warned, caplog):
    setup = Setup(load_job(job, ["train.batch_size=4096", setting]))
    assert setup.resolved(cores=8, workers_before=None).train.workers == workers
    assert ("in_batch_softmax compares only the 1,024 rows" in caplog.text) == is_warned
    assert ("recovers is not bit-identical" in caplog.text) == is_warned


@pytest.mark.parametrize("empty_cells", [False, True])
def test_compiled_steps_compare_the_keys_of_their_own_rows(job, tmp_path, monkeypatch, empty_cells):
    if empty_cells:
        (tmp_path / "train").write_text((tmp_path / "train").read_text().replace(",7\n", ",\n"))
    run_job(job)
    monkeypatch.setattr(CompiledPipeline, "fits", lambda *_: False)
    run_job(job, [f"output={tmp_path / 'plain'}"])
    assert contents(tmp_path / "plain/model") == contents(tmp_path / "run/model")


@pytest.mark.parametrize(("workers", "log_q"), [(1, True), (2, False)])
def test_resumed_towers_are_those_of_an_undisturbed_run(job, tmp_path, workers, log_q):
    settings = [f"train.workers={workers}", f"model.log_q={log_q}", "checkpoint.every_steps=20"]
    run_job(job, [*settings, f"output={tmp_path / 'undisturbed'}"])

    def crash(status):
        if status["state"] == "training" and status["step"] >= 30:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        run(load_job(job, settings), False, crash)
    assert list((tmp_path / "run/checkpoints").iterdir())
    run_job(job, settings)
    assert contents(tmp_path / "run/model") == contents(tmp_path / "undisturbed/model")


@pytest.mark.parametrize("log_q", [True, False])
def test_log_q_keeps_popular_items_on_top(job, tmp_path, log_q):
    """Odd items get 3 times the clicks, and so are 3 times as often a negative."""
    settings = f"data.train={tmp_path / 'clicks'}", "train.epochs=5", f"model.log_q={log_q}"
    summary = run_job(job, settings)
    user, item = np.divmod(np.arange(400), 20)
    scores = Predictor(job["output"]).predict(pa.table({"user": user, "item": item}))
    logits = np.log(scores / (1 - scores)).reshape(20, 20)
    # Users of even numbers click odd items with a chance of 0.45, and even ones with 0.35.
    lead = logits[::2, 1::2].mean() - logits[::2, ::2].mean()
    assert lead == pytest.approx(np.log(0.45 / 0.35 / (1 if log_q else 3)), abs=0.2)
    if log_q:
        assert summary["diagnosis"] == []


def test_a_row_without_a_user_does_not_throw_its_tower_off(job, tmp_path):
    """Its vector starts as zeros, which have no direction."""
    header, *rows = (tmp_path / "train").read_text().splitlines(keepends=True)
    (tmp_path / "train").write_text("".join([header, "1,0,,3\n", *rows]))
    run_job(job, ["data.shuffle=false", "train.optimizer={name: sgd, lr: 0.01}"])
    assert np.abs(SavedModel(job["output"]).weights()["fc_0.bias"]).max() < 1


def test_pairs_are_found_in_a_slot_that_has_no_table(job, tmp_path, caplog):
    settings = [f"model={{name: '{tmp_path}/own.py:pairs'}}", f"data.train={tmp_path / 'sorted'}"]
    summary = run_job(job, [*settings, "data.shuffle=false"])
    assert list(summary["tables"]) == ["e/item"] and summary["valid"]["gauc"] > 0.65
    assert "data.shuffle" not in caplog.text
    Setup(load_job(job, settings))
    assert "pairwise_loss pairs the rows of one user only within a step" in caplog.text


def test_two_towers_are_served_apart_exported_and_trained_on(job, tmp_path, command):
    run_job(job, ["model.hidden=[8]"])
    predictor, rows = Predictor(job["output"]), {"user": [3, 4, 99], "item": [5, 99, 6]}
    user, item = (
        predictor.predict(pa.table({own: rows[own]}), fetch=[f"{own}_vector"])[f"{own}_vector"]
        for own in rows
    )
    scores = predictor.predict(pa.table(rows))
    np.testing.assert_allclose(1 / (1 + np.exp(-(user * item).sum(axis=1))), scores, 1e-5)
    command("export", job["output"], "-o", tmp_path / "out")
    assert "item" in command("eval", job["output"], job["data"]["valid"], "--importance")

    again = f"train.init_from={job['output']}", f"output={tmp_path / 'next'}", "train.max_steps=0"
    run_job(job, ["model.hidden=[8]", *again])
    assert contents(tmp_path / "next/model")[DENSE] == contents(tmp_path / "run/model")[DENSE]


@pytest.mark.parametrize("kept", [1, 0.3])
def test_esmm_gives_the_rate_given_a_click(job, tmp_path, command, kept):
    decay = "train.schedule={decay: linear, decay_steps: 250}", "train.optimizer.lr=0.01"
    model = "model={name: esmm, hidden: [16]}", f"data.sample_negatives={kept}"
    summary = run_job(job, [*model, *decay, "train.epochs=6"])
    assert list(summary["valid"]["labels"]) == ["click", "buy"]
    names, predictor = (
        ["score_click", "score_buy", "score_buy_given_click"],
        Predictor(job["output"]),
    )
    rows = pyarrow.csv.read_csv(job["data"]["valid"])
    click, buy, rate = scores = predictor.predict(rows).T
    assert predictor.outputs == names
    np.testing.assert_allclose(buy, click * rate, 1e-4)
    trained = np.genfromtxt(job["data"]["train"], delimiter=",", names=True)
    for sells in True, False:
        clicked = trained[(trained["click"] == 1) & ((trained["item"] < 5) == sells)]
        own = (rows["item"].to_numpy() < 5) == sells
        assert buy[own].sum() / click[own].sum() == pytest.approx(clicked["buy"].mean(), 0.1)

    command("predict", job["output"], job["data"]["valid"], "-o", tmp_path / "scores.csv")
    written = pyarrow.csv.read_csv(tmp_path / "scores.csv")
    np.testing.assert_allclose([written[name] for name in names], scores, 1e-6)
    command("export", job["output"], "-o", tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert [output.name for output in session.get_outputs()] == names
    assert [own["name"] for own in read_json(tmp_path / "out/manifest.json")["outputs"]] == names

    again = f"train.init_from={job['output']}", f"output={tmp_path / 'next'}", "train.max_steps=0"
    run_job(job, [*model, *again])
    assert np.array_equal(Predictor(tmp_path / "next").predict(rows).T, scores)
