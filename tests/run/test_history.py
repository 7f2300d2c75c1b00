"""Going back, forking and finishing, each crossed with the mirror, the loop and everything that reads a run."""

import contextlib
import errno
import os
import pathlib
import shutil
import time

import numpy as np
import pytest
import support
from support import commands, flip

import warmstart as ws

pytestmark = pytest.mark.usefixtures("no_other_warnings")
INDEX, RECORD = "model.safetensors.index.json", ".head.json"


def state_of(value=0):
    return {"w": np.full(4, float(value))}


def train(folder, stop, **options):
    """Step n holds the value n."""
    with ws.Run(folder, state_of(), every=1, **options) as run:
        for _ in run.loop(stop):
            run.state["w"] += 1
    return run


def heads(folder, **options):
    """What each way of asking takes for the head, as a step's value."""
    reader = ws.Run(folder, **options)
    found = {"latest": reader.latest(), "follow": list(reader.follow(0))[-1], "metrics": max(reader.metrics())}
    values = {name: ws.load(reader.path(step))["w"][0] for name, step in found.items()}
    if not options:
        values |= {"load": ws.load(folder)["w"][0], "steps": ws.load(reader.path(reader.steps()[-1]))["w"][0]}
    with ws.Run(folder, state_of(-1), **options) as run:
        run.resume()
    return {*values.values(), run.state["w"][0]}


def test_a_rollback_stands_at_once_for_every_reader_and_deletes_nothing(root):
    train(f"{root}/run", 4)
    with ws.Run(f"{root}/run", state_of()) as run:
        run.rollback(2)
        assert run.state["w"][0] == 2 and run.steps() == [1, 2]
    assert heads(f"{root}/run") == {2}
    assert [ws.load(f"{root}/run/step-00000{step}.superseded")["w"][0] for step in (3, 4)] == [3, 4]


def test_a_rollback_stands_on_a_machine_that_still_has_the_later_steps(root, tmp_path):
    mirror = f"{root}/far"
    train(tmp_path / "a", 3, mirror=mirror)
    train(tmp_path / "a", 6)  # these never reach the mirror
    with ws.Run(tmp_path / "b", state_of(), mirror=mirror) as run:
        run.rollback(2)
        assert ws.load(mirror)["w"][0] == ws.load(tmp_path / "b")["w"][0] == 2
    train(tmp_path / "a", 8)  # and these are saved after the rollback, without the mirror
    assert heads(tmp_path / "a", mirror=mirror) == heads(tmp_path / "a") == heads(mirror) == {2}


def test_a_rollback_stands_although_its_machines_clock_is_behind(tmp_path, monkeypatch):
    train(tmp_path / "a", 4, mirror=tmp_path / "far")
    with ws.Run(tmp_path / "a", state_of(), mirror=tmp_path / "far") as run:
        run.rollback(3)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 86400)
    with ws.Run(tmp_path / "b", state_of(), mirror=tmp_path / "far") as run:
        run.rollback(1)
    assert heads(tmp_path / "a", mirror=tmp_path / "far") == {1}


@pytest.mark.filterwarnings("ignore:.*(tried again|may have a newer step)")
def test_a_job_that_missed_a_rollback_never_undoes_it(tmp_path):
    far, away = tmp_path / "mnt/runs/far", tmp_path / "on the server"
    far.parent.mkdir(parents=True)
    train(tmp_path / "a", 3, mirror=far)
    with ws.Run(tmp_path / "b", state_of(), mirror=far) as run:
        run.rollback(1)
    far.parent.rename(away)
    with (
        pytest.raises(ws.Error, match="gone back to step 1 elsewhere"),
        ws.Run(tmp_path / "a", state_of(), mirror=far) as run,
    ):
        assert run.resume() == 3
        run.save(4).result()
        away.rename(far.parent)
    assert ws.Run(far).steps() == [1] and ws.Run(tmp_path / "a").steps() == [1, 2, 3, 4]


