import itertools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import support

import warmstart as ws

JOB = """
import signal, sys, time, torch, warmstart as ws

if __name__ == "__main__":
    folder, method, when, number = sys.argv[1:]
    if when == "stateful":
        from torchdata.stateful_dataloader import StatefulDataLoader as Loader
    else:
        Loader = torch.utils.data.DataLoader
    loader = Loader(range(10**6), num_workers=1, multiprocessing_context=method, prefetch_factor=1)
    if when == "before":
        next(batches := iter(loader))
    with ws.Run(folder, {"w": torch.zeros(1)}, signals=[int(number)]) as run:
        if when != "before":
            batches = iter(loader)
        if when == "starting":
            print(flush=True)
            input()
        for step in run.loop(10**6):
            next(batches), next(batches)
            if step == 2:
                print(flush=True)
                input()
                for _ in range(4):  # more than were fetched ahead
                    next(batches)
"""


WITH_A_MANAGER = """
import multiprocessing, sys, torch, warmstart as ws

if __name__ == "__main__":
    folder, method, when, number = sys.argv[1:]
    context = multiprocessing.get_context(method)
    manager = context.Manager() if when == "before" else None
    with ws.Run(folder, {"w": torch.zeros(1)}, signals=[int(number)]) as run:
        cache = (manager or context.Manager()).dict()
        for step in run.loop(10**6):
            if step == 2:
                print(flush=True)
                input()
            cache[step] = step
"""

WITH_A_LATE_BATCH = """
import sys, time, torch, warmstart as ws

def late(samples):
    time.sleep(6 * (samples == [8]))  # after five seconds, torch looks whether its workers are alive

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "forkserver", "collate_fn": late}
    loader = torch.utils.data.DataLoader(range(99), **options)
    next(batches := iter(loader))
    with ws.Run(sys.argv[1], {"w": torch.zeros(1)}, signals=[int(sys.argv[2])]) as run:
        for step in run.loop(9):
            for _ in range(4):  # the worker has heard of the Run by then
                next(batches)
            print(flush=True)
            input()
            for _ in range(4):
                next(batches)
"""

WITH_WORKERS = """
import functools, gc, multiprocessing, signal, sys, time, warmstart as ws
from concurrent.futures import ProcessPoolExecutor

def start(kind, method):
    '''Give a function that has all of the workers work, and one that ends them.'''
    context = multiprocessing.get_context(method)
    if kind in ("pool", "executor"):
        make = context.Pool if kind == "pool" else functools.partial(ProcessPoolExecutor, mp_context=context)
        pool = make(2, initializer=signal.signal, initargs=(signal.SIGTERM, signal.SIG_DFL))
        return lambda: list(pool.map(time.sleep, [0.1] * 4)), pool.terminate if kind == "pool" else pool.shutdown
    import gymnasium
    makers = [functools.partial(gymnasium.make, "CartPole-v1")] * 2
    if kind == "gymnasium":
        environments = gymnasium.vector.AsyncVectorEnv(makers, context=method)
        return environments.reset, functools.partial(environments.close, terminate=True)
    from stable_baselines3.common.vec_env import SubprocVecEnv
    environments = SubprocVecEnv(makers, method)
    return environments.reset, environments.close

if __name__ == "__main__":
    folder, kind, method, when, number = sys.argv[1:]
    if when == "before":
        work, end = start(kind, method)
        work()
        gc.freeze()  # which hides them from a plain search of the heap
    with ws.Run(folder, {"count": 0}, signals=[int(number)]) as run:
        if when != "before":
            work, end = start(kind, method)
        for step in run.loop(10**6):
            work()
            if step == 8:
                print(flush=True)
                input()
                work()
                print(len(set(multiprocessing.active_children()) & children))
            children = set(multiprocessing.active_children())
    end()
    print(len(multiprocessing.active_children()))
"""


def start_job(folder, *args, code=JOB):
    (folder / "job.py").write_text(code)
    command, pipe = [sys.executable, folder / "job.py", folder / "run", *map(str, args)], subprocess.PIPE
    job = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True)
    assert job.stdout.readline(), job.stderr.read()
    return job, psutil.Process(job.pid).children(recursive=True)


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline, [process.cmdline() for process in processes if is_alive(process)]
        time.sleep(0.05)


QUICK = [("fork", "within"), ("fork", "before"), ("forkserver", "starting")]
WAYS = itertools.product(["fork", "spawn", "forkserver"], ["within", "before", "starting", "stateful"])
CASES = [
    pytest.param(*way, number, marks=() if way in QUICK and number == signal.SIGTERM else pytest.mark.slow)
    for way in WAYS
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
]


@pytest.mark.parametrize(("method", "when", "number"), CASES)
def test_loader_workers_outlast_a_signal_to_every_process_and_end_with_the_job(method, when, number, tmp_path):
    job, children = start_job(tmp_path, method, when, int(number))
    os.killpg(job.pid, number)
    time.sleep(0.2)
    errors = job.communicate("\n\n")[1]
    has_older_tracker = when == "before" and method != "fork" and number == signal.SIGUSR1  # whose heir complains
    assert job.returncode == 75 and ("Traceback" not in errors or has_older_tracker), errors
    assert ws.Run(tmp_path / "run").steps() == [1 if when == "starting" else 3]
    assert_all_end(children)


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_loader_workers_end_when_the_job_is_killed(method, tmp_path):
    job, children = start_job(tmp_path, method, "within", int(signal.SIGTERM))
    job.kill()
    assert children
    assert_all_end(children)
    job.communicate()


