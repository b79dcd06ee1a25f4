"""A model on a device: its dense parameters, and the programs that train and score with them."""

import contextlib
import copy
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from slotrain._native import F32
from slotrain.dataset.batch import Batch, own_key_weights
from slotrain.dataset.slots import Layout
from slotrain.errors import InputError, SlotrainError, suggest
from slotrain.trainer.cpu.program import Program, aligned_zeros
from slotrain.trainer.cpu.staging import StagedBatch
from slotrain.trainer.graph.calls import Calls, Runner
from slotrain.trainer.graph.graph import Graph, Parameter
from slotrain.trainer.graph.plan import Plan, parameter_offsets
from slotrain.trainer.ops.parameter import ReadParameter


@dataclass(frozen=True)
class DenseState:
    """The dense side of a model, by parameter name."""

    parameters: dict[str, F32]
    #: The optimizer's state, as PARAMETER/KIND, and the updates that it has made.
    moments: dict[str, F32] = field(default_factory=dict)
    updates: int = 0


def named_views(graph: Graph, flat: F32, trained: bool = True) -> dict[str, F32]:
    """Each parameter's part of a flat buffer, in its shape."""
    return {
        name: flat[offset:][: graph.parameters[name].size].reshape(graph.parameters[name].shape)
        for name, offset in parameter_offsets(graph, trained)[0].items()
    }


def op_name(graph: Graph, index: int, backward: bool = False) -> str:
    """A node for a message. Its first parameter tells it from others of its kind."""
    node = graph.nodes[index]
    sources = (graph.nodes[source].op for source in node.inputs)
    names = [f" ({op.name})" for op in sources if isinstance(op, ReadParameter)]
    return "the gradient of " * backward + str(node.op) + "".join(names[:1])


def _first_value(name: str, parameter: Parameter, seed: int) -> F32:
    random = np.random.default_rng([seed % 2**64, zlib.crc32(name.encode())])
    shape, scale = parameter.shape, parameter.scale
    if parameter.init == "constant":
        return np.full(shape, scale, np.float32)
    if parameter.init == "normal":
        return random.normal(0, scale, shape).astype(np.float32)
    if parameter.init == "glorot":
        scale *= math.sqrt(6 / sum((1, 1, *shape)[-2:]))
    return random.uniform(-scale, scale, shape).astype(np.float32)


