import pytest

from slotrain.dataset.slots import Slot
from slotrain.trainer.nn import concat, fc, logistic_loss
from tests.support.ops import check_op

SLOTS = [
    Slot("label", "label"),
    Slot("a", "dense", 19),
    Slot("weight", "weight"),
    Slot("b", "dense", (2, 3)),
    Slot("ids", "sparse"),
]


def test_concat_of_one_tensor_twice_sums_its_gradients():
    def model(x):
        hidden = fc(x["a"], 17)
        return concat(hidden, x["b"].flatten(), hidden, x.dense)

    check_op(model, SLOTS)


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_concat_along_an_axis(axis):
    check_op(lambda x: concat(fc(x["b"], 3), x.embed("e", 6).reshape(-1, 2, 3), axis=axis), SLOTS)


def test_weighted_logistic_loss():
    check_op(lambda x: logistic_loss(fc(x.dense, 1), x["label"], x.row_weights), SLOTS)
