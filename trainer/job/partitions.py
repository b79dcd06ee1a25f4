"""The finished partitions of a watched folder."""

import contextlib
import logging
import os
import posixpath
import time
from collections.abc import Callable, Mapping

from slotrain._storage import Folder
from slotrain.dataset.chunks import list_chunks, read_chunk
from slotrain.dataset.io.folders import is_hidden
from slotrain.dataset.io.sources import list_files
from slotrain.dataset.parsed import Parsed
from slotrain.dataset.spec import DataSpec
from slotrain.dataset.transforms import unfitted_as_numbers
from slotrain.errors import InputError
from slotrain.trainer.job.handover import real_place

log = logging.getLogger(__name__)

_MARK = "_SUCCESS"


class Partitions:
    def __init__(self, place: str, spec: DataSpec, consumed: Mapping[str, set[str]]) -> None:
        """`consumed` has, by folder, the partitions of the jobs that this one goes on from."""
        self._spec = unfitted_as_numbers(spec)
        self._folder = Folder(os.path.expanduser(place))
        if self._folder.is_local and not os.path.isdir(self._folder):
            raise InputError(f"data.train: follow needs a folder, and {self._folder} is none")
        if self._folder.has("_delta_log"):
            raise InputError(
                f"data.train: {self._folder} is a Delta Lake table, but follow needs plain folders,"
                f" each finished with a {_MARK}"
            )
        self._consumed = consumed.get(real_place(self._folder), set())
        if self._consumed:
            log.info("skipping the %d partitions that earlier jobs consumed", len(self._consumed))
        elif consumed:
            log.warning(
                "train.init_from followed %s, and not %s, so every partition here counts as new",
                *(", ".join(consumed), self._folder),
            )

    def finished(self) -> list[str]:
        """By name. One that holds others, as a day holds its hours, is no partition itself."""
        names = {
            posixpath.dirname(path)
            for path in self._folder.files()
            if posixpath.basename(path) == _MARK
        }
        holders = {name[:at] for name in names for at, sign in enumerate(name) if sign == "/"}
        names -= holders | self._consumed
        return sorted(name for name in names if name and not _is_hidden(name))

    def files(self, name: str) -> list[str]:
        """Empty where they hold no data, as an empty archive or a lone header does not."""
        folder = self._folder.follow(name)
        if all(map(_is_hidden, folder.files())):
            return []
        paths = [file.path for file in list_files(os.fspath(folder)) if file.size_bytes]
        return paths if self._holds(paths, lambda part: part.batch.rows or part.rejected) else []

    def _holds(self, paths: list[str], wanted: Callable[[Parsed], object]) -> bool:
        for chunk in list_chunks(self._spec, paths):
            with contextlib.closing(read_chunk(self._spec, chunk, "train")) as parts:
                if any(map(wanted, parts)):
                    return True
        return False

    def _leading_files(self) -> list[str]:
        """Those of the partitions up to the first with a good row, since fitting needs one."""
        paths = []
        for own in filter(None, map(self.files, self.finished())):
            paths += own
            if self._holds(own, lambda part: part.batch.rows):
                break
        return paths

    def first_files(self, poll_s: float, idle_s: float, needed: bool) -> list[str]:
        """Wait for a partition that has any. After an earlier job, only if they are `needed`."""
        deadline, told = time.monotonic() + idle_s, False
        while not (files := self._leading_files()):
            if self._consumed and not needed:
                break
            if time.monotonic() >= deadline:
                raise self.none_yet()
            if not told:
                log.info("waiting for a folder with a %s in %s", _MARK, self._folder)
            told = True
            time.sleep(poll_s)
        return files

    def none_yet(self) -> InputError:
        others = ", apart from those that train.init_from consumed" * bool(self._consumed)
        return InputError(f"data.train: no folder in {self._folder} has data and a {_MARK}{others}")


def _is_hidden(path: str) -> bool:
    return any(map(is_hidden, path.split("/")))
