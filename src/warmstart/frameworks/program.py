"""Finds the classes of the records inside a saved object, such as a replay buffer's transitions.

A new buffer is empty, so the state has no instance to learn them from. They are looked for among the classes that the
program has already defined. Nothing is imported, and only classes whose instances are built without their code count.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Collection

from warmstart.frameworks import plain
from warmstart.frameworks.python import is_named_tuple, short_name, type_name


def classes_named(names: Collection[str], owner: type) -> dict[str, type]:
    """Find classes of the program's own code, or of the library that defines `owner`, for the names in a file."""
    wanted = set(map(short_name, names))
    candidates = [kind for kind in _all_classes() if kind.__name__ in wanted and _is_record(kind)]
    candidates = [kind for kind in candidates if _is_own_code(kind) or _is_beside(kind, owner)]
    found = {}
    for name in names:
        exact = [kind for kind in candidates if type_name(kind) == name]
        # A script's classes live in __main__ on one day and in a module on the next.
        alike = exact or [kind for kind in candidates if kind.__name__ == short_name(name)]
        if len(set(map(type_name, alike))) == 1:
            found[name] = alike[-1]  # the newest, if a notebook has defined it again
    return found


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen: set[int] = set()
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        unseen = [each for each in subclasses if id(each) not in seen]
        seen.update(map(id, unseen))
        found += unseen
    return found


def _is_record(kind: type) -> bool:
    if is_named_tuple(kind):
        return "_fields" in vars(next(base for base in kind.__mro__ if "__new__" in vars(base)))
    if dataclasses.is_dataclass(kind):
        return not hasattr(kind, "__del__")
    return issubclass(kind, enum.Enum) or (plain.is_plain_class(kind) and not hasattr(kind, "state_dict"))


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_own_code(kind: type) -> bool:
    if _package(kind) == "__main__":
        return True
    file = str(getattr(sys.modules.get(kind.__module__), "__file__", None))
    is_installed = "site-packages" in file or "dist-packages" in file
    return not is_installed and _package(kind) not in (*sys.stdlib_module_names, "warmstart")


def _is_beside(kind: type, owner: type) -> bool:
    """A file could turn a library's callable object against the program, and torch has too many to vouch for."""
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return _package(kind) == _package(owner) not in ("torch", *sys.stdlib_module_names) and not is_callable
