"""Pruning deletes no step that is needed, and neither it nor the mirror stops at one bad entry or a full disk."""

import collections
import errno
import os
import random

import numpy as np
import pytest
import support
from support import commands, flip

import warmstart as ws
from warmstart.series.history import Summary
from warmstart.series.ledger import Ledger

pytestmark = pytest.mark.usefixtures("no_other_warnings")
INDEX = "model.safetensors.index.json"


def train(folder, stop, *, nan_from=None, mask=0.0, waits=False, **options):
    state = {"w": np.zeros(4), "frozen": np.ones(9000), "mask": np.full(2, mask)}
    with ws.Run(folder, state, every=1, **options) as run:
        for step in run.loop(stop):
            state["w"] += np.nan if step + 1 == nan_from else 1
            if waits:
                run.wait()
    return run


def failing(monkeypatch, names, is_hit, code):
    """Make functions of `os` fail for some paths."""

    def wrapped(real):
        def call(*args, **kwargs):
            if any(isinstance(each, (str, os.PathLike)) and is_hit(str(each), args) for each in args[:2]):
                raise OSError(code, os.strerror(code), str(args[0]))
            return real(*args, **kwargs)

        return call

    for name in names:
        monkeypatch.setattr(os, name, wrapped(getattr(os, name)))


# The last finite step


@pytest.mark.parametrize("mask", [0.0, -np.inf])
@pytest.mark.parametrize("compress", [False, True])
def test_the_newest_finite_step_stays_in_both_homes_over_restarts(mask, compress, tmp_path):
    options = {"keep": ws.keep.last(2), "mirror": tmp_path / "far", "mask": mask, "compress": compress}
    train(tmp_path / "a", 7, nan_from=4, **options)
    assert train(tmp_path / "a", 9, **options).steps() == ws.Run(tmp_path / "far").steps() == [3, 8, 9]
    with ws.Run(tmp_path / "a", {"w": np.zeros(4)}, mirror=tmp_path / "far") as run:
        run.rollback(3, ignore=["frozen", "mask"])
    assert train(tmp_path / "a", 6, **options).steps() == [5, 6]


def test_a_small_infinity_that_goes_as_the_weights_turn_to_nan_hides_nothing(tmp_path):
    with ws.Run(tmp_path, keep=ws.keep.last(1)) as run:
        for step, (weight, best) in enumerate([(1.0, np.inf), (np.nan, 0.5), (np.nan, 0.5)]):
            run.state = {"w": np.full(4, weight), "best": np.array([best])}
            run.save(step)
    assert run.steps() == [0, 2] and "step-000002: some of its tensors have turned" in commands.run("ls", tmp_path)


def test_prune_spares_the_newest_finite_checkpoint_of_any_tool_and_says_why_each_stays(tmp_path):
    torch = support.need("torch")
    for step in range(1, 7):
        torch.save({"w": torch.full((2,), torch.nan if step > 3 else 1.0)}, tmp_path / f"step_{step}.pt")
    (tmp_path / "best").symlink_to("step_1.pt")
    assert support.cli("prune", tmp_path, "--last", "1", "--every", "5", "--dry-run")[1].splitlines()[:-1] == [
        "would keep step_1.pt: the link best leads to it",
        "would remove step_2.pt",
        "would keep step_3.pt: newest with finite weights",
        "would remove step_4.pt",
        "would keep step_5.pt: a multiple of 5",
        "would keep step_6.pt: newest, one of the last 1",
    ]


def test_a_feed_keeps_its_newest_finite_full_version(tmp_path):
    state = {"w": np.zeros(4)}
    with ws.Publisher(tmp_path, state, full_every=1, keep=ws.keep.last(1)) as publisher:
        for version in range(1, 6):
            state["w"] += np.nan if version == 3 else 1
            publisher.publish(version)
    assert [row["step"] for row in commands.run("ls", tmp_path, "--json")["steps"]] == [2, 5]


def test_a_ledger_that_stops_looking_at_some_steps_decides_as_a_fresh_one():
    for seed in range(60):
        rng = random.Random(seed)
        policy = ws.keep.every(rng.randint(1, 4)) | ws.keep.last(rng.randint(1, 3)) | ws.keep.best("n", 2, "max")
        ledger, present = Ledger(policy), {}
        for step in range(40):
            metrics = b'{"n":%d}' % rng.randrange(50)
            present[step] = Summary(step, is_own=True, time=1.0, encoded_metrics=metrics, not_finite=0)
            ledger.add(present[step])
            if rng.random() < 0.1:
                ledger.drop(present.pop(rng.choice(list(present))).step)
            unwanted = ledger.unwanted()
            assert unwanted == Ledger(policy, present.values()).unwanted()
            for each in unwanted:
                ledger.drop(present.pop(each).step)


# Its own history


