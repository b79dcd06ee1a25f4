"""Where a run's time went, and what would make it faster on the machines that it had."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from slotrain._threads import Process
from slotrain.dataset.chunks import CHUNK_BYTES, Chunk
from slotrain.trainer.config.spec import Job
from slotrain.trainer.job.setup import WORKER_ROWS, useful_workers

#: A stage that is not the largest is worth a remedy from this share on.
_SHARE_MIN = 0.2
#: Past this many rows, what a step costs whatever its size no longer shows.
_LARGE_BATCH_ROWS = 2048
#: Every server gets every call. From here on, a call's keys cost more than the call itself.
_LARGE_CALL_KEYS = 32_768


@dataclass(frozen=True)
class Circumstances:
    #: With no `auto` left.
    job: Job
    cores: int
    #: The GPUs for a job on GPUs, and otherwise the cores.
    devices: int
    #: A cluster's. A local job has none.
    processes: Sequence[Process]
    chunks: Sequence[Chunk]
    tables: int
    #: Whether the loss compares a step's rows, which sync workers would share out.
    compares_rows: bool = False
    reads_rows_from_disk: bool = False

    @property
    def workers(self) -> int:
        return int(self.job.train.workers)

    @property
    def needs_whole_steps(self) -> bool:
        return self.compares_rows and self.job.train.mode == "sync"

    @property
    def hosts(self) -> int:
        return len({process["host"] for process in self.processes})

    @property
    def has_core_for_a_process(self) -> bool:
        cluster = self.job.cluster
        return bool(cluster and self.cores > self.workers + cluster.servers + cluster.readers)


def bottleneck(shares: Mapping[str, float], run: Circumstances) -> str | None:
    """It names the largest stage, and if nothing helps there, another large one with a remedy."""
    if not shares:
        return None
    stages = [
        (shares["reading"], "idle while the data was read", _for_loading),
        (shares["data"], "waiting for data", _for_waiting),
        (shares["compute"], "computing", _for_computing),
        (shares["pull"] + shares["push"], "in pulls and pushes", _for_exchanges),
        (shares["barrier"], "waiting for each other", _for_the_barrier),
    ]
    (share, doing, remedies), *others = sorted(stages, key=lambda stage: -stage[0])
    finding = f"Workers spent {share:.0%} of their time {doing}"
    if advice := ", or ".join(remedies(run)):
        return f"{finding}: {advice}."
    for share, doing, own in others:
        if share >= _SHARE_MIN and (advice := ", or ".join(own(run))):
            return f"{finding}, and {share:.0%} {doing}: {advice}."
    if remedies is _for_computing:
        device = "GPU" if run.job.train.device == "gpu" else "core"
        return f"{finding}. Every {device} has a worker, so more workers would not help."
    return f"{finding}. No setting is likely to cut that on this hardware."


def _for_parsing(run: Circumstances) -> Iterator[str]:
    """A reader parses on all the cores of its host, a chunk on each."""
    data, cluster, chunks = run.job.data, run.job.cluster, run.chunks
    if data.pipe_command:
        yield "speed up data.pipe_command"
    has_long_chunk = data.pipe_command or any(c.size_bytes > CHUNK_BYTES for c in chunks)
    # A queue that is not shuffled reads one file after the other.
    in_parallel = data.shuffle or data.dataset == "in_memory"
    if has_long_chunk and in_parallel and len(chunks) < run.cores:
        yield "split the data into more files"
    if cluster and in_parallel and cluster.readers < (most := min(run.hosts, len(chunks))):
        yield f"raise cluster.readers to {most}"


def _for_loading(run: Circumstances) -> Iterator[str]:
    yield from _for_parsing(run)
    job = run.job
    # A queue parses again for each epoch, and to count the rows that it holds out.
    parses_once = job.train.epochs == 1 and not job.data.holds_out
    if parses_once and min(len(run.chunks), run.workers) < run.cores:
        yield "read while training with data.dataset: queue"


def _for_waiting(run: Circumstances) -> Iterator[str]:
    job = run.job
    if job.data.dataset == "queue":
        yield from _for_parsing(run)
        if job.train.epochs > 1:
            yield "parse only once with data.dataset: in_memory, if the rows fit"
    elif job.cluster and job.cluster.readers < len(run.chunks) and run.has_core_for_a_process:
        yield "raise cluster.readers"


def _for_crowding(run: Circumstances) -> Iterator[str]:
    if run.workers > run.devices:
        yield f"lower train.workers to {run.devices}"


def _for_computing(run: Circumstances) -> Iterator[str]:
    yield from _for_crowding(run)
    most = useful_workers(run.job.train, run.devices)
    if run.needs_whole_steps:
        if run.workers < run.devices:
            yield "give more workers whole steps with train.mode: async"
    elif run.workers < most:
        yield f"raise train.workers to {most}"
    elif run.workers < run.devices and run.job.train.mode == "sync":
        yield f"raise train.workers together with train.batch_size, {WORKER_ROWS} rows for each"


def _for_exchanges(run: Circumstances) -> Iterator[str]:
    yield from _for_crowding(run)
    if run.reads_rows_from_disk:
        yield "raise tables.server_memory_gb, or give tables.disk a faster disk"
    train, cluster = run.job.train, run.job.cluster
    callers = sum(process["role"] == "worker" for process in run.processes)
    # One process makes no call in a step, and several on a host only repeat each other's.
    fewest = 1 if run.workers * run.hosts <= run.cores else run.hosts
    if callers > fewest and train.device != "gpu":
        yield f"set cluster.worker_processes to {fewest}"
    calls = (cluster.servers if cluster else 0) * (callers if train.mode == "sync" else 1)
    calls_are_large = train.batch_size * run.tables >= calls * _LARGE_CALL_KEYS
    if calls_are_large and run.has_core_for_a_process:
        yield "raise cluster.servers"
    # With no servers, the workers do the tables' work themselves.
    most = useful_workers(train, run.devices)
    if not cluster and run.workers < most and not run.needs_whole_steps:
        yield f"raise train.workers to {most}"
    if train.batch_size < _LARGE_BATCH_ROWS or not calls_are_large:
        yield "raise train.batch_size"


def _for_the_barrier(run: Circumstances) -> Iterator[str]:
    yield from _for_crowding(run)
    train = run.job.train
    if train.mode == "sync" and 1 < run.workers <= run.devices:
        if train.batch_size < run.workers * WORKER_ROWS:
            yield f"raise train.batch_size to {run.workers * WORKER_ROWS}"
        yield "try train.mode: async"
    if run.hosts > 1:
        yield "look for a slow machine"
