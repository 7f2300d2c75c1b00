"""export."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Mapping

from warmstart.api.saving import step_noted_in
from warmstart.api.target import check_whose_options
from warmstart.core.dtype import DType
from warmstart.core.patterns import Globs, Patterns
from warmstart.engine.progress import Progress
from warmstart.errors import UnsupportedError
from warmstart.formats import flat
from warmstart.models.assembling import Assembly
from warmstart.models.folders import ModelFolder, folder_at
from warmstart.models.writing import FolderWriter
from warmstart.saving.content import SaveOptions
from warmstart.stores import locate, underway
from warmstart.stores.locate import Location, with_options
from warmstart.stores.paths import StorageOptions
from warmstart.transforms import casting

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")


def export(
    source: Location,
    target: Location,
    *,
    at: str | None = None,
    base: Location | None = None,
    merge: bool = False,
    dtype: object = None,
    shard_bytes: int | None = None,
    exclude: Globs = (),
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Stream the model in the checkpoint at `source` to the folder `target`, as its `save_pretrained` would write it.

    It is for models of transformers, diffusers and peft. A run, a feed or a trainer's folder stands for its newest
    step. The model is found by itself, and `at` names its branch if there are several.

    `base` is the folder, the URL or the Hub name of the model that training started from. It gives the tokenizer and
    the other small files, and the config if the checkpoint has none. An adapter is written as peft writes it, unless
    `merge` folds it into the weights beneath it. Those come from the checkpoint if it has them, and else from `base`.

    `dtype` rounds the weights, and the config follows. `shard_bytes` is the largest size of a file, by default the
    library's own. `exclude` is globs over names that are no part of the model. `metadata` goes into each file's header,
    and nothing of the source's does. `progress` and `storage_options` are as in `save`.

    Layers that the class loads in float32 stay so. If two tied weights have come to differ, both are stored and the
    config says so. An adapter's file has no place for other trained weights, so those need `merge` or `exclude`. A peft
    model's bare state_dict needs its adapter_config.json in `base`. If `base` is a diffusers pipeline, the result is
    that pipeline with each trained model in its place.

    Raises MismatchError if no model is found that fits the config, if it differs among the ranks that saved it,
    or if it has a value that `dtype` cannot hold. Nothing in `target` changes until all the new files are on the disk.
    """
    check_whose_options([source, target, base], storage_options)
    options = SaveOptions(dict(metadata or {}), shard_bytes=shard_bytes)
    folder = locate.folder_of(with_options(target, storage_options))
    if folder.is_file() or folder.base_name.endswith((".safetensors", ".pt", ".bin", ".gguf", ".onnx")):
        raise UnsupportedError(f"export writes a folder, and {folder.name} names a file. For one file, use convert.")
    result_dtype = _loadable(dtype)
    underway.settle(folder)
    with contextlib.ExitStack() as held:
        base_folder = _base_folder(base, storage_options)
        assembly = Assembly(held, folder_at(folder), base_folder, merge, result_dtype, Patterns(exclude))
        release = assembly.release_of(assembly.open(with_options(source, storage_options)), at)
        for part in release.weights.values():
            flat.plain(dict(part.weights), part.weights)  # raises for a dtype that safetensors lacks
        header = options.metadata | step_noted_in(folder)
        writer = FolderWriter(folder, assembly.index(), shard_bytes, progress, header)
        writer.is_a_source = assembly.reads_from(folder)
        writer.write(release)


def _loadable(dtype: object) -> DType | None:
    found = None if dtype is None else casting.floating_dtype(dtype)
    if found is not None and found.itemsize == 1:
        raise UnsupportedError(
            f"a model in {found} needs scales, which a cast does not make. Export it in bfloat16, and quantize that."
        )
    return found


def _base_folder(base: Location | None, options: StorageOptions | None) -> ModelFolder | None:
    if base is None:
        return None
    named = _HUB_NAME.fullmatch(base) if isinstance(base, str) else None
    location = f"hf://{base!s}" if named and not os.path.exists(named[1]) else base
    if (place := locate.readable_of(with_options(location, options))) is None:
        raise TypeError("base is a model's folder, its URL or its name on the Hub, and not a file object")
    folder = folder_at(place.parent() if place.is_file() else place)
    if not folder.listing.entries:
        raise FileNotFoundError(errno.ENOENT, "No model is there. For one on the Hub, write hf://org/model", place.path)
    return folder
