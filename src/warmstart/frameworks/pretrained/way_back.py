"""Fits the files that a model's own class writes to the live model."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmstart.core.model_record import ADAPTED, Weights, entries_under
from warmstart.core.patterns import WRAPPERS, parents
from warmstart.core.tensor import Tensor
from warmstart.core.tree import Node
from warmstart.frameworks.plan.plan import RestoreRequest
from warmstart.frameworks.pretrained import table
from warmstart.frameworks.pretrained.contracts import Library


@dataclass(slots=True)
class Fitted:
    saved: dict[str, Node]  # under the module's names
    unstored: set[str] = field(default_factory=set)  # no file has these, since their class makes them
    frozen: set[str] = field(default_factory=set)  # an adapter's file leaves these as they are


def fitted(module: Any, live: Mapping[str, Any], saved: dict[str, Node], request: RestoreRequest) -> Fitted:
    result = Fitted(saved)
    if not any(map(sys.modules.get, table.MODULES)):
        return result
    for name, model in table.models_in(module):
        prefix = f"{name}." if name else ""
        own = entries_under(live, name)
        if not own:  # its state_dict is spelled without its wrappers
            prefix = "".join(f"{part}." for part in name.split(".") if part not in WRAPPERS)
            own = entries_under(live, prefix[:-1])
        before = {key: node for key, node in entries_under(result.saved, prefix[:-1]).items() if type(node) is Tensor}
        if (after := _of_an_adapter(model, own, before)) is not None:
            result.frozen.update(prefix + key for key in _beneath_the_adapter(model, own))
        elif (library := table.library_of(model)) is not None:
            after = _of_a_model(library, model, own, before, request)
            result.unstored.update(prefix + key for key in library.unstored(model, own.keys() - after.keys()))
        else:
            continue
        if after.keys() != before.keys() or any(after[key] is not before[key] for key in after):
            gone = {prefix + key for key in before}
            result.saved = {key: node for key, node in result.saved.items() if key not in gone}
            result.saved.update({prefix + key: tensor for key, tensor in after.items()})
    return result


def _of_a_model(
    library: Library, model: Any, live: Mapping[str, Any], weights: Weights, request: RestoreRequest
) -> Weights:
    if all(getattr(live.get(name), "shape", None) == tensor.shape for name, tensor in weights.items()):
        return weights
    from warmstart.frameworks.torch.tracing import Trace

    weights = library.as_live(model, live, weights, Trace(request.file_name, request.contents.read), has_prefix=False)
    harmless = library.leftovers(model, weights.keys() - live.keys())
    return {name: tensor for name, tensor in weights.items() if name not in harmless}


def _of_an_adapter(model: Any, live: Mapping[str, Any], weights: Weights) -> Weights | None:
    """Give None unless the weights are an adapter's file."""
    if not table.has_adapters(model) or weights.keys() <= live.keys():
        return None
    from warmstart.frameworks.pretrained import peft

    names = peft.live_names(model, live, peft.active_in(model)[0])
    if not any(stored != name and stored in weights for stored, name in names.items()):
        return None
    prefix = "" if table.is_peft_model(model) else ADAPTED
    return {names.get(name, name.removeprefix(prefix)): tensor for name, tensor in weights.items()}


def _beneath_the_adapter(model: Any, live: Mapping[str, Any]) -> set[str]:
    from warmstart.frameworks.pretrained import peft

    trained = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    return live.keys() - trained - set(peft.live_names(model, live, peft.active_in(model)[0]).values())


def made_by_its_class(parts: Mapping[str, Any], name: str, twins: dict[Any, Any], *, is_unstored: bool) -> Any:
    """Give the value that a tensor outside the file would have if its model had not been built on meta, or None."""
    for owner in reversed(["", *parents(name)]):
        if owner not in parts or (library := table.library_of(parts[owner])) is None:
            continue
        from warmstart.frameworks.pretrained import skeletons

        if parts[owner] not in twins:
            twins[parts[owner]] = skeletons.with_buffers(library, parts[owner])
        path = [key for key in name.removeprefix(owner).lstrip(".").split(".") if key not in (*WRAPPERS, "base_layer")]
        if (value := skeletons.value_in(library, twins[parts[owner]], path, is_unstored=is_unstored)) is not None:
            return value
    return None
