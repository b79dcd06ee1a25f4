"""A run's output folder: who may write there, and what becomes of an earlier run's files."""

import contextlib
import fcntl
import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

from slotrain._storage import Folder
from slotrain._versions import FileVersion
from slotrain.errors import InputError, SlotrainError
from slotrain.trainer.network import saved

log = logging.getLogger(__name__)

#: It marks the folder as a run's, and holds what decides the run's model.
IDENTITY = "run.json"
#: Its version is that of the whole folder, apart from the models in it.
FORMAT = FileVersion("slotrain-run", 1, "the record of a slotrain run")
_MARK = f'{{\n  "format": "{FORMAT.name}"'.encode()
#: Written last: with it, the run is finished.
SUMMARY = "summary.json"
STATUS, JOB, CURVES, REJECTED = "status.json", "job.yaml", "metrics.jsonl", "rejected.jsonl"
REPORT = "report.html"
MODEL, CHECKPOINTS, PUBLISHED, TENSORBOARD = "model", "checkpoints", "published", "tensorboard"
#: Where an earlier run's files wait until the run that replaces them has finished.
REPLACED = "replaced-run"
#: Inside `model/`: where a model is written that is to replace the one there.
_NEXT = "next.partial"

_FILES = (SUMMARY, STATUS, JOB, CURVES, REJECTED, REPORT)
#: In these folders, the entries that a run writes. Any others are the user's.
_OWN_ENTRIES = {
    MODEL: "|".join(map(re.escape, (*saved.ENTRIES, _NEXT))),
    CHECKPOINTS: r"step-\d+",
    PUBLISHED: r"(full|delta)-\d+",
    TENSORBOARD: r"events\.out\.tfevents\..*",
}
#: A live run rewrites its status each second.
_LEASE_S = 3.0


