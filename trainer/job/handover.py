"""What a follow job takes over from the one before it, besides the model."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from slotrain._storage import Folder
from slotrain.errors import InputError
from slotrain.trainer.network.saved import SavedModel
from slotrain.trainer.output.run_folder import CHECKPOINTS, MODEL, PUBLISHED, SUMMARY, RunFolder

Record = dict[str, Any]


class Handover(NamedTuple):
    model: Folder
    followed: str
    #: Of the partitions that came before that model.
    records: list[Record]

    @property
    def last_published(self) -> Record:
        return next((record for record in reversed(self.records) if record["published"]), {})

    @property
    def lineage(self) -> Record:
        """It goes into the new job's models, so that a third job skips these too."""
        names, last = [record["name"] for record in self.records], self.last_published
        return {"followed": self.followed, "partitions": names, "update": last.get("published")}


def find_handover(folder: Folder) -> Handover | None:
    """None unless this is a follow job's output, or one of the models that it wrote there."""
    folder = Folder(real_place(folder)) if folder.is_local else folder
    above, name = posixpath.split(str(folder))
    section = posixpath.basename(above)
    way = "../.." if section in (CHECKPOINTS, PUBLISHED) else ".." if name == MODEL else "."
    output = RunFolder(os.fspath(folder.follow(way)))
    if (followed := output.followed()) is None:
        return None
    if section == CHECKPOINTS:
        return Handover(folder, followed, _run_of(folder)["partitions"])
    if summary := output.read_json(SUMMARY):
        latest = Handover(output.folder.follow(MODEL), followed, summary["partitions"])
    elif way == "..":
        raise InputError(
            f"its job has gone on since it wrote {folder}, so which partitions are in that model"
            f" is not known; give {output.folder}, or an update in its {PUBLISHED}/"
        )
    else:
        # An update needs only the list, which a checkpoint amid a partition has too.
        fits = (
            c for c in output.checkpoints() if section == PUBLISHED or not _run_of(c)["partition"]
        )
        if (checkpoint := next(fits, None)) is None:
            raise InputError(f"{output.folder} has no checkpoint that lists its partitions")
        latest = Handover(checkpoint, followed, _run_of(checkpoint)["partitions"])
    if section != PUBLISHED:
        return latest
    updates = [record["published"] for record in latest.records]
    if name not in updates:
        raise InputError(f"the job in {output.folder} has published no {name}")
    return Handover(folder, followed, latest.records[: updates.index(name) + 1])


def consumed_in(lineage: Iterable[Mapping[str, Any]]) -> dict[str, set[str]]:
    """The partitions' names, by the real place of their folder."""
    consumed: dict[str, set[str]] = {}
    for earlier in lineage:
        if "followed" in earlier:
            place = real_place(Folder(earlier["followed"]))
            consumed.setdefault(place, set()).update(earlier["partitions"])
    return consumed


def next_update(names: Iterable[str | None]) -> int:
    """The number that follows those of these updates."""
    return max((int(name.rpartition("-")[2]) + 1 for name in names if name), default=0)


def real_place(folder: Folder) -> str:
    return os.path.realpath(folder) if folder.is_local else str(folder)


def _run_of(checkpoint: Folder) -> Record:
    run = SavedModel(checkpoint).run
    if run is None:
        raise InputError(f"{checkpoint} is not a checkpoint")
    return run
