"""A model's weights under the names that it has without torch.compile, DDP and the like around it."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from warmstart.core.patterns import IS_WRAPPED, WRAPPERS
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node, NodeMapping, children, is_mapping, join, like
from warmstart.errors import MismatchError, printable, warn

_INNER = "module"  # what DDP calls the model, and what a model may also call a part of its own


def verdicts_in(node: Node, path: str | None = None) -> dict[str, bool]:
    """Map the submodules that are called `module` to whether a wrapper gave them that name, where a save has said."""
    metadata: Any = getattr(node, "_metadata", None)
    if is_mapping(metadata):
        marked = [(name, entry) for name, entry in metadata.items() if type(entry) is dict and IS_WRAPPED in entry]
        return {_plain(join(path, name)): entry[IS_WRAPPED] is True for name, entry in marked}
    inner = [(key, child) for key, child in children(node) if type(child) is not Tensor]
    return {name: verdict for key, child in inner for name, verdict in verdicts_in(child, join(path, key)).items()}


def unwrapped(branch: Node, at: str, verdicts: dict[str, bool], file_name: str, *, guesses: bool = True) -> Node:
    """Return a state_dict, which was the branch `at`, without its wrappers' names. Anything else stays as it is."""
    if not is_mapping(branch) or not branch or any(type(key) is not str for key in branch):
        return branch
    verdicts = {**_guess(branch, at, verdicts, file_name), **verdicts} if guesses else verdicts

    def new_name(name: str) -> str:
        parts = _plain(name).split(".")
        paths = [_plain(join(at or None, ".".join(parts[: number + 1]))) for number in range(len(parts))]
        return ".".join(part for part, path in zip(parts, paths) if not verdicts.get(path))

    names = {key: (new_name(key) or key) if "." in key else key for key in branch}
    if all(new == old for old, new in names.items()):
        return branch
    if len(set(names.values())) < len(names):
        raise MismatchError(
            f"{file_name}: without its wrappers, two of its entries would have one name. Keep the "
            "wrappers, with keep_wrappers=True or --keep-wrappers."
        )
    made = like(branch, {names[key]: value for key, value in branch.items()})
    metadata: Any = getattr(made, "_metadata", None)
    if type(made) is OrderedDict and is_mapping(metadata):
        renamed = {new_name(name): entry for name, entry in metadata.items() if type(name) is str}  # the inner wins
        made._metadata = like(metadata, renamed)  # type: ignore[attr-defined]
    return made


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _guess(branch: NodeMapping, at: str, verdicts: dict[str, bool], file_name: str) -> dict[str, bool]:
    """A plain state_dict does not say. Its `module` is DDP's if there is nothing beside it."""
    path = _plain(f"{at}.{_INNER}")
    if path in verdicts or not all(_plain(key).startswith(f"{_INNER}.") for key in branch):
        return {}
    warn(
        f"every name under {printable(at)!r} in {file_name} starts with 'module.', which is taken for DDP's and "
        "dropped. If it is the model's own, pass keep_wrappers=True or --keep-wrappers."
    )
    return {path: True}
