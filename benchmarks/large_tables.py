"""The figures of docs/large-tables.md. It prints them, and exits with 1 if one misses its bar.

    python benchmarks/large_tables.py CHECK ARGUMENT ...

memory                    resident bytes that a key adds
quality FRAPPE CRITEO     AUC and speed in fp16, with folders as for quality.py
jobs FOLDER [SKEW ROUNDS] jobs whose tables are five times their budget; a skew of 0 is uniform
largest FOLDER [KEYS]     one table in two thirds of FOLDER's free disk, saved and loaded again
stores FOLDER             the log of rows against RocksDB, which needs `pip install rocksdict`
"""

import contextlib
import json
import multiprocessing
import resource
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from common import HERE, pin_to_cores, train, watched
from quality import CONFIGS, Figure, show

from slotrain.pserver import EmbeddedParameters, Keys, Pull, Push, PushId, StoreConfig, TableConfig
from slotrain.pserver.warming import warm_up, warm_up_saved
from slotrain.trainer.serving.inference import Inference

STEP_KEYS, SEEDS, ANY = 50_000, 3, float("inf")


class Table:
    """One table with row-wise Adagrad, whose keys are the numbers from 0."""

    def __init__(self, width: int, precision: str = "fp32", **store: object) -> None:
        table = TableConfig(name="table", width=width, settings={"precision": precision})
        warm_up(config := StoreConfig(tables=(table,), **store))
        warm_up_saved()
        self.parameters, self.width, self.steps = EmbeddedParameters(config), width, 0
        self._store, self._counts = self.parameters.connect(), np.ones(STEP_KEYS, np.float32)
        self._gradients = np.random.default_rng(0).normal(size=STEP_KEYS * width).astype("f4")

    def push(self, values: np.ndarray) -> None:
        name, self.steps = PushId(0, self.steps, 0), self.steps + 1
        self._store.exchange(
            Push(name, keys_of(values), self._gradients, self._counts, self._counts), None
        )

    def fill(self, first: int, stop: int) -> None:
        for at in range(first, stop, STEP_KEYS):
            self.push(np.arange(at, min(at + STEP_KEYS, stop)))

    def pull(self, values: np.ndarray) -> np.ndarray:
        pull = Pull(keys_of(values), np.empty(len(values) * self.width, np.float32), False)
        assert self._store.exchange(None, pull).wait().missing == 0
        return pull.rows


def keys_of(values: np.ndarray) -> Keys:
    return Keys(values.astype(np.uint64), np.array([0, len(values)]))


def _added_bytes(width: int, precision: str, keys: int = 20_000_000) -> float:
    table = Table(width, precision)
    table.fill(0, STEP_KEYS)
    before = psutil.Process().memory_info().rss
    table.fill(STEP_KEYS, keys)
    return (psutil.Process().memory_info().rss - before) / (keys - STEP_KEYS)


def memory() -> Iterator[Figure]:
    bars = {(8, "fp32"): ANY, (8, "fp16"): 54, (64, "fp32"): ANY, (64, "fp16"): 170}
    for form, most in bars.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size = process.submit(_added_bytes, *form).result()
        yield Figure("bytes a key at width {} in {}".format(*form), size, most=most)


def quality(frappe: str, criteo: str) -> Iterator[Figure]:
    data = {
        "criteo": (f"{criteo}/train", f"{criteo}/valid.tsv*", f"{criteo}/valid.tsv*"),
        "frappe": (f"{frappe}/train.csv*", f"{frappe}/valid.csv*", f"{frappe}/test.csv*"),
    }
    for name, (rows, valid, test) in data.items():
        changes, ratios = [], []
        for seed in range(1, SEEDS + 1):
            aucs, speeds = [], []
            for precision in "fp32", "fp16":
                own = f"data.train={rows}", f"data.valid={valid}", f"tables.precision={precision}"
                with tempfile.TemporaryDirectory() as output:
                    job = CONFIGS / f"{name}.yaml"
                    summary, _ = train(Path(output), *own, f"seed={seed}", job=job)
                    aucs.append(Inference(output, [test], 0, None).evaluate()["auc"])
                speeds.append(round(summary["rows_per_second"]))
            print(f"  {name}, seed {seed}, fp32 and fp16: AUC {aucs}, rows a second {speeds}")
            changes.append(aucs[1] - aucs[0])
            ratios.append(speeds[1] / speeds[0])
        yield Figure(f"{name}, mean change of AUC", statistics.mean(changes), -0.0005, 0.0005)
        yield Figure(f"{name}, median speed over fp32", statistics.median(ratios), 0.9, ANY)


