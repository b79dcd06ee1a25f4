"""`train.init_from` under every setting that gives saved numbers their meaning."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain.dataset import Slot
from slotrain.dataset.spec import DataSpec
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job import inheritance
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.preflight.report import check_job
from tests.support.models import GENERAL

HISTORY = {"kind": "sparse", "separator": "|", "table": "item", "max_len": 3, "target": "item"}
SLOTS = {
    "click": {"kind": "label"},
    "buy": {"kind": "label"},
    "item": {"kind": "sparse"},
    "seen": HISTORY,
    "liked": HISTORY,
    "tags": {"kind": "sparse", "separator": "|"},
    "price": {"kind": "dense", "transform": "standardize"},
    "age": {"kind": "dense", "transform": "bucketize", "quantiles": 4},
}
USUAL = ["click", "item", "seen", "tags", "price", "age"]
OWN = """
from slotrain import nn

def net(x, activation="relu", biased=True):
    deep = nn.fc(x.embed("e", 4).flatten(), 6, activation)
    return {name: nn.fc(deep, 1) if biased else deep.sum(axis=1) for name in sorted(x.labels)}

def own_loss(x):
    logits = net(x)
    return nn.Output(sum(nn.logistic_loss(logits[n], x[n]) for n in logits), logits)
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    random, count = np.random.default_rng(0), 12_000
    item, age, price = random.integers(8, size=count), *random.uniform(0, 80, (2, count))
    click = random.random(count) < 1 / (1 + np.exp(3.5 - item / 4 - age / 80 - price / 160))
    columns = {"click": click * 1, "buy": (random.random(count) < 0.03 + click / 2) * 1}
    for name in "seen", "liked", "tags":
        columns[name] = ["|".join(map(str, keys)) for keys in random.integers(8, size=(count, 3))]
    table = pa.table(columns | {"item": item, "age": age, "price": price})
    folder = tmp_path_factory.mktemp("rows")
    pyarrow.csv.write_csv(table, folder / "rows.csv")
    (folder / "own.py").write_text(OWN)
    return folder, table


@pytest.fixture
def days(rows, tmp_path, caplog):
    folder, table = rows

    class Days:
        own = f"model.name={folder}/own.py"

        def job(self, name, slots, changes):
            declared = [{"name": slot, **SLOTS[slot], **changes.get(slot, {})} for slot in slots]
            data = {"format": "csv", "train": folder / "rows.csv", "slots": declared}
            data["valid"] = data["train"]
            return {"output": tmp_path / name, "data": data, "train": {"optimizer": {"lr": 0.01}}}

        def monday(self, *overrides, slots=USUAL, **changes):
            small = ["model.hidden=[12]"] * (not any(self.own in one for one in overrides))
            self.overrides = [*small, "train.batch_size=200", *overrides]
            run_job(self.job("monday", slots, changes), self.overrides)
            return self.scores("monday")

        def tuesday(self, *overrides, slots=USUAL, check=False, **changes):
            caplog.clear()
            job = self.job("tuesday", slots, changes)
            origin = f"train.init_from={tmp_path / 'monday'}", "train.max_steps=0"
            overrides = [*self.overrides, *origin, *overrides]
            if check:
                return check_job(load_job(job, overrides))
            run_job(job, overrides, fresh=True)
            return self.scores("tuesday")

        def scores(self, name, **columns):
            some = table.slice(0, 200).to_pydict() | {k: [v] * 200 for k, v in columns.items()}
            return Predictor(tmp_path / name).predict(pa.table(some))

    return Days()


def same(scores):
    return pytest.approx(scores, abs=1e-5)


def test_every_slot_setting_has_been_given_a_fate():
    listed = inheritance.WEIGHT_SETTINGS + inheritance.DATA_SETTINGS + inheritance.LABEL_SETTINGS
    # They match the slots, matter only to datasets, weigh the loss, or show in `bounds` or in the
    # width of a table, or become slots of their own.
    harmless = "name", "dtype", "loss_weight", "quantiles", "embedding_dim", "floats"
    assert {field.name for field in dataclasses.fields(Slot)} == {*listed, *harmless}


def test_a_slot_that_reads_other_text_is_named(days, caplog):
    days.monday("train.max_steps=5")
    changes = {"tags": {"column": "liked"}, "item": {"column": "item"}, "seen": {"separator": ";"}}
    days.tuesday("data.pipe_command=cat -", check=True, price={"transform": "log1p"}, **changes)
    assert "way: seen (separator), tags (column), every one (data.pipe_command)" in caplog.text


