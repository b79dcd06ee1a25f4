"""What each released version saved still opens, and means what it meant."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from slotrain import Predictor, Trainer, run_job
from slotrain.dataset import DatasetLoader, QueueDataset, Slot
from tests.promises import make_fixtures
from tests.promises.make_fixtures import CUT_STEP, DELTA, FIXTURES, FORMS, FULL, JOBS, MODELS
from tests.support.jobs import contents, read_json

Export = runpy.run_path(str(Path(__file__).parents[2] / "docs/score_export.py"))["Export"]
VERSIONS = sorted(FIXTURES.iterdir())

#: Processors differ in the order of a sum. A few steps of training carry that further.
SCORING, TRAINING = 2e-6, 2e-5

#: If a value gave another key, every saved row of it would be lost without a word.
KEYS = {
    "7": 7,
    " 7\t": 7,
    "7.00": 7,
    "0": 0,
    "-3": 2**64 - 3,
    "-9223372036854775808": 2**63,
    "18446744073709551615": 2**64 - 1,
    "18446744073709551616": 0x06C54E6E2DE7459B,
    "-9223372036854775809": 0xE92554724122756B,
    "007": 0xB19E5C56F2BCF864,
    "+7": 0x91F5F62D8A663074,
    "7.5": 0xD702D94EFF3B52BB,
    "1e5": 0x26A64B2804D3B1F1,
    "-0": 0x8E56E730C4927269,
    "Oslo": 0xD5F6D3B53F709F08,
    "oslo": 0x8764F5B729C8BFF4,
    "São Paulo": 0x22CFC5E0D3A4B3C4,
    "a value that is longer than thirty-two bytes": 0x6C83A04436CF4674,
}


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    make_fixtures.unpack(request.param, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    return read_json("expected.json")


def assert_close(scores, expected, tolerance=SCORING):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=tolerance)


def assert_same_outcome(found, expected):
    assert found["counts"] == expected["counts"]
    assert_close(found["scores"], expected["scores"], TRAINING)


@pytest.mark.parametrize("model", MODELS)
def test_predict_and_predictor_give_the_saved_scores(expected, command, model):
    command("predict", model, "score.csv", "-o", "out.csv")
    written = np.genfromtxt("out.csv", delimiter=",", names=True)
    columns = [written[name] for name in Predictor(model).outputs]
    assert_close(np.transpose(columns).squeeze(), expected["scores"][model])
    assert_close(make_fixtures.scores(model), expected["scores"][model])


def test_a_predictor_takes_the_delta(expected):
    predictor = Predictor(FULL)
    predictor.update(DELTA)
    assert_close(predictor.predict(make_fixtures.rows_to_score()), expected["scores"][DELTA])


@pytest.mark.parametrize("model", MODELS)
def test_an_export_gives_the_saved_scores(expected, command, model):
    command("export", model, "-o", "export")
    scores = Export(Path("export")).score(make_fixtures.rows_to_score())
    assert_close(scores.squeeze(), expected["scores"][model], 1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_inspect_finds_the_saved_rows(expected, command, model):
    assert "/city" in command("inspect", model)
    assert make_fixtures.rows_of_a_city(model) == expected["rows"][model]


@pytest.mark.parametrize("job", JOBS)
def test_inspect_shows_a_run(expected, command, job):
    assert f"checkpoints: step-{CUT_STEP:010}" in command("inspect", job)


@pytest.mark.parametrize("model", MODELS)
def test_a_run_goes_on_from_a_model(expected, model):
    assert_same_outcome(make_fixtures.going_on_from(model), expected["init_from"][model])


@pytest.mark.parametrize("model", MODELS)
def test_a_trainer_goes_on_from_a_model(expected, model, caplog):
    trainer, rows = Trainer.load(model), make_fixtures.rows_to_score()
    assert ("does not record its settings" in caplog.text) == (
        "training" not in read_json(f"{model}/model.json")
    )
    assert "afresh" not in caplog.text
    scores = np.column_stack([*trainer.infer(rows).values()]).squeeze()
    assert np.array_equal(scores, Predictor(model).predict(rows))
    trainer.step(rows)
    trainer.save("further")
    assert Predictor("further").steps == Predictor(model).steps + 1


@pytest.mark.parametrize("version", FORMS)
@pytest.mark.parametrize("expected", VERSIONS[1:], ids=lambda path: path.name, indirect=True)
def test_each_later_form_of_tables(expected, command, version):
    full, delta = expected["updates"][str(version)]
    assert read_json(f"{delta}/tables/manifest.json")["version"] == version
    predictor, rows = Predictor(full), make_fixtures.rows_to_score()
    assert_close(predictor.predict(rows), expected["scores"][full])
    predictor.update(delta)
    assert_close(predictor.predict(rows), expected["scores"][delta])
    assert "e/shelf" in command("inspect", delta)
    command("export", delta, "-o", "export")
    assert_close(Export(Path("export")).score(rows).squeeze(), expected["scores"][delta], 1e-5)
    if delta in expected["init_from"]:
        found = make_fixtures.ranker_from(delta)
        assert found["counts"] == expected["init_from"][delta]["counts"]
        # In fp16, another order of a sum may turn a rounding the other way.
        assert_close(
            found["scores"],
            expected["init_from"][delta]["scores"],
            2e-3 if version == 4 else TRAINING,
        )


def test_a_follow_job_goes_on_from_an_update(expected):
    summary = run_job("daily.yaml", [f"train.init_from={FULL}", "output=next"])
    (first, *_) = summary["partitions"]
    assert (first["name"], first["published"]) == (sorted(os.listdir("days"))[1], "full-000001")


@pytest.mark.parametrize("job", JOBS)
def test_a_resumed_run_ends_as_if_never_cut_off(expected, job, caplog):
    assert_same_outcome(make_fixtures.outcome(job, job), expected["uninterrupted"][job])
    # A run that discarded its checkpoint and started over would end the same.
    assert f"going on from the checkpoint of step {CUT_STEP};" in caplog.text


def test_the_key_rule(tmp_path):
    (tmp_path / "values.csv").write_text("\n".join(["value", *KEYS]), encoding="utf-8")
    dataset = QueueDataset()
    dataset.init(
        batch_size=len(KEYS), format="csv", delimiter=",", use_var=[Slot("value", "sparse")]
    )
    dataset.set_filelist(tmp_path / "values.csv")
    ((batch,),) = DatasetLoader(dataset)
    assert dict(zip(KEYS, batch["value"].values.tolist(), strict=True)) == KEYS


def test_a_versions_fixtures_are_never_made_again():
    before = contents(VERSIONS[0])
    with pytest.raises(SystemExit, match="never change"):
        make_fixtures.make(VERSIONS[0])
    assert contents(VERSIONS[0]) == before
