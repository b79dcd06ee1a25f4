"""The figures of docs/shrink.md. It prints them, and exits with 1 if int8 misses its bars.

    python benchmarks/shrink.py FRAPPE CRITEO [SEEDS]

FRAPPE holds train.csv, valid.csv and test.csv, and CRITEO the folder train and the file valid.tsv,
plain or packed. Each data set's job in configs/ is trained at width 16, with 3 seeds by default.
"""

import sys
import tempfile
from pathlib import Path

from common import table

from slotrain import run_job
from slotrain.pserver.snapshots.manifest import Shrunk
from slotrain.trainer.serving.inference import Inference
from slotrain.trainer.serving.shrinking import shrink_model

CONFIGS = Path(__file__).parents[1] / "configs"
TARGET = Shrunk(min_shows=0, dtype="int8")
FORMS = Shrunk(min_shows=0, dtype="fp16"), TARGET, Shrunk(min_shows=5, dtype="int8")
SHARE_MAX, AUC_CHANGE_MAX = 0.4, 0.0005


def measure(model: Path, test: str) -> tuple[int, float]:
    """The bytes on disk of all that scoring reads of the tables, and the AUC."""
    files = [*model.glob("tables/weights-*"), model / "tables/manifest.json"]
    auc = Inference(str(model), [test], 0, None).evaluate()["auc"]
    return sum(file.stat().st_size for file in files), auc


def main(frappe: str, criteo: str, seeds: str = "3") -> int:
    data = {
        "frappe": (f"{frappe}/train.csv*", f"{frappe}/test.csv*"),
        "criteo": (f"{criteo}/train", f"{criteo}/valid.tsv*"),
    }
    rows, missed = [], False
    for name, (train, test) in data.items():
        for seed in range(1, int(seeds) + 1):
            with tempfile.TemporaryDirectory() as folder:
                run = Path(folder, "run")
                settings = f"output={run}", f"data.train={train}", "data.valid=null", f"seed={seed}"
                run_job(
                    CONFIGS / f"{name}.yaml",
                    [*settings, "model.embedding_dim=16", "train.workers=1"],
                )
                whole_bytes, whole_auc = measure(run / "model", test)
                rows.append((name, seed, "fp32", 0, f"{whole_bytes:,}", "", f"{whole_auc:.6f}", ""))
                for number, form in enumerate(FORMS):
                    shrink_model(str(run), str(output := Path(folder, str(number))), form)
                    size, auc = measure(output, test)
                    share, change = size / whole_bytes, auc - whole_auc
                    figures = f"{size:,}", f"{share:.1%}", f"{auc:.6f}", f"{change:+.6f}"
                    rows.append((name, seed, form.dtype, f"{form.min_shows:g}", *figures))
                    met = share <= SHARE_MAX and abs(change) <= AUC_CHANGE_MAX
                    missed |= form == TARGET and not met
    print(table(("data", "seed", "dtype", "min shows", "bytes", "share", "AUC", "change"), rows))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else __doc__)
