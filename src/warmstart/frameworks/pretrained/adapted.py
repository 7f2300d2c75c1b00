"""Puts a checkpoint's adapters around a skeleton, so that peft's own code can name them and merge them."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import peft
import torch
from msgspec.structs import replace

from warmstart.core import pieces
from warmstart.core.dtype import DType, to_numpy
from warmstart.core.model_record import ADAPTED, Config, ModelRecord, StoredAdapter, Weights, entries_under
from warmstart.core.tensor import Tensor, Traits
from warmstart.errors import UnsupportedError, printable, require
from warmstart.frameworks.pretrained.skeletons import unnoticed
from warmstart.frameworks.torch.tensors import FROM_TORCH
from warmstart.frameworks.torch.tracing import Read, Trace, made_when_read, on_meta, read_now
from warmstart.runtime.quiet import without_warnings
from warmstart.transforms.casting import cast_tensor

# These would have peft import a module, ask a server, or work out first values that are about to be replaced.
_NOT_FOR_A_SKELETON = (
    *(
        "megatron_config",
        "megatron_core",
        "runtime_config",
        "auto_mapping",
        "base_model_name_or_path",
        "inference_mode",
    ),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config", "prompt_tuning_init"),
    *("prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"),
)
_LAYERS = (peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper)
_CONVOLUTIONS = {3: torch.nn.Conv1d, 4: torch.nn.Conv2d, 5: torch.nn.Conv3d}
_one_merge_at_a_time = threading.Lock()  # each holds several copies of a layer, and torch gives it all the cores


def adapted(skeleton: Any, adapters: Mapping[str, Config], active: Collection[str]) -> Any:
    model = None
    device = "meta" if all(map(_is_only_factors, adapters.values())) else "cpu"
    if device == "cpu":
        _put_on_the_cpu(skeleton)
    with unnoticed(), torch.device(device):
        for name, settings in adapters.items():
            harmless = {key: item for key, item in settings.items() if key not in _NOT_FOR_A_SKELETON}
            if not hasattr(skeleton, "prepare_inputs_for_generation") and "_LM" in str(harmless.get("task_type")):
                harmless["task_type"] = None  # whose wrapper would only want that method
            config = peft.PeftConfig.from_peft_type(**harmless)
            if model is None:
                model = peft.get_peft_model(skeleton, config, name)
            else:
                model.add_adapter(name, config)
        assert model is not None
        if len(adapters) > 1 and not model.active_peft_config.is_prompt_learning:
            model.base_model.set_adapter(list(active))
    return model


def _is_only_factors(adapter: Config) -> bool:
    return adapter.get("peft_type") == "LORA" and not adapter.get("trainable_token_indices")


def _put_on_the_cpu(skeleton: Any) -> None:
    """Other methods make tensors that no file holds, on their layer's device. A weight here is one zero."""
    for parameter in skeleton.parameters():
        zeros = torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
        torch._C._swap_tensor_impl(parameter, zeros.requires_grad_(parameter.requires_grad))


def class_for_the_task(adapter: Config, model_type: str) -> str | None:
    """Name the class of transformers that peft would load an adapter's base as."""
    wrapper = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(adapter.get("task_type"))
    configs = require("transformers", "transformers").CONFIG_MAPPING
    for auto in vars(peft.auto).values():
        if wrapper and getattr(auto, "_target_peft_class", None) is wrapper and model_type in configs:
            return getattr(auto._target_class._model_mapping.get(configs[model_type], None), "__name__", None)
    return None


def of_plain_layers(weights: Weights, embeddings: Collection[str], *, are_transposed: bool) -> Any:
    """Make a skeleton for a class that no library has. Its weights' shapes tell what layers it has."""
    root = torch.nn.Module()
    for name, tensor in weights.items():
        *owners, last = name.split(".")
        module = root
        for depth, key in enumerate(owners, 1):
            if key not in module._modules:
                path = ".".join(owners[:depth])
                has_bias = f"{path}.bias" in weights
                module.add_module(
                    key, _layer(weights.get(f"{path}.weight"), has_bias, path in embeddings, are_transposed)
                )
            module = module._modules[key]
        module._parameters[last] = torch.nn.Parameter(on_meta(tensor), requires_grad=False)
    return root


def _layer(weight: Tensor | None, has_bias: bool, is_an_embedding: bool, is_transposed: bool) -> Any:
    shape = () if weight is None else weight.shape
    with torch.device("meta"):
        if len(shape) in _CONVOLUTIONS:
            return _CONVOLUTIONS[len(shape)](shape[1], shape[0], shape[2:], bias=has_bias)
        if len(shape) != 2:
            return torch.nn.Module()
        if is_an_embedding:
            return torch.nn.Embedding(*shape)
        if is_transposed:
            return require("transformers.pytorch_utils", "transformers").Conv1D(shape[1], shape[0])
        return torch.nn.Linear(shape[1], shape[0], bias=has_bias)


