"""What commands say on standard error. Standard output holds only their results."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from rich.console import Console

from slotrain.trainer.output.printing import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(printable(text))


def show(lines: Iterable[str]) -> None:
    """Print a command's result. A line break in a user's text does not start a line."""
    for line in lines:
        print(printable(line).replace("\n", "\\n"))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def show_log() -> None:
    log = logging.getLogger("slotrain")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def noting_compilation() -> contextlib.AbstractContextManager[None]:
    from slotrain._native.cache import on_first_miss

    return on_first_miss(lambda: say("compiling kernels; later runs load them from a cache"))


def measures(report: dict[str, Any]) -> str:
    """One label's measures on a line."""
    at_k = (name for name in report if "@" in name)
    names = ("auc", "gauc", *at_k, "accuracy", "rmse", "logloss", "calibration")
    return ", ".join(
        f"{name.upper() if name.startswith(('auc', 'gauc', 'ndcg')) else name} "
        + ("undefined" if report[name] is None else f"{report[name]:.4f}")
        for name in (names if report.keys() & names else ["loss"])
        if name in report
    )


def evaluation_lines(title: str, report: dict[str, Any]) -> list[str]:
    lines = [f"{title}: {report['rows']:,} rows, {measures(report)}"]
    lines += [f"  {name}: {measures(own)}" for name, own in report.get("labels", {}).items()]
    if "unseen_key_share" in report:
        lines.append(f"  {report['unseen_key_share']:.1%} of its keys have no trained row")
    return lines
