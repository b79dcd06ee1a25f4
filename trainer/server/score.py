"""`POST /score`: rows or columns of raw values in JSON, and their scores."""

import contextlib
from typing import Any

import numpy as np

from slotrain.errors import InputError
from slotrain.trainer.server.bodies import check_names, check_rows, dumped, expect, object_in
from slotrain.trainer.server.model import ServedModel

_KEYS = "context", "rows", "columns", "fetch"


def answer(model: ServedModel, body: bytes) -> tuple[int, bytes]:
    """The number of rows, and the reply."""
    request = object_in(body, _KEYS)
    if ("rows" in request) == ("columns" in request):
        raise InputError("the body needs either rows or columns")
    context, fetch = expect(request.get("context", {}), dict, "context"), request.get("fetch")
    if fetch is not None:
        fetch = tuple(expect(name, str, "a name in fetch") for name in expect(fetch, list, "fetch"))
    check_names(len(context))
    if "rows" in request:
        check_rows(count := len(rows := expect(request["rows"], list, "rows")))
        with contextlib.suppress(TypeError):  # The predictor names a row that is no object.
            check_names(max(map(dict.__len__, rows), default=0))
    else:
        check_rows(count := _length(columns := expect(request["columns"], dict, "columns")))
        rows = model.rows_of(columns, count, fetch)
    results = model.results(rows, context, fetch)
    if fetch is not None:
        return count, dumped({"fetched": results, "steps": model.steps})
    reply = {"scores": results, "steps": model.steps}
    return count, dumped(reply | {"outputs": model.outputs} if results.ndim > 1 else reply)


def _length(columns: dict[str, Any]) -> int:
    if not columns:
        raise InputError("columns is empty; to score the context alone, give rows: [{}]")
    check_names(len(columns))
    first, lengths = next(iter(columns)), {}
    for name, values in columns.items():
        if not isinstance(values, np.ndarray):
            expect(values, list, f"the column {name}")
        lengths[name] = len(values)
        if lengths[name] != lengths[first]:
            short, long = sorted([first, name], key=lengths.__getitem__)
            raise InputError(
                f"row {lengths[short]}, slot {short}: its column has {lengths[short]:,} values,"
                f" but {long} has {lengths[long]:,}"
            )
    return lengths[first]
