"""One PyTorch network on slotrain's tables and on FBGEMM's, in turn, on the same two cores.

    python benchmarks/torch_tables.py DATA --torch PYTHON

Ours run in this Python, which must have the same release of PyTorch as the peer's.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

from common import HERE, pin_to_cores, table, watched
from compare import AUC_SLACK, NETS, Result, auc, contestant_row, judged, peer, speeds


def ratio_row(net: str, ours: list[Result], theirs: list[Result]) -> list[str]:
    rounds = [a / b for a, b in zip(speeds(ours), speeds(theirs), strict=True)]
    row = [net, *judged(median(speeds(ours)) / median(speeds(theirs)), rounds, 1)]
    if min(run.auc or 0 for run in ours) < auc(theirs) - AUC_SLACK:
        row[-1] = "void: AUC too low"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that peers/make_clicks.py wrote")
    parser.add_argument("--torch", required=True, help="the Python that has peers/torch.txt")
    parser.add_argument("--only", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2, help="PyTorch's, for both")
    arguments = parser.parse_args()
    pin_to_cores()
    pythons = {"slotrain": sys.executable, "fbgemm": arguments.torch}
    asked = "from importlib.metadata import version; print(version('torch'), end='')"
    if len(releases := {watched([python, "-c", asked]).printed for python in pythons.values()}) > 1:
        parser.error(f"the two Pythons differ in PyTorch: {' and '.join(releases)}")
    results: dict[tuple[str, str], list[Result]] = {}
    for _ in range(arguments.repeats):
        for net in arguments.only:
            for tables, python in pythons.items():
                options = "--tables", tables, "--threads", arguments.threads, "--hidden", *NETS[net]
                run = peer(
                    arguments.data, python, HERE / "peers/peer_torch.py", arguments.data, *options
                )
                results.setdefault((tables, net), []).append(run)
                print(tables, net, run, file=sys.stderr)
    header = "Contestant", "Rows a second", "Slowest to fastest", "AUC", "Peak GB", "Stolen"
    print(table(header, (contestant_row(" ".join(name), results[name]) for name in results)))
    ratios = (ratio_row(net, *(results[one, net] for one in pythons)) for net in arguments.only)
    print("\n" + table(("Net", "Ratio", "Over the rounds", "Target", "Result"), ratios))


if __name__ == "__main__":
    main()
