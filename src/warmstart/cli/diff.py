"""`warmstart diff`."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import warmstart as ws
from warmstart.cli import numbers, options, output, sources
from warmstart.cli.inspect import describe
from warmstart.cli.view import View, check_choice, drop_wrappers, not_a_branch
from warmstart.errors import listing
from warmstart.series import choosing

if TYPE_CHECKING:  # the other commands start quicker without it
    from warmstart.diagnosis.pairing import Pair, Side

_ABSENT = object()


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, ws.Opaque) and isinstance(b, ws.Opaque):
        return _same([a.type_name, a.args, a.state, a.items], [b.type_name, b.args, b.state, b.items])
    if isinstance(a, (list, tuple, deque)) and isinstance(b, (list, tuple, deque)):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[key]) for key, item in a.items())
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b or (a != a and b != b))


def _changes(name: str, a: Any, b: Any) -> Iterator[tuple[str, list[str]]]:
    """Go into records, such as an optimizer's groups, so that what differs is not cut off from view."""
    if _same(a, b):
        return
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = ({**dict.fromkeys([*a, *b], _ABSENT), **each} for each in (a, b))
        keys = list(a)
    elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and isinstance(a[0], dict):
        keys = list(range(len(a)))
    else:
        yield name, ["absent" if each is _ABSENT else describe(each) for each in (a, b)]
        return
    for key in keys:
        yield from _changes(f"{name}.{key if isinstance(key, str) else describe(key)}", a[key], b[key])


def _views(pair: Pair, args: argparse.Namespace) -> tuple[View, View]:
    """If only one side needs `--at`, the other is seen whole, though it may have a branch of that name too."""
    whole = [View(side.checkpoint, args, None) for side in pair.sides]
    narrowed = [View(side.checkpoint, args, side.at) for side in pair.sides]
    choices = [(narrowed[0], narrowed[1]), (narrowed[0], whole[1]), (whole[0], narrowed[1])]
    if not pair.rank and all(side.at for side in pair.sides) and not any(view.prefix for view in narrowed):
        raise not_a_branch(args.at)
    choices = [(first, second) for first, second in choices if first.prefix or second.prefix] or choices[:1]
    first, second = max(choices, key=lambda views: len(views[0].tensors.keys() & views[1].tensors.keys()))
    for side, view, other in zip(pair.sides, (first, second), (second, first)):
        if side.may_be_wrapped:
            drop_wrappers(view, other)
    if pair.names is None:
        check_choice([first, second], args)
    else:
        names = {name for view in (first, second) for name in view.shown_as(pair.names)}
        first.keep_only(names)
        second.keep_only(names)
    return first, second


def _only_in(view: View, side: Side, other: View) -> list[str]:
    """Some tools store a tie under one of its names, and others under all."""
    ties = [names for names in map(view.shown_as, side.ties) if any(name in other.tensors for name in names)]
    return [name for name in view.tensors if name not in other.tensors and not any(name in names for names in ties)]


def _report(pair: Pair, args: argparse.Namespace) -> dict[str, Any]:
    (first, second), atol, rtol = _views(pair, args), args.atol, args.rtol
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
            is_rounded = "float" in a.dtype and "float" in b.dtype and (atol or rtol)
            if a.dtype != b.dtype and not is_rounded:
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
    ours, theirs = (view.values | side.values for view, side in zip((first, second), pair.sides))
    changes = [_changes(name, ours.get(name, _ABSENT), theirs.get(name, _ABSENT)) for name in ours | theirs]
    return {
        "compared": len(common),
        "max_abs": max_abs,
        "max_rel": max_rel,
        "missing": _only_in(first, pair.sides[0], second),
        "extra": _only_in(second, pair.sides[1], first),
        "changed": changed,
        "values": dict(itertools.chain(*changes)),
        "unseen": [name for view, side in zip((first, second), pair.sides) for name in view.shown_as(side.unseen)],
    }


def _of_all_ranks(pairs: list[Pair], args: argparse.Namespace) -> dict[str, Any]:
    found = _report(pairs[0], args)
    for pair in pairs[1:]:
        more, label = _report(pair, args), f" (rank {pair.rank})"
        found["compared"] += more["compared"]
        found.update({key: numbers.larger(found[key], more[key]) for key in ("max_abs", "max_rel")})
        for key in ("missing", "extra"):
            found[key] += [name + label for name in more[key]]
        for key in ("changed", "values"):
            found[key].update({name + label: change for name, change in more[key].items()})
    is_same, unseen = not any(found[key] for key in ("missing", "extra", "changed", "values")), found.pop("unseen")
    if is_same and unseen:
        raise ws.UnsupportedError(
            f"rank 0's values are the same, but the other ranks' {listing(dict.fromkeys(unseen))} cannot be read from "
            "this format. Leave those out with --at or --exclude."
        )
    return {"same": is_same, **found}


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
    casts = {change["dtype"][1] for change in found["changed"].values() if "dtype" in change}
    if len(casts) == 1 and (dtype := casts.pop()) in ("bfloat16", "float16"):
        output.say(f"To see whether only the rounding differs, pass --dtype {dtype}.")


def _run(args: argparse.Namespace) -> int:
    """Compare two checkpoints of any formats: names, shapes, dtypes and values. For a run, take its newest step.
    Against a model's folder, take the checkpoint's model as export would write it."""
    if not (args.atol >= 0 and args.rtol >= 0):
        raise ValueError("--atol and --rtol are numbers from 0 up")
    given = args.first, args.second
    series = [path for path in given if choosing.series_at(output.source(path), may_guess=True)] or given
    paths = tuple(sources.chosen(path, args) if path in series else path for path in given)
    from warmstart.diagnosis.pairing import pairs_of

    with ws.open(output.source(paths[0])) as one, ws.open(output.source(paths[1])) as other:
        pairs = list(pairs_of(one, other, args.at, args.dtype))
        found = _of_all_ranks(pairs, args)
    if args.top:
        found["top"] = _most_changed(found["changed"], args.top)
    names = [output.shown(path) for path in paths]
    if args.json:
        output.emit({"paths": names, **found, "warnings": args.warnings})
    else:
        sides = [f"the model in {name}" if side.is_its_model else name for name, side in zip(names, pairs[0].sides)]
        if paths != given or sides != names:
            output.say(" against ".join(sides))
        _show_top(found) if args.top else _show_all(names, found)
        _show_summary(found)
    return 0 if found["same"] else output.DIFFERENT


def _options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help=options.SOURCE)
    parser.add_argument("second", help="another")
    sources.add_choice(parser)
    options.add_narrowing(parser)
    parser.add_argument("--dtype", help="round both sides to this first, to check a cast exactly")
    parser.add_argument("--atol", type=float, default=0.0, metavar="X", help="absolute tolerance")
    parser.add_argument(
        "--rtol", type=float, default=0.0, metavar="X", help="tolerance relative to the second's values"
    )
    parser.add_argument("--top", type=options.count, metavar="N", help="list the N largest relative L2 changes")


COMMAND = options.Command(
    "diff",
    _run,
    _options,
    ["base/ tuned/ --top 10", "runs/demo release/ --dtype bfloat16", "runs/demo published/ --at model --rtol 0.01"],
)