def test_a_rollback_within_the_loop_goes_on_with_that_number(tmp_path):
    yielded = []
    with ws.Run(tmp_path, state_of(), every=2) as run:
        steps = run.loop(8)
        for step in steps:
            yielded.append(step)
            if len(yielded) == 6:
                run.rollback(2)
                assert len(steps) == 6
                continue
            run.state["w"] += 1
    assert yielded == [0, 1, 2, 3, 4, 5, 2, 3, 4, 5, 6, 7]
    assert {step: ws.load(run.path(step))["w"][0] for step in run.steps()} == {2: 2, 4: 4, 6: 6, 8: 8}


def test_training_on_after_a_rollback_in_the_same_step_is_refused(tmp_path):
    train(tmp_path, 2)
    with ws.Run(tmp_path, state_of()) as run, pytest.raises(ws.Error, match="Put `continue`"):
        for step in run.loop(3):
            if step == 2 and run.steps() == [1, 2]:
                run.rollback(1)
            run.state["w"] += 1
    assert run.steps() == [1] and heads(tmp_path) == {1}


@pytest.mark.parametrize("step", [None, 1])
def test_a_resume_within_the_loop_is_refused_before_it_changes_anything(step, tmp_path):
    train(tmp_path, 2)
    with ws.Run(tmp_path, state_of()) as run, pytest.raises(ws.Error, match="call rollback"):
        for _ in run.loop(5):
            run.state["w"] += 1
            run.resume(step)
    assert run.state["w"][0] == 3


@pytest.mark.filterwarnings("ignore:.*sets the later")
def test_a_loop_that_was_left_allows_a_resume_and_then_cannot_go_on(tmp_path):
    train(tmp_path, 2)
    with ws.Run(tmp_path, state_of()) as run:
        steps = run.loop(5)
        for _ in steps:
            break
        assert run.resume(1) == 1
        with pytest.raises(ws.Error, match="call rollback"):
            next(steps)


def test_a_rollback_spares_its_step_from_the_mirrors_last_pruning(tmp_path, monkeypatch):
    options = {"mirror": tmp_path / "far", "keep": ws.keep.last(1), "mirror_keep": ws.keep.last(2)}
    train(tmp_path / "a", 3, **options)
    monkeypatch.setattr("warmstart.run.mirror.thread.start_thread", lambda work: False)  # it copies only in a wait
    with ws.Run(tmp_path / "a", state_of(), **options) as run:
        run.save(run.resume() + 1)  # whose copy would put step 2 out of the mirror
        run.rollback(2)
    assert heads(tmp_path / "a") == heads(tmp_path / "far") == {2}


def test_a_failed_rollback_changes_nothing(tmp_path):
    train(tmp_path, 3)
    flip(next((tmp_path / "step-000001").glob("*.safetensors")), -1)
    before = support.contents(tmp_path)
    with ws.Run(tmp_path, state_of()) as run:
        with pytest.raises(ws.CorruptError):
            run.rollback(1)
        with pytest.raises(FileNotFoundError, match="the run has: 1, 2, 3"):
            run.rollback(7)
    assert support.contents(tmp_path) == before


def test_a_rollback_is_undone_by_one_to_a_step_that_is_renamed_back(tmp_path):
    train(tmp_path, 3)
    with ws.Run(tmp_path, state_of()) as run:
        run.rollback(1)
        with pytest.raises(FileNotFoundError, match="rename it to step-000003"):
            run.rollback(3)
        (tmp_path / "step-000003.superseded").rename(tmp_path / "step-000003")
        run.rollback(3)
    assert heads(tmp_path) == {3}


def test_a_step_that_is_put_back_by_hand_stays_left_behind(tmp_path):
    train(tmp_path, 4)
    with ws.Run(tmp_path, state_of()) as run:
        run.rollback(2)
    (tmp_path / "step-000004.superseded").rename(tmp_path / "step-000004")
    assert heads(tmp_path) == {2}
    shutil.rmtree(tmp_path / "step-000001"), shutil.rmtree(tmp_path / "step-000002")
    (tmp_path / "step-000004.superseded").rename(tmp_path / "step-000004")
    with pytest.raises(ws.CorruptError, match="only steps that the run has left behind"):
        train(tmp_path, 5)


