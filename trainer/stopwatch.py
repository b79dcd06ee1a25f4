"""Where a worker's time goes, and what to change about it."""

import time
from collections import Counter
from collections.abc import Mapping

_STAGES = ("data", "staging", "compute", "exchange")


class Stopwatch:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self.start()

    def start(self) -> None:
        self._since = time.perf_counter()

    def lap(self, stage: str) -> None:
        """Charge the time since the last lap to a stage."""
        now = time.perf_counter()
        self._seconds[stage] += now - self._since
        self._since = now

    def take(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, dict.fromkeys(_STAGES, 0.0)
        return seconds


def added(*seconds: Mapping[str, float]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in seconds:
        total.update(part)
    return dict(total)


def shares_of(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {stage: part / total for stage, part in seconds.items()} if total else {}


def bottleneck(shares: Mapping[str, float], on_cluster: bool, is_async: bool) -> str | None:
    if not shares:
        return None
    stage = max(shares, key=shares.__getitem__)
    readers = "raise cluster.readers" if on_cluster else "speed up any data.pipe_command"
    exchange = ["raise cluster.servers"] * on_cluster + ["raise train.batch_size"]
    exchange += ["try train.mode: async"] * (not is_async)
    activity, remedy = {
        "data": ("waiting for data", f"{readers}, or use data.dataset: in_memory"),
        "staging": ("finding each batch's distinct keys", "raise train.workers, given more cores"),
        "compute": ("computing the network", "raise train.workers, given more cores"),
        "exchange": ("in pulls, pushes and the barrier", ", or ".join(exchange)),
    }[stage]
    return f"Workers spent {shares[stage]:.0%} of their time {activity}: {remedy}."
