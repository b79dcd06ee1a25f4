"""The losses that compare rows, against their twins and their definitions."""

import numpy as np
import pytest

from slotrain import InputError, nn
from slotrain.dataset.batch import Batch, offsets_of
from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer.network.network import Network
from slotrain.trainer.nn.trace import trace
from slotrain.trainer.ops import key_counts
from tests.support.ops import check_op, traced

SLOTS = [
    Slot("click", "label"),
    Slot("grade", "label", classes=4),
    Slot("a", "dense", 3),
    Slot("b", "dense", 3),
    Slot("other", "sparse"),
    Slot("key", "sparse"),
    Slot("request", "id"),
    Slot("weight", "weight"),
]
LAYOUT = Layout(SLOTS)
#: Keys that a float32, a float64 or the lower 32 bits would take for one another; and no key.
KEYS = [2**63, 2**63 + 1, 2**63 + 2**32, 0, 2**32, 2**64 - 1, None]


def softmax(x, width=3, **options):
    return nn.in_batch_softmax(x, nn.fc(x["a"], width), nn.fc(x["b"], width), "key", **options)


@pytest.mark.parametrize(
    "loss",
    [
        softmax,
        lambda x: softmax(x, 70, log_q=False),
        lambda x: softmax(x, labels=x["grade"], log_q=x["a"][:, 0]),
        lambda x: nn.in_batch_softmax(x, same := nn.fc(x["a"], 2), same, "key"),
        lambda x: nn.pairwise_loss(x, nn.fc(x["a"], 1), "key"),
        lambda x: nn.pairwise_loss(x, nn.fc(x["a"], 1) * 30, "key", labels=x["grade"]),
    ],
)
def test_twins_and_gradients(loss, monkeypatch):
    monkeypatch.setattr(key_counts, "WINDOW_ROWS", 50)
    check_op(loss, SLOTS, row_counts=(0, 1, 7, 64, 131))


def test_without_row_weights():
    check_op(lambda x: softmax(x) + nn.pairwise_loss(x, nn.fc(x["a"], 1), "key"), SLOTS[:-1])


def rows_of(keys, seed=0):
    """Each has another slot's key ahead of its own, and a second key behind that."""
    random, count = np.random.default_rng(seed), len(keys)
    cells = [cell for key in keys for cell in ([5], [] if key is None else [key, 9])]
    return Batch(
        LAYOUT,
        np.array([key for cell in cells for key in cell], np.uint64),
        offsets_of(np.array(list(map(len, cells)))),
        random.normal(size=(count, 6)).astype(np.float32),
        np.float32([random.integers(0, 2, count), random.integers(0, 4, count)]).T.copy(),
        random.integers(0, 3, count).astype(np.float32),
        {"request": np.full(count, "", object)},
    )


def values(function, *batches):
    """What `function` gives in training, for each batch in turn. No slot has a table."""
    graph, out = traced(function, LAYOUT)
    network = Network(graph, LAYOUT, seed=0)
    stage, training = network.stage(), network.compile([out], training=True)
    for batch in batches:
        stage.load(batch)
        training.run(stage)
        yield training.value(out).copy()


def one():
    return nn.parameter("one", (1,), 1.0)


@pytest.mark.parametrize(("log_q", "scale"), [(True, 1), (False, 1), (True, 300)])
def test_in_batch_softmax_by_its_definition(log_q, scale):
    keys = [KEYS[n] for n in np.random.default_rng(1).integers(0, len(KEYS), 60)]
    whole = rows_of(keys)
    _, loss = values(
        lambda x: nn.in_batch_softmax(x, x["a"] * one() * scale, x["b"], "key", log_q=log_q),
        whole.slice(0, 35),
        whole.slice(35, 60),
    )
    met = [key for key, weight in zip(keys, whole.weights, strict=True) if weight]
    counts = np.array([met.count(key) if log_q and key is not None else 1 for key in keys])
    scores = scale * whole["a"].astype(float) @ whole["b"].T - np.log(counts)
    total = 0
    for row in range(35, 60):
        negatives = [
            other
            for other in range(35, 60)
            if other != row
            and whole.weights[other]
            and (keys[row] is None or keys[other] != keys[row])
        ]
        own = np.logaddexp.reduce(scores[row, [row, *negatives]]) - scores[row, row]
        total += own * whole.weights[row] * whole["click"][row, 0]
    assert loss == pytest.approx(total / 25, 1e-5)


def test_a_batch_of_one_item_has_no_loss():
    (loss,) = values(softmax, rows_of([7] * 20))
    assert loss == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_vector_that_is_not_finite_spoils_the_loss(value):
    batch = rows_of(list(range(20)))
    batch.dense[3, 4] = value
    assert not np.isfinite(*values(softmax, batch))


def test_counts_follow_the_traffic(monkeypatch):
    monkeypatch.setattr(key_counts, "WINDOW_ROWS", 40)

    def counts(x):
        return key_counts.key_counts("key", x["click"][:, 0] * 0 + 1)[:, None]

    early, late, both = rows_of([1] * 20), rows_of([2] * 20), rows_of([1, 2])
    found = list(values(counts, early, early, late, late, both))
    assert [own[0, 0] for own in found] == [20, 40, 20, 30, 6]
    assert found[-1][1, 0] == 16


def test_pairwise_loss_by_its_definition():
    keys = [KEYS[n] for n in np.random.default_rng(1).integers(0, len(KEYS), 60)]
    batch = rows_of(keys)
    (loss,) = values(
        lambda x: nn.pairwise_loss(x, x["a"][:, 0] * one(), "key", labels=x["grade"]), batch
    )
    # A weight counts as so many copies of the row.
    rows = np.repeat(np.arange(60), batch.weights.astype(int))
    scores, grades, total = batch["a"][:, 0], batch["grade"][:, 0], 0
    for row in rows:
        lower = [n for n in rows if keys[n] == keys[row] and grades[n] < grades[row]]
        if lower and keys[row] is not None:
            total += np.log1p(np.exp(scores[lower] - scores[row])).mean()
    assert loss == pytest.approx(total / 60, 1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: nn.in_batch_softmax(x, x["a"], x.dense, "key"), r"\[rows, 3\] and \[rows, 6\]"),
        (lambda x: nn.in_batch_softmax(x, x["a"], x["b"], "kye"), "did you mean key"),
        (lambda x: softmax(x, log_q=x["a"]), "one number a row as log_q"),
        (lambda x: softmax(x, log_q=0.5), "expected a tensor"),
        (
            lambda x: nn.in_batch_softmax(x, x["a"], x["b"], "key", log_q=nn.fc(x["a"], 1)),
            "nothing can learn",
        ),
        (lambda x: nn.pairwise_loss(x, x["click"], "request"), "sparse slot.* its kind is id"),
        (lambda x: nn.pairwise_loss(x, x["a"], "key"), "one number a row as scores"),
    ],
)
def test_a_mistake_is_named(model, message):
    with pytest.raises(InputError, match=message):
        trace(model, LAYOUT)


def test_a_class_is_not_taken_for_a_click():
    with pytest.raises(InputError, match="from 0 to 1, and grade is not one"):
        trace(softmax, Layout(SLOTS[1:]))
