"""convert."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from warmstart.api.loading import warn_of_other_ranks
from warmstart.api.saves import SHARED_SAVER, Save, job_for
from warmstart.distributed.coordinator import SOLO
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress, ProgressCounter
from warmstart.engine.reader import Reader
from warmstart.engine.saving import Content, Request
from warmstart.engine.writer import write_file
from warmstart.errors import UnsupportedError, listing, parsing, printable, warn
from warmstart.formats.native.file import plan_plain_file
from warmstart.formats.opening import Opened
from warmstart.model.dtype import to_numpy
from warmstart.model.fields import WHOLE_MODULE, has_whole_module, plain_leaves
from warmstart.model.patterns import Globs
from warmstart.model.tensor import Tensor
from warmstart.stores import locate, underway
from warmstart.stores.locate import Location
from warmstart.transforms.renaming import Rename
from warmstart.transforms.stage import Transform

FORMATS = ("warmstart", "safetensors", "torch", "npz")
_SYNONYMS = {"native": "warmstart", "torch zip": "torch", "pt": "torch"}
_BY_SUFFIX = {".pt": "torch", ".pth": "torch", ".bin": "torch", ".ckpt": "torch", ".npz": "npz"}


def convert(
    source: Location,
    target: Location,
    *,
    format: str | None = None,
    at: str | None = None,
    select: Globs | None = None,
    exclude: Globs | None = None,
    rename: Rename | None = None,
    dtype: object = None,
    compress: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
) -> None:
    """Stream any readable checkpoint into another format, in bounded memory and as safely as `save`.

    `format` is "warmstart", "safetensors" (plain), "torch" or "npz"; by default the target's suffix chooses
    torch or npz, and anything else is ours. `at`, `select`, `exclude`, `rename` and `dtype` mean what they mean
    in `load`. A warning lists whatever the target format cannot hold.
    """
    kind = _format_of(target, format)
    if kind != "warmstart" and (compress or shard_bytes is not None):
        raise UnsupportedError(f"compress and shard_bytes need the warmstart format, not {kind}.")
    request = Request(target, {}, compress, shard_bytes, progress)
    transform = Transform(at, select, exclude, rename, dtype)
    underway.settle(locate.place_of(target))
    with Opened(source) as index:
        warn_of_other_ranks(index)
        tree, tensors = transform.apply(index.tree, index.tensors, index.name)
        reader = Reader(index)
        if kind == "warmstart":
            request.metadata = index.metadata
            content = Content.of(tree, tensors)
            content.reader = reader
            Save(job_for(request, SOLO), SOLO, SHARED_SAVER).now_from(content)
            return
        with parsing(index.name, "a value"):
            members, losses = _plan_foreign(kind, tree, tensors)
        if index.metadata.keys() - {"format"} and kind != "safetensors":
            losses.append(f"the metadata ({listing(index.metadata)}) is left out")
        if losses:
            warn(f"the {kind} format cannot hold all of {index.name}: {listing(losses, 20)}.")
        counter = ProgressCounter(progress, sum(tensor.nbytes for tensor in tensors.values()))
        if members is None:
            metadata = {**index.metadata, **(WHOLE_MODULE if has_whole_module(tree) else {})}
            write_file(plan_plain_file(tensors, metadata), target, Gatherer(reader), counter)
        else:
            _write_members(members, target, reader, counter)
        counter.finish()


def _format_of(target: object, name: str | None) -> str:
    if name is None:
        place = locate.place_of(target)
        path = place.path.lower() if place else ""
        if path.endswith(".npy"):
            raise UnsupportedError("warmstart writes .npz, not .npy. Change the target's suffix.")
        return next((kind for suffix, kind in _BY_SUFFIX.items() if path.endswith(suffix)), "warmstart")
    if (kind := _SYNONYMS.get(name, name)) not in FORMATS:
        raise UnsupportedError(f"warmstart does not write {printable(name)!r}. It writes {listing(FORMATS)}.")
    return kind


def _plan_foreign(kind: str, tree: Any, tensors: dict[str, Tensor]) -> tuple[Any, list[str]]:
    """Give a zip's members, or None for safetensors, and a line for each thing that is lost."""
    if kind == "torch":
        from warmstart.formats.torch import writer

        return writer.members(tree)
    losses = [f"{name} is left out" for name in plain_leaves(tree)]
    if kind == "safetensors":
        members, unfit = None, [tensor for tensor in tensors.values() if tensor.dtype.code is None]
    else:
        from warmstart.formats.numpy import header_for

        members = [(f"{name}.npy", header_for(tensor), tensor) for name, tensor in tensors.items()]
        unfit = [
            t
            for t in tensors.values()
            if t.dtype.descr is None and (to_numpy(t.dtype).name != t.dtype.name or to_numpy(t.dtype).isbuiltin != 1)
        ]
        unfit += [tensor for name, tensor in tensors.items() if "\0" in name]
    if unfit:
        raise UnsupportedError(
            f"the {kind} format cannot hold {listing(f'{tensor.name} ({tensor.dtype})' for tensor in unfit)}. "
            "Pass dtype='float32' for floating tensors, or leave them out with select. Nothing was written."
        )
    return members, losses


def _write_members(members: Any, target: object, reader: Reader, counter: ProgressCounter) -> None:
    from warmstart.formats.zip_writer import write_zip

    gatherer = Gatherer(reader)

    def chunks(tensor: Tensor) -> Iterable[memoryview]:
        for chunk in gatherer.chunks(tensor):
            yield chunk
            counter.advance(len(chunk))
            counter.report()

    with locate.sink_for(target, counter.total_bytes, exact=False) as sink:
        write_zip(sink, members, chunks)
        reader.settle()
