"""The steps that put restored values into live containers."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from warmstart.core.tree import MAPPINGS, SEQUENCES, like
from warmstart.frameworks import arrays, plain
from warmstart.frameworks.contracts import Parts
from warmstart.frameworks.generators import is_generator, set_generator
from warmstart.frameworks.plan.records import Results, Step


@dataclass(slots=True, eq=False)
class Refill(Step):
    """Give a container or a record new contents. `metadata` is a state_dict's note of its modules' versions."""

    parts: Parts
    contents: Step
    in_place: bool
    metadata: Step | None = None

    def value(self, results: Results) -> Any:
        made = self.parts.rebuilt(self.contents.value(results), in_place=self.in_place)
        if self.metadata is not None and type(made) is OrderedDict:
            made._metadata = self.metadata.value(results)  # type: ignore[attr-defined]
        return made


@dataclass(slots=True, eq=False)
class RefillAgain(Step):
    """Refill a container under its second name. What this name leaves alone may have changed under the first."""

    refill: Refill
    split: Callable[[Any], Parts | None]

    def value(self, results: Results) -> Any:
        before, contents = self.refill.parts, self.refill.contents.value(results)
        now = self.split(before.live) or before
        entries = dict(enumerate(contents)) if before.is_sequence else contents
        changed = {key: item for key, item in entries.items() if before.fields.get(key, self) is not item}
        merged = {**now.fields, **changed}
        return now.rebuilt(list(merged.values()) if before.is_sequence else merged, in_place=True)


class KeyedEntry(msgspec.Struct):
    key: Step
    item: Step


@dataclass(slots=True, eq=False)
class KeyedEntries(Step):
    """A mapping's contents, where the file also gives the keys."""

    entries: list[KeyedEntry]

    def value(self, results: Results) -> dict[Any, Any]:
        return {entry.key.value(results): entry.item.value(results) for entry in self.entries}


@dataclass(slots=True, eq=False)
class ValuesOf(Step):
    """A sequence's contents, where the file has them by name."""

    entries: Step

    def value(self, results: Results) -> list[Any]:
        return list(self.entries.value(results).values())


@dataclass(slots=True, eq=False)
class Update(Step):
    """Give a set, a bytearray or a random generator its saved value. One of another kind is replaced."""

    live: Any
    loaded: Step

    def value(self, results: Results) -> Any:
        live, saved = self.live, self.loaded.value(results)
        if type(saved) is not type(live):
            return saved
        if is_generator(live):
            return live if set_generator(live, saved) else saved
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
        return live


@dataclass(slots=True, eq=False)
class KeepCopy(Step):
    """Give a loader back a value of its own, as a copy: it may clear what it holds before it reads."""

    live: Any

    def value(self, results: Results) -> Any:
        return _duplicate(self.live)


def _duplicate(value: Any) -> Any:
    kind = type(value)
    if kind in MAPPINGS:
        return like(value, {key: _duplicate(item) for key, item in value.items()})
    if kind in SEQUENCES:
        return like(value, [_duplicate(item) for item in value])
    if kind in (set, bytearray):
        return kind(value)
    adapter = arrays.for_type(kind)
    return value if adapter is None else adapter.duplicate(value)


@dataclass(slots=True, eq=False)
class Become(Step):
    """Give a live object what the user's `decode` has put into a new one. Whoever holds the old one then sees it."""

    live: Any
    decoded: Step

    def value(self, results: Results) -> Any:
        live, made = self.live, self.decoded.value(results)
        if type(made) is not type(live) or made is live:
            return made
        if isinstance(live, (dict, set, list, deque)):
            live.clear()
            (live.update if isinstance(live, (dict, set)) else live.extend)(made)
        entries = plain.attributes(made)
        for name in plain.attributes(live).keys() - entries.keys():
            if plain.has_class_default(type(live), name):
                plain.delete_attribute(live, name)
        return plain.set_attributes(live, entries)
