import itertools

import numpy as np
import pytest

from slotrain.dataset.slots import Slot
from slotrain.trainer import nn
from tests.support.ops import check_op, evaluate


def vectors(count, width):
    return [Slot("label", "label"), Slot("x", "dense", (count, width))]


@pytest.mark.parametrize("op", [nn.fm, nn.dot_interaction])
@pytest.mark.parametrize(("count", "width"), [(2, 1), (5, 3), (7, 19)])
def test_pairs(op, count, width):
    check_op(lambda x: op(nn.fc(x["x"], width) / 2), vectors(count, width))


def test_pairs_by_their_definition():
    batch, dots = evaluate(lambda x: nn.dot_interaction(x["x"]), vectors(4, 3))
    pairs = sorted((j, i) for i, j in itertools.combinations(range(4), 2))
    expected = np.stack([(batch["x"][:, j] * batch["x"][:, i]).sum(1) for j, i in pairs], 1)
    np.testing.assert_allclose(dots, expected, atol=1e-5)
    _, total = evaluate(lambda x: nn.fm(x["x"]), vectors(4, 3))
    np.testing.assert_allclose(total[:, 0], expected.sum(1), atol=1e-5)


@pytest.mark.parametrize("rank", [None, 2])
def test_cross(rank):
    check_op(lambda x: nn.cross(nn.fc(x.dense, 7, "tanh"), 2, rank), vectors(1, 5))


@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize("normalize", [False, True])
def test_attention(keep, normalize):
    def model(x):
        history, target = x.sequence("e", 5, "seen"), x.embed("e", 5, ["item"])
        return nn.attention(history, target, (7,), normalize)

    seen = Slot("seen", "sparse", table="item", max_len=2, keep=keep)
    check_op(model, [Slot("label", "label"), Slot("item", "sparse"), seen])
