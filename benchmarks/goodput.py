"""The share of a large job's time that is training, in closed form. Only the planner's time is measured."""

import scale_out
from harness import GB, Row, seconds
from recovery import Checkpoint, time_lost_s

from warmstart.run.interval import best_interval_s

FAILURE_OF_A_RANK_S = 50_000 * 3600.0  # Llama 3 met 419 failures in 54 days on 16,384 GPUs
MACHINE_LIVES = 0.75  # the share of failures after which it does. The rest lose one node, whose part its neighbour has
RESTART_S, NEW_NODE_S = 60.0, 300.0  # until the job can resume, without and with a node to replace
RANK_BYTES = 2 * GB
COPY_BYTES_PER_S = 10 * GB  # between a rank's state and its node's memory. Training waits for this, and for no more
NEIGHBOUR_BYTES_PER_S = 2 * GB  # for each rank
STORE_BYTES_PER_S = 200 * GB  # for the whole job, in either direction
FIXED_INTERVAL_S = 30 * 60.0


def chosen_interval_s(checkpoint, between_failures_s):
    """As "auto" chooses once it knows the rate of failures: never shorter than one checkpoint takes."""
    return max(best_interval_s(checkpoint.cost_s, between_failures_s), checkpoint.delay_s)


def shares_of_training(ranks, plan_s, is_plan_a_stall):
    """Give the share and the interval: by the half hour, with every="auto", and with memory_every="auto" as well."""
    between_s = FAILURE_OF_A_RANK_S / ranks
    restart_s = MACHINE_LIVES * RESTART_S + (1 - MACHINE_LIVES) * NEW_NODE_S
    copy_s, send_s = RANK_BYTES / COPY_BYTES_PER_S, RANK_BYTES / NEIGHBOUR_BYTES_PER_S
    store_s, cost_s = ranks * RANK_BYTES / STORE_BYTES_PER_S, copy_s + is_plan_a_stall * plan_s
    save, snapshot = (Checkpoint(cost_s, copy_s + plan_s + behind_s) for behind_s in (store_s, send_s))
    save_every_s, snapshot_every_s = (chosen_interval_s(each, between_s) for each in (save, snapshot))
    for interval_s in (FIXED_INTERVAL_S, save_every_s):
        yield 1 - time_lost_s(between_s, restart_s + store_s + copy_s, interval_s, save) / between_s, interval_s
    down_s = restart_s + copy_s + (1 - MACHINE_LIVES) * send_s
    # Saves go on, and add nothing: each is also a snapshot, and takes the place of one.
    yield 1 - time_lost_s(between_s, down_s, snapshot_every_s, snapshot) / between_s, snapshot_every_s


def goodput():
    for ranks in (1000, 10_000):
        plan_s = scale_out.planned(ranks).seconds
        jobs = {
            False: f"share of time that is training, modelled for {ranks:,} ranks",
            True: f"the same for {ranks:,} ranks, if training waited for the planner's {seconds(plan_s)}",
        }
        for is_plan_a_stall, job in jobs.items():
            (fixed, _), (auto, save_s), (both, snapshot_s) = shares_of_training(ranks, plan_s, is_plan_a_stall)
            ours = f'{both:.2%} with `memory_every="auto"` ({snapshot_s:.0f} s)'
            others = f'`every="auto"` alone {auto:.2%} ({save_s:.0f} s), a save each 30 minutes {fixed:.2%}'
            yield Row(job, ours, others, f"{(1 - both) / (1 - fixed):.0%} of the loss")
