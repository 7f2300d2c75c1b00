"""A folder that has a model's config, and the other files there that belong with the model."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from functools import cached_property

from warmstart.core.limits import MIB
from warmstart.core.model_record import DIFFUSERS, PEFT, TRANSFORMERS, Config, ModelRecord
from warmstart.errors import listing, parsing, warn
from warmstart.formats import model_files
from warmstart.formats.contracts import FolderListing, listing_of
from warmstart.formats.model_files import ADAPTER_CONFIG, CONFIG, PIPELINE_INDEX, TRAINING_ARGUMENTS
from warmstart.series.names import NO_WEIGHTS, OF_A_TRAINER
from warmstart.series.recorded import small_file
from warmstart.series.series import series_in
from warmstart.stores.paths import ReadablePath

GENERATION_CONFIG = "generation_config.json"
DEFAULT_ADAPTER = "default"
Files = dict[str, ReadablePath | bytes]  # by their paths in a folder

_LARGEST_BYTES = 256 * MIB
OF_A_TOKENIZER = re.compile(
    r"(tokenizer|vocab|merges|special_tokens_map|added_tokens|tekken|normalizer|entity_vocab)[\w.-]*\.(json|txt|bpe)"
    r"|chat_template\.(json|jinja)|.*\.(model|spm|tiktoken|codes|tokenizer)|tokenizer\.model\.v\w+"
)
# All that is taken from a folder where training went on, since any other file there may be private.
_OF_A_MODEL = re.compile(
    rf"{OF_A_TOKENIZER.pattern}|modules\.json|config_sentence_transformers\.json|model_index\.json|(LICENSE|NOTICE).*"
    r"|((adapter|generation|processor|\w*preprocessor|sentence_bert|quant\w*)_)?config\.json"
    r"|(modeling|configuration|tokenization|\w*processing)_\w+\.py"
)
_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors|gguf|onnx|onnx_data|tflite|ot|h5|msgpack|superseded(~\d+)?)"
    rf"|{model_files.INDEX_PATTERN}|\w*(model|consolidated|lora_weights)([.-].*)?\.(bin|pt|pth|ckpt)"
)
_PRIVATE = re.compile(
    r"(?i)\..*|.*\.(log|out|jsonl|csv|parquet|ipynb|sh|pem|key)|.*(tfevents|secret|credential|password).*|\w+_results\.json"
)
# The second is as `1_Pooling` of a sentence model.
_FOLDERS_TAKEN = re.compile(r"additional_chat_templates|\d+_[A-Z]\w+|\w*tokenizer")
_MARKS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)


@dataclass
class ModelFolder:
    listing: FolderListing

    @property
    def place(self) -> ReadablePath:
        return self.listing.place

    def has(self, name: str) -> bool:
        return name in self.listing.entries

    def json_in(self, name: str) -> Config:
        place = self.place.child(name)
        with parsing(place.name, "the JSON"):
            return dict(json.loads(small_file(place))) if self.has(name) else {}

    @cached_property
    def config(self) -> Config:
        return self.json_in(CONFIG)

    @property
    def is_a_pipeline(self) -> bool:
        return self.has(PIPELINE_INDEX)

    @property
    def is_a_trainers(self) -> bool:
        return any(map(self.has, (*OF_A_TRAINER, TRAINING_ARGUMENTS)))

    @property
    def library(self) -> str:
        """Name the library that reads this folder's weights, or give "" if it has no model's config."""
        if self.has(ADAPTER_CONFIG) and not any(map(self.has, model_files.OF_TRANSFORMERS)):
            return PEFT
        return self.library_of_the_config

    @property
    def library_of_the_config(self) -> str:
        if "model_type" in self.config or "architectures" in self.config:
            return TRANSFORMERS
        is_of_diffusers = "_class_name" in self.config or any(map(self.has, model_files.OF_DIFFUSERS))
        return DIFFUSERS if self.has(CONFIG) and is_of_diffusers else ""

    def record(self) -> ModelRecord:
        """Say what the files tell of the folder's own weights."""
        if self.library == PEFT:
            adapters = {DEFAULT_ADAPTER: self.json_in(ADAPTER_CONFIG)}
            return ModelRecord(adapters=adapters, active_adapters=[DEFAULT_ADAPTER], is_stored=True)
        return ModelRecord(self.library, config=self.config, is_stored=True)

    @property
    def tokenizer(self) -> Files:
        return {name: self.place.child(name) for name in self.listing.files if OF_A_TOKENIZER.fullmatch(name)}

    def below(self, name: str) -> ModelFolder:
        return ModelFolder(self.listing.below(name))

    def parts(self) -> list[str]:
        """Name a pipeline's subfolders."""
        return [name for name in self.json_in(PIPELINE_INDEX) if name in self.listing.folders]

    def other_files(self, *, is_of_training: bool = False) -> Files:
        """List all that a reader of the model may want, but for its weights."""
        is_of_training |= self.is_a_trainers or not any(map(self.has, _MARKS)) or series_in(self.listing) is not None
        names = [name for name in self.listing.files if _may_be_taken(name)]
        code = {f"{module}.py" for module in re.findall(r"(\w+)\.\w+", json.dumps(self.config.get("auto_map", "")))}
        if is_of_training:
            names = [name for name in names if _OF_A_MODEL.fullmatch(name) or name in code]
        elif not code:  # whose modules may import any others
            names = [name for name in names if _OF_A_MODEL.fullmatch(name) or not name.endswith(".py")]
        found = _small_files(self.listing, names)
        for name in self.parts() or filter(_FOLDERS_TAKEN.fullmatch, self.listing.folders):
            below = self.listing.below(name)
            inside = [file for file in below.files if _may_be_taken(file) or not (self.is_a_pipeline or file[0] == ".")]
            found.update({f"{name}/{file}": place for file, place in _small_files(below, inside).items()})
        return found


def _may_be_taken(name: str) -> bool:
    is_training_state = NO_WEIGHTS.match(name) and not name.endswith(".json")
    return not (
        is_training_state or name == TRAINING_ARGUMENTS or _OTHER_WEIGHTS.fullmatch(name) or _PRIVATE.fullmatch(name)
    )


def _small_files(folder: FolderListing, names: list[str]) -> Files:
    large = [name for name in names if folder.entries[name].size_bytes > _LARGEST_BYTES]
    if large:
        warn(f"{folder.name} also has {listing(large)}, which are large, and are left there.")
    return {name: folder.place.child(name) for name in names if name not in large}


def contents_of(file: ReadablePath | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_with(lambda source: bytes(source.read(0, source.size_bytes)))


def folder_at(place: ReadablePath) -> ModelFolder:
    return ModelFolder(listing_of(place) if place.can_list else FolderListing(place, {}))


def home_of(place: ReadablePath | None, passed: list[ReadablePath]) -> ModelFolder | None:
    """Find the folder whose files go with a checkpoint. `passed` are the folders that have led from `place` to it."""
    if place is None or not place.can_list:
        return None
    inner = passed[-1] if passed else place
    if passed and any(map((folder := folder_at(inner)).has, (*_MARKS, *OF_A_TRAINER))):
        return folder
    with contextlib.suppress(OSError):  # the folder above may be closed to us
        is_its_weights = not passed and inner.base_name in model_files.USUAL_NAMES
        if is_its_weights or any(inner.parent().child(name).is_file() for name in OF_A_TRAINER[:2]):
            return folder_at(inner.parent())
    return None
