"""A lookup's two nodes in PyTorch's graph, and the gathering of a backward pass's gradients.

    anchor -> Pulled -> rows -> Pooled -> output

PyTorch reaches the anchor, a leaf, once in a pass and after all lookups, and only in a pass that
is meant to train it.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slotrain._native import F32
from slotrain.torch.bags import Bags
from slotrain.torch.pooling import Distinct, Gradient, Pooling


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach().numpy()


class Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        pooling: Pooling,
        bags: Bags,
        distinct: Distinct,
    ) -> Tensor:
        out = rows.new_empty(bags.rows, pooling.width)
        pooling.pool(bags, distinct, _array(rows), _array(weights), _array(out))
        ctx.save_for_backward(rows, weights)
        ctx.lookup = pooling, bags, distinct
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), (pooling, *keys) = map(_array, ctx.saved_tensors), ctx.lookup
        out = _array(above if above.stride(1) == 1 else above.contiguous())
        of_rows = of_weights = None
        if ctx.needs_input_grad[0]:
            of_rows = torch.from_numpy(pooling.row_gradients(*keys, weights, out))
        if ctx.needs_input_grad[1]:
            of_weights = torch.from_numpy(pooling.weight_gradients(*keys, rows, out))
        return of_rows, of_weights, None, None, None


class _Pulled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, rows: F32, receive: Callable[[F32], None]) -> Tensor:
        ctx.anchor, ctx.receive = anchor, receive
        return torch.from_numpy(rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.receive(_array(gradient))
        return torch.zeros_like(ctx.anchor), None, None


class _Arrival(NamedTuple):
    backward_pass: int
    floats: F32
    at_end: Callable[[], None]


class Gathering:
    """Holds the rows' gradients, as `.grad` does for a parameter."""

    def __init__(self) -> None:
        self.held: list[Gradient] = []
        #: Those of a pass that fails, or is only `torch.autograd.grad`, go with their graph.
        self._arrived = weakref.WeakKeyDictionary[Distinct, _Arrival]()
        self._hooked: Callable[[], Tensor | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Gathering, ()

    def watch(
        self, anchor: Tensor, distinct: Distinct, rows: F32, at_end: Callable[[], None]
    ) -> Tensor:
        """The rows as a tensor. A pass that adds their gradient to `held` ends with `at_end`."""

        def receive(gradient: F32) -> None:
            if anchor.grad is None:  # zero_grad was called.
                self.held.clear()
            self._arrived[distinct] = _Arrival(torch._C._current_graph_task_id(), gradient, at_end)

        # A copy has no hooks, and load_state_dict may put another tensor in the anchor's place.
        if self._hooked() is not anchor:
            anchor.register_post_accumulate_grad_hook(self._gather)
            self._hooked = weakref.ref(anchor)
        watched: Tensor = _Pulled.apply(anchor, rows, receive)
        return watched

    def _gather(self, anchor: Tensor) -> None:
        now, at_end = torch._C._current_graph_task_id(), None
        for distinct, arrival in list(self._arrived.items()):
            if arrival.backward_pass == now:
                self.held.append(Gradient(copy.copy(distinct), arrival.floats))
                distinct.shows = np.zeros_like(distinct.shows)  # A second pass is no new sighting.
                at_end = self._arrived.pop(distinct).at_end
        if at_end:
            # Not now: a push waits for other ranks, which may be waiting for our dense gradients.
            torch.autograd.Variable._execution_engine.queue_callback(at_end)
