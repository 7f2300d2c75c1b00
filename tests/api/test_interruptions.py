"""Ctrl-C, and a signal handler that saves, at each line that a save runs."""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import os
import pathlib
import sys
import warnings

import numpy as np
import pytest
from support import slow
from support.memory import linux, own_memory

import warmstart as ws

SOURCE = str(pathlib.Path(ws.__file__).parent)
LAYERS = ("api", "restoring/restore", "engine", "ranks", "run", "saving", "series", "stores")
HOLDERS = tuple(f"{SOURCE}/{name}" for name in (*LAYERS, "memory/staging", "core/workers", "runtime/threads"))


@functools.cache
def is_held(file):
    return file.startswith(HOLDERS)


class At:
    """Calls an action when the calling thread first comes to the n-th distinct line of ours."""

    def __init__(self, number, action):
        self.number, self.action, self.seen, self.place = number, action, set(), None

    def trace(self, frame, event, argument):
        code = frame.f_code
        return self.trace_lines if is_held(code.co_filename) and code.co_name != "__del__" else None

    def trace_lines(self, frame, event, argument):
        if event == "line":
            self.seen.add((frame.f_code.co_filename, frame.f_lineno))
            if len(self.seen) > self.number:
                sys.settrace(None)  # the rest runs at full speed
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self.action()
        return self.trace_lines

    def __enter__(self):
        sys.settrace(self.trace)
        return self

    def __exit__(self, *details):
        sys.settrace(None)


def state_of(number):
    return {"n": number, "w": np.full(3, number)}


class Plain:
    def __init__(self, folder, save, target):
        self.target, self._save = f"{folder}/{target}", save

    def save(self, number):
        if (pending := self._save(state_of(number), self.target)) is not None:
            pending.result()

    def close(self):
        pass


class OfARun:
    def __init__(self, folder):
        self.target = folder
        self._run = ws.Run(folder, keep=ws.keep.last(1))

    def save(self, number):
        self._run.state = state_of(number)
        self._run.save(1).result()

    def close(self):
        self._run.close()


SAVERS = {
    "file": lambda folder: Plain(folder, ws.save, "ckpt"),
    "folder": lambda folder: Plain(folder, ws.save, "ckpt/"),
    "background": lambda folder: Plain(folder, ws.save_async, "ckpt/"),
    "run": OfARun,
}


@pytest.fixture(params=SAVERS)
def saver(request, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    warnings.simplefilter("ignore")
    with contextlib.closing(SAVERS[request.param](tmp_path)) as saver:
        saver.save(0)
        yield saver


@pytest.fixture(params=[4, slow(1)], ids=["a sample", "every line"])
def lines(request):
    return range(0, 10_000, request.param)


def loaded(saver):
    found = ws.load(saver.target)
    assert (found["w"] == found["n"]).all()
    return found["n"]


def interrupt():
    raise KeyboardInterrupt


def test_after_ctrl_c_at_any_line_another_thread_can_save(saver, lines):
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        for number in lines:
            try:
                with At(number, interrupt) as at:
                    saver.save(1)
                    saver.close()
            except KeyboardInterrupt:  # the traceback still holds every frame
                assert loaded(saver) in (0, 1), at.place
                other_thread.submit(saver.save, 0).result()
                assert loaded(saver) == 0 and gc.isenabled(), at.place
            if at.place is None:
                break
    assert number > 100


@linux
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stride", [40, slow(1)], ids=["a sample", "every line"])
def test_after_ctrl_c_at_any_line_of_a_job_with_snapshots_it_goes_on_from_a_whole_step(stride, tmp_path, monkeypatch):
    def train(folder, done):
        run = ws.Run(folder, state_of(0), every=2, memory_every=1)
        runs.callback(run.close)  # Ctrl-C may have come in the first line of `__exit__`
        with run:
            for step in run.loop(3):
                assert step == run.state["n"] == run.state["w"][0], at.place
                run.state = state_of(step + 1)
                done.append(step)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    for number in itertools.count(0, stride):
        folder, first, second = tmp_path / str(number), [], []
        with own_memory() as memory:
            with contextlib.ExitStack() as runs, contextlib.suppress(KeyboardInterrupt), At(number, interrupt) as at:
                train(folder, first)
            with contextlib.ExitStack() as runs:
                train(folder, second)
            assert ws.load(folder)["n"] == 3 and len(first + second) <= 3 + 2, at.place
            assert not os.listdir(memory), at.place
        if at.place is None:
            break
    assert number > 100


def test_a_handler_that_saves_at_any_line_leaves_a_whole_checkpoint(saver, lines):
    outcomes = []
    for number in lines:
        saver.close()
        with At(number, lambda: saver.save(2)) as at:
            saver.save(1)
        if at.place is None:
            break
        outcomes.append(loaded(saver))
    assert gc.isenabled()
    assert set(outcomes) == {1, 2} and outcomes[-1] == 2  # the handler's stands, unless it came before the save began


@pytest.mark.parametrize("target", ["ckpt", "ckpt/"])
def test_a_save_that_interrupts_another_is_the_one_that_stands(target, tmp_path):
    handlers = [lambda: ws.save_async(state_of(2), f"{tmp_path}/{target}").result()]
    ws.save(state_of(1), f"{tmp_path}/{target}", progress=lambda *_: handlers and handlers.pop()())
    assert ws.load(tmp_path / "ckpt")["n"] == 2
    assert len(list(tmp_path.rglob("*"))) == (3 if target == "ckpt/" else 1)


def test_a_later_step_that_a_handler_saves_stays_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with ws.Run(tmp_path, {"n": 1}, keep=ws.keep.last(2)) as run, warnings.catch_warnings():
        warnings.simplefilter("error")
        for number in itertools.count(2):  # from the first line by which the call has begun
            with At(number, lambda step=2 * number + 1: run.save(step).result()) as at:
                run.save(2 * number)
            if at.place is None:
                break
            assert run.steps() == [2 * number, 2 * number + 1], at.place
