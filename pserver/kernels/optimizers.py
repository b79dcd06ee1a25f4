"""The row optimizers. A row's state follows its weights in memory, and starts as zeros.

Each takes the table, its tally, the addresses of the weights and of the gradient, the learning
rate, and the number of steps so far with this one.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from slotrain._native import inline
from slotrain.pserver.kernels.memory import float32s
from slotrain.pserver.kernels.vector import SPAN, if_above, load, put, root, total

Rule = Callable[[Any, Any, int, int, Any, int], None]

#: By name: the rule, and the floats of state for a width.
OPTIMIZERS: dict[str, tuple[Rule, Callable[[int], int]]] = {}

_ZERO, _ONE = np.float32(0), np.float32(1)


def _row_optimizer(state_floats: Callable[[int], int]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPTIMIZERS[rule.__name__] = inline(rule), state_floats
        return rule

    return register


@_row_optimizer(state_floats=lambda width: 1)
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


@_row_optimizer(state_floats=lambda width: width)
def adagrad(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    width, eps, initial = table.width, table.own0, table.own1
    for i in range(0, width, SPAN):
        w = load(row, i, width)
        g = load(gradient, i, width) + table.l2 * w
        squares = load(row + 4 * width, i, width) + g * g
        put(row, i, width, w - lr * g / (root(squares + initial) + eps))
        put(row + 4 * width, i, width, squares)


@_row_optimizer(state_floats=lambda width: 2 * width)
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


@_row_optimizer(state_floats=lambda width: 2 * width)
def ftrl(table: Any, tally: Any, row: int, gradient: int, lr: Any, steps: int) -> None:
    """FTRL-Proximal, with the linear term kept times the rate, which may then change or be 0."""
    width, beta, l1 = table.width, table.own0, lr * table.own1
    for i in range(0, width, SPAN):
        w, g = load(row, i, width), load(gradient, i, width)
        before = load(row + 8 * width, i, width)
        squares = before + g * g
        # The first linear term is the one that stands for the present weight, or that is lost.
        linear = if_above(before, _ZERO, load(row + 4 * width, i, width), -beta * w)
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


optimize = _choice(0, [rule for rule, _ in OPTIMIZERS.values()])
