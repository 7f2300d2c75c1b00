"""`warmstart inspect`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import warmstart as ws
from warmstart import log
from warmstart.cli import numbers, output
from warmstart.cli.view import View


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


def report(view: View, stats: bool) -> dict[str, Any]:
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
    own = [info for info in view.tensors.values() if info.tied_to is None]
    return {
        "format": checkpoint.format,
        "checksummed": checkpoint.checksummed,
        **checkpoint.details,
        "metadata": checkpoint.metadata,
        "classes": checkpoint.classes,
        "tensors": tensors,
        "values": {name: describe(value) for name, value in view.values.items()},
        "total": {
            "tensors": len(tensors),
            "elements": sum(math.prod(info.shape) for info in own),
            "nbytes": sum(info.nbytes for info in own),
        },
    }


def _tensor_cells(info: dict[str, Any]) -> list[str]:
    notes = [f"tied to {info['tied_to']}"] * (info["tied_to"] is not None)
    notes += [f"saved on {info['device']}"] * (info["device"] != "cpu")
    if stats := info.get("stats"):
        notes += [f"{key} {value:.4g}" for key, value in stats.items() if value or (value == 0 and key[0] == "m")]
    return [info["dtype"], str(tuple(info["shape"])), log.size(info["nbytes"]), "  ".join(notes)]


def _tree_rows(node: dict[Any, Any], indent: str) -> list[list[str]]:
    """Draw a trie of name parts. None holds a name's own cells, and a chain of only children is one row."""
    rows = []
    for part, child in node.items():
        if part is not None:
            while len(child) == 1 and None not in child:
                ((more, child),) = child.items()
                part = f"{part}.{more}"
            rows += [[indent + part, *child.get(None, ())], *_tree_rows(child, indent + "  ")]
    return rows


def show(path: str, found: dict[str, Any]) -> None:
    facts = [found["format"], "checksummed" if found["checksummed"] else "no checksums"]
    facts += [f"{key} {found[key]}" for key in ("step", "shards", "ranks") if key in found]
    output.say(f"{path}: {', '.join(facts + ['compressed'] * ('compressed' in found))}")
    for key, text in {**found["metadata"], **found.get("metrics", {})}.items():
        output.say(f"  {key} = {describe(text, 200)}")
    root: dict[Any, Any] = {}
    for name, info in found["tensors"].items():
        node = root
        for part in name.split(".", 32):
            node = node.setdefault(part, {})
        node[None] = _tensor_cells(info)
    output.say()
    output.table(_tree_rows(root, ""))
    if values := list(found["values"].items()):
        output.say()
        output.table([[name, f"= {text}"] for name, text in values[:40]])
        if len(values) > 40:
            output.say(f"... and {len(values) - 40} more values (--json lists all)")
    if found["classes"]:
        output.say()
        output.say("Its pickle names these, none of which was imported or run:")
        output.table([["", name] for name in found["classes"]])
    total = found["total"]
    output.say()
    output.say(f"{total['tensors']:,} tensors, {total['elements']:,} elements, {log.size(total['nbytes'])}")
