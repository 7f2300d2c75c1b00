"""The options that `load` and `convert` share, applied in one order for both."""

from __future__ import annotations

from dataclasses import dataclass

from warmstart.core.fields import optimizers_in, rekey_optimizer
from warmstart.core.patterns import Globs, Patterns
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, name_tensors, tensors_in, unused_name
from warmstart.errors import listing, warn
from warmstart.transforms import casting, selection, unwrapping
from warmstart.transforms.renaming import Rename, idle_keys, renamed


@dataclass(frozen=True, slots=True)
class Transform:
    """First `at`, then `select` and `exclude` on the names under it, then `rename`, then `dtype`."""

    at: str | None = None
    select: Globs | None = None
    exclude: Globs | None = None
    rename: Rename | None = None
    dtype: object = None
    drops_wrappers: bool = False  # from the names of the branch `at`, after `rename`
    warns_if_idle: bool = False  # of a pattern in `exclude`, or a key in `rename`, that no name fits

    @property
    def narrows(self) -> bool:
        return bool(self.at) or self.select is not None or self.exclude is not None

    def apply(self, tree: Node, tensors: dict[str, Tensor], file_name: str) -> tuple[Node, dict[str, Tensor]]:
        """Return a tree that stands alone, and its tensors by their new names."""
        if self == Transform(warns_if_idle=self.warns_if_idle):
            return tree, tensors
        verdicts = unwrapping.verdicts_in(tree) if self.drops_wrappers else {}
        if self.at:
            tree = selection.branch(tree, self.at, file_name)
            _name_anew(tree)
        if self.select is not None:
            tree = selection.select(tree, Patterns(self.select), file_name)
        if self.exclude is not None:
            patterns = Patterns(self.exclude)
            if self.warns_if_idle:
                _warn_if_idle("exclude", selection.idle_patterns(tree, patterns), file_name)
            tree = selection.exclude(tree, patterns, file_name)
        if self.rename is not None:
            if self.warns_if_idle and not callable(self.rename):
                _warn_if_idle("rename", idle_keys(tree, self.rename), file_name)
            tree = renamed(tree, self.rename)
        if self.drops_wrappers and self.at:
            tree = unwrapping.unwrapped(tree, self.at, verdicts, file_name)
        if self.dtype is not None:
            tree = casting.cast_tree(tree, casting.floating_dtype(self.dtype))
        return tree, _name_anew(tree)


def _warn_if_idle(option: str, idle: list[str], file_name: str) -> None:
    if idle:
        warn(
            f"{option} finds no {listing(map(repr, idle))} in {file_name}. It takes whole names, or the branches that "
            "they start with, as they are under `at`."
        )


def _name_anew(tree: Node) -> dict[str, Tensor]:
    """Name the tensors by their places, and have each optimizer call its parameters by those names."""
    before = [(tensor.name, tensor) for tensor in tensors_in(tree)]
    tensors = name_tensors(tree)
    new_names = {old: tensor.name for old, tensor in before if old != tensor.name}
    optimizers = list(optimizers_in(tree)) if new_names else []
    for node in optimizers:
        keys = [key for group in node["param_groups"] for key in group["params"]]
        new_keys = {key: new_names[key] for key in keys if key in new_names}
        taken = set(new_keys.values())
        for key in keys:
            if key in taken and key not in new_keys:  # its parameter is gone, and another has its name now
                new_keys[key] = unused_name(key, taken)
        rekey_optimizer(node, new_keys)
    return name_tensors(tree) if optimizers else tensors
