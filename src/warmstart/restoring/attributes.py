"""Plans an object that is saved as its attributes: a plain one, or a dataclass."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from warmstart.core import values
from warmstart.core.tree import BRANCHES, PLAIN, Node, Opaque, join
from warmstart.frameworks import classes, plain, python
from warmstart.frameworks.contracts import Scope
from warmstart.frameworks.plan.records import Results, Step
from warmstart.restoring.containers import ContainerWalk
from warmstart.restoring.objects import is_pickled_twin


@dataclass(slots=True, eq=False)
class SetAttributes(Step):
    """Give an object these attributes, and take those away that are `dropped`."""

    live: Step
    steps: dict[str, Step]
    dropped: list[str]
    links: list[list[plain.Path]]

    def value(self, results: Results) -> Any:
        target = self.live.value(results)
        plain.set_attributes(target, {name: step.value(results) for name, step in self.steps.items()})
        for name in self.dropped:
            plain.delete_attribute(target, name)
        plain.relink(target, self.links)
        return target


@dataclass(slots=True, eq=False)
class ShallowCopy(Step):
    """Unlike `copy.copy`, this does not go through a `__getstate__` that may leave attributes out."""

    live: Any

    def value(self, results: Results) -> Any:
        return plain.set_attributes(object.__new__(type(self.live)), plain.attributes(self.live))


def is_twin(live: Any, node: Node) -> bool:
    """Tell whether a node has the attributes of an object of the live one's class."""
    if type(node) is not Opaque or not classes.is_plain_object(live):
        return False
    if not values.is_object(node):
        return is_pickled_twin(live, node)
    name, kind = values.class_name(node), type(live)
    return type(node.state) is dict and (name == classes.label_of(kind) or python.short_name(name) == kind.__name__)


def plan_attributes(
    walk: ContainerWalk, live: Any, target: Step, node: Opaque, name: str | None, scope: Scope
) -> SetAttributes:
    """Plan all attributes but a dataclass's fields. `target` gives the object that is to get them."""
    plan, kind, notes = walk.plan, type(live), plain.Notes.of(node)
    own, saved = plain.attributes(live), plain.without_notes(node.state or {})
    if is_dataclass := dataclasses.is_dataclass(kind):
        own = {key: item for key, item in own.items() if key not in kind.__dataclass_fields__}
        saved = {key: item for key, item in saved.items() if key in notes.beside_fields}
    is_pickled = scope.pickled or not (is_dataclass or values.is_object(node))
    for_data = Scope(scope.in_place, pickled=is_pickled, in_object=True)
    steps: dict[str, Step] = {}
    for key, item in saved.items():
        path, value = join(name, key), own.get(key)
        if not plain.can_hold(kind, key):
            plan.unexpected(path, item)
        elif key in notes.stateful and not walk.has_arrays(value):
            plan.mismatch(path, "had an object with a state_dict, and has none to fill. Make it before the restore")
        elif key in notes.stateful:
            steps[key] = walk.visit(value, item, path, Scope(scope.in_place))
        elif key in own or not plan.ignores(path):
            if type(item) in BRANCHES and type(item) is not Opaque and not python.has_state(value):
                plan.collections[path] = item
            if not (path in plan.collections and plan.is_barred(path)):
                steps[key] = walk.visit(value, item, path, for_data)
    dropped = []
    for key in [key for key in own if key not in saved and not python.is_code(own[key])]:
        if is_dataclass and type(own[key]) not in PLAIN:  # it may be one that could not be stored
            continue
        if plain.has_class_default(kind, key) and not plan.needs_no_partner(join(name, key)):
            dropped.append(key)
        else:
            plan.missing(join(name, key))
    links = [pair for pair in notes.links if not any(plan.ignores(_name_of(name, place)) for place in pair)]
    return SetAttributes(target, steps, dropped, links)


def _name_of(name: str | None, path: plain.Path) -> str | None:
    for key in path:
        name = join(name, key)
    return name
