"""Eviction, led by the worker that pushed part 0 of the step.

`max_keys` holds for a whole table, so the servers' candidates are ranked in one place. That makes
the choice the same on any number of servers.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from slotrain.pserver.config import StoreConfig
from slotrain.pserver.table.partition import AnyPartition, Sweep, lowest_of

#: Keys that are ranked and removed at a time.
ROUND_KEYS = 1 << 22


def sweep(partitions: Sequence[AnyPartition], config: StoreConfig, due: Sweep) -> None:
    with ThreadPoolExecutor(len(partitions)) as pool:
        all_stats = list(pool.map(lambda one: one.expire(due), partitions))

        def evict(table: int, waiting: bool, count: int) -> None:
            ranked = pool.map(lambda one: one.lowest(due, table, waiting, count), partitions)
            hashes = np.sort(lowest_of(list(ranked), count)[:, 1])
            list(pool.map(lambda one: one.remove(due, table, waiting, hashes), partitions))

        for number, table in enumerate(config.tables):
            limit = table.settings.max_keys
            if (
                limit is None
                or table.settings.frozen
                or due.steps % table.settings.sweep_every_steps
            ):
                continue
            shares = [own.tables[number] for own in all_stats]
            for waiting in (False, True):
                excess = sum(share.waiting if waiting else share.keys for share in shares) - limit
                for left in range(excess, 0, -ROUND_KEYS):
                    evict(number, waiting, min(left, ROUND_KEYS))
    for partition in partitions:
        partition.end_sweep(due)
