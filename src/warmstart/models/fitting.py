"""Finds the branch of a checkpoint, and the class, that a config describes. Both are tried on a skeleton."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from warmstart.core.model_record import ModelRecord, Weights, entries_under
from warmstart.core.patterns import WRAPPERS, Patterns, parents
from warmstart.core.tree import join
from warmstart.errors import MismatchError, listing, printable
from warmstart.frameworks.pretrained import table
from warmstart.frameworks.pretrained.contracts import Library
from warmstart.models import naming
from warmstart.models.source import Model, Source, several_models
from warmstart.transforms.encodings import quantized_parts

_DEEPEST_BRANCH = 4
_LEAST_SHARE = 0.1  # of a model's elements, in a branch that is worth trying. Eight values may be packed into one


@dataclass(frozen=True)
class Fit:
    """How the tensors of one branch fit one class."""

    path: str
    is_named: bool  # the config names this class
    model: Model
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def placed(self) -> int:
        return len(self.model.weights) - len(self.unexpected)

    @property
    def is_exact(self) -> bool:
        return not (self.missing or self.unexpected or self.misshapen)


def best_fit(source: Source, at: str, given: ModelRecord, origin: str, excluded: Patterns) -> Fit | None:
    """Give None if no installed library has a class for the config. `origin` names where that is from."""
    if (library := table.installed(given.library)) is None:
        return None
    fits: list[Fit] = []
    for class_name in dict.fromkeys(filter(None, [given.class_name, *library.class_names(given.config)])):
        if (candidate := _Candidate.of(library, class_name, given, source, origin)) is not None:
            fits += [candidate.fit(path, source.weights_at(path, excluded)) for path in candidate.branches(at)]
        if any(fit.is_named for fit in _whole_models(fits)):
            break
    if not fits:
        return None
    if not (found := _whole_models(fits)):
        nearest = max((fit for fit in fits if not fit.is_exact), key=lambda fit: (fit.placed, fit.is_named))
        raise _misfit(source, nearest, origin)
    if len(paths := dict.fromkeys(fit.path for fit in found)) > 1:
        raise several_models(source, paths)
    if len(found) > 1:
        raise MismatchError(
            f"{source.name} could be any of {listing(fit.model.record.class_name for fit in found)}, and the config in "
            f"{origin} names none of them. Set `architectures` there. Nothing was written."
        )
    return found[0]


def lacking(model: Model) -> list[str]:
    """Name what the class of a model's config needs and its weights lack, as far as the library can tell."""
    record, source = model.record, model.source
    if (library := table.installed(record.library)) is None:
        return []
    candidate = _Candidate.of(library, next(library.class_names(record.config), ""), record, source, source.name)
    return [] if candidate is None else candidate.fit("", model.weights).missing


def _whole_models(fits: list[Fit]) -> list[Fit]:
    """A model without its head fits too, inside the branch of one that has a head. It must not pass for that."""

    def is_inside(fit: Fit, other: Fit) -> bool:
        is_below = other.path in ("", *parents(fit.path)) and other.path != fit.path
        has_as_many = other.placed == fit.placed and (other.is_named or other.is_exact)
        return is_below and (other.placed > fit.placed or has_as_many)

    return [fit for fit in fits if fit.is_exact and not any(is_inside(fit, other) for other in fits)]


class _Candidate:
    """A class that the weights may be of."""

    def __init__(self, library: Library, skeleton: Any, given: ModelRecord, source: Source) -> None:
        self._library, self._skeleton, self._source = library, skeleton, source
        self._live = skeleton.state_dict()
        self._record = naming.record_of(library, skeleton, given)
        named = given.class_name, given.config.get("_class_name"), *(given.config.get("architectures") or ())
        self._is_named = self._record.class_name in named

    @classmethod
    def of(cls, library: Library, name: str, given: ModelRecord, source: Source, origin: str) -> _Candidate | None:
        from warmstart.frameworks.pretrained.skeletons import skeleton

        model = skeleton(library, name, given.config, origin, len(source.opened.index.tensors))
        return None if model is None else cls(library, model, given, source)

    def branches(self, at: str) -> list[str]:
        """List `at`, and the branches in it that are large enough to be the model."""
        sizes: Counter[str] = Counter()
        for name, tensor in entries_under(self._source.outside_optimizers(), at).items():
            sizes.update(dict.fromkeys(parents(name)[:_DEEPEST_BRANCH], math.prod(tensor.shape)))
        least = _LEAST_SHARE * sum(each.numel() for each in self._skeleton.parameters())
        inside = [path for path, size in sizes.items() if size >= least and path.rpartition(".")[2] not in WRAPPERS]
        return [at, *(join(at or None, path) for path in inside)]

    def fit(self, path: str, stored: Weights) -> Fit:
        from warmstart.frameworks.torch.tracing import Trace

        library, live, source, ties = self._library, self._live, self._source, self._record.ties
        found = library.as_live(self._skeleton, live, stored, Trace(source.name, source.read), has_prefix=True)
        harmless = library.leftovers(self._skeleton, found.keys() - live.keys())
        names = [name for name in {**live, **found} if name in found and name not in harmless]
        weights = {name: replace(found[name], name=name) for name in names}

        present = {ties.get(name, name) for name in weights}
        absent = {name for name in live if ties.get(name, name) not in present}
        absent -= library.unstored(self._skeleton, absent)
        quantized = {each.name.rpartition(".")[0] for each in quantized_parts(weights.values())}
        plain = [name for name in {**live, **weights} if quantized.isdisjoint(parents(name))]
        shapes = {
            name: (weights[name].shape, tuple(live[name].shape)) for name in plain if name in live and name in weights
        }
        return Fit(
            path,
            self._is_named,
            Model(self._record, weights, source),
            missing=[name for name in plain if name in absent],
            unexpected=[name for name in plain if name not in live],
            misshapen=[
                f"{name} is {ours} and not {theirs}" for name, (ours, theirs) in shapes.items() if ours != theirs
            ],
        )


def _misfit(source: Source, fit: Fit, origin: str) -> MismatchError:
    lines = "".join(
        [
            f"\n  It lacks {listing(fit.missing)}." if fit.missing else "",
            f"\n  It has {listing(fit.unexpected)}, which that lacks." if fit.unexpected else "",
            f"\n  {listing(fit.misshapen)}." if fit.misshapen else "",
        ]
    )
    where = f" at {printable(fit.path)!r}" if fit.path else ""
    return MismatchError(
        f"{source.name}{where} is not the {fit.model.record.class_name} that the config in {origin} describes "
        f"(nothing was written):{lines}\nPass a `base` that has the trained model's own config, as "
        "`model.config.save_pretrained` writes it. Leave out what is no part of the model with `exclude`."
    )
