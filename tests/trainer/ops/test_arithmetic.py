import numpy as np
import pytest

from slotrain.dataset.slots import Slot
from slotrain.trainer import nn
from tests.support.ops import check_op, evaluate

SLOTS = [Slot("label", "label"), Slot("x", "dense", (3, 5)), Slot("y", "dense", (3, 5))]

# Each runs on tensors with nn, and on arrays with NumPy.
EXPRESSIONS = [
    *(f"a {sign} b" for sign in ("+", "-", "*")),
    *(f"a * (a {sign} b)" for sign in ("<", "<=", ">", ">=", "==", "!=")),
    "a / (2 + b * b)",
    "a + a * a - (a + a)",
    "(a >= a) * a + (a == a) * b",
    "1 - a / 3 + 2 / (1 + abs(b)) * -a",
    "float32(2) * a ** 3",
    "tanh(a) + exp(b / 2)",
    "log(1 + a * a) + sqrt(1 + b * b)",
    "where(a > 0, a, b * 0.1)",
    "a * b[:, :1] + b[..., :1] - b[:, :1, :1]",
    "a - b.mean(axis=0)",
    "a * b.mean()",
    "a / (9 + b.max(axis=0)[0])",
    "a * b.mean(axis=0, keepdims=True)[:, 1:2]",
    *(f"a.{kind}(axis={axis})" for kind in ("sum", "mean", "max") for axis in (1, -1)),
    "a.max(axis=1, keepdims=True) * b",
    "(a * b).sum()",
    "(a * b).mean()",
    "a.max()",
    "a[:, 1]",
    "a[:, ::-1, 1:4]",
    "a[..., [4, 0, 0]]",
    "a[:, None, 2, -1]",
    "a.reshape(-1, 5, 3) + 1",
]


def run(expression, library, a, b):
    return eval(expression, vars(library) | {"a": a, "b": b, "float32": np.float32})


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_twins_and_gradients(expression):
    check_op(lambda x: run(expression, nn, nn.fc(x["x"], 5), nn.fc(x["y"], 5)), SLOTS)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_it_means_what_numpy_means(expression):
    batch, actual = evaluate(lambda x: run(expression, nn, x["x"], x["y"]), SLOTS)
    expected = run(expression, np, batch["x"], batch["y"])
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("function", [nn.relu, nn.sigmoid, nn.softmax])
def test_activations(function):
    check_op(lambda x: function(nn.fc(x["x"], 19)), SLOTS)


def test_activations_of_huge_numbers_stay_finite():
    for function in nn.sigmoid, nn.softmax, nn.tanh:
        assert np.isfinite(evaluate(lambda x, f=function: f(x["x"] * 1e30), SLOTS)[1]).all()


def test_a_parameter_in_arithmetic_and_in_a_penalty():
    def model(x):
        scale = nn.parameter("scale", (5,), 1.0)
        return ((x["x"] * scale - nn.parameter("shift", (3, 1))) ** 2).mean() + (scale**2).sum()

    check_op(model, SLOTS)
