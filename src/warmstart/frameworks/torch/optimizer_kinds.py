"""What each of torch's optimizers keeps, for checking files that do not say whose state they hold."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from warmstart.core.fields import SavedOptimizer
from warmstart.core.tensor import Shape
from warmstart.core.tree import NodeMapping, is_mapping
from warmstart.frameworks.torch import kinds, zero


@dataclass(frozen=True, slots=True)
class _Signature:
    """What one of torch's optimizers is known by."""

    options: frozenset[str]  # every version of it has these
    state_keys: frozenset[str]  # a parameter's state may have these

    @classmethod
    def of(cls, options: str, state_keys: str) -> _Signature:
        return cls(frozenset(options.split()), frozenset(state_keys.split()))


# Where several fit a file, the first is taken, so those with the fewest telling options come last.
_KINDS = {
    "ASGD": _Signature.of("lambd alpha t0", "step eta mu ax"),
    "Adadelta": _Signature.of("rho eps", "step square_avg acc_delta"),
    "Adafactor": _Signature.of("beta2_decay d", "step row_var col_var variance"),
    "Adagrad": _Signature.of("lr_decay", "step sum"),
    "LBFGS": _Signature.of(
        "max_iter history_size", "func_evals n_iter d t old_dirs old_stps ro al H_diag prev_flat_grad prev_loss"
    ),
    "Muon": _Signature.of("ns_steps", "momentum_buffer"),
    "NAdam": _Signature.of("betas momentum_decay", "step mu_product exp_avg exp_avg_sq"),
    "RMSprop": _Signature.of("alpha centered", "step square_avg momentum_buffer grad_avg"),
    "Rprop": _Signature.of("etas step_sizes", "step prev step_size"),
    "SGD": _Signature.of("momentum dampening", "momentum_buffer"),
    "Adam": _Signature.of("betas amsgrad", "step exp_avg exp_avg_sq max_exp_avg_sq"),
    "RAdam": _Signature.of("betas weight_decay", "step exp_avg exp_avg_sq"),
    "Adamax": _Signature.of("betas weight_decay", "step exp_avg exp_inf"),
    "SparseAdam": _Signature.of("betas", "step exp_avg exp_avg_sq"),
}
_SCALARS = ("step", "eta", "mu", "mu_product", "t", "H_diag", "ro", "al", "prev_loss")

# What schedulers and torch itself add to a group.
_BOOKKEEPING = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_ANOTHER = "another optimizer"


def other_kind(optimizer: Any, node: SavedOptimizer) -> str | None:
    """Name the optimizer that saved a state, if it is of another kind. Libraries share names, so options count too."""
    kind, recorded = kinds.optimizer_kind(optimizer), str(getattr(node, "kind", ""))
    if recorded == zero.CLASS_NAME:  # which does not say what it wraps
        recorded = ""
    options = node["param_groups"][0] if node["param_groups"] else {}
    family = _family(kind)
    is_torchs = kinds.torch_class(optimizer) is not None and family in _KINDS
    if recorded and recorded != kind:
        # A wrapper, or a variant that pages its state, has another name for the same state.
        is_variant = not kinds.is_standard_optimizer(optimizer) and _settings(options) >= _defaults(optimizer)
        return None if is_variant and _settings(optimizer.param_groups[0]) >= _settings(options) else recorded
    if not options:
        return None
    if not is_torchs:
        if not _has_other_options(optimizer, options):
            return _decaying_otherwise(optimizer, options)
        return f"another library's {kind}" if recorded else _ANOTHER
    if recorded:
        return None if options.keys() >= _KINDS[family].options else f"another library's {kind}"
    return _other_than_torchs(kind, family, options, node)


def _family(kind: str) -> str:
    """AdamW has the same options and state as Adam."""
    return "Adam" if kind == "AdamW" else kind


def _settings(options: Any) -> set[Any]:
    return set(options) - _BOOKKEEPING


def _defaults(optimizer: Any) -> set[Any]:
    return _settings(getattr(optimizer, "defaults", None) or ()) & _settings(optimizer.param_groups[0])


def _has_other_options(optimizer: Any, options: NodeMapping) -> bool:
    """A new version may add options or drop them. Another optimizer differs both ways, or is plainly torch's."""
    absent = _defaults(optimizer) - options.keys()
    strange = _settings(options) - optimizer.param_groups[0].keys()
    return bool(absent and strange) or strange >= {"foreach", "differentiable"}


def _decaying_otherwise(optimizer: Any, options: NodeMapping) -> str | None:
    """DeepSpeed's and apex's Adam keep in an attribute whether they decay as AdamW does."""
    live = getattr(optimizer, "adam_w_mode", None)
    saved = options.get("decoupled_weight_decay")
    if live is None or saved is None or bool(live) == bool(saved):
        return None
    return "AdamW" if saved else "Adam"


def _fused_kind(kind: str, options: NodeMapping) -> str:
    """Name the optimizer of torch's that steps as one of DeepSpeed's or apex's does. `kind` settles a tie."""
    if options.keys() & {"max_coeff", "grad_averaging"}:
        return "LAMB or NovoGrad"
    if not options["bias_correction"]:
        return "an Adam without bias correction"
    if "decoupled_weight_decay" in options:
        return "AdamW" if options["decoupled_weight_decay"] else "Adam"
    return kind if _family(kind) == "Adam" else "Adam"


def _other_than_torchs(kind: str, family: str, options: NodeMapping, node: SavedOptimizer) -> str | None:
    """Tell from its options and the keys of its state which of torch's optimizers saved a file."""
    kept = {key for state in node["state"].values() if is_mapping(state) for key in state}
    if options.keys() == {"params"}:  # LibTorch before 1.5 saved no options
        return None if kept <= _KINDS[family].state_keys else _ANOTHER
    if options.keys() >= {"betas", "bias_correction"} and kept <= _KINDS["Adam"].state_keys:
        return None if (saved_kind := _fused_kind(kind, options)) == kind else saved_kind
    likely = [name for name, signature in _KINDS.items() if options.keys() >= signature.options]
    likely = [name for name in likely if kept <= _KINDS[name].state_keys] or likely
    if family == "Adam" and likely[:1] == ["Adam"] and "decoupled_weight_decay" in options:
        saved_kind = "AdamW" if options["decoupled_weight_decay"] else "Adam"
        return None if saved_kind == kind else saved_kind
    if likely[:1] == [family] or (family == "Adamax" and likely[:2] == ["RAdam", "Adamax"]):
        return None
    if family == "Adam" and likely[:1] == ["RAdam"] and "foreach" not in options:
        return None if "eps" in options else _ANOTHER  # Adam from before amsgrad existed, or else Lion
    return likely[0] if likely else _ANOTHER


def expected_shape(optimizer: Any, shape: Shape | None, name: Any, live: Any) -> Shape | None:
    """Give the shape that an entry of a parameter's state must have, where that is known."""
    kind = kinds.torch_class(optimizer) or ""
    signature = _KINDS.get(_family(kind))
    kept = () if signature is None else signature.state_keys
    if shape is None or name not in kept or not type(optimizer).step.__module__.startswith("torch.optim"):
        own = getattr(live, "shape", None)
        return None if own is None else tuple(own)
    if name in _SCALARS:
        return None
    if kind == "LBFGS":
        return (sum(each.numel() * (1 + each.is_complex()) for each in optimizer.param_groups[0]["params"]),)
    if name == "row_var":
        return (*shape[:-1], 1)
    return (*shape[:-2], 1, *shape[-1:]) if name == "col_var" else shape
