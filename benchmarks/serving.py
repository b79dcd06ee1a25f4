"""How long a Predictor takes to open a large model, and to rank candidates on one core.

python benchmarks/serving.py [--keys 10000000]

Half of the sparse slots are in the context. ONNX Runtime gets our export's dense net, with its
inputs ready. All take turns in runs of ten calls, each call with new keys.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq

from slotrain import Predictor, run_job
from slotrain._native import U64
from slotrain.trainer.export.folder import export_model

SPARSE, DENSE, ROWS = 26, 13, 500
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


def standard_job(folder: Path, data: Path) -> dict[str, Any]:
    slots = [
        {"name": "label", "kind": "label"},
        {"name": "dense", "kind": "dense", "shape": DENSE},
        {"name": f"C{{1..{SPARSE}}}", "kind": "sparse"},
    ]
    return {
        "output": str(folder / "run"),
        "data": {"format": "parquet", "train": str(data), "slots": slots},
        "model": {"name": "dnn", "embedding_dim": 8, "hidden": [512, 256, 128, 32]},
    }


def train(folder: Path, keys: U64) -> int:
    """On rows in which no key repeats."""
    pq.write_table(table_of(keys), folder / "rows.parquet")
    return int(run_job(standard_job(folder, folder / "rows.parquet"))["keys"])


def onnx_call(folder: Path, keys: U64) -> Callable[[], object]:
    """The lookups are made here, off the clock, but of trained rows."""
    export_model(str(folder / "run"), str(folder / "export"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "export/model.onnx", options)
    tables = (pq.read_table(path)[:ROWS] for path in sorted(folder.glob("export/tables/*")))
    pooled = np.stack([np.float32(table["weights"].to_pylist()) for table in tables], axis=1)
    dense = np.float32(table_of(keys[:ROWS])["dense"].to_pylist())
    return partial(session.run, None, {"pooled_0": pooled, "dense_0": dense})


def ranking(
    predictor: Predictor, draw: Callable[[], U64], form: Callable[[pa.Table], object], shared: int
) -> Callable[[], object]:
    """A request, in which the first `shared` sparse slots are the context."""
    table, names = table_of(draw()), [f"C{number + 1}" for number in range(shared)]
    context = {name: table[name][0].as_py() for name in names}
    return partial(predictor.predict, form(table.drop_columns(names)), context=context)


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
        onnx, half = onnx_call(Path(scratch), keys), SPARSE // 2

        def uniform() -> U64:
            """The worst case for the caches. Real traffic follows a power law."""
            return np.take_along_axis(keys, random.integers(0, len(keys), (ROWS, SPARSE)), axis=0)

        def skewed() -> U64:
            places = (random.zipf(1.15, (ROWS, SPARSE)) - 1) % len(keys)
            return np.take_along_axis(keys, places, axis=0)

        arrow, request = pa.table, partial(ranking, predictor)
        makers = {
            "ONNX Runtime, the dense net alone": lambda: onnx,
            "Arrow, power-law keys": partial(request, skewed, arrow, half),
            "Arrow, uniform keys": partial(request, uniform, arrow, half),
            "Arrow, power-law keys, no context": partial(request, skewed, arrow, 0),
            "dicts, power-law keys": partial(request, skewed, pa.Table.to_pylist, half),
            "pandas, power-law keys": partial(request, skewed, pa.Table.to_pandas, half),
            "one row as a dict": lambda: partial(
                predictor.predict, table_of(uniform()[:1]).to_pylist()
            ),
        }
        seconds: dict[str, list[float]] = {name: [] for name in makers}
        for _ in range(options.calls // 10):
            for name, make in makers.items():
                for call in [make() for _ in range(10)]:
                    began = time.perf_counter()
                    call()
                    seconds[name].append(time.perf_counter() - began)
        peer = 1000 * np.median(next(iter(seconds.values())))
        for name, own in seconds.items():
            median, tail = 1000 * np.percentile(own, [50, 99])
            print(f"{name}: median {median:.2f} ms ({median / peer:.2f}), p99 {tail:.2f} ms")


if __name__ == "__main__":
    main()
