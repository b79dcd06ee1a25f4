"""Rewrites a saved graph so that it does less for the same results.

Most models begin by laying the slots side by side. So each number of such a tensor is traced back
to the node that made it: its *cell* is that node and its column there.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32, I64
from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.calls import Draft, Value
from slotrain.trainer.graph.graph import Graph, Node, Op
from slotrain.trainer.ops.columns import Concat, ReadSlots, Reshape
from slotrain.trainer.ops.dropout import Dropout
from slotrain.trainer.ops.fc import Fc
from slotrain.trainer.ops.lookup import Lookup, SequenceMask
from slotrain.trainer.ops.packed_fc import PackedFc
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.ops.reduce import Repeat, StepRows
from slotrain.trainer.ops.take import Take

_NODE = 1 << 32


def slots_read(op: Op) -> Sequence[str]:
    match op:
        case Lookup(slots=names) | ReadSlots(names=names):
            return names
        case SequenceMask(slot=name):
            return [name]
    return []


def slot_places(node: Node, layout: Layout) -> I64:
    """For each number of an input, the place in `slots_read` of the slot that it comes from."""
    names = slots_read(node.op)
    widths = [math.prod(node.shape) // max(len(names), 1)] * len(names)
    if isinstance(node.op, ReadSlots):
        widths = [layout.by_name[name].width for name in names]
    return np.repeat(np.arange(len(names)), np.array(widths, np.int64))


def arranged(node: Node, inputs: Sequence[I64]) -> I64 | None:
    """Marks on one row of each input, moved as the op moves its numbers, if that is all it does."""
    match node.op:
        case Concat(axis=axis):
            return np.concatenate(inputs, axis)
        case Take(columns=columns):
            return inputs[0].ravel()[list(columns)].reshape(node.shape)
        case Reshape() | Dropout():
            return inputs[0].reshape(node.shape)
    return None


@dataclass(frozen=True)
class FromContext(Op, saved=False):
    """Has no rows. The caller fills it with the one row of the node `source`."""

    source: int

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        plan.results.append(out.data)


class Rewriter:
    """Makes `graph`, for the logits and the named tensors of the given one.

    An index into a lookup leaves only the slots that it picks. What depends only on the slots in
    `context` is computed for one row, and reaches the others through `FromContext`. A layer over
    both kinds takes the context's terms into its bias. With `weights`, layers are packed.
    """

    def __init__(
        self,
        graph: Graph,
        layout: Layout,
        context: Collection[str] = (),
        weights: Mapping[str, F32] | None = None,
        packed: dict[tuple[str, bool], PackedFc] | None = None,
    ) -> None:
        """`packed` keeps whole layers for the next rewriting."""
        self._layout, self._context, self._weights = layout, frozenset(context), weights
        self._packed = {} if packed is None else packed
        self._nodes: list[Node] = []
        #: The nodes that the context decides, and those without rows that no row has a part in.
        self._shared: set[int] = set()
        self._fixed: set[int] = set()
        self._cells: dict[int, I64] = {}
        self._repeats: dict[int, int] = {}
        made: dict[int, int] = {}
        for index in graph.needed_for([*graph.logits.values(), *graph.names.values()]):
            node = graph.nodes[index]
            inputs = tuple(made[source] for source in node.inputs)
            made[index] = self._rewrite(dataclasses.replace(node, inputs=inputs))
        logits, names = (
            {name: self._on_rows(made[index]) for name, index in own.items()}
            for own in (graph.logits, graph.names)
        )
        self.graph = Graph(self._nodes, graph.parameters, graph.tables, None, logits, names)

    def _rewrite(self, node: Node) -> int:
        op = node.op
        if len(names := slots_read(op)) > 1 and not self._context.isdisjoint(names):
            whole, places = self._add(node), slot_places(node, self._layout)
            is_shared = np.array([name in self._context for name in names])[places]
            cells = self._cells_of(whole).ravel()
            for part in is_shared, ~is_shared:
                cells[part] = self._narrowed(cells[part])
            return self._gather(cells.reshape(node.shape))
        if isinstance(op, Fc) and self._weights is not None:
            return self._layer(node, op.relu)
        if node.per_row and isinstance(op, Concat | Take | Reshape | Dropout):
            moved = arranged(node, [self._cells_of(source) for source in node.inputs])
            assert moved is not None
            if moved.size and isinstance(op, Take):
                return self._gather(self._narrowed(moved.ravel()).reshape(node.shape))
            if moved.size and self._are_shared(moved).all():
                return self._gather(moved)
            self._cells[index := self._add(node)] = moved
            return index
        return self._add(node)

    def _layer(self, node: Node, relu: bool) -> int:
        x, reading, bias = node.inputs
        parameter = self._nodes[reading].op
        assert isinstance(parameter, ReadParameter) and self._weights is not None
        weight, cells = self._weights[parameter.name], self._cells_of(x)
        if cells.ndim == 1 and 0 < (is_shared := self._are_shared(cells)).sum() < len(cells):
            # In the order of their cells, the numbers seldom need to be moved.
            order = np.argsort(cells, kind="stable")
            shared, own = order[is_shared[order]], order[~is_shared[order]]
            terms = PackedFc.of(weight[shared], False), (self._gather(cells[shared]), bias)
            bias = self._from_context(self._add(Node(*terms, node.shape, True)))
            op, x = PackedFc.of(weight[own], relu), self._gather(cells[own])
        elif not (op := self._packed.get((parameter.name, relu))):  # type: ignore[assignment]
            op = self._packed[parameter.name, relu] = PackedFc.of(weight, relu)
        return self._add(Node(op, (x, bias), node.shape, True))

    def _add(self, node: Node) -> int:
        is_shared = (
            bool(self._context and node.per_row and math.prod(node.shape))
            and self._context.issuperset(slots_read(node.op))
            and all(source in self._shared or source in self._fixed for source in node.inputs)
        )
        if not is_shared:
            node = dataclasses.replace(node, inputs=tuple(map(self._on_rows, node.inputs)))
        index = self._append(node)
        if is_shared:
            self._shared.add(index)
        elif not (node.per_row or node.op == StepRows()) and self._fixed.issuperset(node.inputs):
            self._fixed.add(index)
        return index

    def _append(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _from_context(self, index: int) -> int:
        return self._append(Node(FromContext(index), (), self._nodes[index].shape, False))

    def _on_rows(self, index: int) -> int:
        if index in self._shared and index not in self._repeats:
            repeated = Node(Repeat(0), (self._from_context(index),), self._nodes[index].shape, True)
            self._repeats[index] = self._append(repeated)
        return self._repeats.get(index, index)

    def _cells_of(self, index: int) -> I64:
        if index in self._cells:
            return self._cells[index]
        shape = self._nodes[index].shape
        return (index * _NODE + np.arange(math.prod(shape))).reshape(shape)

    def _are_shared(self, cells: I64) -> NDArray[np.bool_]:
        return np.isin(cells // _NODE, list(self._shared))

    def _narrowed(self, cells: I64) -> I64:
        """The same numbers, from inputs that read no other slots than theirs."""
        cells = cells.copy()
        for index in np.unique(cells // _NODE).tolist():
            node, own = self._nodes[index], cells // _NODE == index
            if len(slots_read(node.op)) < 2:
                continue
            places, columns = slot_places(node, self._layout), cells[own] % _NODE
            chosen = np.unique(places[columns])
            for run in self._runs(node.op, chosen):
                is_kept = np.isin(places, run)
                part = self._add(_with_slots(node, run.tolist(), int(is_kept.sum())))
                moved = part * _NODE + np.cumsum(is_kept)[columns] - 1
                cells[own] = np.where(is_kept[columns], moved, cells[own])
        return cells

    @staticmethod
    def _runs(op: Op, places: I64) -> list[I64]:
        """Dense slots are read in one piece, so those of one node must be neighbours."""
        gaps = np.flatnonzero(np.diff(places) > 1) + 1
        return np.split(places, gaps) if isinstance(op, ReadSlots) else [places]

    def _gather(self, cells: I64) -> int:
        """A node that holds these cells' numbers, in their shape."""
        sources, which = np.unique(cells.ravel() // _NODE, return_inverse=True)
        sizes = [math.prod(self._nodes[source].shape) for source in sources.tolist()]
        parts = tuple(map(self._reshaped, sources.tolist(), ((size,) for size in sizes)))
        index = self._add(Node(Concat(0), parts, (sum(sizes),), True)) if parts[1:] else parts[0]
        columns = np.cumsum([0, *sizes])[which] + cells.ravel() % _NODE
        if np.array_equal(columns, np.arange(sum(sizes))):
            index = self._reshaped(index, cells.shape)
        else:
            index = self._add(Node(Take(tuple(columns.tolist())), (index,), cells.shape, True))
        self._cells[index] = cells
        return index

    def _reshaped(self, index: int, shape: tuple[int, ...]) -> int:
        fits = self._nodes[index].shape == shape
        return index if fits else self._add(Node(Reshape(), (index,), shape, True))


def _with_slots(node: Node, places: Sequence[int], size: int) -> Node:
    op = node.op
    if isinstance(op, ReadSlots):
        return Node(ReadSlots(op.kind, tuple(op.names[at] for at in places)), (), (size,), True)
    assert isinstance(op, Lookup)
    lookup = Lookup(tuple(op.slots[at] for at in places), tuple(op.tables[at] for at in places))
    return Node(lookup, (), (len(places), node.shape[-1]), True)
