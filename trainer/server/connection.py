"""The limits on a connection that uvicorn lacks: on silence, on slowness, and on headers."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from slotrain.trainer.server.limits import ARRIVAL_S, HEAD_BYTES_MAX, IDLE_S


class Guarded(HttpToolsProtocol):
    _cutoff: asyncio.TimerHandle | None = None
    #: Since the last byte of a body.
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(ARRIVAL_S)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._allow(None)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES_MAX and not self.transport.is_closing():
            self.send_400_response(f"the headers may have {HEAD_BYTES_MAX:,} bytes at most")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._allow(ARRIVAL_S)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._head_bytes = 0
        self._allow(IDLE_S)

    def _allow(self, seconds: float | None) -> None:
        if self._cutoff:
            self._cutoff.cancel()
        self._cutoff = self.loop.call_later(seconds, self.transport.abort) if seconds else None
