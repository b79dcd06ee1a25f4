"""The functions of a model whose ops lie below `tensor.py`, beside those of its operators."""

import math

from slotrain.trainer.ops.columns import Concat, StopGradient
from slotrain.trainer.ops.tensor import ModelError, Operand, Tensor, apply, apply_like, row_shape
from slotrain.trainer.ops.unary import Unary


def concat(*tensors: Tensor, axis: int = -1) -> Tensor:
    """Join tensors along an axis other than the rows."""
    shapes = [row_shape(tensor, "concat") for tensor in tensors]
    rank = len(shapes[0]) if shapes else 0
    along = axis + rank if axis < 0 else axis - 1
    if not 0 <= along < rank or len({(*s[:along], len(s), *s[along + 1 :]) for s in shapes}) > 1:
        raise ModelError(f"concat cannot join the shapes {list(tensors)} along axis {axis}")
    filled = [tensor for tensor, shape in zip(tensors, shapes, strict=True) if math.prod(shape)]
    if len(filled) <= 1:
        return (filled or tensors)[0]
    size = sum(shape[along] for shape in shapes)
    return apply(Concat(along), filled, (*shapes[0][:along], size, *shapes[0][along + 1 :]))


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition, a comparison, holds and `b` elsewhere. Both must be finite."""
    return condition * a + (1 - condition) * b


def stop_gradient(x: Tensor) -> Tensor:
    """The same numbers, through which nothing learns."""
    return apply_like(StopGradient(), [x])


def relu(x: Tensor) -> Tensor:
    return apply_like(Unary("relu"), [x])


def sigmoid(x: Tensor) -> Tensor:
    return apply_like(Unary("sigmoid"), [x])


def tanh(x: Tensor) -> Tensor:
    return apply_like(Unary("tanh"), [x])


def exp(x: Tensor) -> Tensor:
    return apply_like(Unary("exp"), [x])


def log(x: Tensor) -> Tensor:
    return apply_like(Unary("log"), [x])


def sqrt(x: Tensor) -> Tensor:
    return apply_like(Unary("sqrt"), [x])
