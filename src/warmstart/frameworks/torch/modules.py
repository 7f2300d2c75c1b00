"""Plans a torch module.

Bytes go straight into its real parameters and buffers, unless code of its own would see them first. That code
gets tensors of its own, and so does every entry of its state_dict that is neither a parameter nor a buffer.
"""

from __future__ import annotations

import contextlib
from functools import cached_property
from typing import Any

import torch

from warmstart.errors import printable
from warmstart.frameworks.contracts import FOR_A_LOADER, IN_PLACE, Walk
from warmstart.frameworks.filling import Like
from warmstart.frameworks.torch import attributes, hooks, subclasses, wrappers
from warmstart.frameworks.torch.arrays import ADAPTER
from warmstart.frameworks.torch.composites import in_its_dtype, misfit
from warmstart.frameworks.torch.module_loading import EXTRA_STATE, LoadModule
from warmstart.frameworks.torch.placing import Beside
from warmstart.frameworks.torch.rehearsal import Offer, ReachedTheOriginal, Rehearsal, rehearse
from warmstart.frameworks.torch.tensors import (
    FROM_TORCH,
    TO_TORCH,
    describe,
    identity,
    is_distributed,
    is_lazy,
    is_ordinary,
    is_wrapper,
)
from warmstart.model.fields import leaves
from warmstart.model.tensor import Tensor
from warmstart.model.tree import BRANCHES, MAPPINGS, SEQUENCES, has_tensors, is_pickled_module, join
from warmstart.plan.findings import summary
from warmstart.plan.matching import flatten, respelling
from warmstart.plan.plan import Pairing
from warmstart.plan.records import FillArray, HandOver, Keep, LoadValue, NewArray, Step

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


def plan_module(walk: Walk, module: Any, node: Any, name: str | None) -> None:
    walk.plan.calls.append(_Module(walk, _holder_of_the_loader(module), node, name).plan())


def _holder_of_the_loader(module: Any) -> Any:
    """Torch would call only the outermost load_state_dict, so a wrapper would hide the one that the model has."""
    inner = module
    while isinstance(inner, _PARALLEL) or type(inner).__name__ == "OptimizedModule":
        inner = inner.module if isinstance(inner, _PARALLEL) else inner._orig_mod
    return inner if hooks.has_own_loader(inner) and not hooks.has_own_loader(module) else module


