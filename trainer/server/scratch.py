"""The folder that a server's processes share, for their metrics and for copies of models.

All of them hold one lock on it. So a folder whose lock is free belongs to no living server.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PREFIX = "slotrain-serve-"
#: The folder in it where each process keeps its counters.
METRICS = "process-metrics"


class Scratch(NamedTuple):
    path: Path
    #: The descriptor that holds the lock, which a worker inherits.
    lock: int

    def leave(self) -> None:
        """The last process to do so removes the folder."""
        os.close(self.lock)
        _remove_abandoned()


@contextlib.contextmanager
def new_scratch() -> Iterator[Scratch]:
    _remove_abandoned()
    # It gets its name only once it is locked, or another server might remove it.
    made = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))
    fcntl.flock(lock := os.open(made, os.O_RDONLY), fcntl.LOCK_EX)
    (made / METRICS).mkdir()
    scratch = Scratch(made.rename(made.with_name(made.name[1:])), lock)
    try:
        yield scratch
    finally:
        scratch.leave()


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{'?' * 8}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (path / METRICS).is_dir():  # A user's folder might have such a name too.
                shutil.rmtree(path)
