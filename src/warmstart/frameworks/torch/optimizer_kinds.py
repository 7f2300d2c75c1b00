"""What each of torch's optimizers keeps, for checking files that do not say whose state they hold."""

from __future__ import annotations

from typing import Any

from warmstart.frameworks.torch import kinds
from warmstart.model.tensor import Shape
from warmstart.model.tree import MAPPINGS, Node

# The options that every version of it has, and the keys that its per-parameter state may have.
_KINDS = {
    "ASGD": ("lambd alpha t0", "step eta mu ax"),
    "Adadelta": ("rho eps", "step square_avg acc_delta"),
    "Adafactor": ("beta2_decay d", "step row_var col_var variance"),
    "Adagrad": ("lr_decay", "step sum"),
    "LBFGS": ("max_iter history_size", "func_evals n_iter d t old_dirs old_stps ro al H_diag prev_flat_grad prev_loss"),
    "Muon": ("ns_steps", "momentum_buffer"),
    "NAdam": ("betas momentum_decay", "step mu_product exp_avg exp_avg_sq"),
    "RMSprop": ("alpha centered", "step square_avg momentum_buffer grad_avg"),
    "Rprop": ("etas step_sizes", "step prev step_size"),
    "SGD": ("momentum dampening", "momentum_buffer"),
    "Adam": ("betas amsgrad", "step exp_avg exp_avg_sq max_exp_avg_sq"),
    "RAdam": ("betas weight_decay", "step exp_avg exp_avg_sq"),
    "Adamax": ("betas weight_decay", "step exp_avg exp_inf"),
    "SparseAdam": ("betas", "step exp_avg exp_avg_sq"),
}
_SCALARS = ("step", "eta", "mu", "mu_product", "t", "H_diag", "ro", "al", "prev_loss")


# What schedulers and torch itself add to a group.
_BOOKKEEPING = {"params", "param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_ANOTHER = "another optimizer"


def other_kind(optimizer: Any, node: Node) -> str | None:
    """Name the optimizer that saved a state, if it is of another kind. Libraries share names, so options count too."""
    kind, recorded = kinds.optimizer_kind(optimizer), str(getattr(node, "kind", ""))
    options = node["param_groups"][0] if node["param_groups"] else {}
    family = "Adam" if kind == "AdamW" else kind
    is_torchs = kinds.torch_class(optimizer) is not None and family in _KINDS
    if recorded and recorded != kind:
        # A wrapper, or a variant that pages its state, has another name for the same state.
        is_variant = not kinds.is_standard_optimizer(optimizer) and _settings(options) >= _defaults(optimizer)
        return None if is_variant and _settings(optimizer.param_groups[0]) >= _settings(options) else recorded
    if not options:
        return None
    if not is_torchs:
        return (
            (f"another library's {kind}" if recorded else _ANOTHER) if _has_other_options(optimizer, options) else None
        )
    if recorded:
        return None if options.keys() >= set(_KINDS[family][0].split()) else f"another library's {kind}"
    return _other_than_torchs(kind, family, options, node)


def _settings(options: Any) -> set[Any]:
    return set(options) - _BOOKKEEPING


def _defaults(optimizer: Any) -> set[Any]:
    return _settings(getattr(optimizer, "defaults", None) or ()) & _settings(optimizer.param_groups[0])


def _has_other_options(optimizer: Any, options: Node) -> bool:
    """A new version may add options or drop them. Another optimizer differs both ways, or is plainly torch's."""
    absent = _defaults(optimizer) - options.keys()
    strange = _settings(options) - optimizer.param_groups[0].keys()
    return bool(absent and strange) or strange >= {"foreach", "differentiable"}


def _other_than_torchs(kind: str, family: str, options: Node, node: Node) -> str | None:
    """Tell from its options and the keys of its state which of torch's optimizers saved a file."""
    kept = {key for state in node["state"].values() if type(state) in MAPPINGS for key in state}
    if options.keys() == {"params"}:  # LibTorch before 1.5 saved no options
        return None if kept <= set(_KINDS[family][1].split()) else _ANOTHER
    likely = [name for name, (needs, _) in _KINDS.items() if options.keys() >= set(needs.split())]
    likely = [name for name in likely if kept <= set(_KINDS[name][1].split())] or likely
    if likely[:1] == ["Adam"] == [family] and "decoupled_weight_decay" in options:
        decoupled = bool(options["decoupled_weight_decay"])
        return None if decoupled == (kind == "AdamW") else "AdamW" if decoupled else "Adam"
    if likely[:1] == [family] or (family == "Adamax" and likely[:2] == ["RAdam", "Adamax"]):
        return None
    if family == "Adam" and likely[:1] == ["RAdam"] and "foreach" not in options:
        return None  # Adam from before amsgrad existed
    return likely[0] if likely else _ANOTHER


def expected_shape(optimizer: Any, shape: Shape | None, name: Any, live: Any) -> Shape | None:
    """Give the shape that an entry of a parameter's state must have, where that is known."""
    kind = kinds.torch_class(optimizer) or ""
    kept = _KINDS.get("Adam" if kind == "AdamW" else kind, ("", ""))[1].split()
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