class Network:
    def __init__(self, graph: Graph, layout: Layout, seed: int, bf16: bool = False) -> None:
        """`bf16` is for training alone, so that a job validates the model that it saves."""
        self.graph, self.layout, self._bf16 = graph, layout, bf16
        self.weights = aligned_zeros(parameter_offsets(graph, trained=True)[1])
        self.gradients = aligned_zeros(len(self.weights))
        self.statistics = aligned_zeros(parameter_offsets(graph, trained=False)[1])
        #: Views, by name, of the weights and the statistics.
        self.parameters = named_views(graph, self.weights)
        self.parameters |= named_views(graph, self.statistics, trained=False)
        self.assign({name: _first_value(name, p, seed) for name, p in graph.parameters.items()})
        self.seed = seed

    def assign(self, values: Mapping[str, F32]) -> None:
        for name, value in values.items():
            if name not in self.parameters:
                raise InputError(f"there is no parameter {name}; {suggest(name, self.parameters)}")
            if value.shape != self.parameters[name].shape:
                shapes = list(self.parameters[name].shape), list(value.shape)
                raise InputError("{} has the shape {}, not {}".format(name, *shapes))
        with self.on_host():
            for name, value in values.items():
                self.parameters[name][...] = value

    def rewritten(self, graph: Graph, layout: Layout) -> "Network":
        """The same weights, for another graph of the same parameters."""
        other = copy.copy(self)
        other.graph, other.layout = graph, layout
        return other

    def on_host(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the arrays that programs `keep` may be read and written."""
        return contextlib.nullcontext()

    def runner(self, calls: Calls) -> Runner:
        return Program(calls)

    def stage(self) -> StagedBatch:
        return StagedBatch(self.graph, self.layout)

    def compile(self, outputs: Iterable[int], training: bool) -> "Computation":
        plan = Plan(self.graph, self.layout, outputs, training, training and self._bf16)
        return Computation(self, plan)


class Computation:
    """Computes some nodes for a batch and, in training, the gradients of the loss."""

    def __init__(self, network: Network, plan: Plan) -> None:
        self.plan, self._graph = plan, network.graph
        self.program = network.runner(plan)
        self._clock = np.array([network.seed % 2**63, 0, 0], np.int64)
        self._share, self._step_rows = np.ones((2, 1), np.float32)
        self.program.keep(plan.weights, network.weights)
        self.program.keep(plan.statistics, network.statistics)
        for buffer, array in (
            (plan.weight_gradients, network.gradients),
            (plan.clock, self._clock),
            (plan.share, self._share),
            (plan.step_rows, self._step_rows),
        ):
            self.program.bind(buffer, array)

    def run(
        self, stage: StagedBatch, step: int = 0, first_row: int = 0, share: float = 1.0
    ) -> None:
        """The stage's rows must have been pulled. `share` is the batch's part of the step."""
        self.set_stage(stage, step, first_row, share)
        self.program.run()

    def set_stage(self, stage: StagedBatch, step: int, first_row: int, share: float) -> None:
        plan, bind = self.plan, self.program.bind
        self.set_batch(stage.batch, step, first_row, share)
        bind(plan.offsets, stage.offsets)
        bind(plan.places, stage.places)
        bind(plan.rows, stage.rows)
        if plan.training:
            bind(plan.row_gradients, stage.gradients)
        bind(plan.row_starts, stage.row_starts)

    def set_batch(self, batch: Batch, step: int, first_row: int, share: float) -> None:
        """Bind all of a run's inputs but its keys and their rows."""
        plan, bind = self.plan, self.program.bind
        self.program.set_rows(batch.rows)
        bind(plan.dense, batch.dense)
        bind(plan.labels, batch.labels)
        if batch.weights is not None:
            bind(plan.row_weights, batch.weights[:, None])
        if plan.layout.weighted:
            bind(plan.key_weights, own_key_weights(batch))
        if plan.reads_keys:
            own = slice(None) if batch.offsets is None else slice(*batch.offsets[[0, -1]])
            bind(plan.keys, batch.keys[own].view(np.int64))
        self._clock[1], self._clock[2] = step, first_row
        self._share[0], self._step_rows[0] = share, batch.rows / share if share else 0

    def value(self, node: int) -> F32:
        """A view of a node's value, valid until the next run."""
        value = self.plan.values[node]
        array = self.program.array(value.data)
        return array.reshape((len(array), *value.shape) if value.data.per_row else value.shape)

    def loss(self) -> float:
        """In training it is NaN also where a gradient is not finite, so one test guards both."""
        assert self._graph.loss is not None
        spoilt = self.program.array(self.plan.spoilt).item() if self.plan.training else 0
        return float(self.program.array(self.plan.values[self._graph.loss].data).item() + spoilt)

    def logits(self) -> dict[str, F32]:
        """By label: a view of [rows, outputs]."""
        values, array = self.plan.values, self.program.array
        return {label: array(values[node].data) for label, node in self._graph.logits.items()}

    def not_finite(self, step: int) -> SlotrainError:
        """The error for a loss that is not finite, which names where the trouble began."""
        remedy = "Lower the learning rates, set clip_norm, or give large dense slots a transform"
        for index in self.plan.values:
            if not np.isfinite(self.value(index)).all():
                return SlotrainError(
                    f"the loss is not finite at step {step}. The first op to give such a value"
                    f" was {op_name(self._graph, index)}. {remedy}"
                )
        gradients = named_views(self._graph, self.program.array(self.plan.weight_gradients)[0])
        spoilt = [name for name, one in gradients.items() if not np.isfinite(np.vdot(one, one))]
        return SlotrainError(
            f"the gradient of {spoilt[-1] if spoilt else 'the embeddings'} is huge or not finite"
            f" at step {step}, as after a sqrt of 0 or an overflow. {remedy}"
        )