class RunFolder:
    def __init__(self, place: str) -> None:
        self.folder = Folder(os.path.expanduser(place))

    def read_json(self, name: str) -> Any:
        """None where the file is missing."""
        if not self.folder.has(name):
            return None
        try:
            return json.loads(self.folder.read(name).tobytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{self.folder}/{name} is damaged: {error}; use --fresh") from None

    def identity(self) -> dict[str, Any]:
        return FORMAT.body(self.read_json(IDENTITY), f"{self.folder}/{IDENTITY}")

    def followed(self) -> str | None:
        """The folder that the run here watches, if it is a follow job."""
        return self.identity()["followed"] if self._is_marked(".") else None

    def status(self) -> dict[str, Any] | None:
        """At a URL, a file that is replaced as we read it comes torn. That gives no fields."""
        try:
            return self.read_json(STATUS)  # type: ignore[no-any-return]
        except InputError:
            return {}

    def write_json(self, name: str, content: Any) -> None:
        self.folder.write(name, json.dumps(content, indent=2).encode() + b"\n")

    def entries(self, section: str, under: str = ".") -> list[str]:
        """What runs wrote into one of the output's folders, in order."""
        folder = self.folder.follow(under)
        names = folder.follow(section).names() if folder.has(section) else []
        return sorted(name for name in names if re.fullmatch(_OWN_ENTRIES[section], name))

    def checkpoints(self) -> list[Folder]:
        """The finished ones, newest first."""
        folders = (
            self.folder.follow(f"{CHECKPOINTS}/{name}") for name in self.entries(CHECKPOINTS)
        )
        return [folder for folder in folders if folder.has(saved.MANIFEST)][::-1]

    def holds_work(self) -> bool:
        return self.folder.has(SUMMARY) or bool(self.checkpoints())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only run that writes here."""
        if self.folder.is_local:
            with self._flock():
                # On a network file system, a folder's lock does not reach other hosts.
                if (driver := self._driver()) and driver["host"] != socket.gethostname():
                    self._await_lease()
                self._refuse_foreign_files()
                yield
        else:
            self._await_lease()
            self._refuse_foreign_files()
            yield

    @contextlib.contextmanager
    def _flock(self) -> Iterator[None]:
        created = not os.path.exists(self.folder)
        try:
            os.makedirs(self.folder, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"output: cannot write into {self.folder}: {cause}") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise self._in_use() from None
        try:
            yield
        finally:
            if created and not os.listdir(self.folder):
                os.rmdir(self.folder)
            os.close(descriptor)

    def _await_lease(self) -> None:
        """Object stores have no locks, so see whether anyone keeps the status up."""
        status = self.status()
        if status is not None and status.get("state") not in ("finished", "failed", "stopped"):
            time.sleep(_LEASE_S)
            if self.status() != status:
                raise self._in_use()

    def _driver(self) -> dict[str, Any] | None:
        """The process that wrote the status."""
        status = self.status() if self._is_marked(".") else None
        return status["processes"][0] if status and status.get("processes") else None

    def _in_use(self) -> SlotrainError:
        driver = self._driver()
        who = " (pid {pid} on {host})".format(**driver) if driver else ""
        return SlotrainError(f"another run{who} is writing into {self.folder}")

    def _is_marked(self, under: str) -> bool:
        """Other programs write a `run.json` too. Ours starts with its format, even if cut off."""
        folder = self.folder.follow(under)
        return folder.has(IDENTITY) and folder.read(IDENTITY).tobytes().startswith(_MARK)

    def _refuse_foreign_files(self) -> None:
        found = self._written(".") + [REPLACED] * self.folder.has(REPLACED)
        if found and not any(map(self._is_marked, (".", REPLACED))):
            raise InputError(
                f"output: {self.folder} holds {found[0]}, which no run wrote and this one would"
                " replace; choose another folder"
            )

    def _written(self, under: str) -> list[str]:
        """The summary comes first and the identity last, so that a cut-off move reads right."""
        folder = self.folder.follow(under)
        paths = [f"{part}/{name}" for part in _OWN_ENTRIES for name in self.entries(part, under)]
        return [*filter(folder.has, _FILES), *paths, *filter(folder.has, [IDENTITY])]

    @contextlib.contextmanager
    def starting_over(self, identity: Any) -> Iterator[None]:
        """Clear the way. Should the run fail with nothing saved, the earlier one comes back."""
        if self.holds_work():
            self.folder.remove(REPLACED)
            self.folder.follow(REPLACED).create()
            self.folder.follow(REPLACED).write(IDENTITY, self.folder.read(IDENTITY).tobytes())
            for path in self._written(".")[:-1]:
                self.folder.move(path, f"{REPLACED}/{path}")
        self._clear()
        try:
            self.folder.create()
            self.write_json(IDENTITY, FORMAT.head | identity)
            yield
        except BaseException:
            if self.folder.has(REPLACED) and self.holds_work():
                log.warning("the earlier run's files are kept in %s/%s", self.folder, REPLACED)
            elif self.folder.has(REPLACED):
                self._clear()
                for path in reversed(self._written(REPLACED)):
                    self.folder.move(f"{REPLACED}/{path}", path)
                self.folder.remove(REPLACED)
            raise

    def _clear(self) -> None:
        for path in self._written("."):
            self.folder.remove(path)

    @contextlib.contextmanager
    def new_model(self) -> Iterator[Folder]:
        """The folder to save the run's model in. An earlier one stays whole until that is done."""
        model = self.folder.follow(MODEL)
        model.remove(_NEXT)
        if not model.has(saved.MANIFEST):
            yield model
            return
        yield model.follow(_NEXT)
        # The manifest goes first and comes last, so that no reader meets a mix.
        for name in saved.ENTRIES:
            model.remove(name)
        for name in filter(model.follow(_NEXT).has, reversed(saved.ENTRIES)):
            model.move(f"{_NEXT}/{name}", name)
        model.remove(_NEXT)

    def finish(self, summary: dict[str, Any]) -> None:
        self.write_json(SUMMARY, summary)
        self.folder.remove(REPLACED)
