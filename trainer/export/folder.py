"""The folder that `slotrain export` writes. It appears whole and checked, or not at all."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from slotrain._urls import is_url
from slotrain.dataset.features.plan import Plan
from slotrain.dataset.features.side_tables import KEY
from slotrain.dataset.formats.cells import Encoding
from slotrain.dataset.slots import USUAL_TIMES, Layout, Slot
from slotrain.errors import InputError, SlotrainError
from slotrain.trainer.export.check import check_export
from slotrain.trainer.export.network import OnnxNetwork, to_onnx
from slotrain.trainer.network.saved import SavedModel, side_file
from slotrain.trainer.serving.fetching import as_fetch, scoring_spec
from slotrain.trainer.serving.loaded import LoadedModel
from slotrain.trainer.serving.request_names import input_name
from slotrain.trainer.serving.table_reader import input_slots, slot_text_rules, text_rules

MANIFEST, NETWORK = "manifest.json", "model.onnx"
FORMAT = "slotrain-export"

_OWN_FILE = re.compile(r"manifest\.json|model\.onnx|(side_)?tables(/\d+\.parquet)?")
_TRANSFORMS = {
    "log1p": "log(1 + max(x, 0))",
    "signed_log1p": "sign(x) * log(1 + |x|)",
    "standardize": "(x - mean) / std, kept within -clip and clip if there is a clip",
    "bucketize": "the key is the number of bounds that are at most x",
    "hour_of_day": "the key is the hour, 0 to 23: of Unix time in UTC, or of a time as written",
    "weekday": "the key is the day, Monday being 0: of Unix time in UTC, or of a time as written",
}


#: By the setting of a slot. A reader of version 1 would pass over these, and give other scores.
_FEATURES = {
    "cross": "a key for each way to take one key from each part, the last part changing fastest."
    " Two keys become the XXH64, with seed 0, of their 16 little-endian bytes, and that is joined"
    " to the next part's key in the same way. The parts' max_len does not apply",
    "weights": "each key's row is multiplied by the number at its place in this column, or in a"
    " cross by the product of its parts'; a mean divides by the number of keys",
    "side_table": "unless the request has the slot's column, its keys or numbers are those in this"
    " side table's column of the slot's name, with nothing left to do but fill in for NaN; its"
    " weights are in NAME.weights. With no row for the key, they are missing. A request's own text"
    " follows text_key_rule",
    "time_format": "the value is a time in these codes of strptime, and x is its Unix seconds."
    f" {USUAL_TIMES} stands for a Unix time, or a time in ISO 8601 on the clock as written",
}
_LISTS = (
    "where the separator is a comma or a space, a cell may be a list in brackets as Python, NumPy,"
    " JSON or PostgreSQL prints it. Its values are the list's items, with escapes undone; None,"
    " null and nan are gaps. A lone word in brackets is one value"
)
_TEXT_KEY_RULE = {
    "trim": " \t\r",
    "integer": r"(0|-?[1-9][0-9]*)(\.0+)?",
    "otherwise": "XXH64 of UTF-8, seed 0",
}
_DECIMAL_KEY_RULE = {"trim": "", "integer": "[-+]?[0-9]+", "otherwise": "an error"}


def export_model(model: str, place: str, names: Sequence[str] | None = None) -> float:
    """Returns the largest difference that the check found between its scores and the trainer's."""
    if is_url(place):
        raise InputError(f"cannot write {place}: an export goes to a folder on this machine")
    saved, fetch = SavedModel(model), as_fetch(names)
    loaded = LoadedModel(saved, scoring_spec(saved.description, fetch))
    network = to_onnx(loaded, fetch)
    used = {name for entry in network.inputs for name in entry.get("tables", ())}
    with _whole_or_nothing(Path(place).expanduser().resolve()) as folder:
        (folder / NETWORK).write_bytes(network.content)
        plan = Plan(loaded.spec)
        manifest = _manifest(loaded, plan, network)
        manifest["tables"] = _write_tables(loaded, folder, used if fetch else None)
        manifest["side_tables"] = _write_side_tables(plan, folder)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        return check_export(loaded, folder, json.loads((folder / MANIFEST).read_bytes()), fetch)


