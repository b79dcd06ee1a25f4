"""What decides a run's model, so that a run goes on only as the run that it was."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from slotrain._storage import Folder
from slotrain.dataset.io.files import File
from slotrain.dataset.io.sources import versions_of
from slotrain.errors import InputError
from slotrain.trainer.config.spec import Job

#: They change the speed, or where things are written, and at most the model's rounding.
_FREE_KEYS = (
    "output",
    "cluster",
    "checkpoint",
    "train.workers",
    "train.device",
    "data.max_bad_lines",
    "eval.tensorboard",
    "tables.server_memory_gb",
    "tables.disk",
    "tables.precision",
    # An operator may have to loosen a gate that holds everything back.
    "follow",
    # These three are compared by what they lead to.
    "data.train",
    "data.valid",
    "train.init_from",
)
_SHOWN = 8


def without_secrets(content: Any) -> Any:
    """Plain data with the user and password taken out of every URL."""
    return json.loads(re.sub(r'(?<=://)[^/@"\s]*@', "", json.dumps(content)))


def identity_of(
    job: Job, files: Mapping[str, Sequence[File]], graph_checksum: str, origin_checksum: str | None
) -> dict[str, Any]:
    """`files` is by job key."""
    followed = Folder(os.path.expanduser(str(job.data.train))) if job.follow else None
    identity = {
        "job": job.to_json(),
        "followed": followed and str(followed),
        "files": {key: versions_of(own) for key, own in files.items()},
        "graph": graph_checksum,
        "init_from": origin_checksum,
    }
    return dict(without_secrets(identity))


def _settings(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Read as a job again, so that a key which its release lacked has its default."""
    try:
        job = Job.model_validate(identity["job"])
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(
            f"the run in output has a {key} that this slotrain does not know; upgrade slotrain"
        ) from None
    content = job.to_json()
    # As other files are, side tables are compared by what their paths lead to.
    content["data"]["join"] = [join | {"path": None} for join in content["data"]["join"]]
    for own in content["tables"]["by_name"].values():
        own.pop("precision", None)
        own["init_from"] = bool(own.get("init_from")) or None
    settings = {
        key: value
        for key, value in _flat(content, "")
        if not any(f"{key}.".startswith(f"{free}.") for free in _FREE_KEYS)
    }
    valid = job.data.valid
    settings["data.valid"] = "files" if isinstance(valid, str | list) else content["data"]["valid"]
    return settings | {"the followed folder": identity["followed"]}


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if key == "data.slots":
        yield "the slots", [slot["name"] for slot in value]
        value = {slot["name"]: slot for slot in value}
    elif key == "data.join":
        yield "the number of side tables", len(value)
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    found = []
    old, new = _settings(before), _settings(now)
    if before["graph"] == now["graph"]:
        # The model's function has gained an argument, which leaves the network as it was.
        new = {key: new[key] for key in new if key in old or not key.startswith("model.")}
    for key in {**old, **new}:
        if old.get(key) != new.get(key) and not _is_worked_out(key, old, new):
            found.append(f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}")
    for key, files in now["files"].items():
        changes = file_changes(before["files"].get(key, []), files)
        found += [f"{key}: {change}" for change in changes]
    if before["init_from"] != now["init_from"]:
        found.append("train.init_from names another model, or its model has changed")
    if not found and before["graph"] != now["graph"]:
        found.append("the function of model.name builds another network")
    return found[:_SHOWN] + [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)


def _is_worked_out(key: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """A run's `job.yaml` spells out what the job left to follow the number of workers."""
    follows_workers = key in ("train.dense_sync_steps", "train.dense_merge_scale")
    return follows_workers and None in (old.get(key), new.get(key))


def file_changes(before: list[Any], now: list[Any]) -> list[str]:
    old, new = ({path: version for path, *version in files} for files in (before, now))
    changes = [f"{path} is gone" for path in old if path not in new]
    changes += [f"{path} is new" for path in new if path not in old]
    changes += [f"{path} has changed" for path in new if old.get(path, new[path]) != new[path]]
    return changes or ["the files come in another order"] * (before != now)


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else text[:197] + "..."
