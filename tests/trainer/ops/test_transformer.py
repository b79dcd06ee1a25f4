"""The ops of transformer layers, against their twins, NumPy and PyTorch."""

import itertools

import numpy as np
import pytest

from slotrain import InputError, nn
from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.trainer.network.network import Network
from slotrain.trainer.nn.trace import trace
from slotrain.trainer.ops.activation import leaky_relu
from slotrain.trainer.ops.self_attention import SelfAttention
from slotrain.trainer.ops.tensor import apply
from tests.support.ops import check_op, evaluate, random_batch, traced

CLICK = Slot("click", "label")
SLOTS = [CLICK, Slot("price", "dense", 3), Slot("seen", "sparse", max_len=3)]
RANDOM = np.random.default_rng(0)


def learnt(x, name, shape):
    if shape[0] != -1:
        return nn.parameter(name, shape)
    return nn.fc(x.dense, int(np.prod(shape[1:]))).reshape(*shape)


PRODUCTS = [
    ((-1, 5, 3), (-1, 3, 2)),
    ((-1, 9, 17), (-1, 17, 50)),
    ((-1, 2, 1, 4, 3), (-1, 1, 3, 3, 33)),
    ((-1, 4, 3), (3, 5)),
    ((-1, 3), (3, 5)),
    ((-1, 3), (3,)),
    ((5, 4), (-1, 4, 3)),
    ((4,), (-1, 4, 3)),
    ((-1, 2, 4, 3), (2, 3, 5)),
]


@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_matmul_is_numpys(left, right):
    check_op(lambda x: learnt(x, "a", left) @ learnt(x, "b", right), SLOTS)
    shapes = dict(zip("ab", (left, right), strict=True))
    slots = [Slot(name, "dense", shape[1:]) for name, shape in shapes.items() if shape[0] == -1]
    fixed = {name: RANDOM.normal(size=shape) for name, shape in shapes.items() if shape[0] != -1}

    def product(x):
        a, b = (fixed[name] if name in fixed else x[name] for name in "ab")
        return a @ b

    batch, actual = evaluate(product, [CLICK, *slots])
    np.testing.assert_allclose(actual, product(batch), atol=1e-5)


def test_a_parameter_can_be_both_factors():
    def squared(x):
        square = nn.parameter("square", (2, 3, 3))
        return x.dense @ nn.matmul(square[0], nn.transpose(square @ square)[1])

    check_op(squared, SLOTS)


@pytest.mark.parametrize("order", [None, *itertools.permutations([1, 2, -1])])
def test_transpose_is_numpys(order):
    axes, shape = order and (0, *order), (2, 19, 35)
    check_op(lambda x: nn.transpose(learnt(x, "a", (-1, *shape)), axes), SLOTS, (0, 3))
    slots = [CLICK, Slot("a", "dense", shape)]
    batch, actual = evaluate(lambda x: nn.transpose(x["a"], axes), slots)
    assert np.array_equal(actual, batch["a"].transpose(axes or (0, 1, 3, 2)))


@pytest.mark.parametrize("shape", [(1,), (5,), (3, 32), (2, 43)])
def test_layer_norm(shape):
    check_op(lambda x: nn.layer_norm(learnt(x, "a", (-1, *shape))), SLOTS)


def test_layer_norm_is_exact_far_from_zero():
    batch, actual = evaluate(
        lambda x: nn.layer_norm(x.dense + 1000), [CLICK, Slot("a", "dense", 43)]
    )
    centred = batch.dense - batch.dense.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(actual, centred / centred.std(axis=1, keepdims=True), atol=1e-3)


@pytest.mark.parametrize("function", [nn.gelu, nn.silu, leaky_relu])
def test_an_activation_is_pytorchs_at_any_size(function):
    torch, name = pytest.importorskip("torch"), function.__name__
    check_op(lambda x: nn.mlp(3 * x.dense, [11, 5], name, batch_norm=True), SLOTS, (0, 7, 37))
    check_op(lambda x: nn.fc(30 * x.dense, 11, name), SLOTS)
    values = np.concatenate([np.linspace(-12, 12, 999), [-1e30, -200, -88, 0, 88, 200, 1e30]])
    _, actual = evaluate(lambda x: function(nn.constant(values)), SLOTS)
    expected = getattr(torch.nn.functional, name)(torch.tensor(values))
    np.testing.assert_allclose(actual, expected, 1e-6, 1e-6)
    assert np.isnan(evaluate(lambda x: function(nn.sqrt(nn.constant([-1]))), SLOTS)[1])


def gradients_of(function, slots=SLOTS):
    graph, out = traced(function, Layout(slots))
    network = Network(graph, Layout(slots), seed=3)
    stage = network.stage()
    stage.load(random_batch(network.layout, 9, np.random.default_rng(0)))
    stage.rows[:] = 1
    network.compile([out], training=True).run(stage)
    return network.gradients, stage.gradients


def test_nothing_learns_through_stop_gradient():
    def halted(x):
        weight = nn.parameter("weight", (3,), 2.0)
        return weight * nn.stop_gradient(weight * x.embed("e", 3))

    def fixed(x):
        return nn.parameter("weight", (3,), 2.0) * (2 * (x.embed("e", 3) > 0) * counts(x))

    def counts(x):
        return x.sequence("e", 3, "seen").mask.sum(axis=1).reshape(-1, 1, 1)

    (dense, rows), (expected, _) = gradients_of(halted), gradients_of(fixed)
    assert dense[:3].all() and len(rows) and not rows.any()
    np.testing.assert_allclose(dense, expected, 1e-5)


