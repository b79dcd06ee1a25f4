"""Local copies of models at a URL. Processes can share only the memory of a file that they map."""

import os
import re
import shutil
import tempfile
import threading
from pathlib import Path

from slotrain._storage import Folder
from slotrain._urls import bare_path
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.snapshots.manifest import MANIFEST, Manifest
from slotrain.trainer.network.saved import OPTIMIZER, TABLES

#: Of a full model's optimizer state, scoring reads only a sample in the first shard.
_UNREAD_STATE = re.compile(r"state-(?!00000-)")


class Mirror:
    """Holds one full model and its deltas, as they lie in the bucket."""

    def __init__(self, scratch: Path, stopping: threading.Event) -> None:
        self._root, self._stopping = Path(tempfile.mkdtemp(dir=scratch)), stopping

    def local(self, model: Folder) -> str:
        """The path of a model on this machine, with the tables that it builds on beside it."""
        if model.is_local:
            return os.fspath(model)
        shutil.rmtree(self._path(model), ignore_errors=True)
        for name in model.files():
            if name != OPTIMIZER and not name.startswith(f"{TABLES}/"):
                self._copy(model, name)
        tables: Folder | None = model.follow(TABLES)
        while tables and not self._path(tables).exists():
            tables = self._copy_tables(tables)
        return str(self._path(model))

    def in_bucket(self, message: str, model: Folder) -> str:
        """A message about a copy, as one about the original."""
        store = str(model).removesuffix(bare_path(os.fspath(model)))
        return message.replace(str(self._root), store)

    def remove(self) -> None:
        """What a process has mapped stays readable."""
        shutil.rmtree(self._root, ignore_errors=True)

    def _copy_tables(self, tables: Folder) -> Folder | None:
        """Returns their parent's folder."""
        self._copy(tables, MANIFEST)
        parent = Manifest.read(Folder(self._path(tables))).parent
        for name in tables.files():
            if name != MANIFEST and (parent or not _UNREAD_STATE.match(name)):
                self._copy(tables, name)
        return tables.follow(parent.path) if parent else None

    def _copy(self, folder: Folder, name: str) -> None:
        if self._stopping.is_set():
            raise SlotrainError("the server is stopping")
        target = self._path(folder.follow(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(folder.read(name).data)

    def _path(self, place: Folder) -> Path:
        inside = bare_path(os.fspath(place)).strip("/")
        if ".." in inside.split("/"):
            raise InputError(f"{place} lies outside its bucket")
        return self._root / inside
