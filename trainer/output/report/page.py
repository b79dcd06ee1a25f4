"""The report as one file, which needs no network."""

import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path

import jinja2

from slotrain.trainer.output.report.charts import COLORS, Record, charts
from slotrain.trainer.output.run_folder import JOB, REJECTED, REPORT, RunFolder

_REJECTED_SHOWN = 100


def write_report(
    output: RunFolder, summary: Record, curves: Sequence[Record], reliability: Record
) -> None:
    folder = output.folder
    rejected = folder.read(REJECTED).tobytes().splitlines() if folder.has(REJECTED) else []
    plotly = importlib.metadata.distribution("plotly").locate_file(
        "plotly/package_data/plotly.min.js"
    )
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = template.render(
        name=str(folder).rpartition("/")[2],
        summary=summary,
        charts=charts(summary, curves, reliability),
        colors=COLORS,
        rejected=[json.loads(line) for line in rejected[:_REJECTED_SHOWN]],
        rejected_count=len(rejected),
        job=folder.read(JOB).tobytes().decode(),
        plotly=Path(str(plotly)).read_text("utf-8"),
    )
    # A file's name may hold bytes that are no text.
    folder.write(REPORT, page.encode(errors="backslashreplace"))
