"""Globs over dotted names."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable

# torch.compile, activation checkpointing and FSDP add these at any depth. No one names a layer so.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# A save puts this in a state_dict's metadata, for each submodule that is called `module`, as DDP calls its model.
IS_WRAPPED = "warmstart.is_wrapped"

Globs = str | Iterable[str]


class Patterns:
    """Each pattern is a glob, and also stands for the name that is spelled exactly like it."""

    def __init__(self, globs: Globs) -> None:
        self.globs = [globs] if isinstance(globs, str) else list(globs)
        if strays := [glob for glob in self.globs if not isinstance(glob, str)]:
            raise TypeError(f"a pattern is a string such as 'model.*', not {strays[0]!r}")
        self._exact = set(self.globs)
        wild = [fnmatch.translate(glob) for glob in self.globs if re.search(r"[*?[]", glob)]
        self._wild = re.compile("|".join(wild) or "(?!)")

    def __bool__(self) -> bool:
        return bool(self._exact)

    def with_names(self, names: Iterable[str]) -> Patterns:
        """Return patterns that also match these names, and are still spelled as the caller gave them."""
        wider = Patterns(self.globs)
        wider._exact.update(self._exact, names)
        return wider

    def match(self, name: str) -> bool:
        return name in self._exact or self._wild.match(name) is not None

    def cover(self, name: str | None) -> bool:
        """Tell whether a pattern matches this name, a branch that it lies in, or all that lies in it."""
        if name is None or not self._exact:
            return False
        return self.match(name) or self.match(name + ".") or any(map(self.match, parents(name)))


def parents(name: str) -> list[str]:
    """List the branches that a dotted name lies in, outermost first."""
    return [name[:at] for at, char in enumerate(name) if char == "."]
