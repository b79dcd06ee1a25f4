"""A snapshot as a read-only store, for prediction."""

import os
from typing import Any

import numpy as np
from numba import types

from slotrain.pserver.checks import Shapes, pinned, read_only
from slotrain.pserver.faults import BadRequestError
from slotrain.pserver.kernels.lookup import look_up
from slotrain.pserver.snapshots.files import Snapshot, over_shards
from slotrain.pserver.snapshots.folder import Folder
from slotrain.pserver.store import Finished, Pending, Pull, Push, Receipt


def lookup_kernel() -> Any:
    integers, keys = read_only(types.int64), read_only(types.uint64)
    shards = read_only(types.int64, 3)
    return pinned(look_up, shards, types.int64, integers, keys, integers, types.float32[::1])


class SavedTables:
    """Looks keys up in the memory-mapped files of weights, and needs no file of state.

    Pulls list the tables in the order of `tables`. A key with no row reads as zeros. Any number of
    threads may share one. A delta, or a snapshot at a URL, is read into memory.
    """

    overlaps = False

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        snapshot = Snapshot(Folder(folder))
        self._bits, self._steps = snapshot.manifest.bits, snapshot.manifest.steps
        #: Each has `name`, `width`, and the counts `keys`, `waiting`, `admitted` and `evicted`.
        self.tables = snapshot.manifest.tables
        self._shapes = Shapes(self.tables)
        self._widths = np.array([table.width for table in self.tables], np.int64)
        self._arrays = over_shards(lambda span: snapshot.twin().weights(span.number), self._bits)
        places = [
            (keys.ctypes.data, len(keys), weights.ctypes.data)
            for shard in self._arrays
            for keys, weights in shard
        ]
        self._shards = np.array(places, np.int64).reshape(len(self._arrays), len(self.tables), 3)
        self._look_up = lookup_kernel()

    def exchange(self, push: Push | None, pull: Pull | None) -> Pending:
        if push is not None:
            raise BadRequestError("saved tables cannot be trained; load them into parameters")
        missing = 0
        if pull is not None:
            self._shapes.check_pull(pull)
            missing = self._look_up(self._shards, self._bits, self._widths, *pull.keys, pull.rows)
        return Finished(Receipt(self._steps, missing))

    def close(self) -> None:
        """The files are unmapped with the last reference, as other threads may be reading them."""
