"""The worker processes, as the supervisor sees them. All of them change models together."""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from typing import Any, NamedTuple

from prometheus_client.multiprocess import mark_process_dead

from slotrain.errors import InputError, SlotrainError
from slotrain.trainer.server.limits import DRAIN_S
from slotrain.trainer.server.scratch import METRICS, Scratch
from slotrain.trainer.server.tally import Tally

log = logging.getLogger(__name__)

#: A worker that takes longer over an order is taken for stuck.
_ORDER_S = 900


class NoWorkerError(SlotrainError):
    """None lived to answer, which says nothing of the model."""


class Version(NamedTuple):
    number: int
    path: str
    #: When its manifest was written, in Unix seconds.
    written: float
    steps: int = 0


class _Worker:
    def __init__(self, listener: socket.socket, host: str, scratch: Scratch) -> None:
        self._link, far = Pipe()
        descriptors = far.fileno(), listener.fileno(), scratch.lock
        command = sys.executable, "-P", "-m", "slotrain.trainer.server.worker"
        with far:
            self.process = subprocess.Popen(
                [*command, host, scratch.path, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=descriptors,
                env=os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(scratch.path / METRICS)},
                # Ctrl-C is for the supervisor. A worker ends when its link closes.
                start_new_session=True,
            )
        self.has_model = False

    def order(self, *order: Any) -> None:
        with contextlib.suppress(OSError):
            self._link.send(order)

    def answer(self) -> Any:
        """None if it has died."""
        with contextlib.suppress(OSError, EOFError):
            if self._link.poll(_ORDER_S):
                return self._link.recv()
            self.process.kill()
        return None


class Fleet:
    """One thread may change the model while another replaces the dead."""

    def __init__(
        self, count: int, listener: socket.socket, host: str, scratch: Scratch, tally: Tally
    ) -> None:
        self._setup, self._scratch, self._tally = (listener, host, scratch), scratch, tally
        self._lock, self._numbers = threading.Lock(), itertools.count()
        #: The one that is being served.
        self.version: Version | None = None
        self._workers = [_Worker(*self._setup) for _ in range(count)]
        for worker in self._workers:
            worker.order("listen")

    def prepare(self, path: str, written: float, base: Version | None) -> Version:
        """Have all open a model, or a delta of `base`, beside the one that they serve."""
        with self._lock:
            version = Version(next(self._numbers), path, written)
            answers = _ask(self._workers, "prepare", version, base)
            steps = [answer for answer in answers if isinstance(answer, int)]
            for worker, answer in zip(self._workers, answers, strict=True):
                if isinstance(answer, str) and (worker.has_model or not steps):
                    raise InputError(answer)
        if not steps:
            raise NoWorkerError
        return version._replace(steps=steps[0])

    def switch(self, version: Version) -> None:
        with self._lock:
            self._bring_to(self._workers, version)
            self.version = version

    def _bring_to(self, workers: Sequence[_Worker], version: Version) -> None:
        for worker, answer in zip(workers, _ask(workers, "switch", version), strict=True):
            worker.has_model = bool(answer)

    def replace_the_dead(self) -> None:
        for place, dead in enumerate(self._workers):
            if (status := dead.process.poll()) is None:
                continue
            ending = f"status {status}" if status >= 0 else f"signal {-status}"
            if not self.version:
                raise SlotrainError(f"a worker process ended with {ending} before it was ready")
            log.warning("the worker %d ended with %s, and is replaced", dead.process.pid, ending)
            self._tally.add("lost_processes")
            mark_process_dead(dead.process.pid, str(self._scratch.path / METRICS))  # type: ignore[no-untyped-call]
            with self._lock:
                self._workers[place] = new = _Worker(*self._setup)
                self._bring_to([new], self.version)
                # The model's files may be gone. It then leaves the requests to those that have it.
                if not any(worker.has_model for worker in self._workers):
                    new.order("listen")

    def stop(self) -> None:
        """They finish the requests in flight, unless this wait is interrupted."""
        try:
            for worker in self._workers:
                worker.process.terminate()
            for worker in self._workers:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(DRAIN_S + 2)
        finally:
            for worker in self._workers:
                worker.process.kill()
                worker.process.wait()


def _ask(workers: Sequence[_Worker], *order: Any) -> list[Any]:
    for worker in workers:
        worker.order(*order)
    return [worker.answer() for worker in workers]
