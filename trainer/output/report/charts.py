"""The report's charts, as figures for plotly.js. Plotly's Python half is too slow to import."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Record = Mapping[str, Any]

COLORS = "#2f6fde", "#e8833a", "#2a9d78", "#b052c4", "#d1495b", "#7a6a53"
_MEASURES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "accuracy": "Accuracy",
    "logloss": "Log loss",
    "rmse": "RMSE",
    "loss": "The model's loss",
    "calibration": "Predicted over actual",
}
_SPLITS = {"train": "training", "valid": "validation"}
_GUIDE = {"color": "#8a94a3", "dash": "dot", "width": 1}
_KEPT = {"color": "#566173", "dash": "dash", "width": 1.5}
_TABLES_SHOWN = 10


class Chart(NamedTuple):
    title: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]


def charts(summary: Record, curves: Sequence[Record], reliability: Record) -> list[Chart]:
    found = (
        *_curves(curves, summary.get("best_step")),
        _calibration(reliability),
        _growth(curves),
        _largest_tables(summary["tables"]),
        _time(summary.get("time") or {}),
    )
    return [chart for chart in found if chart.traces]


def _plain(text: str) -> str:
    """Plotly reads tags, links among them, in its labels."""
    return html.escape(text, quote=False)


def _axes(x: str, y: str = "", **y_settings: Any) -> dict[str, Any]:
    return {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}, **y_settings}}


def _line(name: str, points: Sequence[Sequence[float]], dots: bool) -> list[dict[str, Any]]:
    if not points:
        return []
    x, y = zip(*points, strict=True)
    mode = "lines+markers" if dots or len(points) == 1 else "lines"
    return [{"name": _plain(name), "x": x, "y": y, "mode": mode}]


def _kept(step: int | None) -> dict[str, Any]:
    """A line at the step of the model that early stopping kept."""
    if step is None:
        return {}
    line = {"type": "line", "x0": step, "x1": step, "yref": "paper", "y0": 0, "y1": 1}
    return {"shapes": [line | {"line": _KEPT, "name": f"kept: step {step:,}", "showlegend": True}]}


def _curves(curves: Sequence[Record], best_step: int | None) -> Iterator[Chart]:
    def by_label(record: Record) -> Record:
        return record.get("labels") or {"": record}

    labels = dict.fromkeys(label for record in curves for label in by_label(record))
    for measure, title in _MEASURES.items():
        if measure == "loss" and any("logloss" in record for record in curves):
            continue
        # A curve keeps its colour in a chart that lacks some, as GAUC lacks training's.
        traces, colors = [], itertools.cycle(COLORS)
        for label in labels:
            for split, name in _SPLITS.items():
                points = [
                    (record["step"], value)
                    for record in curves
                    if record["split"] == split
                    and (value := by_label(record).get(label, {}).get(measure)) is not None
                ]
                style = {"line": {"color": next(colors)}}
                line = _line(f"{label} {name}".strip(), points, dots=split == "valid")
                traces += [trace | style for trace in line]
        yield Chart(title, traces, _axes("step") | {"showlegend": True} | _kept(best_step))


def _calibration(reliability: Record) -> Chart:
    traces = [trace for label, own in reliability.items() for trace in _line(label, own, True)]
    if traces:
        ends = [0, max(max(*trace["x"], *trace["y"]) for trace in traces)]
        traces.append({"name": "ideal", "x": ends, "y": ends, "mode": "lines", "line": _GUIDE})
    layout = _axes("mean score", "share of positives") | {"showlegend": True}
    return Chart("Calibration on the validation data", traces, layout)


def _growth(curves: Sequence[Record]) -> Chart:
    points = [(record["step"], record["keys"]) for record in curves if record.get("keys")]
    layout = _axes("step", "keys", rangemode="tozero")
    return Chart("Table growth", _line("keys", points, dots=False), layout)


def _bars(title: str, sizes: Mapping[str, float], x_axis: dict[str, Any]) -> Chart:
    bars = {"type": "bar", "orientation": "h", "x": [*sizes.values()], "y": [*map(_plain, sizes)]}
    y_axis = {"type": "category", "autorange": "reversed", "dtick": 1}
    return Chart(title, [bars] if sizes else [], {"xaxis": x_axis, "yaxis": y_axis})


def _largest_tables(tables: Record) -> Chart:
    names = sorted(tables, key=lambda name: -tables[name]["keys"])[:_TABLES_SHOWN]
    sizes = {name: tables[name]["keys"] for name in names}
    return _bars("The largest tables", sizes, {"title": {"text": "keys"}})


def _time(shares: Mapping[str, float]) -> Chart:
    x_axis = {"title": {"text": "share of the workers' time"}, "tickformat": ".0%"}
    return _bars("Where the time went", shares, x_axis)
