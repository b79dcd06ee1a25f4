"""How often training has lately met each row's first key in a slot, by a count-min sketch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slotrain._native import inline
from slotrain.trainer.graph.calls import Draft, Value
from slotrain.trainer.graph.draws import draw, plain_draw
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.graph.kernel import Floats, Ints, Longs, Matrix, kernel
from slotrain.trainer.ops.key_groups import first_key, plain_first_keys
from slotrain.trainer.ops.parameter import parameter
from slotrain.trainer.ops.tensor import Tensor, apply

#: With one hash, a rare key that shares a popular one's cell would pass for popular.
_HASHES, _CELLS = 4, 2**18
#: After so many rows all counts are halved. So they follow the traffic, and a float holds them.
WINDOW_ROWS = 2**22


@inline
def _cell(counts: Matrix, key: int, line: int) -> int:
    return int(np.int64(draw(np.uint64(key), line) % np.uint64(counts.shape[1])))


def _plain_cells(counts: Matrix, key: int) -> tuple[range, list[int]]:
    lines = range(len(counts))
    return lines, [plain_draw(key, line) % counts.shape[1] for line in lines]


def _count_twin(
    counts: Matrix,
    seen: Floats,
    weights: Floats,
    window: int,
    keys: Longs,
    offsets: Ints,
    slot: int,
    slots: int,
) -> None:
    if seen[0] >= window:
        counts /= 2
        seen /= 2
    seen += len(weights)
    for row, key in plain_first_keys(keys, offsets, len(weights), slot, slots).items():
        counts[_plain_cells(counts, key)] += weights[row] > 0


@kernel(_count_twin)
def count_keys(
    counts: Matrix,
    seen: Floats,
    weights: Floats,
    window: int,
    keys: Longs,
    offsets: Ints,
    slot: int,
    slots: int,
) -> None:
    if seen[0] >= window:
        seen[0] /= 2
        for line in range(len(counts)):
            for cell in range(counts.shape[1]):
                counts[line, cell] /= 2
    seen[0] += len(weights)
    for row in range(len(weights)):
        place = first_key(offsets, row, slot, slots)
        for line in range(len(counts) if place >= 0 and weights[row] > 0 else 0):
            counts[line, _cell(counts, keys[place], line)] += 1


def _read_twin(
    out: Floats, counts: Matrix, keys: Longs, offsets: Ints, slot: int, slots: int
) -> None:
    out[:] = 1
    for row, key in plain_first_keys(keys, offsets, len(out), slot, slots).items():
        out[row] = max(counts[_plain_cells(counts, key)].min(), 1)


@kernel(_read_twin)
def read_counts(
    out: Floats, counts: Matrix, keys: Longs, offsets: Ints, slot: int, slots: int
) -> None:
    """At least 1, which is also what a row with no key gets."""
    for row in range(len(out)):
        place = first_key(offsets, row, slot, slots)
        least = np.float32(1 if place < 0 else np.inf)
        for line in range(0 if place < 0 else len(counts)):
            least = min(least, counts[line, _cell(counts, keys[place], line)])
        out[row] = max(least, np.float32(1))


@dataclass(frozen=True)
class KeyCounts(Op):
    slot: str

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        counts, seen, weights = (value.data for value in inputs)
        if plan.training:
            plan.call(count_keys, counts, seen, weights, WINDOW_ROWS, *plan.keys_of(self.slot))
        plan.call(read_counts, out.data, counts, *plan.keys_of(self.slot))
        out.trained = False


def key_counts(slot: str, weights: Tensor) -> Tensor:
    """[rows]. In training it includes the batch itself, but for its rows of weight 0."""
    counts = parameter(f"log_q.{slot}.counts", (_HASHES, _CELLS), 0.0, trained=False)
    seen = parameter(f"log_q.{slot}.rows", (1,), 0.0, trained=False)
    return apply(KeyCounts(slot), [counts, seen, weights], ())
