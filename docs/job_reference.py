"""Write job-keys.md and job.schema.json from the job's own definition.

python docs/job_reference.py
"""

import json
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from slotrain.dataset.formats import format_names
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.trainer.config.spec import Job
from slotrain.trainer.network.optimizer import Optimizer

HEAD = """\
# Job keys

`docs/job_reference.py` writes this page. [Jobs](jobs.md) says how a job runs, and
[Your own data](data.md) explains formats and slots. For completion in an editor, point it at
[job.schema.json](job.schema.json). A default of `null` means off, or no limit. Such a section is
switched on by giving it any key, or `{}`.

| Key | Default | Meaning |
|---|---|---|
"""


def computed_defaults() -> dict[str, str]:
    """What a job fills in where a field's own default is only a placeholder."""
    defaults = {
        "data.slots": "required, but built in for `criteo`",
        "data.delimiter": "whichever of comma, tab, semicolon and bar gives the declared columns",
        "train.optimizer.weight_decay": f"`{Optimizer(name='adamw').weight_decay}` for `adamw`",
        "train.dense_sync_steps": "`12` up to 4 workers, then 16 // workers, at least `1`",
        "train.dense_merge_scale": "1 / workers up to 4 workers, then 2 / workers",
        "tables.server_memory_gb": "80% of the machine's or container's memory, or 50% with `disk`",
        "cluster.address": "`RAY_ADDRESS`, or else a private Ray that the job starts",
        "cluster.tls.authority": "the usual roots",
        "cluster.tls.server_name": "the server's address",
    }
    owners: dict[str, dict[float, list[str]]] = {}
    for name, optimizer in OPTIMIZERS.items():
        for setting, value in optimizer.defaults.items():
            owners.setdefault(setting, {}).setdefault(value, []).append(name)
    for setting, by_value in owners.items():
        cases = (f"`{value}` for {listed(names)}" for value, names in by_value.items())
        defaults[f"train.sparse_optimizer.{setting}"] = "; ".join(cases)
    return defaults


def listed(values: Iterable[object]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def rows(schema: type[BaseModel], prefix: str, seen: dict[type, str]) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        key, kinds = (
            prefix + (field.alias or name),
            [field.annotation, *typing.get_args(field.annotation)],
        )
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        meaning = field.description or ""
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += f" One of {listed(kinds[1:])}."
        elif key == "data.format":
            meaning += f" One of {listed(format_names())}."
        if section and key in ("data.valid", "data.join"):
            yield f"| `{key}` | `{json.dumps(field.default)}` | {meaning} |\n"
            yield from rows(section, f"{key}{'.N' * (key == 'data.join')}.", seen)
        elif section is None or typing.get_origin(field.annotation) is dict:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            yield f"| `{key}` | {computed_defaults().get(key, default)} | {meaning.strip()} |\n"
        elif section in seen:
            yield f"| `{key}` | | The same keys as `{seen[section]}`. |\n"
        else:
            seen[section] = key
            if field.default is None:
                yield f"| `{key}` | `null` | {meaning or section.__doc__ or ''} |\n"
            yield from rows(section, f"{key}.", seen)


def pages() -> dict[str, Any]:
    return {
        "job-keys.md": HEAD + "".join(rows(Job, "", {})),
        "job.schema.json": json.dumps(Job.model_json_schema(), indent=1) + "\n",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
