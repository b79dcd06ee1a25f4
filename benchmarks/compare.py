"""slotrain against PyTorch and Paddle, in turn, on the same data and the same two cores.

    make bench [BENCH="--only standard small --repeats 5"]

Prints each contestant's median rows a second with its spread, AUC and peak memory, and then the
ratios. Run it on an otherwise idle machine.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HERE = Path(__file__).parent
CORES = 2
NETS = {"small": [64, 32], "standard": [512, 256, 128, 32]}
#: A run of ours counts only if its AUC is at most this far below PyTorch's on the same net.
AUC_SLACK = 0.002

#: For each comparison: our contestant, and those of whom the fastest is the yardstick.
COMPARISONS = {
    "load": ("slotrain load", ["Paddle load"]),
    **{net: (f"slotrain {net}", [f"PyTorch {net}", f"Paddle {net}"]) for net in NETS},
    **{f"cluster-{net}": (f"slotrain cluster {net}", [f"Paddle server {net}"]) for net in NETS},
    **{f"queue-{net}": (f"slotrain queue {net}", [f"slotrain {net}"]) for net in NETS},
    "sync": ("slotrain sync standard", ["slotrain standard"]),
    "cluster-sync": ("slotrain cluster sync standard", ["slotrain cluster standard"]),
}


class Result(NamedTuple):
    rows_per_second: float
    auc: float | None
    peak_bytes: int


def commands(arguments: argparse.Namespace, output: str) -> dict[str, list[Any]]:
    data, peers = arguments.data, HERE / "peers"
    ours = [sys.executable, "-P", "-m", "slotrain", "train", HERE / "bench.yaml", "--fresh"]
    ours += [f"output={output}", f"data.train={data}/train", f"data.valid={data}/valid"]
    paddle = [arguments.paddle, peers / "peer_paddle.py"]
    # Paddle's server listens on every interface, so it gets a network of its own.
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up; exec "$@"',
        "sh",
    ]
    found = {
        "slotrain load": [*ours, "train.max_steps=0"],
        "Paddle load": [*paddle, "load", data / "train", "--epochs", 1],
    }
    for net, hidden in NETS.items():
        own = [*ours, f"model.hidden={hidden}"]
        theirs = [data / "train", "--epochs", 1, "--fc", "-".join(map(str, hidden))]
        found |= {
            f"slotrain {net}": own,
            f"slotrain queue {net}": [*own, "data.dataset=queue"],
            f"slotrain sync {net}": [*own, "train.mode=sync"],
            f"slotrain cluster {net}": [*own, "cluster.servers=1"],
            f"slotrain cluster sync {net}": [*own, "cluster.servers=1", "train.mode=sync"],
            f"PyTorch {net}": [arguments.torch, peers / "peer_torch.py", data, "--hidden", *hidden],
            f"Paddle {net}": [*paddle, "local", *theirs],
            f"Paddle server {net}": [*alone, *paddle, "ps", *theirs],
        }
    return found


def watched(command: list[Any]) -> tuple[str, int]:
    """A command's output, and the peak of its processes' resident memory together."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process, peak = psutil.Popen(list(map(str, command)), stdout=out, stderr=log), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.5)
        out.seek(0)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()}")
        return out.read(), peak


def measure(name: str, command: list[Any], output: str, rows: int) -> Result:
    printed, peak = watched(command)
    if not name.startswith("slotrain"):
        result = json.loads(printed.splitlines()[-1])
        return Result(result["samples_per_s"], result.get("auc"), peak)
    summary = json.loads(Path(output, "summary.json").read_text())
    if name == "slotrain load":
        return Result(rows / summary["load_seconds"], None, peak)
    return Result(summary["rows_per_second"], summary["valid"]["auc"], peak)


def report(results: dict[str, list[Result]], chosen: list[str]) -> None:
    speed = {
        name: statistics.median(r.rows_per_second for r in runs) for name, runs in results.items()
    }
    auc = {name: statistics.median(run.auc or 0 for run in runs) for name, runs in results.items()}
    print(
        "| Contestant | Rows a second | Slowest to fastest | AUC | Peak GB |\n|---|---|---|---|---|"
    )
    for name, runs in results.items():
        low, high = (extreme(run.rows_per_second for run in runs) for extreme in (min, max))
        peak = max(run.peak_bytes for run in runs) / 1e9
        shown = f"{auc[name]:.4f}" if auc[name] else ""
        print(f"| {name} | {speed[name]:,.0f} | {low:,.0f} to {high:,.0f} | {shown} | {peak:.1f} |")
    print("\n| Work | Against | Ratio |\n|---|---|---|")
    for comparison in chosen:
        ours, others = COMPARISONS[comparison]
        best = max((other for other in others if other in speed), key=speed.__getitem__)
        floor = auc.get(f"PyTorch {ours.split()[-1]}", 0) - AUC_SLACK
        void = " (void: AUC too low)" if auc[ours] and auc[ours] < floor else ""
        print(f"| {ours} | {best} | {speed[ours] / speed[best]:.2f}{void} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that peers/make_clicks.py wrote")
    parser.add_argument("--torch", required=True, help="the Python that has peers/torch.txt")
    parser.add_argument("--paddle", required=True, help="the Python that has peers/paddle.txt")
    parser.add_argument("--only", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    rows = 0
    for file in (arguments.data / "train").iterdir():
        rows += file.read_bytes().count(b"\n")
    names: list[str] = []
    for ours, others in map(COMPARISONS.__getitem__, arguments.only):
        net = ours.split()[-1]
        names += [ours, *others, *[f"PyTorch {net}"] * (net in NETS)]
    results: dict[str, list[Result]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as output:
        known = commands(arguments, output)
        for _ in range(arguments.repeats):
            for name, runs in results.items():
                runs.append(measure(name, known[name], output, rows))
                print(name, runs[-1], file=sys.stderr)
    report(results, arguments.only)


if __name__ == "__main__":
    main()
