"""Plans the state and the options of one optimizer whose parameters have been paired with a file's."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from warmstart.core.dtype import DType
from warmstart.core.fields import SavedOptimizer, beside_the_state
from warmstart.core.tensor import Tensor, view_key
from warmstart.core.tree import Node, Opaque, is_mapping, join, map_tensors, tensors_in
from warmstart.core.values import is_object, is_subclass
from warmstart.errors import listing
from warmstart.frameworks.contracts import FOR_A_LOADER, IN_PLACE, Walk
from warmstart.frameworks.plan.findings import Difference, Finding, summary
from warmstart.frameworks.plan.records import Entries, FillArray, Keep, LoadValue, NewArray, Step
from warmstart.frameworks.torch import kinds, optimizer_kinds, zero
from warmstart.frameworks.torch.arrays import ADAPTER
from warmstart.frameworks.torch.optimizer_loading import LoadOptimizer
from warmstart.frameworks.torch.optimizer_matching import LiveGroup, LiveParameter, Match
from warmstart.frameworks.torch.placing import Beside
from warmstart.frameworks.torch.tensors import FROM_TORCH, identity
from warmstart.transforms.casting import can_cast
from warmstart.transforms.counters import is_optimizer_counter

_HOST = torch.device("cpu")
_MEMBERSHIP = ("params", "param_names")


class StatePlanner:
    def __init__(self, walk: Walk, optimizer: Any, node: SavedOptimizer, name: str | None) -> None:
        self._walk, self._plan, self._optimizer, self._node, self._name = walk, walk.plan, optimizer, node, name
        self._is_standard = kinds.is_standard_optimizer(optimizer)
        # With a loader of its own, what it holds may be in another form than what its state_dict gives.
        self._own = None if self._is_standard else optimizer.state_dict()
        self._scope = IN_PLACE if self._is_standard else FOR_A_LOADER
        self._faults = {finding.name: finding for finding in walk.plan.findings}
        self._arrays: dict[object, Step] = {}
        self._in_use = {identity(each) for group in optimizer.param_groups for each in group["params"]}

    def call(self, match: Match) -> LoadOptimizer:
        node, states = self._node, {}
        for group in match.groups:
            saved_options = {} if group.saved is None else node["param_groups"][group.saved]
            counts_on_device = any(saved_options.get(option) is True for option in ("fused", "capturable"))
            for parameter in group.parameters:
                if not zero.is_kept_here(self._optimizer, parameter.live):
                    continue
                step = self._state(parameter, counts_on_device)
                states[parameter.live] = step or self._walk.keep(self._live_state(parameter), self._scope)
        options = [self._options(at, group, len(match.groups)) for at, group in enumerate(match.groups)]
        misfits = {group.saved for group in match.groups if group.misfit}
        explained = {key for at, group in enumerate(node["param_groups"]) if at in misfits for key in group["params"]}
        for key, weight in match.gone.items():
            if key not in explained:
                self._note_gone(key, weight)
        keys = {key for group in node["param_groups"] for key in group["params"]}
        other_state = {key: item for key, item in node["state"].items() if key not in keys}
        return LoadOptimizer(
            self._optimizer,
            states,
            options,
            other_state=self._entries(other_state, getattr(self._optimizer, "state", {}), self._path("state")),
            beside=self._entries(beside_the_state(node), self._own or {}, self._name),
        )

    def _path(self, *keys: Any) -> str:
        path = self._name
        for key in keys:
            path = join(path, key)
        assert path is not None
        return path

    def _live_state(self, parameter: LiveParameter) -> Any:
        if self._own is None:
            return self._optimizer.state.get(parameter.live, {})
        return self._own["state"].get(self._own_keys[parameter.position], {})

    @cached_property
    def _own_keys(self) -> list[Any]:
        assert self._own is not None
        return [key for group in self._own["param_groups"] for key in group["params"]]

    def _is_excused(self, parameter: LiveParameter) -> bool:
        """Ignoring a parameter is also leave to do without its state."""
        pairing = parameter.pairing
        return pairing is not None and self._plan.ignores(pairing.name, pairing.saved)

    def _note_gone(self, key: Any, weight: Tensor | None) -> None:
        plan, weight_name = self._plan, self._plan.strays.get(weight) if weight else None
        if not (plan.ignores(weight_name, weight) or (type(key) is str and plan.ignores(key))):
            clause = "which this optimizer does not train"
            name = self._path("state", weight_name or key)
            plan.note(Finding(name, Difference.UNEXPECTED, clause=clause, is_echo=weight is not None))

    def _state(self, parameter: LiveParameter, counts_on_device: bool) -> Step | None:
        """Plan one parameter's state, or return None if it keeps what it has."""
        plan, name, pairing = self._plan, self._path("state", parameter.label), parameter.pairing
        if plan.ignores(name) or (parameter.key is not None and plan.ignores(self._path("state", parameter.key))):
            return None
        if parameter.key is None:
            if not self._is_excused(parameter):
                plan.note(Finding(name, Difference.MISSING, is_echo=parameter.is_new))
            return None
        saved = self._node["state"].get(parameter.key, {})
        if pairing is not None and pairing.name in self._faults:
            if saved:
                plan.note(Finding(name, Difference.MISMATCHED, "its parameter does not fit", is_echo=True))
            return None
        if self._is_excused(parameter) and not self._is_as_saved(parameter):
            return None
        if not is_mapping(saved):
            plan.mismatch(name, f"file has {summary(saved)}, not a parameter's state")
            return None
        live = self._live_state(parameter)
        wanted = {key: item for key, item in saved.items() if not plan.ignores(join(name, key))}
        misfits = [not self._fits(parameter, key, item, live, join(name, key)) for key, item in wanted.items()]
        if any(misfits):
            return None
        if kinds.torch_class(self._optimizer) and wanted and (lost := saved.keys() - wanted.keys() - live.keys()):
            plan.mismatch(name, f"cannot do without its {listing(sorted(lost))}. Ignore all of its state, or none")
            return None
        steps: dict[Any, Step] = {}
        for key, item in saved.items():
            if key in wanted:
                steps[key] = self._entry(parameter, key, item, live, join(name, key), counts_on_device)
            elif key in live:
                steps[key] = self._walk.keep(live[key], self._scope)
        return Entries(steps)

    def _is_as_saved(self, parameter: LiveParameter) -> bool:
        weight = parameter.weight
        if weight is None or weight.shape != parameter.shape:
            return False
        return self._plan.request.cast or weight.dtype == FROM_TORCH.get(parameter.live.dtype)

    def _fits(self, parameter: LiveParameter, key: Any, item: Node, live: Any, name: str) -> bool:
        shape = optimizer_kinds.expected_shape(self._optimizer, parameter.shape, key, live.get(key))
        for tensor in tensors_in(item) if type(item) in (Tensor, list) else ():
            if shape is not None and tensor.shape != shape:
                self._plan.mismatch(name, f"file has {tensor.shape}, its parameter needs {shape}")
                return False
            if not ADAPTER.accepts(tensor.dtype) and not self._stays_numpy(tensor):
                self._plan.mismatch(name, f"file has {tensor.dtype}, which torch does not have")
                return False
        self._walk.learn(live.get(key))
        return self._walk.can_stand_for(live.get(key), item) or self._walk.can_build(item, name)

    def _stays_numpy(self, tensor: Tensor) -> bool:
        """A live optimizer that we saved had a NumPy array here. In other files, one stands for a tensor."""
        return tensor.traits.framework in ("numpy", "bytes") and bool(getattr(self._node, "kind", ""))

    def _entry(
        self, parameter: LiveParameter, key: Any, item: Node, live: Any, name: str, counts_on_device: bool
    ) -> Step:
        if not self._walk.can_build(item, None):
            return self._walk.visit(live[key], item, name, FOR_A_LOADER)
        if self._plan.request.cast and not is_subclass(item):
            item = map_tensors(item, lambda tensor: self._cast(parameter, key, tensor, live.get(key)))
        placed: dict[Tensor, Step] = {}
        # A projector's matrix is a strided view, and products with it round otherwise once it is contiguous.
        keeps_layout = type(item) is Opaque and is_object(item) and parameter.live.device == _HOST
        for tensor in tensors_in(item):
            if not (keeps_layout or self._stays_numpy(tensor)):
                is_counter = not tensor.shape and tensor.traits.device == "cpu" and not counts_on_device
                device = _HOST if is_counter else parameter.live.device
                blank = Beside(None if type(item) is Opaque else parameter.live, device)
                placed[tensor] = self._array(name, tensor, blank, live.get(key) if tensor is item else None)
        return self._plan.add(LoadValue(name, item, placed=placed))

    def _cast(self, parameter: LiveParameter, key: Any, tensor: Tensor, live: Any) -> Tensor:
        """A moment follows its parameter to a new dtype, unless the optimizer keeps it in one of its own."""
        if is_optimizer_counter(key, tensor) or key in getattr(self._optimizer, "non_castable_tensor_keys", ()):
            return tensor
        weight = parameter.weight
        has_own_loader = type(self._optimizer).load_state_dict is not torch.optim.Optimizer.load_state_dict
        dtype: DType | None = FROM_TORCH.get(parameter.live.dtype)
        if isinstance(live, torch.Tensor):
            dtype = FROM_TORCH.get(live.dtype)
        elif weight is not None and tensor.dtype != weight.dtype:
            return tensor
        elif weight is None and has_own_loader and not kinds.torch_class(self._optimizer):
            return tensor  # nothing shows that it ever had its parameter's dtype
        if dtype is None or dtype == tensor.dtype or not can_cast(tensor.dtype, dtype):
            return tensor
        return self._plan.cast(tensor, dtype)

    def _array(self, name: str, source: Tensor, blank: Beside, live: Any) -> Step:
        """Plan one tensor, in the optimizer's own if that is safe. What was one tensor when saved is one again."""
        key = (view_key(source), blank.device)
        if key not in self._arrays:
            if self._is_reusable(name, source, blank.device, live):
                self._in_use.add(identity(live))
                self._arrays[key] = self._plan.add(FillArray(name, source, live))
            else:
                self._arrays[key] = self._plan.add(NewArray(name, source, blank))
        return self._arrays[key]

    def _is_reusable(self, name: str, source: Tensor, device: Any, live: Any) -> bool:
        if not (self._is_standard and isinstance(live, torch.Tensor)) or name in self._plan.barred:
            return False
        is_alike = live.device == device and ADAPTER.describe(live) == (source.dtype, source.shape)
        return is_alike and identity(live) not in self._in_use

    def _options(self, at: int, group: LiveGroup, count: int) -> Step:
        """Plan a group's options. One that is new or regrouped keeps those that the code gave it."""
        plan, name, live = self._plan, self._path("param_groups", at), self._optimizer.param_groups[at]
        saved_count = len(self._node["param_groups"])
        if group.saved is None:
            excused = [
                self._is_excused(each) or plan.ignores(self._path("state", each.label)) for each in group.parameters
            ]
            if not all(excused):
                detail = f"file has {saved_count} groups, state has {count}" if saved_count != count else ""
                is_echo = all(each.is_new for each in group.parameters)
                plan.note(Finding(name, Difference.MISSING, detail, is_echo=is_echo))
            return Entries({})
        saved = {key: item for key, item in self._node["param_groups"][group.saved].items() if key not in _MEMBERSHIP}
        if group.misfit:
            plan.mismatch(name, group.misfit)
            return Entries({})
        if not group.is_regrouped:
            return self._entries(saved, live, name)
        plan.mismatch(name, "is grouped otherwise in the file. Its parameters' state fits, but its options may not")
        # Some optimizers count their steps in the group, and the moments are of no use without that.
        counters = {key: item for key, item in saved.items() if key not in live and self._walk.can_build(item, None)}
        return plan.add(LoadValue(None, counters))

    def _entries(self, saved: dict[Any, Node], live: Any, path: str | None) -> Step:
        steps: dict[Any, Step] = {}
        for key, item in saved.items():
            name, own = join(path, key), live.get(key)
            self._walk.learn(own)
            if self._plan.ignores(name):
                step: Step | None = Keep(own) if key in live else None
            elif type(item) is Tensor and isinstance(own, torch.Tensor):
                step = self._array(name, item, Beside(None, own.device), None)
            elif key in live and (self._own is not None or not self._walk.can_build(item, None)):
                step = self._walk.visit(own, item, name, FOR_A_LOADER)
            else:
                step = self._walk.load(item, name)
            if step is not None:
                steps[key] = step
        return Entries(steps)
