"""Holds a GPU to the CPU, on one small step of a job's own model, before it trains anything.

The CPU runs the kernels' twins. Each op starts from the device's values, so that rounding cannot
add up or tip a relu, and the first op that differs is the one at fault.
"""

import contextlib
import logging

import numpy as np
from numpy.typing import ArrayLike

from slotrain._native import F32, I64
from slotrain._native.cuda.device import Device, DeviceMemoryError
from slotrain.dataset.batch import Batch, offsets_of
from slotrain.dataset.slots import Layout
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.cuda.parameters import DeviceParameters
from slotrain.pserver.embedded import EmbeddedParameters
from slotrain.pserver.store import Pull, Push, PushId
from slotrain.trainer.cpu.staging import StagedBatch
from slotrain.trainer.cuda.keys import DeviceStage
from slotrain.trainer.cuda.network import CudaNetwork
from slotrain.trainer.cuda.step import WholeStep
from slotrain.trainer.graph.calls import Buffer, Calls
from slotrain.trainer.graph.twins import Twins
from slotrain.trainer.network.network import Network, op_name
from slotrain.trainer.worker.replica import Recipe, Replica

log = logging.getLogger(__name__)

#: Fewer than their padded number.
_ROWS = 21
#: By precision, as a share of an array's largest value.
_TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2}
#: Where terms cancel, the error is theirs. So this share of their size is the least that counts.
_CANCELLING = 1e-2


class _NotFiniteError(Exception):
    pass


class _TwinNetwork(Network):
    def runner(self, calls: Calls) -> Twins:
        return Twins(calls)


def check_device(device: Device, recipe: Recipe, tables: StoreConfig | None) -> bool:
    """Whether it got to its end. `tables` will live on the device. A fault raises an error."""
    try:
        # A fault in a graph does not say where it was, so the launches first run singly.
        for device.one_by_one in True, False:
            with np.errstate(all="ignore"):
                _Trial(device, recipe).run(tables)
    except _NotFiniteError as op:
        log.warning("the GPU's self-check ends at %s, which is not finite on made-up rows", op)
        return False
    finally:
        device.one_by_one = False
    return True


def _made_up(layout: Layout, random: np.random.Generator) -> Batch:
    """Keys repeat and use all 64 bits, and some slots are empty."""
    offsets = offsets_of(random.integers(0, 4, _ROWS * len(layout.sparse)))
    keys = random.integers(-6, 6, offsets[-1]).astype(np.uint64)
    labels = random.integers(
        0, [s.classes or 2 for s in layout.labels], (_ROWS, len(layout.labels))
    )

    def floats(*shape: int) -> F32:
        return random.uniform(0.1, 1, shape).astype(np.float32)

    dense, weights = floats(_ROWS, layout.dense_width), floats(_ROWS) if layout.weight else None
    for slot in layout.dense:
        if slot.holds_integers:  # They may be classes.
            own = dense[:, layout.places[slot.name] :][:, : slot.width]
            own.round(out=own)
    key_weights = floats(len(keys)) if layout.weighted else None
    return Batch(layout, keys, offsets, dense, labels.astype(np.float32), weights, {}, key_weights)


def _in_order(stage: StagedBatch) -> tuple[I64, I64]:
    """The indices of a stage's keys and of their rows' floats, sorted by table and key."""
    (values, starts), row_starts = stage.keys, stage.row_starts
    tables = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    widths = np.diff(row_starts)[tables] // np.diff(starts)[tables]
    keys = np.lexsort((values, tables))
    return keys, np.argsort(keys.argsort().repeat(widths), kind="stable")


