"""Draws a history: the metrics, and under them a heat map of each layer's change."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from warmstart.diagnosis.history import History
from warmstart.errors import printable

_MOST_METRICS, _MOST_LABELS = 4, 120
_ROW_INCHES, _METRIC_INCHES = 0.2, 1.1
_LONGEST_LABEL = 60
_TIMES_FOR_LOG_SCALE = 100
_ALARM = "#e8112d"
# What draws each format. Names come from files and TeX would run them, so none of these starts another program.
_BACKENDS = {
    **dict.fromkeys(("png", "jpg", "jpeg", "tif", "tiff", "webp"), "agg"),
    **dict.fromkeys(("svg", "svgz"), "svg"),
    **dict.fromkeys(("ps", "eps"), "ps"),
    "pdf": "pdf",
}


def format_of(target: str) -> str:
    kind = os.path.splitext(target)[1][1:].lower() or "png"
    if kind not in _BACKENDS:
        why = " That format needs TeX, which could run a checkpoint's names as code." if kind == "pgf" else ""
        raise ValueError(f"--plot cannot write {printable(target)}.{why} End its name in .png, .svg or .pdf.")
    return kind


def draw(history: History, metrics: Mapping[str, Sequence[float | None]], target: str) -> None:
    kind = format_of(target)
    with matplotlib.rc_context({"text.usetex": False, "ps.usedistiller": None}):
        shown = sorted(metrics, key=lambda name: "loss" not in name)[:_MOST_METRICS]
        heights = [*[_METRIC_INCHES] * len(shown), max(1.5, _ROW_INCHES * min(len(history.layers), _MOST_LABELS))]
        figure = Figure(figsize=(10, sum(heights) + 1), layout="constrained")
        *above, below = figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights).flat
        for axes, name in zip(above, shown):
            _draw_metric(axes, name, metrics[name])
        _draw_layers(figure, below, history)
        picture = io.BytesIO()  # so that a failure leaves an old picture as it is
        figure.savefig(picture, format=kind, backend=_BACKENDS[kind], dpi=110)
    Path(target).write_bytes(picture.getvalue())


def _label(name: str) -> str:
    """Keep a name's end, which tells it from its neighbours."""
    return printable(name if len(name) <= _LONGEST_LABEL else "..." + name[-_LONGEST_LABEL:])


def _draw_metric(axes: Axes, name: str, figures: Sequence[float | None]) -> None:
    places = np.array([at for at, figure in enumerate(figures) if figure is not None])
    values = np.array([figure for figure in figures if figure is not None])
    is_finite = np.isfinite(values)
    axes.plot(places, np.where(is_finite, values, np.nan), marker=".", color="#333333")
    axes.plot(places[~is_finite], [0.9] * (~is_finite).sum(), "s", color=_ALARM, transform=axes.get_xaxis_transform())
    if is_finite.any() and 0 < _TIMES_FOR_LOG_SCALE * values[is_finite].min() < values[is_finite].max():
        axes.set_yscale("log")
    axes.set_ylabel(_label(name), parse_math=False, rotation=0, horizontalalignment="right")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_layers(figure: Figure, axes: Axes, history: History) -> None:
    steps, traces = history.steps, list(history.layers.values())
    changes = np.array([[change or 0.0 for change in trace.changes] for trace in traces])
    is_bad = ~np.isfinite([[norm or 0.0 for norm in trace.norms] for trace in traces])
    moved = np.ma.masked_where(~np.isfinite(changes) | (changes <= 0), changes)
    low, high = (moved.min(), moved.max()) if moved.count() else (1e-3, 1.0)
    scale = LogNorm(low, max(high, 10 * low))
    heat = axes.imshow(moved, aspect="auto", interpolation="nearest", norm=scale, cmap="viridis")
    alarm = ListedColormap([_ALARM])
    axes.imshow(np.ma.masked_where(~is_bad, is_bad), aspect="auto", interpolation="nearest", cmap=alarm)
    figure.colorbar(heat, ax=axes, label="relative change", pad=0.01)
    jumps = [(steps.index(jump.step), row) for row, trace in enumerate(traces) for jump in trace.jumps]
    axes.plot([at for at, _ in jumps], [row for _, row in jumps], "o", color="white", mec="black", ms=5)
    every = -(-len(traces) // _MOST_LABELS)
    names = [_label(name) for name in history.layers]
    axes.set_yticks(range(0, len(names), every), names[::every], parse_math=False, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda at, _: str(steps[int(at)]) if 0 <= at < len(steps) else ""))
    axes.set_xlabel("step (a dot is a jump, red is NaN or infinity, and white is no change)")
