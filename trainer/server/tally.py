"""What the supervisor counts, in a file from which any worker can report it."""

import contextlib
import json
import threading
from pathlib import Path

from slotrain._storage import Folder
from slotrain.errors import SlotrainError

MEANINGS = {
    "updates": "Times that the server moved on to a newer model.",
    "refused_updates": "Updates that were damaged or did not fit, and were not served.",
    "lost_processes": "Worker processes that died, and were replaced.",
}
_FILE = "tally.json"


class Tally:
    def __init__(self, scratch: Path) -> None:
        self._folder, self._lock = Folder(scratch), threading.Lock()
        self._counts = dict.fromkeys(MEANINGS, 0)
        self._write()

    def add(self, name: str) -> None:
        with self._lock, contextlib.suppress(SlotrainError):  # A full disk must not end serving.
            self._counts[name] += 1
            self._write()

    def _write(self) -> None:
        self._folder.write(_FILE, json.dumps(self._counts).encode())


def read_tally(scratch: Path) -> dict[str, int]:
    return dict(json.loads((scratch / _FILE).read_bytes()))
