"""Runs a function as the ranks of a new job. They are forked from a process that has imported the trainers."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import warnings

_LIBRARIES = ["torch._dynamo", "lightning", "transformers.trainer", "transformers.models.llama.modeling_llama"]


def _rank(env, function, args, options):
    os.environ.update({name: str(value) for name, value in env.items()})
    warnings.simplefilter("ignore")
    importlib.import_module("torch").set_num_threads(1)
    function(*args, **options)


def on_ranks(count, function, *args, die_at=-1, **options):
    """Give the ranks' exit statuses. When one fails, the others are killed, as by torchrun."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    port = importlib.import_module("support.s3").free_port()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
    envs = [{**shared, "RANK": rank, "LOCAL_RANK": rank, "DIE_AT": die_at} for rank in range(count)]
    ranks = [context.Process(target=_rank, args=(env, function, args, options)) for env in envs]
    try:
        for rank in ranks:
            rank.start()
        while (alive := [rank.sentinel for rank in ranks if rank.is_alive()]) and not any(r.exitcode for r in ranks):
            multiprocessing.connection.wait(alive)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return [rank.exitcode for rank in ranks]
