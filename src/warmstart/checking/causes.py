"""Names the likely causes of a difference, from what the starts have told of their variables and generators."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from warmstart.checking.records import Kind, Mark, Trace, Variable, Window
from warmstart.errors import listing

_MOST_CAUSES = 4
_LIBRARIES = {"python": "Python", "numpy": "NumPy"}
_LASTING = (Kind.GENERATOR, Kind.WEIGHTS, Kind.STATEFUL)  # what a script keeps for its training, and not for its log
_SEED_OR_SAVE = "If it is drawn at random, or from the order of a set, seed or sort it. Or put it in the state."


def _global(name: str) -> str:
    return f"{_LIBRARIES.get(name, name)}'s global generator"


def _described(name: str, variable: Variable) -> str:
    is_a_generator = variable.kind is Kind.GENERATOR
    return f"the generator `{name}`" if is_a_generator else f"`{name}` ({variable.type_name})"


def _differs(name: str, one: Mark | None, other: Mark | None) -> bool:
    """A variable that only one of them has is no evidence."""
    if one is None or other is None or name not in one.variables or name not in other.variables:
        return False
    return one.variables[name].digest != other.variables[name].digest


def of_unbroken(first: Trace, second: Trace, index: int, window: Window) -> list[str]:
    a, b = first.marks[index], second.marks[index]
    own = [name for name, each in a.variables.items() if each.kind is Kind.GENERATOR and _differs(name, a, b)]
    found = [f"{_described(name, a.variables[name])} has no fixed seed. Give it one." for name in own]
    if first.resume is not None and second.resume is not None:
        at_first = first.resume.generators.items() - second.resume.generators.items()
        found += [f"the script seeds {_global(name)} differently in each start." for name, _ in sorted(at_first)]
        arrays = [name for name, each in first.resume.variables.items() if each.kind is not Kind.NUMBER]
        if not found and (names := [name for name in arrays if _differs(name, first.resume, second.resume)]):
            found.append(f"these differ before the first step: {listing(f'`{name}`' for name in names)}.")
    if first.joined is not None and first.joined.is_seeded_late:
        found.append("the command drops PYTHONPATH, so nothing was seeded until the script imported warmstart.")
    if not found and index == window.save_at + 1:
        found.append("only the second run saves just before that step, so a state_dict may change what it reads.")
    return found[:_MOST_CAUSES] or [
        "something that no seed fixes, such as the clock, a generator without a seed, or a kernel that is not "
        "deterministic. For the last, call torch.use_deterministic_algorithms(True)."
    ]


@dataclass(frozen=True)
class Evidence:
    """The three starts of one rank."""

    first: Trace
    second: Trace
    resumed: Trace
    window: Window

    @property
    def saved(self) -> Mark:
        return self.second.marks[self.window.save_at]

    @property
    def _has_a_trainer(self) -> bool:
        return self.second.joined is not None and self.second.joined.has_a_trainer

    @functools.cached_property
    def _after(self) -> list[Mark]:
        """The unbroken marks that the resumed run has too."""
        return [mark for index, mark in self.second.marks.items() if index in self.resumed.marks]

    def _is_astray(self, name: str, mark: Mark) -> bool:
        """Tell whether the unbroken runs agree on a variable, and the resumed one does not."""
        is_steady = not _differs(name, mark, self.first.marks.get(mark.index))
        return is_steady and _differs(name, mark, self.resumed.marks[mark.index])

    def _is_lost(self, name: str) -> bool:
        """Tell whether it was there at the resume, with another value than at the save."""
        return _differs(name, self.saved, self.resumed.resume)

    def _changes(self, name: str, *, since: int = 0) -> bool:
        marks = [self.second.resume, *self.second.marks.values()]
        known = [mark.variables for mark in marks if mark is not None and mark.index >= since]
        return len({variables[name].digest for variables in known if name in variables}) > 1

    def of_wrong_steps(self) -> list[str]:
        resume = self.resumed.resume
        if resume is None:
            return ["the script did not resume. If it does so only with an option, add that to the command."]
        if resume.folder != self.saved.folder:
            return [f"each start has another folder: {self.saved.folder}, then {resume.folder}. Give it a fixed one."]
        if resume.step == self.saved.step and self.resumed.marks:
            return ["the loop does not count on from the number that the resume returns."]
        return []

    def of_state(self, index: int) -> list[str]:
        """Explain why the state differs at a mark. Numbers and lists often serve only a log, so they come last."""
        marks = [mark for mark in self._after if mark.index <= index]
        if not marks:
            return []
        suspects = self._suspects(marks)
        likely = {name: each for name, each in suspects.items() if each.kind in _LASTING}
        found = list(map(self._blame, likely, likely.values()))
        has_other_batches = self._has_other_batches(marks[0])
        loaders = tuple(f"{name}." for name, each in marks[0].variables.items() if each.kind is Kind.LOADER)
        is_drawn = any(each.kind is Kind.GENERATOR and not name.startswith(loaders) for name, each in likely.items())
        found += self._of_loaders(marks[0]) if has_other_batches and not is_drawn else ()
        is_explained = bool(found)
        found += self._of_global_generators(marks[-1], is_explained=is_explained)
        found += self._of_loaders(marks[0]) if has_other_batches is None and not is_explained else ()
        rest = {name: each for name, each in suspects.items() if name not in likely}
        if not found:
            found = list(map(self._blame, rest, rest.values()))
        return found[:_MOST_CAUSES] or list(self._of_inputs(marks[0]))

    def _suspects(self, marks: list[Mark]) -> dict[str, Variable]:
        """A variable that each step makes anew, such as the loss, differs only as a result."""
        found = {}
        for name, variable in marks[0].variables.items():
            is_carried = self._is_lost(name) or variable.kind in (Kind.GENERATOR, Kind.ITERATOR, Kind.STATEFUL)
            is_carried |= variable.kind is not Kind.NUMBER and not self._changes(name)
            if variable.is_in_state or self.saved.variables.get(name, variable).is_in_state:  # if only for each save
                at_resume = self.resumed.resume and self.resumed.resume.variables.get(name)
                is_carried = self._is_lost(name) and bool(at_resume and at_resume.is_in_state)
            if is_carried and self._is_astray(name, marks[0]):
                found[name] = variable
        return dict(sorted(found.items(), key=lambda item: item[1].kind))

    def _blame(self, name: str, variable: Variable) -> str:
        what = _described(name, variable)
        if variable.is_left_out:
            return f"{what} is in leave_out, but the training may depend on it."
        if variable.is_in_state:
            return f"{what} did not come back, although its holder is in the state. Add it to that one's state_dict."
        if variable.kind is Kind.ITERATOR:
            return f"the position of {what} is not in the state, so the resumed run begins the data again."
        if variable.kind is not Kind.GENERATOR and not self._changes(name):
            return f"{what} is not in the state, and each start makes it differently. {_SEED_OR_SAVE}"
        return f"{what} is not in the state."

    def _has_other_batches(self, mark: Mark) -> bool | None:
        """A loader's position cannot be read. But the first array that each step makes anew is mostly its batch."""
        for name, variable in mark.variables.items():
            is_an_array = variable.kind in (Kind.ARRAY, Kind.COLLECTION) and not variable.is_in_state
            if is_an_array and self._changes(name) and not self._is_lost(name):
                return self._is_astray(name, mark)
        return None

    def _of_loaders(self, mark: Mark) -> Iterator[str]:
        outside = {name: each for name, each in mark.variables.items() if not each.is_in_state}
        if loaders := [f"`{name}`" for name, each in outside.items() if each.kind is Kind.LOADER]:
            which = loaders[0] if len(loaders) == 1 else f"one of {listing(loaders)}"
            remedy = "Use torchdata's StatefulDataLoader" if self._has_a_trainer else "Pass it to `loop` as `data=`"
            yield f"the position of the data loader {which} is not saved. {remedy}."

    def _of_global_generators(self, mark: Mark, *, is_explained: bool) -> Iterator[str]:
        """One that the training does not draw from cannot be a cause."""
        theirs, at_resume = self.resumed.marks[mark.index].generators, self.resumed.resume
        for name, digest in mark.generators.items():
            is_steady = self.first.marks.get(mark.index, mark).generators.get(name) == digest
            if not is_steady or digest in (theirs.get(name), self.saved.generators.get(name)):
                continue
            if self._has_a_trainer:  # which sets it only on its way back into the loop
                yield from () if is_explained else [f"{_global(name)} is not where it was in the unbroken run."]
            elif at_resume is None or at_resume.generators.get(name) != self.saved.generators.get(name):
                yield f"{_global(name)} did not come back."
            elif not is_explained:
                yield f"{_global(name)} came back, but the script then seeds it, or draws from it out of turn."

    def _of_inputs(self, mark: Mark) -> Iterator[str]:
        others = [name for name, each in mark.variables.items() if not each.is_in_state]
        if names := [f"`{name}`" for name in others if self._is_astray(name, mark)]:
            yield f"whatever these are made from, which differ in step {mark.step}: {listing(names)}."
        elif names := [f"`{name}`" for name in others if self._is_lost(name)]:
            yield f"these are not in the state, and a step may use them before it makes them anew: {listing(names)}."

    def _astray_at_the_end(self) -> dict[str, Variable]:
        last = self._after[-1]
        return {name: each for name, each in last.variables.items() if self._is_astray(name, last)}

    def lost(self) -> dict[str, str]:
        """Give what has not come back and has yet to act on the state, such as an average of the weights."""
        found = {}
        for name, variable in self._astray_at_the_end().items():
            if variable.kind is Kind.GENERATOR:  # if it has been drawn from since, that has done no harm
                matters = not self._changes(name, since=self.window.save_at)
            else:
                matters = variable.kind in _LASTING and self._changes(name)
            if matters and not variable.is_left_out:
                is_the_runs_lack = not variable.is_in_state and not self._has_a_trainer
                advice = " Put it there, or in leave_out if that is on purpose." if is_the_runs_lack else ""
                found[name] = self._blame(name, variable) + advice
        return found

    def reservations(self) -> list[str]:
        """Say what an exact resume has not shown."""
        notes = []
        astray = {name: each for name, each in self._astray_at_the_end().items() if not each.is_left_out}
        if names := [f"`{name}`" for name in astray if self._is_lost(name) and self._changes(name)]:
            notes.append(f"Not brought back, but without effect on the state in these steps: {listing(names)}.")
        outside = {name: each for name, each in self.saved.variables.items() if not each.is_in_state}
        weights = [name for name, each in outside.items() if each.kind is Kind.WEIGHTS and not each.is_left_out]
        if names := [f"`{name}`" for name in weights if not self._changes(name) and name not in astray]:
            notes.append(
                f"Not in the state, and unchanged in these steps: {listing(names)}. What changes later, as a target "
                "network does, belongs in the state. More --steps would show it."
            )
        return notes
