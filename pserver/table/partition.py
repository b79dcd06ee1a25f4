"""One server's share of the parameters, or all of them when embedded. It knows no transport."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import types

from slotrain._native import F32, U64
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.faults import BadRequestError
from slotrain.pserver.kernels import cold, loans, step
from slotrain.pserver.kernels.layout import LANES, SHARDS, STEPS_MAX
from slotrain.pserver.kernels.order import WAITING
from slotrain.pserver.store import Keys, Pull, Push, PushId, Timing
from slotrain.pserver.table.channel import Channel, Summed
from slotrain.pserver.table.checks import NO_FLOATS, Shapes, pinned
from slotrain.pserver.table.cuts import View
from slotrain.pserver.table.disk import DiskStats
from slotrain.pserver.table.log import check_folder
from slotrain.pserver.table.push_order import Applied, PushOrder
from slotrain.pserver.table.recall import Recall
from slotrain.pserver.table.records import (
    LAST_STEP,
    WEIGHTS,
    HashRange,
    Records,
    TableStats,
    hash_ranges,
    hashes_of,
    range_bits,
)
from slotrain.pserver.table.rows import record_shapes
from slotrain.pserver.table.tables import HostTables


def exchange_kernel() -> Any:
    return pinned(step.exchange, *[types.int64] * 3, types.boolean, types.float32[::1])


class ServerPart(NamedTuple):
    """Server `number` of `servers`. It has a run of the shards, and a slice of the dense floats."""

    number: int = 0
    servers: int = 1

    def dense(self, size: int) -> slice:
        return slice(size * self.number // self.servers, size * (self.number + 1) // self.servers)

    @property
    def first(self) -> int:
        """The least hash of the shards for which `shard * servers // SHARDS` is `number`."""
        return -(-self.number * SHARDS // self.servers) << 56

    @property
    def last(self) -> int:
        return ServerPart(self.number + 1, self.servers).first - 1

    @property
    def shards(self) -> range:
        return range(self.first >> 56, (self.last >> 56) + 1)


class StoreStats(NamedTuple):
    steps: int
    tables: list[TableStats]
    disk: DiskStats = DiskStats()


class Cut(NamedTuple):
    stats: StoreStats
    #: Whether exports show the tables as they were then. Otherwise no push may come until the last.
    held: bool = False
    #: At most so many keys differ from the earlier cut. None if that is not known.
    changed: int | None = None


class Outcome(NamedTuple):
    version: int
    missing: int
    #: If not 0, the pull was not served: the caller must first run the sweep at these steps.
    sweep: int
    timing: Timing


class Sweep(NamedTuple):
    """Names a sweep, so that one from before a rollback cannot evict from the restored tables."""

    generation: int
    #: The steps that the tables have had.
    steps: int


class AnyPartition(Protocol):
    """What the driver asks of a partition, near or far. Every call can be repeated."""

    def start_at(self, generation: int, step: int) -> None: ...

    def set_dense(self, weights: F32) -> None: ...

    def get_dense(self) -> F32: ...

    def stats(self) -> StoreStats: ...

    def prefetch(self, keys: Keys) -> None:
        """Read these keys' records from any disk, as they will soon be pulled."""

    def clear(self, history: StoreStats) -> None:
        """Drop every key, and take over the steps and the counts of rows admitted and evicted."""

    def cut(self, view: View) -> Cut:
        """Hold the tables as they are, in place of any earlier cut. No push may be in flight."""

    def export_cut(
        self, table: int, waiting: bool, hash_range: HashRange, view: View
    ) -> tuple[Records, U64]: ...

    def release(self, cut: int, hash_range: HashRange) -> None: ...

    def insert(self, table: int, waiting: bool, records: Records, expected: int) -> None: ...

    def expire(self, sweep: Sweep) -> StoreStats:
        """Evict by age and by score from the tables whose sweep is due."""

    def lowest(self, sweep: Sweep, table: int, waiting: bool, count: int) -> U64:
        """The (rank, hash) of the `count` records that are first to go, in no order."""

    def remove(self, sweep: Sweep, table: int, waiting: bool, hashes: U64) -> None: ...

    def end_sweep(self, sweep: Sweep) -> None: ...


def lowest_of(ranked: Sequence[U64], count: int) -> U64:
    """The `count` least of some lists of (rank, hash)."""
    pairs = np.concatenate(ranked)
    if len(pairs) <= count:
        return pairs
    ranks = pairs[:, 0]
    edge = np.partition(ranks, count - 1)[count - 1]
    below, tied = pairs[ranks < edge], pairs[ranks == edge]
    return np.concatenate([below, tied[np.argsort(tied[:, 1])[: count - len(below)]]])


