"""A request's context gives the scores of the rows spelled out, with less work."""

import gc
import weakref

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from slotrain import InputError, Predictor, run_job
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.ops.packed_fc import PackedFc

OWN_MODELS = """
import numpy as np
from slotrain import nn

def tangled(x):
    v = x.embed("embedding", 4)
    picked = nn.concat(v[:, 3:5], v[:, :2] * nn.parameter("gain", [4]), axis=1).flatten()
    wide = nn.dropout(nn.concat(x.dense[:, ::-1], picked, v.sum(axis=1)), 0.5)
    twice = nn.fc(wide, 5, "relu", name="one") + nn.fc(wide * 2, 5, name="one")
    return nn.fc(nn.batch_norm(twice), 1) + x["price"] * 0.1

def over_rows(x):
    v = x.embed("embedding", 4).flatten()
    return nn.fc(v, 1) + 0.01 * x["views"].sum() + x["price"].mean() + v.max(axis=0).sum()

def transformer(x):
    v, (seen, mask) = x.embed("embedding", 4), x.sequence("embedding", 4, "seen")
    seen = nn.self_attention(nn.layer_norm(seen + np.eye(3, 4)), mask, heads=2)
    square = nn.parameter("square", (4, 4))
    pairs = nn.gelu(seen @ (square @ nn.transpose(square)) @ nn.transpose(v))
    mixed = np.ones((2, v.shape[1])) / 9 @ nn.self_attention(nn.stop_gradient(v))
    parts = pairs.flatten(), mixed.flatten(), nn.stop_gradient(x.dense), x.dense @ np.eye(4)
    return nn.fc(nn.fc(nn.concat(*parts), 5, "silu"), 1)
"""
MODELS = "lr", "dnn", "deepfm", "dcn_v2", "dlrm", "din", "final_mlp", "bst", "wukong", "ple"
MODELS += "two_tower", "tangled", "over_rows", "transformer"
TOWERS = "model.user=[city, seen, hour, views]", "model.item=[item, tags, price]"
FORMS = list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame


def split(rows, names):
    """The context, the rows without it, and the rows spelled out."""
    context = {name: rows[0][name] for name in names if name in rows[0]}
    own = [{name: value for name, value in row.items() if name not in context} for row in rows]
    return context, own, [row | context for row in own]