def test_the_steps_stand_in_for_a_damaged_record_until_a_save_writes_it_anew(tmp_path):
    train(tmp_path, 4)
    with ws.Run(tmp_path, state_of()) as run:
        run.rollback(1)
    train(tmp_path, 2)
    (tmp_path / "step-000004.superseded").rename(tmp_path / "step-000004")
    flip(tmp_path / RECORD, 40)
    with pytest.warns(UserWarning, match="head.json .* cannot be read") as heard:
        assert heads(tmp_path) == {2}
    assert heard[0].filename == __file__ and train(tmp_path, 3).steps() == [1, 2, 3]


def test_steps_that_cannot_be_set_aside_stay_left_behind_though_the_record_is_damaged(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    train(tmp_path, 4)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="cannot be set aside"):
        patch.setattr("warmstart.stores.local.LocalPath.rename_folder", refuse)
        with ws.Run(tmp_path, state_of()) as run:
            run.rollback(1)
    flip(tmp_path / RECORD, 40)
    with pytest.warns(UserWarning, match="head.json .* cannot be read"):
        assert heads(tmp_path) == {1}


def test_steps_of_the_release_before_tell_the_head_by_themselves(tmp_path):
    """It was killed after it had gone back to step 10 and saved 11, with one of the later steps yet to be set aside."""
    shutil.copytree(pathlib.Path(__file__).parents[1] / "golden/3a175f0/killed-rollback", tmp_path / "run")
    assert ws.Run(tmp_path / "run").steps() == [10, 11] and heads(tmp_path / "run") == {-11}
    assert ws.load(tmp_path / "run/step-000030.superseded")["w"][0] == 30


def test_a_record_that_has_outlived_its_steps_binds_no_new_run(tmp_path):
    train(tmp_path, 3)
    with ws.Run(tmp_path, state_of()) as run:
        run.rollback(2)
    for folder in tmp_path.glob("step-*"):
        shutil.rmtree(folder)
    train(tmp_path, 1)
    assert heads(tmp_path) == {1}


def test_cp_takes_a_rollback_along_and_a_stale_source_never_undoes_one(tmp_path, root):
    train(tmp_path / "run", 4)
    shutil.copytree(tmp_path / "run", tmp_path / "stale")
    commands.run("cp", tmp_path / "run", f"{root}/copy")
    with ws.Run(tmp_path / "run", state_of()) as run:
        run.rollback(2)
    for source in ("run", "stale"):
        commands.run("cp", tmp_path / source, f"{root}/copy")
        assert heads(f"{root}/copy") == {2}


def test_cp_puts_no_earlier_save_of_a_step_over_a_later_one(tmp_path):
    train(tmp_path / "run", 2)
    shutil.copytree(tmp_path / "run", tmp_path / "stale")
    with ws.Run(tmp_path / "run", state_of()) as run:
        run.resume()
        run.state["w"][:] = -2
        run.save(2)
    commands.run("cp", tmp_path / "stale", tmp_path / "run")
    assert heads(tmp_path / "run") == {-2}


@pytest.mark.filterwarnings("ignore:warmstart")
def test_a_save_that_was_left_behind_is_set_aside_and_not_saved_over(tmp_path):
    train(tmp_path / "a", 2, mirror=tmp_path / "far")
    with ws.Run(tmp_path / "a", state_of()) as run:
        run.resume()
        run.state["w"][:] = -2
        run.save(2)
    with ws.Run(tmp_path / "b", state_of(), mirror=tmp_path / "far") as run:
        run.rollback(2)
        run.save(3)
    with ws.Run(tmp_path / "a", state_of(), mirror=tmp_path / "far") as run:
        run.save(run.resume(2))
    assert [ws.load(tmp_path / "a" / name)["w"][0] for name in ("step-000002", "step-000002.superseded")] == [2, -2]


def test_ls_shows_the_forks_and_the_head(tmp_path):
    train(tmp_path, 4)
    with ws.Run(tmp_path, state_of()) as run:
        run.rollback(2)
        run.finish()
        run.save(3)
    listed = commands.run("ls", tmp_path, "--json")
    (fork,) = listed["forks"]
    assert (listed["head"], listed["finished"], fork["after_step"]) == (3, True, 2)
    assert fork["left_behind"] == ["step-000003.superseded", "step-000004.superseded"]
    *_, forked, head = support.cli("ls", tmp_path)[1].splitlines()
    assert forked.startswith("fork after step 2, 20") and head == "head: step 3, at which the run has finished"


