"""The files in a run's output that stand for its data frames while it runs."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from slotrain._storage import Folder
from slotrain.errors import SlotrainError
from slotrain.trainer.config.spec import Job

#: By their key under `data`: what makes each file's content.
Frames: TypeAlias = Mapping[str, Callable[[], bytes]]

FRAMES = "_frames"


@contextlib.contextmanager
def frame_files(job: Job, frames: Frames, output: Folder) -> Iterator[tuple[Job, dict[str, Any]]]:
    """The job that reads them, and their entries for its identity. The output must be locked.

    Each start writes them anew, so they are known by their content, and not by their time.
    """
    folder, names = output.follow(FRAMES), {key: f"{key}.parquet" for key in frames}

    def write(key: str) -> list[Any]:
        folder.write(names[key], content := frames[key]())
        return ["the data frame", len(content), hashlib.sha256(content).hexdigest()]

    folder.create()
    try:
        versions = {f"data.{key}": [write(key)] for key in frames}
        paths = {key: os.fspath(folder.follow(name)) for key, name in names.items()}
        yield job.model_copy(update={"data": job.data.model_copy(update=paths)}), versions
    finally:
        with contextlib.suppress(SlotrainError):  # It must not hide how the run ended.
            for name in names.values():
                folder.remove(name)
            if not folder.files():
                output.remove(FRAMES)
