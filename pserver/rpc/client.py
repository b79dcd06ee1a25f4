"""Parameters on gRPC servers."""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from slotrain.errors import InputError
from slotrain.proto import pserver_pb2 as messages
from slotrain.pserver.config import StoreConfig, Tls
from slotrain.pserver.faults import StoreError
from slotrain.pserver.kernels.layout import SHARDS
from slotrain.pserver.parameters import Parameters
from slotrain.pserver.rpc import wire
from slotrain.pserver.rpc.link import Link
from slotrain.pserver.rpc.relay import Relay
from slotrain.pserver.rpc.remote import Peers, RemotePartition
from slotrain.pserver.snapshots.shares import Host
from slotrain.pserver.store import Store
from slotrain.pserver.table.checks import Shapes
from slotrain.pserver.table.rows import record_shapes

#: An abort does not wait long for a server, which may be the very thing that is lost.
_ABORT_TIMEOUT_S = 1.0
#: A server that is opened for the first time may have to compile its kernels.
_OPEN_TIMEOUT_S = 120.0


class RemoteParameters(Parameters):
    """Sets the servers up, or joins the store that they have.

    Every process of a job makes its own, with the same config and the addresses in the same order.
    A server that is lost or silent is an `UnreachableError` that names it.
    """

    def __init__(
        self,
        config: StoreConfig,
        addresses: Sequence[str],
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        if isinstance(addresses, str) or not 0 < len(set(addresses)) == len(addresses) <= SHARDS:
            raise InputError(f"the servers must be a list of 1 to {SHARDS} different addresses")
        wire.keep_freed_memory()
        self._token, self._tls = token, tls
        self._links = [Link(address, token, tls, config.timeout_s) for address in addresses]
        self._shapes = Shapes(config.tables, config.dense_size)
        self._relays: weakref.WeakSet[Relay] = weakref.WeakSet()
        self._relays_lock = threading.Lock()
        super().__init__(config, [RemotePartition(config, link) for link in self._links])
        with ThreadPoolExecutor(len(addresses)) as threads:
            try:
                list(threads.map(self._open, range(len(addresses))))
            except BaseException:
                self.close()
                raise

    def _open(self, number: int) -> None:
        link = self._links[number]
        # A server of an earlier release refuses a setting that it does not know.
        config_json = self.config.model_dump_json(exclude={"disk"}, exclude_defaults=True)
        request = messages.OpenRequest(
            config_json=config_json, number=number, servers=len(self._links)
        )
        reply = link.call("Open", request, timeout_s=_OPEN_TIMEOUT_S)
        if self.config.disk and not reply.has_disk:
            raise InputError(f"the parameter server at {link.address} was started without --disk")
        link.store_id = reply.store_id

    @property
    def peers(self) -> Peers:
        store_ids = {link.address: link.store_id for link in self._links}
        return Peers(self.config, store_ids, self._token, self._tls)

    def use_hosts(self, hosts: Sequence[Host]) -> None:
        """Have the servers write and read their own shards, where they can reach the folder."""
        self._servers = self._servers._replace(hosts=hosts)

    def connect(self) -> Store:
        return self._relay(self._shapes, 1, overlaps=True).stores[0]

    def connect_team(self, workers: int) -> Relay:
        return self._relay(self._shapes, workers, overlaps=self.config.mode == "async")

    def connect_records(self) -> Relay:
        """For exchanges of whole records, by the tables' only writer."""
        return self._relay(record_shapes(self.config), 1, overlaps=True)

    def _relay(self, shapes: Shapes, stores: int, overlaps: bool) -> Relay:
        # Connections of a worker's own, which can be cut without harm to others.
        relay = Relay(self.config, self.peers.links, shapes, stores, overlaps)
        with self._relays_lock:
            self._relays.add(relay)
        return relay

    def _own_relays(self) -> list[Relay]:
        with self._relays_lock:
            return list(self._relays)

    def abort(self, reason: str) -> None:
        def tell(link: Link) -> None:
            request = messages.AbortRequest(reason=wire.clipped(reason))
            with contextlib.suppress(StoreError):
                link.call("Abort", request, timeout_s=_ABORT_TIMEOUT_S)

        with ThreadPoolExecutor(len(self._links)) as threads:
            list(threads.map(tell, self._links))
        for relay in self._own_relays():
            relay.interrupt(reason)

    def close(self) -> None:
        for relay in self._own_relays():
            relay.close()
        for link in self._links:
            link.close()


class JobParameters(RemoteParameters):
    """For a job's worker process, whose driver aborts the servers.

    One that was given up, and wakes later, must not be able to stop those that took over.
    """

    def abort(self, reason: str) -> None:
        for relay in self._own_relays():
            relay.interrupt(reason)
        self.close()
