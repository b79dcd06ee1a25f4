"""The file of records that are not in memory. It is filled a segment at a time.

It never has a name, so no other job can meet it, and the system frees it when its process ends.
"""

import contextlib
import ctypes
import errno
import functools
import itertools
import logging
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from slotrain._native import U8
from slotrain.pserver.faults import DiskError
from slotrain.pserver.kernels import layout
from slotrain.pserver.kernels.cold import (
    IO_SETUP,
    READ_BUFFER_BYTES,
    READERS,
    READS_AT_ONCE,
    SECTOR_BYTES,
)

log = logging.getLogger(__name__)

FILE_BYTES_MAX = layout.DISK_UNIT * layout.COLD
#: With a smaller share of live bytes, a segment's records move on.
_LIVE_SHARE_MIN = 5 / 8
#: Of the file. Emptied segments beyond this share go back to the file system.
_SPARE_SHARE = 1 / 16
_PUNCH_HOLE = 3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate64.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def pages(size_bytes: int) -> U8:
    """Aligned as direct I/O needs it."""
    return np.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), np.uint8)


def _checked(status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def readers(process: int) -> tuple[NDArray[Any], U8]:
    """With their buffers. All tables of a process share them, as the system allows only so many."""
    own, buffers = np.zeros(READERS, layout.READER), pages(READERS * READ_BUFFER_BYTES)
    own["buffer"] = buffers.ctypes.data + READ_BUFFER_BYTES * np.arange(READERS)
    for number in range(READERS):
        _libc.pthread_mutex_init(own[number:].ctypes, None)
        _checked(_libc.syscall(IO_SETUP, READS_AT_ONCE, own["context"][number:].ctypes))
    return own, buffers


def _new_file(folder: str) -> IO[bytes]:
    os.makedirs(folder := os.path.expanduser(folder), exist_ok=True)
    return open(folder, "r+b", 0, opener=_unnamed)


def _unnamed(folder: str, flags: int) -> int:
    return os.open(folder, flags | os.O_TMPFILE | os.O_DIRECT, 0o600)


def check_folder(folder: str) -> None:
    """Do to it all that tables will, so that one which cannot serve is refused at once."""
    import psutil

    try:
        readers(os.getpid())
        with _new_file(folder) as file:
            device = os.fstat(file.fileno()).st_dev
            _checked(_libc.fallocate64(file.fileno(), 0, 0, SECTOR_BYTES))
            os.pwrite(file.fileno(), pages(SECTOR_BYTES).data, 0)
            _checked(_libc.fallocate64(file.fileno(), _PUNCH_HOLE, 0, SECTOR_BYTES))
    except OSError as error:
        hints = {
            errno.EAGAIN: "; raise the system's fs.aio-max-nr",
            errno.EEXIST: "; give a folder",
            **dict.fromkeys(
                (errno.EINVAL, errno.EOPNOTSUPP), "; give a folder on a local disk with ext4 or XFS"
            ),
        }
        hint = hints.get(error.errno or 0, "")
        raise DiskError(f"tables.disk: cannot use {folder}: {error.strerror}{hint}") from None
    if any(_is_memory(mount, device) for mount in psutil.disk_partitions(all=True)):
        log.warning("tables.disk: %s is a tmpfs, so its rows take memory all the same", folder)


def _is_memory(mount: Any, device: int) -> bool:
    with contextlib.suppress(OSError):
        return bool(mount.fstype == "tmpfs" and os.stat(mount.mountpoint).st_dev == device)
    return False


class Log:
    """One thread at a time writes. Any may be `reading`."""

    def __init__(self, folder: str, segment_bytes: int) -> None:
        self._folder, self.segment_bytes = folder, segment_bytes
        most = FILE_BYTES_MAX // segment_bytes
        #: By segment: the bytes that slots point at, and the time at which it was found empty.
        self.live, self._emptied = (pages(8 * most).view(np.int64) for _ in range(2))
        self._has_blocks = pages(most).view(bool)
        self._count, self._free = 0, list[int]()
        self._clock, self._readers = itertools.count(1), set[int]()
        #: The open segment's content, its number, and its bytes so far.
        self._buffer, self._open, self._filled = pages(segment_bytes), -1, segment_bytes

    @functools.cached_property
    def file(self) -> int:
        weakref.finalize(self, (file := _new_file(self._folder)).close).atexit = False
        return file.fileno()

    @property
    def size_bytes(self) -> int:
        return int(np.count_nonzero(self._has_blocks[: self._count])) * self.segment_bytes

    @property
    def is_wasteful(self) -> bool:
        live = self.live[: self._count]
        return bool(
            live.sum() < _LIVE_SHARE_MIN * (np.count_nonzero(live) - 2) * self.segment_bytes
        )

    def sparse(self) -> U8:
        """By segment, whether its records should move on. A 0 follows the last."""
        is_sparse = self.live[: self._count] < _LIVE_SHARE_MIN * self.segment_bytes
        is_sparse[self._open : self._open + 1] = False
        return np.append(is_sparse, False).view(np.uint8)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Positions that slots have meanwhile stay good until it ends, with no lock held."""
        self._readers.add(began := next(self._clock))
        try:
            yield
        finally:
            self._readers.discard(began)

    def room(self, least_bytes: int) -> tuple[int, int, int]:
        """The address that position 0 would have, the one to fill from, and the bytes there."""
        if self._filled + least_bytes > self.segment_bytes:
            self._open_next()
        address = self._buffer.ctypes.data
        origin = address - self._open * self.segment_bytes
        return origin, address + self._filled, self.segment_bytes - self._filled

    def write(self, size_bytes: int) -> None:
        """So many bytes of the room have been filled. A sector that was begun is written again."""
        start, self._filled = self._filled & -SECTOR_BYTES, self._filled + size_bytes
        end = self._filled + -self._filled % SECTOR_BYTES
        while start < end:
            position = self._open * self.segment_bytes + start
            start += os.pwrite(self.file, self._buffer[start:end].data, position)

    def tidy(self) -> None:
        """Find the segments that nobody can be reading any more."""
        emptied, has_blocks = self._emptied[: self._count], self._has_blocks[: self._count]
        is_new = (self.live[: self._count] == 0) & (emptied == 0)
        is_new[self._open : self._open + 1] = False
        emptied[is_new] = now = next(self._clock)
        is_free = (emptied > 0) & (emptied <= min(self._readers.copy(), default=now))
        spare, kept = np.flatnonzero(is_free & has_blocks), np.count_nonzero(has_blocks & ~is_free)
        for segment in spare[int(_SPARE_SHARE * kept) + 1 :].tolist():
            self._allocate(segment, False)
        by_use = np.flatnonzero(is_free & ~has_blocks), np.flatnonzero(is_free & has_blocks)
        self._free = np.concatenate(by_use).tolist()

    def _open_next(self) -> None:
        if not self._free:
            self.tidy()
        if not self._free:
            if self._count == len(self.live):
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            self._free, self._count = [self._count], self._count + 1
        self._open, self._filled = self._free.pop(), 0
        self._emptied[self._open] = 0
        # A write that had to find its own blocks would keep all readers of the file waiting.
        if not self._has_blocks[self._open]:
            self._allocate(self._open, True)

    def _allocate(self, segment: int, has_blocks: bool) -> None:
        size, mode = self.segment_bytes, 0 if has_blocks else _PUNCH_HOLE
        _checked(_libc.fallocate64(self.file, mode, segment * size, size))
        self._has_blocks[segment] = has_blocks
