"""A lookup's node in PyTorch's graph, and the gathering of a backward pass's gradients.

Every lookup that trains depends on its module's anchor, a leaf. PyTorch reaches that once in a
pass, after all the lookups, and only in a pass that is meant to train it.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slotrain._native import F32
from slotrain.torch.pooling import Gradient, Lookup

#: Takes a node of the graph, and the gradient of its rows.
Receiver = Callable[[object, Gradient], None]


class Pooled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor | None,
        weights: Tensor | None,
        rows: F32,
        lookup: Lookup,
        receive: Receiver | None,
    ) -> Tensor:
        ctx.save_for_backward(torch.from_numpy(rows), weights)
        ctx.anchor, ctx.lookup, ctx.receive = anchor, lookup, receive
        return torch.from_numpy(lookup.pool(rows))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, above: Tensor) -> tuple[Tensor | None, ...]:
        (rows, _), lookup = ctx.saved_tensors, ctx.lookup
        out = (above if above.stride(1) == 1 else above.contiguous()).numpy(force=True)
        of_anchor = of_weights = None
        if ctx.needs_input_grad[0]:
            ctx.receive(ctx, lookup.row_gradients(out))
            of_anchor = torch.zeros_like(ctx.anchor)
        if ctx.needs_input_grad[1]:
            of_weights = torch.from_numpy(lookup.weight_gradients(rows.numpy(), out))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.lookup  # as PyTorch frees its own buffers, since a caller may keep the loss
        return of_anchor, of_weights, None, None, None


class _Arrival(NamedTuple):
    backward_pass: int
    gradient: Gradient
    at_end: Callable[[], None]


class Gathering:
    """Holds the rows' gradients, as `.grad` does for a parameter."""

    def __init__(self) -> None:
        self.held: list[Gradient] = []
        #: By node. Those of a pass that fails, or is only `torch.autograd.grad`, go with it.
        self._arrived = weakref.WeakKeyDictionary[object, _Arrival]()
        self._hooked: Callable[[], Tensor | None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Gathering, ()

    def receiver(self, anchor: Tensor, at_end: Callable[[], None]) -> Receiver:
        """For a lookup. A pass that adds its gradient to `held` ends with `at_end`."""

        def receive(node: object, gradient: Gradient) -> None:
            if anchor.grad is None:  # zero_grad was called.
                self.held.clear()
            self._arrived[node] = _Arrival(torch._C._current_graph_task_id(), gradient, at_end)

        # A copy has no hooks, and load_state_dict may put another tensor in the anchor's place.
        if self._hooked() is not anchor:
            anchor.register_post_accumulate_grad_hook(self._gather)
            self._hooked = weakref.ref(anchor)
        return receive

    def _gather(self, anchor: Tensor) -> None:
        now, at_end = torch._C._current_graph_task_id(), None
        for node, arrival in list(self._arrived.items()):
            if arrival.backward_pass == now:
                _, gradient, at_end = self._arrived.pop(node)
                self.held.append(gradient)
        if at_end:
            # Not now: a push waits for other ranks, which may be waiting for our dense gradients.
            torch.autograd.Variable._execution_engine.queue_callback(at_end)
