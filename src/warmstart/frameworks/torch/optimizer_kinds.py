"""What each of torch's optimizers keeps, for checking files that do not say whose state they hold."""

from __future__ import annotations

from typing import Any

from warmstart.model.tree import MAPPINGS
from warmstart.state.stateful import optimizer_kind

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


def other_kind(kind: str, node: Any) -> str | None:
    """Name the optimizer that saved a state, if it is not of this kind."""
    if recorded := getattr(node, "kind", ""):
        return None if recorded == kind else str(recorded)
    family = "Adam" if kind == "AdamW" else kind
    if family not in _KINDS or not node["param_groups"]:
        return None
    options = node["param_groups"][0]
    kept = {key for state in node["state"].values() if type(state) in MAPPINGS for key in state}
    if options.keys() == {"params"}:  # LibTorch before 1.5 saved no options
        return None if kept <= set(_KINDS[family][1].split()) else "another optimizer"
    likely = [name for name, (needs, _) in _KINDS.items() if options.keys() >= set(needs.split())]
    likely = [name for name in likely if kept <= set(_KINDS[name][1].split())] or likely
    if likely[:1] == ["Adam"] == [family] and "decoupled_weight_decay" in options:
        decoupled = bool(options["decoupled_weight_decay"])
        return None if decoupled == (kind == "AdamW") else "AdamW" if decoupled else "Adam"
    if likely[:1] == [family] or (family == "Adamax" and likely[:2] == ["RAdam", "Adamax"]):
        return None
    if family == "Adam" and likely[:1] == ["RAdam"] and "foreach" not in options:
        return None  # Adam from before amsgrad existed
    return likely[0] if likely else "another optimizer"


def expected_shape(optimizer: Any, parameter: Any, name: Any) -> tuple[int, ...] | None:
    """Give the shape that an entry of a parameter's state must have, where that is known."""
    kind, shape = optimizer_kind(optimizer), tuple(parameter.shape)
    kept = _KINDS.get("Adam" if kind == "AdamW" else kind, ("", ""))[1].split()
    if name not in kept or not type(optimizer).step.__module__.startswith("torch.optim"):
        own = getattr(optimizer.state.get(parameter, {}).get(name), "shape", None)
        return None if own is None else tuple(own)
    if name in _SCALARS:
        return None
    if kind == "LBFGS":
        return (sum(each.numel() * (1 + each.is_complex()) for each in optimizer.param_groups[0]["params"]),)
    if name == "row_var":
        return (*shape[:-1], 1)
    return (*shape[:-2], 1, *shape[-1:]) if name == "col_var" else shape