@pytest.mark.parametrize("name", MODELS)
def test_any_context_gives_the_scores_of_the_rows_spelled_out(shop, tmp_path, name):
    (tmp_path / "own.py").write_text(OWN_MODELS)
    function = f"{tmp_path}/own.py:{name}" if f"def {name}" in OWN_MODELS else name
    model = f"model={{name: '{function}'}}", *TOWERS * (name == "two_tower")
    run = shop.train(tmp_path / "run", *model, "train.max_steps=8")
    predictor, random = Predictor(run), np.random.default_rng(0)
    inputs = predictor.inputs
    halves = [random.choice(inputs, len(inputs) // 2, replace=False) for _ in range(8)]
    for turn, names in enumerate([inputs, *([one] for one in inputs), *halves]):
        context, own, spelled = split(shop.rows[turn : turn + 1 + 9 * turn], list(map(str, names)))
        scores = predictor.predict(FORMS[turn % 4](own), context=context)
        np.testing.assert_allclose(scores, predictor.predict(spelled), rtol=0, atol=1e-6)


def test_the_context_is_looked_up_once_and_leaves_the_first_layer(shop, model):
    predictor = Predictor(model)
    context, own, spelled = split(shop.rows[:50], ["city", "seen", "price", "views", "place"])
    loaded, pulled = predictor._version.model, []
    exchange = loaded.tables.exchange
    loaded.tables.exchange = lambda push, pull: pulled.append(pull) or exchange(push, pull)
    products = []
    for rows, given in (spelled, None), (own, context):
        predictor.predict(rows, context=given)
        ((batch, shared),) = predictor._version._batches(rows, given, None)
        slots = tuple(batch.layout.places), tuple(shared.layout.places) if shared else ()
        (scorer, *_) = loaded._scorer_for(None, *slots)._idle[0]
        calls = [call for call in scorer.forward.plan.calls if call.kernel.name == "matmul_packed"]
        products.append(calls[0].arguments[1].columns)
    assert (shared.rows, batch.rows, len(pulled)) == (1, 50, 3)
    assert set(shared.layout.places) == {"city", "seen", "band", "price", "views", "place"}
    assert products == [8 * 8 + 4, 5 * 8]


def test_weights_are_packed_once(shop, model, monkeypatch):
    predictor = Predictor(model)
    context, own, spelled = split(shop.rows[:50], ["city"])
    first = predictor.predict(own, context=context)
    monkeypatch.setattr(PackedFc, "of", None)
    assert np.array_equal(predictor.predict(own, context=context), first)
    assert np.allclose(predictor.predict(spelled * 100), np.tile(first, 100), rtol=0, atol=1e-6)


def test_a_context_counts_its_keys_in_every_row(shop, model):
    counts = []
    context, own, spelled = split([{**row, "city": "Atlantis"} for row in shop.rows] * 9, ["city"])
    for rows, given in (spelled, None), (own, context):
        predictor = Predictor(model)
        predictor.predict(rows, context=given)
        counts.append(predictor._version.model.unknown_keys.by_slot())
    assert counts[0] == counts[1]
    assert counts[1]["city"] == (5400, 5400)


@pytest.fixture(scope="module")
def featured(tmp_path_factory):
    """Joins in a chain, crosses across the two sides, weighted keys, and a slot's other name."""
    folder, random = tmp_path_factory.mktemp("featured"), np.random.default_rng(0)
    pd.DataFrame({"user": range(20), "age": range(20), "town": np.arange(20) % 4}).to_csv(
        folder / "users.csv", index=False
    )
    pd.DataFrame({"town": range(4), "land": list("aabc")}).to_csv(folder / "towns.csv", index=False)
    frame = pd.DataFrame({name: random.integers(0, 22, 900) for name in ("user", "Item")})
    frame["words"] = [f"w{a}|w{b}" for a, b in random.integers(0, 9, (900, 2))]
    frame["shares"] = [f"{a:.2f}|{b:.2f}" for a, b in random.random((900, 2))]
    frame.assign(click=random.integers(0, 2, 900)).to_csv(folder / "rows.csv", index=False)
    slots = [
        {"name": "click", "kind": "label"},
        {"name": "age", "kind": "dense", "transform": "standardize"},
        *({"name": name, "kind": "sparse"} for name in ("user", "town", "land")),
        {"name": "item", "kind": "sparse", "column": "Item"},
        {"name": "words", "kind": "sparse", "separator": "|", "weights": "shares"},
        {"name": "land_item", "kind": "sparse", "cross": ["land", "item"]},
        {"name": "user_words", "kind": "sparse", "cross": ["user", "words"]},
    ]
    join = [{"path": str(folder / f"{key}s.csv"), "key": key} for key in ("user", "town")]
    data = {"format": "csv", "train": str(folder / "rows.csv"), "slots": slots, "join": join}
    job = {"data": data, "model": {"hidden": [16]}, "tables": {"init_range": 0.5}}
    run_job(job | {"output": str(folder / "run"), "train": {"batch_size": 64, "workers": 1}})
    return Predictor(folder / "run"), frame.to_dict("records")


def test_joins_crosses_and_weights_may_lie_on_either_side(featured):
    (predictor, given), random = featured, np.random.default_rng(1)
    for turn in range(60):
        rows = [dict(row) for row in given[turn * 5 : turn * 5 + 5]]
        own_columns = [name for name in ("age", "town", "land") if random.random() < 0.3]
        for number, row in enumerate(rows):
            mine = {"age": 3 * number, "town": number % 4, "land": "abc"[number % 3]}
            row |= {name: mine[name] for name in own_columns}
            if turn % 3 == 0:
                row["item"] = row.pop("Item")
        context, own, spelled = split(rows, [name for name in rows[0] if random.random() < 0.5])
        if turn % 4 == 0 and "age" not in context:
            own[3]["age"] = spelled[3]["age"] = 70
        scores = predictor.predict(FORMS[turn % 4](own) if own[0] else own, context=context)
        np.testing.assert_allclose(scores, predictor.predict(spelled), rtol=0, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_bad_context_is_named(shop, model, form):
    predictor, (context, own, _) = Predictor(model), split(shop.rows[:3], ["city", "price"])
    for given, message in [
        (context | {"price": "cheap"}, "the context, slot (price|band): .*cheap"),
        (context | {"city": {"a": 1}}, "the context, slot city"),
        (context | {"item": 3}, "and the context both have item"),
        ({"price": 1, "citty": "Oslo"}, "lacks the slot city.*did you mean citty"),
        ([context], "the context should be a dict, not list"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.predict(form(own), context=given)
    own[2]["views"] = "many"
    with pytest.raises(InputError, match="row 2, slot views"):
        predictor.predict(form(own), context=context)


def test_a_later_row_may_not_repeat_the_context(shop, model):
    context, own, _ = split(shop.rows[:3], ["city"])
    own[2]["city"] = "Oslo"
    with pytest.raises(InputError, match="row 2 and the context both have city"):
        Predictor(model).predict(own, context=context)


def test_a_context_without_rows_or_without_inputs(shop, model):
    predictor, row = Predictor(model), shop.rows[0]
    assert predictor.predict([], context=row).shape == (0,)
    assert np.allclose(predictor.predict([{}] * 3, context=row), predictor.predict([row] * 3))
    for context in {}, {"trace": 1}:
        assert predictor.predict(row, context=context) == predictor.predict(row)


def test_a_replaced_model_is_freed_without_the_garbage_collector(shop, published):
    predictor, (context, own, _) = Predictor(published[0]), split(shop.rows[:3], ["city"])
    gc.disable()
    try:
        predictor.predict(own, context=context)
        predictor.predict(shop.rows, fetch=["score"])
        old = predictor._version.model
        references = [weakref.ref(part) for part in (old, old.tables, old.network)]
        del old
        predictor.update(published[1])
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_all_ops_that_read_slots_are_known():
    """A new op that reads the batch belongs in `slots_read`, or a context would freeze it."""
    reading = {"Lookup", "ReadSlots", "SequenceMask"}
    others = {"BatchNorm", "Binary", "Concat", "Constant", "DotInteraction", "Dropout", "Fc", "Fm"}
    others |= {"LogisticLoss", "ReadParameter", "Reduce", "Repeat", "Reshape", "ShuffleBatch"}
    others |= {"Softmax", "CrossEntropy", "StepRows", "Take", "Unary"}
    others |= {"ConstantArray", "Gated", "LayerNorm", "Matmul", "SelfAttention", "StopGradient"}
    others |= {"Transpose"}
    # These read keys, but the tracer lets nothing that is served depend on them.
    losses = {"InBatchSoftmax", "KeyCounts", "PairwiseLoss"}
    assert set(Op.registry) == reading | others | losses


def test_a_context_reads_alike_whatever_contexts_came_before(shop, model):
    keys = 3, 2**63 + 5, -7, 10**30, "3", "a", 3.0, None
    lists = [], [1, 2], [2**63, -1], [1, None], ["1", "b"], [1, "b"], [2.0, 1], (1,), "1", None
    numbers = 1, 0.5, 2**60 + 1, "2", False, None, float("nan")
    predictor, random = Predictor(model), np.random.default_rng(0)
    context, own, _ = split(shop.rows[:3], ["city", "seen", "price"])
    for _ in range(400):
        name, values = [("city", keys), ("seen", lists), ("price", numbers)][random.integers(3)]
        context[name] = values[random.integers(len(values))]
        expected = predictor.predict([row | context for row in own])
        for _ in range(2):
            np.testing.assert_allclose(predictor.predict(own, context=context), expected, 0, 1e-6)
    predictor.predict(own, context=context | {"city": 3.0})
    with pytest.raises(InputError, match="the context, slot city"):
        predictor.predict(own, context=context | {"city": 2.0**60})
