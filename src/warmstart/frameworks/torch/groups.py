"""The parameter groups that a job has given its optimizers along the way, as when it unfreezes layers one by one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from warmstart.frameworks.contents import Contents, Kind

_Layout = list[list[str]]  # the names of each group's parameters


class Groups:
    """Only what training has changed is saved, and it comes back only into an optimizer that is made as it was then."""

    def __init__(self) -> None:
        self._as_made: dict[str, _Layout] = {}

    def note_as_made(self, parameters: Mapping[str, Any], contents: Contents) -> None:
        self._as_made = _layouts(parameters, contents)

    def changed(self, parameters: Mapping[str, Any], contents: Contents) -> dict[str, dict[str, _Layout]]:
        layouts = _layouts(parameters, contents)
        names = [name for name, made in self._as_made.items() if layouts.get(name, made) != made]
        return {name: {"made": self._as_made[name], "now": layouts[name]} for name in names}

    @contextlib.contextmanager
    def arranged(self, saved: Mapping[str, Mapping[str, _Layout]], contents: Contents) -> Iterator[None]:
        """Give the optimizers the step's groups, for the restore in this block to fill. If that fails, undo it."""
        parameters, optimizers = contents.parameters(), contents.named(Kind.OPTIMIZER)
        before: list[tuple[Any, list[Any]]] = []
        try:
            for name, layout in _layouts(parameters, contents).items():
                wanted = self._wanted(name, saved.get(name)) or layout
                if wanted != layout and all(key in parameters for group in wanted for key in group):
                    before.append((optimizers[name], list(optimizers[name].param_groups)))
                    _regroup(optimizers[name], layout, wanted, parameters)
            yield
        except BaseException:
            for optimizer, groups in before:
                optimizer.param_groups[:] = groups
            raise

    def _wanted(self, name: str, record: Mapping[str, _Layout] | None) -> _Layout | None:
        made = self._as_made.get(name)
        if record is None:  # as after a rollback to before the change
            return made
        if record["now"] == made:  # as in a notebook, whose optimizer has been trained already
            self._as_made[name] = record["made"]
        return record["now"] if made in (record["made"], record["now"]) else None


def _layouts(parameters: Mapping[str, Any], contents: Contents) -> dict[str, _Layout]:
    """Leave out an optimizer that has a parameter with no name."""
    names, layouts = {id(parameter): name for name, parameter in parameters.items()}, {}
    for name, optimizer in contents.named(Kind.OPTIMIZER).items():
        with contextlib.suppress(KeyError):
            layouts[name] = [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]
    return layouts


def _regroup(optimizer: Any, layout: _Layout, wanted: _Layout, parameters: Mapping[str, Any]) -> None:
    has_names = "param_names" in optimizer.param_groups[0]
    kept = 0
    while kept < min(len(layout), len(wanted)) and layout[kept] == wanted[kept]:
        kept += 1
    del optimizer.param_groups[kept:]
    for group in wanted[kept:]:
        members = [(key, parameters[key]) if has_names else parameters[key] for key in group]
        optimizer.add_param_group({"params": members})