def test_a_loader_goes_back_too_and_its_old_iterator_is_refused(tmp_path):
    loader = support.need("torchdata.stateful_dataloader").StatefulDataLoader(list(range(9)), batch_size=None)
    seen = []
    with ws.Run(tmp_path, {"data": loader}, every=2) as run:
        steps, batches = run.loop(5), iter(loader)
        for _ in steps:
            seen.append(next(batches))
            if seen == [0, 1, 2, 3]:
                run.rollback(2)
                with pytest.raises(ws.Error, match="make a new iterator"):
                    next(batches)
                batches = iter(loader)
    assert seen == [0, 1, 2, 3, 2, 3, 4]


# start_from


@pytest.mark.parametrize("options", [{"ignore": ["moments"]}, {"strict": False}], ids=str)
@pytest.mark.filterwarnings("ignore::warmstart.PartialRestoreWarning")
def test_the_options_that_start_from_needs_do_not_spoil_later_resumes(options, tmp_path):
    ws.save(state_of(5), tmp_path / "step_30.safetensors")
    for stop in (32, 34):
        state = {"model": state_of(), "moments": np.zeros(1)}
        with ws.Run(tmp_path / "new", state, start_from=tmp_path / "step_30.safetensors") as run:
            for _ in run.loop(stop, rename={"": "model"}, **options):
                state["model"]["w"] += 1
                state["moments"] += 1
    assert run.steps() == [30, 32, 34] and (state["model"]["w"][0], state["moments"][0]) == (9, 4)


def test_the_options_that_start_from_needs_do_not_hide_a_later_change_of_the_state(tmp_path):
    ws.save(state_of(5), origin := tmp_path / "weights.safetensors")
    with ws.Run(tmp_path / "new", state_of(), start_from=origin) as run:
        run.resume(strict=False)
    run = ws.Run(tmp_path / "new", {"renamed": np.zeros(4)}, start_from=origin)
    with run, pytest.raises(ws.MismatchError, match="are for start_from"):
        run.resume(strict=False)


@pytest.mark.parametrize("origin", ["old", "old/step-000002", "weights.safetensors"])
def test_a_run_starts_from_a_checkpoint_once_and_outlives_it(origin, tmp_path, root):
    train(tmp_path / "old", 2)
    ws.save(state_of(2), tmp_path / "weights.safetensors")
    first = 0 if origin.startswith("weights") else 2
    with ws.Run(f"{root}/new", state_of(), start_from=tmp_path / origin) as run:
        assert run.resume() == first and run.steps() == [first]
    shutil.rmtree(tmp_path / "old"), (tmp_path / "weights.safetensors").unlink()
    run = train(f"{root}/new", first + 2, start_from=tmp_path / origin, keep=ws.keep.last(1))
    assert run.steps() == [first + 2] and run.state["w"][0] == 4


def test_a_fork_takes_neither_the_end_nor_the_scores_of_its_parent(tmp_path):
    with ws.Run(tmp_path / "old", state_of(5)) as run:
        run.finish()
        run.save(5, {"loss": 0.0})
    run = train(tmp_path / "new", 6, start_from=tmp_path / "old")
    assert run.metrics() == {5: {}, 6: {}} and not run.finished


def test_start_from_yields_to_the_runs_own_step_in_the_mirror(tmp_path):
    train(tmp_path / "old", 2)
    train(tmp_path / "a", 4, start_from=tmp_path / "old", mirror=tmp_path / "far")
    assert heads(tmp_path / "b", start_from=tmp_path / "old", mirror=tmp_path / "far") == {4}


def test_start_from_is_never_ignored(tmp_path):
    with ws.Run(tmp_path / "new", state_of(), start_from=tmp_path / "misspelt") as run:
        for attempt in (lambda: run.save(1), run.resume, lambda: run.loop(3), lambda: run.save(1)):
            with pytest.raises((ws.Error, FileNotFoundError), match="start_from|misspelt"):
                attempt()
    assert run.steps() == []


