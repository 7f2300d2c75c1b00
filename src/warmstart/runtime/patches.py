"""Replaces attributes of other libraries, for as long as a user of ours needs that."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

Method = Callable[..., Any]


@dataclass(slots=True)
class _Patch:
    owner: object
    name: str
    wrap: Callable[[Any], object]
    users: set[Hashable] = field(default_factory=set)
    stock: object = None  # None if the owner only inherits it
    ours: object = None  # None while it is undone

    def _present(self) -> object:
        return vars(self.owner).get(self.name)

    def apply(self) -> None:
        if self.ours is None or self._present() is self.stock:
            self.stock = self._present()
            self.ours = self.wrap(getattr(self.owner, self.name))
            setattr(self.owner, self.name, self.ours)

    def undo(self) -> None:
        """If someone has wrapped ours in turn, it stays, since theirs would go with it."""
        if self.ours is None or self._present() is not self.ours:
            return
        if self.stock is None:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.stock)
        self.ours = None
        if self.users:  # one came on another thread meanwhile
            self.apply()


_patches: dict[tuple[int, str], _Patch] = {}


def apply(user: Hashable, owner: object, name: str, wrap: Callable[[Any], object]) -> None:
    """Put `wrap(stock)` in the attribute's place, once for all users. Without one, it must act as the stock does."""
    patch = _patches.setdefault((id(owner), name), _Patch(owner, name, wrap))
    patch.users.add(user)
    patch.wrap = wrap
    patch.apply()


def undo(user: Hashable) -> None:
    """Put back whatever no other user needs. It can be called again."""
    for patch in list(_patches.values()):
        patch.users.discard(user)
        if not patch.users:
            patch.undo()


def user_for(holder: object) -> Hashable:
    """Give a user whose patches are undone when the holder is collected."""
    user = object()
    weakref.finalize(holder, undo, user).atexit = False  # an atexit handler may still need them
    return user