def stored_adapters(
    model: Any, record: ModelRecord, weights: Weights, own: Collection[str], file_name: str, read: Read
) -> dict[str, StoredAdapter]:
    """Give what each adapter's files hold. Some methods work that out from their `own` tensors, which are read."""
    trace, live = Trace(file_name, read), model.state_dict()
    values = {name: trace.stand_in(tensor) for name, tensor in weights.items() if name in live}
    if any(each.get("peft_type") != "LORA" for each in record.adapters.values()):
        values.update({name: read_now(weights[name], read) for name in own if ".modules_to_save." not in name})
        model.load_state_dict({name: values[name] for name in own}, strict=False, assign=True)

    def tensor_of(name: str, value: Any) -> Tensor:
        if value.is_meta:
            return trace.tensor_of(value)
        flat = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        array = flat.view(to_numpy(FROM_TORCH[value.dtype])).reshape(value.shape)
        return replace(pieces.of_array(file_name, array), name=name, traits=Traits("torch"))

    found = {}
    for adapter in record.adapters:
        with unnoticed():
            embeddings = True if record.has_resized_embeddings else "auto"
            stored = peft.get_peft_model_state_dict(model, dict(values), adapter, save_embedding_layers=embeddings)
        config = record.adapters[adapter]
        if config.get("rank_pattern"):  # which AdaLoRA respells as it is saved
            config = config | {"rank_pattern": model.peft_config[adapter].rank_pattern}
        found[adapter] = StoredAdapter(config, {name: tensor_of(name, value) for name, value in stored.items()})
    return found


def merged(model: Any, weights: Weights, dtype: DType | None, file_name: str, read: Read) -> Weights:
    """Give the weights of the model beneath, with the active adapters in them. Each layer is merged when it is read.

    `weights` has all that the adapted model holds. Sums are made in `dtype` if that is wider than the weights'.
    """
    inner, weights = model.base_model.model, {name.removeprefix(ADAPTED): each for name, each in weights.items()}
    layers = dict(_adapted_layers(inner, ""))
    result: Weights = {}
    done = set()
    for name in inner.state_dict():
        owner = next((name[:at] for at, char in enumerate(name) if char == "." and name[:at] in layers), None)
        if owner is None:
            result[name] = weights[name]
        elif owner not in done:
            done.add(owner)
            own = {key: weights[f"{owner}.{key}"] for key in layers[owner].state_dict() if f"{owner}.{key}" in weights}
            made = _saved_module(layers[owner], own) or _Merge(layers[owner], owner, own, dtype, read).tensors(
                file_name
            )
            result.update({f"{owner}.{key}": replace(tensor, name=f"{owner}.{key}") for key, tensor in made.items()})
    return result


def note_as_merged(model: Any, adapters: list[str]) -> None:
    """peft then passes over them."""
    for layer in model.modules():
        if isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            layer.merged_adapters = list(adapters)


def _adapted_layers(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    for key, child in module._modules.items():
        if isinstance(child, _LAYERS):
            yield f"{name}{key}", child
        elif child is not None:
            yield from _adapted_layers(child, f"{name}{key}.")


def _saved_module(layer: Any, weights: Weights) -> Weights:
    """A module that was trained whole takes no arithmetic."""
    if not isinstance(layer, peft.utils.ModulesToSaveWrapper) or any(_adapted_layers(layer, "")):
        return {}
    active = [name for name in layer.active_adapters if name in layer.modules_to_save]
    return entries_under(weights, f"modules_to_save.{active[0]}" if active else "original_module")


class _Merge:
    """One adapted layer."""

    def __init__(self, layer: Any, name: str, weights: Weights, dtype: DType | None, read: Read) -> None:
        self._layer, self._name, self._read = layer, name, read
        self._beneath = (
            layer.original_module if isinstance(layer, peft.utils.AuxiliaryTrainingWrapper) else layer.get_base_layer()
        )
        self._keys = {id(value): key for key, value in self._beneath.state_dict(keep_vars=True).items()}
        self._own = {key: self._keys.get(id(value)) for key, value in layer.state_dict(keep_vars=True).items()}
        single = FROM_TORCH[torch.float32]  # in which peft keeps an adapter
        self._weights = {key: _at_least(each, dtype if self._own[key] else single) for key, each in weights.items()}
        self._made: dict[str, Any] = {}

    def tensors(self, file_name: str) -> Weights:
        return {
            key: made_when_read(on_meta(self._weights[own]), self._name, file_name, functools.partial(self._take, key))
            for own, key in self._own.items()
            if key is not None
        }

    def _take(self, key: str) -> Any:
        with _one_merge_at_a_time:
            if key not in self._made:
                self._made = self._merged()
            return self._made.pop(key)

    def _merged(self) -> dict[str, Any]:
        layer = copy.deepcopy(self._layer)
        layer.load_state_dict(
            {key: read_now(each, self._read) for key, each in self._weights.items()}, strict=False, assign=True
        )
        try:
            if any(each.is_meta for each in (*layer.parameters(), *layer.buffers())):
                raise ValueError("some of the adapter's tensors are in no file")
            with without_warnings():
                if hasattr(layer, "unload_and_optionally_merge_module"):
                    plain = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
                else:
                    layer.merge()
                    plain = layer.get_base_layer()
            return dict(plain.state_dict())
        except Exception as error:
            raise UnsupportedError(
                f"peft cannot merge the adapter of {printable(self._name)} ({printable(error)}). Export it without "
                "merge. Nothing was written."
            ) from error


def _at_least(tensor: Tensor, dtype: DType | None) -> Tensor:
    is_narrower = dtype is not None and tensor.dtype.is_floating and tensor.dtype.itemsize < dtype.itemsize
    return cast_tensor(tensor, dtype) if dtype is not None and is_narrower else tensor
