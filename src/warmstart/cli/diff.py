"""`warmstart diff`."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import warmstart as ws
from warmstart.cli import numbers, options, output, sources
from warmstart.cli.inspect import describe
from warmstart.cli.view import View, match_wrappers, views
from warmstart.errors import warn
from warmstart.series import choosing


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, ws.Opaque) and isinstance(b, ws.Opaque):
        return _same([a.type_name, a.args, a.state, a.items], [b.type_name, b.args, b.state, b.items])
    if isinstance(a, (list, tuple, deque)) and isinstance(b, (list, tuple, deque)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    return bool(a == b or (a != a and b != b))


def _changes(name: str, a: Any, b: Any) -> Iterator[tuple[str, list[str]]]:
    """Go into records, such as an optimizer's groups, so that what differs is not cut off from view."""
    if _same(a, b):
        return
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        keys = list(a)
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and isinstance(a[0], dict):
        keys = list(range(len(a)))
    else:
        yield name, [describe(a), describe(b)]
        return
    for key in keys:
        yield from _changes(f"{name}.{key if isinstance(key, str) else describe(key)}", a[key], b[key])


def _report(first: View, second: View, atol: float, rtol: float) -> dict[str, Any]:
    """Compare all tensors, and the plain values that both have: a flat format cannot hold those at all."""
    common = [name for name in first.tensors if name in second.tensors]
    first.check_walk(common)
    second.check_walk(common)
    changed: dict[str, dict[str, Any]] = {}
    max_abs = max_rel = 0.0
    with output.progress("comparing") as advance:
        done, total = 0, sum(first.tensors[name].nbytes for name in common)
        for name in common:
            a, b = first.tensors[name], second.tensors[name]
            found: dict[str, Any] = {} if a.shape == b.shape else {"shape": [a.shape, b.shape]}
            if a.dtype != b.dtype:
                found["dtype"] = [a.dtype, b.dtype]
            if a.shape == b.shape:
                gap = numbers.difference(first, second, name, atol, rtol)
                max_abs = numbers.larger(max_abs, gap.max_abs or 0.0)
                max_rel = numbers.larger(max_rel, gap.max_rel or 0.0)
                found.update(dataclasses.asdict(gap) if gap.different or found else {})
            if found:
                changed[name] = found
            done += a.nbytes
            if advance:
                advance(done, total)
    shared_values = [name for name in first.values if name in second.values]
    changes = [_changes(name, first.values[name], second.values[name]) for name in shared_values]
    result = {
        "missing": [name for name in first.tensors if name not in second.tensors],
        "extra": [name for name in second.tensors if name not in first.tensors],
        "changed": changed,
        "values": dict(itertools.chain(*changes)),
    }
    return {"same": not any(result.values()), "compared": len(common), "max_abs": max_abs, "max_rel": max_rel, **result}


def _most_changed(changed: dict[str, dict[str, Any]], count: int) -> list[str]:
    """NaN comes first, and what has no such figure last."""

    def rank(name: str) -> tuple[bool, float]:
        rel_l2 = changed[name].get("rel_l2")
        return (False, -1.0) if rel_l2 is None else (True, 0.0) if math.isnan(rel_l2) else (False, rel_l2)

    return sorted(changed, key=rank, reverse=True)[:count]


def _describe_change(change: dict[str, Any]) -> str:
    parts = [f"{key} {change[key][0]} -> {change[key][1]}" for key in ("shape", "dtype") if key in change]
    if count := change.get("different"):
        parts.append("1 element differs" if count == 1 else f"{count:,} elements differ")
    if change.get("max_abs"):
        parts.append(_largest(change))
    return ", ".join(parts)


def _largest(found: dict[str, Any]) -> str:
    return f"max abs {output.figure(found['max_abs'])}, max rel {output.figure(found['max_rel'])}"


def _show_all(names: list[str], found: dict[str, Any]) -> None:
    rows = [[name, f"only in {path}"] for key, path in zip(("missing", "extra"), names) for name in found[key]]
    rows += [[name, _describe_change(change)] for name, change in found["changed"].items()]
    rows += [[name, f"{a} -> {b}" if a != b else f"differs within {a}"] for name, (a, b) in found["values"].items()]
    output.table(rows)


def _show_top(found: dict[str, Any]) -> None:
    rows = [["tensor", "relative L2", "max abs", "elements", ""]]
    for name in found["top"]:
        change = found["changed"][name]
        figures = ["" if change.get(key) is None else output.figure(change[key]) for key in ("rel_l2", "max_abs")]
        count = f"{change['different']:,}" if "different" in change else ""
        rows.append([name, *figures, count, _describe_change(change | {"different": 0, "max_abs": 0})])
    output.table(rows if found["top"] else [], right=(1, 2, 3))


def _show_summary(found: dict[str, Any]) -> None:
    largest = f", {_largest(found)}" if found["max_abs"] else ""
    verdict = "same" if found["same"] else "different"
    others = {"on one side only": len(found["missing"]) + len(found["extra"]), "other values": len(found["values"])}
    rest = "".join(f"; {what}: {count:,}" for what, count in others.items() if count)
    output.say(f"{verdict}: {found['compared']:,} tensors compared, {len(found['changed']):,} changed{largest}{rest}")


def _run(args: argparse.Namespace) -> int:
    """Compare two checkpoints of any formats: names, shapes, dtypes and values. For a run, take its newest step."""
    if not (args.atol >= 0 and args.rtol >= 0):
        raise ValueError("--atol and --rtol are numbers from 0 up")
    given = args.first, args.second
    series = [path for path in given if choosing.series_at(output.source(path), may_guess=True)] or given
    paths = tuple(sources.chosen(path, args) if path in series else path for path in given)
    with ws.open(output.source(paths[0])) as one, ws.open(output.source(paths[1])) as other:
        if one.details.get("per_rank_state") or other.details.get("per_rank_state"):
            warn("where ranks saved different values under one name, this compares only rank 0's.")
        first, second = views([one, other], args)
        if args.at:
            match_wrappers(first, second)
        found = _report(first, second, args.atol, args.rtol)
    if args.top:
        found["top"] = _most_changed(found["changed"], args.top)
    names = [output.shown(path) for path in paths]
    if args.json:
        output.emit({"paths": names, **found, "warnings": args.warnings})
    else:
        if paths != given:
            output.say(" against ".join(names))
        _show_top(found) if args.top else _show_all(names, found)
        _show_summary(found)
    return 0 if found["same"] else output.DIFFERENT


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help=options.SOURCE)
    parser.add_argument("second", help="another")
    sources.add_choice(parser)
    options.add_narrowing(parser)
    parser.add_argument("--atol", type=float, default=0.0, metavar="X", help="absolute tolerance")
    parser.add_argument(
        "--rtol", type=float, default=0.0, metavar="X", help="tolerance relative to the second's values"
    )
    parser.add_argument("--top", type=options.count, metavar="N", help="list the N largest relative L2 changes")


COMMAND = options.Command(
    "diff", _run, _options, ["base/ tuned/ --top 10", "runs/demo published/ --at model --rtol 0.01"]
)
