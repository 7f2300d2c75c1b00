"""The lists and sums that a module or a callback fills during an epoch, for a hook at its end.

A tally is empty or zero as an epoch's batches begin. It is an attribute, or lies in a dict or an object that is one.
A count without its sum would be worse than neither, so an owner gets all of its tallies back or none, and with them the
other numbers that the epoch has changed. A number may also stand for something else that has changed, such as a cache,
which would not come back with it.
"""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from warmstart.errors import DivergenceWarning, listing, warn
from warmstart.frameworks.data.parts import attributes_of
from warmstart.lightning.hyperparameters import is_storable
from warmstart.runtime.frames import is_the_users

Path = tuple[str | int, ...]

_LISTS = (list, collections.deque)
_DICTS = (dict, collections.defaultdict, collections.Counter)
_CONTAINERS = (*_LISTS, *_DICTS, set)
_DEEPEST, _MOST_KEYS = 3, 200
_MOST_ARRAYS, _MOST_BYTES = 10_000, 2**28  # more is a store of samples, which would make every save slow
_MISSING = object()


class Tallies:
    def __init__(self) -> None:
        self._owners: dict[str, _Owner] = {}

    def find(self, trainer: Any) -> None:
        self._owners = {name: _Owner(owner, self._owners.get(name)) for name, owner in _owners_in(trainer).items()}

    def mark(self) -> None:
        """A batch or a validation begins, which a resume from inside it would do again."""
        for owner in self._owners.values():
            owner.mark()

    def state(self, *, as_marked: bool = False) -> dict[str, Any]:
        return {name: owner.state(as_marked) for name, owner in self._owners.items()}

    def restore(self, trainer: Any, saved: dict[str, Any]) -> None:
        self.find(trainer)
        for name in self._owners.keys() & saved.keys():
            self._owners[name].restore(saved[name], trainer.strategy.root_device)


def _owners_in(trainer: Any) -> dict[str, Any]:
    """Lightning's own callbacks, and their subclasses, choose what they take back."""
    owners, counts = {"": trainer.lightning_module}, collections.Counter[str]()
    for callback in trainer.callbacks:
        if _lightnings_bases_of(callback)[0].__name__ == "Callback":
            counts[callback.state_key] += 1
            owners[f"{callback.state_key} {counts[callback.state_key]}"] = callback
    return owners


def _lightnings_bases_of(owner: Any) -> list[type]:
    return [each for each in type(owner).__mro__ if each.__module__.startswith(("lightning.", "pytorch_lightning."))]


class _Owner:
    def __init__(self, owner: Any, earlier: _Owner | None) -> None:
        base = next(each for each in _lightnings_bases_of(owner) if each.__name__ in ("LightningModule", "Callback"))
        self._owner = owner
        self._inherited = {*dir(base), *vars(base())}
        hook = "on_save_checkpoint" if isinstance(owner, torch.nn.Module) else "state_dict"
        self._saves_by_itself = getattr(type(owner), hook) is not getattr(base, hook)
        self._tallies: set[Path] = set()  # which `_walk` does not look into
        found = dict(self._walk())
        self._tallies = {path for path, value in found.items() if _is_blank(value)}
        self._numbers = {path for path, value in found.items() if value is None or _is_a_number(value)}
        self._at_first = {path: _glance_at(value) for path, value in found.items()}
        self._built: set[Path] = set() if earlier is None else earlier._built | earlier._built_in(found)
        self._began = self._marked_at = _read_clocks()
        self._no_times: set[Path] = set()  # which have changed to what no clock showed
        self._marks: dict[Path, Any] = {}
        self._obstacles: list[str] = []  # to the tallies of a stopped job

    def _walk(self) -> Iterator[tuple[Path, Any]]:
        own = {name: value for name, value in vars(self._owner).items() if name not in self._inherited}
        return _walk(own, (), self._tallies)

    def _built_in(self, now: dict[Path, Any]) -> set[Path]:
        """Name what a first batch may have set up, and would not again once a counter had come back."""
        unset = (now.keys() - self._at_first.keys()) | (now.keys() & self._numbers)
        return {path for path in unset if not (now[path] is None or _is_a_number(now[path]) or _is_blank(now[path]))}

    def _holder_of(self, path: Path) -> Any:
        holder: Any = vars(self._owner)
        for key in path[:-1]:
            value = holder.get(key)
            holder = value if type(value) in _DICTS else attributes_of(value)
        return holder

    def _values(self) -> dict[Path, Any]:
        values = {path: self._holder_of(path).get(path[-1], _MISSING) for path in self._tallies | self._numbers}
        return {path: value for path, value in values.items() if value is not _MISSING}

    def mark(self) -> None:
        values = self._values()
        for path, value in values.items():
            if type(value) is float and value is not self._marks.get(path, value):
                self._no_times.update([] if _was_shown(value, self._marked_at) else [path])
        self._marks = {path: len(each) if type(each) is list else each for path, each in values.items()}
        self._marked_at = _read_clocks()

    def state(self, as_marked: bool) -> dict[str, Any]:
        values = dict(self._walk())
        for path in values.keys() & self._marks.keys() if as_marked else ():
            mark = self._marks[path]
            values[path] = values[path][:mark] if type(values[path]) is list and type(mark) is int else mark
        values = {path: value for path, value in values.items() if not self._is_a_time(path, value)}
        changed = {path for path, value in values.items() if self._at_first.get(path) != _glance_at(value)}
        kept = self._tallies & values.keys()
        obstacles = [path for path in changed - kept if not _is_a_number(values[path])]
        obstacles += self._built if changed - kept else ()
        if not obstacles:
            kept |= changed
        elif all(type(values[path]) in _CONTAINERS for path in kept & changed):
            obstacles = []
        stored = {path: _stored(values[path]) for path in sorted(kept, key=repr)}
        obstacles += [path for path, each in stored.items() if each is None]
        names = self._obstacles or sorted(".".join(map(str, path)) for path in obstacles)
        return {"obstacles": names, "tallies": [] if names else [(at, stored[at], at in changed) for at in stored]}

    def _is_a_time(self, path: Path, value: Any) -> bool:
        """A clock's reading means nothing to another process."""
        return type(value) is float and path not in self._no_times and _was_shown(value, self._began)

    def restore(self, saved: dict[str, Any], device: Any) -> None:
        """A list that the program has brought back by itself stays as it is."""
        self._obstacles = saved["obstacles"]
        if self._obstacles and not self._saves_by_itself:
            warn(
                DivergenceWarning(
                    f"warmstart: {type(self._owner).__name__} changes {listing(self._obstacles)} during an epoch, and "
                    "no checkpoint holds that. Its lists and sums begin anew. Save them in on_save_checkpoint."
                )
            )
        for path, stored, has_changed in saved["tallies"]:
            self._tallies.add(path)
            holder, value = self._holder_of(path), _rebuilt(stored, device)
            live = holder.get(path[-1])
            if not has_changed:  # it may be a setting, which the script has changed since
                holder.setdefault(path[-1], value)
            elif type(live) in _CONTAINERS and type(value) in _CONTAINERS and _is_blank(live):
                getattr(live, "extend" if type(live) in _LISTS else "update")(value)
            elif live is None or _is_a_number(live) or _is_blank(live):
                holder[path[-1]] = value


