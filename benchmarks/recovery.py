"""What a kill costs: the time to the first new step, and the time lost in all when kills keep coming."""

import dataclasses
import itertools
import math
import statistics
import sys

import harness
import recovery_jobs
from harness import GB, WORK, Row, seconds
from recovery_jobs import IS_SMALL, Life, Orders
from recovery_launcher import launch

STEP_S = 0.25 if IS_SMALL else 1.0
BETWEEN_KILLS_S = 120 * STEP_S
KILLS = 3
PHASES = [(kill + 0.5) / KILLS for kill in range(KILLS)]
TRIAL_INTERVALS = {"warmstart": 2, "warmstart on disk": 4, "DCP": 5, "DLRover": 2}  # with calm between checkpoints
TRIAL_CHECKPOINTS = 4  # after the first, which finds its memory


@dataclasses.dataclass
class Checkpoint:
    cost_s: float  # to training: the stall, and what is then taken from the steps
    delay_s: float  # from the end of its step until a resume could use it


@dataclasses.dataclass
class Result:
    setting: str
    start_s: float
    resume_s: float
    redone_s: float  # until the end of the first new step
    lost_s: float  # between two kills

    @property
    def recovery_s(self):
        return self.start_s + self.resume_s + self.redone_s


def time_lost_s(between_failures_s, down_s, interval_s, checkpoint):
    """Give what is not training between two failures: the time down, the work that is redone, and the checkpoints."""
    cycle_s = interval_s + checkpoint.cost_s
    redone_s = checkpoint.delay_s - checkpoint.cost_s + cycle_s / 2
    count = (between_failures_s - down_s - redone_s) / cycle_s
    return down_s + redone_s + count * checkpoint.cost_s


def slices_in_a_step():
    import lost_time

    return round(STEP_S / statistics.median(lost_time.calm_steps(lost_time.bound_by_the_interpreter(), 3 * STEP_S)))


def gaps_s(steps):
    """Give the time before each step that went to no step, by its number."""
    return {step.number: step.began - before.ended for before, step in itertools.pairwise(steps)}


def checkpoints_in(life, every):
    """Each also bears the pauses between the steps that led to it. One that the kill has cut short is left out."""
    slices_s = [each for step in life.steps for each in step.slices_s]
    is_busy = [at < step.busy_slices for step in life.steps for at in range(len(step.slices_s))]
    calm = [at for at, busy in enumerate(is_busy) if not busy]
    starts, pauses_s = itertools.accumulate(len(step.slices_s) for step in life.steps), gaps_s(life.steps)
    for start, step in zip(starts, life.steps[1:]):
        if step.number % every or all(is_busy[start:]):
            continue
        end = is_busy.index(False, start)
        margin = len(life.steps[0].slices_s)  # a step's worth on each side says how fast the machine is just then
        around = [at for at in calm if at < start][-margin:] + [at for at in calm if at >= end][:margin]
        calm_s, beside_s = statistics.mean(slices_s[at] for at in around), sum(slices_s[start:end])
        paused_s = sum(pauses_s.get(step.number - back, 0.0) for back in range(every))
        yield Checkpoint(paused_s + max(beside_s - (end - start) * calm_s, 0.0), pauses_s[step.number] + beside_s)


def typical(checkpoints):
    return Checkpoint(*map(statistics.median, zip(*map(dataclasses.astuple, checkpoints))))


def measured_lives(orders):
    folder = WORK / "job"
    harness.remove(folder)
    harness.touch_memory(0 if IS_SMALL else 8 * GB)
    return launch(folder, orders)


def parts_of_a_recovery(lives):
    """Redone work is a mean, because the kills are spread on purpose."""
    starts_s, resumes_s, redone_s = [], [], []
    for killed, life in itertools.pairwise(lives):
        new = next(step for step in life.steps if step.number >= killed.steps[-1].number)
        starts_s.append(life.built - killed.killed)
        resumes_s.append(life.steps[0].began - life.built)
        redone_s.append(new.ended - life.steps[0].began)
    show(start=starts_s, resume=resumes_s, redone=redone_s)
    return statistics.median(starts_s), statistics.median(resumes_s), statistics.mean(redone_s)


def show(**figures):
    print({name: [round(each, 3) for each in values] for name, values in figures.items()}, file=sys.stderr)


