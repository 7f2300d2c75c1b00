"""Pairs a live optimizer's parameters and groups with a file's: by name where it has names, or else by position."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from warmstart.core.fields import SavedOptimizer
from warmstart.core.tensor import Shape, Tensor
from warmstart.core.tree import is_sequence, tensors_in
from warmstart.frameworks.plan.plan import Pairing, Plan
from warmstart.frameworks.torch.tensors import identity

Key = int | str  # how a saved optimizer refers to a parameter
_MOST_GROUPS_BY_SHAPE = 64


@dataclass(slots=True, eq=False)
class LiveParameter:
    live: Any
    position: int
    pairing: Pairing | None  # its place in the state, if it has one
    key: Key | None = None

    @property
    def is_new(self) -> bool:
        return self.pairing is not None and self.pairing.saved is None

    @property
    def weight(self) -> Tensor | None:
        """The file's tensor for it."""
        return None if self.pairing is None else self.pairing.saved

    @property
    def label(self) -> Key:
        if self.pairing is not None:
            return self.pairing.name
        return self.position if self.key is None else self.key

    @property
    def shape(self) -> Shape | None:
        if not torch.nn.parameter.is_lazy(self.live):
            return tuple(self.live.shape)
        return None if self.weight is None else self.weight.shape


@dataclass(slots=True, eq=False)
class LiveGroup:
    parameters: list[LiveParameter]
    saved: int | None = None  # the file's group that most of its parameters were in
    is_regrouped: bool = False  # that group was split, or has been joined by parameters of another
    misfit: str = ""  # why positions could not pair it with that group


@dataclass(slots=True)
class Match:
    groups: list[LiveGroup]
    gone: dict[Key, Tensor | None] = field(default_factory=dict)  # keys that are left, with their weights if known
    is_in_doubt: bool = False  # positions decided, and the model's order has changed since


