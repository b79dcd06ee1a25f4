"""Symbolic tensors, their operators, and the trace that records what a model does with them."""

import contextlib
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slotrain.errors import InputError
from slotrain.trainer.graph.graph import Graph, Node, Op
from slotrain.trainer.ops.binary import Binary, BinaryFunction, Constant, ConstantArray
from slotrain.trainer.ops.columns import Reshape
from slotrain.trainer.ops.reduce import Reduce, Reduction, Repeat, StepRows
from slotrain.trainer.ops.take import Take
from slotrain.trainer.ops.unary import Unary

MAX_SIZE, _MAX_ROW_SIZE = 2**28, 2**22
#: A constant is saved as text, with the graph.
_MAX_CONSTANT_SIZE = 2**20


class ModelError(InputError):
    """A mistake in a model function. The tracer adds the line at which it was made."""


class Trace:
    def __init__(self) -> None:
        self.graph = Graph()
        #: By name: each table's number, and the node that reads each parameter.
        self.tables: dict[str, int] = {}
        self.parameters: dict[str, Tensor] = {}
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


Operand: TypeAlias = "Tensor | float | NDArray[Any]"


class Tensor:
    """A float32 value of a model. It has a shape while the model is traced, but no numbers."""

    def __init__(self, graph: Graph, index: int) -> None:
        self._graph = graph
        self._index = index

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes, with -1 for the rows of the batch."""
        node = self._graph.nodes[self._index]
        return (-1, *node.shape) if node.per_row else node.shape

    def named(self, name: str) -> "Tensor":
        """Let a caller fetch this tensor by name."""
        if self._graph.names.setdefault(name, self._index) != self._index:
            raise ModelError(f"two tensors are named {name}")
        return self

    def reshape(self, *shape: int) -> "Tensor":
        """The same numbers in another shape. The rows, written as -1, stay the first axis."""
        node = node_of(self)
        sizes = tuple(shape[1:] if node.per_row else shape)
        fits = math.prod(sizes) == math.prod(node.shape) and all(size >= 0 for size in sizes)
        if not fits or (node.per_row and tuple(shape[:1]) != (-1,)):
            raise ModelError(
                f"cannot reshape {self} to {list(shape)}; -1 stands for the rows alone"
            )
        return self if sizes == node.shape else apply(Reshape(), [self], sizes, node.per_row)

    def flatten(self) -> "Tensor":
        """[rows, all the rest]"""
        return self.reshape(-1, math.prod(row_shape(self, "flatten")))

    def __repr__(self) -> str:
        return f"[{', '.join('rows' if size < 0 else str(size) for size in self.shape)}]"

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return _reduce("sum", self, axis, keepdims)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return _reduce("mean", self, axis, keepdims)

    def max(self, axis: int | None = None, keepdims: bool = False) -> "Tensor":
        return _reduce("max", self, axis, keepdims)

    def __getitem__(self, index: Any) -> "Tensor":
        return _take(self, index)

    def __add__(self, other: Operand) -> "Tensor":
        return _combine("add", self, other)

    def __radd__(self, other: float) -> "Tensor":
        return _combine("add", other, self)

    def __sub__(self, other: Operand) -> "Tensor":
        return _combine("subtract", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return _combine("subtract", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return _combine("multiply", self, other)

    def __rmul__(self, other: float) -> "Tensor":
        return _combine("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Tensor":
        return _combine("divide", self, other)

    def __rtruediv__(self, other: float) -> "Tensor":
        return _combine("divide", other, self)

    def __matmul__(self, other: "Tensor | NDArray[Any]") -> "Tensor":
        return matmul(self, other)

    def __rmatmul__(self, other: NDArray[Any]) -> "Tensor":
        return matmul(other, self)

    def __neg__(self) -> "Tensor":
        return apply_like(Unary("negative"), [self])

    def __abs__(self) -> "Tensor":
        return apply_like(Unary("abs"), [self])

    def __pow__(self, exponent: int) -> "Tensor":
        if exponent not in range(1, 9):
            raise ModelError("a power is a whole number from 1 to 8; use sqrt, exp and log")
        return self if exponent == 1 else self * self ** (exponent - 1)

    # A comparison gives 1 where it holds and 0 elsewhere.
    def __gt__(self, other: Operand) -> "Tensor":
        return _combine("greater", self, other)

    def __lt__(self, other: Operand) -> "Tensor":
        return _combine("greater", other, self)

    def __ge__(self, other: Operand) -> "Tensor":
        return 1 - (self < other)

    def __le__(self, other: Operand) -> "Tensor":
        return 1 - (self > other)

    def __eq__(self, other: Operand) -> "Tensor":  # type: ignore[override]
        return _combine("equal", self, other)

    def __ne__(self, other: Operand) -> "Tensor":  # type: ignore[override]
        return 1 - (self == other)

    def __bool__(self) -> NoReturn:
        raise ModelError(
            "a tensor has no value while the model is traced, so Python cannot test it;"
            " use where(condition, a, b)"
        )

    def _refuse_numbers(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            "a tensor has no numbers while the model is traced, so Python and NumPy cannot read"
            " them; use the functions of slotrain.nn, or fetch the tensor by name"
        )

    __float__ = __int__ = __index__ = __iter__ = __array__ = _refuse_numbers
    #: Makes NumPy's scalars and arrays leave arithmetic with a tensor to the tensor.
    __array_priority__ = 1000


def node_of(tensor: Tensor) -> Node:
    return current_trace().graph.nodes[index_of(tensor)]


def index_of(tensor: Tensor) -> int:
    if not isinstance(tensor, Tensor):
        raise ModelError(f"expected a tensor, not {type(tensor).__name__}")
    if tensor._graph is not current_trace().graph:
        raise ModelError("this tensor is left over from another model")
    return tensor._index


def row_shape(tensor: Tensor, op: str) -> tuple[int, ...]:
    """The shape of one row of a tensor that must have rows."""
    node = node_of(tensor)
    if not node.per_row:
        raise ModelError(f"{op} needs a value for each row, but got the shape {tensor}")
    return node.shape


def vectors_shape(tensor: Tensor, op: str) -> tuple[int, int]:
    """The count and the width of a tensor that must be [rows, count, width]."""
    shape = row_shape(tensor, op)
    if len(shape) != 2 or not shape[1]:
        raise ModelError(f"{op} needs the shape [rows, count, width], but got {tensor}")
    return shape[0], shape[1]


def apply(op: Op, inputs: Sequence[Tensor], shape: Sequence[int], per_row: bool = True) -> Tensor:
    """Record an op. `shape` leaves out the axis of rows."""
    if math.prod(shape) > (_MAX_ROW_SIZE if per_row else MAX_SIZE):
        raise ModelError(
            f"{op} would give the shape {list(shape)}, which is over the limit of"
            f" {_MAX_ROW_SIZE:,} numbers a row, or {MAX_SIZE:,} for a tensor without rows"
        )
    graph = current_trace().graph
    graph.nodes.append(Node(op, tuple(map(index_of, inputs)), tuple(map(int, shape)), per_row))
    return Tensor(graph, len(graph.nodes) - 1)


def apply_like(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    """Record an op whose output has the shape of its first input."""
    node = node_of(inputs[0])
    return apply(op, inputs, node.shape, node.per_row)


def _shaped(op: Op, x: Tensor, shape: Sequence[int]) -> Tensor:
    per_row = tuple(shape[:1]) == (-1,)
    return apply(op, [x], shape[per_row:], per_row)


def _reduce(function: Reduction, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    rank = len(x.shape)
    if axis is None:
        for each in reversed(range(rank)):
            x = _reduce(function, x, each, keepdims)
        return x
    if type(axis) is not int or not -rank <= axis < rank:
        raise ModelError(f"the shape {x} has no axis {axis!r} for {function}")
    axis %= rank
    shape = (*x.shape[:axis], *(1,) * keepdims, *x.shape[axis + 1 :])
    if function == "sum" and x.shape[axis] == -1:
        # Workers' losses are averaged, so each one's sum has to stand for the whole step's.
        return _shaped(Reduce("mean", 0), x, shape) * apply(StepRows(), [], (), per_row=False)
    return _shaped(Reduce(function, axis), x, shape)


def broadcast(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Repeat `x` along its axes of size 1, and along those that it lacks."""
    x = x.reshape(*(1,) * (len(shape) - len(x.shape)), *x.shape)
    for axis in reversed(range(len(shape))):
        if x.shape[axis] != shape[axis]:
            x = _shaped(Repeat(axis), x, (*x.shape[:axis], *shape[axis:]))
    return x


