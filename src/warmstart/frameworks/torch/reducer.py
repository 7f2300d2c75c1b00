"""Gives DistributedDataParallel a new reducer, which holds its buckets. It can be imported without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from warmstart.core.job import torch_distributed


def count_of(wrapper: Any) -> int:
    """Count the parameters whose gradients are averaged."""
    return len(wrapper.reducer.get_backward_stats())


def averaged_parameters(wrapper: Any) -> list[Any]:
    """List those that required a gradient when the wrapper was made, or none if that can no longer be told."""
    every = wrapper._module_parameters
    trained = [parameter for parameter in every if parameter.requires_grad]
    return next((list(each) for each in (every, trained) if len(each) == count_of(wrapper)), [])


def can_renew(wrapper: Any) -> bool:
    has_more_to_it = getattr(wrapper, "_use_python_reducer", False) or wrapper._delay_all_reduce_params
    return not has_more_to_it and wrapper.mixed_precision is None and bool(averaged_parameters(wrapper))


def renew(wrapper: Any, order: list[int]) -> None:
    """Lay out the buckets for good in this order, or with none as a new wrapper does. Every replica calls this."""
    parameters = averaged_parameters(wrapper)
    hook_name = wrapper._get_ddp_logging_data().get("comm_hook", "")
    wrapper.reducer._remove_autograd_hooks()
    _make_reducer(wrapper, [parameters[position] for position in order] or parameters)
    _pass_on_settings(wrapper, hook_name)
    if order:
        wrapper.reducer._push_all_rebuilt_params()
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def renew_with_views(wrapper: Any, order: list[int]) -> None:
    """Renew, and make whatever gradients the next forward pass finds views of the buckets."""
    import torch

    parameters = averaged_parameters(wrapper)
    gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:  # a reducer puts a view in the place of each gradient that it finds
        parameter.grad = torch.zeros_like(parameter)
    renew(wrapper, order)
    views = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = gradient

    def move_in(wrapper: Any) -> None:
        for parameter, view in zip(parameters, views):
            if parameter.grad is not None and view._is_view():  # a sparse one has no bucket to lie in
                parameter.grad = view.copy_(parameter.grad)

    before_next_forward(wrapper, move_in)


def move_out_of_buckets(wrapper: Any) -> None:
    for parameter in wrapper._module_parameters:
        if parameter.grad is not None and parameter.grad._is_view():
            parameter.grad = parameter.grad.clone()


def count_pending_as_used(wrapper: Any) -> None:
    """With find_unused_parameters, the next average leaves out each parameter that has not been seen in use."""
    for position, parameter in enumerate(averaged_parameters(wrapper)):
        if parameter.grad is not None:
            wrapper.reducer._autograd_hook(position)


def before_next_forward(wrapper: Any, act: Callable[[Any], None]) -> None:
    """By then a resume has put back the pending gradients."""
    import torch

    def once(wrapper: Any, inputs: object) -> None:
        hook.remove()
        act(wrapper)

    hook = wrapper.register_forward_pre_hook(torch.compiler.disable(once))


def _make_reducer(wrapper: Any, parameters: list[Any]) -> None:
    import torch

    names = {id(parameter): name for name, parameter in wrapper.module.named_parameters()}
    tables = (
        part for part in wrapper.module.modules() if isinstance(part, (torch.nn.Embedding, torch.nn.EmbeddingBag))
    )
    sparse = {id(table.weight) for table in tables if table.sparse}
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]  # since the wrapper was made
    for parameter in frozen:
        parameter.requires_grad_(True)
    are_sparse = [id(parameter) in sparse for parameter in parameters]
    by_position = {position: names[id(parameter)] for position, parameter in enumerate(parameters)}
    wrapper._ddp_init_helper(parameters, are_sparse, by_position, wrapper.static_graph)
    wrapper._has_rebuilt_buckets = False
    for parameter in frozen:
        parameter.requires_grad_(False)


def _pass_on_settings(wrapper: Any, hook_name: str) -> None:
    """Tell the new reducer what the old one was told after it was made."""
    if wrapper.static_graph:
        wrapper._static_graph_delay_allreduce_enqueued = False
        wrapper.reducer._set_static_graph()
        wrapper.logger._set_static_graph()
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        wrapper.register_comm_hook(state, hook)
    for builtin in torch_distributed().BuiltinCommHookType.__members__.values():
        if str(builtin) == hook_name:
            wrapper._register_builtin_comm_hook(builtin)
    if wrapper._lazy_init_ran and any(hasattr(each, "_in_backward_optimizers") for each in wrapper._module_parameters):
        wrapper.reducer._set_optimizer_in_backward()
