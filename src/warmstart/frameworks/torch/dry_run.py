"""Finds out what a module's own loading code makes of a file, by running it on a copy."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from warmstart.frameworks.torch.hooks import load, own_tensors
from warmstart.frameworks.torch.module_copy import copy_of
from warmstart.frameworks.torch.tensors import is_lazy, is_ordinary
from warmstart.runtime.quiet import without_warnings


@dataclass(frozen=True, slots=True)
class OfferedTensor:
    """What the hooks have made for one parameter or buffer."""

    origin: str | None  # the file's key, if they passed its tensor on as it was
    dtype: Any
    shape: tuple[int, ...]
    wanted_shape: tuple[int, ...] | None  # a loader may have resized the tensor by now, and a lazy one has none


@dataclass(slots=True)
class HookDryRun:
    """What a module's own code did with a file. Live tensors are known by their id."""

    offers: dict[int, OfferedTensor] = field(default_factory=dict)
    forgiven: set[int] = field(default_factory=set)  # they were offered nothing, and the code does not mind
    refused: list[str] = field(default_factory=list)  # the keys that nothing took
    complaints: list[str] = field(default_factory=list)


class ReachedTheOriginal(Exception):
    """The module's code holds on to the original in a way that the copy could not change."""


def run_on_a_copy(
    module: Any, entries: dict[str, Any], metadata: Any, strict: bool, needs_values: Callable[[str], bool]
) -> HookDryRun:
    """Load into a copy of the module. Only the submodules whose names need values get real tensors."""
    twins = copy_of(module, needs_values)
    watcher = _Watcher({id(value): key for key, value in entries.items()})
    for part in module.modules():
        watcher.watch(part, twins[id(part)])
    # What a hook has to say, it says again in the real load.
    with torch.random.fork_rng(devices=[]), without_warnings(), _out_of_reach(module):
        load(twins[id(module)], entries, metadata, strict)
    return watcher.outcome()


@contextlib.contextmanager
def _out_of_reach(module: Any) -> Iterator[None]:
    def stop(*arguments: object) -> None:
        raise ReachedTheOriginal

    with contextlib.ExitStack() as hooks:
        for part in module.modules():
            handle = hooks.enter_context(part._register_load_state_dict_pre_hook(stop))
            part._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)
        yield


@dataclass(slots=True)
class _Verdicts:
    """The lists that one call of torch's loader passes to every hook."""

    began_on: Any  # the module whose loader was called
    missing: list[str]
    unexpected: list[str]
    errors: list[str]


@dataclass(frozen=True, slots=True)
class _StandIn:
    """The copy's tensor for a live one, and torch's count of the writes to it before the load."""

    live_id: int
    tensor: Any
    version: int


class _Watcher:
    """Looks on as the last pre-hook of every submodule, and takes torch's verdict before torch can raise it."""

    def __init__(self, origins: dict[int, str]) -> None:
        self._origins = origins
        self._found = HookDryRun()
        self._calls: list[_Verdicts] = []  # those that are under way, innermost last
        self._unoffered: dict[str, list[int]] = {}
        self._missing: set[str] = set()
        self._unwatched: dict[int, list[_StandIn]] = {}  # of the modules on which torch's loader has not run

    def watch(self, live: Any, twin: Any) -> None:
        ids = {name: id(tensor) for name, tensor in own_tensors(live).items()}
        ordinary = {name: tensor for name, tensor in own_tensors(twin).items() if is_ordinary(tensor)}
        self._unwatched[id(twin)] = [_StandIn(ids[name], tensor, tensor._version) for name, tensor in ordinary.items()]

        def before(state: dict[str, Any], prefix: str, _: object, __: object, *lists: list[str]) -> None:
            self._unwatched.pop(id(twin), None)
            verdicts = _Verdicts(twin, *lists)
            if not any(call.missing is verdicts.missing for call in self._calls):
                self._calls.append(verdicts)
            for name, tensor in own_tensors(twin).items():
                self._look_at(state, prefix + name, tensor, ids.get(name))

        twin._register_load_state_dict_pre_hook(before)
        twin.register_load_state_dict_post_hook(self._after)

    def _look_at(self, state: dict[str, Any], key: str, tensor: Any, live_id: int | None) -> None:
        offered = state.get(key)
        if not isinstance(offered, torch.Tensor):
            self._unoffered.setdefault(key, []).extend([] if live_id is None else [live_id])
            return
        if live_id is not None and offered is not tensor:
            wanted = None if is_lazy(tensor) else tuple(tensor.shape)
            origin = self._origins.get(id(offered))
            self._found.offers[live_id] = OfferedTensor(origin, offered.dtype, tuple(offered.shape), wanted)
        elif live_id is not None:
            self._found.forgiven.add(live_id)
        if is_ordinary(tensor):
            state[key] = tensor  # there is nothing to learn from the copy itself
        else:
            del state[key]

    def _after(self, twin: Any, _: object) -> None:
        if self._calls and self._calls[-1].began_on is twin:
            self._take(self._calls.pop())

    def _take(self, verdicts: _Verdicts) -> None:
        self._missing.update(verdicts.missing)
        self._found.refused += verdicts.unexpected
        self._found.complaints += verdicts.errors
        for each in (verdicts.missing, verdicts.unexpected, verdicts.errors):
            each.clear()

    def outcome(self) -> HookDryRun:
        found = self._found
        for verdicts in self._calls:
            self._take(verdicts)
        for key, live_ids in self._unoffered.items():
            if key not in self._missing:
                found.forgiven.update(live_ids)
        # A loader that never calls torch's shows only in what it has written.
        for stand_in in itertools.chain.from_iterable(self._unwatched.values()):
            tensor = stand_in.tensor
            if tensor._version != stand_in.version:
                found.offers[stand_in.live_id] = OfferedTensor(None, tensor.dtype, tuple(tensor.shape), None)
        return found
