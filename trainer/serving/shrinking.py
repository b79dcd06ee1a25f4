"""`slotrain shrink`: a model's copy for serving only. Its folder appears whole or not at all."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slotrain._storage import Folder
from slotrain.errors import InputError, SlotrainError
from slotrain.pserver.snapshots.files import Snapshot
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.trainer.metrics.labels import Report
from slotrain.trainer.network.saved import ENTRIES, SavedModel
from slotrain.trainer.serving.inference import Inference

log = logging.getLogger(__name__)


class Measured(NamedTuple):
    keys: int
    #: Of the tables' files that scoring reads. For a delta, of its whole chain's.
    serving_bytes: int
    valid: Report | None


def shrink_model(
    model: str, output: str, shrunk: Shrunk, valid: Sequence[str] = ()
) -> tuple[Measured, Measured]:
    """Returns the model as it is, and as it is shrunk."""
    saved, target = SavedModel(model), Folder(os.path.expanduser(output))
    if Snapshot(saved.tables).manifest.shrunk:
        raise InputError(f"{saved.folder} is shrunk already; shrink the model it was made from")
    _refuse_files_in(target)
    before = _measured(saved, valid)
    with _whole_or_nothing(target) as folder:
        saved.write_shrunk(folder, shrunk)
        after = _measured(SavedModel(folder), valid)
    if before.keys and not after.keys:
        log.warning("no key has %g shows, so every key now reads as zeros", shrunk.min_shows)
    return before, after


def _measured(saved: SavedModel, valid: Sequence[str]) -> Measured:
    chain = [snapshot.manifest for snapshot in Snapshot(saved.tables).chain()]
    return Measured(
        sum(table.keys for table in chain[-1].tables),
        sum(shard.weights.size_bytes for manifest in chain for shard in manifest.shards),
        Inference(os.fspath(saved.folder), valid, 0, None).evaluate() if valid else None,
    )


def _refuse_files_in(target: Folder) -> None:
    if target.is_local and not os.path.isdir(target):
        if os.path.lexists(target):
            raise InputError(f"cannot write into {target}: it is not a folder")
    elif names := target.names() if target.is_local else target.files():
        raise InputError(f"{target} holds {min(names)}; choose a new or empty folder")


@contextlib.contextmanager
def _whole_or_nothing(target: Folder) -> Iterator[Folder]:
    """A URL cannot be renamed, nor can a mount. There the manifest, which is last, has to do."""
    if not target.is_local or os.path.exists(target):
        _refuse_files_in(target)
        with target.adding(*ENTRIES):
            yield target
        return
    path = Path(target)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    try:
        yield Folder(partial)
        partial.rename(path)  # It fails if a file has come there meanwhile.
    except OSError as error:
        raise SlotrainError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
