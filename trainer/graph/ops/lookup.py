"""The pooled lookup: each slot's keys become the sum or the mean of their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from slotrain.dataset.slots import Slot
from slotrain.trainer.cpu.vectors import FLOAT_BYTES, add_floats, address_of, copy_floats
from slotrain.trainer.graph.graph import Backward, Op, Table
from slotrain.trainer.graph.kernel import Floats, Ints, Longs, Matrix, kernel
from slotrain.trainer.graph.plan import Plan, Value
from slotrain.trainer.graph.tensor import ModelError, Tensor, apply, current_trace

_MAX_WIDTH = 4096


def _bags(
    pooled: Matrix, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> Iterator[tuple[Floats, Longs, float]]:
    """For the twins: each pooled vector, the indices of its keys' rows, and their factor."""
    width = pooled.shape[1] // (len(fields) // 3)
    for row in range(len(pooled)):
        for number, (slot, table, mean) in enumerate(fields.reshape(-1, 3)):
            bag = places[offsets[row * slots + slot] : offsets[row * slots + slot + 1]]
            indices = starts[table] + bag[:, None] * width + np.arange(width)
            vector = pooled[row, number * width : (number + 1) * width]
            yield vector, indices, 1 / max(len(bag), 1) if mean else 1


def _pool_twin(
    out: Matrix, rows: Floats, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    for vector, indices, factor in _bags(out, starts, offsets, places, fields, slots):
        vector[:] = rows[indices].sum(axis=0) * factor


@kernel(_pool_twin)
def pool(
    out: Matrix, rows: Floats, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    """`fields` holds (slot, table, whether to average) for each vector of a row of `out`."""
    width = out.shape[1] // (len(fields) // 3)
    target = address_of(out)
    for row in range(len(out)):
        for field in range(0, len(fields), 3):
            first = offsets[row * slots + fields[field]]
            count = offsets[row * slots + fields[field] + 1] - first
            table = address_of(rows) + starts[fields[field + 1]] * FLOAT_BYTES
            if count == 1:
                copy_floats(target, table + places[first] * width * FLOAT_BYTES, width)
            else:
                for column in range(field // 3 * width, (field // 3 + 1) * width):
                    out[row, column] = 0
                factor = 1 / count if fields[field + 2] else 1.0
                for key in range(first, first + count):
                    add_floats(target, table + places[key] * width * FLOAT_BYTES, width, factor)
            target += width * FLOAT_BYTES


def _unpool_twin(
    rows: Floats, out: Matrix, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    for vector, indices, factor in _bags(out, starts, offsets, places, fields, slots):
        np.add.at(rows, indices, np.broadcast_to(vector * factor, indices.shape))


@kernel(_unpool_twin)
def unpool(
    rows: Floats, out: Matrix, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    """Add the gradient of `pool`'s output to the gradients of the rows."""
    width = out.shape[1] // (len(fields) // 3)
    source = address_of(out)
    for row in range(len(out)):
        for field in range(0, len(fields), 3):
            first = offsets[row * slots + fields[field]]
            count = offsets[row * slots + fields[field] + 1] - first
            table = address_of(rows) + starts[fields[field + 1]] * FLOAT_BYTES
            factor = 1 / count if fields[field + 2] else 1.0
            for key in range(first, first + count):
                add_floats(table + places[key] * width * FLOAT_BYTES, source, width, factor)
            source += width * FLOAT_BYTES


@dataclass(frozen=True)
class Lookup(Op):
    slots: tuple[str, ...]
    tables: tuple[int, ...]

    def emit(self, plan: Plan, out: Value, inputs: Sequence[Value]) -> Backward | None:
        if not self.slots:
            return None
        sparse = plan.layout.sparse
        numbers = {slot.name: number for number, slot in enumerate(sparse)}
        fields = plan.constant(
            item
            for name, table in zip(self.slots, self.tables, strict=True)
            for item in (numbers[name], table, sparse[numbers[name]].pool == "mean")
        )
        keys = plan.row_starts, plan.offsets, plan.places, fields, len(sparse)
        plan.call(pool, out.data, plan.rows, *keys)
        out.trained = True
        return lambda gradient: plan.call(unpool, plan.row_gradients, gradient, *keys)


def table_for(embedding: str, slot: Slot, width: int) -> int:
    """The number of the table that holds a slot's rows, which is added at its first use."""
    if type(width) is not int or not 0 < width <= _MAX_WIDTH:
        raise ModelError(f"the width of {embedding} must be from 1 to {_MAX_WIDTH}, not {width!r}")
    tables = current_trace().graph.tables
    wanted = Table(embedding, slot.table or slot.name, width)
    for number, table in enumerate(tables):
        if table.name == wanted.name:
            if table != wanted:
                raise ModelError(f"{table.name} already has the width {table.width}, not {width}")
            return number
    tables.append(wanted)
    return len(tables) - 1


def lookup(embedding: str, slots: Sequence[Slot], width: int) -> Tensor:
    tables = tuple(table_for(embedding, slot, width) for slot in slots)
    return apply(Lookup(tuple(slot.name for slot in slots), tables), [], (len(slots), width))
