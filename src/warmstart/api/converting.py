"""convert and average."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

from warmstart.api.target import Target, check_whose_options
from warmstart.core.dtype import DType
from warmstart.core.index import Index
from warmstart.core.patterns import Globs
from warmstart.engine.progress import Progress
from warmstart.models.editing import check_are_of_one_adapter, edited
from warmstart.models.source import Source
from warmstart.series.opening import Opened
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions
from warmstart.transforms import averaging, casting
from warmstart.transforms.averaging import Ingredient
from warmstart.transforms.renaming import Rename
from warmstart.transforms.stage import Transform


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
    metadata: Mapping[str, str] | None = None,
    keep_wrappers: bool = False,
    compress: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Stream the checkpoint at `source` to `target` in another format, in bounded memory and as safely as `save`.

    `format` is "warmstart", "safetensors" (plain), "torch" or "npz". By default the target's suffix chooses torch or
    npz, another format's suffix is refused, and anything else is ours. A warning lists what the format cannot hold.

    `at`, `select`, `exclude`, `rename` and `dtype` mean what they mean in `load`. A model loses the names of
    torch.compile, DDP and other wrappers, unless `keep_wrappers`. `metadata` is added to the source's own, which a
    branch that is taken with `at` leaves behind. `compress`, `shard_bytes`, `progress` and `storage_options` mean what
    they mean in `save`.

    A model of transformers, diffusers or peft gets the names that `export` gives it, and in a folder its config and
    other files too. To release a model, use `export`.

    A tensor that is not contiguous is held whole while it is written. Under `at`, a "module." that starts every name of
    a plain state_dict is taken for DDP's.

    Raises MismatchError rather than drop part of a model or other ranks' weights, or overflow in a cast.
    Raises CorruptError if the source is damaged. After any failure, what was at `target` is intact.
    """
    check_whose_options([source, target], storage_options)
    output = Target(with_options(target, storage_options), format, metadata, compress, shard_bytes, progress)
    transform = _transform(at, select, exclude, rename, dtype, keep_wrappers)
    with contextlib.closing(Opened(with_options(source, storage_options))) as opened:
        origin = Source.of(opened)
        output.write(edited(origin, transform, output.destination), _floating(dtype), [origin])


def average(
    sources: Iterable[Location],
    target: Location,
    *,
    weights: Sequence[float] | None = None,
    format: str | None = None,
    at: str | None = None,
    select: Globs | None = None,
    exclude: Globs | None = None,
    rename: Rename | None = None,
    dtype: object = None,
    metadata: Mapping[str, str] | None = None,
    keep_wrappers: bool = False,
    compress: bool = False,
    shard_bytes: int | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Stream the mean of the checkpoints in `sources` to `target`, in bounded memory and as safely as `save`.

    Floating and complex tensors are added up in float64, and ties are kept. Counters, integers and every other value
    come from the last source. `weights` has a number for each source, and is divided by its sum.

    `at`, `select`, `exclude`, `rename` and `keep_wrappers` apply to each source, as in `convert`. `dtype` is that of
    the floating means, and lets the sources' dtypes differ. `format`, `metadata`, `compress`, `shard_bytes`,
    `progress` and `storage_options` are as in `convert`.

    A weight may be negative if the sum is above zero. A NaN in any source is a NaN in the mean.

    Raises MismatchError, before anything is written, if the sources differ in names, shapes or dtypes, or in
    quantized weights or adapters, which have no mean.
    """
    if isinstance(sources, (str, bytes, os.PathLike)) or hasattr(sources, "read"):
        raise TypeError("sources is a list of checkpoints. For a run, pass [run.path(step) for step in run.steps()].")
    if not (sources := list(sources)):
        raise ValueError("there are no sources to average. Nothing was written.")
    check_whose_options([*sources, target], storage_options)
    shares = averaging.shares_of(weights, len(sources))
    result_dtype = _floating(dtype)
    output = Target(with_options(target, storage_options), format, metadata, compress, shard_bytes, progress)
    transform = _transform(at, select, exclude, rename, None, keep_wrappers)
    with contextlib.ExitStack() as held:
        opened = [
            held.enter_context(contextlib.closing(Opened(with_options(each, storage_options)))) for each in sources
        ]
        origins = list(map(Source.of, opened))
        check_are_of_one_adapter(origins)
        *_, last = every = [edited(origin, transform, output.destination) for origin in origins]
        ingredients = [
            Ingredient(each.index.name, each.index.tree, each.index.tensors, share, each.source.digest)
            for each, share in zip(every, shares)
        ]
        tree = averaging.mean_tree(ingredients, result_dtype)
        mean = Index.of(last.index.name, last.index.format, tree, *(each.index for each in every))
        mean.metadata, mean.has_text_keys, mean.details = (
            last.index.metadata,
            last.index.has_text_keys,
            last.index.details,
        )
        output.write(dataclasses.replace(last, index=mean), result_dtype, origins)


def _floating(dtype: object) -> DType | None:
    return None if dtype is None else casting.floating_dtype(dtype)


def _transform(
    at: str | None, select: Globs | None, exclude: Globs | None, rename: Rename | None, dtype: object, wrapped: bool
) -> Transform:
    """Globs may come as an iterator, which would serve only the first source."""
    select, exclude = (globs if globs is None or isinstance(globs, str) else list(globs) for globs in (select, exclude))
    return Transform(at, select, exclude, rename, dtype, drops_wrappers=not wrapped, is_written=True)
