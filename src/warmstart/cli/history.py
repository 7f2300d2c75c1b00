"""`warmstart history`."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import warmstart as ws
from warmstart.cli import finite, options, output
from warmstart.cli import sources as series
from warmstart.errors import listing as some_of
from warmstart.errors import require, warn
from warmstart.series.health import NODES_PART

if TYPE_CHECKING:
    from warmstart.diagnosis.history import History, Jump, Point, Trace

Figures = Sequence[float | None]  # one for each step
Metrics = dict[int, dict[str, object]]  # by step

_BARS, _ASCII_BARS, _NOT_FINITE = "▁▂▃▄▅▆▇█", "_.:-=+*#", "!"
_MOST_BARS, _LEAST_BARS = 40, 8
_OTHER_COLUMNS = 66  # the room for a layer's name, two figures and a note
_MOST_LOOKS = 20
_MOST_LATER_JUMPS = 5
_LOGARITHMIC_FROM = 100  # times between the least figure and the greatest


def _run(args: argparse.Namespace) -> int:
    """Show how each layer's norm changes across a run's steps, and flag jumps and the first NaN or infinity."""
    from warmstart.diagnosis.history import Narrowing, history_of

    if args.plot:
        require("matplotlib", "plot")
        from warmstart.cli import plot

        plot.format_of(args.plot)  # a refusal comes before the long read
    for _ in range(_MOST_LOOKS):
        points, by_step = _points_of(args.paths)
        with output.progress("reading") as advance:
            chosen = points[-args.last :] if args.last else points
            history = history_of(chosen, Narrowing(args.at, args.select, args.exclude, args.depth), advance)
        if history.steps or history.damaged:  # or its job has pruned them all meanwhile, and has later ones
            break
    metrics = _series_of(by_step, history.steps)
    if args.json:
        output.emit({"ok": not history.damaged, **_report(history), "metrics": metrics, "warnings": args.warnings})
    else:
        _show(history, metrics)
    if args.plot and history.steps:
        plot.draw(history, metrics, args.plot)
    return output.DIFFERENT if history.damaged else 0


def _points_of(paths: list[str]) -> tuple[list[Point], Metrics]:
    """Several checkpoints go by the steps that they record, or else by their names' numbers, or else as they come."""
    from warmstart.diagnosis.history import Point

    if len(paths) == 1:
        found = series.steps_of(paths[0])
        if any(each.health == NODES_PART for each in found):
            warn("this leaves out the steps of which this node has only a part. The mirror has them whole.")
            found = [each for each in found if each.health != NODES_PART]
        if not found:
            raise ws.FormatError(f"{output.shown(paths[0])} has no whole step yet.")
        points = [Point(each.entry.step, series.path_of(paths[0], each.entry)) for each in found]
        return points, {each.entry.step: each.summary.metrics() if each.summary else {} for each in found}
    sources = [series.chosen(path) for path in paths]
    recorded, metrics = [], []
    for source in sources:
        with ws.open(source) as checkpoint:
            recorded.append(checkpoint.details.get("step", checkpoint.values.get("global_step")))
            metrics.append(checkpoint.details.get("metrics", {}))
    steps = _if_distinct(recorded) or _if_distinct(_numbers_in(sources))
    if steps is None:
        steps = list(range(1, len(sources) + 1))
        warn(f"these have no step numbers, so they count from 1 to {len(steps)} in the order that they were named.")
    return sorted(map(Point, steps, sources)), dict(zip(steps, metrics))


def _if_distinct(values: Sequence[object]) -> list[int] | None:
    numbers = [value for value in values if type(value) is int]
    return numbers if numbers and len(set(numbers)) == len(values) else None


def _numbers_in(paths: list[str]) -> list[int]:
    """Give the one number in which paths differ, if they are otherwise alike."""
    parts = [re.split(r"(\d{1,18})", path.rstrip("/"), flags=re.ASCII) for path in paths]
    differing = [column for column in itertools.zip_longest(*parts, fillvalue="") if len(set(column)) > 1]
    is_one_number = len(differing) == 1 and all(part.isdecimal() for part in differing[0])
    return [int(part) for part in differing[0]] if is_one_number else []


def _series_of(by_step: Metrics, steps: list[int]) -> dict[str, Figures]:
    series: dict[str, list[float | None]] = {}
    for at, step in enumerate(steps):
        for name, value in by_step[step].items():
            if isinstance(value, float) or (isinstance(value, int) and abs(value) < sys.float_info.max):
                series.setdefault(str(name), [None] * len(steps))[at] = float(value)
    return dict(series)


def _report(history: History) -> dict[str, object]:
    report = {field.name: getattr(history, field.name) for field in dataclasses.fields(history)}
    report["layers"] = {
        name: {**dataclasses.asdict(trace), "jumps": [jump.step for jump in trace.jumps]}
        for name, trace in history.layers.items()
    }
    report["first_jumps"] = [jump._asdict() for jump in history.first_jumps]
    report["later_jumps"] = [jump._asdict() for jump in history.later_jumps]
    report["not_finite"] = {name: count._asdict() for name, count in history.not_finite.items()}
    return report


