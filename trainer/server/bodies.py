"""A request's bytes as JSON, within the limits, and the checks that both protocols share."""

import json
import zlib
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np
import orjson

from slotrain.errors import InputError, suggest
from slotrain.trainer.server.limits import (
    BODY_BYTES_MAX,
    NAMES_MAX,
    NESTING_MAX,
    ROWS_MAX,
    RefusalError,
)
from slotrain.trainer.server.skimming import skimmed

Kind = TypeVar("Kind")

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}


def check_size(size_bytes: int) -> None:
    if size_bytes > BODY_BYTES_MAX:
        raise RefusalError(413, f"a body may have {BODY_BYTES_MAX:,} bytes at most")


def check_rows(count: int) -> None:
    if count > ROWS_MAX:
        raise RefusalError(413, f"a request may have {ROWS_MAX:,} rows at most, not {count:,}")


def check_names(count: int) -> None:
    if count > NAMES_MAX:
        raise RefusalError(413, f"a request may have {NAMES_MAX:,} names at most, not {count:,}")


def unpacked(body: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise RefusalError(415, "the Content-Encoding may be gzip or deflate")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # It tells the two apart.
    try:
        check_size(len(body := stream.decompress(body, BODY_BYTES_MAX + 1)))
    except zlib.error as error:
        raise InputError(f"the body is not {encoding}: {error}") from None
    if not stream.eof or stream.unused_data:
        raise InputError(f"the body is not one whole {encoding} stream")
    return body


def object_in(text: bytes, keys: Collection[str]) -> dict[str, Any]:
    """Integers of up to 64 bits, signed or not, are exact. A key that is null is left out.

    Under `columns`, a list of integers may come as an array.
    """
    depth, shortened, lists = skimmed(text)
    if depth > NESTING_MAX:
        raise InputError(f"lists and objects may be nested {NESTING_MAX} deep at most")
    try:
        content = orjson.loads(shortened)
    except orjson.JSONDecodeError:
        try:  # Python's clients write a missing number as NaN, which only its own parser takes.
            content, lists = json.loads(text.decode("utf-8-sig")), None
            if b"\\u" in text:  # It also takes half of a surrogate pair, which is no character.
                json.dumps(content, ensure_ascii=False).encode()
        except ValueError as error:
            raise InputError(f"the body is not JSON: {error}") from None
    fields = fields_of(content, keys, "the body")
    for key, inner in fields.items():
        for name, value in inner.items() if type(inner) is dict else ():
            if lists and type(value) is list and len(value) == 1 and type(value[0]) is int:
                inner[name] = lists[value[0]] if key == "columns" else lists[value[0]].tolist()
    return fields


def fields_of(content: Any, keys: Collection[str], place: str) -> dict[str, Any]:
    for key in expect(content, dict, place):
        if key not in keys:
            shown = key[:100]
            raise InputError(f"{place} has the unknown key {shown!r}; {suggest(shown, keys)}")
    return {key: value for key, value in content.items() if value is not None}


def expect(value: Any, kind: type[Kind], place: str) -> Kind:
    if type(value) is not kind:
        wanted, found = _KINDS.get(kind, "a whole number"), _KINDS.get(type(value), "a number")
        raise InputError(f"{place} should be {wanted}, not {found}")
    return value


def dumped(content: Any) -> bytes:
    """orjson hands an array that is not contiguous to its second argument."""
    return orjson.dumps(content, np.ascontiguousarray, orjson.OPT_SERIALIZE_NUMPY)
