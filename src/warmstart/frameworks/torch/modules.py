"""Plans a torch module.

Bytes go straight into its real parameters and buffers, unless code of its own would see them first. That code
gets tensors of its own, and so does every entry of its state_dict that is neither a parameter nor a buffer.
"""

from __future__ import annotations

from typing import Any

import torch

from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, has_tensors, is_pickled_module, join
from warmstart.errors import printable
from warmstart.frameworks.contracts import FOR_A_LOADER, IN_PLACE, Walk
from warmstart.frameworks.filling import Like
from warmstart.frameworks.plan.plan import Pairing
from warmstart.frameworks.plan.records import FillArray, HandOver, Keep, LoadValue, NewArray, Step
from warmstart.frameworks.pretrained import way_back
from warmstart.frameworks.torch import attributes, hooks, subclasses, wrappers
from warmstart.frameworks.torch.arrays import ADAPTER
from warmstart.frameworks.torch.composites import in_its_dtype, misfit
from warmstart.frameworks.torch.dry_run import HookDryRun, OfferedTensor
from warmstart.frameworks.torch.module_extras import plan_extra
from warmstart.frameworks.torch.module_loading import EXTRA_STATE, LoadModule
from warmstart.frameworks.torch.module_sides import Sides
from warmstart.frameworks.torch.module_trial import is_in_doubt, try_hooks
from warmstart.frameworks.torch.parallel import PARALLEL_WRAPPERS
from warmstart.frameworks.torch.tensors import FROM_TORCH, describe, identity, is_distributed, is_lazy, is_wrapper

_MOST_COMPLAINT_CHARACTERS = 2000
_NOT_IN_ANY_FILE = (
    "is a buffer on the meta device that no state_dict holds, so it would have no values. Give it its values before "
    'the restore, as by making it with device="cpu"'
)


def plan_module(walk: Walk, module: Any, node: Node, name: str | None) -> None:
    walk.plan.calls.append(_ModulePlanner(walk, _holder_of_the_loader(module), node, name).plan())


def _holder_of_the_loader(module: Any) -> Any:
    """Torch would call only the outermost load_state_dict, so a wrapper would hide the one that the model has."""
    inner = module
    while isinstance(inner, PARALLEL_WRAPPERS) or type(inner).__name__ == "OptimizedModule":
        inner = inner.module if isinstance(inner, PARALLEL_WRAPPERS) else inner._orig_mod
    return inner if hooks.has_own_loader(inner) and not hooks.has_own_loader(module) else module


