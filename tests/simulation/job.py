"""A job that does what a seed says, and is held to the oracle at each call."""

import contextlib
import json
import os
import time

import numpy as np

import warmstart as ws
from simulation import faults, oracle
from simulation.faults import Killed
from simulation.world import seen, told
from warmstart.saving import background
from warmstart.series import memory_folder

NEW = -1  # among the turns that a job may be in: its next save makes one


def new_state():
    return {"save": np.array([-1]), "w": np.zeros(2), "frozen": np.ones(8)}


class Job:
    def __init__(self, world, rng, machine, *, has_mirror, has_memory=False):
        self.world, self.rng, self.homes = world, rng, [machine, "mirror"] if has_mirror else [machine]
        keep, options = ws.keep.last(world.last), {}
        if has_mirror:
            mirror_keep = keep | ws.keep.every(world.every) if world.every else None
            options = {"mirror": world.path("mirror"), "mirror_keep": mirror_keep}
        self.has_memory, self.machine = has_memory, machine
        self.run = ws.Run(
            world.path(machine), new_state(), keep=keep, memory_every=1 if has_memory else None, **options
        )
        self.snapshot = None  # that the state has gone on to from the head
        self.head, self.turns, self._others_locks = None, {NEW}, faults.held_locks()
        self.has_resumed = self.leads = False
        self._coming_turn = None

    def live(self, *, is_plain=False, between=lambda: None):
        """A plain job resumes, saves and closes."""
        rng, world = self.rng, self.world
        world.story.append(f"a job in {' and '.join(self.homes)}")
        start = "resume" if is_plain else rng.choices(["resume", "older", "rollback", "none"], [10, 2, 3, 1])[0]
        outer_memory, memory_folder.ROOT = memory_folder.ROOT, world.memory_of(self.machine)
        try:
            if (steps := self._steps()) and start == "rollback":
                self.rollback(rng.choice(steps))
            elif start != "none":
                self.resume(rng.choice(steps) if steps and start == "older" else None)
            for _ in range(rng.choice([0, 1, 1, 2, 2, 3])):
                between()
                self.take_snapshots()
                self.save(rng.choice([0, 1, 1, 1, 1, 2, 3]), is_finite=rng.random() < 0.75)
                if rng.random() < 0.3:
                    self.wait(self.run.wait)
                if not is_plain and rng.random() < 0.08:
                    self.rollback(rng.choice(sorted(save.step for save in world.present(self.homes[0]))))
            self.take_snapshots()
            if is_plain or rng.random() < (0.3 if self.has_memory else 0.6):
                self.close()
            elif self.has_memory and NEW not in self.turns and rng.random() < 0.3:
                self.end_with_a_snapshot(lambda: self.run.__exit__(RuntimeError, None, None))
        finally:
            self._die()
            memory_folder.ROOT = outer_memory

    def close(self):
        """Its last snapshot goes to the disk, as a failing job's does."""
        world, snapshot = self.world, self.snapshot if self.has_memory else None
        world.surely_in_memory[self.machine] = None
        if snapshot is None:
            self.wait(self.run.close)
        else:
            self.end_with_a_snapshot(self.run.close)
        if self.has_memory and (self.has_resumed or self.leads) and not (snapshot and faults.current.happened):
            assert not os.listdir(memory_folder.ROOT), "leak: a clean end has left something in memory"
            self.world.forget_memory(self.machine)

    def take_snapshots(self):
        world = self.world
        for _ in range(self.rng.choice([0, 1, 2, 3]) if self.has_memory and len(self.turns - {NEW}) < 2 else 0):
            turn = min(self.turns - {NEW} or world.turns_in(*self._in_reach()))
            is_unresumed = not self.has_resumed and self.head is None
            snapshot = oracle.Save(len(world.saves), self._step() + 1, self.head, turn, True, is_unresumed)
            self._put_in_state(snapshot)
            self.run.note(save=snapshot.number)
            with self._call(f"snapshot {told([snapshot])}"):
                assert not self.run.due(snapshot.step)
                self.run._memory.saver.wait()
            self.snapshot = snapshot
            world.surely_in_memory[self.machine] = None if NEW in self.turns else snapshot

    def _step(self):
        return last.step if (last := self.snapshot or self.head) else 0

    def _put_in_state(self, save):
        world = self.world
        world.saves.append(save)
        self.run.state["save"][0], self.run.state["w"][:] = save.number, save.number + 1 if save.is_finite else np.nan
        world.surely_in_memory[self.machine] = None
        world.in_memory[self.machine] += (save,) if self.has_memory else ()

    def end_with_a_snapshot(self, end):
        """Its last snapshot goes to the disk, unless that has steps of another history."""
        world, snapshot = self.world, self.snapshot
        is_plain = snapshot is not None and all(map(snapshot.descends_from, world.present(self.machine)))
        world.surely_in_memory[self.machine] = None
        world.takers["mirror"] |= {snapshot} if snapshot and len(self.homes) > 1 else set()
        with self._call("it ends"):
            end()
        if is_plain and not faults.current.happened:
            assert snapshot in world.present(self.machine), "lost: the last snapshot of a job that failed"
            seen["rescue"] += 1

    def _steps(self):
        return sorted({save.step for save in self.world.present(*self._in_reach())})

    def _in_reach(self):
        return [home for home in self.homes if not self.world.path(home).startswith(faults.current.away)]

    def _die(self):
        with faults.after_death(self.world.root, self._others_locks):
            self.run._memory._end = lambda **_: None  # or the collector would call it, in another history
            self.run.__exit__(KeyboardInterrupt, None, None)
        for pending in list(background._unseen):  # which die with the process
            pending.exception()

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
        finally:
            self._settle_turns()

    def _settle_turns(self):
        """A save whose turn was not certain may have reached the disk, even out of an earlier job's memory."""
        if uncertain := {save for save in self.world.saves if save.possible_turns}:
            for save in uncertain & self.world.present(self.machine):
                save.turn, save.possible_turns = self._recorded_turn(save), frozenset()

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
        snapshots, sure = self.world.snapshots_to_resume(homes, is_mirror_away=homes != self.homes)
        self.world.surely_in_memory[self.machine] = None
        with self._call(f"resume({named})"):
            step = self.run.resume(named)
            self.run._saver.wait()
        restored, self.snapshot = self._restored(), None
        if named is None and sure is not None and "freeze" not in faults.current.happened:
            assert restored in snapshots and restored.step >= sure.step, (
                f"snapshot: it gave {told([restored])}, and not {told([sure])}"
            )
        if named is None and restored in snapshots - heads:
            self._go_on_from_memory(restored, step, turns)
            return
        if "freeze" in faults.current.happened:  # the other job has come in between
            heads, turns = heads | self.world.heads(*homes), turns | self.world.turns_in(*homes)
            heads |= {each for save in self.world.saves[count:] for each in save.line()[:2]}  # all were heads meanwhile
        self.head, self.has_resumed, self.leads = self._restored(), True, False
        assert step == (self.head.step if self.head else 0)
        assert self.head or homes == self.homes, "afresh: the mirror was out of sight"
        heads = heads if "freeze" in faults.current.happened else heads - {None} or heads
        assert named is not None or self.head in heads, f"resume: it gave {told([self.head])}, and not {told(heads)}"
        self.turns = turns if self.head in heads else set()
        if named is not None and heads != {self.head}:
            self.turns.add(NEW)

    def _go_on_from_memory(self, snapshot, step, turns):
        assert step == snapshot.step
        world, self.has_resumed, self.leads = self.world, True, False
        world.story.append(f"  it has {told([snapshot])} from memory")
        seen["resume from memory"] += 1
        self.turns = {max(turn, snapshot.turn) for turn in turns if turn <= snapshot.turn}
        if snapshot in world.present(self.machine):  # its save had been cut short
            self.head, self.leads = snapshot, True
        else:
            self.head, self.snapshot = snapshot.parent, snapshot
            world.surely_in_memory[self.machine] = snapshot

    def rollback(self, step):
        world, turn = self.world, len(self.world.turns)
        self.snapshot, world.surely_in_memory[self.machine] = None, None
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
        step = self._step() + (gap if self.head else 2 * gap)
        is_finite = self.head.is_finite if self.head and step == self.head.step else is_finite  # it is the same step
        is_unresumed = not self.has_resumed and self.head is None
        turns = {turn if each == NEW else each for each in self.turns}
        save = oracle.Save(len(world.saves), step, self.head, min(turns), is_finite, is_unresumed)
        save.possible_turns = frozenset(turns if len(turns) > 1 else ())
        self._put_in_state(save)
        if NEW in self.turns:
            world.turns[turn] = save, time.time()
        with self._call(f"save {told([save])}{'' if is_finite else ', which is NaN'}"):
            self.run.save(step, {"save": save.number}).result()
        assert save in world.present(self.homes[0]), "lost: a save that was acknowledged"
        self.head, self.turns, self.leads, self.snapshot = save, {save.turn}, True, None

    def _recorded_turn(self, save):
        """Where a job was cut short, the next may or may not have heard of its turn. The step says which."""
        manifest = json.loads(self.world.index_of(self.homes[0], f"step-{save.step:06}"))["metadata"]
        forks = json.loads(manifest["warmstart.manifest"]).get("forks", [[0, 0.0]])
        turn = max(turn for turn, (_, began) in self.world.turns.items() if began <= forks[-1][1])
        assert turn in save.possible_turns, f"turn: {told([save])} is of turn {turn}, not of {save.possible_turns}"
        return turn

    def wait(self, call):
        with self._call(call.__name__):
            call()
        if self.leads and "mirror" in self._in_reach() and "freeze" not in faults.current.happened:
            self.world.settle("mirror", min(self.turns))
            assert self.world.heads("mirror") == {self.head}, "mirror: it is not up to date"
