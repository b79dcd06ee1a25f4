"""`bst` against PyTorch on the same cores: histories of 50, 32 wide, in fp32.

    python benchmarks/bst.py --torch runs/peer-torch/bin/python [--heads 2 8] [--steps 120]

PyTorch runs eagerly and under torch.compile, and the faster counts. It exits with 1 on a miss.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import CORES, HERE, pin_to_cores, table, train, watched

TARGET = 1.5
LENGTH, WIDTH, BATCH_SIZE = 50, 32, 512
ITEMS = USERS = 100_000


def make_job(folder: Path, steps: int) -> Path:
    """The same rows for both. Users' keys follow the items', so the peer needs just one table."""
    random, count = np.random.default_rng(0), steps * BATCH_SIZE
    items = (ITEMS ** random.random((count, 1 + LENGTH))).astype(np.int64)
    clicks = random.random(count) < np.where(items[:, 0] % 2, 0.7, 0.2)
    rows = np.column_stack([clicks, ITEMS + random.integers(0, USERS, count), items])
    np.save(folder / "rows.npy", rows)
    np.savetxt(folder / "rows.txt", rows, f"1 %d 1 %d 1 %d {LENGTH}" + " %d" * LENGTH)
    slots = [
        {"name": "click", "kind": "label"},
        *({"name": name, "kind": "sparse"} for name in ("user", "item")),
        {"name": "seen", "kind": "sparse", "table": "item", "max_len": LENGTH, "target": "item"},
    ]
    job = {
        "seed": 1,
        "data": {"train": str(folder / "rows.txt"), "slots": slots},
        "train": {"batch_size": BATCH_SIZE, "workers": CORES, "precision": "fp32"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="the Python that has peers/torch.txt")
    parser.add_argument("--heads", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--hidden", type=int, nargs="+", default=[256, 128])
    parser.add_argument("--steps", type=int, default=120)
    arguments, lines, ratios = parser.parse_args(), [], []
    pin_to_cores()
    with tempfile.TemporaryDirectory() as place:
        job = make_job(folder := Path(place), arguments.steps)
        for heads in arguments.heads:
            sizes = {"embedding_dim": WIDTH, "hidden": arguments.hidden, "heads": heads}
            model = f"model={json.dumps({'name': 'bst', **sizes})}"
            ours = train(folder / "run", model, job=job)[0]["rows_per_second"]
            settings = json.dumps(sizes | {"batch_size": BATCH_SIZE, "cores": CORES})
            peer = arguments.torch, HERE / "peers/peer_bst.py", folder / "rows.npy", settings
            theirs = json.loads(watched(peer).printed).values()
            ratios.append(ours / max(theirs))
            lines.append([heads, *(f"{n:,.0f}" for n in (ours, *theirs)), f"{ratios[-1]:.2f}"])
    print(table(["Heads", "slotrain, rows/s", "PyTorch", "Compiled", f"Ratio ({TARGET})"], lines))
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