class Model:
    """What the rest of the restore has found out about the parameters."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.pairings: dict[object, list[Pairing]] = {}
        for pairing in plan.pairings:
            if isinstance(pairing.live, torch.Tensor):
                self.pairings.setdefault(identity(pairing.live), []).append(pairing)
        self.strays = {spelling: tensor for tensor in plan.strays for spelling in spellings(tensor)}

    @cached_property
    def file_order(self) -> dict[Tensor, int]:
        return {tensor: at for at, tensor in enumerate(tensors_in(self._plan.request.tree))}

    @cached_property
    def live_order(self) -> dict[int, int]:
        return {id(pairing): at for at, pairing in enumerate(self._plan.pairings)}

    def was_reordered(self, pairings: list[Pairing]) -> bool:
        """Tell whether an optimizer has followed its model in putting parameters of one shape in another order."""
        in_live_order = sorted(pairings, key=lambda pairing: self.live_order[id(pairing)])
        return not self._are_in_file_order(pairings) and not self._are_in_file_order(in_live_order)

    def _are_in_file_order(self, pairings: list[Pairing]) -> bool:
        latest: dict[Shape, int] = {}
        for saved in (pairing.saved for pairing in pairings if pairing.saved is not None):
            at = self.file_order.get(saved, 0)
            if latest.get(saved.shape, at) > at:
                return False
            latest[saved.shape] = at
        return True


def spellings(tensor: Tensor) -> tuple[str, str]:
    return tensor.name.partition(".")[2], tensor.name  # torch.distributed.checkpoint leaves out the model's own key


def distinct_keys(group: dict[Any, Any]) -> list[Key]:
    return list(dict.fromkeys(group["params"]))


class Matcher:
    def __init__(self, optimizer: Any, node: SavedOptimizer, model: Model) -> None:
        self._model, self._states = model, node["state"]
        self._saved: list[list[Key]] = [distinct_keys(group) for group in node["param_groups"]]
        self._group_of = {key: at for at, keys in enumerate(self._saved) for key in keys}
        self._unclaimed = dict.fromkeys(self._group_of)
        self._aliases: dict[str | None, Key] = {
            name: key
            for group in node["param_groups"]
            if is_sequence(group.get("param_names"))
            for name, key in zip(group["param_names"], group["params"])
            if type(name) is str
        }
        is_in_the_state = any(
            identity(each) in model.pairings for group in optimizer.param_groups for each in group["params"]
        )
        self._has_names = is_in_the_state and any(key in model.strays for key in self._group_of)
        self._placed: list[Pairing] = []  # the parameters that positions have paired
        self._count = 0
        self._result = Match([self._by_name(group) for group in optimizer.param_groups])

    def _by_name(self, group: dict[str, Any]) -> LiveGroup:
        parameters: dict[int, LiveParameter] = {}
        for live, own_name in zip(group["params"], group.get("param_names") or [None] * len(group["params"])):
            self._count += 1
            if id(live) in parameters:  # torch lets a group list a tied weight twice
                continue
            pairings = self._model.pairings.get(identity(live), [])
            in_file = [pairing for pairing in pairings if pairing.saved is not None]
            parameter = LiveParameter(live, self._count - 1, next(iter(in_file or pairings), None))
            for pairing in in_file:
                assert pairing.saved is not None
                for key in spellings(pairing.saved):
                    if key in self._unclaimed:
                        parameter.pairing, parameter.key, self._has_names = pairing, key, True
            if parameter.key is None and self._aliases.get(own_name) in self._unclaimed:
                parameter.key = self._aliases[own_name]
            if parameter.key is not None:
                del self._unclaimed[parameter.key]
            parameters[id(live)] = parameter
        return LiveGroup(list(parameters.values()))

    def match(self) -> Match:
        groups = self._result.groups
        self._pair_groups_by_name()
        self._pair_other_groups()
        for group in groups:
            if group.saved is not None and not group.is_regrouped:
                self._by_position(group, self._saved[group.saved])
        self._result.is_in_doubt = self._model.was_reordered(self._placed)
        for key in self._unclaimed:
            self._result.gone.setdefault(key, self._model.strays.get(key) if type(key) is str else None)
        return self._result

    def _pair_groups_by_name(self) -> None:
        groups = self._result.groups
        homes = [
            Counter(self._group_of[each.key] for each in group.parameters if each.key is not None) for group in groups
        ]
        takers = Counter(saved for home in homes for saved in home)
        for group, home in zip(groups, homes):
            if home:
                group.saved = home.most_common(1)[0][0]
                group.is_regrouped = len(home) > 1 or takers[group.saved] > 1

    def _open_parameters(self, group: LiveGroup) -> list[LiveParameter]:
        """Positions decide only where names cannot: in a file with names, a stranger is another parameter."""
        unpaired = [each for each in group.parameters if each.key is None]
        return [each for each in unpaired if each.pairing is None] if self._has_names else unpaired

    def _open_keys(self, keys: list[Key]) -> list[Key]:
        return [key for key in keys if key in self._unclaimed and not (self._has_names and type(key) is str)]

    def _pair_other_groups(self) -> None:
        """Pair the groups that no name has paired: in order if their numbers agree, or else by their shapes."""
        live = [
            group
            for group in self._result.groups
            if group.saved is None and len(self._open_parameters(group)) == len(group.parameters)
        ]
        saved = [at for at, keys in enumerate(self._saved) if len(self._open_keys(keys)) == len(keys)]
        if len(live) != len(saved):
            live = [group for group in live if not all(each.is_new for each in group.parameters)]
        if len(live) == len(saved):
            for group, at in zip(live, saved):
                group.saved = at
        elif max(len(live), len(saved)) <= _MOST_GROUPS_BY_SHAPE:
            fitting = [(group, at) for group in live for at in saved if self._shapes_fit(group, self._saved[at])]
            counts = Counter(side for pair in fitting for side in pair)
            for group, at in fitting:
                if counts[group] == counts[at] == 1:
                    group.saved = at

    def _shapes_of(self, key: Key) -> set[Shape]:
        return {tensor.shape for tensor in tensors_in(self._states.get(key))}

    def _shapes_fit(self, group: LiveGroup, keys: list[Key]) -> bool:
        if len(group.parameters) != len(keys):
            return False
        saved = map(self._shapes_of, keys)
        return all(not shapes or each.shape in shapes for each, shapes in zip(group.parameters, saved))

    def _by_position(self, group: LiveGroup, saved_keys: list[Key]) -> None:
        parameters, keys = self._open_parameters(group), self._open_keys(saved_keys)
        old = [each for each in parameters if not each.is_new]
        if not old and (not keys or self._has_names):
            return
        lineup: list[LiveParameter | Tensor] = list(old) if len(old) == len(keys) else self._with_removed(old, keys)
        if len(lineup) != len(keys):
            group.misfit = f"file has {len(saved_keys)} parameters, state has {len(group.parameters)}"
            return
        for each, key in zip(lineup, keys):
            if isinstance(each, LiveParameter):
                each.key = key
                del self._unclaimed[key]
            else:
                self._result.gone[key] = each
        self._placed += [each.pairing for each in old if each.pairing is not None]

    def _with_removed(self, parameters: list[LiveParameter], keys: list[Key]) -> list[LiveParameter | Tensor]:
        """Put the weights that only the file has back among a group's parameters, in the file's order."""
        order = self._model.file_order
        places = [None if each.weight is None else order.get(each.weight) for each in parameters]
        known = [place for place in places if place is not None]
        if len(known) != len(places) or known != sorted(known):  # the group does not follow the model
            return list(parameters)
        shapes = set().union(*map(self._shapes_of, keys))
        removed = [each for each in set(self._model.strays.values()) if each.shape in shapes and each.dtype.is_floating]
        lineup: dict[int, LiveParameter | Tensor] = {order[tensor]: tensor for tensor in removed}
        lineup.update(zip(known, parameters))
        return [lineup[place] for place in sorted(lineup)]
