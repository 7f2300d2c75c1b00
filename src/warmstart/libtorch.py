"""Optimizers and modules in the archives that C++ `torch::save` and `torch::load` use.

SGD, Adam, AdamW, Adagrad, RMSprop and LBFGS are handled. An archive does not say whether it is Adam's or AdamW's, and
one from before LibTorch 1.5 has one group and no options. C++ cannot save an LBFGS until its history is full.

In C++, `Module::to(dtype)` also casts BatchNorm's `num_batches_tracked`. `restore` casts it back. `torch::load` does
not, and reads the integer's bits as a float unless you first cast it back to `kInt64`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from warmstart.core.bases import DataFile, Extent
from warmstart.core.dtype import BY_NAME, to_numpy
from warmstart.core.fields import is_optimizer_state
from warmstart.core.source import BytesSource
from warmstart.core.tensor import Tensor, dense
from warmstart.core.tree import Node, is_mapping, key_text, map_tensors, tensors_in
from warmstart.engine.gather import Gatherer
from warmstart.errors import UnsupportedError, listing, printable
from warmstart.formats.torch import libtorch, script_writer
from warmstart.formats.torch.archive import read_scalar
from warmstart.formats.zip_writer import write_zip
from warmstart.frameworks.numpy import view_of
from warmstart.frameworks.torch import kinds
from warmstart.restoring.restore import Options, restore_from
from warmstart.saving.capture import capture
from warmstart.series.opening import Opened
from warmstart.stores import underway
from warmstart.stores.locate import Location, place_of, sink_for

__all__ = ["restore", "save"]


def save(obj: Any, target: Location, *, kind: str | None = None) -> None:
    """Write an archive that `torch::load` reads into the same optimizer or module in C++, durably.

    `obj` is an optimizer or a module, or a state_dict of either, of torch or NumPy arrays. `target` is a path, a URL or
    a binary file object. `kind` names the optimizer, such as "AdamW", and is needed only with an optimizer's
    state_dict.

    Raises UnsupportedError if `obj` is anything else, if `kind` is needed and missing, or if C++ lacks the optimizer or
    one of its options.
    """
    tree, gatherer = capture(obj, takes_objects=False).tree, Gatherer()
    if not is_mapping(tree):
        raise UnsupportedError(f"a LibTorch archive holds an optimizer or a module, not {type(obj).__name__}.")

    def scalar(tensor: Tensor) -> Any:
        data = b"".join(bytes(chunk) for chunk in gatherer.chunks(tensor))
        return np.frombuffer(data, to_numpy(tensor.dtype)).item()

    parameters: set[str] = set()
    if is_optimizer_state(saved := tree):
        kind = kind or getattr(tree, "kind", None)
        if kind is None:
            raise UnsupportedError(
                f"say which optimizer this state is from: pass kind, one of {listing(libtorch.OPTIONS)}."
            )
        archive = libtorch.as_archive(kind, saved, scalar, lambda number: view_of(np.array(number)))
    else:
        archive = _nested(tree)
        if kinds.is_module(obj):
            parameters = {name for name, _ in obj.named_parameters(remove_duplicate=False)}
    members = script_writer.members(archive, lambda tensor: tensor.name in parameters)
    underway.settle(place_of(target))
    with sink_for(target, sum(tensor.nbytes for tensor in tensors_in(tree)), exact=False) as sink:
        write_zip(sink, members, gatherer.chunks)


def _nested(state: dict[Any, Node]) -> dict[str, Node]:
    """C++ wants a sub-archive for every submodule, also for those with no tensors, which _metadata lists."""
    root: dict[str, Node] = {}

    def branch(parts: list[str]) -> dict[str, Node]:
        node = root
        for part in parts:
            inner = node.setdefault(part, {})
            if type(inner) is not dict:
                raise UnsupportedError(f"{printable('.'.join(parts))!r} is both a tensor and a submodule.")
            node = inner
        return node

    for path in getattr(state, "_metadata", None) or ():
        branch(path.split(".") if path else [])
    for key, value in state.items():
        *parents, name = key_text(key).split(".")
        branch(parents)[name] = _nested(value) if is_mapping(value) else value
    return root


def restore(obj: Any, source: Location, *, strict: bool = True) -> None:
    """Fill an optimizer or a module from an archive that `torch::save` wrote.

    `obj` is filled in place, and an optimizer's parameters match by position. `source` is a path, a URL or a binary
    file object. With `strict=False`, what fits is restored, and a warning lists the rest.

    Raises MismatchError if the archive does not fit, and UnsupportedError if either side's optimizer has an option that
    the other cannot express.
    """
    with Opened(source) as index:
        if kinds.is_standard_optimizer(obj):
            kind = kinds.optimizer_kind(obj)
            for group in obj.param_groups:
                # What the archive cannot say would stay as it is here, and change the steps.
                libtorch.check_options(kind, {key: group[key] for key in obj.defaults if key in group})
            known = obj.defaults.keys() | {"params"}
            for group in index.tree["param_groups"] if is_optimizer_state(index.tree) else ():
                if group.keys() >= libtorch.OPTIONS[kind].keys() and (extra := group.keys() - known):
                    raise UnsupportedError(f"{index.name}: Python's {kind} cannot express the option {listing(extra)}.")
        index.tree = map_tensors(index.tree, _as_counter)
        restore_from(obj, index, Options(strict=strict, takes_at=False))


def _as_counter(tensor: Tensor) -> Tensor:
    """C++'s Module::to(dtype) casts BatchNorm's counter along with the weights. Python's stays an integer."""
    if not (tensor.name.endswith("num_batches_tracked") and tensor.dtype.is_floating and not tensor.shape):
        return tensor
    int64 = BY_NAME["int64"]
    data = int(read_scalar(tensor)).to_bytes(int64.itemsize, "little", signed=True)
    return dense(Extent(DataFile(BytesSource(tensor.name, data)), 0, len(data)), int64, ())
