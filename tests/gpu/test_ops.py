"""Every op on the GPU's kernels, through its real plan, against the NumPy twins."""

import re

import numpy as np
import pytest

from slotrain import SlotrainError, nn
from slotrain._native.cuda.device import Device
from slotrain._native.cuda.program import Array, CudaGraph, Launch
from slotrain.dataset.slots import Layout, Slot, expand
from slotrain.trainer import models
from slotrain.trainer.cuda.network import CudaNetwork, kernel_source
from slotrain.trainer.graph.calls import Buffer, Calls
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.plan import check_finite
from slotrain.trainer.network.optimizer import DenseOptimizer, Optimizer
from slotrain.trainer.ops import key_counts
from tests.support.models import one_tensor
from tests.support.ops import random_batch, run_twins, traced, twins_of_step

SLOTS = [
    Slot("click", "label"),
    Slot("kind", "label", classes=3),
    Slot("buy", "label"),
    Slot("weight", "weight"),
    Slot("price", "dense", 3),
    Slot("user", "sparse"),
    Slot("item", "sparse"),
    Slot(
        "seen",
        "sparse",
        table="item",
        max_len=2,
        target="item",
        pool="mean",
        keep="last",
        floats="age",
    ),
    Slot("first", "sparse", max_len=2, keep="first", weights="counts", floats="dwell"),
]
LAYOUT = Layout([one for slot in SLOTS for one in expand(slot)])


def unary(x):
    h = nn.fc(x.dense, 5)
    positive = h * h + 1
    smooth = nn.sigmoid(h), nn.tanh(h), nn.exp(h), nn.log(positive), nn.sqrt(positive)
    return nn.concat(*smooth, nn.relu(h), -h, abs(h))


def binary(x):
    a, b = nn.fc(x.dense, 4), nn.fc(x.dense, 4)
    return nn.concat(a + b, a - b, a * b, a / (b * b + 1), nn.where(a > b, a, b), a * (a == a))


def reductions(x):
    e = x.embed("e", 3) + nn.parameter("shift", (4, 3))
    wide = nn.fc(x.dense, 260).mean(axis=1, keepdims=True)
    return nn.concat(e.sum(axis=1), e.mean(axis=2), e.max(axis=1), wide - wide.sum(axis=0))


def lookups(x):
    history = x.sequence("e", 3, "seen")
    pooled = x.embed("e", 3).flatten(), x.embed("wide", 1, ["item"]).flatten()
    weighted = x.sequence("e", 3, "first").vectors.flatten()
    return nn.concat(*pooled, history.vectors.flatten(), history.mask, weighted)


def losses(x):
    h = nn.fc(x.dense, 3)
    classes = nn.softmax_cross_entropy(h, x["kind"], x.row_weights)
    return classes + nn.logistic_loss(nn.softmax(h)[:, [0, 2, 0]].sum(axis=1), x["click"])


def products(x):
    e, weight = x.embed("e", 6), nn.parameter("weight", (6, 5))
    pairs = (e @ weight * np.arange(5)) @ nn.transpose(nn.fc(e[:, 1:], 5))
    turned = nn.transpose(e.reshape(-1, 4, 2, 3), [0, 2, 1, 3])
    return nn.concat(pairs.flatten(), (turned * nn.stop_gradient(turned)).flatten())


def transformer(x):
    e = nn.concat(*(nn.fc(x.embed("e", 3), 2, name) for name in ("gelu", "silu", "leaky_relu")))
    mask = nn.concat(x.sequence("e", 3, "seen").mask, x.sequence("e", 3, "first").mask)
    return nn.self_attention(nn.layer_norm(e), mask, heads=2)


def floats(x):
    ages, dwells = (x.sequence_floats(name).popitem()[1] for name in ("seen", "first"))
    return nn.fc(nn.concat(ages, dwells), 2)


def ranking(x):
    queries, items = nn.fc(x.dense, 5), x.embed("e", 5, ["item"]).flatten()
    pairs = nn.pairwise_loss(x, queries[:, 0], "user", labels=x["kind"])
    return pairs + nn.in_batch_softmax(x, queries, items, "item")


PIECES = {
    "products": products,
    "transformer": transformer,
    "floats": floats,
    "unary": unary,
    "binary": binary,
    "reductions": reductions,
    "lookups": lookups,
    "losses": losses,
    "ranking": ranking,
    "weighted": lambda x: nn.logistic_loss(nn.fc(x.dense, 1), x["click"], x.row_weights),
    "fm": lambda x: nn.fm(x.embed("e", 5)),
    "dot_interaction": lambda x: nn.dot_interaction(x.embed("e", 5)),
    "batch_norm": lambda x: nn.batch_norm(nn.fc(x.dense, 6)),
    "dropout": lambda x: nn.dropout(nn.fc(x.dense, 9), 0.3),
    "shuffle_batch": lambda x: nn.shuffle_batch(x.embed("e", 2)),
    "fc": lambda x: nn.fc(nn.fc(x.dense, 70, "relu"), 65),
}


