"""`warmstart diff`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

import warmstart as ws
from warmstart.cli import numbers, output
from warmstart.cli.inspect import describe
from warmstart.cli.view import View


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


def report(first: View, second: View, atol: float, rtol: float) -> dict[str, Any]:
    """Compare all tensors, and the plain values that both have: a flat format cannot hold those at all."""
    common = [name for name in first.tensors if name in second.tensors]
    first.check_walk(common)
    second.check_walk(common)
    changed: dict[str, dict[str, Any]] = {}
    most = {"max_abs": 0.0, "max_rel": 0.0}
    with output.progress("comparing") as advance:
        done, total = 0, sum(first.tensors[name].nbytes for name in common)
        for name in common:
            a, b = first.tensors[name], second.tensors[name]
            found: dict[str, Any] = {
                key: [getattr(a, key), getattr(b, key)]
                for key in ("shape", "dtype")
                if getattr(a, key) != getattr(b, key)
            }
            if "shape" not in found:
                gap = numbers.difference(first, second, name, atol, rtol)
                most = {key: max(value, gap[key] or 0.0) for key, value in most.items()}
                found.update(gap if gap["different"] or found else {})
            if found:
                changed[name] = found
            done += a.nbytes
            if advance:
                advance(done, total)
    result: dict[str, Any] = {
        "missing": [name for name in first.tensors if name not in second.tensors],
        "extra": [name for name in second.tensors if name not in first.tensors],
        "changed": changed,
        "values": {
            place: pair
            for name, value in first.values.items()
            if name in second.values
            for place, pair in _changes(name, value, second.values[name])
        },
    }
    return {"same": not any(result.values()), "compared": len(common), **most, **result}


def show(first: str, second: str, found: dict[str, Any]) -> None:
    rows = [[name, f"only in {path}"] for key, path in (("missing", first), ("extra", second)) for name in found[key]]
    for name, change in found["changed"].items():
        parts = [f"{key} {change[key][0]} -> {change[key][1]}" for key in ("shape", "dtype") if key in change]
        if change.get("different"):
            parts.append(
                "1 element differs" if change["different"] == 1 else f"{change['different']:,} elements differ"
            )
        if change.get("max_abs"):
            parts.append(f"max abs {change['max_abs']:.4g}, max rel {change['max_rel']:.4g}")
        rows.append([name, ", ".join(parts)])
    rows += [[name, f"{a} -> {b}" if a != b else f"differs within {a}"] for name, (a, b) in found["values"].items()]
    output.table(rows)
    largest = f", max abs {found['max_abs']:.4g}, max rel {found['max_rel']:.4g}" if found["max_abs"] else ""
    verdict = "same" if found["same"] else "different"
    others = {"on one side only": len(found["missing"]) + len(found["extra"]), "other values": len(found["values"])}
    rest = "".join(f"; {what}: {count:,}" for what, count in others.items() if count)
    output.say(f"{verdict}: {found['compared']:,} tensors compared, {len(found['changed']):,} changed{largest}{rest}")
