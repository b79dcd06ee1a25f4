"""Carries dense weights over to a graph whose slots were added, dropped or reordered.

Each feature gets a name that says which slot it came from. The names pass through the ops that
keep features apart, and so reach the axes of the weights that read them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from slotrain._native import F32
from slotrain.dataset.slots import Layout
from slotrain.trainer.graph.graph import Node
from slotrain.trainer.nn.roles import Roles
from slotrain.trainer.ops.activation import Gated
from slotrain.trainer.ops.batch_norm import BatchNorm
from slotrain.trainer.ops.binary import Binary
from slotrain.trainer.ops.columns import Concat, ReadSlots, Reshape, StopGradient
from slotrain.trainer.ops.dot_interaction import DotInteraction
from slotrain.trainer.ops.dropout import Dropout
from slotrain.trainer.ops.fc import Fc
from slotrain.trainer.ops.layer_norm import LayerNorm
from slotrain.trainer.ops.lookup import Lookup
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.ops.reduce import Repeat
from slotrain.trainer.ops.shuffle_batch import ShuffleBatch
from slotrain.trainer.ops.take import Take
from slotrain.trainer.ops.unary import Unary

#: Strings, in the shape of a node's row.
Names: TypeAlias = NDArray[Any]

_KEEP_FEATURES_APART = (
    BatchNorm,
    Binary,
    Dropout,
    Gated,
    LayerNorm,
    Repeat,
    Reshape,
    ShuffleBatch,
    StopGradient,
    Unary,
)


class FeatureNames:
    def __init__(self, roles: Roles, layout: Layout) -> None:
        self._roles, self._graph = roles, (graph := roles.graph)
        self._widths = {slot.name: slot.width for slot in layout.slots}
        self._names: dict[int, Names] = {}
        #: By a parameter's role and axis. Other axes are matched by position.
        self.axes: dict[tuple[str, int], list[tuple[str, int]]] = {}
        for index, node in enumerate(graph.nodes):
            if (names := self._follow(node)) is not None:
                self._claim(index, names)
            if isinstance(node.op, Fc) and node.inputs[0] in self._names:
                self._name_axis(node.inputs[1], 0, self._names[node.inputs[0]])

    def _follow(self, node: Node) -> Names | None:
        op, known = node.op, [self._names.get(source) for source in node.inputs]
        if isinstance(op, Lookup):
            size = math.prod(node.shape) // max(len(op.slots), 1)
            tables = (self._graph.tables[table].embedding for table in op.tables)
            slots = map(self._roles.slot, op.slots)
            return _numbered({f"{t}/{s}": size for t, s in zip(tables, slots, strict=True)})
        if isinstance(op, ReadSlots):
            return _numbered({self._roles.slot(name): self._widths[name] for name in op.names})
        first = next((names for names in known if names is not None), None)
        if first is None:
            return None
        if isinstance(op, Concat):
            return self._joined(node, known, op.axis)
        if isinstance(op, Take):
            return first.reshape(-1)[list(op.columns)]
        if isinstance(op, DotInteraction):
            pairs = zip(*np.tril_indices(len(first), -1), strict=True)
            return np.array([repr(sorted(first[[a, b], 0])) for a, b in pairs], object)
        fits = isinstance(op, _KEEP_FEATURES_APART) and first.size == math.prod(node.shape)
        return first if fits else None

    def _joined(self, node: Node, known: Sequence[Names | None], axis: int) -> Names:
        parts = []
        counts: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
        for source, names in zip(node.inputs, known, strict=True):
            shape = self._graph.nodes[source].shape
            if names is None:
                branch = self._roles.branches[source]
                names = _numbered({f"{branch} #{next(counts[branch])}": math.prod(shape)})
            parts.append(names.reshape(shape))
        return np.concatenate(parts, axis)

    def _claim(self, index: int, names: Names) -> None:
        """Name a node, and whatever unnamed one is paired with it feature by feature."""
        node = self._graph.nodes[index]
        if index in self._names or names.size != math.prod(node.shape):
            return
        self._names[index] = names = names.reshape(node.shape)
        if isinstance(node.op, ReadParameter):
            self._name_axis(index, 0, names)
        elif isinstance(node.op, Fc):
            self._name_axis(node.inputs[1], 1, names)
            self._name_axis(node.inputs[2], 0, names)
        elif isinstance(node.op, _KEEP_FEATURES_APART):
            for source in node.inputs[: 5 if isinstance(node.op, BatchNorm) else None]:
                self._claim(source, names)

    def _name_axis(self, index: int, axis: int, names: Names) -> None:
        op = self._graph.nodes[index].op
        if isinstance(op, ReadParameter) and names.ndim == 1:
            # A slot may be read twice, so each name gets the number of its occurrence.
            counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
            features = [(name, next(counts[name])) for name in names]
            self.axes.setdefault((self._roles.of[op.name], axis), features)


def _numbered(sizes: dict[str, int]) -> Names:
    return np.array([f"{name}[{n}]" for name, size in sizes.items() for n in range(size)], object)


def carried(
    role: str, value: F32, shape: tuple[int, ...], fill: float, old: FeatureNames, new: FeatureNames
) -> F32 | None:
    """A parameter's value in its new shape, with `fill` for new features. None if it cannot fit."""
    if value.ndim != len(shape):
        return None
    for axis in range(value.ndim):
        if (role, axis) in old.axes and (role, axis) in new.axes:
            places = {feature: place for place, feature in enumerate(old.axes[role, axis])}
            padding = [(0, other == axis) for other in range(value.ndim)]
            padded = np.pad(value, np.array(padding, int), constant_values=fill)
            value = padded.take([places.get(feature, -1) for feature in new.axes[role, axis]], axis)
    return value if value.shape == shape else None