def test_arrays_are_constants_on_either_side():
    a, b = RANDOM.normal(size=(2, 3)), np.array([True, False, True])

    def mixed(x):
        return (a - x[:, None] * b) / np.arange(1, 4) + (a > x[:, None]) + np.array(2.0)

    batch, actual = evaluate(lambda x: mixed(x.dense), SLOTS)
    np.testing.assert_allclose(actual, mixed(batch.dense), 1e-5)
    check_op(lambda x: mixed(nn.fc(x.dense, 3)), SLOTS)


@pytest.mark.parametrize(
    ("length", "width", "heads"), [(1, 1, 1), (3, 5, 2), (16, 16, 1), (51, 32, 8), (70, 40, 1)]
)
@pytest.mark.parametrize("kept", ["all", "some", "first", "none"])
def test_self_attention(length, width, heads, kept):
    def attention(x):
        masks = {
            "all": None,
            "some": x["draws"] > 0,
            "first": x["draws"][:, :1] > np.linspace(-1, 1, length),
            "none": 0 * x["draws"],
        }
        return nn.self_attention(5 * learnt(x, "a", (-1, length, width)), masks[kept], heads)

    check_op(attention, [*SLOTS, Slot("draws", "dense", length)], (0, 1, 7))


def test_an_empty_history_gives_the_bias_and_finite_gradients():
    def attention(x):
        return nn.self_attention(*x.sequence("e", 4, "seen"), heads=2, name="own")

    check_op(attention, SLOTS)
    batch, actual = evaluate(attention, SLOTS)
    is_empty = np.diff(batch["seen"].offsets) == 0
    assert is_empty.any() and not actual[is_empty].any() and actual[~is_empty].any()


def test_attention_is_pytorchs_with_huge_scores_and_no_row_spoils_another():
    torch = pytest.importorskip("torch")
    slots = [CLICK, Slot("a", "dense", (20, 12)), Slot("mask", "dense", 20), Slot("root", "dense")]

    def attention(x):
        spoilt = 30 * x["a"] + 0 * nn.sqrt(x["root"])[..., None]
        return apply(SelfAttention(1), [spoilt, x["mask"] > 0], (20, 4))

    batch, actual = evaluate(attention, slots)
    is_sound, mask = batch["root"][:, 0] > 0, torch.tensor(batch["mask"] > 0)
    parts = torch.tensor(30 * batch["a"]).double().split(4, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, mask[:, None])
    np.testing.assert_allclose(actual[is_sound], (expected * mask[..., None])[is_sound], atol=1e-2)
    assert np.isnan(actual[~is_sound]).any(axis=(1, 2)).all()


@pytest.mark.parametrize("keep", ["first", "last"])
def test_floats_are_cut_as_their_keys_are(keep):
    slots = [*SLOTS[:2], *expand(Slot("seen", "sparse", max_len=2, keep=keep, floats="age"))]
    check_op(lambda x: nn.fc(x.sequence_floats("seen")["age"], 2), slots)
    batch, actual = evaluate(lambda x: x.sequence_floats("seen")["age"], slots)
    ages = batch.key_weights_of("seen[age]")
    for line, own in zip(actual, np.split(ages.values, ages.offsets[1:-1]), strict=True):
        assert line.tolist() == [*(own[:2] if keep == "first" else own[-2:]), 0, 0][:2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: nn.transpose(x.dense), "cannot move the rows"),
        (lambda x: nn.transpose(x.embed("e", 2), [1, 0, 2]), "cannot move the rows"),
        (lambda x: nn.transpose(x.embed("e", 2), [1, 2]), "each axis of .* once"),
        (lambda x: nn.transpose(x.embed("e", 2), 1), "a list of each axis"),
        (lambda x: nn.transpose(x.dense[:, 0]), r"two axes or more, but got the shape \[rows\]"),
        (lambda x: x.dense @ x.dense, "cannot pair or sum rows"),
        (lambda x: np.ones((2, 2)) @ x.dense, "cannot pair or sum rows"),
        (lambda x: x.dense[:, 0] @ np.ones((1, 2)), "cannot pair or sum rows"),
        (lambda x: x.dense @ x.dense[..., None], "do not fit"),
        (lambda x: x.dense @ np.ones((2, 3, 4)), "do not fit"),
        (lambda x: x.dense[:, None] @ np.ones((2, 3, 4)), "do not fit"),
        (lambda x: x.dense @ np.ones((2, 3)), r"\[rows, 3\] and \[2, 3\] do not fit"),
        (lambda x: x.dense @ 2, "expected a tensor"),
        (lambda x: x.dense * np.ones((9, 3)), "do not fit"),
        (lambda x: x.dense + np.array([0, -np.inf, 0]), "must be finite"),
        (lambda x: x.dense + np.full(3, 1e39), "must be finite"),
        (lambda x: x.dense + np.array(["a"]), "holds real numbers"),
        (lambda x: nn.constant(np.ones(2**20 + 1)), "1 to 1,048,576 numbers"),
        (lambda x: nn.layer_norm(x.dense[:, 0]), "last axis of features"),
        (lambda x: nn.self_attention(x.dense), r"\[rows, count, width\]"),
        (lambda x: nn.self_attention(x.embed("e", 2), x.dense), r"a mask of \[rows, 1\]"),
        (lambda x: nn.self_attention(x.embed("e", 2), heads=3), "from 1 to 2 heads"),
        (lambda x: nn.self_attention(nn.fc(x.dense, 2049)[..., None]), "1 to 2,048 places"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(InputError, match=message):
        trace(mistake, Layout(SLOTS))