class _ModulePlanner:
    def __init__(self, walk: Walk, module: Any, node: Node, name: str | None) -> None:
        self._walk, self._plan = walk, walk.plan
        self._sides = sides = Sides(walk, module, node, name)
        self._call = LoadModule(name, module, walk.plan.request.file_name, sides.metadata, sides.code.exists)
        self._call.was_on_meta = any(each.is_meta for each in sides.tensors.values())
        self._offloaded = _offloaded(sides.parts) if self._call.was_on_meta else set()
        self._is_pickled = is_pickled_module(node)
        self._restored: list[Any] = []

    def plan(self) -> LoadModule:
        walk, sides = self._walk, self._sides
        strangers = [key for key in sides.saved if key not in sides.live]
        strangers = [
            key for key in strangers if not attributes.is_plain_attribute(walk, sides.module, key, sides.saved)
        ]
        dry_run = try_hooks(walk, sides, strangers) if is_in_doubt(sides, strangers) else None
        absent = []
        for key in sides.live:
            if dry_run is not None and key in sides.real and sides.is_hooked(key):
                is_settled = self._as_in_the_dry_run(key, dry_run)
                if not is_settled:
                    absent.append(key)
            elif key in sides.saved:
                self._entry(key)
            else:
                absent.append(key)
        taken = self._strangers(strangers, dry_run)
        self._absent(absent, taken)
        if self._call.was_on_meta:
            self._what_no_file_holds()
        self._settle_call(is_upgrade=bool(taken))
        return self._call

    def _settle_call(self, *, is_upgrade: bool) -> None:
        """Decide whether and how the module's loader runs, now that every entry has been planned."""
        call, sides = self._call, self._sides
        call.is_upgrade = is_upgrade
        is_complete = not any(type(step) is Keep for step in call.entries.values())
        call.strict = sides.is_strict and is_complete and call.entries.keys() == sides.live.keys()
        has_work_for_hooks = call.needs_loader and bool(self._restored or is_upgrade)
        call.needs_loader = has_work_for_hooks or bool(call.handed or call.extras)
        restored = set(map(id, self._restored))  # a tied tensor may be left under one name and restored under another
        call.withheld = [tensor for tensor in call.withheld if id(tensor) not in restored]

    def _entry(self, key: str) -> None:
        """Plan an entry that both sides have under one name."""
        node, real = self._sides.saved[key], self._sides.real.get(key)
        if real is not None and type(node) is Tensor:
            self._plan.pairings.append(Pairing(self._sides.path(key), real, node))
        if self._sides.ignores(key):
            step = None
        elif (obstacle := self._obstacle(key)) is not None:
            self._plan.mismatch(self._sides.path(key), obstacle)
            step = None
        elif real is None:
            if (step := plan_extra(self._walk, self._sides, key, node)) is not None:
                self._call.extras[key] = self._sides.live[key]
        else:
            step = self._tensor(key, real, node)
        if step is None:
            self._leave(key)
        else:
            self._call.entries[key] = step
            self._restored.append(real)

    def _obstacle(self, key: str) -> str | None:
        real = self._sides.real.get(key)
        if id(real) in self._offloaded:
            return "is offloaded by accelerate, which would put its own copy back. Restore before you dispatch"
        if self._is_pickled and self._sides.is_hooked(key) and real is None:
            return "is pickled as the module held it, and this module loads another form. Save its state_dict"
        return None

    def _leave(self, key: str) -> None:
        """Offer the loader the entry that it has, because its code may count on every key being there."""
        if key not in self._sides.real:
            self._call.entries[key] = self._walk.keep(self._sides.live[key], FOR_A_LOADER)
            return
        self._call.entries[key] = Keep(self._sides.real[key])
        if self._sides.is_hooked(key):
            self._call.withheld.append(self._sides.real[key])

    def _tensor(self, key: str, real: Any, node: Node) -> Step | None:
        plan, name, is_hooked = self._plan, self._sides.path(key), self._sides.is_hooked(key)
        described = describe(real)
        if is_lazy(real):
            described = FROM_TORCH[real.dtype], getattr(node, "shape", ())
        if described is None:
            return self._composite(key, real, node)
        source = plan.fit(name, node, *described, is_weight=ADAPTER.is_weight(real))
        if source is None:
            return None
        if not is_hooked:
            return plan.add(FillArray(name, source, real))
        self._hand_over(key, source, source is not node)
        if is_distributed(real):
            return plan.add(NewArray(name, source, Like(ADAPTER, real)))
        return plan.add(LoadValue(None, source, "torch"))

    def _hand_over(self, key: str, source: Tensor | None, is_cast: bool = False) -> None:
        self._plan.add(HandOver(self._sides.path(key), source, self._sides.real[key], is_cast))
        self._call.handed[key] = self._sides.real[key]

    def _composite(self, key: str, real: Any, node: Node) -> Step | None:
        """Plan a sparse, quantized or wrapping tensor. All but a wrapper's insides are left to torch's copy_."""
        walk, name = self._walk, self._sides.path(key)
        is_own_form = is_wrapper(real) and subclasses.can_flatten(real) and not walk.is_registered(node)
        if is_own_form and not is_distributed(real) and not (self._sides.is_hooked(key) and type(node) is not Tensor):
            return wrappers.plan_wrapper(walk, real, node, name, IN_PLACE)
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

    def _as_in_the_dry_run(self, key: str, dry_run: HookDryRun) -> bool:
        """Plan a parameter or buffer by what the hooks offered it. Return False if it is missing."""
        real, name = self._sides.real[key], self._sides.path(key)
        offer = dry_run.offers.get(id(real))
        node = self._sides.saved.get(key)
        is_as_it_stands = offer is None or (offer.origin == key and offer.wanted_shape in (None, _shape_of(real)))
        if key in self._sides.saved and (is_as_it_stands or self._sides.ignores(key) or type(node) is not Tensor):
            self._entry(key)
            return True
        if offer is None:
            return id(real) in dry_run.forgiven
        origin = self._sides.saved.get(offer.origin) if offer.origin else None
        origin = origin if type(origin) is Tensor else None
        if type(saved := origin or node) is Tensor:
            self._plan.pairings.append(Pairing(name, real, saved))
        if self._sides.ignores(key) or not self._fits(name, offer, real):
            self._leave(key)
            return True
        source = origin if origin and origin.shape == _shape_of(real) else None
        self._hand_over(key, source, is_cast=offer.dtype != real.dtype)
        self._restored.append(real)
        if node is not None:
            self._call.entries[key] = self._plan.add(LoadValue(None, node, "torch"))
        return True

    def _fits(self, name: str, offer: OfferedTensor, real: Any) -> bool:
        if offer.wanted_shape not in (None, offer.shape):
            self._plan.mismatch(name, f"file has {offer.shape}, state has {offer.wanted_shape}")
            return False
        if self._plan.is_barred(name):
            return False
        if offer.dtype == real.dtype or offer.dtype not in FROM_TORCH or real.dtype not in FROM_TORCH:
            return True
        return self._plan.allows_cast(name, FROM_TORCH[offer.dtype], FROM_TORCH[real.dtype])

    def _strangers(self, strangers: list[str], dry_run: HookDryRun | None) -> list[str]:
        """Plan the keys that only the file has, and return those that the module's own code takes."""
        plan, taken = self._plan, []
        refused = set(dry_run.refused if dry_run else strangers)
        for key in strangers:
            node = self._sides.saved[key]
            is_data = has_tensors(node) or key.endswith(EXTRA_STATE)  # a TorchScript file also has `training`
            is_offered = (
                self._sides.is_hooked(key) and not self._sides.ignores(key) and self._walk.can_build(node, None)
            )
            if is_offered and not (is_data and key in refused):
                self._call.entries[key] = plan.add(LoadValue(None, node, "torch"))
                if is_data:
                    taken.append(key)
            elif is_data and self._sides.ignores(key):
                if type(node) is Tensor:
                    plan.strays[node] = self._sides.path(key)
            elif is_data:
                plan.unexpected(self._sides.path(self._sides.file_keys.get(key, key)), node)
        for key in refused - self._sides.saved.keys() - self._sides.live.keys():  # a hook's new name for something
            plan.unexpected(self._sides.path(key), None)
        for complaint in dry_run.complaints if dry_run else ():
            plan.mismatch(self._sides.name, printable(complaint.strip(), _MOST_COMPLAINT_CHARACTERS))
        return taken

    def _absent(self, keys: list[str], taken: list[str]) -> None:
        """Plan the keys that only the module has. One that is tied to a tensor in the file is not missing."""
        if not keys:
            return
        in_file = [real for key, real in self._sides.real.items() if key in self._sides.saved]
        tied = {identity(each) for each in (*in_file, *self._restored) if each is not None}
        owners = {key.rpartition(".")[0] for key in taken}
        for key in keys:
            real = self._sides.real.get(key)
            if real is None and key.rpartition(".")[0] in owners:  # its loader has found it under an older name
                continue
            self._leave(key)
            if (real is not None and identity(real) in tied) or self._sides.is_old_batch_norm(key):
                continue
            if self._needs_no_entry(key, real):
                continue
            if real is not None:
                self._plan.pairings.append(Pairing(self._sides.path(key), real, None))
            self._plan.missing(self._sides.path(key))

    def _needs_no_entry(self, key: str, real: Any) -> bool:
        if real is None or not real.is_meta:
            return key in self._sides.unstored or key in self._sides.frozen
        return key in self._sides.unstored and self._is_made(key, real)

    def _what_no_file_holds(self) -> None:
        """Plan the tensors on meta that are outside the state_dict, such as a rotary embedding's frequencies."""
        seen_to = {*map(id, self._sides.real.values()), *self._offloaded}
        for owner, part in self._sides.parts.items():
            for key, value in (*part._buffers.items(), *vars(part).items()):
                if not (isinstance(value, torch.Tensor) and value.is_meta) or id(value) in seen_to:
                    continue
                name = join(owner or None, key)
                if not self._sides.ignores(name) and not self._is_made(name, value) and key in part._buffers:
                    self._plan.mismatch(self._sides.path(name), _NOT_IN_ANY_FILE)

    def _is_made(self, key: str, tensor: Any) -> bool:
        sides, twins = self._sides, self._plan.request.twins
        value = way_back.made_by_its_class(sides.parts, key, twins, is_unstored=key in sides.unstored)
        if value is None or value.shape != tensor.shape or is_distributed(tensor):
            return False
        self._call.made.append((tensor, value))
        return True


def _offloaded(parts: dict[str, Any]) -> set[int]:
    """Find the tensors that accelerate fetches from its own store before each forward pass."""
    found: set[int] = set()
    for part in parts.values():
        hook = vars(part).get("_hf_hook")
        if any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook])):
            found.update(id(each) for each in (*part.parameters(), *part.buffers()) if each.is_meta)
    return found


def _shape_of(tensor: Any) -> tuple[int, ...] | None:
    return None if is_lazy(tensor) else tuple(tensor.shape)
