"""The dense network as ONNX. Lookups stay outside, so their results are its inputs."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

from slotrain._native import F32
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError
from slotrain.trainer.graph.graph import Graph, Node, Op
from slotrain.trainer.ops import (
    batch_norm,
    binary,
    columns,
    dot_interaction,
    dropout,
    fc,
    fm,
    lookup,
    parameter,
    reduce,
    softmax,
    take,
    unary,
)
from slotrain.trainer.serving.fetching import Fetch, fetched_graph
from slotrain.trainer.serving.loaded import LoadedModel

_OPSET, _IR_VERSION = 18, 8
_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div"}


class OnnxNetwork(NamedTuple):
    content: bytes
    #: For the manifest: how each input is made from slots, and what each output holds.
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]


def to_onnx(model: LoadedModel, fetch: Fetch = None) -> OnnxNetwork:
    description = model.saved.description
    graph = fetched_graph(description, fetch)
    net = _Net(graph, model.saved.weights())
    names: dict[int, str] = {}
    for index in graph.needed_for([*graph.logits.values(), *graph.names.values()]):
        node = graph.nodes[index]
        names[index] = _emit(node.op, net, node, *(names[source] for source in node.inputs))
    results: dict[str, str] = {}
    outputs: list[dict[str, Any]] = []
    for name in fetch or model.outputs:
        if name in graph.names:
            results[name], shape = names[graph.names[name]], graph.nodes[graph.names[name]].shape
            outputs.append({"name": name, "shape": ["rows", *shape], "label": None})
            continue
        label = model.outputs[name]
        shift = net.floats(description.logit_shifts.get(label.name, 0.0))
        logits = net.call("Add", names[graph.logits[label.name]], shift)
        if label.classes:
            results[name] = net.call("Softmax", logits)
        elif label.continuous:
            results[name] = _unscaled(net, label, logits)
        else:
            results[name] = _sigmoid(net, logits)
        outputs.append({"name": name, "shape": ["rows", label.classes or 1], "label": label.name})
    for name in results.keys() & net.names():
        raise InputError(f"cannot export {name}: a part of the network has that name too")
    net.nodes += (onnx.helper.make_node("Identity", [x], [name]) for name, x in results.items())
    ends = [
        [
            onnx.helper.make_tensor_value_info(e["name"], onnx.TensorProto.FLOAT, e["shape"])
            for e in end
        ]
        for end in (net.inputs, outputs)
    ]
    # The runtime warns of a constant that nothing reads, such as batch norm's count of steps.
    read = {name for node in net.nodes for name in node.input}
    constants = [constant for constant in net.constants if constant.name in read]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(net.nodes, "slotrain", ends[0], ends[1], constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="slotrain",
    )
    onnx.checker.check_model(proto)
    return OnnxNetwork(proto.SerializeToString(), net.inputs, outputs)


class _Net:
    """An ONNX graph in the making. A tensor is known by its name."""

    def __init__(self, graph: Graph, weights: Mapping[str, F32]) -> None:
        self.graph, self.weights = graph, weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[dict[str, Any]] = []
        self._kinds: Counter[str] = Counter()

    def call(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        return name

    def names(self) -> set[str]:
        made = (node.output[0] for node in self.nodes)
        return {*made, *(one.name for one in self.constants), *(one["name"] for one in self.inputs)}

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.float32))

    def integers(self, values: Sequence[int]) -> str:
        return self._constant(np.asarray(values, np.int64))

    def _constant(self, array: Any) -> str:
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def reshape(self, x: str, shape: Sequence[int], per_row: bool) -> str:
        return self.call("Reshape", x, self.integers([-1] * per_row + [*shape]))

    def sum(self, x: str, axis: int, keepdims: bool) -> str:
        return self.call("ReduceSum", x, self.integers([axis]), keepdims=keepdims)

    def input(self, kind: str, node: Node, **sources: Any) -> str:
        name = f"{kind}_{self._kinds[kind]}"
        self._kinds[kind] += 1
        self.inputs.append({"name": name, "kind": kind, "shape": ["rows", *node.shape], **sources})
        return name

    def rows(self) -> str:
        """Their number, as a vector of one."""
        return self.call("Shape", self.inputs[0]["name"], end=1)

    def expand(self, x: str, node: Node) -> str:
        shape = self.integers(node.shape)
        if node.per_row:
            shape = self.call("Concat", self.rows(), shape, axis=0)
        return self.call("Expand", x, shape)

    def source(self, node: Node) -> Node:
        return self.graph.nodes[node.inputs[0]]


def _sigmoid(net: _Net, x: str) -> str:
    # The runtime's own is an approximation, which gives 0 for the small rates of rare events.
    return net.call(
        "Reciprocal", net.call("Add", net.call("Exp", net.call("Neg", x)), net.floats(1))
    )


def _unscaled(net: _Net, label: Slot, x: str) -> str:
    if label.mean and label.std:
        return net.call("Add", net.call("Mul", x, net.floats(label.std)), net.floats(label.mean))
    if label.transform == "signed_log1p":
        size = net.call("Sub", net.call("Exp", net.call("Abs", x)), net.floats(1))
        return net.call("Mul", net.call("Sign", x), size)
    return net.call("Sub", net.call("Exp", x), net.floats(1)) if label.transform else x


@functools.singledispatch
def _emit(op: Op, net: _Net, node: Node, *inputs: str) -> str:
    """Add one op's nodes, and return the name of its result."""
    raise InputError(f"the model cannot be exported: its scores depend on {op}, which ONNX lacks")