def test_a_run_that_never_resumed_prunes_only_what_it_has_saved(tmp_path):
    train(tmp_path, 2)
    with ws.Run(tmp_path, {"other": np.ones(2)}, keep=ws.keep.last(1)) as run:
        run.save(10), run.save(11)
    with ws.Run(tmp_path, run.state, keep=ws.keep.last(1)) as run:
        run.save(run.resume() + 1)
    with run:  # the same Run again
        run.save(13)
    assert run.steps() == [1, 2, 13]
    commands.run("prune", tmp_path, "--last", "1")
    assert run.steps() == [13]


# Shared shards


POLICIES = {
    "all": None,
    "last 2": ws.keep.last(2),
    "last 3": ws.keep.last(3),
    "milestones": ws.keep.last(1) | ws.keep.every(4),
}


def largest_shards(folder):
    return [max(step.glob("*.safetensors"), key=os.path.getsize) for step in sorted(folder.glob("step-*"))]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_shard_that_several_steps_share_is_stored_twice_and_no_more(policy, tmp_path):
    held = set()  # open, so that no inode is used again
    for stop in range(1, 13):
        train(tmp_path / "a", stop, keep=POLICIES[policy], mirror=tmp_path / "far")
        for home in ("a", "far") if stop > 2 else ():
            shards = [each for each in largest_shards(tmp_path / home) if each.parent.name != "step-000001"]
            assert len({shard.stat().st_ino for shard in shards}) == min(len(shards), 2)
            held |= {(home, shard.stat().st_mtime_ns) for shard in shards}
    assert len(held) <= (4 if policy != "milestones" else 10)


def test_one_bad_sector_leaves_a_step_after_prune_and_in_a_copy(tmp_path):
    train(tmp_path / "run", 9)
    commands.run("cp", tmp_path / "run", tmp_path / "copy")
    commands.run("prune", tmp_path / "run", "--last", "2")
    for home in ("run", "copy"):
        flip(largest_shards(tmp_path / home)[-1], -1)
        with pytest.warns(UserWarning, match="passed over"):
            assert 4 <= train(tmp_path / home, 0).state["w"][0] < 9


# Bad entries


@pytest.mark.parametrize("home", ["a", "far"])
def test_a_step_that_cannot_be_removed_is_reported_once_and_removed_when_it_can_be(home, tmp_path, monkeypatch):
    options = {"keep": ws.keep.last(1), "mirror": tmp_path / "far", "waits": True}
    train(tmp_path / "a", 1, **options)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="step-000001 .* cannot be removed") as heard:
        failing(patch, ["replace", "unlink"], lambda path, _: f"{home}/step-000001/" in path, errno.EACCES)
        train(tmp_path / "a", 6, **options)
    assert len(heard) == 1 and ws.Run(tmp_path / home).steps() == [1, 6]
    train(tmp_path / "a", 7, **options)
    assert ws.Run(tmp_path / "a").steps() == ws.Run(tmp_path / "far").steps() == [7]


@pytest.mark.parametrize("file", [INDEX, "model-00001-of-00002.safetensors", ""])
@pytest.mark.parametrize("home", ["a", "far"])
@pytest.mark.filterwarnings("ignore:warmstart.*(cannot be|no sound index)")
def test_an_old_step_that_cannot_be_read_stops_nothing(home, file, tmp_path, monkeypatch):
    train(tmp_path / "a", 3, mirror=tmp_path / "far" if home == "far" else None)
    bad = str(tmp_path / home / "step-000001" / file)
    with monkeypatch.context() as patch:
        failing(
            patch, ["open", "scandir", *([] if file else ["stat"])], lambda path, _: path.startswith(bad), errno.EIO
        )
        run = train(tmp_path / "a", 5, mirror=tmp_path / "far", keep=ws.keep.last(4) | ws.keep.every(1))
        assert run.latest() == ws.load(tmp_path / "far")["w"][0] == 5 and {2, 3, 4, 5} <= run.metrics().keys()


@pytest.mark.filterwarnings("default:warmstart")
def test_prune_and_cp_go_on_past_a_bad_step_and_say_so(tmp_path, monkeypatch):
    train(tmp_path / "run", 4)
    failing(monkeypatch, ["open", "replace"], lambda path, _: f"run/step-000002/{INDEX}" in path, errno.EIO)
    failing(monkeypatch, ["replace"], lambda path, _: "run/step-000001/" in path, errno.EACCES)
    assert "step-000002" in commands.run("cp", tmp_path / "run", tmp_path / "copy", code=1)
    assert "step-000001" in commands.run("prune", tmp_path / "run", "--last", "1", code=2)
    assert ws.Run(tmp_path / "copy").steps() == [1, 3, 4] and ws.Run(tmp_path / "run").steps() == [1, 2, 4]


