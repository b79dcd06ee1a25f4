"""The commands, job keys, protocol and output, as the code has them now."""

import contextlib
import dataclasses
import io
import json
import re
import tempfile
import typing
from pathlib import Path

import typer.main
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

from slotrain import run_job
from slotrain.dataset.formats import format_names
from slotrain.proto import pserver_pb2
from slotrain.pserver.kernels.optimizers import OPTIMIZERS
from slotrain.trainer import models
from slotrain.trainer.cli.main import app
from slotrain.trainer.config.model_function import arguments_schema
from slotrain.trainer.config.spec import Job
from slotrain.trainer.graph.graph import Op
from slotrain.trainer.server import endpoint, score
from tests.promises.make_fixtures import FIXTURES, unpack
from tests.promises.schemas import keys_of
from tests.support.jobs import read_json
from tests.support.served import REQUEST, SLOTS, Served, publish_days


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"slotrain {name}", []
        place = 0
        for parameter in command.params:
            facts = ["required"] if parameter.required else [f"default {parameter.default!r}"]
            if parameter.param_type_name == "argument":
                place += 1
                yield f"slotrain {name} ARGUMENT{place}", facts + ["many"] * (parameter.nargs < 0)
                continue
            facts.append("flag" if parameter.is_flag else "value")
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"slotrain {name} {flag}", facts + ["many"] * parameter.multiple


def job_keys():
    named = {"data.format": format_names(), "model.name": models.NAMES}
    yield "job", []
    for key, facts in keys_of("", Job):
        yield f"job {key}", facts + [json.dumps(name) for name in named.get(key, ())]
    for name in models.NAMES:
        yield f"model {name}", []
        yield from keys_of(f"model {name} ", arguments_schema(models.built_in(name)))
    for name, (_, _, settings) in OPTIMIZERS.items():
        for setting, default in settings.items():
            yield f"row optimizer {name} {setting}", [f"default {default}"]


def saved_ops():
    for name, op in sorted(Op.registry.items()):
        yield f"op {name}", []
        for field in dataclasses.fields(op):
            required = field.default is dataclasses.MISSING
            facts = ["required" if required else f"default {field.default!r}"]
            yield f"op {name}.{field.name}", facts + list(map(json.dumps, _choices(field.type)))


def _choices(annotation):
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def protocol():
    file = FileDescriptorProto.FromString(pserver_pb2.DESCRIPTOR.serialized_pb)

    def short(name):
        return name.removeprefix(f".{file.package}.")

    def fields(prefix, messages):
        for message in messages:
            for field in message.field:
                kind = short(field.type_name) or FieldDescriptorProto.Type.Name(field.type)[5:]
                kind = kind if field.type_name else kind.lower()
                label = "repeated " * (field.label == field.LABEL_REPEATED)
                label += "optional " * field.proto3_optional
                yield f"{prefix}{message.name}.{field.name}", [f"{label}{kind} = {field.number}"]
            yield from fields(f"{prefix}{message.name}.", message.nested_type)

    for service in file.service:
        for call in service.method:
            request = "stream " * call.client_streaming + short(call.input_type)
            reply = "stream " * call.server_streaming + short(call.output_type)
            yield f"rpc {file.package}.{service.name}/{call.name}", [f"{request} -> {reply}"]
    yield from fields("message ", file.message_type)


def output_keys():
    """Those that three small runs, and the commands on them, really write."""
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        unpack(min(FIXTURES.iterdir()), Path(scratch, "copy"))
        with contextlib.chdir(Path(scratch, "copy")):
            for source, content in _outputs():
                found |= dict.fromkeys(_paths(f"{source} ", content))
    return [(path, []) for path in sorted(found)]


def _outputs():
    rows = Path("score.csv").read_text(encoding="utf-8")
    Path("bad.csv").write_text(rows + "too,short\n", encoding="utf-8")
    faulty = "data.train=bad.csv", "data.max_bad_lines=1", "data.valid=score.csv", "follow=null"
    runs = {
        "a": ("plain.yaml", "tables.disk=rows"),
        "b": ("daily.yaml",),
        "c": ("daily.yaml", *faulty),
    }
    for output, (job, *settings) in runs.items():
        mode = "async" if output == "c" else "sync"
        run_job(job, [f"output={output}", f"train.mode={mode}", *settings])
        for name in "summary.json", "status.json":
            yield name, read_json(f"{output}/{name}")
        for path in Path(output).glob("*.jsonl"):
            yield path.name, [json.loads(line) for line in path.read_text().splitlines()]
    yield "eval --json", json.loads(_run("eval a score.csv --json --importance --by city"))
    yield "compare --json", json.loads(_run("compare b c --data score.csv --json"))
    yield "inspect --json", json.loads(_run("inspect b --json"))
    yield "inspect --row --json", json.loads(_run("inspect b --json --row city=Oslo"))
    _run("export b -o export")
    yield "export's manifest.json", read_json("export/manifest.json")


def http():
    """The routes, and what a server of a model with two labels really answers."""
    for route in endpoint.Endpoint(None, None).app.routes:
        yield f"route {route.path}", sorted(route.methods - {"HEAD"})
    yield from ((f"/score request {key}", []) for key in score._KEYS)
    with tempfile.TemporaryDirectory() as scratch:
        slots = [*SLOTS, {"name": "buy", "kind": "label"}]
        with Served(publish_days(Path(scratch), 1, slots=slots)[0]) as server:
            replies = [server.score(), server.score(REQUEST | {"fetch": ["score_buy"]})]
            replies.append(server.ask("/score", {})[1])
            yield from ((f"/score reply {key}", []) for key in sorted(set().union(*replies)))
            families = text_string_to_metric_families(server.ask("/metrics")[1])
    for family in sorted(families, key=lambda family: family.name):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        yield f"metric {family.name}", [family.type, *(f"by {label}" for label in labels)]


def _run(line):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(line.split(), standalone_mode=False)
    return printed.getvalue()


#: Under these, the keys are the user's names.
_BY_NAME = ("labels.", "tables.", "slots.", "parameters.")
#: What these hold is listed elsewhere, or is the user's.
_OPAQUE = ("settings", "summary", "train", "before", "after", "transforms")
#: `status.json` also holds what a run needs to resume, which is no promise.
_INTERNAL = ("status.json seconds", "status.json rows_reached")


def _paths(prefix, content):
    if isinstance(content, list):
        for item in content:
            yield from _paths(re.sub(r"\.$", "[].", prefix), item)
    elif isinstance(content, dict):
        for key, value in content.items():
            path = prefix + ("*" if prefix.endswith(_BY_NAME) else key)
            if path not in _INTERNAL:
                yield path
                yield from () if key in _OPAQUE else _paths(f"{path}.", value)
