import gc
from typing import Annotated, Any

import typer

from slotrain._memory import size_text
from slotrain.trainer.cli import options, terminal
from slotrain.trainer.output.printing import printable


def train(
    job: options.JobFile,
    overrides: options.Overrides = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Replace the run in the output.")] = False,
) -> None:
    """Train a model. The same command resumes an unfinished run, and reports a finished one."""
    gc.disable()  # What the imports make lasts to the end, so no search need ever visit it.
    from slotrain.trainer.cli.progress import showing_progress
    from slotrain.trainer.config.loading import load_job
    from slotrain.trainer.job.run import run
    from slotrain.trainer.output.identity import without_secrets

    gc.freeze()
    gc.enable()
    checked = load_job(job, overrides or ())
    with terminal.noting_compilation(), showing_progress() as watch:
        summary = run(checked, fresh, watch)
    model = f"{without_secrets(checked.output).partition('?')[0].rstrip('/')}/model"
    lines = [*_report(summary), f"model: {model}, with {summary['keys']:,} keys"]
    print(printable("\n".join(lines)))


def _report(summary: dict[str, Any]) -> list[str]:
    rows = summary["rows"]
    lines = [
        f"trained {rows['trained']:,} rows in {summary['steps']:,} steps and"
        f" {summary['train_seconds']:.1f} s: {summary['rows_per_second']:,.0f} rows/s"
    ]
    asides = {
        "rows rejected (see rejected.jsonl)": rows["rejected"],
        "rows held out": rows["held_out"],
        "negatives sampled out": rows["sampled_out"],
        "rows replayed": rows["replayed"],
        "processes replaced": summary["restarts"],
        "missing dense values taken as 0": summary["missing_dense_values"],
        "keys that no side table had": summary.get("unmatched_keys", 0),
    }
    lines += [f"  {count:,} {what}" for what, count in asides.items() if count]
    if summary["bottleneck"]:
        shares = ", ".join(f"{stage} {share:.0%}" for stage, share in summary["time"].items())
        lines += [f"time: {shares}", f"  {summary['bottleneck']}"]
    if disk := summary.get("disk"):
        lines += [
            f"tables: {size_text(disk['memory_bytes'])} in memory and"
            f" {size_text(disk['disk_bytes'])} on disk, with a hit rate of {disk['hit_rate']:.1%}"
        ]
    if summary["valid"]:
        lines += terminal.evaluation_lines("validation", summary["valid"])
    return lines
