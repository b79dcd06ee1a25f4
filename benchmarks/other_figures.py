"""The figures that have no target: other formats, `predict`, start-up and Frappe.

    python benchmarks/other_figures.py DATA [--frappe FOLDER] [--only formats] [--repeats 3]

DATA is a folder that peers/make_clicks.py wrote. FOLDER holds Frappe's train.csv and valid.csv,
plain or packed.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from common import (
    HERE,
    SLOTRAIN,
    SMALL_NET,
    make_clicks,
    pin_to_cores,
    read_through,
    table,
    train,
    watched,
)

DENSE, SPARSE = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
PARQUET_SLOTS = (
    '[{name: label, kind: label}, {name: "I{1..13}", kind: dense},'
    ' {name: "C{1..26}", kind: sparse}]'
)
FRAPPE_AUC = 0.983

Figures = Iterator[tuple[str, str]]


def spread(values: list[float], style: str, unit: str) -> str:
    return f"{median(values):{style}} {unit} ({min(values):{style}} to {max(values):{style}})"


def convert(source: Path, criteo: Path, parquet: Path) -> None:
    """As in Criteo's logs, its numbers are counts and its categories eight hex digits."""
    cells = pyarrow.csv.read_csv(
        source,
        pyarrow.csv.ReadOptions(autogenerate_column_names=True),
        pyarrow.csv.ParseOptions(delimiter=" "),
    ).columns
    label, numbers, keys = cells[1], cells[3 : 3 + len(DENSE)], cells[4 + len(DENSE) :: 2]
    names = ["label", *DENSE, *SPARSE]
    floats = [column.cast(pa.float32()) for column in numbers]
    pyarrow.parquet.write_table(pa.table([label, *floats, *keys], names), parquet, 1 << 16)
    counts = [(1000 * column.to_numpy()).astype(np.int32) for column in numbers]
    digits = [column.to_numpy().astype(">u4").tobytes().hex().encode() for column in keys]
    codes = [pa.array(np.frombuffer(text, "S8"), pa.string()) for text in digits]
    plain = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(pa.table([label, *counts, *codes], names), criteo, plain)


def formats(arguments: argparse.Namespace, work: Path) -> Figures:
    criteo, parquet = work / "criteo", work / "parquet"
    criteo.mkdir()
    parquet.mkdir()
    for file in (arguments.data / "train").iterdir():
        convert(file, criteo / file.name, parquet / f"{file.name}.parquet")
    rows = read_through(criteo)
    for name, data, slots in ("Criteo's format", criteo, "[]"), ("Parquet", parquet, PARQUET_SLOTS):
        job = f"data.format={data.name}", f"data.slots={slots}", f"data.train={data}"
        job += "data.valid=null", SMALL_NET
        loads, queues = [], []
        for _ in range(arguments.repeats):
            read_through(data)
            loads.append(rows / train(work / "run", *job, "train.max_steps=0")[0]["load_seconds"])
            queues.append(train(work / "run", *job, "data.dataset=queue")[0]["rows_per_second"])
        yield f"{name}: load into memory", spread(loads, ",.0f", "rows a second")
        yield f"{name}: train the small net from a queue", spread(queues, ",.0f", "rows a second")


def predict(arguments: argparse.Namespace, work: Path) -> Figures:
    data = arguments.data / "train"
    train(work / "run", f"data.train={data}", "data.valid=null")
    command = *SLOTRAIN, "predict", work / "run/model", data, "-o", work / "scores.csv"
    rates = [read_through(data) / watched(command).seconds for _ in range(arguments.repeats)]
    yield "`predict`, standard net, start-up included", spread(rates, ",.0f", "rows a second")


def start_up(arguments: argparse.Namespace, work: Path) -> Figures:
    job = f"data.train={make_clicks(work / 'few', 4096)}", "data.valid=null", "train.max_steps=1"
    for place, settings in {"local": [], "cluster": ["cluster.servers=1"]}.items():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(work / f"kernels-{place}")}
        cold, *warm = (
            train(work / "run", *job, *settings, environment=environment)[1].seconds
            for _ in range(1 + arguments.repeats)
        )
        yield f"A {place} job of one step, compiling its kernels", f"{cold:.1f} s"
        yield f"A {place} job of one step, with its kernels cached", spread(warm, ".1f", "s")


def frappe(arguments: argparse.Namespace, work: Path) -> Figures:
    if not arguments.frappe:
        return
    data = [f"data.{split}={arguments.frappe}/{split}.csv*" for split in ("train", "valid")]
    for seed in range(1, 1 + arguments.repeats):
        train(work / "run", *data, f"seed={seed}", job=HERE.parent / "configs/frappe.yaml")
        records = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines())
        curve = [record for record in records if record["split"] == "valid"]
        reached = (
            f"{point['seconds']:.1f} s, at step {point['step']:,}"
            for point in curve
            if point["auc"] >= FRAPPE_AUC
        )
        never = f"not reached; the best is {max(point['auc'] for point in curve):.4f}"
        yield f"Frappe, seed {seed}: training to validation AUC {FRAPPE_AUC}", next(reached, never)


def main() -> None:
    parts = {part.__name__: part for part in (formats, predict, start_up, frappe)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--frappe", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    pin_to_cores()
    print(table(("What", "Measured"), []), flush=True)
    with tempfile.TemporaryDirectory() as work:
        for name in arguments.only:
            for what, measured in parts[name](arguments, Path(work)):
                print(f"| {what} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
