"""Two neighbouring axes change places. Any other order of axes is a few such steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slotrain._native import address_of
from slotrain.trainer.cpu.floats import copy_floats
from slotrain.trainer.cpu.small_matrices import transpose_into
from slotrain.trainer.cpu.vectors import FLOAT_BYTES
from slotrain.trainer.graph.calls import Backward, Draft, Value
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, kernel
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply, node_of


def _swap_twin(out: Floats, x: Floats, first: int, second: int, inner: int) -> None:
    out[:] = x.reshape(-1, first, second, inner).swapaxes(1, 2).reshape(-1) if len(x) else 0


@kernel(_swap_twin)
def swap_axes(out: Floats, x: Floats, first: int, second: int, inner: int) -> None:
    """[any, first, second, inner] to [any, second, first, inner]"""
    run = inner * FLOAT_BYTES
    for start in range(0, len(x) * FLOAT_BYTES, max(first * second * run, 1)):
        target, source = address_of(out) + start, address_of(x) + start
        if inner == 1:
            transpose_into((target, first), (source, second), first, second)
            continue
        for i in range(first):
            for j in range(second):
                copy_floats(target + (j * first + i) * run, source + (i * second + j) * run, inner)


@dataclass(frozen=True)
class Transpose(Op):
    #: The first of the two, counted without the rows.
    axis: int

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward:
        (x,) = inputs
        first, second, *rest = x.shape[self.axis :]
        inner = math.prod(rest)
        plan.call(swap_axes, out.data, x.data, first, second, inner)
        return lambda back: plan.call(swap_axes, plan.gradient_for(x), back, second, first, inner)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Put the axes in this order, or else swap the last two. The rows stay the first axis."""
    per_row, rank = node_of(x).per_row, len(x.shape)
    if rank < 2:
        raise ModelError(f"transpose needs two axes or more, but got the shape {x}")
    axes = [*range(rank - 2), rank - 1, rank - 2] if axes is None else axes
    is_list = isinstance(axes, Sequence) and all(axis in range(-rank, rank) for axis in axes)
    if not is_list or sorted(wanted := [axis % rank for axis in axes]) != list(range(rank)):
        raise ModelError(f"transpose needs a list of each axis of {x} once, not {axes!r}")
    if per_row and wanted[0]:
        raise ModelError(
            f"transpose cannot move the rows of {x}; to meet other rows, use in_batch_softmax"
        )
    order = list(range(rank))
    for place, axis in enumerate(wanted):
        for at in reversed(range(place, order.index(axis))):
            order[at : at + 2] = order[at + 1], order[at]
            shape = [*x.shape[:at], x.shape[at + 1], x.shape[at], *x.shape[at + 2 :]]
            x = apply(Transpose(at - per_row), [x], shape[per_row:], per_row)
    return x
