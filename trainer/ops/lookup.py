"""The lookup: each slot's keys become the sum, the mean or the sequence of their rows.

A weighted key's row is first multiplied by its weight.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from slotrain._native import address_of, inline, prefetch
from slotrain._native.memory import float32s, uint32s
from slotrain._native.vector import SPAN
from slotrain.dataset.batch import VALUES_MAX
from slotrain.dataset.slots import Slot
from slotrain.trainer.cpu.floats import add_floats, clear_floats, copy_floats
from slotrain.trainer.cpu.vectors import FLOAT_BYTES
from slotrain.trainer.graph.calls import Backward, Draft, Value
from slotrain.trainer.graph.graph import Op, Table
from slotrain.trainer.graph.kernel import Floats, Ints, Longs, Matrix, kernel
from slotrain.trainer.ops.tensor import ModelError, Tensor, apply, current_trace

_MAX_WIDTH = 4096
#: A field tells how one vector of a row is made: of which slot and table, whether by the mean,
#: from how many keys (0 for all, negative for the last ones), and from which of them (-1 for all).
_SLOT, _TABLE, _MEAN, _LIMIT, _POSITION, _FIELD = range(6)
#: Kernels take one field at a time, through as many rows as stay in the first-level cache.
_TILE_ROWS = 16


def _bags(
    pooled: Matrix,
    starts: Longs,
    offsets: Ints,
    places: Ints,
    fields: Ints,
    slots: int,
    weights: Floats | None = None,
) -> Iterator[tuple[Floats, Longs, Any]]:
    """For the twins: each pooled vector, the indices of its keys' rows, and their factors."""
    width = pooled.shape[1] // (len(fields) // _FIELD)
    for row in range(len(pooled)):
        for number, (slot, table, mean, limit, at) in enumerate(fields.reshape(-1, _FIELD)):
            bag = np.arange(offsets[row * slots + slot], offsets[row * slots + slot + 1])
            bag = bag[:limit] if limit > 0 else bag[limit:]
            bag = bag if at < 0 else bag[at : at + 1]
            indices = starts[table] + places[bag, None] * width + np.arange(width)
            vector = pooled[row, number * width : (number + 1) * width]
            factors = np.ones((len(bag), 1)) if weights is None else weights[bag, None]
            yield vector, indices, factors / (len(bag) if mean else 1)


@inline
def _keys_of(offset: int, limit: int, position: int) -> tuple[int, int]:
    """The first key and the number of keys that a field takes, by its offset's address."""
    first = int(np.int64(uint32s(offset)[0]))
    count = int(np.int64(uint32s(offset)[1])) - first
    if limit:
        kept = min(count, abs(limit))
        first, count = first + (count - kept if limit < 0 else 0), kept
        if position >= 0:
            first, count = first + position, int(position < count)
    return first, count


@inline
def _weight(weights: int, key: int) -> np.float32:
    return np.float32(float32s(weights)[key] if weights else 1)


