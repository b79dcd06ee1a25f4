import numpy as np
import pytest

from slotrain.dataset.slots import Slot
from slotrain.trainer import nn
from tests.support.ops import check_op, evaluate

SLOTS = [
    Slot("click", "label"),
    Slot("class", "label", classes=5),
    Slot("x", "dense", 5),
    Slot("y", "dense", 5),
    Slot("w", "weight"),
]
LOSSES = {
    "logistic": lambda x, out, weights: nn.logistic_loss(out[:, 0], x["click"], weights),
    "softmax": lambda x, out, weights: nn.softmax_cross_entropy(out, x["class"], weights),
    "squared": lambda x, out, weights: nn.squared_error(out, x["y"], weights),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("weighted", [False, True])
def test_twins_and_gradients(name, weighted):
    check_op(lambda x: LOSSES[name](x, nn.fc(x["x"], 5), x["w"] if weighted else None) * 3, SLOTS)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_the_mean_of_weighted_rows(name):
    batch, loss = evaluate(lambda x: LOSSES[name](x, x["x"], x["w"]), SLOTS)
    out, click, classes = batch["x"], batch["click"][:, 0], batch["class"][:, 0].astype(int)
    chance = 1 / (1 + np.exp(-out[:, 0]))
    rows = {
        "logistic": -np.log(np.where(click, chance, 1 - chance)),
        "softmax": -np.log(np.exp(out[range(batch.rows), classes]) / np.exp(out).sum(1)),
        "squared": ((out - batch["y"]) ** 2).mean(1),
    }
    assert loss == pytest.approx((rows[name] * batch.weights).mean(), 1e-5)


@pytest.mark.parametrize("shift", [5, -5, 0.5])
def test_a_label_that_is_no_class_spoils_the_loss(shift):
    _, loss = evaluate(lambda x: nn.softmax_cross_entropy(x["x"], x["class"] + shift), SLOTS)
    assert np.isnan(loss)
