"""Eviction, led by the worker that pushed part 0 of the step.

`max_keys` holds for a whole table, so the servers' candidates are ranked in one place. That makes
the choice the same on any number of servers.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from slotrain.pserver.config import StoreConfig
from slotrain.pserver.partition import Holder, Sweep, lowest_of

#: Keys that are ranked and removed at a time.
ROUND_KEYS = 1 << 22


def sweep(holders: Sequence[Holder], config: StoreConfig, due: Sweep) -> None:
    with ThreadPoolExecutor(len(holders)) as pool:
        censuses = list(pool.map(lambda holder: holder.expire(due), holders))

        def evict(table: int, waiting: bool, count: int) -> None:
            ranked = pool.map(lambda holder: holder.lowest(due, table, waiting, count), holders)
            hashes = np.sort(lowest_of(list(ranked), count)[:, 1])
            list(pool.map(lambda holder: holder.remove(due, table, waiting, hashes), holders))

        for number, table in enumerate(config.tables):
            limit = table.settings.max_keys
            if limit is None or due.steps % table.settings.sweep_every_steps:
                continue
            shares = [census.tables[number] for census in censuses]
            for waiting in (False, True):
                excess = sum(share.waiting if waiting else share.keys for share in shares) - limit
                for left in range(excess, 0, -ROUND_KEYS):
                    evict(number, waiting, min(left, ROUND_KEYS))
    for holder in holders:
        holder.end_sweep(due)
