"""A job from Python, where its model may be a function and its data a frame."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from slotrain._memory import explaining_memory
from slotrain.trainer.api.frames import as_parquet, take_frames
from slotrain.trainer.config.loading import job_of, overridden
from slotrain.trainer.job.run import Summary, run


@explaining_memory()
def run_job(
    job: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Iterable[str] | Mapping[str, Any] = (),
    *,
    fresh: bool = False,
) -> Summary:
    """Do what `slotrain train` does for a job file or a dict, and return the run's summary.

    `overrides` are KEY=VALUE texts, or values by dotted key. `model` or `model.name` may be a
    model function, and `data.train` and `data.valid` may be data frames or Arrow tables.
    A fault in the job or the data is an `InputError`, and any other a `SlotrainError`.
    """
    document = overridden(job, [overrides] if isinstance(overrides, str) else overrides)
    frames = take_frames(document.content)
    checked = job_of(document)
    makers = {key: functools.partial(as_parquet, frames[key], checked.data, key) for key in frames}
    return run(checked, fresh, frames=makers)
