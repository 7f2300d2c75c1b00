"""Pairs the keys of a live container with a file's, which may nest, flatten or wrap them differently."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

from warmstart.core.fields import fields, is_leaf
from warmstart.core.patterns import WRAPPERS, parents
from warmstart.core.tree import Node, join, key_text

_Spelling = Callable[[str], str]
_TAKEN_WHOLE = ("_extra_state", "_packed_params")  # entries of a module that may be containers themselves
_MOST_LEADING_WRAPPERS = 2


def align(is_branch: Mapping[Any, bool], saved: dict[Any, Node]) -> tuple[dict[Any, Node], dict[Any, Node]]:
    """Return the saved node for each live key that has one, and the saved nodes that are left."""
    matched = {key: saved[key] for key in is_branch if key in saved}
    if len(matched) == len(saved):
        return matched, {}
    by_text = {key_text(key): key for key in is_branch}
    wanted = {parent for text, key in by_text.items() if key not in matched for parent in parents(text)}
    queue = [(key, node) for key, node in reversed(saved.items()) if key not in matched]
    left: dict[Any, Node] = {}
    gathered: dict[Any, dict[str, Node]] = {}
    while queue:
        key, node = queue.pop()
        text = key_text(key)
        if text in by_text and by_text[text] not in matched:
            matched[by_text[text]] = node
        elif text in wanted and not is_leaf(node):
            queue += [(join(text, name), child) for name, child in reversed(fields(node).items())]
        elif owners := [name for name in parents(text) if name in by_text and is_branch[by_text[name]]]:
            innermost = owners[-1]
            gathered.setdefault(by_text[innermost], {})[text.removeprefix(innermost + ".")] = node
        else:
            left[key] = node
    for key, parts in gathered.items():
        matched[key] = {**fields(matched.get(key)), **parts}
    if left and len(matched) < len(is_branch) and all(type(key) is str for key in (*is_branch, *saved)):
        pairs = match_names(is_branch.keys(), saved.keys())
        if len(pairs) > len(matched):
            used = set(pairs.values())
            matched = {key: saved[name] for key, name in pairs.items()}
            left = {name: node for name, node in saved.items() if name not in used}
    return matched, left


def flatten(node: Node, whole: Collection[str], prefix: str | None = None) -> dict[str, Node]:
    """Spell a branch out as dotted names, as far as its leaves or the names in whole."""
    flat = {}
    for key, child in fields(node).items():
        name = join(prefix, key)
        if is_leaf(child) or name in whole or _is_one_entry(name, whole):
            flat[name] = child
        else:
            flat.update(flatten(child, whole, name))
    return flat


def _is_one_entry(name: str, live_names: Collection[str]) -> bool:
    """Tell a container that a module takes whole, unless the live module spells out the names inside it."""
    return name.endswith(_TAKEN_WHOLE) and not any(other.startswith(name + ".") for other in live_names)


def _without(leading: int | None) -> _Spelling:
    """Drop wrappers, and that many leading `module` parts, or with None all of them."""

    def spell(name: str) -> str:
        parts = [part for part in name.split(".") if part not in WRAPPERS]
        if leading is None:
            return ".".join([part for part in parts[:-1] if part != "module"] + parts[-1:])
        for _ in range(leading):
            if parts[:1] == ["module"] and len(parts) > 1:
                del parts[0]
        return ".".join(parts)

    return spell


def _as_it_is(name: str) -> str:
    return name


def _best_spellings(live: Collection[str], saved: Collection[str]) -> tuple[_Spelling, _Spelling]:
    """Choose how to spell each side's names. Wrappers are dropped only as far as that fits more of them."""
    best: tuple[_Spelling, _Spelling] = (_as_it_is, _as_it_is)
    common = sum(name in saved for name in live)
    # The name of every wrapper has "mod" in it, which is quick to look for.
    if common == min(len(live), len(saved)) or not any("mod" in name for name in (*live, *saved)):
        return best
    best_score = _score(live, saved)
    fewest_first = sorted(itertools.product(range(_MOST_LEADING_WRAPPERS + 1), repeat=2), key=sum)
    for live_depth, saved_depth in [*fewest_first, (None, None)]:
        ours, theirs = _without(live_depth), _without(saved_depth)
        live_as, saved_as = set(map(ours, live)), set(map(theirs, saved))
        if len(live_as) != len(live) or len(saved_as) != len(saved):  # two names have become one
            continue
        if (score := _score(live_as, saved_as)) > best_score:
            best, best_score = (ours, theirs), score
    return best


def _score(live: Collection[str], saved: Collection[str]) -> tuple[int, int]:
    """Count the names that both sides have, and then those that at least have their owner on the live side."""
    owners = {"", *(parent for name in live for parent in parents(name))}
    return sum(name in live for name in saved), sum(name.rpartition(".")[0] in owners for name in saved)


def match_names(live: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Map live names to saved ones."""
    ours, theirs = _best_spellings(live, saved)
    saved_as = dict(zip(map(theirs, saved), saved))
    return {name: saved_as[short] for name in live if (short := ours(name)) in saved_as}


def respelling(live: Collection[str], saved: Collection[str]) -> _Spelling:
    """Give a function that spells any saved name with the live side's wrappers, whether or not that side has it."""
    ours, theirs = _best_spellings(live, saved)
    if ours is theirs is _as_it_is:
        return _as_it_is
    names = dict(zip(map(ours, live), live))
    prefixes = sorted({"", *(parent + "." for name in live for parent in parents(name))}, key=len)
    # A prefix is respelled with a made-up last part. Where a wrapper and what it wraps come out alike, the longer wins.
    owners = {ours(prefix + "x")[:-1]: prefix for prefix in prefixes}

    def respell(name: str) -> str:
        short = theirs(name)
        if short in names:
            return names[short]
        owner = next((parent + "." for parent in reversed(parents(short)) if parent + "." in owners), "")
        return owners[owner] + short[len(owner) :]

    return respell
