"""The models that a place offers: a run's published updates, or else its one model."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slotrain._storage import Folder
from slotrain._urls import info_of, listing
from slotrain.errors import InputError
from slotrain.trainer.network.saved import MANIFEST
from slotrain.trainer.output.run_folder import IDENTITY, MODEL, PUBLISHED

_PUBLISHED_NAME = re.compile(r"(full|delta)-(\d+)")
#: A file's time of last change in nanoseconds, and its size.
Stamp = tuple[int, int]


class Update(NamedTuple):
    """A folder that has its manifest. One that is written anew under its name is another."""

    place: str
    stamp: Stamp
    #: Its place among the published ones, or -1.
    number: int

    @property
    def folder(self) -> Folder:
        return Folder(self.place)

    @property
    def written(self) -> float:
        return self.stamp[0] / 1e9

    def is_there(self) -> bool:
        return self == _update_in(self.folder, self.number)

    def files(self) -> dict[str, Stamp]:
        """They change while a copy that brought the manifest first goes on."""
        if not self.folder.is_local:
            found = listing(self.place, recursive=True).items()
            return {path: (info.mtime_ns, info.size) for path, info in found if info.is_file}
        return {name: _stamp(Path(self.place, name)) for name in self.folder.files()}


class Offer:
    """What is there at one moment. It looks into a folder only when it is asked for that one."""

    def __init__(self, place: Folder) -> None:
        self._place = place
        self._parent = place.follow(PUBLISHED) if place.has(PUBLISHED) else place
        names = self._parent.names() if self._parent.has(".") else []
        found = filter(None, map(_PUBLISHED_NAME.fullmatch, names))
        self._entries = sorted((int(one[2]), one[1] == "full", one[0]) for one in found)

    @property
    def is_published(self) -> bool:
        return bool(self._entries)

    def starts(self, after: Update | None) -> Iterator[Update]:
        """Those that need no other, and that supersede `after`. The newest comes first."""
        if not self._entries and not after:
            yield from filter(None, (_update_in(self._place.follow(n), -1) for n in (".", MODEL)))
        for number, is_full, name in reversed(self._entries):
            is_newer = is_full and number > (after.number if after else -1)
            if is_newer and (update := _update_in(self._parent.follow(name), number)):
                yield update

    def deltas(self, after: Update) -> Iterator[Update]:
        """In order, up to the next full model."""
        for number, is_full, name in self._entries:
            if number > after.number >= 0:
                if is_full:
                    return
                yield from filter(None, [_update_in(self._parent.follow(name), number)])


def check_place(place: Folder) -> None:
    """Refuse one where no model is to be expected, which is likely a mistake in the path."""
    is_published = posixpath.basename(str(place)) == PUBLISHED
    if is_published and place.follow("..").has(IDENTITY):
        return
    if not place.has("."):
        raise InputError(f"{place} is not a saved model: there is no such folder")
    if place.is_local and not os.path.isdir(place):
        raise InputError(f"{place} is not a saved model: it is a file")
    names = set(place.names())
    is_known = names & {MANIFEST, IDENTITY, MODEL, PUBLISHED} or Offer(place).is_published
    if names and not is_known and not is_published:
        raise InputError(f"{place} is not a saved model or a run's output: it has no {MANIFEST}")


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_mtime_ns, status.st_size


def _update_in(folder: Folder, number: int) -> Update | None:
    place, manifest = os.fspath(folder), os.fspath(folder.follow(MANIFEST))
    if not folder.is_local:
        info = info_of(manifest)
        return Update(place, (info.mtime_ns, info.size), number) if info.is_file else None
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return Update(place, _stamp(Path(manifest)), number)
    return None
