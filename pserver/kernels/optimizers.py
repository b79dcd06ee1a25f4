"""The row optimizers and their settings. A row's state follows its weights, and starts as zeros.

Each rule takes the table, its tally, the addresses of the weights and of the gradient, the learning
rate, and the number of steps so far with this one.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
from pydantic import Field

from slotrain._native import inline
from slotrain._native.memory import float32s
from slotrain._native.vector import SPAN, if_above, load, put, root, total
from slotrain._settings import Settings

Rule = Callable[[Any, Any, int, int, Any, int], None]


class RowOptimizer(NamedTuple):
    rule: Rule
    #: For a width.
    state_floats: Callable[[int], int]
    #: Of its own settings, which the rule finds in this order as `table.own0` to `table.own2`.
    defaults: dict[str, float]


OPTIMIZERS: dict[str, RowOptimizer] = {}

#: Kernels compute in float32, where a setting outside these bounds would be zero or infinite.
_TINY, HUGE = 1e-30, 1e30
_ZERO, _ONE = np.float32(0), np.float32(1)


def _row_optimizer(state_floats: Callable[[int], int], **defaults: float) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPTIMIZERS[rule.__name__] = RowOptimizer(inline(rule), state_floats, defaults)
        return rule

    return register


@_row_optimizer(state_floats=lambda width: 1, eps=1e-8, initial_accumulator=0.0)
def rowwise_adagrad(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    width, eps, initial = table.width, table.own0, table.own1
    squares = _ZERO
    for i in range(0, width, SPAN):
        g = load(gradient, i, width) + table.l2 * load(row, i, width)
        squares += total(g * g)
    accumulator = float32s(row)[width] + squares / np.float32(width)
    rate = lr / (math.sqrt(accumulator + initial) + eps)
    for i in range(0, width, SPAN):
        w = load(row, i, width)
        put(row, i, width, w - rate * (load(gradient, i, width) + table.l2 * w))
    float32s(row)[width] = accumulator


@_row_optimizer(state_floats=lambda width: width, eps=1e-8, initial_accumulator=0.0)
def adagrad(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    width, eps, initial = table.width, table.own0, table.own1
    for i in range(0, width, SPAN):
        w = load(row, i, width)
        g = load(gradient, i, width) + table.l2 * w
        squares = load(row + 4 * width, i, width) + g * g
        put(row, i, width, w - lr * g / (root(squares + initial) + eps))
        put(row + 4 * width, i, width, squares)


@_row_optimizer(state_floats=lambda width: 2 * width, eps=1e-8, beta1=0.9, beta2=0.999)
def adam(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    width, eps, beta1, beta2 = table.width, table.own0, table.own1, table.own2
    if tally.memo_steps != steps:
        tally.memo_steps = steps
        tally.memo0 = 1 / (1 - math.pow(float(np.float64(beta1)), float(steps)))
        tally.memo1 = 1 / (1 - math.pow(float(np.float64(beta2)), float(steps)))
    for i in range(0, width, SPAN):
        w = load(row, i, width)
        g = load(gradient, i, width) + table.l2 * w
        mean = beta1 * load(row + 4 * width, i, width) + (_ONE - beta1) * g
        square = beta2 * load(row + 8 * width, i, width) + (_ONE - beta2) * g * g
        put(row, i, width, w - lr * tally.memo0 * mean / (root(tally.memo1 * square) + eps))
        put(row + 4 * width, i, width, mean)
        put(row + 8 * width, i, width, square)


@_row_optimizer(state_floats=lambda width: 0)
def sgd(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    width = table.width
    for i in range(0, width, SPAN):
        w = load(row, i, width)
        put(row, i, width, w - lr * (load(gradient, i, width) + table.l2 * w))


@_row_optimizer(state_floats=lambda width: 2 * width, beta=1e-4, l1=0.0)
def ftrl(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    """FTRL-Proximal, with the linear term kept times the rate, which may then change or be 0."""
    width, beta, l1 = table.width, table.own0, lr * table.own1
    for i in range(0, width, SPAN):
        w, g = load(row, i, width), load(gradient, i, width)
        before = load(row + 8 * width, i, width)
        squares = before + g * g
        linear = load(row + 4 * width, i, width)
        if table.is_half:
            # A weight that is not zero tells the term more exactly than its own 8 bits do.
            told = -_ONE * w * (root(before) + (beta + lr * table.l2))
            linear = if_above(w, _ZERO, told - l1, if_above(_ZERO, w, told + l1, linear))
        # The first linear term is the one that stands for the present weight, or that is lost.
        linear = if_above(before, _ZERO, linear, -beta * w)
        linear = linear + lr * g - (root(squares) - root(before)) * w
        clipped = if_above(linear, l1, l1, if_above(linear, -l1, linear, -l1))
        put(row, i, width, (clipped - linear) / (root(squares) + (beta + lr * table.l2)))
        put(row + 4 * width, i, width, linear)
        put(row + 8 * width, i, width, squares)


def _choice(number: int, rules: list[Rule]) -> Rule:
    """Compiled code that runs the rule with the table's number, counting from `number`."""
    first = rules[0]
    if len(rules) == 1:
        return first
    others = _choice(number + 1, rules[1:])

    def choose(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
        if table.optimizer == number:
            first(table, tally, row, gradient, lr, steps)
        else:
            others(table, tally, row, gradient, lr, steps)

    return inline(choose)


optimize = _choice(0, [optimizer.rule for optimizer in OPTIMIZERS.values()])


class RowOptimizerConfig(Settings):
    """How a row learns from its gradient. A setting that the optimizer lacks is None."""

    name: Literal[*OPTIMIZERS] = "rowwise_adagrad"  # type: ignore[valid-type]
    lr: float = Field(default=0.05, ge=0, le=HUGE, description="The learning rate.")
    l2: float = Field(default=0.0, ge=0, le=HUGE, description="Weight decay of the rows in a step.")
    eps: float | None = Field(
        default=None, ge=_TINY, le=HUGE, description="Added to the square root."
    )
    initial_accumulator: float | None = Field(
        default=None, ge=0, le=HUGE, description="Adagrad's sum of squares before the first step."
    )
    beta1: float | None = Field(default=None, ge=0, lt=1, description="Adam's decay of the mean.")
    beta2: float | None = Field(default=None, ge=0, lt=1, description="Adam's decay of the square.")
    beta: float | None = Field(
        default=None, ge=_TINY, le=HUGE, description="FTRL's smoothing term."
    )
    l1: float | None = Field(
        default=None, ge=0, le=HUGE, description="FTRL's pull towards exact zeros."
    )

    @pydantic.model_validator(mode="after")
    def _fill_own_settings(self) -> Self:
        own = OPTIMIZERS[self.name].defaults
        takes = ["lr", "l2", *own]
        for setting, value in self:
            if value is not None and setting not in ("name", *takes):
                raise ValueError(f"{self.name} has no {setting}; it takes {', '.join(takes)}")
        for setting, default in own.items():
            if getattr(self, setting) is None:
                object.__setattr__(self, setting, default)
        return self

    @pydantic.model_serializer(mode="wrap")
    def _only_own_settings(self, serialize: pydantic.SerializerFunctionWrapHandler) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}
