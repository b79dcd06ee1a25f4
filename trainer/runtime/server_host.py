"""What a server's actor runs. It is apart, so that the actor need not import the trainer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import ray

from slotrain.errors import SlotrainError
from slotrain.pserver.config import Tls
from slotrain.pserver.rpc.remote import Peers
from slotrain.pserver.rpc.server import ListenError, Server


class ServerHost:
    _server: Server | None = None

    def serve(
        self,
        token: str,
        tls: Tls | None,
        ports: Sequence[int] | None = None,
        disk: str | None = None,
    ) -> str:
        """The address. On a private Ray the node's own is loopback."""
        self._server = self._server or _on_a_free_port(token, tls, ports, disk)
        return self._server.address

    def work(self, peers: Peers, work: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        assert self._server is not None
        return self._server.work(peers, work, *values)


def _on_a_free_port(
    token: str, tls: Tls | None, ports: Sequence[int] | None, disk: str | None
) -> Server:
    host = ray.util.get_node_ip_address()
    if ports is None:
        return Server(host, 0, token, tls, disk=disk)
    first, last = ports
    for port in range(first, last):
        with contextlib.suppress(ListenError):
            return Server(host, port, token, tls, disk=disk)
    try:
        return Server(host, last, token, tls, disk=disk)
    except ListenError as error:
        raise SlotrainError(
            f"cluster.server_ports: none from {first} on is free; {error}"
        ) from None
