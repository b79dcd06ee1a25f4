"""A process that answers requests. Its threads read HTTP, score, and open the next model."""

import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn

from slotrain._access import Access
from slotrain._memory import explaining_memory
from slotrain._threads import spawn
from slotrain.errors import SlotrainError
from slotrain.pserver import TOKEN_VARIABLE
from slotrain.trainer.output.printing import printable
from slotrain.trainer.server.connection import Guarded
from slotrain.trainer.server.endpoint import Endpoint
from slotrain.trainer.server.fleet import Version
from slotrain.trainer.server.limits import DRAIN_S, IDLE_S
from slotrain.trainer.server.metrics import Metrics
from slotrain.trainer.server.model import ServedModel
from slotrain.trainer.server.scratch import Scratch
from slotrain.trainer.server.warming import warm_up_server

#: Scoring leaves the GIL at every kernel, and would wait 5 ms for it whenever a model is opened.
_SWITCH_S = 0.0005


class _Orders:
    """Carries out what the supervisor's `Fleet` says."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self.may_listen = endpoint, threading.Event()
        self._opened: dict[int, ServedModel] = {}

    def follow(self, link: Connection) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    match link.recv():
                        case ("listen",):
                            self.may_listen.set()
                        case "prepare", version, base:
                            link.send(self._prepare(version, base))
                        case "switch", version:
                            link.send(self._switch(version))
        finally:  # The supervisor has been killed.
            os.kill(os.getpid(), signal.SIGTERM)

    def _prepare(self, version: Version, base: Version | None) -> int | str:
        """The model's steps, or why it cannot be served."""
        earlier = self._opened.get(base.number) if base else None
        serving = self._endpoint.model
        self._opened = {n: one for n, one in self._opened.items() if one in (earlier, serving)}
        try:
            with explaining_memory():
                model = ServedModel.opened(version.path, version.written, earlier)
        except Exception as error:  # Whatever the files hold, the model in use serves on.
            return str(error) if isinstance(error, SlotrainError) else repr(error)
        self._opened[version.number] = model
        return model.steps

    def _switch(self, version: Version) -> bool:
        """Whether it has a model. A process that is new has prepared none."""
        if version.number not in self._opened:
            self._prepare(version, None)
        if model := self._opened.get(version.number):
            self._opened = {version.number: model}
            self._endpoint.model = model
            self.may_listen.set()
        return self._endpoint.model is not None


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"warning: {super().format(record)}")


def _work(host: str, scratch: Scratch, link: Connection, listener: socket.socket) -> None:
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(_Printable())
    sys.setswitchinterval(_SWITCH_S)
    # Each connection takes a descriptor, and with none left no update could be opened.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    warm_up_server()
    # The collector then passes over numba's many objects, and its pauses stay short.
    gc.freeze()
    access = Access(host, os.environ.get(TOKEN_VARIABLE), "serve")
    endpoint = Endpoint(access, Metrics(scratch.path))
    orders = _Orders(endpoint)
    spawn(lambda: orders.follow(link), "slotrain-orders")
    while not orders.may_listen.wait(0.1):  # A signal may land on another thread.
        pass
    config = uvicorn.Config(
        endpoint.app,
        loop="uvloop",
        http=Guarded,
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=IDLE_S,
        timeout_graceful_shutdown=DRAIN_S,
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    host, path, *descriptors = sys.argv[1:]
    link, listener, lock = map(int, descriptors)
    scratch = Scratch(Path(path), lock)
    # uvicorn passes the signal on once the requests in flight are answered.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        _work(host, scratch, Connection(link), socket.socket(fileno=listener))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    scratch.leave()
    os._exit(0)  # A model may be half open, and need not be waited for.
