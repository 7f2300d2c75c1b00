"""Two machines, a mirror and a backup: what is on their disks, and what the oracle says of that."""

import contextlib
import os
import re
from collections import Counter
from dataclasses import dataclass, field

import warmstart as ws
from simulation import faults, oracle

HOMES = ("a", "b", "mirror", "backup")
INDEX = "model.safetensors.index.json"
seen = Counter()  # the kinds of event, over all worlds


def told(saves):
    return " or ".join(sorted(f"step {save.step} (save {save.number})" if save else "none" for save in saves))


@contextlib.contextmanager
def looking():
    """The oracle's own looks meet no trouble."""
    before, faults.current = faults.current, faults.Faults()
    try:
        yield
    finally:
        faults.current = before


@dataclass
class World:
    root: str
    last: int  # the policies: the last so many everywhere, and in the mirror also any multiples of `every`
    every: int
    has_locks: bool
    has_memory: bool = False  # most of its jobs keep snapshots
    saves: list = field(default_factory=list)
    turns: dict = field(default_factory=lambda: {0: (None, 0.0)})  # where each was made, and when
    known: dict = field(default_factory=lambda: dict.fromkeys(HOMES, 0))  # the turn that each home must know of
    maybe: dict = field(default_factory=lambda: dict.fromkeys(HOMES, frozenset()))  # those that it may know of
    takers: dict = field(default_factory=lambda: dict.fromkeys(HOMES, frozenset()))  # heads that may be on their way
    in_memory: dict = field(default_factory=lambda: dict.fromkeys("ab", ()))  # the saves that each machine may have
    surely_in_memory: dict = field(default_factory=lambda: dict.fromkeys("ab"))  # the one that it must have
    story: list = field(default_factory=list)

    def copy(self):
        return World(**{name: each.copy() if hasattr(each, "copy") else each for name, each in vars(self).items()})

    def path(self, home):
        return f"{self.root}/{home}"

    def memory_of(self, machine):
        return f"{self.root}/memory of {machine}"

    def forget_memory(self, machine):
        self.in_memory[machine], self.surely_in_memory[machine] = (), None

    def snapshots_to_resume(self, homes, *, is_mirror_away):
        """Give those that may be taken, and the one that must be, unless a later one or an owed one is."""
        heads, turns, sure = self.heads(*homes), self.turns_in(*homes), self.surely_in_memory[homes[0]]

        def verdicts(save):
            return [
                oracle.may_resume(save, head, turn, is_mirror_away=is_mirror_away) for head in heads for turn in turns
            ]

        allowed = {save for save in self.in_memory[homes[0]] if any(verdicts(save))}
        return allowed, sure if sure is not None and all(verdicts(sure)) else None

    def on_disk(self, home):
        """Give the saves that are committed in a home, and those that are set aside there."""
        found = (set(), set())
        with looking():
            for name in os.listdir(self.path(home)) if os.path.isdir(self.path(home)) else ():
                if name.startswith("step-") and (text := self.index_of(home, name)):
                    found["." in name].add(self.saves[int(re.search(r'"save\\":(\d+)', text)[1])])
        return found

    def index_of(self, home, name):
        with looking(), contextlib.suppress(FileNotFoundError), open(f"{self.path(home)}/{name}/{INDEX}") as file:
            return file.read()
        return ""

    def present(self, *homes):
        return {save for home in homes for save in self.on_disk(home)[0]}

    def turns_in(self, *homes):
        """Give each that may be the latest turn that these homes know of."""
        least = max([*(self.known[home] for home in homes), *(save.turn for save in self.present(*homes))])
        return {least, *(turn for home in homes for turn in self.maybe[home] if turn > least)}

    def heads(self, *homes):
        """A job that takes a home over from a longer history of the same turn rules there from its first step on."""
        present = {home: self.present(home) for home in homes}
        views = [set().union(*present.values())]
        for home in homes:
            for taker in self.takers[home]:
                kin = {save for save in present[home] if taker.may_follow(save) or save.descends_from(taker)}
                views += [kin.union(*(present[other] for other in homes if other != home))] if kin else []
        return {oracle.head(view, turn, self.turns[turn][0]) for view in views for turn in self.turns_in(*homes)}

    def settle(self, home, turn):
        """A home has been brought up to date."""
        self.known[home], self.maybe[home], self.takers[home] = turn, frozenset(), frozenset()

    def share_turns(self, homes, turns=()):
        """Whatever a job does, its homes may hear of its turn and of one another's."""
        heard = {*turns, *(turn for home in homes for turn in self.turns_in(home))}
        for home in homes:
            self.maybe[home] |= heard

    @contextlib.contextmanager
    def watching(self, *homes, by_command=False):
        """Check that whatever leaves these homes meanwhile may do so."""
        before = {home: set().union(*self.on_disk(home)) for home in homes}
        try:
            yield
        finally:
            for home, had in before.items():
                left = set().union(*self.on_disk(home))
                for save in had - left:
                    self._check_may_go(save, home, left, by_command, is_mirrored="mirror" in homes)

    def _check_may_go(self, save, home, left, by_command, is_mirrored):
        if any(each.step == save.step and each.descends_from(save) for each in self.saves[save.number + 1 :]):
            return  # it has been saved again
        every = self.every if home == "mirror" and not by_command else 0
        may_go = oracle.may_go(save, left, self.last, every, by_command=by_command)
        assert may_go, f"deleted: {home} has lost {told([save])}"
        if is_mirrored and home != "mirror" and self.every and save.step % self.every == 0:
            assert save in set().union(*self.on_disk("mirror")), f"not mirrored: {told([save])} has left {home}"

    def check_readers(self, home):
        """All that read one home agree with the oracle, and with one another. Give the head."""
        with looking():
            reader, heads, head = ws.Run(self.path(home)), self.heads(home), None
            if steps := reader.steps():
                head = self.saves[ws.load(self.path(home))["save"][0]]
            assert head in heads, f"load: {home} stands for {told([head])}, and not for {told(heads)}"
            assert reader.latest() == max(steps, default=None) == (head and head.step), f"readers: {home} differs"
            return head
