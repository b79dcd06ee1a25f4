"""The memory that `slotrain check` expects a job to take at its peak."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slotrain._memory import rooms, size_text
from slotrain._threads import cores
from slotrain.dataset.batch import Batch
from slotrain.dataset.epoch.queue import OPEN_CHUNKS, PIECE_ROWS
from slotrain.pserver.config import StoreConfig
from slotrain.pserver.kernels.cold import disk_bytes
from slotrain.pserver.kernels.layout import LANES, WAITING_BYTES
from slotrain.pserver.snapshots.files import SHARD_BYTES
from slotrain.pserver.table.disk import block_bytes
from slotrain.pserver.table.log import check_folder
from slotrain.pserver.table.rows import row_bytes
from slotrain.pserver.table.tables import budget_and_arena
from slotrain.trainer.job.memory import Footprint, buffer_bytes, keys_to_lower, validation_rows
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.preflight.sampling import Sample
from slotrain.trainer.worker.pipeline import STAGED_BATCHES

log = logging.getLogger(__name__)

#: A key's eight-byte entry in an index that is about half full.
_INDEX_BYTES = 16
#: With a disk the index is fuller, and the file has up to this many bytes for each live one.
_DISK_INDEX_BYTES, _DISK_SLACK = 12, 1.7
#: A key of a batch has a place, and cells in a hash table.
_BATCH_KEY_BYTES = 16
#: Beside its row and gradient, a distinct key has its counts, and an entry in each plan.
_DISTINCT_KEY_BYTES = 56
#: Python and the libraries, with kernels loaded.
_PROCESS_BYTES = 250 << 20
#: Ray's own processes, where the job starts them.
_RAY_BYTES = 500 << 20
#: A worker has one block of rows in use, one waiting and one in the making.
_BLOCKS, _BLOCK_BYTES = 3, 8 << 20
#: A file is made from arrays, their bytes, and the library's own copy.
_SAVING_COPIES = 3
_SHARDS_AT_ONCE = 4


def expected_keys(keys: Any, growth: float, sightings: int = 1) -> int:
    """The distinct keys in `growth` times as many rows as gave `keys`, with this many sightings.

    By Heaps' law, with the share of keys seen only once as the exponent. That share falls as rows
    are added, so this errs on the high side.
    """
    _, counts = np.unique(keys, return_counts=True)
    if not len(counts):
        return 0
    if growth < 1:
        return round(float(np.sum(1 - (1 - growth) ** counts[counts >= sightings])))
    return round(float(np.sum(counts >= sightings) * growth ** np.mean(counts == 1)))


class _Keys:
    """A sample's keys, by key space."""

    def __init__(self, batch: Batch) -> None:
        by_space: dict[str, list[Any]] = {}
        for slot in batch.layout.sparse:
            by_space.setdefault(slot.table or slot.name, []).append(batch[slot.name].values)
        self._by_space = {name: np.concatenate(parts) for name, parts in by_space.items()}
        self._batch = batch

    def distinct(self, space: str, rows: float, sightings: int = 1) -> int:
        return expected_keys(self._by_space[space], rows / self._batch.rows, sightings)

    def staged_bytes(self, setup: Setup, rows: float, training: bool) -> float:
        """Of one batch's keys, with their pulled rows and any gradients."""
        return rows * _BATCH_KEY_BYTES * self._batch.key_count / self._batch.rows + sum(
            self.distinct(table.key_space, rows)
            * (_DISTINCT_KEY_BYTES + 4 * table.width * (1 + training))
            for table in setup.graph.tables
        )


class _Tables(NamedTuple):
    rows: int
    #: With those that wait.
    keys: int
    record_bytes: int
    #: If all records were on a disk.
    disk_bytes: int


def _tables(setup: Setup, config: StoreConfig, keys: _Keys, rows: float) -> _Tables:
    totals = np.zeros(len(_Tables._fields), np.int64)
    pretrained = {one.table: len(one.vectors.keys) for one in setup.pretrained}
    for table, own in zip(setup.graph.tables, config.tables, strict=True):
        seen, admitted = (
            min(keys.distinct(table.key_space, rows, sightings), own.settings.max_keys or 2**62)
            for sightings in (1, own.settings.admit_after)
        )
        if given := pretrained.get(table.name):
            seen, admitted = (
                given if own.settings.frozen else max(given, n) for n in (seen, admitted)
            )
        counts, sizes = [admitted, seen - admitted], np.array([row_bytes(own), WAITING_BYTES])
        totals += admitted, seen, counts @ sizes, counts @ disk_bytes.py_func(sizes)  # type: ignore[attr-defined]
    return _Tables(*totals.tolist())


