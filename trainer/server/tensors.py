"""The Open Inference Protocol's input tensors as Arrow columns."""

import bisect
import contextlib
import itertools
import math
import reprlib
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from slotrain.dataset.formats.arrays import from_numpy, in_lists
from slotrain.errors import InputError, suggest
from slotrain.trainer.server.bodies import check_names, check_rows, expect, fields_of
from slotrain.trainer.server.elements import elements_in
from slotrain.trainer.server.limits import BODY_BYTES_MAX

#: After an input's name, it names the tensor that cuts its values into rows.
LENGTHS = ":lengths"

_INTEGERS = {f"{u}INT{n}": f"{u}int{n}".lower() for u in ("", "U") for n in (8, 16, 32, 64)}
_FLOATS = {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TYPES = {"BOOL": "bool", **_INTEGERS, **_FLOATS, "BYTES": "binary"}
#: From here on, each float stands for several integers.
_EXACT_BITS = {"FP16": 11, "FP32": 24}
_INPUT_KEYS = "name", "shape", "datatype", "data", "parameters"


class _Tensor(NamedTuple):
    shape: list[int]
    #: Flat.
    values: Any
    datatype: str


def columns_of(
    inputs: list[Any], binary: memoryview, takes_keys: Callable[[str], bool]
) -> dict[str, Any]:
    """`binary` has the bytes of those inputs that have no `data`, in their order."""
    check_names(len(inputs))
    tensors: dict[str, _Tensor] = {}
    for number, given in enumerate(inputs):
        given = fields_of(given, _INPUT_KEYS, f"input {number}")
        name = expect(given.get("name"), str, f"the name of input {number}")
        if name in tensors:
            raise InputError(f"there are two inputs named {name}")
        try:
            tensors[name], binary = _tensor(given, binary)
        except InputError as error:
            raise InputError(f"input {name}: {error}") from None
    if len(binary):
        raise InputError(f"the body's last {len(binary):,} bytes belong to no input")
    for name in tensors:
        if name.endswith(LENGTHS) and name.removesuffix(LENGTHS) not in tensors:
            raise InputError(f"input {name}: there is no input {name.removesuffix(LENGTHS)}")
    columns = {
        name: _column(name, tensor, tensors.get(name + LENGTHS))
        for name, tensor in tensors.items()
        if not name.endswith(LENGTHS)
    }
    for name, column in columns.items():
        if tensors[name].datatype in _EXACT_BITS and takes_keys(name):
            _refuse_rounded_keys(name, tensors[name], column)
    return columns


def _refuse_rounded_keys(name: str, tensor: _Tensor, column: Any) -> None:
    values, bits = tensor.values.to_numpy(zero_copy_only=False), _EXACT_BITS[tensor.datatype]
    for at in np.flatnonzero(np.abs(values) >= 2**bits)[:1]:
        row = at if column is tensor.values else column.value_parent_indices()[at].as_py()
        raise InputError(
            f"input {name}: row {row}: {tensor.datatype} rounds keys from 2^{bits} on, such as"
            f" {values[at]:.0f}; give them as integers or BYTES"
        )


def _tensor(given: dict[str, Any], binary: memoryview) -> tuple[_Tensor, memoryview]:
    """With what is left of the bytes."""
    shape, datatype = expect(given.get("shape"), list, "its shape"), given.get("datatype")
    if not all(type(size) is int and 0 <= size <= BODY_BYTES_MAX for size in shape):
        raise InputError(f"its shape should hold whole numbers from 0 to {BODY_BYTES_MAX:,}")
    if len(shape) > 8:
        raise InputError("its shape may have 8 dimensions at most")
    if expect(datatype, str, "its datatype") not in _TYPES:
        raise InputError(f"there is no datatype {datatype}; {suggest(str(datatype), _TYPES)}")
    size = expect(given.get("parameters", {}), dict, "its parameters").get("binary_data_size")
    if (size is None) == ("data" not in given):
        raise InputError("it needs either data or the parameter binary_data_size")
    if size is None:
        values = _of_json(expect(given["data"], list, "its data"), str(datatype), shape)
    elif 0 <= expect(size, int, "binary_data_size") <= len(binary):
        values, binary = _of_bytes(binary[:size], str(datatype)), binary[size:]
    else:
        raise InputError(f"binary_data_size is {size}, but {len(binary):,} bytes are left for it")
    if len(values) != math.prod(shape):
        raise InputError(f"it has {len(values):,} values, which do not fit the shape {shape}")
    return _Tensor(shape, values, str(datatype)), binary


def _of_json(data: list[Any], datatype: str, shape: list[int]) -> Any:
    for size in shape[1:]:
        if set(map(type, data)) == {list} and set(map(len, data)) == {size}:
            data = list(itertools.chain.from_iterable(data))
    if datatype in _FLOATS:  # In full, since a narrow float would round a key into another.
        kind, fitting = pa.float64(), {float, int}
    else:
        kind = pa.type_for_alias(_TYPES[datatype])
        fitting = {{"BOOL": bool, "BYTES": str}.get(datatype, int)}

    def array_of(values: list[Any]) -> Any:
        # Arrow would cut 1.5 to 1, and take true for a number.
        if set(map(type, values)) <= {*fitting, NoneType}:
            with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
                return pa.array(values, kind)
        return None

    if (array := array_of(data)) is not None:
        return array
    at = bisect.bisect(range(len(data)), False, key=lambda at: array_of(data[: at + 1]) is None)
    row = at // max(math.prod(shape[1:]), 1)
    raise InputError(f"row {row}: {reprlib.repr(data[at])} is no {datatype} in the shape {shape}")


def _of_bytes(content: memoryview, datatype: str) -> Any:
    if datatype == "BYTES":
        return elements_in(content)
    dtype = np.dtype("uint8" if datatype == "BOOL" else _TYPES[datatype])
    if len(content) % dtype.itemsize:
        raise InputError(f"its {len(content):,} bytes are no whole number of {datatype}")
    # The copy is aligned.
    numbers = from_numpy(np.frombuffer(content, dtype).copy(), dtype.type)
    return numbers.cast(pa.bool_()) if datatype == "BOOL" else numbers


def _column(name: str, tensor: _Tensor, lengths: _Tensor | None) -> Any:
    shape, values, _ = tensor
    if lengths is None:
        rows, width = shape[0] if shape else 1, math.prod(shape[1:])
        check_rows(rows)
        return values if width == 1 or not rows else in_lists(values, np.arange(rows + 1) * width)
    counts, place = lengths.values, f"input {name}{LENGTHS}"
    check_rows(len(counts))
    if not pa.types.is_integer(counts.type) or counts.null_count:
        raise InputError(f"{place}: it should hold whole numbers")
    counts = counts.to_numpy()
    if ((counts < 0) | (counts > len(values))).any() or counts.sum() != len(values):
        raise InputError(f"{place}: they should add up to the {len(values):,} values of {name}")
    return in_lists(values, np.concatenate([[0], counts.cumsum(dtype=np.int64)]))
