"""Runs seeded histories against the oracle: python -m simulation FIRST_SEED COUNT, with tests/ on the path.

A history is a row of up to twelve events. The histories of one seed form a tree: each is an earlier one and one event
more, and is checked after that event. So many kinds of trouble are tried from the same state.
"""

import contextlib
import functools
import io
import json
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter

import warmstart as ws
from simulation import faults
from simulation.faults import Broken, Faults, Killed
from simulation.job import Job, new_state
from simulation.world import World, looking, seen, told
from warmstart import cli
from warmstart.series import memory_folder

HISTORIES_OF_A_SEED, LONGEST = 50, 12


@contextlib.contextmanager
def under(world, **trouble):
    before, faults.current = faults.current, Faults(world.root, has_locks=world.has_locks, **trouble)
    try:
        with contextlib.suppress(Killed):
            yield faults.current
    finally:
        world.story += [f"  it met: {', '.join(sorted(faults.current.happened))}"] if faults.current.happened else []
        seen.update(faults.current.happened)
        faults.current = before


def a_job(world, rng):
    machine, other = rng.sample("ab", 2)
    has_memory = world.has_memory and rng.random() < 0.8
    with looking():
        for each in (machine, other):
            os.makedirs(world.memory_of(each), exist_ok=True)
    memory_folder.ROOT = world.memory_of(machine)
    job, trouble = Job(world, rng, machine, has_mirror=rng.random() < 0.85, has_memory=has_memory), {}
    kind = rng.choices(["none", "kill", "outage", "full", "freeze"], [6, 6, 3, 2, 0 if world.has_locks else 6])[0]

    def intrude():
        job.note_rollback()
        with under(world):
            Job(world, rng, other, has_mirror=True).live(is_plain=True)
        job.note_call()  # which now goes on

    def between():
        if kind == "outage" and rng.random() < 0.4:
            now.away = () if now.away else (world.path("mirror"),)
        if kind == "full" and rng.random() < 0.6:
            now.full = world.path(rng.choice(job.homes)) + "/"

    if kind == "kill":
        trouble = {"kill_at": rng.randint(1, rng.choice([15, 50, 120]))}
    elif kind == "outage" and rng.random() < 0.6:
        trouble = {"away": (world.path("mirror"),)}
    elif kind == "freeze":
        trouble = {"freeze_at": rng.randint(1, rng.choice([40, 150])), "meanwhile": intrude}
    with under(world, **trouble) as now:
        job.live(between=between)
    return {*job.homes, *([other] if "freeze" in now.happened else [])}


def a_lost_node(world, rng):
    forget(world, machine := rng.choice("ab"))
    world.story.append(f"{machine} is lost")
    return []


def a_reboot(world, rng):
    shutil.rmtree(world.memory_of(machine := rng.choice("ab")), ignore_errors=True)
    world.forget_memory(machine)
    world.story.append(f"{machine} has lost its memory")
    return []


def forget(world, home):
    shutil.rmtree(world.path(home), ignore_errors=True)
    world.settle(home, 0)
    world.forget_memory(home)  # which is still there, and must not be resumed


def command(world, *words):
    world.story.append(f"warmstart {' '.join(words)}".replace(f"{world.root}/", ""))
    said = io.StringIO()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        cli.main(words)


def a_prune(world, rng):
    home = rng.choice(["a", "b", "mirror"])
    trouble = rng.choice([{}, {"kill_at": rng.randint(1, 12)}, {"full": world.path(home) + "/"}])
    head = world.check_readers(home)
    if head is not None:
        memory_folder.ROOT, world.surely_in_memory[home] = world.memory_of(home), None
        with under(world, **trouble), world.watching(home, by_command=True):
            command(world, "prune", world.path(home), "--last", str(world.last))
        assert world.check_readers(home) == head, "prune: it has changed the head"
    return []