def test_a_column_that_was_constant_is_fitted_again(days, rows, tmp_path, caplog):
    flat = rows[1].to_pydict() | dict.fromkeys(("price", "age"), [0.3] * len(rows[1]))
    pyarrow.csv.write_csv(pa.table(flat), tmp_path / "flat.csv")
    days.monday(f"data.train={tmp_path}/flat.csv", "train.max_steps=5")
    days.tuesday(f"data.train={rows[0]}/rows.csv", "train.max_steps=20")
    assert "start afresh: price (mean, std), age (bounds)" in caplog.text
    for slot in "price", "age":
        assert days.scores("tuesday", **{slot: 10}) != same(days.scores("tuesday", **{slot: 70}))


@pytest.mark.parametrize(("std", "resumes"), [(1e-8, True), (1e-8, False), (0.01, False)])
def test_a_deviation_of_rounding_errors_stays_only_within_its_run(std, resumes):
    today, earlier = (
        DataSpec(format="csv", slots=[Slot("x", "dense", transform="standardize", **fitted)])
        for fitted in ({}, {"mean": 0.3, "std": std})
    )
    carried = inheritance.with_fitted_transforms(today, earlier, resumes)
    assert carried.slots == (earlier if resumes or std == 0.01 else today).slots


def test_a_new_slot_on_a_trained_table_is_said_to_move_the_scores(days, caplog):
    monday = days.monday("model={name: lr}", "train.max_steps=5", slots=["click", "item"])
    assert days.tuesday(slots=["click", "item", "tags", "seen"]) != same(monday)
    assert "may move the first scores: seen\n" in caplog.text


@pytest.mark.parametrize("name", GENERAL)
def test_another_rate_of_thinning_leaves_the_scores(days, name):
    monday = days.monday(f"model.name={name}", "data.sample_negatives=0.5", "train.max_steps=5")
    assert days.tuesday("data.sample_negatives=0.1", "train.max_steps=0") == same(monday)
    assert days.tuesday("data.sample_negatives=1", "train.max_steps=0") == same(monday)


def test_a_logit_with_no_bias_cannot_take_another_rate(days):
    days.monday(f"{days.own}:net", "model.biased=false")
    with pytest.raises(InputError, match=r"init_from: .*data.negative_rate.* no bias"):
        days.tuesday("data.negative_rate=0.5")


@pytest.mark.parametrize("name", ["dnn", "lr", "mmoe"])
def test_every_label_is_calibrated_under_thinning_and_stays_so(days, tmp_path, name):
    slots = ["click", "buy", "item", "age"]
    decay = "train.schedule={decay: linear, decay_steps: 150}", "train.epochs=12"
    settings = f"model.name={name}", "data.sample_negatives=0.2", "train.optimizer.lr=0.03", *decay
    monday = days.monday(*settings, slots=slots)
    summary = run_job(days.job("monday", slots, {}), days.overrides)
    for label in summary["valid"]["labels"].values():
        assert label["calibration"] == pytest.approx(1, abs=0.15)
    assert days.tuesday("data.sample_negatives=0.7", slots=slots) == same(monday)


def test_a_loss_of_ones_own_is_told_how_to_undo_thinning(days, caplog):
    days.monday(f"{days.own}:own_loss", "data.sample_negatives=0.2", slots=["click", "buy", "item"])
    assert "scores of buy are calibrated only if it weighs their rows by 5" in caplog.text


@pytest.mark.parametrize("model", ["lr", "dnn"])
@pytest.mark.parametrize(
    ("slot", "change", "named", "values"),
    [
        ("age", {"quantiles": None, "bounds": [5, 10, 15]}, "age (bounds)", (1, 70)),
        ("age", {"quantiles": 9}, "age (bounds)", (1, 70)),
        ("price", {"transform": "log1p"}, "price (transform, mean, std)", (1, 70)),
        ("price", {"mean": 0, "std": 1}, "price (mean, std)", (1, 70)),
        ("tags", {"pool": "mean"}, "tags (pool)", ("1|2", "5")),
    ],
)
def test_a_slot_whose_values_mean_something_else_starts_afresh(
    days, caplog, model, slot, change, named, values
):
    def matters(day):
        first, second = (days.scores(day, **{slot: value}) for value in values)
        return np.abs(first - second).max() > 1e-6

    days.monday(f"model.name={model}")
    days.tuesday(**{slot: change})
    assert f"whose weights start afresh: {named}" in caplog.text
    assert matters("monday") and not matters("tuesday")
    assert days.scores("tuesday") == same(days.tuesday(slots=[s for s in USUAL if s != slot]))


