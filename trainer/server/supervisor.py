"""The process that the user starts. It owns the port and the workers, and answers no request."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import wait

from slotrain._access import Access
from slotrain._storage import Folder
from slotrain._threads import Pool
from slotrain._urls import stop_waiting
from slotrain.errors import SlotrainError
from slotrain.pserver import TOKEN_VARIABLE
from slotrain.trainer.server.fleet import Fleet
from slotrain.trainer.server.following import Following
from slotrain.trainer.server.scratch import new_scratch
from slotrain.trainer.server.tally import Tally
from slotrain.trainer.server.updates import check_place

_WATCH_S, _LAST_COPY_S = 0.05, 3


def serve(model: str, host: str, port: int, processes: int, ready: Callable[[str], None]) -> None:
    """Until it is interrupted. `ready` is told the URL once every process has a model."""
    host, place, stopping = host.strip("[]"), Folder(model), threading.Event()
    Access(host, os.environ.get(TOKEN_VARIABLE), "serve")
    check_place(place)
    with _listen(host, port) as listener, new_scratch() as scratch:
        url: str | None = f"http://{_address(host, listener.getsockname()[1])}"
        tally = Tally(scratch.path)
        fleet = Fleet(processes, listener, host, scratch, tally)
        following = Following(place, fleet, tally, scratch.path, stopping)
        # In a thread, since a store that is away must not delay a worker's replacement.
        followed = Pool(1).submit(Following.run, following)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                while not wait([followed], _WATCH_S).done:
                    fleet.replace_the_dead()
                    if url and fleet.version:
                        ready(url)
                        url = None
                followed.result()
        finally:
            stopping.set()
            stop_waiting()
            listener.close()
            fleet.stop()
            wait([followed], _LAST_COPY_S)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    family, everywhere = socket.AF_INET6 if ":" in host else socket.AF_INET, host == "::"
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=everywhere)
    except (OSError, TypeError, ValueError) as error:
        number = getattr(error, "errno", None)
        causes = {errno.EADDRINUSE: "the port is taken", errno.EACCES: "the port is privileged"}
        cause = causes.get(number or 0, "the host is not this machine")
        raise SlotrainError(f"cannot listen on {_address(host, port)}: {cause}") from None
