"""Keeps an optimizer's step from changing tensors that a background snapshot has yet to copy."""

from __future__ import annotations

import weakref
from typing import Any

import msgspec

from warmstart.core.tree import tensors_in
from warmstart.errors import CorruptError, listing
from warmstart.frameworks.contracts import Captured
from warmstart.frameworks.torch import kinds
from warmstart.runtime.forking import on_fork
from warmstart.runtime.threads import Latch

_waiting: weakref.WeakKeyDictionary[Any, list[Latch]] = weakref.WeakKeyDictionary()  # one for each save


def _before_step(optimizer: Any, args: object, kwargs: object) -> None:
    for copied in _waiting.get(optimizer, ()):
        copied.wait()


def wait_for_snapshots() -> None:
    """Call before writing to live tensors in any other way than by a step."""
    for latches in list(_waiting.values()):
        for copied in latches:
            copied.wait()


def _release_all() -> None:
    for latches in list(_waiting.values()):
        latches.clear()


on_fork(after_in_child=_release_all)  # the thread that would set them stays in the parent


def _may_be_replayed(optimizer: Any) -> bool:
    """A CUDA graph takes its steps without any hook."""
    return any(group.get("capturable") for group in optimizer.param_groups)


class _Watched(msgspec.Struct):
    """A tensor that has yet to be copied, and torch's count of the writes to it when the save began."""

    name: str
    twin: Any
    version: int


class StepGuard:
    """`deferred` names the tensors that only a step changes. The step waits until `release` is called."""

    def __init__(self, captured: Captured) -> None:
        optimizers = kinds.standard_optimizers(captured)
        self._optimizers = [optimizer for optimizer, _ in optimizers]
        self._copied = Latch()
        self._watched: list[_Watched] = []
        self.deferred: set[str] = set()
        if not optimizers or any(map(_may_be_replayed, self._optimizers)):
            return
        from warmstart.frameworks.torch.tensors import identity

        owned = {identity(each) for each in kinds.trained_parameters(captured)}
        own_state = {tensor for _, node in optimizers for tensor in tensors_in(node.get("state"))}
        pairs = kinds.torch_tensors(captured)
        candidates = {tensor: value for value, tensor in pairs if tensor in own_state or identity(value) in owned}
        # Memory that something else in the state also views may be written at any time.
        elsewhere = {tensor.base for tensor in captured.tensors.values() if tensor not in candidates}
        for tensor, value in candidates.items():
            if tensor.base not in elsewhere and not value.is_inference():
                self.deferred.add(tensor.name)
                twin = value.detach()  # shares the version counter, and holds the memory if value is rebound
                self._watched.append(_Watched(tensor.name, twin, twin._version))

    def hold(self) -> None:
        for optimizer in self._optimizers:
            if optimizer not in _waiting:
                handle = optimizer.register_step_pre_hook(_before_step)
                optimizer._optimizer_step_pre_hooks.move_to_end(handle.id, last=False)
            earlier = [copied for copied in _waiting.get(optimizer, ()) if not copied.is_set]
            _waiting[optimizer] = [*earlier, self._copied]

    def release(self) -> None:
        self._copied.set()

    def check(self) -> None:
        """Call after the copy and before the release. Raises if something other than a step wrote meanwhile."""
        watched, self._watched = self._watched, []
        if changed := [each.name for each in watched if each.twin._version != each.version]:
            raise CorruptError(
                f"{listing(changed)} changed outside the optimizer's step while the snapshot was being taken, so "
                "nothing was saved. Make such changes before saving, or save without overlap."
            )
