"""`warmstart inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import math
import sys
from collections.abc import Collection
from typing import Any

import warmstart as ws
from warmstart import log
from warmstart.cli import numbers, options, outline, output, sources
from warmstart.cli.view import View, view_of
from warmstart.core import secrets

_MOST_VALUES = 40


def describe(value: Any, room: int = 60) -> str:
    """Show a value briefly, without spelling out more of it than fits."""
    if isinstance(value, ws.Opaque):
        return f"{value.type_name}({describe(value.args, room)[1:-1]})"
    if isinstance(value, (list, tuple)):
        parts = [describe(item, room // 2) for item in value[:6]] if room > 4 else []
        return "[" + ", ".join(parts + ["..."] * (len(value) > len(parts))) + "]"
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, dict):
        parts = (
            [f"{describe(key)}: {describe(item, room // 2)}" for key, item in list(value.items())[:4]]
            if room > 4
            else []
        )
        return "{" + ", ".join(parts + ["..."] * (len(value) > len(parts))) + "}"
    text = hex(value) if isinstance(value, int) and value.bit_length() > 256 else repr(value)
    return text if len(text) <= max(room, 24) else text[: max(room, 24)] + "..."


def _report(view: View, stats: bool) -> dict[str, Any]:
    checkpoint = view.checkpoint
    tensors = {name: dataclasses.asdict(info) for name, info in view.tensors.items()}
    if stats:
        view.check_walk(tensors)
        with output.progress("reading") as advance:
            done, total = 0, sum(info["nbytes"] for info in tensors.values())
            for name, info in tensors.items():
                info["stats"] = numbers.statistics(view, name)
                done += info["nbytes"]
                if advance:
                    advance(done, total)
    details = dict(checkpoint.details)
    if "config" in details:  # earlier releases recorded its secrets
        details["config"] = secrets.hidden(details["config"])
    return {
        "format": checkpoint.format,
        "checksummed": checkpoint.checksummed,
        **details,
        "metadata": checkpoint.metadata,
        "classes": checkpoint.classes,
        "tensors": tensors,
        "values": {name: describe(value) for name, value in view.values.items()},
        "total": _total_of(view.tensors.values()),
    }


def _tensor_cells(info: dict[str, Any]) -> list[str]:
    notes = [] if info["tied_to"] is None else [f"tied to {info['tied_to']}"]
    if info["device"] != "cpu":
        notes.append(f"saved on {info['device']}")
    stats = info.get("stats") or {}
    notes += [f"{key} {stats[key]:.4g}" for key in ("min", "max", "mean") if stats.get(key) is not None]
    notes += [f"{key} {stats[key]:,}" for key in ("nan", "inf") if stats.get(key)]
    return [info["dtype"], str(tuple(info["shape"])), log.size(info["nbytes"]), "  ".join(notes)]


def _total_of(infos: Collection[ws.TensorInfo]) -> dict[str, int]:
    """Tied tensors are counted once, under their first name."""
    own = [info for info in infos if info.tied_to is None]
    elements = sum(math.prod(info.shape) for info in own)
    return {"tensors": len(infos), "elements": elements, "nbytes": sum(info.nbytes for info in own)}


def _subtotals(view: View, depth: int) -> dict[str, dict[str, int]]:
    """Total each branch that is at most `depth` parts of a name down."""
    branches: dict[str, list[ws.TensorInfo]] = {}
    for name, info in view.tensors.items():
        parts = name.split(".", outline.MOST_LEVELS)
        for level in range(1, min(depth, len(parts)) + 1):
            branches.setdefault(".".join(parts[:level]), []).append(info)
    return {name: _total_of(infos) for name, infos in branches.items()}


def _subtotal_cells(subtotal: dict[str, int], whole_bytes: int) -> list[str]:
    share = f"{subtotal['nbytes'] / (whole_bytes or 1):.1%}"
    return [f"{subtotal['tensors']:,}", f"{subtotal['elements']:,}", log.size(subtotal["nbytes"]), share]


def _show_heading(path: str, found: dict[str, Any]) -> None:
    facts = [found["format"], "checksummed" if found["checksummed"] else "no checksums"]
    facts += [f"{key} {found[key]}" for key in ("step", "shards", "ranks") if key in found]
    if "compressed" in found:
        facts.append("compressed")
    output.say(f"{path}: {', '.join(facts)}")
    for key, text in {**found["metadata"], **found.get("metrics", {})}.items():
        output.say(f"  {key} = {describe(text, 200)}")


def _show_tensors(found: dict[str, Any], *, flat: bool) -> None:
    if "subtotals" in found:
        whole_bytes = found["total"]["nbytes"]
        cells = {name: _subtotal_cells(each, whole_bytes) for name, each in found["subtotals"].items()}
        heading, right = [["", "tensors", "parameters", "size", "share"]], [1, 2, 3, 4]
    else:
        cells = {name: _tensor_cells(info) for name, info in found["tensors"].items()}
        heading, right = [], [3]
    folds = output.width_of(sys.stdout) is not None
    rows = [[name, *row] for name, row in cells.items()] if flat else outline.rows_of(cells, folds=folds)
    output.table([*heading, *rows], right)
    if "subtotals" in found and any("{" in name for name, *_ in rows) and folds and not flat:
        output.say("The figures of a row with braces, and of the rows under it, are for each of its layers.")


def _show_values(values: dict[str, str], most: int) -> None:
    output.table([[name, f"= {text}"] for name, text in list(values.items())[:most]])
    if len(values) > most:
        output.say(f"... and {len(values) - most} more values (--flat lists all)")


def _show(path: str, found: dict[str, Any], *, flat: bool) -> None:
    _show_heading(path, found)
    output.say()
    _show_tensors(found, flat=flat)
    if found["values"] and "subtotals" not in found:
        output.say()
        _show_values(found["values"], len(found["values"]) if flat else _MOST_VALUES)
    if found["classes"]:
        output.say()
        output.say("Its pickle names these, none of which was imported or run:")
        output.table([["", name] for name in found["classes"]])
    total = found["total"]
    output.say()
    output.say(f"{total['tensors']:,} tensors, {total['elements']:,} elements, {log.size(total['nbytes'])}")


def _run(args: argparse.Namespace) -> int:
    """Show a checkpoint's tensors, ties and totals. For a run, show its newest step. On a terminal, numbered layers
    that are alike are folded into one."""
    entry = sources.entry_for(args.path, args)
    path = sources.path_of(args.path, entry)
    with ws.open(output.source(path)) as checkpoint:
        view = view_of(checkpoint, args)
        found = _report(view, args.stats)
    if entry is not None and entry.step >= 0:
        found.setdefault("step", entry.step)
    if args.depth:
        found["subtotals"] = _subtotals(view, args.depth)
    output.emit(found) if args.json else _show(output.shown(path), found, flat=args.flat)
    return 0


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=options.SOURCE)
    sources.add_choice(parser)
    options.add_narrowing(parser)
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--stats", action="store_true", help="read the data: min, max, mean, NaNs and infinities")
    either.add_argument("--depth", type=options.count, metavar="N", help="give subtotals of the first N levels")
    parser.add_argument("--flat", action="store_true", help="give each whole name a line, and fold nothing")


COMMAND = options.Command(
    "inspect",
    _run,
    _options,
    ["runs/demo --depth 2", "model.safetensors --flat | grep q_proj", "old.pt --select '*.bias' --stats"],
)
