"""A model's weights under the names that save_pretrained gives them, and back."""

from __future__ import annotations

from collections import OrderedDict
from pathlib import Path
from typing import Any

from warmstart.errors import listing, printable, require, warn
from warmstart.frameworks.pretrained.table import own_class
from warmstart.integrations.trainer_ranks import has_dtensors
from warmstart.transformers.unloaded import Unloaded

transformers = require("transformers", "transformers")


def is_plain(model: Any) -> bool:
    """Tell whether save_pretrained would write the state_dict, as it would not for adapters or packed weights."""
    if not hasattr(model, "save_pretrained"):
        return True
    is_special = getattr(model, "hf_quantizer", None) or getattr(model, "_hf_peft_config_loaded", False)
    is_offloaded = {"cpu", "disk"} & {*getattr(model, "hf_device_map", {}).values()}
    is_stock = getattr(model.save_pretrained, "__func__", None) is transformers.PreTrainedModel.save_pretrained
    return is_stock and not is_special and not is_offloaded


def _reverted(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    return dict(transformers.modeling_utils.revert_weight_conversion(model, state))


def is_converted(model: Any) -> bool:
    """Tell whether the model's files have other names or shapes than the model, as those of many mixtures do."""
    if not isinstance(model, transformers.PreTrainedModel):
        return False
    torch = require("torch", "torch")
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors.items()}
    stored = _reverted(model, dict(shapes))
    return stored.keys() != shapes.keys() or any(stored[name] is not shapes[name] for name in shapes)


def as_stored(model: Any, *, is_converted: bool) -> dict[str, Any]:
    state = model.state_dict()
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    distinct = transformers.modeling_utils.remove_tied_weights_from_state_dict(dict(state), model)
    if is_converted:
        return _reverted(model, distinct)
    if all(name in distinct for name in list(state)[: len(distinct)]):
        return state  # type: ignore[no-any-return]
    return OrderedDict({**{name: state[name] for name in distinct}, **state})  # other readers see a tie's first name


def describe(model: Any, folder: Path) -> None:
    """Write what save_pretrained puts beside the weights. Of a sharded model, it would gather those from all ranks."""
    model.config.dtype = str(model.dtype).removeprefix("torch.")
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model._auto_class is not None:
        transformers.dynamic_module_utils.custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def load_converted(model: Any, folder: Path) -> Unloaded:
    """The stock Trainer would leave such weights as they were."""
    loaded, report = own_class(model).from_pretrained(folder, dtype=model.dtype, output_loading_info=True)
    state = {name: each for name, each in loaded.state_dict().items() if name not in report["missing_keys"]}
    if missing := model.state_dict().keys() - state.keys():
        warn(f"{printable(folder)} has no weights for {listing(sorted(missing))}, which stay as they are.")
    if has_dtensors(model):
        loading = require("torch.distributed.checkpoint.state_dict", "torch")
        loading.set_model_state_dict(model, state, options=loading.StateDictOptions(full_state_dict=True, strict=False))
    else:
        model.load_state_dict(state, strict=False)
    return Unloaded.of(model, folder, missing, report["unexpected_keys"])