def _manifest(model: LoadedModel, plan: Plan, network: OnnxNetwork) -> dict[str, Any]:
    spec = model.spec
    parts = Layout([slot for slot in plan.slots.values() if slot.kind in ("sparse", "dense")])
    slots = list(({slot.name: slot for slot in input_slots(spec)} | parts.by_name).values())
    entries = {slot.name: _slot(plan, slot) for slot in slots}
    features = {
        name: _FEATURES[name] for own in entries.values() for name in _FEATURES if name in own
    }
    is_new = bool(features) or any(slot.transform == "signed_log1p" for slot in slots)
    if text_rules(spec)[0] != Encoding.TOKEN or plan.lookups:
        has_lists = any(own["separator"] in (",", " ") for own in entries.values())
        features |= {"separator": _LISTS} if has_lists else {}
    shared = {
        "integer_range": "-2^63 to 2^64 - 1; a negative one has 2^64 added",
        "padding_key": None if spec.padding_key is None else str(spec.padding_key % 2**64),
    }
    is_decimal = text_rules(spec)[0] == Encoding.TOKEN
    return {
        "format": FORMAT,
        "version": 2 if is_new else 1,
        "source": {"steps": model.saved.steps, "checksum": model.saved.checksum},
        "key_rule": (_DECIMAL_KEY_RULE if is_decimal else _TEXT_KEY_RULE) | shared,
        "text_key_rule": _TEXT_KEY_RULE | shared,
        "features": features,
        "transforms": {
            slot.transform: _TRANSFORMS[slot.transform] for slot in slots if slot.transform
        },
        "missing": "a missing number is 0 after its transform; a key with no row reads as zeros",
        "decimal": spec.decimal,
        "slots": entries,
        "network": NETWORK,
        "inputs": network.inputs,
        "outputs": network.outputs,
    }


def _slot(plan: Plan, slot: Slot) -> dict[str, Any]:
    dense, sparse = ("width", "mean", "std", "clip"), ("bounds", "pool", "max_len", "keep")
    entry: dict[str, Any] = {"column": None, "separator": None}
    if not slot.cross:
        separator = slot.separator or slot_text_rules(plan, slot)[1]
        entry = {"column": input_name(plan, slot), "separator": separator}
    own = ("kind", "transform", *(dense if slot.kind == "dense" else sparse))
    tables = (at for at, one in enumerate(plan.lookups) for s in one.slots if s.name == slot.name)
    features = {
        "cross": plan.parts.get(slot.name),
        "weights": slot.weights,
        "side_table": next(tables, None),
        "time_format": slot.time_format,
    }
    entry |= {name: getattr(slot, name) for name in own}
    return entry | {name: value for name, value in features.items() if value is not None}


def _write_side_tables(plan: Plan, folder: Path) -> list[dict[str, Any]]:
    entries = []
    for number, lookup in enumerate(plan.lookups):
        (file := folder / side_file(number)).parent.mkdir(exist_ok=True)
        file.write_bytes((rows := lookup.rows()).stored)
        entry = {"file": side_file(number), "key_slot": lookup.key, "key_column": KEY}
        entries.append(entry | {"rows": rows.batch.rows})
    return entries


def _write_tables(model: LoadedModel, folder: Path, only: set[str] | None) -> dict[str, Any]:
    """Files are numbered, since a table's name is the user's text."""
    (folder / "tables").mkdir()
    entries = {}
    for number, table in enumerate(model.tables.tables):
        if only is not None and table.name not in only:
            continue
        file, count = f"tables/{number:03}.parquet", 0
        schema = pa.schema({"key": pa.uint64(), "weights": pa.list_(pa.float32(), table.width)})
        with pq.ParquetWriter(folder / file, schema, use_dictionary=False) as writer:
            for keys, weights in model.tables.rows(number):
                if len(keys):
                    rows = pa.FixedSizeListArray.from_arrays(weights.reshape(-1), table.width)
                    writer.write_table(pa.table([keys, rows], schema=schema))
                count += len(keys)
        if count != table.keys:
            raise SlotrainError(f"{table.name} gave {count:,} rows, but has {table.keys:,}")
        entries[table.name] = {"file": file, "width": table.width, "keys": count}
    return entries


def _refuse_foreign_files(target: Path) -> None:
    if target.exists() and not target.is_dir():
        raise InputError(f"cannot write into {target}: it is a file")
    manifest = target / MANIFEST
    is_export = manifest.is_file() and f'"format": "{FORMAT}"'.encode() in manifest.read_bytes()
    for path in target.rglob("*"):
        name = str(path.relative_to(target))
        if not (is_export and _OWN_FILE.fullmatch(name)):
            raise InputError(f"{target} holds {name}, which no export wrote; choose another folder")


@contextlib.contextmanager
def _whole_or_nothing(target: Path) -> Iterator[Path]:
    partial, old = (target.parent / f".{target.name}.{os.getpid()}.{s}" for s in ("partial", "old"))
    try:
        _refuse_foreign_files(target)
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    try:
        yield partial
        _refuse_foreign_files(target)
        if target.exists():
            target.rename(old)
        partial.rename(target)
    except OSError as error:
        raise SlotrainError(f"cannot write {target}: {error.strerror or error}") from None
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for folder in partial, old:
            shutil.rmtree(folder, ignore_errors=True)