def test_a_step_is_refused_as_a_runs_folder(tmp_path):
    train(tmp_path, 1)
    before = support.contents(tmp_path)
    with pytest.raises(ws.Error, match="start_from="):
        train(tmp_path / "step-000001", 2)
    assert support.contents(tmp_path) == before


@pytest.mark.parametrize("link", ["folder", "files", "another disk", "cut short"])
def test_a_linked_step_becomes_the_runs_own_at_its_first_resume(link, tmp_path, monkeypatch):
    with ws.Run(tmp_path / "old", state_of(2)) as run:
        run.finish()
        run.save(2)
    old, new = tmp_path / "old/step-000002", tmp_path / "new/step-000002"
    new.parent.mkdir()
    if link in ("files", "cut short"):
        folder = new if link == "files" else new.with_name(".step-000002.detaching")
        shutil.copytree(old, folder, copy_function=os.symlink)
    else:
        new.symlink_to("../old/step-000002")
    if link == "another disk":
        monkeypatch.setattr(os, "link", lambda *args: (_ for _ in ()).throw(OSError(errno.EXDEV, "Cross-device link")))
    with ws.Run(new.parent, state_of()) as run:
        assert run.resume() == 2 and not run.finished
    assert ws.load(old)["w"][0] == 2
    shutil.rmtree(tmp_path / "old")
    assert train(new.parent, 3).state["w"][0] == 3


@pytest.mark.filterwarnings("ignore:.*another history")
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_linked_step_that_is_never_resumed_is_left_alone_by_pruning(link, tmp_path):
    train(tmp_path / "other", 1)
    train(tmp_path / "run", 3, keep=ws.keep.last(1))
    theirs, ours = tmp_path / "other/step-000001", tmp_path / "run/step-000001"
    shutil.copytree(theirs, ours, copy_function=link) if link else ours.symlink_to(theirs)
    before = support.contents(tmp_path / "other")
    assert train(tmp_path / "run", 5, keep=ws.keep.last(1)).steps() == [1, 5]
    assert ws.load(ours)["w"][0] == 1 and support.contents(tmp_path / "other") == before


# finish


def finishing(run, how):
    for step in run.loop(3 if how == "after the loop" else 10):
        run.state["w"] += 1
        if step == 2 and how != "after the loop":
            run.finish()
            if how == "break":
                break
    if how == "after the loop":
        run.finish()


@pytest.mark.parametrize("how", ["in a step", "break", "after the loop"])
def test_a_finished_run_gives_its_last_state_and_no_more_steps_until_a_rollback(how, tmp_path):
    with ws.Run(tmp_path / "a", state_of(), every=2, mirror=tmp_path / "far") as run:
        finishing(run, how)
    assert run.finished and not run.preempted and run.steps() == [2, 3]
    run = train(tmp_path / "b", 10, mirror=tmp_path / "far")
    assert run.finished and run.state["w"][0] == 3 and run.steps() == []
    with ws.Run(tmp_path / "b", state_of(), mirror=tmp_path / "far") as run:
        run.rollback(3)
        assert not run.finished
    assert train(tmp_path / "a", 5, mirror=tmp_path / "far").state["w"][0] == 5


@pytest.mark.parametrize("how", ["restore", "resume"])
def test_loading_the_best_weights_after_a_finish_and_a_break_does_not_change_the_last_step(how, tmp_path):
    with ws.Run(tmp_path, state_of(), every=2) as run:
        finishing(run, "break")
        ws.restore(run.state, run.path(2)) if how == "restore" else run.resume(2)
    run = train(tmp_path, 10)
    assert run.finished and run.steps() == [2, 3] and run.state["w"][0] == 3


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_finish_without_training_since_the_last_save_ends_at_that_step(goes_back, tmp_path):
    with ws.Run(tmp_path, state_of(), every=2) as run:
        for step in run.loop(10):
            if step == 2 + goes_back:
                run.rollback(2) if goes_back else None
                run.finish()
                if not goes_back:
                    break
            else:
                run.state["w"] += 1
    run = train(tmp_path, 10)
    assert run.finished and run.steps() == [2] and run.state["w"][0] == 2


