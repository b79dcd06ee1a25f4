"""Symbolic tensors, and the trace that records what a model function does with them."""

import contextlib
import importlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

from slotrain.errors import InputError
from slotrain.trainer.graph.graph import Graph, Node, Op


class ModelError(InputError):
    """A mistake in a model function. The tracer adds the line at which it was made."""


class Trace:
    def __init__(self) -> None:
        self.graph = Graph()
        self._layers: Counter[str] = Counter()

    def layer_name(self, kind: str) -> str:
        """A name for a layer that the model left unnamed: fc_0, fc_1 and so on."""
        self._layers[kind] += 1
        return f"{kind}_{self._layers[kind] - 1}"


_current: ContextVar[Trace] = ContextVar("trace")


@contextlib.contextmanager
def tracing() -> Iterator[Graph]:
    trace = Trace()
    token = _current.set(trace)
    try:
        yield trace.graph
    finally:
        _current.reset(token)


def current_trace() -> Trace:
    try:
        return _current.get()
    except LookupError:
        raise ModelError("layers can be used only inside a model function") from None


class Tensor:
    """A float32 value of a model. It has a shape while the model is traced, but no numbers."""

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph = graph
        self._index = index

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes, with -1 for the rows of the batch."""
        node = node_of(self)
        return (-1, *node.shape) if node.per_row else node.shape

    def named(self, name: str) -> "Tensor":
        """Let a caller fetch this tensor by name."""
        if self._graph.names.setdefault(name, self._index) != self._index:
            raise ModelError(f"two tensors are named {name}")
        return self

    def reshape(self, *shape: int) -> "Tensor":
        return _ops().columns.reshape(self, shape)  # type: ignore[no-any-return]

    def flatten(self) -> "Tensor":
        """[rows, all the rest]"""
        return self.reshape(-1, math.prod(row_shape(self, "flatten")))

    def __repr__(self) -> str:
        return f"[{', '.join('rows' if size < 0 else str(size) for size in self.shape)}]"

    def __bool__(self) -> NoReturn:
        raise ModelError(
            "a tensor has no value while the model is traced, so Python cannot test it"
        )


def _ops() -> Any:
    """The ops are written in terms of tensors, so tensors can import them only late."""
    return importlib.import_module("slotrain.trainer.graph.ops")


def node_of(tensor: Tensor) -> Node:
    return tensor._graph.nodes[tensor._index]


def index_of(tensor: Tensor) -> int:
    if not isinstance(tensor, Tensor):
        raise ModelError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor._graph is not current_trace().graph:
        raise ModelError("this tensor is left over from another model")
    return tensor._index


def row_shape(tensor: Tensor, op: str) -> tuple[int, ...]:
    """The shape of one row of a tensor that must have rows."""
    node = current_trace().graph.nodes[index_of(tensor)]
    if not node.per_row:
        raise ModelError(f"{op} needs a value for each row, but got the shape {tensor}")
    return node.shape


def apply(op: Op, inputs: Sequence[Tensor], shape: Sequence[int], per_row: bool = True) -> Tensor:
    """Record an op. `shape` leaves out the axis of rows."""
    graph = current_trace().graph
    graph.nodes.append(Node(op, tuple(map(index_of, inputs)), tuple(shape), per_row))
    return Tensor(graph, len(graph.nodes) - 1)
