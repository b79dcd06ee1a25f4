"""Scores a comma-separated file with a header from what `slotrain export` wrote, with no slotrain.

pip install numpy onnxruntime pyarrow xxhash
python docs/score_export.py EXPORT ROWS.csv
"""

import ast
import csv
import datetime
import functools
import itertools
import json
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import xxhash

Row = dict[str, str]

TIMES = "hour_of_day", "weekday"
#: `[a],[b]` is two values, and `[UNK]` and `(none)` are one each.
LIST = re.compile(r"\[(?![a-zA-Z][^,( ']*]$)(?:[^]]*|[\['\"].*)]|\{[^}]*}|\([^)]*,[^)]*\)", re.S)
ITEM = re.compile(r"""np\.\w+\(|[ub]?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|([^][\s,(){}]+)""", re.S)


def items(cell: str, separator: str | None) -> list[str]:
    if separator not in (",", " ") or not LIST.fullmatch(cell):
        return cell.split(separator) if separator else [cell]
    return [
        unquoted(text) if text else "" if word.lower() in ("none", "null", "nan") else word
        for text, word in ITEM.findall(cell)
        if text or word
    ]


def unquoted(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text)


def crossed(first: tuple[int, float], second: tuple[int, float]) -> tuple[int, float]:
    return xxhash.xxh64_intdigest(struct.pack("<2Q", first[0], second[0])), first[1] * second[1]


