"""Turns a command's path into the checkpoints that it reads."""

from __future__ import annotations

import argparse
import errno
import os

import warmstart as ws
from warmstart.cli import output
from warmstart.keep import _mode_by_name
from warmstart.series import choosing, memory_folder
from warmstart.series.health import Examiner, Health
from warmstart.series.kinds import RUN, SET_ASIDE, UNFINISHED
from warmstart.series.series import Entry, Series
from warmstart.stores import locate

_NO_CHOICE = argparse.Namespace(step=None, best=None, mode=None)


def add_choice(parser: argparse.ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--step", type=int, metavar="N", help="of a run or any other series, take this step")
    either.add_argument("--best", metavar="METRIC", help="take the step with the best value of this metric")
    add_mode(parser)


def add_mode(parser: argparse.ArgumentParser) -> None:
    about = "with --best, whether the lowest value wins or the highest; by default the name says"
    parser.add_argument("--mode", choices=["min", "max"], help=about)


def mode_of(args: argparse.Namespace, series: Series) -> ws.keep.Mode:
    if mode := args.mode or _mode_by_name(args.best):
        return "max" if mode == "max" else "min"
    if any(args.best in each.metrics() for each in map(series.summary_of, series.named()) if each):
        raise ValueError(f"is the lowest {args.best} the best, or the highest? Say --mode min or --mode max.")
    return "min"  # of a metric that no step has


def is_choosing(args: argparse.Namespace) -> bool:
    return args.step is not None or args.best is not None


def inside(path: str, name: str) -> str:
    return f"{path.rstrip('/')}/{name}"


def entry_for(path: str, args: argparse.Namespace) -> Entry | None:
    """Of a series, give the checkpoint that `--step` or `--best` names, or else the one that it stands for."""
    if args.mode is not None and args.best is None:
        raise ValueError("--mode goes with --best.")
    if (series := series_at(path) if is_choosing(args) else choosing.series_at(output.source(path))) is None:
        return None
    return choosing.choose(series, args.step, args.best, "min" if args.best is None else mode_of(args, series))


def path_of(path: str, entry: Entry | None) -> str:
    return path if entry is None else inside(path, entry.name)


def chosen(path: str, args: argparse.Namespace = _NO_CHOICE) -> str:
    return path_of(path, entry_for(path, args))


def series_at(path: str) -> Series:
    """For the commands that take nothing but a series, any numbers in the names will do."""
    if (series := choosing.series_at(output.source(path), may_guess=True)) is None:
        if "://" not in path:
            os.stat(path)
        elif (
            (place := locate.readable_of(output.source(path)))
            and place.can_list
            and not (place.is_file() or place.entries())
        ):
            raise FileNotFoundError(errno.ENOENT, "Nothing is there", place.path)
        if os.path.isfile(path):
            raise ws.FormatError(f"{path} is not a run, but one file. Use inspect, or if it is an archive, unpack it.")
        if os.path.isdir(path) and all(name.startswith(".") for name in os.listdir(path)):
            raise ws.FormatError(f"{path} has no steps yet.")
        if os.path.isdir(below := os.path.join(path, "checkpoints")):
            raise ws.FormatError(f"{path} is not a run: it has no numbered checkpoints of its own. Name {below}.")
        raise ws.FormatError(f"{output.shown(path)} is not a run: it has no numbered checkpoints. Use inspect.")
    return series


def run_in_memory(path: str) -> Series | None:
    """Give a run that has snapshots on this machine, though it may have no step yet, or may have been deleted."""
    place = locate.readable_of(output.source(path))
    return Series(place, RUN) if place is not None and memory_folder.folders_at(place) else None


def steps_of(path: str) -> list[Health]:
    """List one checkpoint for each step that has been committed, be it sound or not, without reading its data."""
    series = series_at(path)
    found = {each.entry: each for each in Examiner(series, reads_data=False).survey()}
    entries = [entry for entry in sorted(found) if found[entry].health not in (UNFINISHED, SET_ASIDE)]
    return [found[entry] for entry in choosing.one_for_each_step(series, entries)]
