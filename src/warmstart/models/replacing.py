"""What becomes of the files that a model's folder had. An earlier export goes, and anything else is only set aside."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection

from warmstart.core.limits import PAGE_BYTES
from warmstart.core.model_record import DIFFUSERS, PEFT, TRANSFORMERS
from warmstart.core.source import Source
from warmstart.errors import Error, UnsupportedError
from warmstart.formats import model_files, safetensors
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG
from warmstart.formats.native import file as native
from warmstart.formats.native import folder_index
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.models.folders import OF_A_TOKENIZER, Files, contents_of, folder_at
from warmstart.models.release import PIPELINE_LORA
from warmstart.models.source import is_flat
from warmstart.saving import ownership
from warmstart.series.names import OF_A_TRAINER, TRAINER_STATE
from warmstart.series.weights import OpenedEntry
from warmstart.stores.paths import ReadablePath, StorePath

STEMS = {
    TRANSFORMERS: "model",
    DIFFUSERS: "diffusion_pytorch_model",
    PEFT: "adapter_model",
    PIPELINE_LORA: "pytorch_lora_weights",
}
_ENDING = r"([.-].*)?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
_OF_AN_ADAPTER = re.compile(rf"(adapter_model|pytorch_lora_weights){_ENDING}")
_OF_A_MODEL = re.compile(rf"(model|pytorch_model|consolidated|diffusion_pytorch_model){_ENDING}|\.metadata")
_OUR_PADDING = b" " * 8  # safetensors' own writer never pads a header by as much


def check_is_no_checkpoint(folder: StorePath) -> None:
    manifest = None
    with contextlib.suppress(OSError, Error):
        manifest = folder_index.read(folder.child(INDEX_NAME)).manifest
    is_a_trainers = any(name != TRAINER_STATE and folder.child(name).is_file() for name in OF_A_TRAINER)
    if is_a_trainers or (manifest is not None and manifest.step is not None):
        raise UnsupportedError(f"{folder.name} is a checkpoint that a job may resume from. Name another folder.")


def make_way(folder: StorePath, library: str, new: Collection[str], *, is_a_source: bool) -> list[StorePath]:
    """Set other weights aside, and give the files of an earlier export that are to go once the new ones are there.

    An index goes first, so that a crash cannot leave one that names shards of two models.
    """
    rivals = _rivals_in(folder, library, keeps_a_base=is_a_source)
    indexes = list(filter(model_files.is_index, rivals))
    files = [name for name in rivals if name not in indexes]
    if is_a_source or not _are_an_export(folder, library, files):
        replaced = [name for name in (CONFIG, ADAPTER_CONFIG) if name in new and folder.child(name).is_file()]
        ownership.set_files_aside(folder, [*indexes, *files, *replaced])
        return []
    for name in indexes:
        folder.child(name).remove()
        folder.flush_folder()
    return [folder.child(name) for name in files if name not in new]


def set_another_tokenizer_aside(place: StorePath, files: Files) -> None:
    """It is another if the new files have one that differs, or if they are of another kind of model."""
    if not files:
        return
    folder = folder_at(place)
    old = folder.tokenizer
    if any(map(OF_A_TOKENIZER.fullmatch, files)):
        names = [
            name for name, file in old.items() if name not in files or contents_of(file) != contents_of(files[name])
        ]
    else:
        kinds = folder.config.get("model_type"), json.loads(contents_of(files.get(CONFIG, b"{}"))).get("model_type")
        names = list(old) if None not in kinds and kinds[0] != kinds[1] else []
    ownership.set_files_aside(place, names, what="the files of another tokenizer")


def uncover(folder: StorePath) -> None:
    """Set aside what a save of ours has left, and a reader of models would still take."""
    rivals = _rivals_in(folder, TRANSFORMERS, keeps_a_base=False)
    ownership.set_files_aside(
        folder, [name for name in rivals if name != INDEX_NAME and not SHARD_NAME.fullmatch(name)]
    )


def _rivals_in(folder: StorePath, library: str, *, keeps_a_base: bool) -> list[str]:
    """transformers puts an adapter on top of the model beside it, which is right only if that is the adapter's base."""
    names = [name for name, entry in folder.entries().items() if not entry.is_folder]
    of_an_adapter, of_a_model = (
        list(filter(_OF_AN_ADAPTER.fullmatch, names)),
        list(filter(_OF_A_MODEL.fullmatch, names)),
    )
    if library != PEFT:
        return [*of_a_model, *of_an_adapter, *{ADAPTER_CONFIG}.intersection(names)]
    if keeps_a_base or not of_a_model:
        return of_an_adapter
    return [*of_an_adapter, *of_a_model, *{CONFIG}.intersection(names)]


def _are_an_export(folder: StorePath, library: str, files: list[str]) -> bool:
    """A whole training state that was saved here is ours too, and is still no export."""
    stems = STEMS[library], STEMS[PIPELINE_LORA if library == PEFT else library]
    if not all(name.startswith(stems) and _is_ours(folder.child(name)) for name in files):
        return False
    with contextlib.suppress(OSError, Error), OpenedEntry(folder) as index:
        return not files or is_flat(index.tree)
    return True


def _is_ours(place: ReadablePath) -> bool:
    def has_our_header(source: Source) -> bool:
        header = safetensors.read_header(source)
        return native.is_ours(header) or (not len(header) % PAGE_BYTES and header.endswith(_OUR_PADDING))

    with contextlib.suppress(OSError, Error):
        return place.base_name.endswith(".safetensors") and place.read_with(has_our_header)
    return False