def jobs(folder: str, skew: str = "1.1", rounds: str = "3") -> Iterator[Figure]:
    """A model of 4 million rows goes on with a million new ones, and with a million of its own."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch, script = Path(name), HERE / "peers/make_clicks.py"
        watched(
            [sys.executable, script, scratch, "--rows", 5_000_000, "--files", 5, "--skew", skew]
        )
        job = "model.embedding_dim=32", "data.dataset=queue", "data.valid=null"
        train(scratch / "first", *job, f"data.train={scratch}/train/part-00[0-3]")
        for rows, part in ("new rows", "004"), ("rows again", "000"):
            own = (
                *job,
                f"data.train={scratch}/train/part-{part}",
                f"train.init_from={scratch}/first",
            )
            ratios, excess, waste = [], [], []
            for _ in range(int(rounds)):
                plain, plain_run = train(scratch / "run", *own)
                size = sum(table["bytes"] for table in plain["tables"].values())
                tier = f"tables.disk={scratch}/disk", f"tables.server_memory_gb={size / 5 / 2**30}"
                tiered, run = train(scratch / "run", *own, *tier)
                ratios.append(tiered["rows_per_second"] / plain["rows_per_second"])
                excess.append(run.peak_bytes / (plain_run.peak_bytes - size + size / 5))
                waste.append(tiered["disk"]["disk_bytes"] / (148 * tiered["keys"]))
                speeds = [round(one["rows_per_second"]) for one in (plain, tiered)]
                peaks = [plain_run.peak_bytes, run.peak_bytes]
                found = {
                    "stolen": round(run.stolen, 2),
                    "keys": plain["keys"],
                    "bytes": size,
                    "speeds": speeds,
                    "peaks": peaks,
                }
                print(" ", json.dumps(found | tiered["disk"]), flush=True)
            least = 0.7 if float(skew) else 0
            yield Figure(f"{rows}: median speed over memory", statistics.median(ratios), least, ANY)
            yield Figure(f"{rows}: peak over the budget and the job's own", max(excess), most=1.15)
            yield Figure(f"{rows}: disk over live rows", max(waste), most=2)


@contextlib.contextmanager
def timed(name: str, count: int) -> Iterator[None]:
    began, used = time.perf_counter(), time.process_time()
    yield
    seconds, cpu = time.perf_counter() - began, time.process_time() - used
    each = f"{seconds / count * 1e6:.2f} µs a key, and {cpu / count * 1e6:.2f} µs of CPU"
    print(f"  {name}: {seconds:.0f} s, {each}", flush=True)


@contextlib.contextmanager
def peak_of(measure: Callable[[], float]) -> Iterator[list[float]]:
    peak, over = [0.0], threading.Event()

    def watch() -> None:
        while not over.wait(0.1):
            peak[0] = max(peak[0], measure())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        over.set()


def largest(folder: str, most: str = "1000000000") -> Iterator[Figure]:
    """Width 8 in fp16. A key takes 40 bytes in the log and 40 in the snapshot."""
    keys = min(int(most), shutil.disk_usage(folder).free * 2 // 3 // 80)
    random, own_bytes = np.random.default_rng(0), psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        table = Table(8, "fp16", disk=scratch, budget_bytes=15 * keys)
        parameters, sample = table.parameters, np.unique(random.integers(0, keys, STEP_KEYS))

        def update(steps: int) -> None:
            with timed("updates of random keys", steps * STEP_KEYS):
                for _ in range(steps):
                    table.push(np.unique(random.integers(0, keys, STEP_KEYS)))

        with timed(f"{keys:,} new keys", keys):
            table.fill(0, keys)
        update(40)
        before, stats = table.pull(sample), parameters.disk_stats()
        with timed("save", keys):
            parameters.save(Path(scratch, "saved"))
        with timed("load", keys):
            parameters.clear()
            parameters.load(Path(scratch, "saved"))
        parameters.start_at(0, table.steps)
        assert parameters.stats()["table"].keys == keys and (table.pull(sample) == before).all()
        update(40)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - own_bytes
        index = parameters.stats()["table"].bytes / keys - 36
        yield Figure("peak resident bytes a key, with a budget of 15", peak / keys, most=ANY)
        yield Figure("of which the index", index, most=ANY)
        yield Figure("disk over live rows", stats.disk_bytes / (36 * keys), most=2)


def stores(folder: str, keys: int = 4_000_000) -> Iterator[Figure]:
    """Rows of 148 bytes are written once, and then read 2,000 at a time, past the file cache."""
    import rocksdict

    batches = np.random.default_rng(0).permutation(keys)[:200_000].reshape(-1, 2000)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options, blocks = rocksdict.Options(raw_mode=True), rocksdict.BlockBasedOptions()
        options.set_use_direct_reads(True)
        options.set_use_direct_io_for_flush_and_compaction(True)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        blocks.set_bloom_filter(10, False)
        blocks.set_block_cache(rocksdict.Cache(16 * keys))
        options.set_block_based_table_factory(blocks)
        unlogged, row = rocksdict.WriteOptions(), np.random.default_rng(0).bytes(148)
        unlogged.disable_wal = True
        with contextlib.closing(rocksdict.Rdict(f"{scratch}/rocks", options)) as rocks:
            with timed("RocksDB, write", keys):
                for values in np.arange(keys).reshape(-1, STEP_KEYS):
                    batch = rocksdict.WriteBatch(raw_mode=True)
                    for key in values.view("V8").tolist():
                        batch.put(key, row)
                    rocks.write(batch, unlogged)
                rocks.flush()
            rocks.compact_range(None, None)
            with timed("RocksDB, read", batches.size):
                assert all(all(rocks.get(values.view("V8").tolist())) for values in batches)
        table = Table(32, disk=scratch, budget_bytes=20 * keys)
        with timed("the log, write (with a step of the optimizer)", keys):
            table.fill(0, keys)
        with timed("the log, read (and write others to make room)", batches.size):
            for values in batches:
                table.pull(values)
        late = table.parameters.disk_stats().read_late
        yield Figure(
            "share of the log's reads that reached the disk", late / batches.size, 0.9, ANY
        )
        with peak_of(lambda: table.parameters.disk_stats().disk_bytes) as peak:
            order = np.random.default_rng(1).permutation(keys)
            for values in np.tile(order, 2).reshape(-1, 10_000):
                table.push(values)
        yield Figure(
            "the log's peak over live rows, as all change twice", peak[0] / 148 / keys, most=2
        )


if __name__ == "__main__":
    pin_to_cores()
    checks = {check.__name__: check for check in (memory, quality, jobs, largest, stores)}
    name, *arguments = sys.argv[1:] or [""]
    sys.exit(show(name, checks[name](*arguments)) if name in checks else __doc__)
