"""Finds what a loader, a sampler or a dataset holds: its generators, its own state, and what takes an epoch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warmstart.core.tree import PLAIN
from warmstart.frameworks.arrays import is_a
from warmstart.frameworks.data.course import Held
from warmstart.frameworks.generators import is_generator
from warmstart.frameworks.plain import is_data_loader
from warmstart.frameworks.python import has_iterator_state, is_code, is_stateful
from warmstart.frameworks.streams import Stream, stream_of
from warmstart.runtime.frames import is_the_users

_MOST_OBJECTS, _LONGEST = 5000, 200  # a longer container holds samples
_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
_AUGMENTING = ("transform", "transforms", "collate_fn")
_SAMPLERS = ("sampler", "batch_sampler")


def reachable(root: Any, *, but: Any = None) -> Iterator[tuple[str, Any]]:
    """Give each object that attributes and short containers lead to, under the shortest name, nearest first.

    The generators that their code uses count too, if that is the program's own.
    """
    waiting, seen = deque([("", root)]), {id(root), id(but)}
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        yield name, value
        for key, part in _parts_of(value):
            if type(part) not in PLAIN and id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{name}.{key}", part))


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (list, tuple, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [] if len(value) > _LONGEST else [(key, part) for key, part in items if type(key) in PLAIN]
    if inspect.ismethod(value):
        return [("self", value.__self__)]
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.FunctionType):
        return _used_by(value)
    if isinstance(value, (type, types.ModuleType, logging.Logger, Held)) or is_generator(value):
        return []
    if any(is_a(type(value), package, "Trainer") for package in _LIGHTNING):  # its counters are not the data's
        return []
    return [*attributes_of(value).items(), *_in_its_classes(type(value))]  # type: ignore[arg-type]


def _is_followed(value: Any) -> bool:
    if type(value) is not types.FunctionType:
        return is_generator(value)
    return is_the_users(value.__code__.co_filename)


@functools.lru_cache(256)
def _in_its_classes(kind: type) -> list[tuple[str, Any]]:
    members = [pair for base in reversed(kind.__mro__) for pair in vars(base).items() if pair[0] != "__init__"]
    return [(name, member) for name, member in dict(members).items() if _is_followed(member)]


def _used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is types.CodeType]
    used = {name: function.__globals__.get(name) for code in codes for name in code.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is yet to be assigned
            used[name] = cell.cell_contents
    return [(name, value) for name, value in used.items() if _is_followed(value)]


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes


def own_streams(root: Any) -> dict[str, Stream]:
    return {name: stream_of(part) for name, part in reachable(root) if is_generator(part)}


def is_a_stream(dataset: Any) -> bool:
    kind = type(dataset)
    return is_a(kind, "torch.utils.data", "IterableDataset") or is_a(kind, "datasets", "IterableDataset")


def augmenting_streams(root: Any) -> dict[str, Stream]:
    """Give the generators that change what samples are. Any other may decide which of them come."""
    return own_streams({name: part for name, part in reachable(root) if _augments(name, part)})


def _augments(name: str, part: Any) -> bool:
    if name.endswith(_AUGMENTING) or is_a(type(part), "litdata", "StreamingDataset"):  # which shuffles by seeds alone
        return True
    is_a_dataset = is_a(type(part), "torch.utils.data", "Dataset") or name.endswith(".dataset")
    return is_a_dataset and not is_a_stream(part) and hasattr(type(part), "__getitem__")


def loaders_in(root: Any) -> dict[str, Any]:
    return {name: part for name, part in reachable(root) if is_data_loader(type(part))}


def samplers_in(root: Any) -> list[Any]:
    """List a sampler or a loader, and the samplers inside it."""
    found = [root]
    for outer in found:
        inner = (attributes_of(outer).get(name) for name in _SAMPLERS)
        found += [each for each in inner if each is not None and all(each is not other for other in found)]
    return found


def tell_epoch(parts: list[Any], epoch: int | None) -> None:
    for part in parts if epoch is not None else ():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def epoch_told_to(dataset: Any) -> int | None:
    """Give the epoch that the program has set, where a dataset shows it."""
    epoch = getattr(dataset, "epoch", None) if hasattr(dataset, "set_epoch") else None
    return epoch if type(epoch) is int else None


def length_of(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


class OwnState(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


def own_state(value: Any) -> OwnState | None:
    """Give the methods by which a stream or an iterator keeps its position, unless that is known to lose samples."""
    if has_iterator_state(value):
        return OwnState(value.get_state, value.set_state)
    if not is_stateful(value) or is_code(value) or _needs_arguments(value.state_dict):
        return None
    if has_a_shuffle_buffer(value) or mixes_in_several_workers(value):
        return None
    return OwnState(value.state_dict, value.load_state_dict)


def _needs_arguments(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    return False


def has_a_shuffle_buffer(value: Any) -> bool:
    """The state of a stream from `datasets` lacks the samples that are in its buffer."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for _, part in reachable(value))