def test_a_finish_after_a_loop_that_was_preempted_does_not_end_the_run(tmp_path):
    for stop_at in (2, None, None):
        with ws.Run(tmp_path, state_of()) as run:
            for step in run.loop(5):
                run.state["w"] += 1
                run.preempted = step == stop_at
            run.finish()
        assert run.finished == (stop_at is None)
    assert run.steps() == [3, 5]


def test_a_finish_without_a_resume_displaces_no_step(tmp_path):
    train(tmp_path, 2)
    with pytest.raises(ws.Error, match="no step to finish at"), ws.Run(tmp_path, state_of()) as run:
        run.finish()
    assert run.steps() == [1, 2]


def test_finish_makes_a_save_due_in_a_loop_of_your_own(tmp_path):
    with ws.Run(tmp_path, state_of(), every=100) as run:
        for step in range(run.resume(), 10):
            if step == 3:
                run.finish()
            if run.due(step + 1):
                run.save(step + 1)
            if run.finished:
                break
    assert run.steps() == [4] and train(tmp_path, 10).finished


@pytest.mark.parametrize("end", ["", "raise ValueError"])
def test_a_run_that_is_never_closed_finishes_at_exit_unless_the_program_fails(end, tmp_path):
    code = f"""
        import sys, warmstart as ws
        run = ws.Run(sys.argv[1], {{"n": 1}})
        for step in run.loop(9):
            run.finish()
            run.state["n"] += 1
            break
        {end}
    """
    support.python(code, tmp_path, check=False)
    assert ws.Run(tmp_path).steps() == ([] if end else [1])


# Never afresh by mistake


@pytest.mark.filterwarnings("ignore:.*tried again")
def test_a_mirror_under_an_absent_mount_is_not_taken_for_an_empty_one(tmp_path):
    mirror = tmp_path / "mnt/team/gpt"
    (tmp_path / "mnt").mkdir()
    with pytest.raises(OSError, match="not mounted.*make the folder"):
        train(tmp_path / "a", 1, mirror=mirror)
    with pytest.raises(OSError, match="not mounted"), ws.Run(tmp_path / "a", state_of(), mirror=mirror) as run:
        run.save(1)
    assert not os.listdir(tmp_path / "mnt")
    mirror.mkdir(parents=True)
    train(tmp_path / "a", 2, mirror=mirror)
    assert ws.Run(mirror).steps() == [1, 2]


def test_a_mirror_right_under_an_absent_mount_that_fstab_names_is_refused(tmp_path, monkeypatch):
    (tmp_path / "mnt").mkdir()
    (tmp_path / "fstab").write_text(f"# shares\n\nserver:/team {tmp_path}/mnt/ nfs defaults 0 0\n")
    monkeypatch.setattr("warmstart.stores.local._FSTAB", tmp_path / "fstab")
    with pytest.raises(OSError, match="not mounted"):
        train(tmp_path / "a", 1, mirror=tmp_path / "mnt/gpt")


def test_a_named_step_is_not_called_missing_while_the_mirror_is_away(tmp_path):
    (tmp_path / "far").write_text("a file is in the way")
    run = ws.Run(tmp_path / "a", state_of(), mirror=tmp_path / "far")
    with pytest.raises(OSError, match="far cannot be read, so that may be there") as raised, run:
        run.resume(10)
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_resume_looks_again_when_the_job_before_prunes_what_it_has_listed(tmp_path, monkeypatch):
    far, scandir = tmp_path / "far", os.scandir
    for look in range(1, 7):
        old = ws.Run(tmp_path / f"a{look}", state_of(10), mirror=far / str(look), keep=ws.keep.last(1))
        far.mkdir(exist_ok=True)
        old.save(10), old.wait()
        looks = []

        def racing(path, old=old, look=look, looks=looks):
            listing = list(scandir(path))
            if str(path) == str(far / str(look)) and looks.append(path) is None and len(looks) == look:
                old.save(20), old.close()
            return contextlib.nullcontext(listing)

        with monkeypatch.context() as patch, ws.Run(tmp_path / f"b{look}", state_of(), mirror=far / str(look)) as run:
            patch.setattr(os, "scandir", racing)
            assert run.resume() in (10, 20)
            patch.undo()
            old.close()
