"""Takes a fingerprint of each of a script's variables, to find those that a resume has not brought back.

It must not change the script's course, so it reads attributes as they are stored, and calls no `state_dict`. Of a large
array or container, it takes a sample.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import random
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from warmstart.checking.digests import short
from warmstart.checking.records import Kind, Variable
from warmstart.core.tree import key_text
from warmstart.frameworks.generators import is_generator
from warmstart.frameworks.glimpse import sample_of, spread
from warmstart.runtime.frames import is_the_users
from warmstart.runtime.loops import variables_of

_MOST_VARIABLES, _MOST_PARTS, _DEEPEST = 2000, 256, 6
_MOST_VALUES = 2**14  # of an array
_CONTAINERS = (list, tuple, collections.deque, dict)
_JAX_ARRAYS = ("ArrayImpl", "PRNGKeyArray")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
# Their objects keep books of their own, which are no part of the training.
_BOOKKEEPERS = {"warmstart", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers"}
_BOOKKEEPERS |= {"tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", *sys.stdlib_module_names}


def _is(value: Any, module: str, name: str) -> bool:
    """Unlike `isinstance`, this asks nothing of the value, which may be a lazy proxy."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _is_array(value: Any) -> bool:
    return _is(value, "numpy", "ndarray") or _is(value, "torch", "Tensor") or type(value).__name__ in _JAX_ARRAYS


def _is_module(value: Any) -> bool:
    return _is(value, "torch.nn", "Module")


def _is_loader(value: Any) -> bool:
    return _is(value, "torch.utils.data", "DataLoader")


def _is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _attributes(value: Any) -> dict[str, Any]:
    kind = type(value)
    is_ours_to_read = kind.__module__.partition(".")[0] not in _BOOKKEEPERS
    if issubclass(kind, type) or not (is_ours_to_read or f"{kind.__module__}.{kind.__name__}" in _NAMESPACES):
        return {}
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name in getattr(kind, "__slots__", ()):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return found


def _own_attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """Give what the user's own layers hold beside their parameters and buffers, which no state_dict has."""
    for prefix, layer in module.named_modules():
        if is_the_users(getattr(sys.modules.get(type(layer).__module__), "__file__", None) or ""):
            public = {name: part for name, part in vars(layer).items() if not name.startswith("_")}
            yield from ((f"{prefix}.{name}".lstrip("."), part) for name, part in public.items() if name != "training")