def _take(x: Tensor, index: Any) -> Tensor:
    node = node_of(x)
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, Tensor) for part in parts):
        raise ModelError("a tensor cannot be an index; multiply by it, or use where()")
    size = math.prod(node.shape)
    # Two rows stand for all of them, and show whether the index leaves them in order.
    places = np.arange(size * (1 + node.per_row)).reshape((2,) * node.per_row + node.shape)
    try:
        chosen = np.asarray(places[parts])
    except IndexError as error:
        raise ModelError(f"cannot index the shape {x}: {error}") from None
    if node.per_row:
        first = parts[0] if parts else None
        whole = first is Ellipsis or (isinstance(first, slice) and first == slice(None))
        if not whole or chosen.shape[:1] != (2,) or (chosen[1] != chosen[0] + size).any():
            raise ModelError(f"an index of {x} must keep all rows, as in x[:, 0] or x[..., :2]")
        chosen = np.asarray(chosen[0])
    if np.array_equal(chosen.reshape(-1), np.arange(size)):
        return x.reshape(*(-1,) * node.per_row, *chosen.shape)
    return apply(Take(tuple(chosen.reshape(-1).tolist())), [x], chosen.shape, node.per_row)


def constant(values: ArrayLike) -> Tensor:
    """An array as a tensor without rows, which is saved with the model and does not learn."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"a constant holds real numbers, not {array.dtype}")
    if not 0 < array.size <= _MAX_CONSTANT_SIZE:
        raise ModelError(
            f"a constant holds 1 to {_MAX_CONSTANT_SIZE:,} numbers, not {array.size:,}"
        )
    if not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ModelError("a constant must be finite in 32 bits; to mask a softmax, add -1e9")
    op = ConstantArray(tuple(array.astype(np.float32).reshape(-1).tolist()))
    return apply(op, [], array.shape, per_row=False)


def matmul(a: Tensor | NDArray[Any], b: Tensor | NDArray[Any]) -> Tensor:
    """NumPy's `a @ b`, but each row of the result comes from that row alone."""
    a, b = (constant(one) if isinstance(one, np.ndarray) else one for one in (a, b))
    fault = ModelError(f"the shapes {a} and {b} do not fit each other, in matmul")
    if not node_of(a).shape or len(node_of(b).shape) < 1 + node_of(b).per_row:
        raise ModelError(f"{fault}, which cannot pair or sum rows; see in_batch_softmax")
    if 0 in a.shape + b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise fault
    if len(b.shape) == 1:
        return matmul(a, b[:, None])[..., 0]
    if len(a.shape) == 1:
        return matmul(a[None], b)[..., 0, :]
    if len(b.shape) > 2:
        stack = _common_shape(a.shape[:-2], b.shape[:-2])
        if stack is None or a.shape[-2] == -1:
            raise fault
        a, b = (broadcast(one, (*stack, *one.shape[-2:])) for one in (a, b))
    # The op cannot be imported here: it uses the kernels of fc, which is traced with this file.
    return apply(
        Op.registry["Matmul"](), [a, b], (*node_of(a).shape[:-1], b.shape[-1]), -1 in a.shape
    )


def _common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """Two shapes broadcast as NumPy's do, but the rows always stay the first axis."""
    rank = max(map(len, shapes))
    left, right = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    shape = tuple(n if m == 1 else m for m, n in zip(left, right, strict=True))
    if -1 in shape[1:] or any(n not in (1, size) for n, size in zip(right, shape, strict=True)):
        return None
    return shape


def _combine(function: BinaryFunction, a: Operand, b: Operand) -> Tensor:
    a, b = (constant(one) if isinstance(one, np.ndarray) else one for one in (a, b))
    for operand in (a, b):
        if not isinstance(operand, Tensor | numbers.Real):
            raise ModelError(f"cannot {function} a tensor and a {type(operand).__name__}")
    shape = _common_shape(*(one.shape if isinstance(one, Tensor) else () for one in (a, b)))
    if shape is None:
        raise ModelError(f"the shapes {a} and {b} do not fit each other, in {function}")
    per_row = shape[:1] == (-1,)
    operands = [
        broadcast(operand, shape)
        if isinstance(operand, Tensor)
        else apply(Constant(float(operand)), [], shape[per_row:], per_row)
        for operand in (a, b)
    ]
    return apply_like(Binary(function), operands)
