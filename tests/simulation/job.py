"""A job that does what a seed says, and is held to the oracle at each call."""

import contextlib
import json
import time

import numpy as np

import warmstart as ws
from simulation import faults, oracle
from simulation.faults import Killed
from simulation.world import told

NEW = -1  # among the turns that a job may be in: its next save makes one


def new_state():
    return {"save": np.array([-1]), "w": np.zeros(2), "frozen": np.ones(8)}


class Job:
    def __init__(self, world, rng, machine, *, has_mirror):
        self.world, self.rng, self.homes = world, rng, [machine, "mirror"] if has_mirror else [machine]
        keep, options = ws.keep.last(world.last), {}
        if has_mirror:
            mirror_keep = keep | ws.keep.every(world.every) if world.every else None
            options = {"mirror": world.path("mirror"), "mirror_keep": mirror_keep}
        self.run = ws.Run(world.path(machine), new_state(), keep=keep, **options)
        self.head, self.turns, self._others_locks = None, {NEW}, faults.held_locks()
        self.has_resumed = self.leads = False
        self._coming_turn = None

    def live(self, *, is_plain=False, between=lambda: None):
        """A plain job resumes, saves and closes."""
        rng, world = self.rng, self.world
        world.story.append(f"a job in {' and '.join(self.homes)}")
        start = "resume" if is_plain else rng.choices(["resume", "older", "rollback", "none"], [10, 2, 3, 1])[0]
        try:
            if (steps := self._steps()) and start == "rollback":
                self.rollback(rng.choice(steps))
            elif start != "none":
                self.resume(rng.choice(steps) if steps and start == "older" else None)
            for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
                between()
                self.save(rng.choice([0, 1, 1, 1, 1, 2, 3]), is_finite=rng.random() < 0.75)
                if rng.random() < 0.3:
                    self.wait(self.run.wait)
                if not is_plain and rng.random() < 0.08:
                    self.rollback(rng.choice(sorted(save.step for save in world.present(self.homes[0]))))
            if is_plain or rng.random() < 0.6:
                self.wait(self.run.close)
        finally:
            self._die()

    def _steps(self):
        return sorted({save.step for save in self.world.present(*self._in_reach())})

    def _in_reach(self):
        return [home for home in self.homes if not self.world.path(home).startswith(faults.current.away)]

    def _die(self):
        with faults.after_death(self.world.root, self._others_locks):
            self.run.__exit__(KeyboardInterrupt, None, None)

    @contextlib.contextmanager
    def _call(self, text):
        """Nothing fails without a reason, and nothing is deleted that must stay."""
        world = self.world
        world.story.append(f"  {text}")
        self.note_call()
        try:
            with world.watching(*self.homes):
                yield
        except (OSError, ws.Error) as error:
            is_left_behind = "has gone back" in str(error) and max(world.turns_in("mirror")) > min(self.turns)
            is_left_behind |= "has only steps that the run has left" in str(error) and None in world.heads(*self.homes)
            assert faults.current.happened or is_left_behind, f"failed: {text} has raised {error!r}"
            raise Killed from error

    def note_call(self):
        """Any call may tell the homes of this job's turn, and take the mirror over."""
        world = self.world
        world.share_turns(self.homes, self.turns - {NEW})
        if len(self.homes) > 1:
            world.takers["mirror"] |= ({self.head} if self.leads else world.heads(*self.homes)) - {None}

    def _restored(self):
        number = self.run.state["save"][0]
        return self.world.saves[number] if number >= 0 else None

    def resume(self, named):
        homes = self._in_reach()
        heads, turns, count = self.world.heads(*homes), self.world.turns_in(*homes), len(self.world.saves)
        with self._call(f"resume({named})"):
            step = self.run.resume(named)
        if "freeze" in faults.current.happened:  # the other job has come in between
            heads, turns = heads | self.world.heads(*homes), turns | self.world.turns_in(*homes)
            heads |= set(self.world.saves[count:])
        self.head, self.has_resumed, self.leads = self._restored(), True, False
        assert step == (self.head.step if self.head else 0)
        assert self.head or homes == self.homes, "afresh: the mirror was out of sight"
        heads = heads if "freeze" in faults.current.happened else heads - {None} or heads
        assert named is not None or self.head in heads, f"resume: it gave {told([self.head])}, and not {told(heads)}"
        self.turns = turns if self.head in heads else set()
        if named is not None and heads != {self.head}:
            self.turns.add(NEW)

    def rollback(self, step):
        world, turn = self.world, len(self.world.turns)
        if not hasattr(self.run, "rollback"):  # the way of the release before
            self.resume(step)
            return self.save(0, is_finite=True)
        world.turns[turn], self.run.state["save"][0] = (None, time.time()), -1
        self._coming_turn = turn
        try:
            with self._call(f"rollback({step})"):
                self.run.rollback(step)
        finally:
            self.note_rollback()
            self._coming_turn = None
        for home in self.homes[:1] if "freeze" in faults.current.happened else self.homes:
            world.settle(home, turn)
            assert world.check_readers(home) == self.head, f"rollback: {home} has not gone back"
        return None

    def note_rollback(self):
        """One that is under way may take effect as soon as it has restored its step."""
        if (turn := self._coming_turn) is not None and (head := self._restored()) is not None:
            self.world.turns[turn] = head, self.world.turns[turn][1]
            self.head, self.turns, self.has_resumed, self.leads = head, {turn}, True, True
            self.world.share_turns(self.homes, {turn})

    def save(self, gap, *, is_finite):
        world, turn = self.world, len(self.world.turns)
        step = self.head.step + gap if self.head else 2 * gap
        is_finite = self.head.is_finite if self.head and not gap else is_finite  # it is the same step
        is_unresumed = not self.has_resumed and self.head is None
        turns = {turn if each == NEW else each for each in self.turns}
        save = oracle.Save(len(world.saves), step, self.head, min(turns), is_finite, is_unresumed)
        world.saves.append(save)
        if NEW in self.turns:
            world.turns[turn] = save, time.time()
        self.run.state["save"][0], self.run.state["w"][:] = save.number, save.number if is_finite else np.nan
        try:
            with self._call(f"save {told([save])}{'' if is_finite else ', which is NaN'}"):
                self.run.save(step, {"save": save.number}).result()
        finally:
            if len(turns) > 1 and save in world.present(self.homes[0]):
                save.turn = self._recorded_turn(save, turns)
        assert save in world.present(self.homes[0]), "lost: a save that was acknowledged"
        self.head, self.turns, self.leads = save, {save.turn}, True

    def _recorded_turn(self, save, turns):
        """Where a job was cut short, the next may or may not have heard of its turn. The step says which."""
        manifest = json.loads(self.world.index_of(self.homes[0], f"step-{save.step:06}"))["metadata"]
        forks = json.loads(manifest["warmstart.manifest"]).get("forks", [[0, 0.0]])
        turn = max(turn for turn, (_, began) in self.world.turns.items() if began <= forks[-1][1])
        assert turn in turns, f"turn: {told([save])} is of turn {turn}, and not of {turns}"
        return turn

    def wait(self, call):
        with self._call(call.__name__):
            call()
        if self.leads and "mirror" in self._in_reach() and "freeze" not in faults.current.happened:
            self.world.settle("mirror", min(self.turns))
            assert self.world.heads("mirror") == {self.head}, "mirror: it is not up to date"
