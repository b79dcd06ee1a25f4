"""What each dense parameter does in a graph, so that it is known again in another graph.

Unnamed layers are numbered as they are made, so one more history renumbers all that follow.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from slotrain.trainer.graph.graph import Graph, Node
from slotrain.trainer.ops.binary import Binary, Constant, ConstantArray
from slotrain.trainer.ops.columns import Concat, ReadSlots, Reshape, StopGradient
from slotrain.trainer.ops.dropout import Dropout
from slotrain.trainer.ops.fc import Fc
from slotrain.trainer.ops.lookup import Lookup, SequenceMask
from slotrain.trainer.ops.parameter import ReadParameter
from slotrain.trainer.ops.reduce import Repeat
from slotrain.trainer.ops.shuffle_batch import ShuffleBatch
from slotrain.trainer.ops.take import Take

_UNNAMED = re.compile(r"(fc|batch_norm|layer_norm)_\d+\.(\w+)")
_SOURCES = (Constant, ConstantArray, Lookup, ReadParameter, ReadSlots, SequenceMask)
_KEEP_VALUES = (Concat, Dropout, Repeat, Reshape, ShuffleBatch, StopGradient, Take)
_DENSE, _TRUNK = "dense", "trunk"


class Roles:
    def __init__(self, graph: Graph, lost: Container[str] = ()) -> None:
        """The slots in `lost` match none of another graph."""
        self.graph, self._lost = graph, lost
        #: By node: the one history that it sums up, the dense slots alone, or else the trunk.
        self.branches: list[str | None] = []
        #: By parameter. One that the model named has that name as its role.
        self.of = {name: name for name in graph.parameters}
        #: By the role of an unnamed layer's parameter: the kinds of op up to and with that layer.
        self.ops_before: dict[str, frozenset[str]] = {}
        ops: list[frozenset[str]] = []
        counts: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
        for node in graph.nodes:
            self.branches.append(branch := self._branch(node))
            own = [] if isinstance(node.op, _SOURCES + _KEEP_VALUES) else [repr(node.op)]
            ops.append(frozenset(own).union(*(ops[source] for source in node.inputs)))
            for name in self._parameters(node.inputs):
                if (parts := _UNNAMED.fullmatch(name)) and self.of[name] == name:
                    kind = f"{branch} {parts[1]} {parts[2]}"
                    self.of[name] = role = f"{kind} {next(counts[kind])}"
                    self.ops_before[role] = ops[-1]

    def slot(self, name: str) -> str:
        return f"{name} as it was" if name in self._lost else name

    def head(self, label: str) -> object:
        """Equal in two graphs if the same weights give the label's logits in both."""
        index = self.graph.logits[label]
        roles = {self.of[name] for name in self._parameters(self.graph.needed_for([index]))}
        return roles, list(self._biases(index, 0))

    def bias(self, label: str, among: Container[str]) -> tuple[str, int] | None:
        """A parameter, and the place in it, that is added to this label's logit and no other."""
        graph = self.graph
        others = [index for other, index in graph.logits.items() if other != label]
        for name, place in self._biases(graph.logits[label], 0):
            if name in among and all(
                name not in self._parameters(graph.needed_for([other]))
                or any(its == name and at != place for its, at in self._biases(other, 0))
                for other in others
            ):
                return name, place
        return None

    def _biases(self, index: int, place: int) -> Iterator[tuple[str, int]]:
        node = self.graph.nodes[index]
        op, sources = node.op, node.inputs
        if isinstance(op, ReadParameter):
            yield op.name, place
        elif isinstance(op, Take):
            yield from self._biases(sources[0], op.columns[place])
        elif op == Fc(relu=False):
            yield from self._biases(sources[2], place % node.shape[-1])
        elif op == Binary("add") or isinstance(op, Reshape | Repeat):
            for source in sources:
                if math.prod(self.graph.nodes[source].shape) == math.prod(node.shape):
                    yield from self._biases(source, place)

    def _parameters(self, indices: Iterable[int]) -> list[str]:
        ops = (self.graph.nodes[index].op for index in indices)
        return [op.name for op in ops if isinstance(op, ReadParameter)]

    def _branch(self, node: Node) -> str | None:
        op = node.op
        if isinstance(op, Lookup):
            return f"history {self.slot(op.slots[0])}" if op.sequence else _TRUNK
        if isinstance(op, ReadSlots):
            return _DENSE if self.graph.tables else _TRUNK
        branches = {self.branches[source] for source in node.inputs} - {None}
        histories = branches - {_DENSE, _TRUNK}
        joins_trunk = isinstance(op, Concat | Fc) and len(node.shape) == 1
        if len(histories) == 1 and not joins_trunk:
            return histories.pop()
        return _DENSE if branches == {_DENSE} else _TRUNK if branches else None