def _with_disk(
    config: StoreConfig, tables: _Tables, servers: int, is_local: bool
) -> tuple[int, float]:
    """The bytes in memory, and the most on disk."""
    index, budget = tables.keys * _DISK_INDEX_BYTES, config.budget_bytes
    budget = servers * (budget if budget and not is_local else budget_and_arena(config)[0])
    widest = max(map(row_bytes, config.tables), default=1)
    if index + servers * LANES * block_bytes(budget // servers, widest) > budget * 3 / 4:
        log.warning(
            "the index stays in memory, and at %s it may outgrow tables.server_memory_gb",
            size_text(index),
        )
    share = min(max(1 - 0.8 * (budget - index) / max(tables.record_bytes, 1), 0), 1)
    on_disk = _DISK_SLACK * share * tables.disk_bytes
    if is_local and config.disk:
        folder = Path(config.disk)
        check_folder(str(folder := next(filter(Path.exists, [folder, *folder.parents]))))
        if on_disk > (free := shutil.disk_usage(folder).free):
            log.warning("the tables may outgrow tables.disk, which has %s free", size_text(free))
    return min(index + tables.record_bytes, budget), on_disk


def about_memory(setup: Setup, samples: Mapping[str, Sample]) -> Iterator[str]:
    """A job that cannot fit on this machine is refused, as `train` would refuse it."""
    job = setup.resolved(1 if setup.job.train.device == "gpu" else cores(), workers_before=None)
    data, cluster, sure = job.data, job.cluster, Footprint(setup, job)
    sure.check_here()
    train, workers = samples["train"], sure.workers
    keys, data_row = _Keys(train.batch), train.batch.size_bytes / train.batch.rows
    held_out = data.valid * train.rows if isinstance(data.valid, float) else 0
    valid_rows = samples["valid"].rows if "valid" in samples else held_out
    kept = 1 - (1 - data.sample_negatives) * float(np.mean(train.batch.labels[:, 0] == 0))
    train_rows = (train.rows - held_out) * kept
    trained = train_rows
    if job.train.max_steps is not None:
        trained = min(trained, job.train.max_steps * job.train.batch_size)

    step_rows = min(sure.rows, trained)
    steps = min(STAGED_BATCHES, job.train.epochs * np.ceil(trained / max(step_rows, 1)))
    buffers = step_rows * sure.row
    buffers += workers * steps * keys.staged_bytes(setup, step_rows / workers, training=True)
    # A follow job also measures each partition, in steps of its own size.
    scored = job.train.batch_size if job.follow else min(validation_rows(setup), valid_rows)
    scoring = scored * buffer_bytes(setup, training=False) * bool(sure.row)
    scoring += keys.staged_bytes(setup, scored, training=False)
    buffers += scoring * min(
        workers, np.ceil((trained if job.follow else valid_rows) / max(scored, 1))
    )

    all_bytes = data_row * (train_rows + valid_rows)
    blocks = min(all_bytes, _BLOCKS * max(workers * _BLOCK_BYTES, step_rows * data_row))
    in_memory = data.dataset == "in_memory"
    rows = all_bytes if in_memory else min(all_bytes, 4 * OPEN_CHUNKS * PIECE_ROWS * data_row)
    config, servers = setup.store_config(job), cluster.servers if cluster else 1
    whole = _tables(setup, config, keys, trained)
    tables, on_disk = whole.record_bytes + whole.keys * _INDEX_BYTES, 0.0
    if config.disk:
        tables, on_disk = _with_disk(config, whole, servers, cluster is None)
    shards = min(tables, _SHARDS_AT_ONCE * SHARD_BYTES)
    saving = sure.state + max(_SAVING_COPIES * shards, 2 * sure.state)
    processes = _PROCESS_BYTES
    if cluster:
        processes *= 1 + cluster.servers + cluster.readers + (cluster.worker_processes or 1)
        processes += 0 if cluster.address else _RAY_BYTES
    # The driver holds them as parsed and as saved, and shares them with a local reader.
    copies = 2 + (cluster.readers if cluster else 0)
    sides = copies * sum(table.size_bytes for _, table in setup.side_tables)
    total = sides + rows + tables + buffers + blocks + workers * sure.replica + saving + processes

    def each(size_bytes: float, role: str) -> str:
        count = workers if role == "worker" else getattr(cluster, f"{role}s", 1)
        return f", or {size_text(size_bytes / count)} for each {role}" if count > 1 else ""

    yield f"memory: about {size_text(total)}, with {workers} worker{'s' * (workers > 1)}"
    yield f"  rows: {'' if in_memory else 'streamed, '}{size_text(rows)}{each(rows, 'reader')}"
    yield f"  tables: {size_text(tables)} for {whole.rows:,} keys{each(tables, 'server')}"
    for name, size in ("steps", buffers + blocks), ("dense weights", workers * sure.replica):
        yield f"  {name}: {size_text(size)}{each(size, 'worker')}"
    yield from [f"  side tables: {size_text(sides)}"] * bool(sides)
    yield f"  saving: {size_text(saving)}"
    yield f"  Python and libraries: {size_text(processes)}"
    if config.disk:
        yield f"disk: up to {size_text(on_disk)} in tables.disk{each(on_disk, 'server')}"
    elif config.budget_bytes and tables > config.budget_bytes * servers:
        log.warning(
            "the tables may outgrow tables.server_memory_gb; see tables.disk and tables.precision"
        )
    # This process has its libraries already.
    if not cluster and total - processes > (room := min(rooms())).left:
        remedies = {
            rows * in_memory: "stream the rows with data.dataset: queue",
            tables: "lower tables.server_memory_gb"
            if config.disk
            else "set tables.admit_after or tables.max_keys, or use a cluster,"
            " tables.disk or tables.precision",
            total - processes - rows - tables: f"lower {keys_to_lower(setup)}",
        }
        log.warning("the job may run out of memory, as %s; %s", room, remedies[max(remedies)])
