"""The check that every torch member of the zoo goes through."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from support import need, raw

import warmstart as ws
from zoo.tables import OUR_FILE, OWN_LOADER_INEXACT, OWN_LOADER_RAISES, REFUSED, TORCH_FILE

torch = need("torch")

ORIGINAL_SEED = 0
COPY_SEED = 1
FIRST_STEP_SEED = 1000

each_source = pytest.mark.parametrize("source", [OUR_FILE, TORCH_FILE])


@dataclass(frozen=True)
class Job:
    """The live objects of one training run."""

    state: dict  # What a user would pass to `ws.save`. Each value has `state_dict` and `load_state_dict`.
    step: Callable  # Takes the step's number, trains on data from the global generators, and gives the loss.
    results: Callable = dict  # Gives more tensors to compare, by name, beside the weights and buffers of the modules.


@dataclass(frozen=True)
class Member:
    name: str  # "library/what", as the tables spell it.
    build: Callable  # Gives a new Job. The global generators are seeded first.
    quick: bool = False  # Whether it runs by default.
    steps: int = 3  # How many steps come before the save, and how many after it.
    context: Callable = contextlib.nullcontext  # Sets up the global state that the library needs, and undoes it.


@dataclass(frozen=True)
class Bits:
    """A copy of a tensor that is equal to another only if every bit is."""

    dtype: object
    shape: tuple
    data: bytes


def each_member(members):
    """Run a test for each member. Those that are not quick are marked slow."""
    cases = [pytest.param(member, id=member.name, marks=() if member.quick else pytest.mark.slow) for member in members]
    return pytest.mark.parametrize("member", cases)


def check_resume(member, source, folder):
    """Check that a differently seeded copy, restored from this source, trains on as the original does."""
    torch_path = folder / "state.pt"
    path = torch_path if source == TORCH_FILE else folder / "state.safetensors"

    with member.context(), refusal_allowed_if_listed(member.name, source):
        original = build(member, ORIGINAL_SEED)
        halfway = train(original, range(member.steps))
        torch.save({key: live.state_dict() for key, live in original.state.items()}, torch_path)
        if source == OUR_FILE:
            ws.save(original.state, path)
        unbroken = train_on(member, original)
        # A member that stands still would pass whatever became of its optimizer's state.
        moved = [name for name in differences(halfway, unbroken) if not name.startswith("loss ")]
        assert moved, "the member is faulty: training changes nothing"

        by_own_loader = check_own_loader(member, torch_path, unbroken)

        copy = build(member, COPY_SEED)
        ws.restore(copy.state, path)
        resumed = train_on(member, copy)

        if member.name in OWN_LOADER_INEXACT and not differences(resumed, by_own_loader):
            return
        wrong = differences(resumed, unbroken)
        assert not wrong, f"the restored run differs in {len(wrong)} of {len(unbroken)} values, such as {wrong[:4]}"


def check_own_loader(member, torch_path, unbroken):
    """Check that the framework's own loader does as the tables say, and give the outcome of its run if it has one."""
    copy = build(member, COPY_SEED)
    if member.name in OWN_LOADER_RAISES:
        with pytest.raises(Exception, match=OWN_LOADER_RAISES[member.name]):
            resume_with_own_loader(member, copy, torch_path)
        return None

    resumed = resume_with_own_loader(member, copy, torch_path)
    wrong = differences(resumed, unbroken)
    if member.name in OWN_LOADER_INEXACT:
        assert wrong, "the own loader is exact: take this member out of OWN_LOADER_INEXACT"
    else:
        assert not wrong, f"the own loader is inexact, but OWN_LOADER_INEXACT lacks this member: {wrong[:4]}"
    return resumed


def resume_with_own_loader(member, job, torch_path):
    saved = torch.load(torch_path, weights_only=False)
    for key, live in job.state.items():
        live.load_state_dict(saved[key])
    return train_on(member, job)


@contextlib.contextmanager
def refusal_allowed_if_listed(name, source):
    """Swallow a warmstart error only if REFUSED lists it for this member and source, with these words."""
    listed = [refusal for refusal in REFUSED if refusal.member == name and source in refusal.sources]
    try:
        yield
    except ws.Error as error:
        if not any(refusal.words in str(error) for refusal in listed):
            raise


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def build(member, seed):
    seed_everything(seed)
    return member.build()


def train_on(member, job):
    return train(job, range(member.steps, 2 * member.steps))


def train(job, numbers):
    """Take these steps, and give the outcome: the bits of every loss, weight, buffer and result, by name."""
    tensors = {}
    for number in numbers:
        # The data and the dropout masks depend on the step alone, so only the restored state can make runs differ.
        seed_everything(FIRST_STEP_SEED + number)
        loss = job.step(number).detach()
        # Two runs that have both blown up would compare equal.
        assert loss.isfinite(), f"the loss of step {number} is {loss}"
        tensors[f"loss {number}"] = loss

    for key, live in job.state.items():
        if isinstance(live, torch.nn.Module):
            tensors.update(module_tensors(live, prefix=key))
    tensors.update(job.results())

    outcome = {}
    for name, tensor in tensors.items():
        outcome.update(bits_of(name, tensor))
    return outcome


def module_tensors(module, prefix):
    """Give the tensors that a module saves, and also those that it holds but leaves out of its `state_dict`."""
    entries = module.state_dict(prefix=f"{prefix}.")
    entries.update(module.named_parameters(prefix=prefix))
    entries.update(module.named_buffers(prefix=prefix))
    return {name: value for name, value in entries.items() if isinstance(value, torch.Tensor)}


def bits_of(name, tensor):
    """Give a tensor's bits by name. A wrapper such as a quantized weight gives those of each tensor inside it."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: Bits(tensor.dtype, tuple(tensor.shape), raw(tensor.data.to_dense()))}
    attributes, _ = tensor.__tensor_flatten__()
    parts = {}
    for attribute in attributes:
        parts.update(bits_of(f"{name}.{attribute}", getattr(tensor, attribute)))
    return parts


def differences(outcome, expected):
    """Give the names whose bits differ, or that only one side has."""
    return [name for name in expected | outcome if outcome.get(name) != expected.get(name)]
