import json

import numpy as np
import pytest

from slotrain import InputError
from slotrain.dataset import Slot
from slotrain.trainer.metrics.paired import estimates, interval

CLICK, NOISE = {"name": "click", "kind": "label"}, {"name": "noise", "kind": "sparse"}
VIEWS = {"name": "views", "kind": "dense", "transform": "log1p"}
CITY = {"name": "city", "kind": "sparse"}


@pytest.fixture(scope="module")
def train(shop, tmp_path_factory):
    def run(*slots, settings=()):
        return shop.train(tmp_path_factory.mktemp("run"), *settings, slots=list(slots))

    return run


@pytest.fixture(scope="module")
def blind(train):
    """A model of other slots, which tell it nothing."""
    return train(CLICK, NOISE, VIEWS, {"name": "item", "kind": "skip"})


@pytest.fixture
def compare(command):
    return lambda *words: json.loads(command("compare", *words, "--json"))


def test_it_gives_the_measures_of_eval_and_a_verdict(blind, model, shop, command, compare):
    report = compare(blind, model, blind, "--data", shop.file)
    assert (report["rows"], report["skipped"], report["groups"]) == (600, 0, None)
    for measure, (first, better, same) in report["labels"]["click"].items():
        for entry in first, better:
            alone = json.loads(command("eval", entry["model"], shop.file, "--json"))
            assert entry["value"] == pytest.approx(alone[measure], abs=1e-4)
        assert better["difference"] == better["value"] - first["value"]
        assert better["interval"][0] < better["difference"] < better["interval"][1]
        assert (same["difference"], same["interval"]) == (0, [0, 0])

    def verdicts(*models):
        lines = command("compare", *models, "--data", shop.file).splitlines()
        assert "--group-by" in lines[-1]
        return [line.split()[-1] for line in lines if " to " in line]

    assert verdicts(blind, model, blind) == ["better", "unclear"] * 2
    assert verdicts(model, blind) == ["worse"] * 2


def test_a_line_that_is_bad_to_one_model_is_left_out_for_all(train, blind, shop, compare, tmp_path):
    priced = train(CLICK, CITY, {"name": "price", "kind": "dense", "transform": "standardize"})
    rows = [dict(row) for row in shop.rows]
    faults = {0: "price", 1: "price", 7: "views", 299: "click", 300: "views", 599: "price"}
    for number, column in faults.items():
        rows[number][column] = "many"
    files = [shop.write(tmp_path / f"{at}.csv", rows[at : at + 300]) for at in (0, 300)]
    clean = shop.write(tmp_path / "clean.csv", [r for n, r in enumerate(rows) if n not in faults])
    grouped = "--group-by", "item"
    found = compare(blind, priced, "--data", *files, "--max-bad-lines", 4, *grouped)
    assert found == compare(blind, priced, f"--data={clean}", *grouped) | {"skipped": 6}
    with pytest.raises(InputError, match=rf"{priced}: .*300.csv, line 301, slot price"):
        compare(blind, priced, "--data", *files, "--max-bad-lines", 3)


def test_weights_groups_and_several_labels(train, shop, compare, caplog):
    buy = {"name": "buy", "kind": "label", "column": "views", "threshold": 50}
    size = {"name": "size", "kind": "label", "column": "item", "continuous": True}
    weight = {"name": "weight", "kind": "weight", "column": "item"}
    extra = {"name": "extra", "kind": "label", "column": "views", "threshold": 9}
    item = {"name": "item", "kind": "sparse"}
    old = train(CLICK, buy, size, extra, NOISE)
    new = train(
        *(size | {"transform": "standardize"}, buy, CLICK, weight, CITY, item),
        settings=["eval.group_by=item"],
    )
    report = compare(old, new, "--data", shop.file)
    assert [report[key] for key in ("weight", "group_by", "groups")] == ["weight", "item", 25]
    assert {name: list(own) for name, own in report["labels"].items()} == {
        "click": ["auc", "logloss"],
        "buy": ["auc", "logloss"],
        "size": ["rmse"],
    }
    assert "not every model scores it: extra" in caplog.text

    labels, items = (np.array([int(row[n]) for row in shop.rows]) for n in ("click", "item"))
    scores = shop.scores(old)[:, :1], shop.scores(new)[:, 2:]
    logits = [np.log(own / (1 - own)).astype(np.float32) for own in scores]
    both = [dict(estimates(Slot("click", "label"), own, labels, items * 1.0)) for own in logits]
    alone = compare(old, new, "--data", shop.file, "--group-by", "")
    for found, groups in (report, items), (alone, None):
        for name, (_, entry) in found["labels"]["click"].items():
            expected = interval(both[0][name], both[1][name], groups)
            assert entry["interval"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(("name", "groups"), [("item", 25), ("request", 600), ("tags", 153)])
def test_groups_need_not_be_a_feature(name, groups, blind, model, shop, compare):
    """A skipped slot, an id, and a list whose empty rows stand alone."""
    assert compare(blind, model, "--data", shop.file, "--group-by", name)["groups"] == groups


def test_too_few_groups_give_no_interval(blind, shop, command, tmp_path):
    rows = [row | {"half": number % 2} for number, row in enumerate(shop.rows)]
    file = shop.write(tmp_path / "halves.csv", rows)
    assert "too few" in command("compare", blind, blind, "--data", file, "--group-by", "half")


def test_a_models_filter_is_named_and_must_keep_the_rows(train, blind, shop, compare, caplog):
    caplog.set_level("INFO")
    cut = train(CLICK, NOISE, settings=["data.pipe_command=head -n 501"])
    with pytest.raises(InputError, match=r"finds 600 rows in .*valid.csv and .* finds 500"):
        compare(blind, cut, "--data", shop.file)
    assert "the model's pipe_command: head -n 501" in caplog.text
    assert compare(blind, cut, "--data", shop.file, "--pipe-command", "cat")["rows"] == 600


def test_mistakes(train, blind, shop, compare):
    other = train(CLICK | {"name": "viewed", "column": "views", "threshold": 50}, NOISE)
    row = next(n for n, r in enumerate(shop.rows, 1) if int(r["click"]) != (int(r["views"]) >= 50))
    for words, message in {
        (blind, "--data", shop.file, other): "at least two models",
        (blind, other, "--data", shop.file): f"valid.csv, row {row}: the label viewed is . to",
        (blind, train(CLICK | {"classes": 2}, NOISE), "--data", shop.file): "`classes`",
        (blind, blind, "--data", shop.file, "--group-by", "views"): "no sparse or id slot is views",
        (blind, blind, "--data", shop.file, "--group-by", "cty"): "did you mean city",
    }.items():
        with pytest.raises(InputError, match=message):
            compare(*words)


def test_a_file_that_is_named_twice_counts_once(blind, model, shop, compare):
    once = compare(blind, model, "--data", shop.file)
    assert compare(blind, model, "--data", shop.file, shop.file) == once


def test_a_shrunk_model_compares_with_its_original(model, shop, command, compare, tmp_path):
    for dtype in "fp32", "fp16":
        command("shrink", model, "-o", tmp_path / dtype, "--dtype", dtype)
    report = compare(model, tmp_path / "fp32", tmp_path / "fp16", "--data", shop.file)
    _, same, rounded = report["labels"]["click"]["logloss"]
    assert same["interval"] == [0, 0] and 0 < max(map(abs, rounded["interval"])) < 1e-4
