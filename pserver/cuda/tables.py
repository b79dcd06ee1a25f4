"""The memory of a set of tables on a device. tables.cu describes the layout."""

import collections
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slotrain._native import I64
from slotrain._native.cuda.device import Device, DeviceMemoryError
from slotrain._native.cuda.program import Array, CudaGraph, Launch
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.kernels import layout
from slotrain.pserver.store import Pull
from slotrain.pserver.table.partition import StoreStats
from slotrain.pserver.table.records import Records, TableStats
from slotrain.pserver.table.rows import cell_count, describe

TABLE_KERNELS = Path(__file__).parent
#: Row numbers are 32-bit, and an index has two slots a row.
_ROWS_MAX = 2**30
_TABLES = "the tables"
#: `Start` in tables.cu.
START = np.dtype([("start", "i8", 3)])


class Items(NamedTuple):
    """The keys of a pull and of the push that follows it."""

    #: Rows of `Start` in tables.cu: one for each table, and one for the end.
    starts: Array
    keys: Array
    #: Empty where the keys have no gaps between them.
    shows: Array
    #: Each item's row, which the pull notes for the push.
    found: Array


def item_starts(sizes: I64, first_keys: I64, widths: I64) -> I64:
    """The words of `START`, for tables with so many items."""
    starts = np.zeros((len(sizes) + 1, 3), np.int64)
    starts[1:, 0], starts[1:, 2] = sizes.cumsum(), (sizes * widths).cumsum()
    starts[:-1, 1] = first_keys
    return starts


class _Home(NamedTuple):
    slots: Array
    hashes: Array
    cells: Array