def network_of(graph, precision="fp32"):
    return CudaNetwork(graph, LAYOUT, 3, precision == "bf16", Device(0, kernel_source()))


def assert_close(actual, expected, tolerance=2e-4):
    assert np.isfinite(expected).all()
    bound = tolerance * max(np.abs(expected).max(initial=0), 1e-3)
    np.testing.assert_allclose(actual.reshape(-1), expected.reshape(-1), 0, bound)


def check(function, row_counts):
    graph, out = traced(function, LAYOUT)
    network, random = network_of(graph), np.random.default_rng(0)
    stage = network.stage()
    passes = {training: network.compile([out], training) for training in (False, True)}
    for rows in row_counts:
        stage.load(random_batch(LAYOUT, rows, random))
        stage.rows[:] = random.normal(0, 0.5, len(stage.rows))
        for training, compiled in passes.items():
            with network.on_host():
                network.weights += random.normal(0, 0.05, len(network.weights))
                state = [a.astype(float) for a in (network.weights, stage.rows, network.statistics)]
            plan, read = twins_of_step(network, stage, out, training, *state)
            compiled.run(stage, step=5, first_row=2, share=0.5)
            assert_close(compiled.value(out), read(plan.values[out].data))
            with network.on_host():
                assert_close(network.statistics, state[2])
        assert_close(network.gradients, read(plan.weight_gradients))
        assert_close(stage.gradients, read(plan.row_gradients))
    assert network.gradients.any()


@pytest.mark.parametrize("name", PIECES)
def test_an_op_matches_its_twin(gpu, name):
    # 530 rows take two turns of a block's threads, and two parts of a weight gradient.
    check(PIECES[name], (0, 1, 530, 7))


@pytest.mark.parametrize("name", models.NAMES)
def test_a_model_matches_its_twins(gpu, name):
    def model(x):
        return one_tensor(models.built_in(name)(x, embedding_dim=3, hidden=[7, 5]))

    check(model, (1, 19))


def test_counts_of_keys_are_halved_as_by_the_twin(gpu, monkeypatch):
    monkeypatch.setattr(key_counts, "WINDOW_ROWS", 10)
    check(ranking, (9, 9, 9))


@pytest.mark.parametrize(
    "settings",
    [{"l2": 0.1}, {"name": "adamw", "clip_norm": 2}, {"name": "sgd", "clip_norm": 1e3, "l2": 0.1}],
)
def test_an_optimizer_matches_its_twin(gpu, settings):
    network, random = network_of(Graph()), np.random.default_rng(0)
    weights, gradients = random.normal(size=(2, 1500)).astype(np.float32)
    optimizer = DenseOptimizer(Optimizer(lr=0.1, **settings), weights, gradients, network.runner)
    calls, factors = optimizer.program._calls, optimizer.factors
    state = [array.astype(float) for array in (weights, *optimizer.moments.values())]
    for _ in range(3):
        gradients[:] = random.normal(size=1500)
        optimizer.update(0.5)
        arrays = state[0], gradients.astype(float), *state[1:], factors.astype(float)
        run_twins(calls, dict(zip(calls.external, arrays, strict=True)))
    with network.on_host():
        for actual, expected in zip((weights, *optimizer.moments.values()), state, strict=True):
            assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("value", [1e17, 1e18, 1e20, np.inf, np.nan])
def test_huge_gradients_are_found(gpu, value):
    calls, spoilt, values = Calls(), Buffer(1, 1), np.full(2000, value, np.float32)
    calls.call(check_finite, spoilt, Buffer(1, 0), given := calls.bound())
    runner = network_of(Graph()).runner(calls)
    runner.bind(given, values)
    runner.run()
    np.testing.assert_equal(
        runner.array(spoilt), run_twins(calls, {given: values.astype(float)})(spoilt)
    )


def test_the_stand_in_catches_an_index_out_of_range(stand_in):
    device = Device(0, kernel_source())
    total, part = (Array(device, np.float32).resize(size) for size in (5, 4))
    with pytest.raises(SlotrainError, match=re.escape("0 <= i && i < size")):
        CudaGraph(device, [Launch("add_into", (total, part))]).run({}).wait()
