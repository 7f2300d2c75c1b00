import logging
import signal
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import warmstart as ws


def counter(folder, **options):
    return ws.Run(folder, {"count": np.zeros(1, int)}, **options)


def saved_counts(run):
    return {step: int(ws.load(run.path(step))["count"][0]) for step in run.steps()}


def test_a_loop_saves_when_due_and_at_the_end_and_goes_on_from_there(tmp_path):
    for stop, expected in ((7, range(7)), (7, ()), (10, range(7, 10)), (3, ())):
        with counter(tmp_path, every=3) as run:
            steps = []
            for step in run.loop(stop):
                run.state["count"] += 1
                steps.append(step)
        assert steps == list(expected)
    assert saved_counts(run) == {3: 3, 6: 6, 7: 7, 9: 9, 10: 10}


@pytest.mark.filterwarnings("ignore:warmstart")
@pytest.mark.parametrize("way_out", ["break", "exception"])
def test_a_loop_never_saves_a_half_done_step(way_out, tmp_path):
    with pytest.raises(KeyError), counter(tmp_path, every=2, signals=[signal.SIGUSR1]) as run:
        for step in run.loop(6):
            run.state["count"] += 1
            if step == 3:
                signal.raise_signal(signal.SIGUSR1)
                if way_out == "break":
                    break
                raise KeyError
        raise KeyError
    assert saved_counts(run) == {2: 2}


def test_a_preempted_loop_finishes_its_step_saves_and_stops(tmp_path):
    with counter(tmp_path, every=100, signals=[signal.SIGUSR1]) as run:
        for step in run.loop(50):
            if step == 4:
                signal.raise_signal(signal.SIGUSR1)
            run.state["count"] += 1
        assert run.preempted and list(run.loop(60)) == []
    assert saved_counts(run) == {5: 5}


def test_a_signal_during_a_save_is_not_lost(tmp_path):
    class Signalling:
        def state_dict(self):
            if step == 4:
                signal.raise_signal(signal.SIGUSR1)
            return {}

        def load_state_dict(self, state):
            pass

    with ws.Run(tmp_path, {"part": Signalling()}, every=5, signals=[signal.SIGUSR1]) as run:
        for step in run.loop(50):
            assert step < 6
    assert run.steps() == [5, 6]


def test_a_loop_resumes_before_zip_makes_the_loaders_iterator(tmp_path):
    seen = []
    for stop in (3, 8):
        loader = StatefulDataLoader(range(100), batch_size=None)
        with ws.Run(tmp_path, {"data": loader}) as run:
            seen += [sample for _, sample in zip(run.loop(stop), loader)]
    assert seen == list(range(8))


def test_a_loop_passes_its_options_to_resume(tmp_path):
    with counter(tmp_path) as run:
        list(run.loop(2))
    with ws.Run(tmp_path, {"count": np.zeros(1, int), "new": np.ones(1)}) as run:
        with pytest.raises(ws.MismatchError):
            run.loop(3)
        assert list(run.loop(3, ignore=["new"])) == [2]


def test_a_loop_raises_the_failure_of_its_last_save(tmp_path):
    with counter(tmp_path) as run, pytest.raises(OSError):
        for _ in run.loop(1):
            (tmp_path / "step-000001").write_text("in the way")


def test_due_by_steps_notices_a_multiple_that_was_passed(tmp_path):
    with counter(tmp_path, every=10) as run:
        assert [step for step in range(0, 50, 7) if run.due(step)] == [14, 21, 35, 42]
        assert run.due(50) and run.due(50) and not run.due(51)


def test_the_step_that_was_resumed_from_is_not_due(tmp_path):
    with counter(tmp_path, every=5) as run:
        run.save(5)
        assert not run.due(run.resume()) and run.due(10)


def test_due_by_the_clock_counts_from_the_last_save(tmp_path, monkeypatch):
    ahead_s, monotonic = [0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + ahead_s[0])
    with counter(tmp_path, every=timedelta(minutes=10)) as run:
        for step in run.loop(12):
            ahead_s[0] += 250
            if step == 3:
                run.save(4)
    assert run.steps() == [3, 4, 7, 10, 12]


