"""What `slotrain check` says of a GPU: its self-check, and its speed on the job's model."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

from slotrain._native.cuda.device import count_gpus
from slotrain.dataset.batch import Batch
from slotrain.dataset.epoch.split import Step
from slotrain.dataset.position import Position
from slotrain.errors import InputError
from slotrain.pserver.table.tables import budget_and_arena
from slotrain.trainer.job.setup import Setup
from slotrain.trainer.worker.gpu import CudaWorker, parameters_beside
from slotrain.trainer.worker.worker import Stores

#: In the first steps graphs are captured and tables grow.
_WARMING_STEPS, _TIMED_S = 6, 1.0


def about_gpu(setup: Setup, sample: Batch) -> Iterator[str]:
    """Of the first GPU, as a lone sync worker. A fault raises `SlotrainError`."""
    try:
        count_gpus()
    except InputError:  # `Setup` lets only a cluster's job get this far.
        yield "GPU: none on this machine; each worker checks its own before it trains"
        return
    train = setup.job.train.model_copy(update={"workers": 1, "mode": "sync"})
    job, rows = setup.job.model_copy(update={"train": train}), train.batch_size
    recipe = dataclasses.replace(setup.recipe(job), first_step=0)
    batch = sample.take(np.arange(rows) % sample.rows)
    steps = (Step(number, batch, rows, 0, Position()) for number in itertools.count())
    config = setup.store_config(job)
    if config.disk:  # One batch's rows stay in memory. A budget keeps them on the host.
        budget = config.budget_bytes or budget_and_arena(config)[0]
        config = config.model_copy(update={"disk": None, "budget_bytes": budget})
    with contextlib.closing(parameters_beside(0, config)) as tables:
        worker = CudaWorker(recipe, 0, Stores(tables.connect(), tables.connect()), 0)
        extent = "" if worker.is_wholly_checked else "only part of "
        yield f"gpu:0 passes {extent}its self-check: {worker.device.versions()}"
        worker.train(itertools.islice(steps, _WARMING_STEPS), 0)
        worker.take_progress()
        began = time.perf_counter()
        timed = itertools.takewhile(lambda _: time.perf_counter() < began + _TIMED_S, steps)
        worker.train(itertools.chain([next(steps)], timed), 0)
        speed = worker.take_progress().metrics.rows / (time.perf_counter() - began)
    yield (
        f"gpu:0 trains {speed:,.0f} rows a second in {train.precision}, on one batch of {rows:,}"
        " rows repeated, with the tables on this machine"
    )
