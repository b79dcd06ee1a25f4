"""Holds any piece of a model to its kernels' twins, and its gradient to finite differences."""

import dataclasses

import numpy as np

from slotrain.dataset.batch import Batch, own_key_weights
from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.graph import Graph
from slotrain.trainer.graph.plan import Plan
from slotrain.trainer.graph.twins import Twins
from slotrain.trainer.network.network import Network
from slotrain.trainer.nn.inputs import Inputs
from slotrain.trainer.ops.fc import fc
from slotrain.trainer.ops.logistic_loss import logistic_loss
from slotrain.trainer.ops.tensor import index_of, tracing

ROW_COUNTS = (0, 1, 7, 37)


def random_batch(layout, rows, random, most_keys=3):
    counts = random.integers(0, most_keys + 1, rows * len(layout.sparse))
    labels = [random.integers(0, slot.classes or 2, rows) for slot in layout.labels]
    batch = Batch(
        layout,
        random.integers(0, 12, counts.sum()).astype(np.uint64),
        np.concatenate([[0], counts.cumsum()]).astype(np.int32),
        random.normal(size=(rows, layout.dense_width)).astype(np.float32),
        np.array(labels, np.float32).reshape(len(labels), rows).T.copy(),
        random.uniform(0.5, 2, rows).astype(np.float32) if layout.weight else None,
    )
    if not layout.weighted:
        return batch
    is_weighted = np.tile([slot.name in layout.weighted for slot in layout.sparse], rows)
    weights = np.where(is_weighted.repeat(counts), random.uniform(-2, 2, counts.sum()), 1)
    return dataclasses.replace(batch, key_weights=weights.astype(np.float32))


def run_twins(calls, memory, rows=0):
    """Run a list of calls on the kernels' twins, in float64. Returns a reader of its buffers."""
    twins = Twins(calls)
    twins.set_rows(rows)
    for buffer, array in memory.items():
        twins.bind(buffer, array)
    twins.run()
    return twins.array


def traced(function, layout):
    """The graph of `function`, and its output. A loss is put behind an output that has rows."""
    with tracing() as graph:
        x = Inputs(layout)
        out = loss = function(x)
        if out.shape[:1] == (-1,):
            logit = fc(out.flatten(), 1, name="probe")
            loss = logistic_loss(logit, x[layout.labels[0].name])
        graph.loss = index_of(loss)
        return Graph.from_json(graph.to_json()), index_of(out)


def evaluate(function, slots, rows=37):
    """A random batch, and what `function` makes of it. Each key's row is filled with the key."""
    layout = Layout(slots)
    graph, out = traced(function, layout)
    network = Network(graph, layout, seed=3)
    stage, compiled = network.stage(), network.compile([out], training=False)
    stage.load(random_batch(layout, rows, np.random.default_rng(0)))
    widths = np.array([table.width for table in graph.tables], int)
    stage.rows[:] = stage.keys.values.repeat(widths.repeat(np.diff(stage.keys.starts)))
    compiled.run(stage)
    return stage.batch, compiled.value(out)


def check_op(function, slots, row_counts=ROW_COUNTS, tolerance=2e-4):
    """`function` takes `Inputs`. Put an fc or an embedding ahead of the op, for a gradient."""
    layout = Layout(slots)
    graph, out = traced(function, layout)
    random = np.random.default_rng(0)
    network = Network(graph, layout, seed=3)
    stage = network.stage()
    passes = {training: network.compile([out], training) for training in (False, True)}
    for rows in row_counts:
        stage.load(random_batch(layout, rows, random))
        network.weights += random.normal(0, 0.05, len(network.weights))
        stage.rows[:] = random.normal(0, 0.5, len(stage.rows))
        weights, table_rows = network.weights.astype(float), stage.rows.astype(float)

        def assert_close(actual, expected):
            assert np.isfinite(expected).all()
            bound = tolerance * max(np.abs(expected).max(initial=0), 1e-3)
            np.testing.assert_allclose(actual.reshape(-1), expected.reshape(-1), 0, bound)

        for training, compiled in passes.items():
            statistics, earlier = network.statistics.astype(float), network.statistics.astype(float)
            plan, read = twins_of_step(
                network, stage, out, training, weights, table_rows, statistics
            )
            compiled.run(stage, step=5, first_row=2, share=0.5)
            assert_close(compiled.value(out), read(plan.values[out].data))
            assert_close(network.statistics, statistics)
        gradients = read(plan.weight_gradients)[0], read(plan.row_gradients)[0]
        assert_close(network.gradients, gradients[0])
        assert_close(stage.gradients, gradients[1])

        for moved in (0, 1) if rows else ():
            direction = random.normal(size=len(gradients[moved]))
            losses = []
            for step in (1e-7, -1e-7):
                point = [weights, table_rows]
                point[moved] = point[moved] + step * direction
                plan, read = twins_of_step(network, stage, out, True, *point, earlier.copy())
                losses.append(read(plan.values[graph.loss].data).item())
            slope = 0.5 * (losses[0] - losses[1]) / 2e-7
            np.testing.assert_allclose(gradients[moved] @ direction, slope, 1e-4, 1e-6)
    assert np.any(gradients[0]) or np.any(gradients[1])


def twins_of_step(network, stage, out, training, weights, table_rows, statistics):
    plan, batch = Plan(network.graph, network.layout, [out], training), stage.batch
    row_weights = np.zeros(0) if batch.weights is None else batch.weights
    memory = {
        plan.weights: weights,
        plan.weight_gradients: np.zeros_like(weights),
        plan.statistics: statistics,
        plan.dense: batch.dense.astype(float),
        plan.labels: batch.labels.astype(float),
        plan.row_weights: row_weights.astype(float)[:, None],
        plan.offsets: stage.offsets,
        plan.places: stage.places,
        plan.keys: batch.keys.view(np.int64),
        plan.rows: table_rows,
        plan.row_gradients: np.full_like(table_rows, np.nan),
        plan.row_starts: stage.row_starts,
        plan.clock: np.array([network.seed, 5, 2]),
        plan.share: np.array([0.5]),
        plan.step_rows: np.array([2.0 * batch.rows]),
    }
    if network.layout.weighted:
        memory[plan.key_weights] = own_key_weights(batch).astype(float)
    return plan, run_twins(plan, memory, batch.rows)