def mixes_in_several_workers(value: Any) -> bool:
    """litdata's state of a mixture has the sum of what its workers took from each dataset, and not what each took."""
    loaders = [each for each in loaders_in(value).values() if is_a(type(each), "litdata", "StreamingDataLoader")]
    mixing = [each for each in loaders if is_a(type(each.dataset), "litdata", "CombinedStreamingDataset")]
    return any(each.num_workers > 1 for each in mixing)


def is_saved_only_between_epochs(value: Any) -> bool:
    """A wrapper's state can count the batches of loaders that torch shuffles, but cannot hold their order."""
    loaders = loaders_in(value).values()
    return any(map(loses_its_pairs, loaders)) or (bool(loaders) and all(map(_is_shuffled_by_torch, loaders)))


def loses_its_pairs(loader: Any) -> bool:
    """litdata's state of parallel datasets lacks their transform's generators, and the cycle that each worker is in."""
    dataset = attributes_of(loader).get("dataset")
    if not is_a(type(dataset), "litdata", "ParallelStreamingDataset"):
        return False
    made = attributes_of(dataset)
    return made["_transform_nargs"] == 2 or (made["_length"] is not None and loader.num_workers > 0)


def _is_shuffled_by_torch(loader: Any) -> bool:
    if is_a(type(loader), "torchdata.stateful_dataloader", "StatefulDataLoader") or not hasattr(loader, "_iterator"):
        return False
    samplers = samplers_in(loader._index_sampler)
    is_torchs = all(type(each).__module__.startswith("torch.utils.data.") for each in samplers)
    return is_torchs and getattr(samplers[-1], "shuffle", hasattr(samplers[-1], "generator"))


def repeats_work(value: Any) -> bool:
    """As it resumes, a stream from `datasets` runs its generator from the shard's start, and maps its batch again."""
    steps = [part for _, part in reachable(value) if type(part).__module__ == "datasets.iterable_dataset"]
    return any(type(step).__name__ == "ExamplesIterable" or attributes_of(step).get("batched") for step in steps)


def has_loaded_its_end(value: Any) -> bool:
    """Given the state after an epoch's last batch, litdata's loader would begin the next without ending this one."""
    return is_a(type(value), "litdata", "StreamingDataLoader") and not value.restore


def forget_loaded_state(value: Any) -> None:
    """A stream from `datasets` would begin there again in each epoch, unless it is told that epoch's number.

    So would litdata's loader, unless it has come to that epoch's end. Its dataset takes the loaded epoch only in the
    workers, so the next state would name the first.
    """
    for _, part in reachable(value):
        if is_a(type(part), "datasets", "IterableDataset"):
            part._starting_state_dict = None
        elif is_a(type(part), "litdata", "StreamingDataLoader"):
            part.restore = False
        elif is_a(type(part), "litdata", "StreamingDataset") and part._state_dict:
            part.current_epoch = part._state_dict["current_epoch"]
