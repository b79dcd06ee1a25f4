"""A parameter server: the service behind gRPC, with its token, TLS and health check."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from slotrain._access import TOKEN_HEADER, Access
from slotrain.errors import InputError, SlotrainError
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import WORKERS_MAX, Tls
from slotrain.pserver.faults import BadRequestError, OverBudgetError, StoreError, WrongTokenError
from slotrain.pserver.rpc import wire
from slotrain.pserver.rpc.remote import Peers
from slotrain.pserver.rpc.service import Service
from slotrain.pserver.snapshots.shares import Servers

#: Every worker may be waiting at the barrier, and an abort must still get through. Threads start
#: only when they are needed.
_THREADS_MAX = 2 * WORKERS_MAX
_FRAMES_TOLD = 5


class ListenError(SlotrainError):
    """Another port may do."""


class Server:
    """Serves from the moment that it is made. Port 0 takes a free one. Clients bring the tables."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        tls: Tls | None = None,
        budget_bytes: int | None = None,
        disk: str | None = None,
    ) -> None:
        host = host.strip("[]")
        if not 0 <= port < 1 << 16:
            raise InputError(f"a port is from 0 to 65535, not {port}")
        access = Access(host, token, "pserver")
        wire.keep_freed_memory()
        self._service = Service(budget_bytes, disk)
        options = [
            *wire.shared_options(),
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", wire.PING_EVERY_MS // 2),
        ]
        self._threads = ThreadPoolExecutor(_THREADS_MAX, "slotrain-pserver")
        handler = _Handler(self._service, access)
        self._server = grpc.server(self._threads, [handler], options=options)
        self._health = health.HealthServicer()
        self._health.set(wire.SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        host = f"[{host}]" if ":" in host else host
        try:
            if tls:
                port = self._server.add_secure_port(f"{host}:{port}", _credentials(tls))
            else:
                port = self._server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {host}:{port}: the port is taken, or the host is not this"
                f" machine{', or the TLS key is not that of the certificate' if tls else ''}"
            ) from None
        self.address = f"{host}:{port}"
        self._server.start()

    def work(self, peers: Peers, work: Callable[..., Any], *values: Any) -> Any:
        """Do this server's share of a save or a load. Only its own process can ask for that."""
        own = self._service.partition
        with peers.partitions() as others:
            number = own.part.number
            return work(Servers([*others[:number], own, *others[number + 1 :]]), *values)

    def stop(self) -> None:
        """Cancel the calls under way, and drop the tables."""
        self._health.enter_graceful_shutdown()
        self._server.stop(grace=None).wait()
        self._service.close()
        self._threads.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()


def _credentials(tls: Tls) -> grpc.ServerCredentials:
    if tls.key is None or tls.certificate is None:
        raise InputError("TLS: a server needs both a certificate and its key")
    return grpc.ssl_server_credentials([(wire.read_pem(tls.key), wire.read_pem(tls.certificate))])


@contextlib.contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        context.abort(grpc.StatusCode[error.status], wire.clipped(str(error)))
    except Exception as error:
        # gRPC would send the bare text, and log the traceback where nobody reads it.
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES_TOLD))
        context.abort(grpc.StatusCode.INTERNAL, wire.clipped(f"{error!r} in\n{frames.rstrip()}"))


def _refuse(requests: Iterator[bytes], context: grpc.ServicerContext) -> Any:
    with _as_status(context):
        raise WrongTokenError("the token is wrong or missing")


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        service, _, method = details.method[1:].partition("/")
        if service != wire.SERVICE.full_name:
            return None
        headers: dict[str, Any] = dict(details.invocation_metadata)
        if not self._access.admits(headers.get(TOKEN_HEADER, "")):
            # A handler of streams runs before any message is read.
            return grpc.stream_stream_rpc_method_handler(_refuse)
        store_id = headers.get(wire.STORE_HEADER)

        def whole(request: bytes, context: grpc.ServicerContext) -> bytes:
            with _as_status(context):
                return self._service.call(method, store_id, request)

        def in_pieces(pieces: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            with _as_status(context):
                inner_method, request = _joined(pieces)
                yield from wire.pieces(self._service.call(inner_method, store_id, request))

        if method == "InPieces":
            return grpc.stream_stream_rpc_method_handler(in_pieces)
        return grpc.unary_unary_rpc_method_handler(whole)


def _joined(pieces: Iterator[bytes]) -> tuple[str, bytes]:
    method, contents, size = "", [], 0
    for serialized in pieces:
        try:
            piece = messages.Piece.FromString(serialized)
        except DecodeError:
            raise BadRequestError("the request is not a message of type Piece") from None
        method, size = method or piece.method, size + len(serialized)
        contents.append(piece.content)
        if size > wire.CALL_BYTES_MAX:
            raise OverBudgetError(f"a request may have {wire.CALL_BYTES_MAX:,} bytes at most")
    return method, b"".join(contents)
