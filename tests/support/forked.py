"""Runs a function as the ranks of a new job. They are forked from a process that has imported the trainers.

That spares each of them seconds of imports. A test of what a process imports, or how it exits, needs `support.python`.
"""

import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import runpy
import sys
import warnings
from unittest import mock

from support import environment, s3
from support.startup import gloo_threads


def _enter(env, function, args, options):
    os.environ.clear()  # the server's is that of whichever test needed it first
    os.environ.update(env)
    warnings.simplefilter("ignore")
    importlib.import_module("torch").set_num_threads(1)
    function(*args, **options)


def _run(envs, function, args, options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preloaded"])
    with mock.patch.dict(os.environ, environment()):  # where the server finds that module
        multiprocessing.forkserver.ensure_running()
    processes = [context.Process(target=_enter, args=(environment(**env), function, args, options)) for env in envs]
    try:
        for process in processes:
            process.start()
        while alive := [process.sentinel for process in processes if process.is_alive()]:
            if any(process.exitcode for process in processes):
                break
            multiprocessing.connection.wait(alive)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [process.exitcode for process in processes]


def on_ranks(count, function, *args, die_at=-1, **options):
    """Give the ranks' exit statuses. When one fails, the others are killed, as by torchrun."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": s3.free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
    shared |= {"OMP_NUM_THREADS": 1, "DIE_AT": die_at}
    return _run([{**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count)], function, args, options)


def alone(function, *args, die_at=-1, **options):
    """Give the exit status of one process that is no rank of any job."""
    return _run([{"DIE_AT": die_at}], function, args, options)[0]


def fork_loaders_workers():
    """Or each worker would import torch."""
    multiprocessing.set_start_method("fork", force=True)
    if sys.version_info < (3, 12):
        os.register_at_fork(before=gloo_threads.wait)


def script(*argv):
    """The function to give `on_ranks` or `alone` for a script and its arguments."""
    sys.argv = list(map(str, argv))
    runpy.run_path(sys.argv[0], run_name="__main__")
