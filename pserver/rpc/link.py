"""The connection to one server: deadlines, repeats, and failures that name the server."""

import threading
import time
from typing import Any

import grpc

from slotrain._access import TOKEN_HEADER, bearer
from slotrain.errors import InputError
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import Tls
from slotrain.pserver.faults import AbortedError, OverBudgetError, StoreError, UnreachableError
from slotrain.pserver.rpc import wire

#: The pauses before each repeat of a call whose connection failed. A repeat is always harmless.
REPEAT_PAUSES_S = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
_FAULTS = {fault.status: fault for fault in StoreError.__subclasses__()}


class Link:
    """Any thread may call it, and `close` wakes them all."""

    def __init__(self, address: str, token: str | None, tls: Tls | None, timeout_s: float) -> None:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 1 << 16) or "/" in host:
            raise InputError(f"a server's address is HOST:PORT, not {address!r}")
        self.address, self._tls, self._timeout_s = address, tls, timeout_s
        self._token = [] if token is None else [(TOKEN_HEADER, bearer(token))]
        self.store_id = ""
        options = [
            *wire.shared_options(),
            ("grpc.enable_http_proxy", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
        ]
        if tls is None:
            self._channel = grpc.insecure_channel(address, options)
        else:
            if tls.server_name:
                options.append(("grpc.ssl_target_name_override", tls.server_name))
            roots = wire.read_pem(tls.authority) if tls.authority else None
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = grpc.secure_channel(address, credentials, options)
        prefix = f"/{wire.SERVICE.full_name}"
        self._whole: dict[str, Any] = {
            name: self._channel.unary_unary(f"{prefix}/{name}")
            for name in wire.SERVICE.methods_by_name
        }
        self._in_pieces: Any = self._channel.stream_stream(f"{prefix}/InPieces")
        self.closed = threading.Event()
        self._reason = ""

    def call(
        self, method: str, request: Any, large_reply: bool = False, timeout_s: float | None = None
    ) -> Any:
        """The request is a message, or its bytes."""
        content = request if isinstance(request, bytes) else request.SerializeToString()
        if len(content) > wire.CALL_BYTES_MAX - wire.PIECE_BYTES:
            raise OverBudgetError(
                f"{len(content):,} bytes are too many for one call to the parameter server at"
                f" {self.address}; use smaller batches or more servers"
            )
        in_pieces = large_reply or len(content) > wire.MESSAGE_BYTES_MAX
        # Later than the server's own deadline, as its message says whom it was waiting for.
        timeout_s = timeout_s or self._timeout_s + min(max(self._timeout_s, 1), 5)
        deadline = time.monotonic() + timeout_s
        pauses = iter(REPEAT_PAUSES_S)
        while True:
            try:
                reply = self._send(method, content, in_pieces, deadline - time.monotonic())
                break
            except (grpc.RpcError, ValueError) as error:  # ValueError: the channel is closed
                if self.closed.is_set():
                    raise AbortedError(self._reason) from None
                if not isinstance(error, grpc.RpcError):
                    raise
                fault, pause = self._fault(error, timeout_s), next(pauses, timeout_s)
                if not isinstance(fault, UnreachableError) or time.monotonic() + pause > deadline:
                    raise fault from None
                self.closed.wait(pause)
        return wire.parsed(wire.SERVICE.methods_by_name[method].output_type.name, reply)

    def _send(self, method: str, content: bytes, in_pieces: bool, timeout_s: float) -> bytes:
        metadata = (*self._token, (wire.STORE_HEADER, self.store_id))
        if in_pieces:
            replies = self._in_pieces(wire.pieces(content, method), timeout_s, metadata)
            return b"".join([messages.Piece.FromString(piece).content for piece in replies])
        reply: bytes = self._whole[method](content, timeout_s, metadata)
        return reply

    def _fault(self, error: grpc.RpcError, timeout_s: float) -> StoreError:
        server, status = f"the parameter server at {self.address}", error.code().name
        details = error.details() or status
        if status == "DEADLINE_EXCEEDED" and "deadline exceeded" in details.lower():
            return UnreachableError(f"{server} did not answer within {timeout_s:g} s")
        if status in ("UNAVAILABLE", "CANCELLED"):
            hint = "" if self.store_id else "; is it running, and do both ends agree on TLS?"
            return UnreachableError(f"{server} cannot be reached ({details}){hint}")
        if status == "ABORTED":
            return AbortedError(details)
        return _FAULTS.get(status, StoreError)(f"{server}: {details}")

    def close(self, reason: str = "the connection to the parameter servers was closed") -> None:
        if not self.closed.is_set():
            self._reason = reason
            self.closed.set()
            self._channel.close()
