"""The small net's time a row and memory, at ten times the rows and at ten times the keys.

    python benchmarks/scale.py [--rows 1000000] [--repeats 3]

It writes 7 kB of temporary files for each of --rows. Memory is predicted as a base, plus bytes for
each key and each held row; the base is whatever the first case leaves over.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from common import (
    KEY_BYTES,
    ROW_BYTES,
    SMALL_NET,
    make_clicks,
    pin_to_cores,
    read_through,
    table,
    train,
)

FACTOR = 10
GROWTH_LIMIT = 1.5
HEADER = (
    *("Dataset", "Case", "Rows", "Keys", "Load, µs a row", "Training, µs a row"),
    *(f"Growth of both, at most {GROWTH_LIMIT}", "Peak GB", "Predicted GB"),
)


class Cost(NamedTuple):
    rows: float
    keys: float
    load_us: float
    train_us: float
    peak_bytes: float


def linked(folder: Path, sources: list[Path]) -> Path:
    folder.mkdir()
    for number, source in enumerate(sources):
        for file in source.iterdir():
            (folder / f"{number}-{file.name}").hardlink_to(file)
    return folder


def measure(output: Path, data: Path, dataset: str) -> Cost:
    read_through(data)
    settings = f"data.train={data}", "data.valid=null", f"data.dataset={dataset}", SMALL_NET
    summary, finished = train(output, *settings)
    rows = summary["rows"]["trained"]
    load_us, train_us = (1e6 * summary[f"{part}_seconds"] / rows for part in ("load", "train"))
    return Cost(rows, summary["keys"], load_us, train_us, finished.peak_bytes)


def case_row(dataset: str, cost: Cost, first: Cost) -> list[str]:
    growth = (cost.load_us + cost.train_us) / (first.load_us + first.train_us)
    more_held = cost.rows - first.rows if dataset == "in_memory" else 0
    predicted = first.peak_bytes + KEY_BYTES * (cost.keys - first.keys) + ROW_BYTES * more_held
    verdict = "met" if growth <= GROWTH_LIMIT else "missed"
    return [
        *(f"{cost.rows:,.0f}", f"{cost.keys:,.0f}", f"{cost.load_us:.2f}", f"{cost.train_us:.2f}"),
        "" if cost is first else f"{growth:.2f}, {verdict}",
        f"{cost.peak_bytes / 1e9:.2f}",
        "" if cost is first else f"{predicted / 1e9:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    pin_to_cores()
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        salted = [make_clicks(work / str(salt), arguments.rows, salt) for salt in range(FACTOR)]
        cases = {
            "The base": salted[0],
            "Ten times the rows": linked(work / "rows", salted[:1] * FACTOR),
            "And ten times the keys": linked(work / "keys", salted),
        }
        for dataset in "in_memory", "queue":
            rounds = [
                [measure(work / "run", data, dataset) for data in cases.values()]
                for _ in range(arguments.repeats)
            ]
            costs = [
                Cost(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
            ]
            for name, cost in zip(cases, costs, strict=True):
                lines.append([f"`{dataset}`", name, *case_row(dataset, cost, costs[0])])
    print(table(HEADER, lines))


if __name__ == "__main__":
    main()
