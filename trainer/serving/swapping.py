"""A model's logits with one slot at a time taken from other rows.

Running the whole network for each slot would cost the square of the slots. But most models begin
by laying the slots side by side and summing over them, and a slot changes only its own terms of
such a sum. So the keys are looked up once, and only the layers after those sums run for each slot.
"""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from slotrain._native import F32, F64, I64
from slotrain.dataset.batch import Batch
from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.graph import Graph, Node
from slotrain.trainer.graph.plan import Plan
from slotrain.trainer.network.network import Computation, Network
from slotrain.trainer.ops.columns import Concat, ReadSlots
from slotrain.trainer.ops.fc import Fc
from slotrain.trainer.ops.fm import Fm
from slotrain.trainer.ops.lookup import Lookup
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.ops.reduce import Reduce
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.rewriting import arranged, slot_places, slots_read


class _Entry:
    """Where slots enter the later layers. This plain one hands on their columns as they are."""

    def start(self, out: F32, own: F32, donor: F32) -> None:
        self._out, self._own, self._donor = out, own, donor
        out[:] = own

    def swap(self, columns: I64) -> None:
        self._out[:, columns] = self._donor[:, columns]

    def restore(self, columns: I64) -> None:
        self._out[:, columns] = self._own[:, columns]


class _Sum(_Entry, abc.ABC):
    """An op that sums over slots. In 64 bits, rows that a swap makes alike still tie."""

    def start(self, out: F32, own: F32, donor: F32) -> None:
        self._out, self._own, self._donor = out, own, donor
        self._total = self._total_of(own.astype(np.float64))
        self._write(self._total)
        self._unswapped = out.copy()

    def swap(self, columns: I64) -> None:
        old, new = (x[:, columns].astype(np.float64) for x in (self._own, self._donor))
        total = self._change(old, new, columns)
        total += self._total
        self._write(total)

    def restore(self, columns: I64) -> None:
        self._out[:] = self._unswapped

    @abc.abstractmethod
    def _total_of(self, x: F64) -> F64: ...

    def _change(self, old: F64, new: F64, columns: I64) -> F64:
        return self._total_of(new) - self._total_of(old)

    def _write(self, total: F64) -> None:
        self._out[:] = total


class _Layer(_Sum):
    def __init__(self, weight: F32, bias: F32, relu: bool) -> None:
        self._weight, self._bias, self._relu = weight.astype(np.float64), bias, relu

    def _total_of(self, x: F64) -> F64:
        return x @ self._weight + self._bias

    def _change(self, old: F64, new: F64, columns: I64) -> F64:
        return (new - old) @ self._weight[columns]

    def _write(self, total: F64) -> None:
        self._out[:] = total
        if self._relu:
            np.maximum(self._out, 0, out=self._out)


class _Vectors(_Sum):
    def __init__(self, width: int) -> None:
        self._width = width

    def _total_of(self, x: F64) -> F64:
        total: F64 = x.reshape(len(x), -1, self._width).sum(axis=1)
        return total


class _Pairs(_Vectors):
    """The sum of the vectors, and in a last column that of their squares."""

    def _total_of(self, x: F64) -> F64:
        return np.column_stack([super()._total_of(x), np.square(x).sum(axis=1)])

    def _write(self, total: F64) -> None:
        self._out[:, 0] = (np.square(total[:, :-1]).sum(axis=1) - total[:, -1]) / 2


