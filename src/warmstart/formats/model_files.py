"""What the files of a model are called, and which of them each library reads first."""

from __future__ import annotations

import re
from collections.abc import Collection

from warmstart.errors import CorruptError
from warmstart.formats.native.folder_index import INDEX_NAME, SHARD_NAME
from warmstart.stores.paths import ReadablePath

SINGLE_FILE, DCP_INDEX = "model.safetensors", ".metadata"
# Each in the order in which from_pretrained looks for them.
OF_TRANSFORMERS = (SINGLE_FILE, INDEX_NAME, "pytorch_model.bin", "pytorch_model.bin.index.json")
OF_PEFT = ("adapter_model.safetensors", "adapter_model.bin")
OF_DIFFUSERS = tuple(f"diffusion_pytorch_model.{end}" for end in ("safetensors.index.json", "safetensors", "bin"))
BY_LIBRARY = (OF_TRANSFORMERS, OF_PEFT, OF_DIFFUSERS)
MODEL_FILES = (*OF_TRANSFORMERS, DCP_INDEX)
USUAL_NAMES = (*MODEL_FILES, *OF_PEFT, *OF_DIFFUSERS)
INDEX_PATTERN = r".*\.index(\.\w+)?\.json"
# The first of these that a folder has is taken for its model.
SUFFIXES_BY_FORMAT = (
    (".safetensors",),
    (".bin", ".pt", ".pth", ".ckpt", ".npz", ".pth.tar"),
    (".gguf",),
    (".msgpack", ".eqx"),
    (".weights.json",),
    (".keras", ".h5", ".hdf5"),
    (".onnx",),
    (".nemo",),
)
MODEL_SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_FORMAT for suffix in suffixes)
SUFFIXES = (*MODEL_SUFFIXES, ".npy", ".pkl", ".joblib")
CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
TRAINING_ARGUMENTS = "training_args.bin"
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|fp8|ema|non_ema)(?=(-\d+-of-\d+)?\.\w+$)")
_LATER_GGUF_PART = re.compile(r".*-(?!00001)\d{5}-of-\d{5}\.gguf")


def is_index(name: str) -> bool:
    return re.fullmatch(INDEX_PATTERN, name) is not None


def is_shard(name: str) -> bool:
    return bool(SHARD_NAME.fullmatch(name) or re.search(r"-\d+-of-\d+\.(?!gguf)", name))


def has_weights(files: Collection[str]) -> bool:
    """Tell whether a folder has weights in safetensors', torch's or NumPy's format, which come before any others."""
    suffixes = SUFFIXES_BY_FORMAT[0] + SUFFIXES_BY_FORMAT[1]
    return any(is_index(name) or (name.endswith(suffixes) and name != TRAINING_ARGUMENTS) for name in files)


def without_companions(files: list[str]) -> list[str]:
    """Leave out the variants of a model that is there itself, and the files that another one brings along."""

    def model_of(name: str) -> str:
        return re.split(r"[.]|-\d+-of-\d+", name)[0]

    files = [name for name in files if name != TRAINING_ARGUMENTS] or files
    weights = [name for name in files if name.endswith(SUFFIXES) or is_index(name)]
    originals = {model_of(name) for name in weights if not _VARIANT.search(name)}
    kept = [name for name in files if not (_VARIANT.search(name) and model_of(name) in originals)]
    return [name for name in kept if not _LATER_GGUF_PART.fullmatch(name)] or kept


def check_none_is_a_shard(folder: ReadablePath, names: list[str]) -> None:
    if any(map(is_shard, names)):
        raise CorruptError(
            f"{folder.name} has shards but no index: its save or download did not finish. "
            "Fetch it again, or use an earlier checkpoint."
        )
