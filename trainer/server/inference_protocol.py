"""`/v2`: the Open Inference Protocol, with Triton's extension for binary tensors."""

from typing import Any

import pyarrow as pa

import slotrain
from slotrain.dataset.slots import Slot
from slotrain.errors import InputError
from slotrain.trainer.server.bodies import dumped, expect, fields_of, object_in
from slotrain.trainer.server.model import ServedModel
from slotrain.trainer.server.tensors import columns_of

#: Where tensors' bytes follow the JSON, it has the JSON's length.
LENGTH_HEADER = "inference-header-content-length"

_KEYS = "id", "inputs", "outputs", "parameters"


def server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data"]
    return {"name": "slotrain", "version": slotrain.__version__, "extensions": extensions}


def model_metadata(model: ServedModel, name: str) -> dict[str, Any]:
    outputs: list[tuple[str, str, tuple[int, ...]]] = [(own, "FP64", ()) for own in model.outputs]
    outputs += [(own, "FP32", shape) for own, shape in model.tensors.items()]
    return {
        "name": name,
        "versions": [str(model.steps)],
        "platform": "slotrain",
        "inputs": [_input_metadata(own, model.slots[own]) for own in model.inputs],
        "outputs": [{"name": n, "datatype": d, "shape": [-1, *shape]} for n, d, shape in outputs],
    }


def _input_metadata(name: str, slots: list[Slot]) -> dict[str, Any]:
    """Any datatype is taken. This one holds all that the slots can read."""
    are_numbers = all(not slot.holds_keys or slot.transform == "bucketize" for slot in slots)
    shape = [-1, slots[0].width] if slots[0].width > 1 else [-1]
    return {"name": name, "datatype": "FP32" if are_numbers else "BYTES", "shape": shape}


def answer(
    model: ServedModel, name: str, body: bytes, json_length: str | None
) -> tuple[int, bytes, list[bytes]]:
    """The number of rows, the reply's JSON, and the tensors that follow it."""
    end = len(body) if json_length is None else _length(json_length, len(body))
    request = object_in(body[:end], _KEYS)
    inputs = expect(request.get("inputs"), list, "inputs")
    columns = columns_of(inputs, memoryview(body)[end:], model.takes_keys)
    rows, context = _rows_and_context(columns)
    wanted = _wanted(request, model.outputs)
    reply = {"model_name": name, "model_version": str(model.steps)}
    if "id" in request:
        reply["id"] = expect(request["id"], str, "id")
    results, outputs, binary = model.named_results(rows, context, list(wanted)), [], []
    for own, is_binary in wanted.items():
        values = results[own]
        output: dict[str, Any] = {
            "name": own,
            "datatype": f"FP{8 * values.itemsize}",
            "shape": values.shape,
        }
        if is_binary:
            binary.append(values.tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": values.nbytes}})
        else:
            outputs.append(output | {"data": values.reshape(-1)})
    return rows.num_rows, dumped(reply | {"outputs": outputs}), binary


def _length(text: str, size_bytes: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= size_bytes):
        raise InputError(f"{LENGTH_HEADER} should be from 0 to the body's {size_bytes:,} bytes")
    return int(text)


def _rows_and_context(columns: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An input of one row is context, unless all are."""
    if not columns:
        raise InputError("inputs is empty")
    rows = {name: column for name, column in columns.items() if len(column) != 1} or columns
    first = next(iter(rows))
    for name, column in rows.items():
        if len(column) != len(rows[first]):
            raise InputError(
                f"input {name} has {len(column):,} rows, but {first} has {len(rows[first]):,};"
                " each needs the same number, or 1 to hold for all"
            )
    context = {name: column[0].as_py() for name, column in columns.items() if name not in rows}
    return pa.RecordBatch.from_pydict(rows), context


def _wanted(request: dict[str, Any], scores: list[str]) -> dict[str, bool]:
    """The outputs' names, and whether each is to be binary."""
    parameters = expect(request.get("parameters", {}), dict, "parameters")
    by_default = expect(parameters.get("binary_data_output", False), bool, "binary_data_output")
    wanted = {}
    for number, given in enumerate(expect(request.get("outputs", []), list, "outputs")):
        given = fields_of(given, ("name", "parameters"), place := f"output {number}")
        own = fields_of(given.get("parameters", {}), ["binary_data"], f"the parameters of {place}")
        name = expect(given.get("name"), str, f"the name of {place}")
        wanted[name] = expect(own.get("binary_data", by_default), bool, "binary_data")
    return wanted or dict.fromkeys(scores, by_default)
