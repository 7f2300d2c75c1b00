"""Two Runs, their failures, readers, links and other tools' writes, in any order, on a folder and on S3."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import warmstart as ws
from warmstart.stores import draft, upload
from warmstart.stores.locate import folder_of

KEEP = {"a": ws.keep.last(2), "b": ws.keep.last(1) | ws.keep.every(3)}
RUNS = st.sampled_from(list(KEEP))
FAILING = set()  # pairs of a run's folder and part of a file's name


def state_of(value):
    return {"value": value, "moving": np.full(4, value), "still": np.arange(50)}


def files_under(folder):
    found = {}
    for name, entry in folder.entries().items():
        if entry.is_folder:
            found |= files_under(folder.child(name))
        else:
            with contextlib.closing(folder.child(name).open()) as source:
                found[folder.child(name).path] = source.read(0, source.size_bytes)
    return found


@dataclass
class Model:
    """What one Run should hold."""

    run: ws.Run
    steps: dict = field(default_factory=dict)  # each acknowledged step's value
    position: int | None = None
    has_unseen_failure: bool = False
    notes: list = field(default_factory=list)  # others' files inside its steps

    def acknowledge(self, step, value, keep):
        last_own = step - 1 if self.position is None else self.position
        steps = {number: each for number, each in self.steps.items() if number <= last_own} | {step: value}
        kept = keep.kept({number: {} for number in steps}) | {step}
        self.steps, self.position = {number: steps[number] for number in sorted(kept)}, step


class Machine(RuleBasedStateMachine):
    def __init__(self, root):
        super().__init__()
        self.root, self.values = root, itertools.count(1)
        self.models = {name: Model(ws.Run(f"{root}/{name}", keep=keep)) for name, keep in KEEP.items()}
        with ws.Run(f"{root}/outside/run", state_of(-1)) as self.other:
            self.other.save(0)
        folder_of(f"{root}/outside/notes.txt").write(b"not ours")
        self.outside = files_under(folder_of(f"{root}/outside"))
        self.exported = None

    def teardown(self):
        for model in self.models.values():
            with self.hearing_of_failure(model):
                model.run.close()

    def hearing_of_failure(self, model):
        has_failed, model.has_unseen_failure = model.has_unseen_failure, False
        return pytest.raises(OSError, match="injected") if has_failed else contextlib.nullcontext()

    def next_step(self, model, stride):
        return stride + (max(model.steps, default=0) if model.position is None else model.position)

    @rule(names=st.lists(RUNS, min_size=1, unique=True), stride=st.integers(0, 2))
    def save(self, names, stride):
        for name in names:  # the second starts while the first is under way
            model, value = self.models[name], next(self.values)
            step, model.run.state = self.next_step(model, stride), state_of(value)
            with self.hearing_of_failure(model):
                model.run.save(step)
            model.acknowledge(step, value, KEEP[name])

    @precondition(lambda self: not any(model.has_unseen_failure for model in self.models.values()))
    @rule(name=RUNS, at=st.sampled_from([".unfinished", "model-0", "index.json"]), is_seen=st.booleans())
    def fail_to_save(self, name, at, is_seen):
        model = self.models[name]
        step, model.run.state = max(model.steps, default=0) + 1, state_of(next(self.values))
        FAILING.add((model.run.path(step), at))
        concurrent.futures.wait([pending := model.run.save(step)])
        FAILING.clear()
        model.has_unseen_failure = not is_seen
        assert not is_seen or "injected" in str(pending.exception())

    @rule(name=RUNS, back=st.integers(0, 1), reopens=st.booleans())
    def resume(self, name, back, reopens):
        model = self.models[name]
        with self.hearing_of_failure(model):
            model.run.close() if reopens else model.run.wait()
        if reopens:
            model.run, model.position = ws.Run(f"{self.root}/{name}", keep=KEEP[name]), None
        model.run.state = state_of(0)
        wanted = list(model.steps)[-1 - back] if 0 < back < len(model.steps) else None
        step = model.run.resume(wanted)
        assert step == (max(model.steps, default=0) if wanted is None else wanted)
        assert model.run.state["value"] == model.run.state["moving"][0] == model.steps.get(step, 0)
        model.position = step if model.steps else None

    @rule(name=RUNS)
    def be_refused_as_a_second_writer(self, name):
        model = self.models[name]
        model.run.__enter__()
        with pytest.raises(ws.Error, match="another Run"):
            ws.Run(f"{self.root}/{name}", state_of(0)).save(99)

    @precondition(lambda self: "://" not in self.root)
    @rule(name=RUNS, link=st.sampled_from([None, os.symlink, os.link]), stride=st.integers(0, 1))
    def go_on_from_a_link_to_the_other_runs_step(self, name, link, stride):
        """Until a save goes on from it, the step is another history's, which no policy deletes."""
        model, theirs = self.models[name], self.other.path(0)
        if os.path.lexists(ours := model.run.path(0)) or model.position == 0:
            return
        os.makedirs(os.path.dirname(ours) if link is None else ours, exist_ok=True)
        for file in os.listdir(theirs) if link else [None]:
            link(f"{theirs}/{file}", f"{ours}/{file}") if link else os.symlink(theirs, ours)
        model.steps = {0: -1, **model.steps}
        self.resume(name, back=len(model.steps) - 1, reopens=False)
        self.save([name], stride)

    @rule(name=RUNS)
    def put_a_note_in_a_step(self, name):
        model = self.models[name]
        if model.steps and not os.path.islink(path := model.run.path(max(model.steps))):
            model.notes.append(text := b"note %d" % next(self.values))
            folder_of(path).child(f"{len(model.notes)}.txt").write(text)

    @rule(is_ours=st.booleans())
    def export(self, is_ours):
        self.exported = next(self.values)
        weights, folder = {"w": np.full(2, self.exported)}, folder_of(f"{self.root}/export")
        before = [data for data in files_under(folder).values() if b"warmstart" not in data]
        if is_ours:
            ws.save_async(weights, f"{folder.path}/").result()
            assert all(data in files_under(folder).values() for data in before)
        else:
            folder.child("model.safetensors").write(safetensors.numpy.save(weights))

    @invariant()
    def each_kept_step_loads_its_own_values(self):
        for name, model in self.models.items():
            assert ws.Run(f"{self.root}/{name}").steps() == list(model.steps)
            for step, value in model.steps.items():
                np.testing.assert_equal(ws.load(model.run.path(step)), state_of(value))
            if model.steps:
                assert ws.load(f"{self.root}/{name}")["value"] == model.steps[max(model.steps)]

    @invariant()
    def nothing_else_has_changed(self):
        assert files_under(folder_of(f"{self.root}/outside")) == self.outside
        assert self.exported is None or ws.load(f"{self.root}/export")["w"][0] == self.exported
        for name, model in self.models.items():
            if model.notes and model.run.steps():
                assert set(model.notes) <= set(map(bytes, files_under(folder_of(f"{self.root}/{name}")).values()))


@pytest.mark.parametrize("effort", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_every_acknowledged_step_that_is_kept_loads_and_nothing_else_changes(effort, root, monkeypatch):
    def failing(real):
        def commit(sink):
            if any(sink.name.startswith(folder) and part in sink.name for folder, part in FAILING.copy()):
                raise OSError(errno.ENOSPC, "injected")
            real(sink)

        return commit

    for kind in (draft.Draft, upload.Upload):
        monkeypatch.setattr(kind, "commit", failing(kind.commit))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    warnings.simplefilter("ignore")
    numbers = itertools.count()
    options = settings(max_examples=effort * (4 if "://" in root else 25), stateful_step_count=20)
    run_state_machine_as_test(lambda: Machine(f"{root}/{next(numbers)}"), settings=options)