def sparkline(figures: Figures, width: int, *, from_zero: bool = False) -> str:
    """Draw a bar for each figure. If there are too many, a bar shows the greatest of several, to keep spikes."""
    count = min(width, len(figures))
    shares = [figures[at * len(figures) // count : (at + 1) * len(figures) // count] for at in range(count)]
    tops = [max((each for each in share if each is not None), key=_gravity, default=None) for share in shares]
    numbers = [top for top in tops if top is not None and math.isfinite(top)]
    positive = [number for number in numbers if number > 0]
    low, high = 0.0 if from_zero else min(numbers, default=0.0), max(numbers, default=0.0)
    is_logarithmic = bool(positive) and low >= 0 and high > _LOGARITHMIC_FROM * min(positive)
    bars = _BARS if output.can_show(_BARS) else _ASCII_BARS

    def bar(top: float | None) -> str:
        if top is None or not math.isfinite(top):
            return " " if top is None else _NOT_FINITE
        if is_logarithmic:
            least = math.log(min(positive))
            height = (math.log(top) - least) / (math.log(high) - least) if top else 0.0
        else:
            height = (top / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.0  # halves cannot overflow
        return bars[round(height * (len(bars) - 1))]

    return "".join(map(bar, tops))


def _gravity(figure: float) -> float:
    return figure if math.isfinite(figure) else math.inf


def _last(figures: Figures) -> str:
    return next((output.figure(figure, 3) for figure in reversed(figures) if figure is not None), "")


def _flags_of(trace: Trace, history: History) -> str:
    named = [jump for jump in trace.jumps if jump == trace.jumps[0] or jump in history.later_jumps]
    flags, steps = [f"jump {jump.step}" for jump in named], history.steps
    if trace.first_not_finite is not None:
        flags.append(f"{_last([trace.norms[steps.index(trace.first_not_finite)]])} {trace.first_not_finite}")
    return ", ".join(flags)


def _show(history: History, metrics: dict[str, Figures]) -> None:
    steps, columns = history.steps, output.width_of(sys.stdout)
    if steps:
        width = _MOST_BARS if columns is None else min(_MOST_BARS, max(_LEAST_BARS, (columns - _OTHER_COLUMNS) // 2))
        output.say(f"{output.counted(len(steps), 'step')}, from {steps[0]} to {steps[-1]}")
        output.say()
        has_flags = bool(history.first_jumps) or history.first_not_finite is not None
        rows = [["", "norm", "last", "change", "last", "from step" if has_flags else ""]]
        for name, trace in history.layers.items():
            norms = [sparkline(trace.norms, width), _last(trace.norms)]
            changes = [sparkline(trace.changes, width, from_zero=True), _last(trace.changes)]
            rows.append([name, *norms, *changes, _flags_of(trace, history)])
        if metrics:
            rows += [[""], ["", "metric", "last"]]
        rows += [[name, sparkline(figures, width), _last(figures)] for name, figures in metrics.items()]
        output.table(rows, right=(2, 4))
        output.say()
        _show_findings(history)
    for step, message in history.damaged.items():
        output.say(f"Step {step} is left out, because it is damaged: {message}")


def _show_findings(history: History) -> None:
    if history.first_jumps:
        jump, *others = history.first_jumps
        also = f" Then also: {some_of((each.layer for each in others), 3)}." if others else ""
        factor = output.figure(jump.factor, 3)
        output.say(f"The first jump is at step {jump.step}, in {jump.layer}: {factor} times its usual change.{also}")
    if history.later_jumps:
        _show_later_jumps(history.later_jumps)
    if history.first_not_finite is not None:
        count = output.counted(len(history.not_finite), "tensor")
        output.say(f"The first NaN or infinity is at step {history.first_not_finite}, in {count}:")
        finite.show_counts({name: each._asdict() for name, each in history.not_finite.items()}, 8)
    if history.always_infinite:
        output.say(
            f"These hold infinities already at step {history.steps[0]}, and count by their other values: "
            f"{some_of(history.always_infinite)}. Unless they are masks, the trouble began by then."
        )
    if not history.first_jumps and history.first_not_finite is None:
        output.say("No layer jumps, and none holds a NaN or a new infinity.")


def _show_later_jumps(jumps: list[Jump]) -> None:
    output.say("These jumps of weights stand out too:")
    for jump in jumps[:_MOST_LATER_JUMPS]:
        output.say(f"  at step {jump.step}, in {jump.layer}: {output.figure(jump.factor, 3)} times its usual change")
    if rest := jumps[_MOST_LATER_JUMPS:]:
        output.say(f"  ... and {len(rest):,} more (--json lists all)")


def _options(parser: argparse.ArgumentParser) -> None:
    about = f"{options.SERIES}; or several checkpoints, oldest first"
    parser.add_argument("paths", nargs="+", metavar="run", help=about)
    options.add_narrowing(parser)
    parser.add_argument(
        "--depth", type=options.count, metavar="N", help="take the first N parts of a name as its layer"
    )
    parser.add_argument("--last", type=options.count, metavar="N", help="read only the newest N steps")
    parser.add_argument("--plot", metavar="FILE", help="also draw a heat map beside the metrics, as .png, .svg or .pdf")


COMMAND = options.Command(
    "history", _run, _options, ["runs/demo", "runs/demo --at model --plot history.png", "epoch1.pt epoch2.pt epoch3.pt"]
)
