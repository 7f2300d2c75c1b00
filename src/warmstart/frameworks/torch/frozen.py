"""Tells which tensors a run can expect to stay as they are, so that they share shards."""

from __future__ import annotations

from warmstart.state.capture import Captured


def frozen_names(captured: Captured) -> frozenset[str]:
    """Name the parameters that training should leave alone: those without gradients or without an optimizer."""
    if not captured.modules and not captured.optimizers:
        return frozenset(t.name for _, t in captured.live if t.traits.parameter and not t.traits.requires_grad)
    from warmstart.frameworks.torch.arrays import identity

    trained = {identity(each) for each in captured.trained_parameters()}
    still = {
        identity(each)
        for module in captured.modules
        for each in module.parameters()
        if not each.requires_grad or (trained and identity(each) not in trained)
    }
    return frozenset(tensor.name for value, tensor in captured.torch_tensors() if identity(value) in still)