class Swapper:
    def __init__(self, model: LoadedModel, label: str, names: Sequence[str]) -> None:
        network = model.network
        graph, layout = network.graph, network.layout
        owners = _owners(graph, layout, names)
        sums = {
            index: found
            for index, node in enumerate(graph.nodes)
            if (found := _sum_for(node, owners, network))
        }
        # A lookup of no slots computes nothing, so its values stay as they are written here.
        nodes = [
            dataclasses.replace(node, op=Lookup((), ()), inputs=())
            if index in owners or index in sums
            else node
            for index, node in enumerate(graph.nodes)
        ]
        # The copy gives the logits memory, even where they are such a node.
        logits = graph.logits[label]
        nodes.append(dataclasses.replace(nodes[logits], op=Concat(0), inputs=(logits,)))
        self._logits = len(nodes) - 1
        plan = Plan(dataclasses.replace(graph, nodes=nodes), layout, [self._logits], False)
        self._later = Computation(network, plan)
        #: Each with its node, and the node that holds its slots' numbers.
        self._entries = [
            (sums[index], index, graph.nodes[index].inputs[0])
            if index in sums
            else (_Entry(), index, index)
            for index in plan.values
            if index in sums or (index in owners and owners[index].size)
        ]
        self._scorer = model.scorer(fetch=[source for *_, source in self._entries])
        #: For each slot, the entries that it reaches, with its columns there.
        self._reach: list[list[tuple[_Entry, I64]]] = [[] for _ in names]
        for entry, _, source in self._entries:
            order = np.argsort(owners[source], axis=None, kind="stable")
            slots, starts = np.unique(owners[source].ravel()[order], return_index=True)
            for slot, columns in zip(slots.tolist(), np.split(order, starts[1:]), strict=True):
                self._reach[slot].append((entry, columns))

    def logits(self, batch: Batch, donor: Batch) -> Iterator[F32]:
        """The batch's own, and then those with each slot in turn from the donor's rows.

        Each is [rows, outputs], and valid until the next.
        """
        own, given = self._inputs(batch), self._inputs(donor)
        later = self._later
        later.set_batch(batch, step=0, first_row=0, share=1.0)
        for entry, index, source in self._entries:
            entry.start(later.value(index).reshape(batch.rows, -1), own[source], given[source])
        for reach in [], *self._reach:
            for entry, columns in reach:
                entry.swap(columns)
            later.program.run()
            yield later.value(self._logits)
            for entry, columns in reach:
                entry.restore(columns)

    def _inputs(self, batch: Batch) -> dict[int, F32]:
        self._scorer.logits(batch)
        value, sources = self._scorer.forward.value, {source for *_, source in self._entries}
        return {source: value(source).reshape(batch.rows, -1).copy() for source in sources}


def _owners(graph: Graph, layout: Layout, names: Sequence[str]) -> dict[int, I64]:
    """For the nodes that only arrange the slots' numbers: which of `names` each number is from."""
    numbers = {name: number for number, name in enumerate(names)}
    owners: dict[int, I64] = {}
    for index in graph.needed_for(graph.logits.values()):
        node = graph.nodes[index]
        op, inputs = node.op, [owners[source] for source in node.inputs if source in owners]
        if len(inputs) < len(node.inputs):
            continue
        if slots_read(op) or isinstance(op, Lookup | ReadSlots):
            own = np.array([numbers[name] for name in slots_read(op)], np.int64)
            owners[index] = own[slot_places(node, layout)].reshape(node.shape)
        elif (moved := arranged(node, inputs)) is not None:
            owners[index] = moved
    return owners


def _sum_for(node: Node, owners: Mapping[int, I64], network: Network) -> _Sum | None:
    slots = owners.get(node.inputs[0]) if node.inputs else None
    if slots is None or not slots.size:
        return None
    if isinstance(node.op, Fc) and slots.ndim == 1:
        sources = (network.graph.nodes[source].op for source in node.inputs)
        weight, bias = (network.parameters[s.name] for s in sources if isinstance(s, ReadParameter))
        return _Layer(weight, bias, node.op.relu)
    if isinstance(node.op, Fm) or node.op == Reduce("sum", 1):
        vectors = slots.reshape(len(slots), -1)
        if (vectors == vectors[:, :1]).all():  # each is wholly of one slot
            return (_Pairs if isinstance(node.op, Fm) else _Vectors)(vectors.shape[1])
    return None
