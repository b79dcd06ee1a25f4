"""The host's own cost of a GPU step of the standard net at batch 8,192. It needs no GPU.

    python -m benchmarks.gpu_host [--steps 40] [--epochs 5]

The tests' stand-in plays the device, and the time of that is taken off. It runs only the kernels
that find a batch's keys, since the host needs those. So the driver's cost of a call is left out.
All times are processor times, and each is the median of the epochs after the first.
"""

import argparse
import contextlib
import functools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil

from slotrain.dataset import DatasetLoader
from slotrain.dataset.position import Position
from slotrain.pserver.rpc.client import RemoteParameters
from slotrain.pserver.rpc.server import Server
from slotrain.trainer.config.loading import load_job
from slotrain.trainer.job.data import JobData
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.output.run_folder import RunFolder
from slotrain.trainer.preflight.synthetic import write_clicks
from slotrain.trainer.worker.devices import local_parameters
from slotrain.trainer.worker.gpu import CudaWorker
from slotrain.trainer.worker.process import WorkerProcess
from tests.gpu.stand_in import MODULES, StandIn

ROWS = 8192
#: Short steps get this many times the epochs, or noise would swamp them.
SHORT_FACTOR = 5
SETTINGS = "model.hidden=[512,256,128,32]", f"train.batch_size={ROWS}", "train.precision=bf16"
SEARCH = {"rebase_offsets", "clear_cells", "place_keys"}
SEARCH |= {"number_cells", "sum_counts", "list_keys", "renumber_places"}
#: Where the tables are, and the mode. A cluster's only worker process borrows.
CASES = [
    ("on the device", "sync"),
    ("on a server, borrowed", "sync"),
    ("on a server", "sync"),
    ("on a server", "async"),
]


def serve(pipe: Any) -> None:
    with Server() as server:
        pipe.send(server.address)
        pipe.recv()


@contextlib.contextmanager
def served() -> Iterator[tuple[str, psutil.Process]]:
    context = multiprocessing.get_context("spawn")
    own, other = context.Pipe()
    (process := context.Process(target=serve, args=[other], daemon=True)).start()
    try:
        yield own.recv(), psutil.Process(process.pid)
    finally:
        own.send(None)
        process.join()


def costs(job_file: Path, place: str, mode: str, steps: int, epochs: int) -> list[float]:
    """Milliseconds a step: of the worker's thread, the process's other threads, and the server."""
    machine, worker_s, seconds = StandIn(gpus=1), [0.0], []
    sys.modules.update(dict.fromkeys(MODULES, machine))
    setup = Setup(load_job(job_file, [*SETTINGS, "train.device=gpu", f"train.mode={mode}"]))
    job = setup.resolved(1, None)
    recipe, config = setup.recipe(job), setup.store_config(job)
    data = JobData(setup, None, RunFolder(job.output))
    data.load()
    train = CudaWorker.train

    def timed(*arguments: Any) -> None:
        began = time.thread_time()
        train(*arguments)
        worker_s[0] += time.thread_time() - began

    with (
        served() as (address, server),
        contextlib.closing(WorkerProcess()) as process,
        mock.patch.object(CudaWorker, "train", timed),
    ):

        def spent() -> list[float]:
            own_s = worker_s[0] - machine.busy_s
            return [own_s, time.process_time() - worker_s[0], sum(server.cpu_times()[:2])]

        tables = functools.partial(RemoteParameters, config, [address])
        if is_local := "server" not in place:
            tables = functools.partial(local_parameters, recipe, config)
        process.join(recipe, [0], tables, borrows="borrowed" in place)
        machine.only, start = set() if is_local else SEARCH, Position()
        for _ in range(epochs):
            before = spent()
            with DatasetLoader(data.train).shards(1, "even_parts", start) as (loader,):
                process.begin({0: loader})
                process.train(start.step, sys.maxsize, 0)
                while process.poll(1).training:
                    pass
                process.settle()
                start = loader.end_of_epoch()
            seconds.append(np.subtract(spent(), before))
    assert start.step == steps * epochs
    return list(np.median(seconds[1:], axis=0) / steps * 1000)


def loader_cost(job_file: Path, steps: int, epochs: int) -> float:
    """Milliseconds a step of the one thread that gathers a worker's shuffled rows."""
    setup, seconds = Setup(load_job(job_file, SETTINGS)), []
    data = JobData(setup, None, RunFolder(setup.job.output))
    data.load()
    for _ in range(epochs):
        began = time.process_time() - time.thread_time()
        assert sum(1 for _ in DatasetLoader(data.train).steps()) == steps
        seconds.append(time.process_time() - time.thread_time() - began)
    return float(np.median(seconds[1:])) / steps * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="of an epoch")
    parser.add_argument("--epochs", type=int, default=5)
    given = parser.parse_args()
    print(
        "| Tables | Mode | Worker, ms | Other threads, ms | Server, ms | Rows a second, at most |"
    )
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(Path(folder), given.steps * ROWS, files=8, seed=0)
        for place, mode in CASES:
            epochs = given.epochs * (1 if "server" in place else SHORT_FACTOR)
            row = costs(Path(folder, "job.yaml"), place, mode, given.steps, epochs)
            # Only a sync exchange is waited for. Other threads may each have a core of their own.
            waits = (place, mode) == ("on a server", "sync")
            bound = 1000 * ROWS / max(row[0] + waits * row[2], row[2])
            figures = " | ".join(f"{ms:.2f}" for ms in row)
            print(f"| {place.capitalize()} | {mode} | {figures} | {bound:,.0f} |", flush=True)
        ms = loader_cost(Path(folder, "job.yaml"), given.steps, given.epochs * SHORT_FACTOR)
        print(f"The loader's thread alone: {ms:.2f} ms, or {1000 * ROWS / ms:,.0f} rows a second")


if __name__ == "__main__":
    main()
