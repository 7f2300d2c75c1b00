"""A live module's entries beside a file's, spelled alike whatever wrappers either side has."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from warmstart.core.tree import BRANCHES, Node, is_mapping, join
from warmstart.frameworks.contracts import Walk
from warmstart.frameworks.plan.matching import flatten, respelling
from warmstart.frameworks.pretrained import way_back
from warmstart.frameworks.torch import hooks
from warmstart.frameworks.torch.tensors import identity


class Sides:
    """Keys are spelled as the live module spells them."""

    def __init__(self, walk: Walk, module: Any, node: Node, name: str | None) -> None:
        self._plan, self.module, self.name = walk.plan, module, name
        keeps_vars = getattr(module.state_dict, "__func__", None) is torch.nn.Module.state_dict
        self.live: dict[str, Any] = module.state_dict(keep_vars=True) if keeps_vars else module.state_dict()
        self.parts: dict[str, Any] = dict(module.named_modules(remove_duplicate=False))
        self.tensors = hooks.tensors_of(self.parts.values())
        # The entries that are parameters or buffers, as those themselves.
        self.real = {key: real for key, value in self.live.items() if (real := self._real_one(value)) is not None}

        saved = flatten(node, self.live.keys())
        respell = respelling(self.live.keys(), saved.keys())
        self.file_keys = {respell(key): key for key in saved}
        respelled = {key: saved[file_key] for key, file_key in self.file_keys.items()}
        fitted = way_back.fitted(module, self.live, respelled, walk.plan.request)
        self.saved, self.unstored, self.frozen = fitted.saved, fitted.unstored, fitted.frozen
        self._versions = {_respell_owner(owner, respell): entry for owner, entry in _versions(walk, node).items()}
        self.metadata = {**getattr(self.live, "_metadata", {}), **self._versions}

        self.code = hooks.own_code(module, self.parts)
        self.is_strict = walk.plan.request.strict and hooks.has_own_loader(module)

    def _real_one(self, value: Any) -> Any:
        """Find the parameter or buffer that an entry is, or is a detached twin of."""
        if id(value) in self.tensors or not isinstance(value, torch.Tensor):
            return self.tensors.get(id(value))
        return self._by_identity.get(identity(value))

    @cached_property
    def _by_identity(self) -> dict[object, Any]:
        return {identity(each): each for each in self.tensors.values()}

    def path(self, key: str) -> str:
        return join(self.name, key)

    def is_hooked(self, key: str) -> bool:
        return key.startswith(self.code.prefixes)

    def ignores(self, key: str) -> bool:
        plan = self._plan
        if not plan.ignores_any:
            return False
        in_the_file = self.path(self.file_keys.get(key, key))
        return plan.ignores(self.path(key), self.saved.get(key)) or plan.ignores(in_the_file)

    def is_old_batch_norm(self, key: str) -> bool:
        """Torch accepts a file without this counter unless the file says that it should have one."""
        owner, _, name = key.rpartition(".")
        return name == "num_batches_tracked" and self._versions.get(owner, {}).get("version") != 2


def _respell_owner(owner: str, respell: Callable[[str], str]) -> str:
    """Only the names of entries can be respelled, so give the submodule a made-up entry and take that off again."""
    return respell(join(owner or None, "x"))[: -len(".x")]


def _versions(walk: Walk, node: Node) -> dict[str, dict[str, Any]]:
    """List what a saved state_dict says of each submodule. It may not tell torch to replace the parameters."""
    metadata = getattr(node, "_metadata", None) if type(node) in BRANCHES else None
    entries = walk.build_now(metadata).items() if is_mapping(metadata) else ()
    return {
        owner: {key: value for key, value in entry.items() if key != "assign_to_params_buffers"}
        for owner, entry in entries
        if type(owner) is str and isinstance(entry, dict)
    }