class _Trial:
    def __init__(self, device: Device, recipe: Recipe) -> None:
        self._device, self._tolerance = device, _TOLERANCES[recipe.precision]
        self._random, layout = np.random.default_rng(0), Layout(recipe.slots)
        model = recipe.graph, layout, recipe.seed, recipe.precision == "bf16"
        self._network, twins = CudaNetwork(*model, device), _TwinNetwork(*model)
        # Zeros, as in a new bias, would hide a fault.
        zeros = twins.weights == 0
        twins.weights[zeros] = self._random.normal(0, 0.1, zeros.sum())
        self._gpu, self._cpu = Replica(recipe, self._network), Replica(recipe, twins)
        self._gpu.set_weights(twins.weights)
        self._start = self._gpu.dense_state()
        self._batch, self._stage = _made_up(layout, self._random), DeviceStage(self._network)

    def run(self, tables: StoreConfig | None) -> None:
        stage, staged = self._stage, self._cpu.network.stage()
        for one in stage, staged:
            one.load(self._batch)
            one.pull()
        self._compare_keys(staged)
        floats, wanted = _in_order(stage)[1], _in_order(staged)[1]
        stage.rows[floats] = staged.rows[wanted] = self._random.normal(0, 0.3, len(floats))
        self._gpu.training.run(stage)
        self._cpu.training.set_stage(staged, 0, 0, 1.0)
        self._compare_values()
        largest = self._compare_gradients()
        expected = self._cpu.training.program.array(self._cpu.training.plan.row_gradients)[0]
        self._compare("the gradient of lookup", stage.gradients[floats], expected[wanted], largest)
        self._compare_update()
        if tables is not None:
            with contextlib.suppress(DeviceMemoryError):  # The job's will move to the host too.
                self._compare_tables(tables)

    def _compare_keys(self, staged: StagedBatch) -> None:
        name, stage = "the search for distinct keys", self._stage
        self._compare(name, stage.keys.starts, staged.keys.starts, exact=True)
        keys, wanted = _in_order(stage)[0], _in_order(staged)[0]
        digits = stage.keys.values[keys].view(np.uint8), staged.keys.values[wanted].view(np.uint8)
        self._compare(name, *digits, exact=True)
        self._compare(name, stage.shows[keys], staged.shows[wanted], exact=True)
        self._compare(name, stage.clicks[keys], staged.clicks[wanted], exact=True)

    def _compare_values(self) -> None:
        gpu, cpu = self._gpu.training, self._cpu.training
        plan, graph, sizes = cpu.plan, cpu.plan.graph, np.zeros(len(cpu.plan.graph.nodes))
        assert isinstance(cpu.program, Twins)
        for index, value in plan.values.items():
            cpu.program.run(call for call, by in plan.authors.items() if by == (index, False))
            if value.data.root is not plan.statistics:  # Later ops have changed the device's.
                actual, terms = (
                    gpu.value(index),
                    max(sizes[[*graph.nodes[index].inputs]], default=0),
                )
                self._compare(op_name(graph, index), actual, cpu.value(index), terms)
                cpu.value(index)[...], sizes[index] = actual, np.abs(actual).max(initial=0)
        statistics = (one.program.array(one.plan.statistics) for one in (gpu, cpu))
        self._compare("the running statistics", next(statistics), next(statistics))

    def _compare_gradients(self) -> float:
        """Returns the size of the largest."""
        gpu, cpu = self._gpu.training, self._cpu.training
        plan, largest = cpu.plan, 0.0
        assert isinstance(cpu.program, Twins)
        calls = [call for call in plan.calls if plan.authors.get(call, (0, True))[1]]
        cpu.program.round()  # Batch norm's gradient magnifies the rounding of its stored mean.
        cpu.program.run(calls)

        def ops_of(gradient: Buffer) -> str:
            """Gradients are changed in place, so any op that has had this one may be at fault."""
            nodes = (
                plan.authors[call][0]
                for call in calls
                for own in call.buffers
                if call in plan.authors
                and (own.root, own.offset) == (gradient.root, gradient.offset)
            )
            names = (op_name(plan.graph, node, True) for node in dict.fromkeys(nodes))
            return " or ".join(names) or "the backward pass"

        for index in reversed(plan.values):
            own, wanted = gpu.plan.values[index].gradient, plan.values[index].gradient
            if own and wanted:
                expected = cpu.program.array(wanted)
                self._compare(ops_of(wanted), gpu.program.array(own), expected, largest)
                if wanted.root is not plan.share:
                    largest = max(largest, np.abs(expected).max(initial=0))
        return largest

    def _compare_update(self) -> None:
        gpu, cpu = self._gpu, self._cpu
        twins = cpu.optimizer.program
        assert isinstance(twins, Twins)
        cpu.network.gradients[:] = gpu.network.gradients
        for replica in gpu, cpu:
            replica.optimizer.update(1)
        with gpu.network.on_host():
            after = gpu.network.weights, twins.array(twins.calls.external[0])
            self._compare_change("the dense optimizer", cpu.network.weights, *after)

    def _compare_tables(self, config: StoreConfig) -> None:
        """One whole step on the device, against its gradients pushed to the CPU's tables."""
        config = config.model_copy(update={"mode": "sync", "dense_size": 0})
        gpu, stage = self._gpu, self._stage
        with (
            contextlib.closing(EmbeddedParameters(config)) as host,
            contextlib.closing(DeviceParameters(config, self._device)) as own,
        ):
            if (tables := own.move_in()) is None:
                return
            store, expected = host.connect(), Pull(stage.keys, stage.rows.copy(), training=True)
            store.exchange(None, expected).wait()
            tables.pull(stage.pull())
            self._compare("the tables' first rows", stage.rows, expected.rows)
            first_rows = stage.rows.copy()
            gpu.restore(self._start)
            gpu.training.run(stage)
            push = Push(PushId(0, 0, 0), stage.keys, stage.gradients, stage.shows, stage.clicks)
            store.exchange(push, None).wait()
            store.exchange(None, expected).wait()
            loss = gpu.training.loss()
            gpu.restore(self._start)
            whole = WholeStep(self._network, gpu.training, gpu.optimizer, tables)
            self._compare("a whole step", whole.finish(whole.start(self._batch, 0, 1.0)), loss)
            tables.pull(stage.pull())
            self._compare_change("the row optimizer", first_rows, stage.rows, expected.rows)

    def _compare_change(self, op: str, before: F32, actual: F32, expected: F32) -> None:
        # A tiny change is lost in the rounding of the value that it is added to.
        self._compare(op, actual - before, expected - before, np.abs(before).max(initial=0) / 10)

    def _compare(
        self, op: str, actual: ArrayLike, expected: ArrayLike, terms: float = 0, exact: bool = False
    ) -> None:
        actual, expected = (np.ravel(one).astype(np.float32) for one in (actual, expected))
        if not np.isfinite(expected).all():
            raise _NotFiniteError(op)
        size = max(np.abs(expected).max(initial=0), _CANCELLING * terms, 1e-20)
        errors = np.abs(actual - expected)
        if not (errors <= (0 if exact else self._tolerance * size)).all():
            worst = errors.argmax()
            raise self._device.fault(
                f"fails its self-check in {op}: it gives {actual[worst]:.6g} where the CPU gives"
                f" {expected[worst]:.6g}, and so would train a wrong model"
            )