class Export:
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = json.loads((folder / "manifest.json").read_text())
        self.session = onnxruntime.InferenceSession(
            folder / manifest["network"], providers=["CPUExecutionProvider"]
        )
        self.tables = {}
        for name, entry in manifest["tables"].items():
            columns = pq.read_table(folder / entry["file"]).to_pydict()
            self.tables[name] = dict(zip(columns["key"], columns["weights"], strict=True))
        self.side_tables = [
            {
                row[entry["key_column"]]: row
                for row in pq.read_table(folder / entry["file"]).to_pylist()
            }
            for entry in manifest.get("side_tables", ())
        ]
        self.slots = {name: slot | {"name": name} for name, slot in manifest["slots"].items()}

    def score(self, rows: list[Row]) -> Any:
        inputs = {
            entry["name"]: np.array([self.input(entry, row) for row in rows], np.float32)
            for entry in self.manifest["inputs"]
        }
        return np.hstack(self.session.run(None, inputs))

    def input(self, entry: dict[str, Any], row: Row) -> Any:
        slots = [self.slots[name] for name in entry["slots"]]
        result = np.zeros(entry["shape"][1:])
        if entry["kind"] == "dense":
            return np.reshape([x for slot in slots for x in self.dense(slot, row)], result.shape)
        for number, slot in enumerate(slots):
            keys, limit = self.keys(slot, row), slot["max_len"] or sys.maxsize
            keys = keys[:limit] if slot["keep"] == "first" else keys[-limit:]
            if entry["kind"] == "mask":
                result[: len(keys)] = 1
            elif entry["kind"] == "weights":
                result[: len(keys)] = [weight for _, weight in keys]
            elif keys:
                table, zeros = self.tables[entry["tables"][number]], np.zeros(result.shape[1])
                vectors = np.array([np.multiply(table.get(key, zeros), by) for key, by in keys])
                if entry["kind"] == "sequence":
                    result[: len(keys)] = vectors
                else:
                    result[number] = vectors.mean(0) if slot["pool"] == "mean" else vectors.sum(0)
        return result

    def values(self, slot: dict[str, Any], row: Row, which: str = "column") -> list[str]:
        if slot[which] not in row:
            sys.exit(f"no column {slot[which]}: the file needs a header, and commas")
        trim = self.manifest["text_key_rule" if "side_table" in slot else "key_rule"]["trim"]
        return [part.strip(trim) for part in items(row[slot[which]].strip(trim), slot["separator"])]

    def number(self, text: str) -> float:
        return float(text.replace(self.manifest["decimal"], ".") or "nan")

    def side_row(self, slot: dict[str, Any], row: Row) -> dict[str, Any] | None:
        """None where the slot is the row's own, and empty where its table has no match."""
        if "side_table" not in slot or slot["column"] in row:
            return None
        key_slot = self.slots[self.manifest["side_tables"][slot["side_table"]]["key_slot"]]
        keys, table = self.keys(key_slot, row), self.side_tables[slot["side_table"]]
        return table.get(keys[0][0], {}) if keys else {}

    def x(self, slot: dict[str, Any], text: str) -> float:
        if not text or ("time_format" not in slot and slot["transform"] not in TIMES):
            return self.number(text)
        if (form := slot.get("time_format", "iso_or_unix")) != "iso_or_unix":
            time = datetime.datetime.strptime(text, form)
        elif re.fullmatch(r"[\d.]+", text):
            return float(text) / 1000.0 ** sum(float(text) >= 10**n for n in (11, 14, 17))
        else:
            time = datetime.datetime.fromisoformat(text)
        return time.replace(tzinfo=datetime.UTC).timestamp()

    def dense(self, slot: dict[str, Any], row: Row) -> Any:
        if (side := self.side_row(slot, row)) is not None:
            return np.nan_to_num(side.get(slot["name"], np.zeros(slot["width"])))
        x = np.float32([self.x(slot, text) for text in self.values(slot, row) or [""]])
        x = np.resize(x, slot["width"])
        if slot["transform"] == "log1p":
            x = np.log1p(np.maximum(x, 0))
        elif slot["transform"] == "signed_log1p":
            x = np.sign(x) * np.log1p(np.abs(x))
        elif slot["transform"] == "standardize":
            clip = np.array(slot.get("clip") or np.inf)
            x = np.clip((x - slot["mean"]) / slot["std"], -clip, clip)
        return np.nan_to_num(x)

    def keys(self, slot: dict[str, Any], row: Row) -> list[tuple[int, float]]:
        """Each with its weight."""
        if "cross" in slot:
            parts = itertools.product(*(self.keys(self.slots[name], row) for name in slot["cross"]))
            return [functools.reduce(crossed, keys) for keys in parts]
        if (side := self.side_row(slot, row)) is not None:
            keys = side.get(slot["name"], [])
            return list(
                zip(keys, side.get(f"{slot['name']}.weights", [1] * len(keys)), strict=True)
            )
        padding = None if slot["transform"] else self.manifest["key_rule"]["padding_key"]
        texts = enumerate(self.values(slot, row))
        found = [(place, self.key(slot, text)) for place, text in texts if text]
        found = [(place, key) for place, key in found if str(key) != padding]
        weights = ["1"] * len(found)
        if slot.get("weights") and len(weights := self.values(slot, row, "weights")) != len(found):
            weights = [weights[place] for place, _ in found]  # It has one for each gap too.
        return [(key, self.number(text)) for (_, key), text in zip(found, weights, strict=True)]

    def key(self, slot: dict[str, Any], text: str) -> int:
        if slot["transform"] == "bucketize":
            return int(np.searchsorted(slot["bounds"], self.x(slot, text), "right"))
        if slot["transform"]:
            time = datetime.datetime.fromtimestamp(self.x(slot, text), datetime.UTC)
            return time.hour if slot["transform"] == "hour_of_day" else time.weekday()
        rule = self.manifest["text_key_rule" if "side_table" in slot else "key_rule"]
        if re.fullmatch(rule["integer"], text):
            number = int(text.partition(".")[0])
            if -(2**63) <= number < 2**64:
                return number % 2**64
        return xxhash.xxh64_intdigest(text.encode())


if __name__ == "__main__":
    with open(sys.argv[2], encoding="utf-8-sig", newline="") as file:
        scores = Export(Path(sys.argv[1])).score(list(csv.DictReader(file)))
    np.savetxt(sys.stdout, scores, "%.9g", delimiter=",")
