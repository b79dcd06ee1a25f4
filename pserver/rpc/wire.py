"""What the gRPC server and client share: limits, options, and arrays as bytes."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from slotrain.errors import InputError
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.faults import BadRequestError
from slotrain.pserver.store import Keys
from slotrain.pserver.table.disk import DiskStats
from slotrain.pserver.table.partition import StoreStats
from slotrain.pserver.table.records import Records, TableStats

SERVICE = messages.DESCRIPTOR.services_by_name["ParameterServer"]
MESSAGE_BYTES_MAX = 32 << 20
#: Of a request or a reply that travels in pieces.
CALL_BYTES_MAX = 1 << 30
PIECE_BYTES = 4 << 20
#: gRPC drops a status whose text, escaped to three bytes for each of its own, passes 8 kB.
DETAILS_BYTES_MAX = 2000
STORE_HEADER = "slotrain-store"

#: A peer that answers no ping for so long is lost. gRPC answers them with no need for the GIL.
PING_EVERY_MS, PING_TIMEOUT_MS = 10_000, 20_000

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

#: Protobuf's wire types.
_LENGTH_DELIMITED, _FIXED_BYTES = 2, {1: 8, 5: 4}

#: Bytes, or a contiguous array.
Part = Any


def parsed(kind_name: str, content: bytes) -> Any:
    """An exchange's messages are only viewed."""
    kind = getattr(messages, kind_name)
    return Viewed(kind, content) if kind_name.startswith("Exchange") else kind.FromString(content)


def shared_options() -> list[tuple[str, Any]]:
    return [
        ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
        ("grpc.keepalive_time_ms", PING_EVERY_MS),
        ("grpc.keepalive_timeout_ms", PING_TIMEOUT_MS),
        ("grpc.http2.ping_timeout_ms", PING_TIMEOUT_MS),
        ("grpc.http2.max_pings_without_data", 0),
    ]


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from handing each message's pages back: faults would take half of a call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def read_pem(path: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        # Not the path: a key that was pasted in its place must stay out of logs.
        shown = "a path with PEM text in it" if "-----" in path else path
        raise InputError(f"TLS: cannot read {shown}: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise InputError(f"TLS: {path} is not a PEM file")
    return content


def clipped(text: str) -> str:
    return text.encode(errors="replace")[:DETAILS_BYTES_MAX].decode(errors="ignore")


def pieces(content: bytes, method: str = "") -> Iterator[bytes]:
    for start in range(0, len(content) or 1, PIECE_BYTES):
        piece = messages.Piece(method=method, content=content[start : start + PIECE_BYTES])
        yield piece.SerializeToString()


def array(content: Part, dtype: type[np.generic], name: str, size: int = -1) -> NDArray[Any]:
    """A read-only view of a field that has `size` numbers, or else any whole number of them."""
    item_bytes = np.dtype(dtype).itemsize
    if len(content) % item_bytes or size not in (-1, len(content) // item_bytes):
        wanted = f"a multiple of {item_bytes}" if size < 0 else size * item_bytes
        raise BadRequestError(f"{name} has {len(content)} bytes, not {wanted}")
    return np.frombuffer(content, dtype)


class Viewed:
    """A message whose arrays stay in the bytes that came, where protobuf would copy them twice."""

    def __init__(self, kind: Any, content: Part) -> None:
        self._fields, view = kind.DESCRIPTOR.fields_by_name, memoryview(content)
        self._long: dict[int, list[memoryview]] = {}
        numbers, at = [], 0
        while at < len(view):
            tag, end = _varint(view, at)
            if tag & 7 == _LENGTH_DELIMITED:
                size, start = _varint(view, end)
                self._long.setdefault(tag >> 3, []).append(view[start : (end := start + size)])
            else:
                size = _FIXED_BYTES.get(tag & 7, 0)
                end = end + size if size else _varint(view, end)[1]
                numbers.append(view[at:end])
            at = end
        if at > len(view):
            raise DecodeError
        #: Has the fields that are numbers.
        self.head = kind.FromString(b"".join(numbers))

    def has(self, name: str) -> bool:
        return self._fields[name].number in self._long

    def all(self, name: str) -> list[memoryview]:
        return self._long.get(self._fields[name].number, [])

    def array(self, name: str, dtype: type[np.generic], size: int = -1) -> NDArray[Any]:
        return array([b"", *self.all(name)][-1], dtype, name, size)

    def message(self, name: str, kind: Any) -> "Viewed":
        parts = self.all(name)
        return Viewed(kind, parts[0] if len(parts) == 1 else b"".join(parts))


def _varint(view: memoryview, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for place, byte in enumerate(view[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError


def field(number: int, *content: Part) -> list[Part]:
    """A field of bytes, or a nested message, as parts to join.

    Joining copies an array once, where protobuf would copy it four times.
    """
    size = sum([memoryview(part).nbytes for part in content])
    head = [number << 3 | _LENGTH_DELIMITED]
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return [bytes([*head, size]), *content]


def keys_field(number: int, keys: Keys) -> list[Part]:
    values = field(messages.Keys.VALUES_FIELD_NUMBER, keys.values)
    return field(number, *values, *field(messages.Keys.STARTS_FIELD_NUMBER, keys.starts))


def keys_in(message: Viewed) -> Keys:
    values, starts = message.array("values", np.uint64), message.array("starts", np.int64)
    keys = Keys(values, starts)
    if len(keys.starts) and keys.starts[-1] != len(keys.values):
        raise BadRequestError(f"{len(keys.values)} keys came, but starts end at {keys.starts[-1]}")
    return keys


def records_message(records: Records) -> messages.Records:
    return messages.Records(hashes=records.hashes.tobytes(), cells=records.cells.tobytes())


def records_in(message: messages.Records, cell_count: int) -> Records:
    hashes = array(message.hashes, np.uint64, "hashes")
    cells = array(message.cells, np.uint32, "cells", len(hashes) * cell_count)
    return Records(hashes, cells.reshape(-1, cell_count))


def stats_message(stats: StoreStats) -> messages.Census:
    tables = [table._asdict() for table in stats.tables]
    return messages.Census(steps=stats.steps, tables=tables, disk=stats.disk._asdict())


def stats_in(message: messages.Census) -> StoreStats:
    tables = [[getattr(table, name) for name in TableStats._fields] for table in message.tables]
    disk = DiskStats(*(getattr(message.disk, name) for name in DiskStats._fields))
    return StoreStats(message.steps, [TableStats(*table) for table in tables], disk)