@_emit.register
def _read_slots(op: columns.ReadSlots, net: _Net, node: Node) -> str:
    return net.input("dense", node, slots=op.names)


@_emit.register
def _lookup(op: lookup.Lookup, net: _Net, node: Node) -> str:
    tables = [net.graph.tables[number].name for number in op.tables]
    return net.input("sequence" if op.sequence else "pooled", node, slots=op.slots, tables=tables)


@_emit.register
def _mask(op: lookup.SequenceMask, net: _Net, node: Node) -> str:
    return net.input("mask", node, slots=[op.slot])


@_emit.register
def _parameter(op: parameter.ReadParameter, net: _Net, node: Node) -> str:
    return net.floats(net.weights[op.name])


@_emit.register
def _constant(op: binary.Constant, net: _Net, node: Node) -> str:
    return net.expand(net.floats(op.value), node)


@_emit.register
def _binary(op: binary.Binary, net: _Net, node: Node, a: str, b: str) -> str:
    if op.function in _ARITHMETIC:
        return net.call(_ARITHMETIC[op.function], a, b)
    return net.call("Cast", net.call(op.function.title(), a, b), to=onnx.TensorProto.FLOAT)


@_emit.register
def _unary(op: unary.Unary, net: _Net, node: Node, x: str) -> str:
    if op.function == "sigmoid":
        return _sigmoid(net, x)
    return net.call("Neg" if op.function == "negative" else op.function.title(), x)


@_emit.register
def _concat(op: columns.Concat, net: _Net, node: Node, *inputs: str) -> str:
    return net.call("Concat", *inputs, axis=op.axis + 1)


@_emit.register
def _reshape(op: columns.Reshape, net: _Net, node: Node, x: str) -> str:
    if not math.prod(node.shape):
        return net.expand(net.floats(0), node)
    return net.reshape(x, node.shape, node.per_row)


@_emit.register
def _take(op: take.Take, net: _Net, node: Node, x: str) -> str:
    flat = net.reshape(x, [math.prod(net.source(node).shape)], node.per_row)
    places = np.reshape(op.columns, node.shape).tolist()
    return net.call("Gather", flat, net.integers(places), axis=int(node.per_row))


@_emit.register
def _reduce(op: reduce.Reduce, net: _Net, node: Node, x: str) -> str:
    source = net.source(node)
    if source.per_row and op.axis == 0:
        raise InputError(f"the model cannot be exported: its scores take a {op} over the rows")
    kept = len(source.shape) == len(node.shape)
    if not math.prod(source.shape):
        return net.expand(net.floats(0), node)
    return net.call(f"Reduce{op.function.title()}", x, net.integers([op.axis]), keepdims=kept)


@_emit.register
def _repeat(op: reduce.Repeat, net: _Net, node: Node, x: str) -> str:
    return net.expand(x, node)


@_emit.register
def _fc(op: fc.Fc, net: _Net, node: Node, x: str, weight: str, bias: str) -> str:
    result = net.call("Add", net.call("MatMul", x, weight), bias)
    return net.call("Relu", result) if op.relu else result


@_emit.register
def _dropout(op: dropout.Dropout, net: _Net, node: Node, x: str) -> str:
    return x


@_emit.register
def _batch_norm(op: batch_norm.BatchNorm, net: _Net, node: Node, x: str, *state: str) -> str:
    lines = net.reshape(x, node.shape[-1:], per_row=True)
    result = net.call("BatchNormalization", lines, *state[:4], epsilon=batch_norm.EPSILON)
    return net.reshape(result, node.shape, per_row=True)


@_emit.register
def _softmax(op: softmax.Softmax, net: _Net, node: Node, x: str) -> str:
    return net.call("Softmax", x)


@_emit.register
def _fm(op: fm.Fm, net: _Net, node: Node, x: str) -> str:
    sums, squares = net.sum(x, 1, False), net.sum(net.call("Mul", x, x), 1, False)
    twice = net.sum(net.call("Sub", net.call("Mul", sums, sums), squares), 1, True)
    return net.call("Mul", twice, net.floats(0.5))


@_emit.register
def _dot_interaction(op: dot_interaction.DotInteraction, net: _Net, node: Node, x: str) -> str:
    count = net.source(node).shape[0]
    dots = net.call("MatMul", x, net.call("Transpose", x, perm=[0, 2, 1]))
    later, earlier = np.tril_indices(count, -1)
    places = net.integers((later * count + earlier).tolist())
    return net.call("Gather", net.reshape(dots, [count * count], per_row=True), places, axis=1)