def a_copy(world, rng):
    """The backup ends with the head that it and the source would agree on."""
    source = rng.choice(["a", "b", "mirror"])
    if (head := world.check_readers(source)) is None:
        return []
    if {save.line()[-1] for save in world.present(source, "backup")} != {head.line()[-1]}:
        forget(world, "backup")  # another run's steps would stay there
    heads, turns = world.heads(source, "backup"), world.turns_in(source, "backup")
    world.maybe["backup"] |= turns
    world.takers["backup"] |= heads - {None}
    with under(world, kill_at=rng.choice([0, 0, rng.randint(1, 40)])) as now, world.watching("backup"):
        command(world, "cp", world.path(source), world.path("backup"))
    if not now.happened:
        world.known["backup"], world.takers["backup"] = min(turns), frozenset()
        assert (copy := world.check_readers("backup")) in heads, f"cp: it gave {told([copy])}, and not {told(heads)}"
    return ["backup"]


def a_fork(world, rng):
    """A new run starts from a home's head, and a follower of that home ends there."""
    home = rng.choice(["a", "b", "mirror"])
    if (head := world.check_readers(home)) is not None and hasattr(ws.Run, "rollback"):
        world.story.append(f"a fork of {home}")
        assert list(ws.Run(world.path(home)).follow(0))[-1] == head.step, "follow: it does not end at the head"
        with ws.Run(world.path("fork"), new_state(), start_from=world.path(home)) as run:
            assert (run.resume(), run.state["save"][0]) == (head.step, head.number), "fork: it is not of the head"
        shutil.rmtree(world.path("fork"))
    return []


EVENTS = {a_job: 14, a_lost_node: 1, a_prune: 1.5, a_copy: 1.5, a_fork: 0.5}
EVENTS_WITH_MEMORY = {**EVENTS, a_reboot: 1}


def one_more_event(world, rng):
    events = EVENTS_WITH_MEMORY if world.has_memory else EVENTS
    (event,) = rng.choices(list(events), list(events.values()))
    seen[event.__name__] += 1
    for home in sorted(event(world, rng)):
        world.check_readers(home)


def files_in(folder):
    """Give a folder as nested dicts. A file is its bytes and its time, by which its links are known."""
    found = {}
    for entry in os.scandir(folder):
        if entry.is_dir():
            found[entry.name] = files_in(entry.path)
        else:
            with open(entry.path, "rb") as file:
                found[entry.name] = file.read(), entry.stat().st_mtime_ns
    return found


def rebuild(folder, files):
    os.mkdir(folder, 0o700)
    for name, each in files.items():
        if isinstance(each, dict):
            rebuild(f"{folder}/{name}", each)
        else:
            with open(f"{folder}/{name}", "wb") as file:
                file.write(each[0])
            os.utime(f"{folder}/{name}", ns=(each[1], each[1]))


def failures_of(seed, root):
    rng = random.Random(seed)
    world = World(root, last=rng.choice([1, 2, 2, 3, 9]), every=rng.choice([0, 0, 2, 3]), has_locks=rng.random() < 0.7)
    world.has_memory = seed % 3 == 1
    branches, length, is_sound = [(world.copy(), {}, 0)], LONGEST, True
    for _ in range(HISTORIES_OF_A_SEED):
        if length == LONGEST or not is_sound:
            start, files, length = rng.choice(branches)
            world = start.copy()
            shutil.rmtree(root, ignore_errors=True)
            rebuild(root, files)
        length, is_sound = length + 1, True
        try:
            one_more_event(world, rng)
        except (Exception, Broken) as error:
            cause = error.args[0] if isinstance(error, Broken) else error
            is_sound, kind = False, str(cause).partition(":")[0] if type(cause) is AssertionError else repr(cause)
            yield kind, "\n".join([f"seed {seed}, last {world.last}, every {world.every}", *world.story, str(cause)])
        if is_sound and length < LONGEST - 2 and rng.random() < 0.3:
            branches.append((world.copy(), files_in(root), length))


def main(first_seed, count):
    warnings.simplefilter("ignore")
    faults.install()
    cli.app._parser = functools.cache(cli.app._parser)
    failures, shortest = Counter(), {}
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.path.isdir("/dev/shm") else None) as folder:
        for seed in range(first_seed, first_seed + count // HISTORIES_OF_A_SEED):
            for kind, story in failures_of(seed, f"{folder}/world"):
                failures[kind] += 1
                shortest[kind] = min(shortest.get(kind, story), story, key=len)
    print(*shortest.values(), sep="\n\n", file=sys.stderr)
    print(json.dumps({"failures": failures, "seen": seen}))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
