import json

import numpy as np
import pytest

from slotrain import InputError, SlotrainError
from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer import models, nn
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.network.network import Network
from slotrain.trainer.nn.trace import trace
from tests.support.models import GENERAL, one_tensor
from tests.support.ops import check_op, evaluate, random_batch

CLICK = Slot("click", "label")
DENSE = Slot("price", "dense", 3)
SPARSE = [
    Slot("user", "sparse"),
    Slot("item", "sparse"),
    Slot("seen", "sparse", table="item", max_len=2, target="item"),
]
MORE_LABELS = [
    Slot("kind", "label", classes=3, loss_weight=0.5),
    Slot("spent", "label", continuous=True, loss_weight=2),
    Slot("weight", "weight"),
]
LAYOUT = Layout([CLICK, DENSE, *SPARSE])
SMALL = {"embedding_dim": 3, "hidden": [7, 5]}


def run(graph, layout=LAYOUT, rows=9):
    network = Network(Graph.from_json(json.loads(json.dumps(graph.to_json()))), layout, seed=1)
    stage, training = network.stage(), network.compile(graph.logits.values(), training=True)
    stage.load(random_batch(layout, rows, np.random.default_rng(0)))
    training.run(stage)
    return stage.batch, training


def test_the_registry():
    assert len(models.NAMES) == 15
    with pytest.raises(InputError, match="did you mean deepfm"):
        models.built_in("deep_fm")


@pytest.mark.parametrize("name", models.NAMES)
def test_a_model_passes_its_twins_and_gradient_check(name):
    def model(x):
        return one_tensor(models.built_in(name)(x, **SMALL))

    check_op(model, [*LAYOUT.slots, Slot("buy", "label")], row_counts=(0, 1, 7))


@pytest.mark.parametrize("name", GENERAL)
@pytest.mark.parametrize("slots", [SPARSE, SPARSE[:1], [DENSE], [*MORE_LABELS, DENSE, *SPARSE]])
def test_a_model_fits_any_slots(name, slots):
    layout = Layout([CLICK, *slots])
    if name in ("din", "bst") and SPARSE[2] not in slots:
        with pytest.raises(InputError, match=f"the model {name}: it needs a history"):
            trace(models.built_in(name), layout, SMALL)
        return
    _, training = run(trace(models.built_in(name), layout, SMALL), layout)
    assert np.isfinite(training.loss())
    shapes = {label: logits.shape for label, logits in training.logits().items()}
    assert shapes == {label.name: (9, label.classes or 1) for label in layout.labels}


def test_each_label_adds_its_own_kind_of_loss_times_its_weight():
    layout = Layout([CLICK, *MORE_LABELS, DENSE])
    batch, training = run(trace(lambda x: nn.fc(x.dense, x.outputs), layout), layout)
    click, kind, spent = training.logits().values()
    losses = (
        np.logaddexp(0, click) - batch["click"] * click,
        np.log(np.exp(kind).sum(1))[:, None] - np.take_along_axis(kind, np.int64(batch["kind"]), 1),
        (spent - batch["spent"]) ** 2,
    )
    expected = (np.hstack(losses) @ [1, 0.5, 2] * batch.weights).mean()
    assert training.loss() == pytest.approx(expected, 1e-5)


def test_sizes_may_be_numpys_integers():
    sizes = {"embedding_dim": np.int64(3), "hidden": np.array([7, 5])}
    assert np.isfinite(run(trace(models.built_in("deepfm"), LAYOUT, sizes))[1].loss())


OWN_WIDTHS = [
    CLICK,
    Slot("user", "sparse", embedding_dim=5),
    Slot("city", "sparse"),
    Slot("item", "sparse", embedding_dim=2),
    SPARSE[2],
]


@pytest.mark.parametrize("name", GENERAL)
def test_a_slot_has_its_own_width_or_the_model_says_why_not(name):
    if name in ("lr", "fm", "deepfm", "dlrm", "wukong"):
        with pytest.raises(InputError, match=f"the model {name}: .*slot user .*embedding_dim of 5"):
            trace(models.built_in(name), Layout(OWN_WIDTHS), SMALL)
        return
    graph = trace(models.built_in(name), Layout(OWN_WIDTHS), SMALL)
    widths = {t.key_space: t.width for t in graph.tables if t.embedding == "embedding"}
    assert widths == {"user": 5, "city": 3, "item": 2}
    assert np.isfinite(run(graph, Layout(OWN_WIDTHS))[1].loss())


def test_slots_of_several_widths_lie_side_by_side_in_their_order():
    check_op(lambda x: x.embed_flat("e", 3), OWN_WIDTHS)
    _, flat = evaluate(lambda x: x.embed_flat("e", 3), OWN_WIDTHS)
    _, narrow = evaluate(lambda x: x.embed("e", 1).flatten(), OWN_WIDTHS)
    assert np.array_equal(flat, narrow.repeat([5, 3, 2, 2], axis=1))


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        ({"table": "item", "embedding_dim": 4}, "item and seen share the table item"),
        ({}, "the history seen is 3 wide and its target item 2"),
    ],
)
def test_widths_that_must_agree(seen, message):
    slots = [*OWN_WIDTHS[:-1], Slot("seen", "sparse", max_len=2, target="item", **seen)]
    with pytest.raises(InputError, match=message):
        trace(models.built_in("din"), Layout(slots), SMALL)