@pytest.mark.parametrize("every", [0, -1, 2.5, "10", True, timedelta(0)], ids=repr)
def test_a_period_that_makes_no_sense_is_refused(every, tmp_path):
    with pytest.raises((TypeError, ValueError), match="every"):
        ws.Run(tmp_path, every=every)


def test_notes_go_to_the_next_save_alone_with_the_values_they_had(tmp_path):
    total = torch.zeros(())
    with counter(tmp_path, every=2) as run:
        for step in run.loop(6):
            if step < 2:
                run.note(total=total.add_(1), **{f"from {step}": True})
                total.add_(10)
            if step == 5:
                run.note(mine=1, both=1)
                run.save(6, {"both": 2})
                run.note(late=3)
        with pytest.raises(TypeError, match="one number"):
            run.note(vector=torch.ones(2))
    assert run.metrics() == {
        2: {"total": 12, "from 0": True, "from 1": True},
        4: {},
        6: {"mine": 1, "both": 2, "late": 3},
    }


def test_within_keeps_the_recent_steps(tmp_path, monkeypatch):
    ahead_s, now = [0], time.time
    monkeypatch.setattr(time, "time", lambda: now() + ahead_s[0])
    with counter(tmp_path, keep=ws.keep.within(timedelta(hours=2.5)) | ws.keep.every(2)) as run:
        for step in range(1, 8):
            ahead_s[0] += 3600
            run.save(step).result()
    assert run.steps() == [2, 4, 5, 6, 7]


def test_the_logger_has_a_line_for_each_save_copy_prune_and_resume(tmp_path, caplog):
    caplog.set_level(logging.INFO, "warmstart")
    with ws.Run(tmp_path / "a", {"w": np.ones(10**6)}, keep=ws.keep.last(1), mirror=tmp_path / "b", link=False) as run:
        for step in (1, 2):
            run.state["w"] += 1
            run.save(step)
            run.wait()
        run.resume()
    records = [record for record in caplog.records if record.event != "note"]
    assert sorted(record.event for record in records) == [*["copy"] * 2, *["prune"] * 2, "resume", *["save"] * 2]
    for record in records:
        assert ": 8.0 MB, stall " in record.message and "step-00000" in record.message
        assert 0 <= record.stall_s <= record.duration_s


def test_a_second_loop_keeps_what_was_done_since_the_first(tmp_path):
    with counter(tmp_path) as run:
        for stop in (2, 4):
            for _ in run.loop(stop):
                run.state["count"] += 1
            run.state["count"] *= 10
        for _ in run.loop(6):
            run.state["count"] += 1
            break
        assert len(steps := run.loop(6)) == 1 and run.state["count"] == 221 and list(steps) == [5]


def test_leaving_a_preempted_loop_without_its_save_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="not go on"), counter(tmp_path, signals=[signal.SIGUSR1]) as run:
        for _ in run.loop(6):
            signal.raise_signal(signal.SIGUSR1)
            if run.preempted:
                break


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_is_told_its_epoch_resumes_in_that_epochs_order(workers, tmp_path):
    def train(folder, stop):
        torch.manual_seed(0)
        sampler = torch.utils.data.DistributedSampler(range(6), num_replicas=1, rank=0)
        loader = StatefulDataLoader(range(6), batch_size=2, sampler=sampler, num_workers=workers)
        state = {"data": loader, "epoch": 0, "rng": ws.RandomState()}

        def batches():
            while True:
                sampler.set_epoch(state["epoch"])
                yield from loader
                state["epoch"] += 1

        with ws.Run(folder, state) as run:
            return [(batch.tolist(), torch.rand(1).item()) for _, batch in zip(run.loop(stop), batches())]

    assert [each for stop in (4, 6, 7, 10) for each in train(tmp_path / "a", stop)] == train(tmp_path / "b", 10)
