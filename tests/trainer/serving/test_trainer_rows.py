"""A `Trainer` on raw rows, and one that goes on from a saved model."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from slotrain import InputError, Predictor, Trainer, nn, run_job
from slotrain.dataset import DatasetLoader, QueueDataset, Slot
from slotrain.trainer.network.saved import SavedModel
from tests.support.jobs import contents
from tests.support.vectors import FROZEN, given_rows, rows_of, saved_table, vector_job

SLOTS = [Slot("click", "label"), Slot("price", "dense"), Slot("ad", "sparse")]
COLUMNS = {"click": [1, 0, 1], "price": [0.5, 1.0, 2.0], "ad": [["a"], ["b", "7"], []]}
FORMS = {
    "dicts": list,
    "arrow": pa.Table.from_pylist,
    "record batch": pa.RecordBatch.from_pylist,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
}


def queue(path, slots, **settings):
    dataset = QueueDataset()
    dataset.init(batch_size=200, use_var=slots, **settings)
    dataset.set_filelist(path)
    return dataset


@pytest.mark.parametrize("form", FORMS)
def test_raw_rows_train_the_model_that_their_file_trains(form, model, shop, tmp_path):
    (tmp_path / "items.csv").write_text("item,brand\n1,x\n2,y\n3,x\n")
    slots = [
        *SavedModel(model).description.data.slots,
        Slot("popular", "label", column="views", threshold=50),
        Slot("urban", "label", column="city", positive="Oslo"),
        Slot("worth", "weight", column="item"),
        Slot("pair", "sparse", cross=("city", "item")),
        Slot("brand", "sparse"),
    ]
    rows = [row for row in shop.rows if row["city"]][:400]
    join = [{"path": tmp_path / "items.csv", "key": "item"}]
    dataset = queue(shop.write(tmp_path / "rows.csv", rows), slots, format="csv", join=join)
    by_file, by_rows = (Trainer("dnn", dataset, arguments={"hidden": [4]}) for _ in range(2))
    expected = [by_file.step(step) for step in DatasetLoader(dataset)]
    assert [by_rows.step(FORMS[form](rows[at : at + 200])) for at in (0, 200)] == expected
    by_file.save(tmp_path / "file"), by_rows.save(tmp_path / "rows")
    assert contents(tmp_path / "rows") == contents(tmp_path / "file")

    unlabelled = FORMS[form]([{n: v for n, v in row.items() if n != "click"} for row in rows])
    scores = np.transpose(list(by_rows.infer(unlabelled).values()))
    assert np.array_equal(scores, Predictor(tmp_path / "rows").predict(unlabelled))
    Trainer.load(tmp_path / "rows").save(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "file")


@pytest.mark.parametrize(
    "texts",
    [
        *(list, np.array, pd.Series, pl.Series, pa.array),
        lambda own: np.array(own)[:, None],
        lambda own: np.array(own, bytes),
        lambda own: [text.encode() for text in own],
    ],
)
def test_arrays_may_hold_text_keys(texts, tmp_path):
    columns = COLUMNS | {"ad": ["a", "007", "7"]}
    one, other = Trainer("lr", SLOTS), Trainer("lr", SLOTS)
    assert one.step(columns | {"ad": texts(columns["ad"])}) == other.step(pa.table(columns))
    one.save(tmp_path / "model")
    rows = [{"price": 1, "ad": ad} for ad in ("a", "007", "7", 7, "new")]
    scores = Predictor(tmp_path / "model").predict(rows)
    assert len(set(scores)) == 4
    assert np.array_equal(other.infer(rows)["score"], scores)
    assert [one.infer(row)["score"].item() for row in rows] == scores.tolist()


def test_arrays_of_keys_keep_their_meaning_and_their_format(tmp_path):
    slots = [Slot("click", "label", column="stars", threshold=4), *SLOTS[1:]]
    trainer, plain = Trainer("lr", slots), Trainer("lr", SLOTS)
    assert [trainer.step(COLUMNS) for _ in range(2)] == [plain.step(COLUMNS) for _ in range(2)]
    keyed = Trainer("lr", SLOTS)
    keyed.step(COLUMNS | {"ad": [1, 2, 3]}), keyed.infer(pa.table(COLUMNS))
    assert len(keyed.infer({"price": [1, 2], "ad": [1, 2]})["score"]) == 2
    assert len(keyed.infer({"price": 1, "ad": [1, 2]})["score"]) == 1
    assert len(keyed.infer([])["score"]) == 0
    keyed.save(tmp_path / "model")
    assert SavedModel(tmp_path / "model").description.data.format == "multislot"
    assert Trainer.load(tmp_path / "model").step(COLUMNS) == keyed.step(COLUMNS)


def test_a_truth_value_is_spelled_as_the_tables_know_it(tmp_path):
    (tmp_path / "rows.csv").write_text("click,price,ad\n" + "1,0,True\n0,0,False\n" * 100)
    dataset = queue(tmp_path / "rows.csv", SLOTS, format="csv")
    trainer, truths = Trainer("fm", dataset), pa.table({"price": [0, 0], "ad": [True, False]})
    with pytest.raises(InputError, match="many spellings"):
        trainer.infer(truths)
    trainer.train_from_dataset(dataset)
    spelled = trainer.infer({"price": [0, 0], "ad": ["True", "False"]})["score"]
    assert np.array_equal(trainer.infer(truths)["score"], spelled) and spelled[0] > spelled[1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.DataFrame(COLUMNS).rename(columns={"click": "clik"}), "lacks the slot click.*clik"),
        (pa.table(COLUMNS | {"click": [1, 0, 2]}), "row 2, slot click"),
        (pl.DataFrame(COLUMNS | {"click": [1, None, 0]}), "row 1, slot click"),
        ([{"click": 1, "price": "dear", "ad": 1}], "row 0, slot price"),
        (pa.table(COLUMNS).slice(0, 0), "at least one row"),
        ("rows.csv", "not str"),
    ],
)
def test_bad_rows_are_named_and_train_nothing(rows, message):
    trainer = Trainer("lr", SLOTS)
    with pytest.raises(InputError, match=message):
        trainer.step(rows)
    assert trainer.steps == 0


def noisy(x):
    features = nn.batch_norm(nn.concat(x.embed("e", 4).flatten(), x.dense))
    return nn.fc(nn.dropout(nn.fc(features, 8, "tanh").named("hidden"), 0.3), 1)


@pytest.mark.parametrize("places", [["cpu"], ["cpu"] * 3])
@pytest.mark.parametrize("sparse_optimizer", ["ftrl", {"name": "adam", "lr": 0.3}])
def test_saving_and_loading_equals_never_stopping(places, sparse_optimizer, tmp_path):
    random = np.random.default_rng(0)
    steps = [
        pa.table({"click": random.random(30) < 0.4, "price": random.random(30), "ad": ads})
        for ads in np.char.add("ad", random.integers(0, 60, (6, 30)).astype(str))
    ]
    schedule = {"warmup_steps": 2, "decay": "cosine", "decay_steps": 5}
    settings = {"sparse_optimizer": sparse_optimizer, "schedule": schedule, "seed": 5}
    trainer = Trainer(noisy, SLOTS, {"name": "adamw", "lr": 0.02}, places, **settings)
    for step in steps[:3]:
        trainer.step(step)
    trainer.save(tmp_path / "half")
    loaded = Trainer.load(tmp_path / "half")
    for step in steps[3:]:
        np.testing.assert_equal(loaded.step(step, "hidden"), trainer.step(step, "hidden"))
    trainer.save(tmp_path / "whole"), loaded.save(tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")

    still = Trainer.load(tmp_path / "half", {"lr": 0}, "cpu")
    before = still.get_parameters()["fc_0.weight"]
    still.step(steps[3])
    assert np.array_equal(still.get_parameters()["fc_0.weight"], before)


def test_it_goes_on_from_a_jobs_checkpoint_as_the_job_did(shop, tmp_path):
    settings = ["data.shuffle=false", "checkpoint.every_steps=20", "seed=3", "model.dropout=0.2"]
    settings += ["tables.admit_after=2", "tables.max_unseen_steps=1", "tables.sweep_every_steps=3"]
    run = shop.train(tmp_path / "run", *settings, "train.sparse_optimizer=adam")
    trainer, rows = Trainer.load(run / "checkpoints/step-0000000020"), shop.draw(2000, seed=0)
    for start in range(64 * trainer.steps, 2000, 64):
        trainer.step(rows[start : start + 64])
    trainer.save(tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == contents(run / "model")


def test_a_model_of_thinned_rows_keeps_its_correction(tmp_path):
    data = {"train": pa.table(COLUMNS), "negative_rate": 0.1, "slots": SLOTS}
    run_job({"output": tmp_path / "run", "model": {"name": "lr"}, "data": data})
    trainer, rows = Trainer.load(tmp_path / "run"), pa.table(COLUMNS)
    trainer.save(tmp_path / "again")
    for folder in "run", "again":
        scores = Predictor(tmp_path / folder).predict(rows)
        assert np.array_equal(trainer.infer(rows)["score"], scores) and scores.max() < 0.2


@pytest.mark.parametrize("keys", [int, str])
@pytest.mark.parametrize("setting", ["floats", "weights"])
def test_numbers_beside_keys_come_by_their_columns_name_in_every_form(setting, keys):
    seen = Slot("seen", "sparse", max_len=2, table="ad", target="ad", **{setting: "dwell"})
    lists = {"seen": [[keys(n) for n in own] for own in ([5, 6, 7], [5], [])]}
    columns = COLUMNS | lists | {"ad": [5, 6, 7], "dwell": [[1.0, 2.0, 3.0], [4.0], []]}
    rows = pa.table(columns).to_pylist()
    found = []
    for given in columns, *(form(rows) for form in FORMS.values()):
        trainer = Trainer("bst" if setting == "floats" else "dnn", [*SLOTS, seen])
        found.append((trainer.step(given), trainer.infer(given)["score"].tolist()))
    assert found == found[:1] * len(found)
    with pytest.raises(InputError, match="lacks dwell, a number for each of seen"):
        trainer.step(COLUMNS | lists)
    with pytest.raises(InputError, match=r"seen.*3 keys"):
        trainer.step(columns | {"dwell": [[1.0, 2.0], [4.0], []]})


@pytest.mark.parametrize("model", ["esmm", "two_tower"])
def test_ranking_models_go_on_and_score_as_a_predictor_does(model, tmp_path, caplog):
    slots = [SLOTS[0], *[Slot("buy", "label")] * (model == "esmm")]
    slots += [Slot("user", "sparse"), Slot("item", "sparse")]
    rows = pd.DataFrame({"click": [1, 1, 0, 1], "buy": [0, 1, 0, 0], "user": [*"abac"]})
    trainer, rows = Trainer(model, slots), rows.assign(item=[1, 2, 3, 1])
    trainer.step(rows)
    trainer.save(tmp_path / "model")
    loaded, predictor = Trainer.load(tmp_path / "model"), Predictor(tmp_path / "model")
    scores = loaded.infer(rows[["user", "item"]])
    assert list(scores) == predictor.outputs
    assert np.array_equal(np.column_stack([*scores.values()]).squeeze(), predictor.predict(rows))
    assert loaded.step(rows) == trainer.step(rows) and not caplog.text
    Trainer.load(tmp_path / "model", places=["cpu"] * 2)
    assert ("in_batch_softmax compares only" in caplog.text) == (model == "two_tower")


def test_a_frozen_table_stays_frozen_under_another_optimizer(tmp_path, caplog):
    run_job(vector_job(tmp_path), [FROZEN])
    trainer = Trainer.load(tmp_path / "run", sparse_optimizer="adam")
    assert caplog.messages[-1] == "tables whose optimizer starts afresh: embedding/site"
    trainer.step(pd.read_csv(tmp_path / "train.csv"))
    trainer.save(tmp_path / "again")
    assert rows_of(tmp_path / "again") == given_rows()
    assert saved_table(tmp_path / "again").state_floats == 0


def test_a_shrunk_model_is_refused(model, command, tmp_path):
    command("shrink", model, "-o", tmp_path / "small")
    with pytest.raises(InputError, match="small is shrunk for serving"):
        Trainer.load(tmp_path / "small")
