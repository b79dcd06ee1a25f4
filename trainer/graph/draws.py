"""Random draws as pure functions of the seed, the step and the row, so that reruns agree."""

import numpy as np

from slotrain._native import inline, mix64
from slotrain.trainer.graph.kernel import Longs

_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@inline
def draw(stream: np.uint64, number: int) -> np.uint64:
    """One of a stream's random words, which can name a stream in its turn."""
    return mix64(stream + np.uint64(number + 1) * np.uint64(_GOLDEN_RATIO))


@inline
def row_stream(clock: Longs, salt: int, row: int) -> np.uint64:
    """The stream of one op for a row of the batch. `clock` is a plan's."""
    return draw(draw(draw(np.uint64(clock[0]), clock[1]), salt), clock[2] + row)


def plain_draw(stream: int, *numbers: int) -> int:
    """For the twins: `draw`, once for each number."""
    for number in numbers:
        stream = (int(stream) + (int(number) + 1) * _GOLDEN_RATIO) % 2**64
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            stream = (stream ^ stream >> shift) * factor % 2**64
    return stream