def cost_of_a_checkpoint(tool, slices):
    every = TRIAL_INTERVALS[tool]
    (life,) = measured_lives(Orders(tool, slices, every, kills=[(TRIAL_CHECKPOINTS + 1) * every - 0.1], lives=1))
    first, *later = checkpoints_in(life, every)
    show(cost=[each.cost_s for each in (first, *later)], delay=[each.delay_s for each in (first, *later)])
    return typical(later)


def with_checkpoints(tool, slices):
    print(tool, file=sys.stderr)
    checkpoint = cost_of_a_checkpoint(tool, slices)
    intervals = range(math.ceil(checkpoint.delay_s / STEP_S), round(BETWEEN_KILLS_S / STEP_S))
    every = min(intervals, key=lambda steps: time_lost_s(BETWEEN_KILLS_S, 0.0, steps * STEP_S, checkpoint))
    kills = [(checkpoint.delay_s - checkpoint.cost_s) / STEP_S + phase * every for phase in PHASES]
    lives = measured_lives(Orders(tool, slices, every, kills, KILLS + 1))
    for killed, life in itertools.pairwise(lives):
        if life.steps[0].number <= killed.steps[0].number:
            raise AssertionError(f"{tool} resumed from step {life.steps[0].number}, and so has lost a checkpoint")
    start_s, resume_s, redone_s = parts_of_a_recovery(lives)
    firsts_s = [next(checkpoints_in(life, every)).cost_s for life in lives[1:-1]]
    show(first_cost_after_a_kill=firsts_s)
    down_s = start_s + resume_s + max(statistics.median(firsts_s) - checkpoint.cost_s, 0.0)
    setting = f"every {every} steps at {seconds(checkpoint.cost_s)} each and usable after {seconds(checkpoint.delay_s)}"
    return Result(
        setting, start_s, resume_s, redone_s, time_lost_s(BETWEEN_KILLS_S, down_s, every * STEP_S, checkpoint)
    )


def with_a_second_replica(slices):
    """The loss is the mean of the two replicas', which is the share of the job's samples that is not trained on."""
    print("torchft", file=sys.stderr)
    lives = measured_lives(Orders("torchft", slices, every=1, kills=[2 + phase for phase in PHASES], lives=KILLS + 1))
    survivor = recovery_jobs.read(WORK / "job/survivor.json", Life)
    if survivor.digest != lives[0].digest:
        raise AssertionError("torchft's replicas have different states")
    start_s, resume_s, new_step_s = parts_of_a_recovery(lives)
    pauses_s = gaps_s(survivor.steps)
    # The quicker replica also waits for the slower, as it would in any job.
    together = [(gap_s, pauses_s.get(at, gap_s)) for life in lives for at, gap_s in gaps_s(life.steps).items()]
    cost_s = statistics.median(map(min, together))
    held_up_s = [
        sum(pauses_s[at] - cost_s for at in range(killed.steps[-1].number, life.steps[0].number + 1))
        for killed, life in itertools.pairwise(lives)
    ]
    show(cost=[cost_s], survivor_held_up=held_up_s)
    downs_s = statistics.median(held_up_s), start_s + resume_s + STEP_S / 2
    losses_s = [down_s + (BETWEEN_KILLS_S - down_s) * cost_s / (STEP_S + cost_s) for down_s in downs_s]
    setting = "the mean of {} for the survivor and {} for the killed replica".format(*map(seconds, losses_s))
    return Result(setting, start_s, resume_s, new_step_s, statistics.mean(losses_s))


def compared(job, results, figure, details):
    """Give a row for each of our two ways, beside the same peers."""

    def described(result):
        return f"{seconds(figure(result))} ({details(result)})"

    peers = sorted((name for name in results if "warmstart" not in name), key=lambda name: figure(results[name]))
    listed = ", ".join(f"{name} {described(results[name])}" for name in peers)
    for name, title in (("warmstart", f"{job}, with `memory_every`"), ("warmstart on disk", f"{job}, on disk alone")):
        yield Row(title, described(results[name]), listed, f"{figure(results[peers[0]]) / figure(results[name]):.2f}×")


def parts(result):
    return f"start {seconds(result.start_s)} + resume {seconds(result.resume_s)} + steps {seconds(result.redone_s)}"


def recovery():
    slices = slices_in_a_step()
    results = {tool: with_checkpoints(tool, slices) for tool in TRIAL_INTERVALS}
    results["torchft"] = with_a_second_replica(slices)
    yield from compared("from a kill to the end of the first new step", results, lambda each: each.recovery_s, parts)
    yield from compared(
        "time lost with a kill every two minutes", results, lambda result: result.lost_s, lambda result: result.setting
    )
