"""What `/metrics` says. Each process counts in files of its own, and any of them sums all."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from prometheus_client import Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from slotrain.trainer.server.model import ServedModel
from slotrain.trainer.server.tally import MEANINGS, read_tally

_BOUNDS_S = 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10
#: A key's weight in the share of unknown keys halves in this time.
_HALF_LIFE_S = 300
#: The weighted counts behind that share. They are summed over the processes, but not shown.
_RECENT = "slotrain_recent_keys"


class Metrics:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        requests = Counter("slotrain_requests", "Requests answered.", ["route", "status"])
        seconds = Histogram(
            "slotrain_request_seconds",
            "From a request's headers to its answer.",
            ["route"],
            buckets=_BOUNDS_S,
        )
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)
        self._rows = Counter("slotrain_rows", "Rows scored.")
        self._keys = Counter("slotrain_keys", "Keys looked up.", ["slot"])
        self._unknown = Counter("slotrain_unknown_keys", "Keys with no trained row.", ["slot"])
        self._recent = Gauge(_RECENT, "", ["slot", "kind"], multiprocess_mode="livesum")
        #: By the slots' names, the counts that are not in the files yet.
        self._pending: dict[tuple[str, ...], Any] = defaultdict(int)
        self._weighted: dict[str, Any] = defaultdict(lambda: np.zeros(2))
        self._flushed, self._lock = time.monotonic(), threading.Lock()

    def answered(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def scored(self, model: ServedModel, rows: int) -> None:
        self._rows.inc(rows)
        slots, counts = model.new_key_counts()
        with self._lock:
            self._pending[slots] += counts

    def flush(self) -> None:
        """Two counters for each slot would cost a request a tenth of its time."""
        with self._lock:
            pending, self._pending = self._pending, defaultdict(int)
        earlier, self._flushed = self._flushed, time.monotonic()
        for weighted in self._weighted.values():
            weighted *= 0.5 ** ((self._flushed - earlier) / _HALF_LIFE_S)
        for slots, counts in pending.items():
            for slot, (keys, unknown) in zip(slots, counts.T.tolist(), strict=True):
                if keys:  # A slot that only carries a history's floats never has any.
                    self._keys.labels(slot).inc(keys)
                    self._unknown.labels(slot).inc(unknown)
                    self._weighted[slot] += keys, unknown
        for slot, (keys, unknown) in self._weighted.items():
            self._recent.labels(slot, "all").set(keys)
            self._recent.labels(slot, "unknown").set(unknown)

    def text(self, model: ServedModel | None) -> bytes:
        self.flush()
        registry: Any = SimpleNamespace(collect=lambda: self._families(model))
        return generate_latest(registry)

    def _families(self, model: ServedModel | None) -> Iterator[Metric]:
        for family in MultiProcessCollector(None).collect():  # type: ignore[no-untyped-call]
            yield _shares(family) if family.name == _RECENT else family
        for name, count in read_tally(self._scratch).items():
            yield CounterMetricFamily(f"slotrain_{name}", MEANINGS[name], count)
        if model:
            yield GaugeMetricFamily("slotrain_model_steps", "Steps trained.", model.steps)
            age_s = max(time.time() - model.written, 0)
            yield GaugeMetricFamily("slotrain_model_age_seconds", "Since it was written.", age_s)


def _shares(recent: Metric) -> Metric:
    counts = {(one.labels["slot"], one.labels["kind"]): one.value for one in recent.samples}
    meaning = "The share of recent keys that have no trained row."
    shares = GaugeMetricFamily("slotrain_unknown_key_share", meaning, labels=["slot"])
    for (slot, kind), keys in counts.items():
        if kind == "all" and keys:
            shares.add_metric([slot], counts.get((slot, "unknown"), 0) / keys)
    return shares
