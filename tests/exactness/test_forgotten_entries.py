"""Each entry of each script's state is taken out in turn. None may spoil a resume in a way that nothing reports."""

import pytest
from exactness.jobs import Job, complaints
from support import forked  # noqa: F401, by which conftest.py gives these tests to the worker that has the server

REFUSED = "refused at the first start"
EXACT = "ends with the same weights"
WARNED = "the resume warns, and check exits 1"
CHECKED = "only check exits 1"

OUTCOMES = {
    "language_model": {
        "model": WARNED,
        "ema": CHECKED,
        "optim": REFUSED,
        "sched": REFUSED,
        "scaler": EXACT,
        "sampler": WARNED,
    },
    "ddp": {"model": WARNED, "optim": REFUSED, "sched": REFUSED, "loader": WARNED},
    "fsdp": {"model": CHECKED, "optim": REFUSED, "sched": REFUSED},
    "gan": {"generator": WARNED, "critic": WARNED, "generator_optim": REFUSED, "critic_optim": REFUSED},
    "dqn": {"network": WARNED, "target": WARNED, "optim": REFUSED, "replay": WARNED, "env": WARNED},
    "jax_mlp": {"params": WARNED, "optim": WARNED, "key": WARNED},
}
QUICK = [("gan", "critic_optim")]


def cases():
    for name, entries in OUTCOMES.items():
        for entry in entries:
            yield pytest.param(name, entry, marks=[] if (name, entry) in QUICK else pytest.mark.slow)


def outcome_of(job, right_weights):
    """The job is killed as late as it can be after each save, so that it has had the time to record an update."""
    starts = job.run_through(range(2 * job.every - 1, job.steps, job.every))
    print("resumes that warned:", [bool(start.divergences) for start in starts[1:]], starts[-1].crashes)
    if starts[0].refusals:
        return REFUSED
    assert not starts[-1].refusals
    if not complaints(starts) and job.weights() == right_weights:
        return EXACT
    status, report = job.check()
    print(report)
    assert status == 1
    return WARNED if any(start.divergences for start in starts) else CHECKED


@pytest.mark.parametrize(("name", "entry"), list(cases()))
def test_a_forgotten_entry_is_harmless_or_reported(name, entry, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert outcome_of(Job(name, tmp_path, without=entry), unbroken(name)) == OUTCOMES[name][entry]
