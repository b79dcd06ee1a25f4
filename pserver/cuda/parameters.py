"""Embedded parameters for one worker, whose tables live on its GPU for as long as they fit."""

import logging
from collections.abc import Container

from slotrain._native import F32
from slotrain._native.cuda.device import Device, DeviceMemoryError
from slotrain._storage import Folder
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.cuda.overlap import OverlappingParameters
from slotrain.pserver.cuda.tables import DeviceTables
from slotrain.pserver.parameters import PendingSave, Place
from slotrain.pserver.snapshots.loading import Loaded
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.pserver.store import Finished, Pending, Pull, Push, Receipt, Store
from slotrain.pserver.table.records import HashRange, TableStats

log = logging.getLogger(__name__)

_ALL = HashRange(0, 0)


def why_not_on_device(config: StoreConfig) -> str | None:
    if config.workers > 1:
        return f"{config.workers} workers share them"
    if config.budget_bytes or config.disk:
        return f"tables.{'disk' if config.disk else 'server_memory_gb'} is set"
    if any(table.settings.precision != "fp32" for table in config.tables):
        return "rows in fp16 have no GPU kernels"
    trained = [table.settings for table in config.tables if not table.settings.frozen]
    if any(settings.evicts or settings.admit_after > 1 for settings in trained):
        return "admission and eviction run there"
    return None


class DeviceParameters(OverlappingParameters):
    """The rows are in the host's tables or in the device's, which the worker's first step fills.

    Snapshots pass through the host's tables, so their files are those that the CPU writes.
    """

    def __init__(self, config: StoreConfig, device: Device) -> None:
        super().__init__(config)
        self.device = device
        #: None while the rows are on the host.
        self.tables: DeviceTables | None = None
        self._stays_on_host = False

    def connect(self) -> "DeviceStore":
        return DeviceStore(self, super().connect())

    def move_in(self) -> DeviceTables | None:
        """The tables on the device, or None if they have to stay on the host."""
        if self.tables is not None or self._stays_on_host:
            return self.tables
        store_stats = self._partition.stats()
        if any(stats.waiting for stats in store_stats.tables):
            self._stay("they hold keys that wait for admission")
            return None
        try:
            tables = DeviceTables(self.device, self.config, store_stats)
            for number, stats in enumerate(store_stats.tables):
                if stats.keys:
                    tables.fill(number, self._partition.tables.export(number, False, _ALL))
        except DeviceMemoryError:
            self._stay(f"they do not fit gpu:{self.device.number}")
            return None
        # In this order, since another thread may be asking for `stats`.
        self.tables = tables
        super().clear()
        return tables

    def move_out(self, reason: str, generation: int, step: int) -> None:
        """Go on in host memory for good, with this step next."""
        if self.tables is not None:
            self._copy_out(self.tables)
            self.tables = None
            self.start_at(generation, step)
            self._stay(reason)

    def merge_dense(self, change: F32) -> None:
        """As an async push does: add the change, and overwrite it with the weights."""
        change += self.get_dense()
        self.set_dense(change)

    def stats(self) -> dict[str, TableStats]:
        tables = self.tables  # read once, since the worker may move the rows meanwhile
        if tables is None:
            return super().stats()
        names = [table.name for table in self.config.tables]
        return dict(zip(names, tables.stats().tables, strict=True))

    def clear(self) -> None:
        self.tables = None
        super().clear()

    def begin_save(
        self,
        folder: Folder,
        parent: Folder | None = None,
        in_background: bool = False,
        shrunk: Shrunk | None = None,
    ) -> PendingSave:
        """It is done at once, since moving the rows between host and device would end the cut."""
        try:
            if self.tables is not None:
                self._copy_out(self.tables)
            elif self._stays_on_host:
                return super().begin_save(folder, parent, in_background, shrunk)
            super().begin_save(folder, parent, in_background, shrunk).finish()
        finally:
            if self.tables is not None:
                super().clear()
        return PendingSave()

    def load(self, folder: Place, *, without: Container[str] = ()) -> Loaded:
        loaded = super().load(folder, without=without)
        self.tables = None
        return loaded

    def _copy_out(self, tables: DeviceTables) -> None:
        store_stats = tables.stats()
        self._partition.clear(store_stats)
        for number, stats in enumerate(store_stats.tables):
            if stats.keys:
                self._partition.insert(number, False, tables.export(number), stats.keys)

    def _stay(self, reason: str) -> None:
        self._stays_on_host = True
        log.warning("the tables are in host memory from here on, since %s", reason)


class DeviceStore:
    """Serves the host's buffers. A worker on the device reaches the tables by `parameters`."""

    def __init__(self, parameters: DeviceParameters, host: Store) -> None:
        self.parameters, self._host = parameters, host
        self.overlaps = host.overlaps

    def exchange(self, push: Push | None, pull: Pull | None) -> Pending:
        if push is not None:
            self.parameters.move_out("the host pushes to them", push.id.generation, push.id.step)
        tables = self.parameters.tables
        if tables is None:
            return self._host.exchange(push, pull)
        return Finished(Receipt(tables.steps, tables.pull(pull) if pull else 0))

    def close(self) -> None:
        self._host.close()
