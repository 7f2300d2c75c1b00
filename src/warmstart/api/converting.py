"""convert."""

from __future__ import annotations

import os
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
from warmstart.formats import table
from warmstart.formats.contracts import Format
from warmstart.formats.native.file import plan_plain_file
from warmstart.formats.opening import Opened
from warmstart.model.fields import TEXT_KEYS, WHOLE_MODULE, has_whole_module
from warmstart.model.patterns import Globs
from warmstart.model.tensor import Tensor
from warmstart.stores import locate, underway
from warmstart.stores.locate import Location, with_options
from warmstart.stores.table import StorageOptions
from warmstart.transforms.renaming import Rename
from warmstart.transforms.stage import Transform

_FILE_FORMATS: tuple[Format[Any], ...] = (*table.FILES, *table.ZIPS)
_WRITERS = {format.name: format.write for format in _FILE_FORMATS if format.write}
FORMATS = ("warmstart", *_WRITERS)
_SYNONYMS = {"native": "warmstart", "torch zip": "torch", "pt": "torch"}
_NEVER_READ = (".tflite", ".pte", ".ggml", ".engine", ".mlmodel", ".lz4", ".7z")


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
    keep_wrappers: bool = False,
    compress: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Stream any readable checkpoint into another format, in bounded memory and as safely as `save`.

    `format` is "warmstart", "safetensors" (plain), "torch" or "npz"; by default the target's suffix chooses
    torch or npz, another format's suffix is refused, and anything else is ours. `at`, `select`, `exclude`, `rename`,
    `dtype` and `storage_options` mean what they mean in `load`. A warning lists whatever the target format cannot hold.

    A model that is taken with `at` loses the names of torch.compile, DDP and other wrappers, unless `keep_wrappers`.
    """
    _check_whose_options(source, target, storage_options)
    source, target = with_options(source, storage_options), with_options(target, storage_options)
    kind = _format_of(target, format)
    if kind != "warmstart" and (compress or shard_bytes is not None):
        raise UnsupportedError(f"compress and shard_bytes need the warmstart format, not {kind}.")
    request = Request(target, {}, compress, shard_bytes, progress)
    transform = Transform(at, select, exclude, rename, dtype, drops_wrappers=bool(at) and not keep_wrappers)
    underway.settle(locate.place_of(target))
    with Opened(source) as index:
        warn_of_other_ranks(index)
        tree, tensors = transform.apply(index.tree, index.tensors, index.name)
        if index.details.unread and not transform.narrows:
            warn(f"{index.name} also holds {listing(index.details.unread)}, which this does not read or convert.")
        reader = Reader(index)
        if kind == "warmstart":
            request.metadata = {**index.metadata, **(TEXT_KEYS if index.has_text_keys else {})}
            content = Content.of(tree, tensors)
            content.reader = reader
            Save(job_for(request, SOLO), SOLO, SHARED_SAVER).now_from(content)
            return
        with parsing(index.name, "a value"):
            written = _WRITERS[kind](tree, tensors)
        members, losses = written.members, written.losses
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
    if name is not None:
        if (kind := _SYNONYMS.get(name, name)) not in FORMATS:
            raise UnsupportedError(f"warmstart does not write {printable(name)!r}. It writes {listing(FORMATS)}.")
        return kind
    place = locate.place_of(target)
    suffix = os.path.splitext(place.path.lower())[1] if place else ""
    format = next((format for format in _FILE_FORMATS if suffix in format.suffixes), None)
    if suffix in _NEVER_READ or (format is not None and format.write is None):
        raise UnsupportedError(
            f"warmstart does not write {suffix} files. End the target in .safetensors, .pt or .npz, or pass `format` "
            "to write one of those under this name."
        )
    return "warmstart" if format is None else format.name


def _check_whose_options(source: object, target: object, options: StorageOptions | None) -> None:
    """One store's secrets must never be sent to another."""
    schemes = sorted({scheme for scheme in map(locate.scheme_of, (source, target)) if scheme})
    if options and len(schemes) > 1 and not locate.is_by_scheme(options):
        raise ValueError(f"with URLs of two kinds, key storage_options by scheme, as in {{{schemes[0]!r}: {{...}}}}")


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