MISTAKES = [
    ("x.dense + nn.fc(x.dense, 4)", r"shapes \[rows, 3\] and \[rows, 4\] do not fit"),
    ("x.dense.sum(axis=1) * x['click']", r"shapes \[rows\] and \[rows, 1\] do not fit"),
    ("x.dense if x.dense.mean() > 0 else -x.dense", "Python cannot test it; use where"),
    ("x.dense if x['click'] == 1 else -x.dense", "Python cannot test it"),
    ("max(x.dense, 0)", "Python cannot test it"),
    ("np.exp(x.dense)", "NumPy cannot read"),
    ("float(x.dense.mean())", "no numbers"),
    ("[row for row in x.dense]", "no numbers"),
    ("x.dense * [1, 2, 3]", "cannot multiply a tensor and a list"),
    ("x.dense[0]", "must keep all rows"),
    ("x.dense[:2]", "must keep all rows"),
    ("x.dense[..., ::-1, :]", "must keep all rows"),
    ("x.dense[:, 3]", "cannot index"),
    ("x.dense[:, x['click']]", "cannot be an index"),
    ("x.dense.sum(axis=2)", "no axis 2"),
    ("x.dense.reshape(-1, 2)", "cannot reshape"),
    ("x.dense ** 0.5", "use sqrt"),
    ("x['prize']", "did you mean price"),
    ("x['user']", "look it up with embed"),
    ("x.sequence('e', 4, 'user')", "needs a max_len"),
    ("nn.concat(x.dense, x.embed('e', 2))", "concat cannot join"),
    ("nn.fm(x.dense)", r"needs the shape \[rows, count, width\]"),
    ("nn.fc(x.dense, 4, 'rellu')", "did you mean relu"),
    ("nn.fc(x.dense, 0)", "positive whole numbers"),
    ("nn.fc(x.dense, 10**7)", "over the limit"),
    ("nn.mlp(x.dense, [4], dropout=1)", "below 1"),
    ("nn.relu(3)", "expected a tensor"),
    ("undefined", "NameError"),
]
WRONG_RESULTS = [
    ("None", "returned None"),
    ("nn.fc(x.dense, 2)", r"click need the shape \[rows, 1\], not \[rows, 2\]"),
    ("{'clicks': nn.fc(x.dense, 1)}", "did you mean click"),
    ("nn.Output(nn.fc(x.dense, 1))", "must be one number"),
    ("nn.fc(x['click'], 1)", "the input click, a label that prediction will not have"),
    ("x.dense.mean()", "nothing can learn"),
    ("nn.stop_gradient(nn.fc(x.dense, 1))", "nothing can learn"),
    (
        "(a := nn.fc(x.dense, 1)) + nn.pairwise_loss(x, a, 'user', labels=x.dense[:, 0])",
        "the logits depend on pairwise_loss, which only the loss may do",
    ),
    (
        "((a := nn.fc(x.dense, 2)) * nn.in_batch_softmax(x, a, a, 'item')).named('own').mean()",
        "own depends on in_batch_softmax",
    ),
]


@pytest.mark.parametrize(("code", "message"), MISTAKES + WRONG_RESULTS)
def test_a_mistake_points_to_the_users_line(code, message, tmp_path):
    path, names = tmp_path / "mine.py", {"nn": nn, "np": np}
    path.write_text(f"\ndef net(x):\n    out = {code}\n    return out\n")
    exec(compile(path.read_text(), path, "exec"), names)
    with pytest.raises(InputError, match=message) as caught:
        trace(names["net"], LAYOUT)
    assert str(caught.value).startswith(f"{path}, line {3 if (code, message) in MISTAKES else 2}: ")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: nn.fc(nn.log(x.dense), 1), "step 12. The first op .* was log"),
        (lambda x: nn.fc(abs(x.dense) * 9, 1, weight_init=1e38), r"was fc \(fc_0.weight\)"),
        (lambda x: nn.sqrt(nn.fc(x.dense, 1, weight_init=0.0)), "the gradient of fc_0"),
        (lambda x: nn.fc(x.dense * 1e25, 1), "the gradient of fc_0.weight is huge"),
        (lambda x: nn.sqrt(x.embed("e", 1, ["user"])), "the gradient of the embeddings"),
    ],
)
def test_what_is_not_finite_is_named(model, message):
    _, training = run(trace(model, LAYOUT))
    assert not np.isfinite(training.loss())
    with pytest.raises(SlotrainError, match=message):
        raise training.not_finite(12)
