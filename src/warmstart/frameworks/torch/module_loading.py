"""Runs a module's own loading code once its tensors are read, and checks that what it was given took."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from warmstart.core.tensor import Shape
from warmstart.core.tree import PLAIN, join
from warmstart.errors import listing, printable, warn
from warmstart.frameworks.plan.records import Call, Results, Step
from warmstart.frameworks.torch import hooks, subclasses, values
from warmstart.frameworks.torch.arrays import give_memory
from warmstart.frameworks.torch.tensors import is_dense, is_distributed, is_lazy, is_ordinary, is_wrapper

EXTRA_STATE = "_extra_state"
_MARK_ELEMENTS = 64


@dataclass(eq=False)
class LoadModule(Call):
    name: str | None
    module: Any
    file_name: str
    metadata: Any  # each submodule's version
    needs_loader: bool
    entries: dict[str, Step] = field(default_factory=dict)
    handed: dict[str, Any] = field(default_factory=dict)  # the parameters and buffers that the loader writes
    withheld: list[Any] = field(default_factory=list)  # and those that it must not
    extras: dict[str, Any] = field(default_factory=dict)  # entries that are neither, as they are before the load
    made: list[tuple[Any, Any]] = field(default_factory=list)  # tensors on meta, and the values that their class makes
    strict: bool = False  # names were checked before, but a loader of its own may act on this
    was_on_meta: bool = False
    is_upgrade: bool = False  # the file is in an older form, so the loader may store other values than it got

    def prepare(self, memo: dict[Any, Any]) -> None:
        for tensor in self.handed.values():
            local = tensor._local_tensor if is_distributed(tensor) else tensor
            if is_ordinary(local) and tensor.is_meta:
                give_memory(tensor, memo)
        for tensor, value in self.made:
            if tensor.is_meta:  # unless it has come under another name
                give_memory(tensor, memo)
                tensor.detach().copy_(value)

    def run(self, results: Results) -> None:
        entries = {key: step.value(results) for key, step in self.entries.items()}
        if self.needs_loader:
            self._load(entries, results)
        tensors = (*self.module.named_parameters(), *self.module.named_buffers()) if self.was_on_meta else ()
        if empty := [name for name, tensor in tensors if tensor.is_meta]:
            warn(
                f"{listing(empty)} are still on the meta device, because nothing from {self.file_name} went into them."
            )

    def _load(self, entries: dict[str, Any], results: Results) -> None:
        given = {key: Fingerprint.of(entries[key]) for key in self.extras}
        before = {key: Fingerprint.of(value) for key, value in self.extras.items()}
        offered = {key: value for key, value in entries.items() if not _is_itself_and_special(self.entries[key], value)}
        marks = {key: _Mark.of(tensor) for key, tensor in self.handed.items() if key in entries}
        with hooks.withholding(self.module, self.withheld):
            hooks.load(self.module, offered, self.metadata, self.strict)
        held = hooks.tensors_of(self.module.modules()) if marks else {}
        for key, mark in marks.items():
            tensor = self.handed[key]
            was_passed_over = mark is not None and id(tensor) in held and mark.is_still_on(tensor)
            if was_passed_over and Fingerprint.of(tensor) != Fingerprint.of(entries[key]):
                results.not_taken(join(self.name, key), refused=True)
        after = self.module.state_dict() if self.extras else {}
        for key in self.extras:
            self._check(key, given[key], before[key], Fingerprint.of(after.get(key)), results)

    def _check(self, key: str, given: Fingerprint, before: Fingerprint, after: Fingerprint, results: Results) -> None:
        if after == given:
            return
        has_setter = key.endswith(EXTRA_STATE) and self._has_setter(key)
        if (has_setter or self.is_upgrade) and after != before:  # it took the value, in a form of its own
            return
        if has_setter and after.tensors == given.tensors:  # such as a version, which the code decides
            warn(f"the module did not take the saved {printable(join(self.name, key))}, and gives values of its own.")
        else:
            results.not_taken(join(self.name, key), refused=False)

    def _has_setter(self, key: str) -> bool:
        owner = dict(self.module.named_modules(remove_duplicate=False)).get(key.rpartition(".")[0], self.module)
        return type(owner).set_extra_state is not torch.nn.Module.set_extra_state


@dataclass(frozen=True, slots=True)
class _Mark:
    """Shows cheaply that a tensor has not been written. Its version would not show a write through `.data`."""

    version: int
    start: Any  # a copy of its first elements

    @classmethod
    def of(cls, tensor: Any) -> _Mark | None:
        if not is_ordinary(tensor) or tensor.is_inference() or tensor.is_meta:
            return None
        return cls(tensor._version, _start_of(tensor).clone())

    def is_still_on(self, tensor: Any) -> bool:
        return tensor._version == self.version and Fingerprint.of(_start_of(tensor)) == Fingerprint.of(self.start)


def _start_of(tensor: Any) -> Any:
    first_row = [slice(1)] * (tensor.ndim - 1)
    return torch.atleast_1d(tensor.detach())[(*first_row, slice(_MARK_ELEMENTS))]


def _is_itself_and_special(step: Step, value: Any) -> bool:
    """Tell a live tensor that torch could not, or not safely, copy onto itself."""
    is_live = getattr(step, "live", None) is value
    return is_live and isinstance(value, torch.Tensor) and not is_distributed(value) and not is_ordinary(value)


class _ArrayPrint(NamedTuple):
    dtype: object  # torch's or NumPy's
    shape: Shape
    digest: bytes


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """What a value holds, bit for bit, without a copy of it."""

    tensors: list[_ArrayPrint | None]  # None stands for a tensor that has no values yet
    plain: list[str]

    @classmethod
    def of(cls, value: Any) -> Fingerprint:
        made = cls([], [])
        made._add(value)
        return made

    def _add(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray):
            self.tensors.append(_ArrayPrint(value.dtype, value.shape, xxhash.xxh3_128_digest(value.tobytes())))
        elif isinstance(value, dict):
            for key in sorted(value, key=repr):
                self._add([key, value[key]])
        elif isinstance(value, (list, tuple)):
            for item in value:
                self._add(item)
        elif type(value) in PLAIN or isinstance(value, (torch.dtype, np.generic)):
            self.plain.append(repr(value))

    def _add_tensor(self, value: Any) -> None:
        if is_lazy(value) or value.is_meta:
            self.tensors.append(None)
        elif is_distributed(value):
            self._add(value._local_tensor)
        elif is_wrapper(value):
            parts, _ = subclasses.flattened(value) if subclasses.can_flatten(value) else (None, None)
            self._add(parts)
        elif not is_dense(value):
            self._add(values.encode_tensor(value).state)
        else:
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            flat.view(value.shape).copy_(value.detach())
            digest = xxhash.xxh3_128_digest(flat.view(torch.uint8).numpy())
            self.tensors.append(_ArrayPrint(value.dtype, tuple(value.shape), digest))