def test_other_quantiles_are_fitted_and_the_same_ones_kept(days, tmp_path, caplog):
    monday = days.monday()
    assert days.tuesday() == same(monday) and "afresh" not in caplog.text
    days.tuesday(age={"quantiles": 9})
    assert len(SavedModel(tmp_path / "tuesday").description.data.slots[-1].bounds) == 8


def test_a_shared_table_cannot_be_half_emptied(days):
    days.monday()
    with pytest.raises(InputError, match="slot seen has another `pool`, but shares the table item"):
        days.tuesday(seen={"pool": "mean"}, check=True)


def test_settings_that_choose_among_the_same_values_are_named(days, caplog):
    monday = days.monday("model.name=din")
    assert days.tuesday("data.padding_key=99", seen={"max_len": 5}) == same(monday)
    assert "another way: seen (max_len), every sparse one (data.padding_key)" in caplog.text


@pytest.mark.parametrize("order", [["liked", "seen"], ["seen", "liked"]])
@pytest.mark.parametrize("normalized", ["false", "true"])
def test_din_takes_another_history(days, order, normalized):
    settings = f"model.normalize={normalized}", f"model.batch_norm={normalized}"
    monday = days.monday("model.name=din", *settings)
    assert days.tuesday(slots=["click", *order, "item", "tags", "price", "age"]) == same(monday)


def test_histories_keep_their_own_attention_in_another_order(days):
    monday = days.monday("model.name=din", slots=["click", "item", "seen", "liked"])
    assert days.tuesday(slots=["click", "item", "liked", "seen"]) == same(monday)


def test_wukong_takes_its_slots_in_another_order_but_no_more_of_them(days):
    monday = days.monday("model.name=wukong")
    assert days.tuesday(slots=USUAL[::-1]) == same(monday)
    with pytest.raises(InputError, match=r"rank_0 has the shape \[5, 8\] in that model"):
        days.tuesday(slots=[*USUAL, "liked"])


def test_new_floats_are_named_with_the_layers_that_they_restart(days, caplog):
    days.monday("model.name=bst")
    days.tuesday(seen={"floats": ["liked"]})
    assert "new slots: seen[liked]" in caplog.text
    assert "start afresh: seen[liked], fc_0.weight" in caplog.text


@pytest.mark.parametrize("name", [name for name in GENERAL if name != "wukong"])
def test_a_first_dense_slot_can_be_added(days, caplog, name):
    monday = days.monday(f"model.name={name}", slots=[s for s in USUAL if s != "price"])
    tuesday = days.tuesday()
    # With dense slots, dlrm is another network.
    assert "start afresh: fc_0" in caplog.text if name == "dlrm" else tuesday == same(monday)


@pytest.mark.parametrize("name", ["lr", "dnn", "mmoe"])
def test_labels_do_not_swap_their_weights(days, name):
    days.monday(f"model.name={name}", slots=["click", "buy", "item"])
    with pytest.raises(InputError, match="was click, buy and is now buy, click"):
        days.tuesday(slots=["buy", "click", "item"], check=True)


def test_labels_may_move_where_the_weights_follow_their_names(days):
    monday = days.monday(f"{days.own}:net", slots=["click", "buy", "item"])
    assert days.tuesday(slots=["buy", "click", "item"])[:, ::-1] == same(monday)


def test_changed_labels_are_named_or_refused(days, caplog):
    days.monday(slots=["click", "item"])
    days.tuesday(slots=["buy", "item"])
    assert "from another's weights: buy from click" in caplog.text
    with pytest.raises(InputError, match="the label click has another `continuous`"):
        days.tuesday(slots=["click", "item"], click={"continuous": True})
    with pytest.raises(InputError, match="its labels were click, and are now click, buy"):
        days.tuesday(slots=["click", "buy", "item"], check=True)


def test_layers_that_compute_something_else_start_afresh(days, tmp_path, caplog):
    def weights(day):
        return SavedModel(tmp_path / day).weights()["fc_1.weight"]

    days.monday(f"{days.own}:net")
    days.tuesday("model.activation=tanh")
    assert "start afresh: fc_0.weight, fc_0.bias, fc_1.weight" in caplog.text
    assert not np.allclose(weights("monday"), weights("tuesday"))


def test_a_resumed_run_keeps_the_transforms_of_its_checkpoint(days, tmp_path, monkeypatch):
    """A later release may fit them otherwise."""
    monday = days.monday("checkpoint.every_steps=40", age={"quantiles": None})
    (tmp_path / "monday/summary.json").unlink()
    monkeypatch.setattr("slotrain.dataset.transforms.DEFAULT_QUANTILES", 3)
    run_job(days.job("monday", USUAL, {"age": {"quantiles": None}}), days.overrides)
    assert days.scores("monday") == same(monday)