@inline
def _move(
    out: Matrix,
    rows: Floats,
    starts: Longs,
    offsets: Ints,
    places: Ints,
    fields: Ints,
    slots: int,
    weights: int,
    back: bool,
) -> None:
    """Pool the rows into `out`, or with `back` add each of its vectors to the rows behind it.

    `weights` is their address. Where it is a constant 0, LLVM removes all that concerns them.
    """
    width = out.shape[1] // (len(fields) // _FIELD)
    vector_bytes, place_of = width * FLOAT_BYTES, uint32s(address_of(places))
    for top in range(0, len(out), _TILE_ROWS):
        for number in range(len(fields) // _FIELD):
            field = fields[number * _FIELD :]
            table = address_of(rows) + starts[field[_TABLE]] * FLOAT_BYTES
            mean, limit, position = field[_MEAN], field[_LIMIT], field[_POSITION]
            vector = address_of(out) + top * out.strides[0] + number * vector_bytes
            offset = address_of(offsets) + 4 * (top * slots + field[_SLOT])
            left = min(_TILE_ROWS, len(out) - top)
            # The usual case, in a third of the instructions.
            while left and width == SPAN and not limit and _keys_of(offset, 0, 0)[1] == 1:
                prefetch(vector + _TILE_ROWS * out.strides[0])
                first = _keys_of(offset, 0, 0)[0]
                row = table + place_of[first] * SPAN * FLOAT_BYTES
                if back:
                    add_floats(row, vector, SPAN, _weight(weights, first))
                elif weights:
                    clear_floats(vector, SPAN)
                    add_floats(vector, row, SPAN, _weight(weights, first))
                else:
                    copy_floats(vector, row, SPAN)
                vector, offset, left = vector + out.strides[0], offset + 4 * slots, left - 1
            for _ in range(left):
                prefetch(vector + _TILE_ROWS * out.strides[0])
                first, count = _keys_of(offset, limit, position)
                if count == 1 and not back and not weights:
                    copy_floats(vector, table + place_of[first] * vector_bytes, width)
                elif count == 1 and not weights:
                    add_floats(table + place_of[first] * vector_bytes, vector, width, np.float32(1))
                else:
                    clear_floats(vector, 0 if back else width)
                    factor = np.float32(1 / count if mean else 1)
                    for key in range(first, first + count):
                        row = table + place_of[key] * vector_bytes
                        scale = factor * _weight(weights, key)
                        add_floats(row if back else vector, vector if back else row, width, scale)
                vector, offset = vector + out.strides[0], offset + 4 * slots


def _pool_twin(out: Matrix, rows: Floats, *keys: Any) -> None:
    for vector, indices, factors in _bags(out, *keys):
        vector[:] = (rows[indices] * factors).sum(axis=0)


@kernel(_pool_twin)
def pool(
    out: Matrix, rows: Floats, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    _move(out, rows, starts, offsets, places, fields, slots, 0, False)


@kernel(_pool_twin)
def pool_weighted(
    out: Matrix,
    rows: Floats,
    starts: Longs,
    offsets: Ints,
    places: Ints,
    fields: Ints,
    slots: int,
    weights: Floats,
) -> None:
    _move(out, rows, starts, offsets, places, fields, slots, address_of(weights), False)


def _unpool_twin(rows: Floats, out: Matrix, *keys: Any) -> None:
    for vector, indices, factors in _bags(out, *keys):
        np.add.at(rows, indices, vector * factors)


@kernel(_unpool_twin)
def unpool(
    rows: Floats, out: Matrix, starts: Longs, offsets: Ints, places: Ints, fields: Ints, slots: int
) -> None:
    """Add the gradient of `pool`'s output to the gradients of the rows."""
    _move(out, rows, starts, offsets, places, fields, slots, 0, True)


@kernel(_unpool_twin)
def unpool_weighted(
    rows: Floats,
    out: Matrix,
    starts: Longs,
    offsets: Ints,
    places: Ints,
    fields: Ints,
    slots: int,
    weights: Floats,
) -> None:
    _move(out, rows, starts, offsets, places, fields, slots, address_of(weights), True)


def _mark_twin(out: Matrix, offsets: Ints, slot: int, slots: int) -> None:
    out[:] = np.arange(out.shape[1]) < np.diff(offsets)[slot::slots][: len(out), None]


@kernel(_mark_twin)
def mark_keys(out: Matrix, offsets: Ints, slot: int, slots: int) -> None:
    for row in range(len(out)):
        count = offsets[row * slots + slot + 1] - offsets[row * slots + slot]
        for position in range(out.shape[1]):
            out[row, position] = position < count


def _weights_twin(out: Matrix, offsets: Ints, slot: int, slots: int, *rest: Any) -> None:
    limit, weights = rest
    for row, line in enumerate(out):
        own = weights[offsets[row * slots + slot] : offsets[row * slots + slot + 1]]
        own = own[:limit] if limit > 0 else own[limit:]
        line[:] = np.pad(own, (0, len(line) - len(own)))


@kernel(_weights_twin)
def mark_weights(
    out: Matrix, offsets: Ints, slot: int, slots: int, limit: int, weights: Floats
) -> None:
    for row in range(len(out)):
        first, count = _keys_of(address_of(offsets) + 4 * (row * slots + slot), limit, -1)
        for position in range(out.shape[1]):
            out[row, position] = weights[first + position] if position < count else 0


def _limit(slot: Slot) -> int:
    return min(slot.max_len or 0, VALUES_MAX) * (1 if slot.keep == "first" else -1)


@dataclass(frozen=True)
class SequenceMask(Op):
    slot: str
    #: Whether a key is marked by its weight, and not by 1.
    weighted: bool = False

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> None:
        layout = plan.layout
        keys = out.data, plan.offsets, layout.places[self.slot], len(layout.sparse)
        if self.weighted:
            plan.call(mark_weights, *keys, _limit(layout.by_name[self.slot]), plan.key_weights)
        else:
            plan.call(mark_keys, *keys)


@dataclass(frozen=True)
class Lookup(Op):
    slots: tuple[str, ...]
    tables: tuple[int, ...]
    #: Whether the keys of the one slot each give a vector.
    sequence: bool = False

    def emit(self, plan: Draft, out: Value, inputs: Sequence[Value]) -> Backward | None:
        if not self.slots:
            return None
        sparse, numbers = plan.layout.sparse, plan.layout.places
        fields: list[int] = []
        for name, table in zip(self.slots, self.tables, strict=True):
            slot = sparse[numbers[name]]
            limit = _limit(slot)
            for position in range(abs(limit)) if self.sequence else [-1]:
                fields += numbers[name], table, slot.pool == "mean", limit, position
        keys = plan.row_starts, plan.offsets, plan.places, plan.constant(fields), len(sparse)
        weights = [] if plan.layout.weighted.isdisjoint(self.slots) else [plan.key_weights]
        forward, backward = (pool_weighted, unpool_weighted) if weights else (pool, unpool)
        plan.call(forward, out.data, plan.rows, *keys, *weights)
        out.trained = True
        return lambda gradient: plan.call(backward, plan.row_gradients, gradient, *keys, *weights)


def table_for(embedding: str, slot: Slot, width: int) -> int:
    """The number of the table that holds a slot's rows, which is added at its first use."""
    if not isinstance(width, Integral) or not 0 < width <= _MAX_WIDTH:
        raise ModelError(f"the width of {embedding} must be from 1 to {_MAX_WIDTH}, not {width!r}")
    trace, wanted = current_trace(), Table(embedding, slot.table or slot.name, int(width))
    tables = trace.graph.tables
    number = trace.tables.setdefault(wanted.name, len(tables))
    if number == len(tables):
        tables.append(wanted)
    elif (table := tables[number]) != wanted:
        raise ModelError(f"{table.name} already has the width {table.width}, not {width}")
    return number


def lookup(embedding: str, slots: Sequence[Slot], width: int) -> Tensor:
    tables = tuple(table_for(embedding, slot, width) for slot in slots)
    return apply(Lookup(tuple(slot.name for slot in slots), tables), [], (len(slots), width))


class History(NamedTuple):
    """A slot's keys in their order, followed by zeros up to its `max_len`."""

    #: [rows, max_len, width]
    vectors: Tensor
    #: [rows, max_len]: 1 where there is a key.
    mask: Tensor


def sequence(embedding: str, slot: Slot, width: int) -> History:
    if slot.max_len is None:
        raise ModelError(f"the slot {slot.name} needs a max_len to be read as a sequence")
    op = Lookup((slot.name,), (table_for(embedding, slot, width),), sequence=True)
    vectors = apply(op, [], (slot.max_len, width))
    return History(vectors, apply(SequenceMask(slot.name), [], (slot.max_len,)))
