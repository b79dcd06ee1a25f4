"""What a job's driver does with the parameters, whether they are embedded or on servers.

    parameters = EmbeddedParameters(config)    # or RemoteParameters(config, addresses, token)
    parameters.load(folder)                    # if there is something to go on from
    parameters.set_dense(weights)              # async mode
    parameters.start_at(generation, step)
    store = parameters.connect()               # one for each worker

To roll back: `abort`, let the workers stop, `load` or `clear`, `set_dense`, and `start_at` with a
higher generation.
"""

import abc
import os
from collections.abc import Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np

from slotrain._native import F32, U64
from slotrain._storage import Folder
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.snapshots.loading import Loaded, load
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.pserver.snapshots.saving import Known, Saving, as_saved
from slotrain.pserver.snapshots.shares import Servers
from slotrain.pserver.store import Keys, Store, Team
from slotrain.pserver.table.checks import Shapes
from slotrain.pserver.table.cuts import View
from slotrain.pserver.table.disk import DiskStats
from slotrain.pserver.table.partition import AnyPartition, Cut, ServerPart, StoreStats
from slotrain.pserver.table.records import TableStats, between, hashes_of, new_records
from slotrain.pserver.table.rows import cell_count

_KNOWN_MAX = 64

Place = str | os.PathLike[str]


class PendingSave(NamedTuple):
    """Any thread may call these."""

    finish: Callable[[], None] = lambda: None
    cancel: Callable[[], None] = lambda: None


class _Uncut:
    def __init__(self, partition: AnyPartition) -> None:
        self.stats, self.export_cut = partition.stats, partition.export_cut

    def cut(self, view: View) -> Cut:
        return Cut(self.stats())


class Parameters(abc.ABC):
    def __init__(self, config: StoreConfig, partitions: Sequence[AnyPartition]) -> None:
        self.config = config
        self._partitions, self._servers = partitions, Servers(partitions)
        #: By folder, the latest snapshots that were saved or loaded here.
        self._known: dict[str, Known] = {}

    @abc.abstractmethod
    def connect(self) -> Store:
        """A store for one worker thread."""

    def connect_team(self, workers: int) -> Team:
        return Team([self.connect() for _ in range(workers)])

    def steps(self) -> int:
        """Those that the tables have had, in all jobs."""
        return self._partitions[0].stats().steps

    @abc.abstractmethod
    def abort(self, reason: str) -> None:
        """Fail every waiting push, and all later ones until `start_at`, with this reason.

        Any thread may call it, and it raises nothing even if servers are lost.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Free embedded tables, or hang up on servers, which keep theirs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def start_at(self, generation: int, step: int) -> None:
        """Expect this step next, and refuse older generations. At first both are 0."""
        for partition in self._partitions:
            partition.start_at(generation, step)

    def set_dense(self, weights: F32) -> None:
        """Set the flat weights to which async workers add their changes."""
        Shapes((), self.config.dense_size).check_weights(weights)
        for number, partition in enumerate(self._partitions):
            own = ServerPart(number, len(self._partitions)).dense(len(weights))
            partition.set_dense(weights[own])

    def get_dense(self) -> F32:
        """Async mode: the weights with every change added. Sync workers have their own."""
        return np.concatenate([partition.get_dense() for partition in self._partitions])

    def stats(self) -> dict[str, TableStats]:
        """By table, over all servers. It may be called while workers train."""
        names = [table.name for table in self.config.tables]
        return dict(zip(names, self._servers.stats().tables, strict=True))

    def disk_stats(self) -> DiskStats:
        return self._servers.stats().disk

    def prefetch(self, keys: Keys) -> None:
        """Have rows read from the servers' disks, ahead of their pull. Any thread may call it."""
        if (count := len(self._partitions)) == 1:
            return self._partitions[0].prefetch(keys)
        owners = (hashes_of(keys.values) >> np.uint64(56)) * np.uint64(count) >> np.uint64(8)

        def ask(server: int) -> None:
            own = np.flatnonzero(owners == server)
            self._partitions[server].prefetch(Keys(keys.values[own], own.searchsorted(keys.starts)))

        with ThreadPoolExecutor(count) as threads:
            list(threads.map(ask, range(count)))

    def clear(self) -> None:
        """Drop every key, as before the first step."""
        for partition in self._partitions:
            partition.clear(StoreStats(0, []))

    def save(self, folder: Place, parent: Place | None = None) -> None:
        """Write the tables, but not the dense weights, to a path or URL. No push may be in flight.

        With a `parent`, an earlier snapshot, only what differs from it is written. The files are
        the same on any number of servers, and replace a snapshot in `folder` atomically.
        """
        self.begin_save(Folder(folder), None if parent is None else Folder(parent)).finish()

    def save_while_idle(self, folder: Place) -> None:
        """As `save`, but with no cut, of which servers hold one. So many clients may at once."""
        partitions: list[Any] = [_Uncut(partition) for partition in self._partitions]
        Saving(Servers(partitions), self.config).finish(Folder(folder))

    def begin_save(
        self,
        folder: Folder,
        parent: Folder | None = None,
        in_background: bool = False,
        shrunk: Shrunk | None = None,
    ) -> PendingSave:
        """As `save`, but pushes may go on once this returns. The next cut ends this one."""
        saving = Saving(self._servers, self.config, self._known.get(str(parent)), shrunk)

        def finish() -> None:
            self._remember(folder, saving.finish(folder, parent, in_background))

        if saving.holds:
            return PendingSave(finish, saving.cancel)
        finish()
        return PendingSave()

    def load(self, folder: Place, *, without: Container[str] = ()) -> Loaded:
        """Replace the tables by a snapshot's, matched by name. Call `start_at` afterwards.

        A damaged snapshot, or one with another width for a table, is an `InputError`. Its tables
        that `without` names are passed over.
        """
        snapshot = Snapshot(Folder(folder))
        loaded = load(self._servers, self.config, snapshot, without)
        forms = {as_saved(table).form for table in self.config.tables}
        if not loaded.fresh_optimizer and all(
            table.form in forms and table.name in loaded.keys for table in snapshot.manifest.tables
        ):
            # From this cut on the servers note what changes, so the next save can be a delta.
            saving = Saving(self._servers, self.config)
            saving.cancel()
            self._remember(snapshot.folder, saving.known_as(snapshot.manifest.checksum))
        return loaded

    def insert(self, table: str, keys: U64, weights: F32, expected: int) -> None:
        """Give distinct keys rows that no step has seen. The table will have `expected` in all."""
        number = [own.name for own in self.config.tables].index(table)
        cells = cell_count(self.config.tables[number], waiting=False)
        records = new_records(keys, weights, cells, self.steps())
        for server, partition in enumerate(self._partitions):
            part = ServerPart(server, len(self._partitions))
            own = records.where(between(records.hashes, part.first, part.last))
            partition.insert(number, False, own, expected)

    def _remember(self, folder: Folder, known: Known) -> None:
        self._known = dict([*self._known.items(), (str(folder), known)][-_KNOWN_MAX:])
