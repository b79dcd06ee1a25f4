"""Memory that is mapped, and so goes back to the system with its last reference."""

import contextlib
import ctypes
import mmap
import os
import weakref

import numpy as np

from slotrain._native import U8
from slotrain._storage import Folder

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _File:
    """Python's own map keeps a descriptor open, of which a process may have only 1,024."""

    def __init__(self, address: int, size_bytes: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size_bytes,),
            "typestr": "|u1",
        }
        # Threads may still be reading at exit.
        weakref.finalize(self, _libc.munmap, address, size_bytes).atexit = False


def mapped(folder: Folder, name: str) -> U8:
    """As `Folder.read`, which is left to read a URL or an empty file, and to explain a fault."""
    if folder.is_local:
        with contextlib.suppress(OSError), open(folder.follow(name), "rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            at = _libc.mmap(None, size_bytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if at != -1:
                return np.asarray(_File(at, size_bytes))
    return folder.read(name)


def is_mapped(content: U8) -> bool:
    return isinstance(content.base, _File)


def own_pages(size_bytes: int) -> U8:
    """For what each delta replaces with something larger, which would leave holes in the heap."""
    pages = mmap.mmap(-1, size_bytes or 1, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError, AttributeError):  # As NumPy does, for quicker lookups.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size_bytes)