class _Module:
    """Keys are spelled as the live module spells them, whatever wrappers either side has."""

    def __init__(self, walk: Walk, module: Any, node: Any, name: str | None) -> None:
        self._walk, self._plan, self._module, self._name = walk, walk.plan, module, name
        keeps_vars = getattr(module.state_dict, "__func__", None) is torch.nn.Module.state_dict
        self._live: dict[str, Any] = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
        parts = dict(module.named_modules(remove_duplicate=False))
        owned = (each for part in parts.values() for each in (*part._parameters.values(), *part._buffers.values()))
        self._tensors = {id(each): each for each in owned if each is not None}
        self._real = {key: real for key, value in self._live.items() if (real := self._real_one(value)) is not None}
        saved = flatten(node, self._live.keys())
        respell = respelling(self._live.keys(), saved.keys())
        self._file_keys = {respell(key): key for key in saved}
        self._saved = {key: saved[file_key] for key, file_key in self._file_keys.items()}
        self._versions = {respell(f"{owner}.x" if owner else "x")[:-2]: entry for owner, entry in _versions(walk, node)}
        self._code = hooks.own_code(module, parts)
        metadata = {**getattr(self._live, "_metadata", {}), **self._versions}
        self._call = LoadModule(name, module, walk.plan.request.file_name, metadata, self._code.exists)
        self._call.was_on_meta = any(each.is_meta for each in self._tensors.values())
        self._offloaded = _offloaded(parts) if self._call.was_on_meta else set()
        self._is_pickled = is_pickled_module(node)
        self._is_strict = walk.plan.request.strict and hooks.has_own_loader(module)
        self._restored: list[Any] = []

    def _real_one(self, value: Any) -> Any:
        """Find the parameter or buffer that an entry is, or is a detached twin of."""
        if id(value) in self._tensors or not isinstance(value, torch.Tensor):
            return self._tensors.get(id(value))
        return self._by_identity.get(identity(value))

    @cached_property
    def _by_identity(self) -> dict[object, Any]:
        return {identity(each): each for each in self._tensors.values()}

    def _path(self, key: str) -> str:
        return join(self._name, key)

    def _is_hooked(self, key: str) -> bool:
        return key.startswith(self._code.prefixes)

    def _ignores(self, key: str) -> bool:
        plan = self._plan
        if not plan.request.ignore.globs:
            return False
        return plan.ignores(self._path(key), self._saved.get(key)) or plan.ignores(
            self._path(self._file_keys.get(key, key))
        )

    def plan(self) -> LoadModule:
        strangers = [key for key in self._saved if key not in self._live and not self._is_plain_attribute(key)]
        rehearsal = self._rehearse(strangers) if self._is_in_doubt(strangers) else None
        absent = []
        for key in self._live:
            if rehearsal is not None and key in self._real and self._is_hooked(key):
                is_settled = self._as_rehearsed(key, rehearsal)
            elif is_settled := key in self._saved:
                self._entry(key)
            if not is_settled:
                absent.append(key)
        taken = self._strangers(strangers, rehearsal)
        self._absent(absent, taken)
        self._call.is_upgrade = bool(taken)
        is_complete = not any(type(step) is Keep for step in self._call.entries.values())
        self._call.strict = self._is_strict and is_complete and self._call.entries.keys() == self._live.keys()
        self._call.needs_loader &= bool(self._restored or taken)
        self._call.needs_loader |= bool(self._call.handed or self._call.extras)
        spared = set(map(id, self._restored))
        self._call.withheld = [tensor for tensor in self._call.withheld if id(tensor) not in spared]
        return self._call

    def _is_plain_attribute(self, key: str) -> bool:
        return attributes.is_plain_attribute(self._walk, self._module, key, self._saved)

    def _entry(self, key: str) -> None:
        """Plan an entry that both sides have under one name."""
        node, real = self._saved[key], self._real.get(key)
        if real is not None and type(node) is Tensor:
            self._plan.pairings.append(Pairing(self._path(key), real, node))
        if self._ignores(key):
            step = None
        elif (obstacle := self._obstacle(key)) is not None:
            self._plan.mismatch(self._path(key), obstacle)
            step = None
        elif real is None:
            step = self._extra(key, node)
        else:
            step = self._tensor(key, real, node)
        if step is None:
            self._leave(key)
        else:
            self._call.entries[key] = step
            self._restored.append(real)

    def _obstacle(self, key: str) -> str | None:
        real = self._real.get(key)
        if id(real) in self._offloaded:
            return "is offloaded by accelerate, which would put its own copy back. Restore before you dispatch"
        if self._is_pickled and self._is_hooked(key) and real is None:
            return "is pickled as the module held it, and this module loads another form. Save its state_dict"
        return None

    def _leave(self, key: str) -> None:
        """Offer the loader the entry that it has, because its code may count on every key being there."""
        if key not in self._real:
            self._call.entries[key] = self._walk.keep(self._live[key], FOR_A_LOADER)
            return
        self._call.entries[key] = Keep(self._real[key])
        if self._is_hooked(key):
            self._call.withheld.append(self._real[key])

    def _tensor(self, key: str, real: Any, node: Any) -> Step | None:
        plan, name, is_hooked = self._plan, self._path(key), self._is_hooked(key)
        described = describe(real)
        if is_lazy(real):
            described = FROM_TORCH[real.dtype], getattr(node, "shape", ())
        if described is None:
            return self._composite(key, real, node)
        source = plan.fit(name, node, *described, is_weight=ADAPTER.is_weight(real))
        if source is None:
            return None
        if not is_hooked:
            return plan.add(FillArray(name, source, real, self._call))
        self._hand_over(key, source, source is not node)
        if is_distributed(real):
            return plan.add(NewArray(name, source, Like(ADAPTER, real)))
        return plan.add(LoadValue(None, source, "torch"))

    def _hand_over(self, key: str, source: Tensor | None, is_cast: bool = False) -> None:
        self._plan.add(HandOver(self._path(key), source, self._real[key], self._call, is_cast))
        self._call.handed[key] = self._real[key]

    def _composite(self, key: str, real: Any, node: Any) -> Step | None:
        """Plan a sparse, quantized or wrapping tensor. All but a wrapper's insides are left to torch's copy_."""
        walk, name = self._walk, self._path(key)
        is_own_form = is_wrapper(real) and subclasses.can_flatten(real) and not walk.is_registered(node)
        if is_own_form and not is_distributed(real) and not (self._is_hooked(key) and type(node) is not Tensor):
            return wrappers.plan_wrapper(walk, real, node, name, IN_PLACE, self._call)
        walk.learn(real)
        if not walk.is_registered(node):
            reason = wrappers.difference(walk, real, node, []) if is_own_form else misfit(real, node)
            if reason is not None:
                self._plan.mismatch(name, reason)
                return None
            node = in_its_dtype(self._plan, real, node, name)
        if node is None or not walk.can_build(node, name):
            return None
        self._hand_over(key, None)
        return self._plan.add(LoadValue(None, node, "torch"))

    def _extra(self, key: str, node: Any) -> Step | None:
        """Plan an entry that is neither a parameter nor a buffer. Only the module's own code can take it back."""
        walk, name, own = self._walk, self._path(key), self._live[key]
        walk.learn(own)
        is_tensor = isinstance(own, torch.Tensor) and not key.endswith(EXTRA_STATE)
        described = describe(own) if is_tensor else None
        is_packed = type(own) is tuple and not key.endswith(EXTRA_STATE)  # a quantized layer's weight and bias
        if is_packed and (type(node) not in SEQUENCES or len(node) != len(own)):
            self._plan.mismatch(name, f"file has {summary(node)}, state has a tuple of {len(own)}")
            return None
        if described is not None and self._must_be_alike(key, node, described):
            source = self._plan.fit(name, node, *described, is_weight=True)
            step = None if source is None else self._beside(name, source, own)
        elif described is not None and type(node) is Tensor:
            step = self._beside(name, node, own)
        elif walk.can_build(node, None) and not any(self._plan.ignores(*leaf) for leaf in leaves(node, name)):
            step = walk.load(node, name, "torch" if is_tensor else None)
        else:
            faults = len(self._plan.findings)
            step = walk.visit(own, node, name, FOR_A_LOADER)
            step = step if len(self._plan.findings) == faults else None
        if step is not None:
            self._call.extras[key] = own
        return step

    def _must_be_alike(self, key: str, node: Any, described: Any) -> bool:
        """A loader may take a metric's state in any shape and dtype, but it would round a weight in silence."""
        dtype, shape = described
        if not self._is_hooked(key):
            return True
        return type(node) is Tensor and node.shape == shape != () and node.dtype.is_floating and dtype.is_floating

    def _beside(self, name: str, source: Tensor, own: Any) -> Step:
        if own.device.type in ("cpu", "meta") and not is_distributed(own):
            return self._plan.add(LoadValue(name, source, "torch"))
        return self._plan.add(NewArray(name, source, Beside(own, own.device)))

    def _is_in_doubt(self, strangers: list[str]) -> bool:
        """Tell whether the file differs in a way that the module's own code may settle."""
        if not self._code.prefixes or any(map(is_distributed, self._tensors.values())):
            return False
        differing = [key for key in strangers if has_tensors(self._saved[key])]
        for key, real in self._real.items():
            node = self._saved.get(key)
            if node is None or (type(node) is Tensor and not is_lazy(real) and node.shape != real.shape):
                differing += [] if node is None and self._is_old_batch_norm(key) else [key]
        return any(self._is_hooked(key) and not self._ignores(key) for key in differing)

    def _rehearse(self, strangers: list[str]) -> Rehearsal | None:
        """Try the hooks on a copy: first with shapes alone, and with values only if they cannot do without."""
        walk, keys = self._walk, [*(key for key in self._live if key in self._saved), *strangers]
        offered = {key: self._saved[key] for key in keys if not self._ignores(key)}
        offered = {key: node for key, node in offered.items() if walk.can_build(node, None)}
        own = {key: _meta_like(value) for key, value in self._live.items() if self._ignores(key)}
        shapes_alone: dict[str, Any] = {}
        for key, node in offered.items():
            with contextlib.suppress(Exception):  # a sparse or quantized tensor cannot be made of shapes
                shapes_alone[key] = walk.build_now(node, _meta_tensor)
        with contextlib.suppress(Exception):
            return rehearse(
                self._module, {**own, **shapes_alone}, self._call.metadata, self._is_strict, lambda prefix: False
            )
        own = {key: self._live[key] if self._is_hooked(key) else value for key, value in own.items()}
        with_values = walk.build_now({key: node for key, node in offered.items() if self._is_hooked(key)})
        entries = {**{key: ADAPTER.duplicate(value) for key, value in own.items()}, **shapes_alone, **with_values}
        try:
            return rehearse(self._module, entries, self._call.metadata, self._is_strict, self._is_hooked)
        except ReachedTheOriginal:
            return None
        except KeyError as error:  # a loader's way of saying that an entry is missing, which the plan will say too
            if not any(error.args == (key,) for key in self._live.keys() - self._saved.keys()):
                raise
            return None

    def _as_rehearsed(self, key: str, rehearsal: Rehearsal) -> bool:
        """Plan a parameter or buffer by what the hooks offered it. Return False if it is missing."""
        real, name = self._real[key], self._path(key)
        offer = rehearsal.offers.get(id(real))
        node = self._saved.get(key)
        is_as_it_stands = offer is None or (offer.origin == key and offer.wanted_shape in (None, _shape_of(real)))
        if key in self._saved and (is_as_it_stands or self._ignores(key) or type(node) is not Tensor):
            self._entry(key)
            return True
        if offer is None:
            return id(real) in rehearsal.forgiven
        origin = self._saved.get(offer.origin) if offer.origin else None
        origin = origin if type(origin) is Tensor else None
        if origin is not None or node is not None:
            self._plan.pairings.append(Pairing(name, real, origin or node))
        if self._ignores(key) or not self._fits(name, offer, real):
            self._leave(key)
            return True
        self._hand_over(key, origin if origin and origin.shape == _shape_of(real) else None, offer.dtype != real.dtype)
        self._restored.append(real)
        if node is not None:
            self._call.entries[key] = self._plan.add(LoadValue(None, node, "torch"))
        return True

    def _fits(self, name: str, offer: Offer, real: Any) -> bool:
        if offer.wanted_shape not in (None, offer.shape):
            self._plan.mismatch(name, f"file has {offer.shape}, state has {offer.wanted_shape}")
            return False
        if self._plan.is_barred(name):
            return False
        if offer.dtype == real.dtype or offer.dtype not in FROM_TORCH or real.dtype not in FROM_TORCH:
            return True
        return self._plan.allows_cast(name, FROM_TORCH[offer.dtype], FROM_TORCH[real.dtype])

    def _strangers(self, strangers: list[str], rehearsal: Rehearsal | None) -> list[str]:
        """Plan the keys that only the file has, and return those that the module's own code takes."""
        plan, taken = self._plan, []
        refused = set(rehearsal.refused if rehearsal else strangers)
        for key in strangers:
            node = self._saved[key]
            is_data = has_tensors(node) or key.endswith(EXTRA_STATE)  # a TorchScript file also has `training`
            is_offered = self._is_hooked(key) and not self._ignores(key) and self._walk.can_build(node, None)
            if is_offered and not (is_data and key in refused):
                self._call.entries[key] = plan.add(LoadValue(None, node, "torch"))
                taken += [key] if is_data else []
            elif is_data and self._ignores(key):
                plan.strays.update({node: self._path(key)} if type(node) is Tensor else {})
            elif is_data:
                plan.unexpected(self._path(self._file_keys[key]), node)
        for key in refused - self._saved.keys() - self._live.keys():  # a hook's new name for something
            plan.unexpected(self._path(key), None)
        for complaint in rehearsal.complaints if rehearsal else ():
            plan.mismatch(self._name, printable(complaint.strip(), 2000))
        return taken

    def _absent(self, keys: list[str], taken: list[str]) -> None:
        in_file = [real for key, real in self._real.items() if key in self._saved] if keys else []
        tied = {identity(each) for each in (*in_file, *self._restored) if each is not None} if keys else set()
        owners = {key.rpartition(".")[0] for key in taken}
        for key in keys:
            real = self._real.get(key)
            if real is None and key.rpartition(".")[0] in owners:  # its loader has found it under an older name
                continue
            self._leave(key)
            if (real is not None and identity(real) in tied) or self._is_old_batch_norm(key):
                continue
            if real is not None:
                self._plan.pairings.append(Pairing(self._path(key), real, None))
            self._plan.missing(self._path(key))

    def _is_old_batch_norm(self, key: str) -> bool:
        """Torch accepts a file without this counter unless the file says that it should have one."""
        owner, _, name = key.rpartition(".")
        return name == "num_batches_tracked" and self._versions.get(owner, {}).get("version") != 2


