"""How long a Predictor takes to open a large model, and to score 100 rows on one core.

python benchmarks/serving.py [--keys 10000000]
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from slotrain import Predictor, run_job
from slotrain._native import U64

SPARSE, DENSE, ROWS = 26, 13, 100
OPEN = """
import sys, time
began = time.perf_counter()
from slotrain import Predictor
imported = time.perf_counter()
Predictor(sys.argv[1])
first = time.perf_counter()
Predictor(sys.argv[1])
print(f"imports {imported - began:.2f} s; first open, which loads the kernels too,",
      f"{first - imported:.2f} s; second open {time.perf_counter() - first:.2f} s")
"""


def table_of(keys: U64) -> pa.Table:
    random, rows = np.random.default_rng(0), len(keys)
    dense = pa.FixedSizeListArray.from_arrays(random.random(rows * DENSE, np.float32), DENSE)
    sparse = {f"C{number + 1}": keys[:, number].copy() for number in range(SPARSE)}
    return pa.table({"label": random.integers(0, 2, rows), "dense": dense, **sparse})


def train(folder: Path, keys: U64) -> int:
    """The standard net, on rows in which no key repeats."""
    pq.write_table(table_of(keys), folder / "rows.parquet")
    slots = [
        {"name": "label", "kind": "label"},
        {"name": "dense", "kind": "dense", "shape": DENSE},
        {"name": f"C{{1..{SPARSE}}}", "kind": "sparse"},
    ]
    job = {
        "output": str(folder / "run"),
        "data": {"format": "parquet", "train": str(folder / "rows.parquet"), "slots": slots},
        "model": {"name": "dnn", "embedding_dim": 8, "hidden": [512, 256, 128, 32]},
    }
    return int(run_job(job)["keys"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=10_000_000)
    parser.add_argument("--calls", type=int, default=1000)
    options, random = parser.parse_args(), np.random.default_rng(0)
    keys = random.integers(0, 2**64, (-(-options.keys // SPARSE), SPARSE), np.uint64)
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{train(Path(scratch), keys):,} keys", flush=True)
        predictor = Predictor(f"{scratch}/run")
        subprocess.run([sys.executable, "-P", "-c", OPEN, f"{scratch}/run"], check=True)

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        # Uniform draws are the worst case for the caches. Real traffic follows a power law.
        draws = {
            "uniform keys": lambda: random.integers(0, len(keys), (ROWS, SPARSE)),
            "power-law keys": lambda: (random.zipf(1.15, (ROWS, SPARSE)) - 1) % len(keys),
        }
        forms = {"an Arrow table": lambda table: table, "dicts": pa.Table.to_pylist}
        if importlib.util.find_spec("pandas"):
            forms["a pandas frame"] = lambda table: table.to_pandas()
        for spread, draw in draws.items():
            for name, form in forms.items():
                seconds = []
                for _ in range(options.calls):
                    rows = form(table_of(np.take_along_axis(keys, draw(), axis=0)))
                    began = time.perf_counter()
                    predictor.predict(rows)
                    seconds.append(time.perf_counter() - began)
                median, tail = 1000 * np.percentile(seconds, [50, 99])
                print(f"{ROWS} rows as {name}, {spread}: median {median:.2f} ms, p99 {tail:.2f} ms")


if __name__ == "__main__":
    main()
