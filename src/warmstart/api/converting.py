"""convert and average."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

from warmstart.api.target import Target
from warmstart.core.index import Index, warn_of_other_ranks
from warmstart.core.patterns import Globs
from warmstart.engine.digests import digest_of
from warmstart.engine.gather import Gatherer
from warmstart.engine.progress import Progress
from warmstart.engine.reader import Reader
from warmstart.errors import listing, warn
from warmstart.series.opening import Opened
from warmstart.stores import locate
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

    `at`, `select`, `exclude`, `rename` and `dtype` mean what they mean in `load`. A model that is taken with `at` loses
    the names of torch.compile, DDP and other wrappers, unless `keep_wrappers`. `metadata` is added to the source's
    own. `compress`, `shard_bytes`, `progress` and `storage_options` mean what they mean in `save`.

    Raises CorruptError if the source is damaged. After any failure, what was at `target` is intact.
    """
    _check_whose_options([source, target], storage_options)
    output = Target(with_options(target, storage_options), format, metadata, compress, shard_bytes, progress)
    transform = _transform(at, select, exclude, rename, dtype, keep_wrappers)
    with Opened(with_options(source, storage_options)) as index:
        output.write(_transformed(index, transform))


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

    Raises MismatchError, before anything is written, if the sources differ in names, shapes or dtypes.
    """
    if isinstance(sources, (str, bytes, os.PathLike)) or hasattr(sources, "read"):
        raise TypeError("sources is a list of checkpoints. For a run, pass [run.path(step) for step in run.steps()].")
    if not (sources := list(sources)):
        raise ValueError("there are no sources to average. Nothing was written.")
    _check_whose_options([*sources, target], storage_options)
    shares = averaging.shares_of(weights, len(sources))
    result_dtype = None if dtype is None else casting.floating_dtype(dtype)
    output = Target(with_options(target, storage_options), format, metadata, compress, shard_bytes, progress)
    transform = _transform(at, select, exclude, rename, None, keep_wrappers)
    with contextlib.ExitStack() as held:
        opened = [held.enter_context(Opened(with_options(source, storage_options))) for source in sources]
        indexes = [_transformed(index, transform) for index in opened]
        ingredients = [Ingredient(each.name, each.tree, each.tensors, share) for each, share in zip(indexes, shares)]
        tree, last = averaging.mean_tree(ingredients, result_dtype), indexes[-1]
        _warn_of_doubtful_weights(indexes)
        mean = Index.of(last.name, last.format, tree, *indexes)
        output.write(dataclasses.replace(mean, metadata=last.metadata, has_text_keys=last.has_text_keys))


def _transform(
    at: str | None, select: Globs | None, exclude: Globs | None, rename: Rename | None, dtype: object, wrapped: bool
) -> Transform:
    """Globs may come as an iterator, which would serve only the first source."""
    select, exclude = (globs if globs is None or isinstance(globs, str) else list(globs) for globs in (select, exclude))
    return Transform(at, select, exclude, rename, dtype, drops_wrappers=bool(at) and not wrapped, warns_if_idle=True)


def _transformed(index: Index, transform: Transform) -> Index:
    warn_of_other_ranks(index)
    if index.details.unread and not transform.narrows:
        warn(f"{index.name} also holds {listing(index.details.unread)}, which this does not read or convert.")
    tree, tensors = transform.apply(index.tree, index.tensors, index.name)
    return dataclasses.replace(index, tree=tree, tensors=tensors)


def _check_whose_options(locations: Iterable[object], options: StorageOptions | None) -> None:
    """One store's secrets must never be sent to another."""
    schemes = sorted({scheme for scheme in map(locate.scheme_of, locations) if scheme})
    if options and len(schemes) > 1 and not locate.is_by_scheme(options):
        raise ValueError(f"with URLs of two kinds, key storage_options by scheme, as in {{{schemes[0]!r}: {{...}}}}")


def _warn_of_doubtful_weights(indexes: list[Index]) -> None:
    """Those that every source has alike, as the frozen base under an adapter, lose nothing."""
    last, gatherers = indexes[-1], [Gatherer(Reader(index)) for index in indexes]
    differing = []
    for name in (tensor.name for tensor in averaging.doubtful_weights(last.tree)):
        holders = [(index, gatherer) for index, gatherer in zip(indexes, gatherers) if name in index.tensors]
        digests = {digest_of(index.tensors[name], gatherer) for index, gatherer in holders}
        if len(holders) < len(indexes) or len(digests) > 1:
            differing.append(name)
    if differing:
        warn(
            f"the sources differ in {listing(differing)}, which are integers, counters, or parts of quantized or "
            f"sparse tensors. Those get no mean, and come from {last.name}. Average weights before you quantize them."
        )