def _offloaded(parts: dict[str, Any]) -> set[int]:
    """Find the tensors that accelerate fetches from its own store before each forward pass."""
    found: set[int] = set()
    for part in parts.values():
        hook = vars(part).get("_hf_hook")
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
            found.update(id(each) for each in (*part.parameters(), *part.buffers()) if each.is_meta)
    return found


def _versions(walk: Walk, node: Any) -> list[tuple[str, dict[str, Any]]]:
    """List what a saved state_dict says of each submodule. It may not tell torch to replace the parameters."""
    metadata = getattr(node, "_metadata", None) if type(node) in BRANCHES else None
    entries = walk.build_now(metadata).items() if type(metadata) in MAPPINGS else ()
    return [
        (owner, {key: value for key, value in entry.items() if key != "assign_to_params_buffers"})
        for owner, entry in entries
        if type(owner) is str and isinstance(entry, dict)
    ]


def _shape_of(tensor: Any) -> tuple[int, ...] | None:
    return None if is_lazy(tensor) else tuple(tensor.shape)


def _meta_tensor(tensor: Tensor) -> Any:
    return torch.empty(tensor.shape, dtype=TO_TORCH.get(tensor.dtype, torch.uint8), device="meta")


def _meta_like(value: Any) -> Any:
    has_a_twin = isinstance(value, torch.Tensor) and is_ordinary(value)
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if has_a_twin else value
