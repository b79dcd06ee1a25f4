"""A snapshot's folder, on this machine or at a URL."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from slotrain._native import U8
from slotrain.errors import InputError, SlotrainError


class Folder:
    def __init__(self, place: str | os.PathLike[str]) -> None:
        place = os.fspath(place).removeprefix("file://")
        self._url = urlsplit(place) if re.match(r"[a-z][a-z0-9+]*://", place) else None
        self._path = self._url.path.rstrip("/") if self._url else os.path.abspath(place)
        # A URL's user and query may hold secrets, so messages and manifests leave them out.
        self._root = self._url and f"{self._url.scheme}://{self._url.netloc.rpartition('@')[2]}"

    def __str__(self) -> str:
        return f"{self._root or ''}{self._path}"

    @cached_property
    def _remote(self) -> tuple[Any, str]:
        from pyarrow import fs

        assert self._url
        filesystem, path = fs.FileSystem.from_uri(self._url.geturl())
        return filesystem, path.rstrip("/")

    def way_to(self, other: "Folder") -> str:
        if other._root != self._root:
            raise InputError(f"{self} must be on the same file system or bucket as {other}")
        return posixpath.relpath(other._path or "/", self._path or "/")

    def follow(self, way: str) -> "Folder":
        path = posixpath.normpath(f"{self._path}/{way}")
        return Folder(self._url._replace(path=path).geturl() if self._url else path)

    @contextlib.contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # pyarrow raises both
            number = getattr(error, "errno", None)
            fault = InputError if verb == "read" else SlotrainError
            cause = os.strerror(number) if number else error
            raise fault(f"cannot {verb} {self}/{name}: {cause}") from None

    def read(self, name: str) -> U8:
        """A file's bytes, which are memory-mapped if it is local."""
        with self._explained("read", name):
            if self._url:
                filesystem, path = self._remote
                with filesystem.open_input_file(f"{path}/{name}") as stream:
                    return np.frombuffer(stream.read(), np.uint8)
            file = Path(self._path, name)
            return np.memmap(file, mode="r") if file.stat().st_size else np.empty(0, np.uint8)

    def create(self) -> None:
        with self._explained("create", ""):
            if not self._url:
                os.makedirs(self._path, exist_ok=True)
            elif self._url.scheme not in ("s3", "gs", "gcs"):
                self._remote[0].create_dir(self._remote[1])

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""
        with self._explained("write", name):
            if self._url:
                filesystem, path = self._remote
                with filesystem.open_output_stream(f"{path}/{name}") as stream:
                    stream.write(content)
                return
            partial = Path(self._path, f"{name}.partial")
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(Path(self._path, name))

    def names(self) -> list[str]:
        with self._explained("list", ""):
            if not self._url:
                return os.listdir(self._path)
            from pyarrow import fs

            filesystem, path = self._remote
            return [info.base_name for info in filesystem.get_file_info(fs.FileSelector(path))]

    def delete(self, name: str) -> None:
        with self._explained("delete", name):
            if self._url:
                self._remote[0].delete_file(f"{self._remote[1]}/{name}")
            else:
                Path(self._path, name).unlink()
