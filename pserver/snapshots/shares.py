"""Each server does its share of a save or a load itself, or else its client does it for it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from slotrain.pserver.table.disk import DiskStats
from slotrain.pserver.table.partition import AnyPartition, ServerPart, StoreStats
from slotrain.pserver.table.records import HashRange, TableStats


class Host(Protocol):
    """Runs `work(servers, *values)` in a server's process. No RPC does, so none names a path."""

    def __call__(self, work: Callable[..., Any], /, *values: Any) -> Future[Any]: ...


class Servers(NamedTuple):
    partitions: Sequence[AnyPartition]
    #: One for each partition, or none.
    hosts: Sequence[Host] = ()

    def owners(self, hash_range: HashRange) -> list[ServerPart]:
        count = len(self.partitions)
        first, last = ((end >> 56) * count >> 8 for end in (hash_range.first, hash_range.last))
        return [ServerPart(number, count) for number in range(first, last + 1)]

    def stats(self) -> StoreStats:
        return total_of([partition.stats() for partition in self.partitions])


def total_of(shares: Sequence[StoreStats]) -> StoreStats:
    totals = np.sum([share.tables for share in shares], axis=0).tolist()
    disk = DiskStats(*np.sum([share.disk for share in shares], axis=0).tolist())
    return StoreStats(max(one.steps for one in shares), [TableStats(*row) for row in totals], disk)
