"""Every op on the GPU's kernels, through its real plan, against the NumPy twins."""

import re

import numpy as np
import pytest

from slotrain import nn
from slotrain._native.cuda.device import Device
from slotrain._native.cuda.program import Array, CudaGraph, Launch
from slotrain.dataset.slots import Layout, Slot
from slotrain.trainer import models
from slotrain.trainer.cuda.network import CudaNetwork, kernel_source
from slotrain.trainer.graph.calls import Buffer, Calls
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.kernel import KERNELS
from slotrain.trainer.graph.plan import Plan, check_finite
from slotrain.trainer.network.optimizer import DenseOptimizer, Optimizer
from tests.support.ops import random_batch, run_twins, traced, twins_of_step

SLOTS = [
    Slot("click", "label"),
    Slot("kind", "label", classes=3),
    Slot("weight", "weight"),
    Slot("price", "dense", 3),
    Slot("user", "sparse"),
    Slot("item", "sparse"),
    Slot("seen", "sparse", table="item", max_len=2, target="item", pool="mean", keep="last"),
    Slot("first", "sparse", max_len=2, keep="first", weights="counts"),
]
LAYOUT = Layout(SLOTS)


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


PIECES = {
    "unary": unary,
    "binary": binary,
    "reductions": reductions,
    "lookups": lookups,
    "losses": losses,
    "weighted": lambda x: nn.logistic_loss(nn.fc(x.dense, 1), x["click"], x.row_weights),
    "fm": lambda x: nn.fm(x.embed("e", 5)),
    "dot_interaction": lambda x: nn.dot_interaction(x.embed("e", 5)),
    "batch_norm": lambda x: nn.batch_norm(nn.fc(x.dense, 6)),
    "dropout": lambda x: nn.dropout(nn.fc(x.dense, 9), 0.3),
    "shuffle_batch": lambda x: nn.shuffle_batch(x.embed("e", 2)),
    "fc": lambda x: nn.fc(nn.fc(x.dense, 70, "relu"), 65),
}


def network_of(graph, precision="fp32"):
    return CudaNetwork(graph, LAYOUT, 3, Device(0, kernel_source()), precision)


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
        logits = models.built_in(name)(x, embedding_dim=3, hidden=[7, 5])
        return logits["click"] if isinstance(logits, dict) else logits

    check(model, (1, 19))


def test_the_ops_above_use_every_kernel_of_the_plans():
    graphs = (traced(function, LAYOUT) for function in PIECES.values())
    plans = (Plan(graph, LAYOUT, [out], training=True) for graph, out in graphs)
    used = {call.kernel.name for plan in plans for call in plan.calls}
    assert set(KERNELS) - used == {"adam", "sgd", "clip", "matmul_bf16", "matmul_packed"}


@pytest.mark.parametrize("flags", range(8))
def test_bf16_products_round_their_inputs_and_add_in_fp32(gpu, flags):
    def rounded(x):
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(float)

    network, random = network_of(Graph(), "bf16"), np.random.default_rng(flags)
    rows, depth, columns = (17, 520, 9) if flags & 1 else (70, 37, 67)
    a = random.normal(size=(depth, rows) if flags & 1 else (rows, depth)).astype(np.float32)
    b = random.normal(size=(columns, depth) if flags & 2 else (depth, columns)).astype(np.float32)
    bias = random.normal(size=columns).astype(np.float32)
    calls, out = Calls(), Buffer(rows, columns)
    buffers = [calls.bound() for _ in range(3)]
    calls.call(KERNELS["matmul"], out, *buffers, Buffer(1, 0), flags)
    runner = network.runner(calls)
    for buffer, array in zip(buffers, (a, b, bias), strict=True):
        runner.bind(buffer, array)
    runner.run()
    expected = run_twins(calls, dict(zip(buffers, (rounded(a), rounded(b), bias), strict=True)))
    assert_close(runner.array(out), expected(out), 1e-5)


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
    with pytest.raises(AssertionError, match=re.escape("0 <= i && i < size")):
        CudaGraph(device, [Launch("add_into", (total, part))]).run({}).wait()