def _walk(holder: dict[Any, Any], path: Path, leaves: set[Path]) -> Iterator[tuple[Path, Any]]:
    for key, value in list(holder.items()):
        inner = value if type(value) in _DICTS else attributes_of(value) if _is_the_programs(value) else {}
        has_names = 0 < len(inner) <= _MOST_KEYS and all(type(name) in (str, int) for name in inner)
        if has_names and len(path) < _DEEPEST and (*path, key) not in leaves:
            yield from _walk(inner, (*path, key), leaves)
        else:
            yield (*path, key), value


def _is_the_programs(value: Any) -> bool:
    """Tell an object such as a meter. Whatever has a state of its own is saved by that, or is not the owner's."""
    if isinstance(value, type) or hasattr(type(value), "state_dict") or hasattr(type(value), "__getitem__"):
        return False
    home = sys.modules.get(type(value).__module__)
    return type(value).__module__ == "__main__" or is_the_users(getattr(home, "__file__", None) or "<frozen")


def _read_clocks() -> list[float]:
    return [time.time(), time.monotonic(), time.perf_counter()]


def _was_shown(value: float, since: list[float]) -> bool:
    return any(then <= value <= now for then, now in zip(since, _read_clocks()))


def _glance_at(value: Any) -> object:
    """Give something that is likely to differ once the value has changed."""
    if type(value) in (bool, int, float, str):
        return repr(value)
    if isinstance(value, torch.Tensor) and not value.is_inference():
        return id(value), value._version
    return id(value), len(value) if type(value) in _CONTAINERS else None


def _is_a_plain_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    return is_dense and not (value.is_meta or value.is_nested or value.is_quantized)


def _is_a_number(value: Any) -> bool:
    is_scalar = _is_a_plain_tensor(value) and value.ndim == 0
    return is_scalar or type(value) in (int, float) or isinstance(value, np.number)


def _is_blank(value: Any) -> bool:
    if _is_a_plain_tensor(value):
        return not value.any()
    if type(value) is np.ndarray:
        return value.dtype.kind in "iuf" and not value.any()
    return type(value) in (*_CONTAINERS, int, float) and not value


def _can_be_stacked(value: Any) -> bool:
    if type(value) is not list or {type(each) for each in value} != {torch.Tensor}:
        return False
    return len({(each.shape, each.dtype, each.device) for each in value}) == 1


def _stored(value: Any) -> dict[str, Any] | None:
    value = dict(value) if type(value) in _DICTS else list(value) if type(value) in _LISTS else value
    arrays = [each for each in tree_leaves(value) if isinstance(each, (torch.Tensor, np.ndarray))]
    if not all(type(each) is np.ndarray or _is_a_plain_tensor(each) for each in arrays):
        return None
    size, is_stacked = sum(each.nbytes for each in arrays), _can_be_stacked(value)
    if size > _MOST_BYTES or (len(arrays) > _MOST_ARRAYS and not is_stacked):
        return None
    whole = torch.stack(value) if is_stacked else set(value) if type(value) is set else value
    stored = {
        "value": tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), whole),
        "is_stacked": is_stacked,
        "is_on_a_device": any(isinstance(each, torch.Tensor) and not each.is_cpu for each in arrays),
    }
    return stored if is_storable(stored) else None


def _rebuilt(stored: dict[str, Any], device: Any) -> Any:
    place = device if stored["is_on_a_device"] else "cpu"
    value = tree_map_only(torch.Tensor, lambda each: each.to(place), stored["value"])
    return list(value.unbind()) if stored["is_stacked"] else value
