"""A plan's matrix products, as calls of cuBLASLt on padded matrices.

A captured product has a fixed shape, and tensor cores want rows of whole 16 bytes. So each factor
is copied into zeros of such a shape, in bf16 if the plan asks for it. An activation that only
products read is made in that form, and never exists in the plan's own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrain._native.cuda.device import Device
from slotrain._native.cuda.program import Array, Launch, Product
from slotrain.trainer.graph.calls import Buffer, Call, Calls
from slotrain.trainer.ops.fc import A_TRANSPOSED, B_TRANSPOSED, RELU

_PRODUCTS = "matmul", "matmul_bf16"
#: By kernel, the arguments that it can take in their padded form.
_TAKES_PADDED = dict.fromkeys(_PRODUCTS, (0, 1, 2)) | {"bias_gradient": (2,)}
_BF16 = np.uint16
_LINE = 8


def padded_rows(rows: int) -> int:
    """Eight sizes between two powers of two, so that few graphs serve all batches."""
    unit = max(16, 1 << rows.bit_length() >> 4)
    return -(-max(rows, 1) // unit) * unit


def _whole(count: int) -> int:
    return -(-max(count, 1) // _LINE) * _LINE


class _Form(NamedTuple):
    """A buffer's memory, shape and padded type. Its views have no identity that lasts."""

    root: Buffer
    offset: int
    rows: int
    columns: int
    bf16: bool


class Products:
    """Give it every call of a plan, in their order."""

    def __init__(
        self, device: Device, calls: Calls, on_device: Callable[[Buffer], Array], parts: Array
    ) -> None:
        self._device, self._on_device, self._parts = device, on_device, parts
        self._bf16 = any(call.kernel.name == "matmul_bf16" for call in calls.calls)
        #: By root: the outputs that exist only in their padded form.
        self._inner = _inner_outputs(calls)
        self._padded: dict[_Form, Array] = {}
        #: Those that hold their buffer's values, at this point of the plan.
        self._current: set[_Form] = set()
        #: Each with its rows for one row of the batch.
        self._per_row: dict[Array, int] = {}

    def set_rows(self, rows: int) -> None:
        for array, lines in self._per_row.items():
            array.resize(padded_rows(rows) * lines, array.columns)

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any] | None:
        """A buffer's values in a batch of so many rows, if only its padded form has them."""
        if (out := self._inner.get(buffer.root)) is None:
            return None
        values = self._array(out, self._bf16).read(rows * out.rows)[:, : out.columns]
        floats = (values.astype(np.uint32) << 16).view(np.float32) if self._bf16 else values
        return floats.reshape(rows * buffer.rows, buffer.columns)

    def lower(self, call: Call) -> list[Launch | Product] | None:
        """None for a call that has no part in a product."""
        name = call.kernel.name
        if name in _PRODUCTS:
            return self._product(*call.arguments)
        if name == "bias_gradient":
            return self._bias_gradient(*call.arguments)
        self._outdate(*call.buffers)
        return self._stacks(*call.arguments) if name == "batched_matmul" else None

    def _product(self, *arguments: Any) -> list[Launch | Product]:
        out, a, b, bias, _, flags = arguments
        launches: list[Launch | Product] = []
        is_inner = out.root in self._inner
        out_bf16 = self._bf16 and is_inner
        factors = [self._filled(one, self._bf16, launches) for one in (a, b)]
        if bias.columns:
            factors.append(self._filled(bias, out_bf16, launches))
        fits = out.columns == _whole(out.columns) and (out.per_row or out.rows == _whole(out.rows))
        target = self._overhanging(out) if fits and not is_inner else self._array(out, out_bf16)
        launches.append(Product((target, *factors), *_turns(flags), bool(flags & RELU)))
        if not fits and not is_inner:
            unpadding = self._on_device(out), 0, target, 0, out.columns
            launches.append(Launch("copy_columns", unpadding))
        self._outdate(out)
        return launches

    def _stacks(self, *arguments: Any) -> list[Launch | Product]:
        """Each row has matrices of its own, so what lies past the batch's end does no harm."""
        out, a, b, _, rows, depth, flags = arguments
        turn_a, turn_b = _turns(flags)
        heights = rows, depth if turn_a else rows, out.columns if turn_b else depth
        return [Product(tuple(map(self._overhanging, (out, a, b))), turn_a, turn_b, False, heights)]

    def _bias_gradient(self, *arguments: Any) -> list[Launch | Product]:
        bias, gradient, out, relu = arguments
        there, padded = self._on_device, self._array(gradient, self._bf16)
        is_inner = out.root in self._inner
        mask = self._array(out, self._bf16) if is_inner else there(out)
        self._outdate(gradient)
        self._current.add(_form(gradient, self._bf16))
        given = there(gradient), mask, self._bf16 and is_inner, relu
        return [
            Launch("bias_gradient", (self._parts, padded, self._bf16, *given)),
            Launch("join_bias_gradient", (there(bias), self._parts, padded)),
        ]

    def _filled(self, buffer: Buffer, bf16: bool, launches: list[Launch | Product]) -> Array:
        array, form = self._array(buffer, bf16), _form(buffer, bf16)
        if buffer.root not in self._inner and form not in self._current:
            launches.append(Launch("pad", (array, bf16, self._on_device(buffer))))
            self._current.add(form)
        return array

    def _array(self, buffer: Buffer, bf16: bool) -> Array:
        if (form := _form(buffer, bf16)) not in self._padded:
            array = self._padded[form] = Array(self._device, _BF16 if bf16 else np.float32)
            self._shape(array, buffer, _whole(buffer.rows), _whole(buffer.columns))
        return self._padded[form]

    def _overhanging(self, buffer: Buffer) -> Array:
        """The buffer's own memory, which has room for a padded batch."""
        array = Array(self._device, np.float32, self._on_device(buffer))
        return self._shape(array, buffer, buffer.rows, buffer.columns)

    def _shape(self, array: Array, buffer: Buffer, fixed_rows: int, columns: int) -> Array:
        if buffer.per_row:
            self._per_row[array] = buffer.rows
        return array.resize(0 if buffer.per_row else fixed_rows, columns)

    def _outdate(self, *buffers: Buffer) -> None:
        """A call may have written to these."""
        places = {(buffer.root, buffer.offset) for buffer in buffers}
        self._current = {form for form in self._current if form[:2] not in places}


def _form(buffer: Buffer, bf16: bool) -> _Form:
    return _Form(buffer.root, buffer.offset, buffer.rows, buffer.columns, bf16)


def _turns(flags: int) -> tuple[bool, bool]:
    return bool(flags & A_TRANSPOSED), bool(flags & B_TRANSPOSED)


def _inner_outputs(calls: Calls) -> dict[Buffer, Buffer]:
    outputs = (call.buffers[0] for call in calls.calls if call.kernel.name in _PRODUCTS)
    inner = {out.root: out for out in outputs if out.per_row}
    for result in calls.results:
        inner.pop(result.root, None)
    for call in calls.calls:
        places = _TAKES_PADDED.get(call.kernel.name, ())
        for place, buffer in enumerate(call.buffers):
            out = inner.get(buffer.root)
            if out and (place not in places or buffer.columns != out.columns):
                del inner[buffer.root]
    return inner
