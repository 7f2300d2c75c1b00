"""The options that `load` and `convert` share, applied in one order for both."""

from __future__ import annotations

from dataclasses import dataclass

from warmstart.core.fields import optimizers_in, rekey_optimizer
from warmstart.core.patterns import Globs, Patterns
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, name_tensors, tensors_in, unused_name
from warmstart.errors import listing, warn
from warmstart.transforms import casting, selection, unwrapping
from warmstart.transforms.encodings import quantized_parts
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
    is_written: bool = False  # then an overflow is refused, and a pattern or a key that no name fits is told of

    @property
    def narrows(self) -> bool:
        return bool(self.at) or self.select is not None or self.exclude is not None

    @property
    def edits_names(self) -> bool:
        return self.select is not None or self.exclude is not None or self.rename is not None

    def takes(self, name: str) -> bool:
        """Tell whether `at`, `select` and `exclude` leave one of the file's names."""
        if self.at and not f"{name}.".startswith(f"{self.at}."):
            return False
        name = name[len(self.at) + 1 :] if self.at else name
        return (self.select is None or Patterns(self.select).match(name)) and not Patterns(self.exclude or ()).cover(
            name
        )

    def apply(self, tree: Node, tensors: dict[str, Tensor], file_name: str) -> tuple[Node, dict[str, Tensor]]:
        """Return a tree that stands alone, and its tensors by their new names."""
        if self == Transform(is_written=self.is_written):
            return tree, tensors
        verdicts = unwrapping.verdicts_in(tree) if self.drops_wrappers else {}
        quantized = (
            () if self.dtype is None else quantized_parts(tensors.values())
        )  # while codes and scales are together
        if self.at:
            tree = selection.branch(tree, self.at, file_name)
            _name_anew(tree)
        if self.select is not None:
            tree = selection.select(tree, Patterns(self.select), file_name)
        if self.exclude is not None:
            patterns = Patterns(self.exclude)
            if self.is_written:
                _warn_if_idle("exclude", selection.idle_patterns(tree, patterns), file_name)
            tree = selection.exclude(tree, patterns, file_name)
        if self.rename is not None:
            if self.is_written and not callable(self.rename):
                _warn_if_idle("rename", idle_keys(tree, self.rename), file_name)
            tree = renamed(tree, self.rename)
        if self.drops_wrappers:
            tree = unwrapping.unwrapped(tree, self.at or "", verdicts, file_name, guesses=bool(self.at))
        if self.dtype is not None:
            tree = casting.cast_tree(
                tree, casting.floating_dtype(self.dtype), is_written=self.is_written, spared=quantized
            )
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