@pytest.mark.filterwarnings("ignore:.*cannot be read")
def test_an_older_step_never_stands_in_for_one_that_cannot_be_read(tmp_path, monkeypatch):
    train(tmp_path, 2)
    failing(monkeypatch, ["stat", "open", "scandir"], lambda path, _: "step-000002/" in f"{path}/", errno.EACCES)
    with pytest.raises(OSError, match="denied"):
        ws.load(tmp_path)
    with pytest.raises(OSError, match="denied"):
        train(tmp_path, 3)


# Full disks


def creates(path, args):
    return bool(args[1] & os.O_CREAT) and not os.path.exists(path)


@pytest.mark.parametrize("has_a_lock_file", [True, False])
@pytest.mark.filterwarnings("ignore:.*stored a second time")
def test_prune_needs_no_room(has_a_lock_file, tmp_path, monkeypatch):
    train(tmp_path, 4)
    if not has_a_lock_file:
        (tmp_path / ".lock").unlink()
    failing(monkeypatch, ["open"], creates, errno.ENOSPC)
    commands.run("prune", tmp_path, "--last", "2")
    assert ws.Run(tmp_path).folders() == {"step-000003": "committed", "step-000004": "committed"}


@pytest.mark.filterwarnings("ignore:warmstart")
@pytest.mark.parametrize("restarts", [False, True])
def test_a_disk_that_an_outage_has_filled_recovers_with_the_next_save(restarts, tmp_path, monkeypatch):
    local, far, is_away = tmp_path / "a", tmp_path / "far", [True]

    def is_full(path, args):
        return path.startswith(f"{local}/step") and creates(path, args) and len(list(local.glob(f"*/{INDEX}"))) >= 3

    def opened():
        run = ws.Run(local, {"w": np.zeros(2)}, mirror=far, keep=ws.keep.last(1), mirror_keep=ws.keep.every(1))
        run.resume()
        return run

    run = opened()
    failing(monkeypatch, ["open"], is_full, errno.ENOSPC)
    failing(monkeypatch, ["scandir", "mkdir"], lambda path, _: is_away and path.startswith(str(far)), errno.EIO)
    for step in (1, 2, 3):
        run.save(step).result()
    with pytest.raises(OSError, match="No space"):
        run.save(4).result()
    if restarts:
        with pytest.raises(OSError, match="mirror"):
            run.close()
    is_away.clear()
    with opened() if restarts else run as run:
        run.save(4).result()
    assert run.steps() == [4] and ws.Run(far).steps() == [1, 2, 3, 4]


# The mirror


@pytest.mark.parametrize("mirror_keep", [None, ws.keep.every(1)], ids=["like keep", "its own"])
def test_a_lost_shard_is_sent_again_before_its_step_is_pruned_or_the_job_ends(mirror_keep, tmp_path):
    keep = ws.keep.last(6) if mirror_keep else None
    with ws.Run(tmp_path / "a", {"w": np.zeros(2)}, mirror=tmp_path / "far", keep=keep, mirror_keep=mirror_keep) as run:
        for step in range(1, 10):
            run.state["w"] += 1
            run.save(step), run.wait()
            if step == 6:
                next((tmp_path / "far/step-000001").glob("*.safetensors")).unlink()
    assert ws.load(tmp_path / "far/step-000001")["w"][0] == 1 and run.steps()[0] == (4 if keep else 1)


def counting_looks(monkeypatch):
    def counted(real):
        return lambda *args, **kwargs: (looks.update([args[0]]), real(*args, **kwargs))[1]

    looks = collections.Counter()
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("warmstart.run.mirror.thread.start_thread", lambda work: False)  # so that the counts repeat
    for name in ("scandir", "listdir", "stat", "open"):
        monkeypatch.setattr(os, name, counted(getattr(os, name)))
    return looks


def test_a_save_and_its_copy_look_at_no_more_files_when_many_steps_are_kept(tmp_path, monkeypatch):
    looks, counts = counting_looks(monkeypatch), []
    keep = ws.keep.every(2) | ws.keep.last(2)
    with ws.Run(tmp_path / "a", {"w": np.zeros(2)}, mirror=tmp_path / "far", keep=keep) as run:
        for step in range(80):
            looks.clear()
            run.state["w"] += 1
            run.save(step), run.wait()
            counts.append(looks.total())
    assert counts[-1] == counts[19] and len(ws.Run(tmp_path / "far").steps()) == 41


def test_a_backlog_takes_looks_in_proportion_to_it(tmp_path, monkeypatch):
    looks, counts = counting_looks(monkeypatch), []
    for count in (15, 60):
        train(tmp_path / f"a{count}", count, link=False)
        looks.clear()
        train(tmp_path / f"a{count}", count, mirror=tmp_path / f"far{count}")
        counts.append((looks.total(), looks[str(tmp_path / f"a{count}")]))
    (few, few_listings), (many, many_listings) = counts
    assert many < 4.2 * few and many_listings == few_listings