class DeviceTables:
    """They start empty, with the history of `store_stats`."""

    def __init__(self, device: Device, config: StoreConfig, store_stats: StoreStats) -> None:
        self._device, self._config, self._history = device, config, store_stats.tables
        self.steps = store_stats.steps
        count = len(config.tables)
        self.widths = np.array([table.width for table in config.tables], np.int64)
        settings = np.array([describe(table, config.seed) for table in config.tables], layout.TABLE)
        self._settings = Array(device, layout.TABLE).write(settings)
        self._homes = [self._home(table, 0) for table in range(count)]
        self._capacities = np.zeros(count, np.int64)
        self._addresses = Array(device, [("home", "i8", 4)]).resize(count)
        #: The rows of each table.
        self.counts = Array(device, np.int32).resize(count)
        #: The counts after the last step that has landed, and the most that each later one adds.
        self._known = np.zeros(count, np.int64)
        self._flying: collections.deque[I64] = collections.deque()
        self._which = Array(device, np.int64)
        indexing = Launch("index_rows", (self._addresses, self.counts, self._which), _TABLES)
        self._indexing = CudaGraph(device, [indexing])
        self._items, self._rows = self.new_items(), Array(device, np.float32)
        self._training = Array(device, np.int32)
        pulling = self.pull_launch(self._items, self._rows, self._training)
        self._pulling = CudaGraph(device, [pulling])

    def new_items(self) -> Items:
        kinds = START, np.uint64, np.int32, np.int32
        return Items(*(Array(self._device, np.dtype(kind)) for kind in kinds))

    def starts(self, items: Items, sizes: I64, first_keys: I64) -> tuple[np.ndarray, I64]:
        """The value of `items.starts` for tables with so many items, and where their rows begin."""
        starts = item_starts(sizes, first_keys, self.widths)
        items.found.resize(int(starts[-1, 0]))
        return starts.view(START), starts[:, 2]

    def pull_launch(self, items: Items, rows: Array, training: Array) -> Launch:
        return Launch("pull_rows", (rows, *self._reach(items), training), _TABLES)

    def push_launch(self, items: Items, gradients: Array, clicks: Array, step: Array) -> Launch:
        """`step` is two doubles: `next_step`, and the factor on the learning rates."""
        arguments = self.counts, gradients, *self._reach(items), clicks, step
        return Launch("push_rows", arguments, _TABLES)

    def pull(self, pull: Pull) -> int:
        """Fill the host's rows, and count the keys that have none."""
        items, (keys, bounds) = self._items, pull.keys
        starts, row_starts = self.starts(items, np.diff(bounds), bounds[:-1])
        self._rows.resize(1, int(row_starts[-1]))
        training = np.array([pull.training], np.int32)
        inputs = {items.starts: starts, items.keys: keys[: bounds[-1]], self._training: training}
        rows, found = self._pulling.run(inputs, [self._rows, items.found]).wait()
        pull.rows[: rows.size] = rows[0]
        return int((found < 0).sum())

    @property
    def next_step(self) -> int:
        return self.steps + len(self._flying)

    def make_room(self, keys: I64) -> None:
        """For a step that pushes at most so many keys to each table. Only growth waits."""
        most = sum(self._flying, self._known + keys)
        for table in np.flatnonzero(most > self._capacities).tolist():
            self._grow(table, 2 * int(most[table]))

    def took_off(self, keys: I64) -> None:
        self._flying.append(keys)

    def landed(self, counts: np.ndarray) -> None:
        """The oldest step in flight has been applied, and has left these counts."""
        self._flying.popleft()
        self._known, self.steps = counts.ravel().astype(np.int64), self.steps + 1

    def drop_flights(self) -> None:
        """The steps in flight have changed nothing, and will not."""
        self._flying.clear()

    def stats(self) -> StoreStats:
        tables = []
        counts = self._known.tolist()
        for rows, home, before in zip(counts, self._homes, self._history, strict=True):
            admitted = before.admitted + rows - before.keys
            size = sum(array.size_bytes for array in home)
            tables.append(TableStats(rows, admitted, 0, before.evicted, size))
        return StoreStats(self.steps, tables)

    def export(self, table: int) -> Records:
        home, rows = self._homes[table], int(self._known[table])
        hashes = home.hashes.read(rows).ravel()
        return Records(hashes, home.cells.read(rows)).where(hashes.argsort())

    def fill(self, table: int, records: Records) -> None:
        """Give an empty table its rows."""
        rows = len(records.hashes)
        home = self._home(table, rows + rows // 4)
        for array, values in zip(home[1:], records, strict=True):
            whole = np.ascontiguousarray(values)
            self._device.copy(array.address, whole.ctypes.data, whole.nbytes)
            self._device.wait()
        self._known[table] = rows
        self.counts.write(self._known)
        self._settle(table, home)

    def _reach(self, items: Items) -> tuple[Array, ...]:
        return items.found, self._settings, self._addresses, items.starts, items.keys, items.shows

    def _home(self, table: int, capacity: int) -> _Home:
        settings, device = self._config.tables[table], self._device
        if capacity > _ROWS_MAX:
            raise DeviceMemoryError(f"{settings.name} needs room for over {_ROWS_MAX:,} rows")
        return _Home(
            Array(device, np.int32).resize(2 * capacity),
            Array(device, np.uint64).resize(capacity),
            Array(device, np.uint32).resize(capacity, cell_count(settings, False)),
        )

    def _grow(self, table: int, capacity: int) -> None:
        old, new = self._homes[table], self._home(table, capacity)
        for target, source in zip(new[1:], old[1:], strict=True):
            self._device.copy(target.address, source.address, source.size_bytes)
        self._settle(table, new)

    def _settle(self, table: int, home: _Home) -> None:
        """Make `home`, which has the table's rows but no index yet, the table's."""
        homes = [*self._homes[:table], home, *self._homes[table + 1 :]]
        words = [(*(array.address for array in one), one.hashes.rows) for one in homes]
        self._addresses.write(np.array(words, np.int64).view(self._addresses.dtype))
        self._homes, self._capacities[table] = homes, home.hashes.rows
        self._indexing.run({self._which: np.array([table], np.int64)})
