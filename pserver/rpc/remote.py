"""A server's partition as the driver and a sweep see it, through a link."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slotrain._native import F32, U64
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import StoreConfig, Tls
from slotrain.pserver.faults import BadRequestError, OverBudgetError
from slotrain.pserver.rpc import wire
from slotrain.pserver.rpc.link import Link
from slotrain.pserver.store import Keys
from slotrain.pserver.table.cuts import View
from slotrain.pserver.table.partition import Cut, StoreStats, Sweep
from slotrain.pserver.table.records import HashRange, Records
from slotrain.pserver.table.rows import cell_count


class RemotePartition:
    def __init__(self, config: StoreConfig, link: Link) -> None:
        self._config, self._link = config, link

    def start_at(self, generation: int, step: int) -> None:
        self._link.call("StartAt", messages.StartAtRequest(generation=generation, step=step))

    def set_dense(self, weights: F32) -> None:
        self._link.call("SetDense", messages.Dense(weights=weights.tobytes()))

    def get_dense(self) -> F32:
        reply = self._link.call("GetDense", messages.Done(), large_reply=True)
        return wire.array(reply.weights, np.float32, "weights")

    def stats(self) -> StoreStats:
        return wire.stats_in(self._link.call("Count", messages.Done()))

    def prefetch(self, keys: Keys) -> None:
        request = messages.Keys(values=keys.values.tobytes(), starts=keys.starts.tobytes())
        self._link.call("Prefetch", request)

    def clear(self, history: StoreStats) -> None:
        self._link.call("Clear", wire.stats_message(history))

    def cut(self, view: View) -> Cut:
        try:
            reply = self._link.call("Cut", messages.View(**view._asdict()))
        except BadRequestError:  # A server of release 0.1.0.
            return Cut(self.stats())
        changed = reply.changed if reply.HasField("changed") else None
        return Cut(wire.stats_in(reply.census), reply.held, changed)

    def export_cut(
        self, table: int, waiting: bool, hash_range: HashRange, view: View
    ) -> tuple[Records, U64]:
        selection = messages.Selection(table=table, waiting=waiting)
        request = messages.ExportRequest(
            selection=selection, view=view._asdict(), **hash_range._asdict()
        )
        try:
            reply = self._link.call("Export", request)
        except OverBudgetError:  # Pieces are slower, and nearly every range fits one message.
            reply = self._link.call("Export", request, large_reply=True)
        records = wire.records_in(reply, cell_count(self._config.tables[table], waiting))
        return records, wire.array(reply.removed, np.uint64, "removed")

    def release(self, cut: int, hash_range: HashRange) -> None:
        self._link.call(
            "Release", messages.ExportRequest(view={"cut": cut}, **hash_range._asdict())
        )

    def insert(self, table: int, waiting: bool, records: Records, expected: int) -> None:
        selection = messages.Selection(table=table, waiting=waiting)
        content = wire.records_message(records)
        request = messages.InsertRequest(selection=selection, records=content, expected=expected)
        self._link.call("Insert", request)

    def expire(self, sweep: Sweep) -> StoreStats:
        return wire.stats_in(self._link.call("Expire", messages.Sweep(**sweep._asdict())))

    def lowest(self, sweep: Sweep, table: int, waiting: bool, count: int) -> U64:
        selection = messages.Selection(table=table, waiting=waiting)
        request = messages.RankRequest(sweep=sweep._asdict(), selection=selection, count=count)
        reply = self._link.call("Rank", request, large_reply=True)
        return wire.array(reply.pairs, np.uint64, "pairs").reshape(-1, 2)

    def remove(self, sweep: Sweep, table: int, waiting: bool, hashes: U64) -> None:
        selection = messages.Selection(table=table, waiting=waiting)
        content = hashes.tobytes()
        request = messages.RemoveRequest(sweep=sweep._asdict(), selection=selection, hashes=content)
        self._link.call("Remove", request)

    def end_sweep(self, sweep: Sweep) -> None:
        self._link.call("EndSweep", messages.Sweep(**sweep._asdict()))


class Peers(NamedTuple):
    """How one server reaches the others of a store that is open."""

    config: StoreConfig
    #: By address.
    store_ids: dict[str, str]
    token: str | None
    tls: Tls | None

    def links(self) -> list[Link]:
        links = [Link(one, self.token, self.tls, self.config.timeout_s) for one in self.store_ids]
        for link in links:
            link.store_id = self.store_ids[link.address]
        return links

    @contextlib.contextmanager
    def partitions(self) -> Iterator[list[RemotePartition]]:
        with contextlib.ExitStack() as stack:
            links = [stack.enter_context(contextlib.closing(link)) for link in self.links()]
            yield [RemotePartition(self.config, link) for link in links]