@pytest.mark.parametrize(
    ("method", "when", "number"),
    [
        ("fork", "before", signal.SIGTERM),
        pytest.param("fork", "within", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("spawn", "within", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("forkserver", "before", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("fork", "before", signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_a_manager_outlasts_a_signal_to_every_process_and_ends_with_the_job(method, when, number, tmp_path):
    job, children = start_job(tmp_path, method, when, int(number), code=WITH_A_MANAGER)
    os.killpg(job.pid, number)
    time.sleep(0.2)
    errors = job.communicate("\n")[1]
    assert job.returncode == 75 and "Traceback" not in errors, errors
    assert ws.Run(tmp_path / "run").steps() == [3]
    assert_all_end(children)


@pytest.mark.slow
def test_a_manager_ends_when_the_job_is_killed(tmp_path):
    job, children = start_job(tmp_path, "fork", "before", int(signal.SIGTERM), code=WITH_A_MANAGER)
    job.kill()
    assert children
    assert_all_end(children)
    job.communicate()


@pytest.mark.slow
def test_a_worker_is_not_taken_for_dead_with_its_fork_server(tmp_path):
    job, children = start_job(tmp_path, int(signal.SIGTERM), code=WITH_A_LATE_BATCH)
    os.killpg(job.pid, signal.SIGTERM)
    time.sleep(0.2)
    errors = job.communicate("\n")[1]
    assert job.returncode == 75 and "Traceback" not in errors, errors
    assert_all_end(children)


def workers_cases():
    kinds = ["pool", "executor", "gymnasium", "stable_baselines3"]
    for kind, method, when in itertools.product(kinds, ["fork", "spawn", "forkserver"], ["before", "within"]):
        is_quick = (kind, method, when) in [("pool", "fork", "before"), ("executor", "fork", "within")]
        number = signal.SIGINT if (method, when) == ("spawn", "within") else signal.SIGTERM
        yield pytest.param(kind, method, when, number, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "method", "when", "number"), list(workers_cases()))
def test_pools_and_environments_outlast_the_signal_and_can_still_be_ended(kind, method, when, number, tmp_path):
    if kind not in ("pool", "executor"):
        support.need(kind)
    job, children = start_job(tmp_path, kind, method, when, int(number), code=WITH_WORKERS)
    os.killpg(job.pid, number)
    time.sleep(0.2)
    output, errors = job.communicate("\n")
    assert job.returncode == 75 and "Traceback" not in errors, errors
    assert output.split() == ["2", "0"] and ws.Run(tmp_path / "run").steps() == [9]
    assert_all_end(children)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "within"])
def test_a_pool_ends_when_the_job_is_killed(when, tmp_path):
    job, children = start_job(tmp_path, "pool", "fork", when, int(signal.SIGTERM), code=WITH_WORKERS)
    job.kill()
    assert children
    assert_all_end(children)
    job.communicate()


@pytest.mark.parametrize("call", ["end_a_child()", "executor.submit(end_a_child).result()"])
def test_other_children_can_still_be_terminated(call, tmp_path):
    code = f"""
        import concurrent.futures, multiprocessing, signal, sys, time, warmstart as ws

        def end_a_child():
            child = multiprocessing.Process(target=time.sleep, args=(5,))
            child.start()
            child.terminate()
            child.join()
            return child.exitcode

        with ws.Run(sys.argv[1], signals=[signal.SIGTERM]), concurrent.futures.ProcessPoolExecutor(1) as executor:
            for _ in range(20):
                print({call})
    """
    assert set(support.python(code, tmp_path).stdout.split()) == {str(-signal.SIGTERM)}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_runs_share_a_signal_and_give_it_back_in_any_order(order, tmp_path):
    before = signal.getsignal(signal.SIGUSR1)
    runs = [ws.Run(tmp_path / str(number), signals=[signal.SIGUSR1]) for number in range(3)]
    runs[order[0]].close()
    signal.raise_signal(signal.SIGUSR1)
    assert [runs[number].preempted for number in order] == [False, True, True]
    for number in order[1:]:
        runs[number].close()
    assert signal.getsignal(signal.SIGUSR1) == before


def test_a_run_that_is_entered_again_listens_again(tmp_path):
    run = ws.Run(tmp_path, signals=[signal.SIGUSR1])
    run.close()
    with run:
        signal.raise_signal(signal.SIGUSR1)
    assert run.preempted and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_signal_that_cannot_be_caught_leaves_the_others_as_they_were(tmp_path):
    with pytest.raises(OSError):
        ws.Run(tmp_path, signals=[signal.SIGUSR1, signal.SIGKILL])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_second_ctrl_c_stops_the_program(tmp_path):
    with pytest.raises(KeyboardInterrupt), ws.Run(tmp_path, signals=[signal.SIGINT]) as run:
        signal.raise_signal(signal.SIGINT)
        was_noted = run.preempted
        signal.raise_signal(signal.SIGINT)
    assert was_noted