class Partition:
    def __init__(self, config: StoreConfig, part: ServerPart) -> None:
        self.config = config
        self.part = part
        dense = part.dense(config.dense_size)
        if config.disk:
            check_folder(config.disk)
        self.tables = HostTables(config, np.zeros(dense.stop - dense.start, "f4"), part.shards)
        self.shapes = Shapes(config.tables, len(self.tables.dense))
        self.record_shapes = record_shapes(config)
        self.order = PushOrder(config, self.tables.address)
        self._recall = Recall(self.shapes.widths)
        #: The calls under way that may change the tables.
        self._writers, self._writer_left = 0, threading.Condition(threading.Lock())

    def channel(self, records: bool = False) -> Channel:
        part, shards = self.part, np.arange(SHARDS)
        lanes = np.where(shards * part.servers // SHARDS == part.number, shards % LANES, LANES)
        self._exchange = exchange_kernel()
        return Channel(self.record_shapes if records else self.shapes, lanes, LANES)

    def exchange(
        self,
        channel: Channel,
        push: Push | None,
        pull: Pull | None,
        dense_out: F32 | None,
        count: int = 1,
        earlier: Sequence[Summed] = (),
    ) -> Outcome:
        """`push` is the sum of `count`, and is applied after the `earlier` ones.

        `dense_out` goes with their dense floats, and may be the same array as the push's.
        """
        order, recall = self.order, self._recall
        channel.stage(push, pull, count, earlier)
        if push is None and pull and pull.training and recall.step is not None:
            recall.serve(pull)
            return Outcome(order.version, 0, 0, Timing())
        if push and channel.pulled and push.id[:2] == (order.generation, channel.pulled[0]):
            recall.keep(push.id, channel.pulled[1])
        coming = push.id.step + 1 if push else order.due
        with self._writing():
            outcome = self._exchange_staged(channel, push, pull, dense_out, count, earlier)
        if order.is_sync and pull and pull.training and not outcome.sweep:
            channel.pulled = coming, pull
        return outcome

    def _exchange_staged(
        self,
        channel: Channel,
        push: Push | None,
        pull: Pull | None,
        dense_out: F32 | None,
        count: int,
        earlier: Sequence[Summed],
    ) -> Outcome:
        tables, order, sweep = self.tables, self.order, 0
        if push is None:
            outcome = self._run(tables, channel, None, True, NO_FLOATS)
            if tables.disk:
                tables.check_budget()
            return outcome
        if dense_out is None:
            dense_out = NO_FLOATS
        elif order.is_sync and count == self.config.workers and push.dense is not None:
            if dense_out is not push.dense:
                dense_out[:] = push.dense
            dense_out = NO_FLOATS
        if order.sweep_periods:
            sweep = self._first_sweep([*earlier, Summed(push, count)])
        tables.check_budget()
        outcome = self._run(tables, channel, push.id, not sweep, dense_out, count)
        tables.check_budget()
        if not sweep:
            return outcome
        if not order.is_sync or (earlier[0].push if earlier else push).id.part == 0:
            return outcome._replace(sweep=sweep)
        order.await_sweep(push.id, sweep)
        return self.exchange(channel, None, pull, None)._replace(timing=outcome.timing)

    def exchange_records(
        self, channel: Channel, push: Push | None, pull: Pull | None, count: int
    ) -> Outcome:
        """Take back records that have had `count` steps elsewhere, and then lend others."""
        tables, order, sweeps, began = self.tables, self.order, [], time.perf_counter()
        channel.stage(push, pull)
        if push is not None:
            tables.check_budget()
            sweeps = order.expect_sweeps(push.id, count)
            with order.whole_steps(push.id, count) as is_new:
                if is_new:
                    tables.move_records(channel, loans.TAKE_BACK)
            tables.check_budget()
        written = time.perf_counter()
        if pull is not None and not sweeps:
            tables.move_records(channel, loans.READ)
        timing = Timing(0, written - began, time.perf_counter() - written)
        return Outcome(order.version, 0, min(sweeps, default=0), timing)

    def _first_sweep(self, pushes: Sequence[Summed]) -> int:
        order = self.order
        sweeps = [
            order.expect_sweeps(push.id, 1 if order.is_sync else count)
            for push, count in pushes
            if order.is_sync or push.id.part == 0
        ]
        return min((steps for own in sweeps for steps in own), default=0)

    def _run(
        self,
        tables: HostTables,
        channel: Channel,
        push: PushId | None,
        pulls: bool,
        dense_out: F32,
        count: int = 1,
    ) -> Outcome:
        order, waited_s, status = self.order, 0.0, WAITING
        arguments = tables.address, order.address, channel.address, pulls, dense_out
        try:
            while status == WAITING:
                status, version, missing, barrier_s, push_s, pull_s = self._exchange(*arguments)
                waited_s += barrier_s
                if push and status == WAITING and waited_s > self.config.timeout_s:
                    order.time_out(push)
        except BaseException:
            if push and order.is_sync and status == WAITING:
                order.withdraw(push)
                self._exchange(*arguments)  # The step may have become whole meanwhile.
            raise
        if push and status:
            raise order.refusal(status, push, count)
        return Outcome(version, missing, 0, Timing(waited_s, push_s, pull_s))

    def start_at(self, generation: int, step: int) -> None:
        self.order.start_at(generation, step)
        self._recall.clear()

    def resume(self, generation: int) -> Applied:
        """Refuse older generations, and say which steps they got as far as to have applied."""
        self.abort("the workers are regrouping")
        with self._writer_left:
            self._writer_left.wait_for(lambda: not self._writers)
        self._recall.step = None
        return self.order.resume(generation)

    def repeat(self, step: int) -> None:
        """Sync mode: until `start_at`, training pulls get the rows that this step began with."""
        self._recall.step = step if step < self.order.due else None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._writer_left:
            self._writers += 1
        try:
            yield
        finally:
            with self._writer_left:
                self._writers -= 1
                self._writer_left.notify_all()

    def abort(self, reason: str) -> None:
        self.order.abort(reason)

    def set_dense(self, weights: F32) -> None:
        self.shapes.check_weights(weights)
        self.tables.dense[:] = weights

    def get_dense(self) -> F32:
        return self.tables.dense.copy()

    def stats(self) -> StoreStats:
        tables = self.tables
        disk = tables.disk.stats() if tables.disk else DiskStats()
        return StoreStats(self.order.steps, tables.stats(), disk)

    def prefetch(self, keys: Keys) -> None:
        count, tables = self.shapes.measure(keys)[0], self.tables
        if tables.disk:
            numbers = np.repeat(np.arange(len(keys.starts) - 1), np.diff(keys.starts))
            tables.disk.fetch(numbers, hashes_of(keys.values[:count]), cold.AHEAD_OF_STEPS)

    def clear(self, history: StoreStats) -> None:
        if len(history.tables) not in (0, len(self.config.tables)):
            raise BadRequestError(f"counts came for {len(history.tables)} tables")
        if not 0 <= history.steps <= STEPS_MAX:
            raise BadRequestError(f"a table cannot have had {history.steps} steps")
        tables = HostTables(self.config, self.get_dense(), self.part.shards)
        for number, stats in enumerate(history.tables):
            tables.set_history(number, stats.admitted, stats.evicted)
        self.order.replace_tables(tables.address, history.steps)
        self.tables = tables

    def cut(self, view: View) -> Cut:
        if not view.cut:
            raise BadRequestError("a cut needs a number other than 0")
        tables, stats = self.tables, self.stats()
        if not tables.cut(view.cut, stats.steps):
            return Cut(stats)
        return Cut(stats, True, tables.cuts.changed_since(view.since))

    def export_cut(
        self, table: int, waiting: bool, hash_range: HashRange, view: View
    ) -> tuple[Records, U64]:
        return self.tables.export_cut(table, waiting, hash_range, view)

    def release(self, cut: int, hash_range: HashRange) -> None:
        self.tables.cuts.release(cut, hash_range)

    def insert(self, table: int, waiting: bool, records: Records, expected: int) -> None:
        self.tables.insert(table, waiting, records, expected)

    def _tables_for(self, sweep: Sweep) -> HostTables:
        tables = self.tables
        self.order.check_sweep(*sweep)
        return tables

    def expire(self, sweep: Sweep) -> StoreStats:
        with self._writing():
            self._expire(self._tables_for(sweep), sweep.steps)
        return self.stats()

    def _expire(self, tables: HostTables, steps: int) -> None:
        for number, table in enumerate(self.config.tables):
            settings = table.settings
            if not settings.evicts or steps % settings.sweep_every_steps:
                continue
            for waiting in (False, True) if settings.max_unseen_steps or settings.min_score else ():
                for records in self._pieces(tables, number, waiting):
                    doomed = tables.scores(number, records, steps) < settings.min_score
                    if settings.max_unseen_steps:
                        unseen = steps - 1 - records.cells[:, LAST_STEP].astype(np.int64)
                        doomed |= unseen > settings.max_unseen_steps
                    tables.remove(number, waiting, records.hashes[doomed])

    def lowest(self, sweep: Sweep, table: int, waiting: bool, count: int) -> U64:
        if count < 1:
            raise BadRequestError(f"cannot rank {count} records")
        tables, kept = self._tables_for(sweep), [np.empty((0, 2), np.uint64)]
        for records in self._pieces(tables, table, waiting):
            # Floats from 0 up are in the order of their bits. Of equal scores, the older goes.
            scores = tables.scores(table, records, sweep.steps).view(np.uint32).astype(np.uint64)
            ranks = scores << np.uint64(32) | records.cells[:, LAST_STEP]
            kept.append(np.stack([ranks, records.hashes], axis=1))
            if sum(map(len, kept)) > 2 * count:
                kept = [lowest_of(kept, count)]
        return lowest_of(kept, count)

    def remove(self, sweep: Sweep, table: int, waiting: bool, hashes: U64) -> None:
        with self._writing():
            self._tables_for(sweep).remove(table, waiting, hashes)

    def end_sweep(self, sweep: Sweep) -> None:
        self.order.end_sweep(*sweep)

    def _pieces(self, tables: HostTables, table: int, waiting: bool) -> Iterator[Records]:
        size = 4 * min(tables.cell_count(table, waiting), WEIGHTS) * tables.count(table, waiting)
        for hash_range in hash_ranges(range_bits(size * self.part.servers)) if size else ():
            yield tables.export(table, waiting, hash_range, counts_only=True)