def _parts(value: Any) -> list[tuple[Any, Any]]:
    parts: Any
    if issubclass(type(value), dict):
        parts = dict.items(value)
    elif issubclass(type(value), _CONTAINERS):
        return list(enumerate(itertools.islice(value, 0, None, len(value) // _MOST_PARTS + 1)))
    elif _is_module(value):
        parts = [*value.named_parameters(), *value.named_buffers(), ("training", value.training)]
    elif _is(value, "torch.optim", "Optimizer"):  # but not the parameters, which it does not save
        groups = [{key: item for key, item in group.items() if key != "params"} for group in value.param_groups]
        states = [value.state.get(each) for group in value.param_groups for each in group["params"]]
        parts = [("param_groups", groups), ("state", states)]
    elif type(value) is types.GeneratorType:
        parts = variables_of(value).items()
    else:
        parts = {} if _is_array(value) or _is_loader(value) else _attributes(value).items()
    return list(itertools.islice(parts, 0, None, len(parts) // _MOST_PARTS + 1))


def _reach(roots: Iterable[Any]) -> dict[int, Any]:
    """Find all that the roots hold."""
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(2 * _DEEPEST):
        level = [each for each in level if id(each) not in found and not _is_plain(each)]
        found |= {id(each): each for each in level}
        level = [part for each in level for part in _held_by(each)]
    return found


def _held_by(value: Any) -> Iterable[Any]:
    if _is_module(value):
        return [*value.modules(), *value.parameters(), *value.buffers()]
    if _is_loader(value):
        return [vars(value).get(name) for name in ("sampler", "batch_sampler", "generator", "_iterator")]
    if _is_stateful(value) and type(value).__module__.startswith("warmstart."):
        return list(vars(value).values())
    return _all_parts(value)


def _all_parts(value: Any) -> list[Any]:
    """A scheduler does not save its optimizer."""
    return [part for key, part in _parts(value) if key != "optimizer" or issubclass(type(value), dict)]


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str) or _is(value, "numpy", "generic")


@dataclass(slots=True)
class _Print:
    """A fingerprint in the making."""

    facts: list[object] = field(default_factory=list)
    arrays: list[Any] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)

    def add(self, value: Any, depth: int = _DEEPEST) -> None:
        if _is_plain(value):
            self.facts.append(value)
        elif _is_array(value):
            self.arrays.append(value)
            self.facts.append(short(_sample(value)))
        elif is_generator(value):
            self.facts.append(_position(value))
        elif depth and id(value) not in self.seen and len(self.facts) < 4 * _MOST_PARTS:
            if type(value) is not tuple:  # groups share their betas until a restore gives each its own
                self.seen.add(id(value))
            self.facts.append(len(value) if type(value) in _CONTAINERS else _position(value))
            for part in _all_parts(value):
                self.add(part, depth - 1)

    def shapes(self) -> list[tuple[int, ...]]:
        return _shapes_of(self.arrays)


def _shapes_of(arrays: Iterable[Any]) -> list[tuple[int, ...]]:
    return [tuple(each.shape) for each in arrays if "float" in str(each.dtype) and math.prod(each.shape) > 1]


def _sample(array: Any) -> bytes:
    if _is(array, "torch", "Tensor"):
        sample = sample_of(array)
        return b"" if sample is None else bytes(sample.cpu().numpy().tobytes())
    if not _is(array, "numpy", "ndarray"):
        array = getattr(array, "_base_array", array).addressable_shards[0].data
    return b"" if array.dtype == object else np.asarray(array[spread(array.shape, _MOST_VALUES)]).tobytes()


def _position(value: Any) -> object:
    """Tell how far a generator or an iterator has got, where it says."""
    if type(value) is random.Random:
        return hash(value.getstate()[1])
    if _is(value, "torch", "Generator"):
        return short(value.get_state().numpy().tobytes())
    if is_generator(value):
        bits = getattr(value, "bit_generator", None) or getattr(value, "_bit_generator", value)
        with np.printoptions(threshold=sys.maxsize):
            return repr(bits.state)
    if _is(value, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        return value._num_yielded
    is_an_iterator = type(value).__module__ == "builtins" and hasattr(value, "__length_hint__")
    return value.__length_hint__() if is_an_iterator else None


class Survey:
    """One look at the variables. `states` are what is saved, and `left_out` what is not, on purpose."""

    def __init__(self, states: Iterable[Any], left_out: Collection[Any], trainers: Iterable[Any]) -> None:
        self._in_state, self._left_out = _reach(states), _reach(left_out)
        self._left_out_kinds = tuple(each for each in left_out if isinstance(each, type))
        self._weight_shapes = _shapes_of(filter(_is_array, self._in_state.values()))
        self._seen = {id(each): each for each in trainers}

    def of(self, variables: Mapping[str, Any]) -> dict[str, Variable]:
        """Each value gets the shortest name that leads to it."""
        found: dict[str, Variable] = {}
        waiting = collections.deque((name, value, None, 0) for name, value in variables.items() if name[:2] != "__")
        for _ in range(_MOST_VARIABLES):
            if not waiting:
                break
            name, value, holder, depth = waiting.popleft()
            if id(value) in self._seen or type(value) is str:
                continue
            if not _is_plain(value):
                self._seen[id(value)] = value
            if issubclass(type(value), self._left_out_kinds):
                self._left_out |= _reach([value])
            with contextlib.suppress(Exception):  # such as an array that has been donated
                if (variable := self._variable(value, holder)) is not None:
                    found[name.encode(errors="backslashreplace").decode()] = variable
                parts = self._named_parts(value, is_whole=variable is not None) if depth < _DEEPEST else ()
                waiting += [(f"{name}.{key_text(key)}", part, value, depth + 1) for key, part in parts]
        return found

    def _named_parts(self, value: Any, *, is_whole: bool) -> Iterable[tuple[Any, Any]]:
        if _is_module(value):
            return _own_attributes(value)
        if _is_loader(value):
            return [(name, vars(value).get(name)) for name in ("generator", "dataset")]
        return _parts(value) if not is_whole or type(value) is types.GeneratorType else ()

    def _variable(self, value: Any, holder: Any) -> Variable | None:
        """Give None for what only holds other variables."""
        if (kind := self._kind(value)) is None:
            return None
        mark = _Print()
        if kind in (Kind.LOADER, Kind.ITERATOR):
            mark.facts.append(_position(value))
        else:
            mark.add(value)
        shapes, weight_shapes = mark.shapes(), self._weight_shapes
        if kind is Kind.STATEFUL and _is_module(value):
            kind = Kind.WEIGHTS if next(value.parameters(), None) is not None else Kind.COLLECTION
        elif kind is Kind.COLLECTION or kind is Kind.ARRAY:
            is_like_weights = 0 < len(shapes) <= len(weight_shapes) and {*shapes} <= {*weight_shapes}
            kind = Kind.WEIGHTS if is_like_weights else kind
        stands_for = [holder] if _is_plain(value) else mark.arrays

        def is_among(known: dict[int, Any]) -> bool:
            return id(value) in known or (bool(stands_for) and all(id(each) in known for each in stands_for))

        is_in_state = is_among(self._in_state) or (_is_module(holder) and id(holder) in self._in_state)
        return Variable(short(mark.facts), kind, type(value).__name__, is_in_state, is_among(self._left_out))

    def _kind(self, value: Any) -> Kind | None:
        if _is_plain(value):
            return Kind.NUMBER
        if _is_array(value):
            is_a_key = type(value).__name__ == "PRNGKeyArray" or (str(value.dtype), value.shape) == ("uint32", (2,))
            return Kind.GENERATOR if is_a_key else Kind.ARRAY
        if is_generator(value):
            return Kind.GENERATOR
        if _is_loader(value):
            return Kind.LOADER
        if hasattr(type(value), "__next__") and not _is_stateful(value) and _position(value) is not None:
            return Kind.ITERATOR
        if _is_module(value) or _is(value, "torch.optim", "Optimizer"):
            return Kind.STATEFUL
        if issubclass(type(value), _CONTAINERS) or type(value).__module__.startswith(("flax.", "optax.")):
            return Kind.COLLECTION if self._is_one_thing(value) else None
        # An object that holds a part of the state, as a trainer of one's own does, is saved part by part.
        is_apart = id(value) not in self._in_state and not any(id(part) in self._in_state for part in _all_parts(value))
        return Kind.STATEFUL if _is_stateful(value) and _attributes(value) and is_apart else None

    def _is_one_thing(self, container: Any) -> bool:
        """A list is, and so is a tree of arrays. A dict of odds and ends is not."""
        if not issubclass(type(container), dict):
            return True
        parts = _all_parts(container)
        is_a_tree = all(_is_array(each) or (type(each) in _CONTAINERS and self._is_one_thing(each)) for each in parts)
        return is_a_tree and id(container) not in self._in_state
