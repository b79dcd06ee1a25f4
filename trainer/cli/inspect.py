import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from slotrain.trainer.cli import options, terminal
from slotrain.trainer.output.printing import table

_LIST_SHOWN = 6


def inspect(
    model: options.Model,
    row: Annotated[
        str | None, typer.Option(metavar="SLOT=VALUE", help="Show this value's rows instead.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a model, a checkpoint or a run: its slots, layers, tables and lineage."""
    from slotrain.trainer.serving.inspection import describe, rows_of_value

    with terminal.noting_compilation():
        facts = describe(model) if row is None else rows_of_value(model, row)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    lines = _row_lines(facts) if row else (*_run_lines(facts), *_model_lines(facts["model"]))
    terminal.show(lines)


def _run_lines(facts: dict[str, Any]) -> Iterator[str]:
    if run := facts.get("run"):
        yield f"run: {run['path']}, {run['state'] or 'starting'} at step {run['step'] or 0:,}"
        if summary := run["summary"]:
            yield "rows: " + ", ".join(f"{n:,} {name}" for name, n in summary["rows"].items())
            if summary["valid"]:
                yield from terminal.evaluation_lines("validation", summary["valid"])
        for name in ("checkpoints", "published"):
            yield f"{name}: {', '.join(run[name]) or 'none'}"
        yield ""


def _model_lines(model: dict[str, Any] | None) -> Iterator[str]:
    if model is None:
        yield "it has saved no model and no checkpoint yet"
        return
    yield f"{model['kind']}: {model['path']}, after {model['steps']:,} steps"
    if model["shrunk"]:
        yield f"shrunk for serving: {_settings(model['shrunk'])}"
    yield f"settings: {_settings(model['settings'])}"
    yield f"format: {model['format']}"
    yield from (f"side table: {_settings(join)}" for join in model["join"])
    if model["pipe_command"]:
        yield f"pipe_command, which eval and predict run: {model['pipe_command']}"
    yield from (f"builds on: {path}" for path in model["builds_on"])
    for earlier in model["lineage"]:
        if "table" in earlier:
            yield f"pretrained rows of {earlier['table']}: {earlier['path']}"
        else:
            yield f"went on from: {earlier['path']}, after {earlier['steps']:,} steps"

    slots = [(slot.pop("name"), slot.pop("kind"), _settings(slot)) for slot in model["slots"]]
    yield from table(("slot", "kind", "settings"), slots)
    layers = [
        (layer["op"], _brief(layer["shape"]), _settings(layer["parameters"]))
        for layer in model["layers"]
    ]
    yield from table(("layer", "output", "parameters"), layers)
    yield f"{model['dense_parameters']:,} dense parameters"
    columns = (
        "dtype" if model["shrunk"] else "optimizer",
        "width",
        "keys",
        "waiting",
        "evicted",
        "bytes",
    )
    tables = [(table["name"], *(table[name] for name in columns)) for table in model["tables"]]
    yield from table(("table", *columns), tables)
    keys, size = (sum(table[name] for table in model["tables"]) for name in ("keys", "bytes"))
    yield f"{keys:,} keys, whose rows take {size:,} bytes to serve"


def _row_lines(found: dict[str, Any]) -> Iterator[str]:
    for row in found["rows"]:
        place = f"{row['table']}, key {row['key']}"
        if row["state"] == "absent":
            yield f"{place}: it has no row, and reads as zeros"
        elif row["state"] == "waiting":
            yield f"{place}: {row['shows']:,.0f} shows are too few for a row, so it reads as zeros"
        else:
            if row["shows"] is None:
                yield f"{place}: the model has no counts"
            else:
                counts = f"{row['shows']:,.0f} shows, {row['clicks']:,.0f} clicks"
                yield f"{place}: {counts}, last trained at step {row['last_step']:,}"
            yield "  " + " ".join(f"{weight:.6g}" for weight in row["weights"])


def _settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} {_brief(value)}" for name, value in settings.items())


def _brief(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return f"{value:g}" if isinstance(value, float) else str(value)
    more = [f"and {len(value) - _LIST_SHOWN} more"] * (len(value) > _LIST_SHOWN)
    return f"[{', '.join([*map(_brief, value[:_LIST_SHOWN]), *more])}]"
