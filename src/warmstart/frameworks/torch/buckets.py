"""Brings back how DistributedDataParallel (DDP) lays out its gradients, on which the rounding of their sums depends.

DDP's first step sums the gradients in one layout. It then lays out its buckets anew, in the order in which the
gradients became ready, and keeps that. A resumed job would take its first step in the first layout again. So it is
given a new reducer, which has the parameters in the saved order. No pass is run for that, and so no hook.
This module can be imported without torch.

That is not done where DDP has `mixed_precision`, a delayed all-reduce or its Python reducer. With `static_graph`, torch
tells a communication hook that each bucket of a first step is bucket 0, so a hook that goes by that number does not
repeat itself.
"""

from __future__ import annotations

import functools
import re
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from warmstart.core.job import torch_distributed
from warmstart.errors import warn
from warmstart.frameworks.torch import reducer
from warmstart.frameworks.torch.job_store import shared_store, this_attempt
from warmstart.frameworks.torch.replicas import AfterNextAverage, broadcasts_buffers, last_average, wrappers_of
from warmstart.runtime.ddp import when_wrapped

_PATIENCE_S = 20.0  # with replicas that may never come, because they are restored in another way
_POLL_S = 0.005
_CALLED_OFF = b"off"


class _Layout(msgspec.Struct, omit_defaults=True):
    """The default is that of a wrapper that has not run yet."""

    order: list[int] = []  # the trained parameters, by their positions in the model
    is_late: bool = False  # the next step will find the order, as the second of a static graph does
    skips_buffers: bool = False  # the next forward pass broadcasts none, as after one under no_sync
    has_views: bool | None = None  # its gradients lie in the buckets, where they are divided with other rounding
    is_accumulating: bool = False  # its next average must take in parameters that have been used since the last


_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()  # that will change no more
_late: weakref.WeakKeyDictionary[Any, AfterNextAverage] = weakref.WeakKeyDictionary()
_meetings: weakref.WeakKeyDictionary[Any, Counter[str]] = weakref.WeakKeyDictionary()  # by process group and name
_awaited: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # by a module with no wrapper


def layouts_of(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Describe in plain values each wrapper that is among these modules, within them or around them."""
    return {name: msgspec.to_builtins(_layout_of(wrapper)) for name, wrapper in _named_wrappers(modules).items()}


def replay(modules: Mapping[str, Any], layouts: Mapping[str, Any]) -> None:
    """Put the wrappers as `layouts_of` found them, now or once they are made. Every replica calls this."""
    if not layouts or not torch_distributed():
        return
    wrappers = _named_wrappers(modules)
    for name in sorted(layouts.keys() & wrappers.keys()):
        _replay(name, wrappers[name], msgspec.convert(layouts[name], _Layout))
    for name, module in modules.items():
        own = {key: layout for key, layout in layouts.items() if key.startswith(f"{name}/") and key not in wrappers}
        if own and module not in _awaited:
            when_wrapped(module, functools.partial(_replay_awaited, name, weakref.ref(module)))
        if own:
            _awaited[module] = own


def _replay_awaited(name: str, reference: weakref.ref[Any], wrapper: Any) -> bool:
    module = reference()
    if module is None:
        return True
    for key, each in _named_wrappers({name: module}).items():
        if each is wrapper and key in _awaited[module]:
            _replay(key, wrapper, msgspec.convert(_awaited[module].pop(key), _Layout))
    if not _awaited[module]:
        del _awaited[module]
    return module not in _awaited


def _named_wrappers(modules: Mapping[str, Any]) -> dict[str, Any]:
    """Name each by a module and the place of the first parameter that they share, which no wrapping changes."""
    named: dict[str, Any] = {}
    for name, module in modules.items() if torch_distributed() else ():
        for wrapper in wrappers_of(module.parameters()):
            if wrapper not in named.values():
                theirs = set(map(id, wrapper._module_parameters))
                first = next(at for at, parameter in enumerate(module.parameters()) if id(parameter) in theirs)
                named[f"{name}/{first}"] = wrapper
    return named


def _layout_of(wrapper: Any) -> _Layout:
    layout = _Layout()
    if not wrapper.require_forward_param_sync:
        layout.skips_buffers = broadcasts_buffers(wrapper)
        layout.is_accumulating = bool(wrapper.find_unused_parameters and not wrapper.static_graph)
    if wrapper.gradient_as_bucket_view and wrapper.process_group.size() > 2:
        gradients = [parameter.grad for parameter in wrapper._module_parameters if parameter.grad is not None]
        layout.has_views = any(gradient._is_view() for gradient in gradients) if gradients else None
    if wrapper in _late:
        layout.is_late = True
    elif wrapper in _orders:
        layout.order = _orders[wrapper]
    elif _has_an_order(wrapper) and last_average(wrapper):
        layout.order = _logged_order(wrapper)
        layout.is_late = not layout.order
    return layout


def _has_an_order(wrapper: Any) -> bool:
    """Tell whether the buckets are ever laid out anew, and whether that can matter: a + b is b + a."""
    is_rebuilt = wrapper.static_graph or not wrapper.find_unused_parameters
    return bool(is_rebuilt and (wrapper.process_group.size() > 2 or wrapper._comm_hooks))


def _logged_order(wrapper: Any) -> list[int]:
    """Give the order in which the buckets are, or will be from the next forward pass on, if that is known yet."""
    if not wrapper._get_ddp_logging_data().get("has_rebuilt_buckets"):
        wrapper.logger.set_runtime_stats_and_log()  # the log is otherwise a step behind
    log = wrapper._get_ddp_logging_data()
    if log.get("has_rebuilt_buckets"):
        _orders[wrapper] = _numbers(log["rebuilt_per_bucket_param_indices"])
        return _orders[wrapper]
    ready = _numbers(log.get("prev_iteration_grad_ready_order_indices", ""))
    return _order_from(ready, wrapper) if ready else []


def _order_from(ready: list[int], wrapper: Any) -> list[int]:
    """A static graph may have a gradient ready several times, of which the last counts, or never."""
    used = list(dict.fromkeys(reversed(ready)))[::-1]
    return used + sorted(set(range(reducer.count_of(wrapper))) - set(used))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _replay(name: str, wrapper: Any, saved: _Layout) -> None:
    present = _layout_of(wrapper)
    if saved.is_accumulating and wrapper.find_unused_parameters and not wrapper.static_graph:
        reducer.before_next_forward(wrapper, reducer.count_pending_as_used)
    if saved.has_views is False:  # a wrapper that is made after the resume has moved them in
        reducer.before_next_forward(wrapper, reducer.move_out_of_buckets)
    for layout in (present, saved):  # the replicas need not agree on those two
        layout.is_accumulating, layout.has_views = False, layout.has_views or None
    if saved == present == _Layout():
        return
    agreed = _agree(name, wrapper.process_group, msgspec.json.encode([present, saved]))
    if agreed is None:
        warn(
            "not every replica of a DistributedDataParallel model has resumed through a Run, so its next step may "
            "round otherwise than it did. To repeat exactly, open the Run on every rank, with `group`."
        )
        return
    present, saved = msgspec.json.decode(agreed, type=tuple[_Layout, _Layout])
    wrapper.require_forward_param_sync = not saved.skips_buffers
    if not _has_an_order(wrapper) or len(saved.order) not in (0, reducer.count_of(wrapper)):  # the script is edited
        saved.order, saved.is_late = present.order, present.is_late
    if saved.has_views or (saved.order, saved.is_late) != (present.order, present.is_late):
        _lay_out(name, wrapper, saved)


def _lay_out(name: str, wrapper: Any, layout: _Layout) -> None:
    if not reducer.can_renew(wrapper) or sorted(layout.order) != list(range(len(layout.order))):
        warn("the buckets of this DistributedDataParallel cannot be restored, so its next step may round otherwise.")
        return
    _orders.pop(wrapper, None)
    if wrapper in _late:
        _late.pop(wrapper).cancel()
    (reducer.renew_with_views if layout.has_views else reducer.renew)(wrapper, layout.order)
    if layout.order:
        _orders[wrapper] = layout.order
    if layout.is_late:  # the new reducer takes its first step for the graph's first, and would be a step late
        _late[wrapper] = AfterNextAverage(wrapper, functools.partial(_lay_out_as_found, name))


def _lay_out_as_found(name: str, wrapper: Any) -> None:
    positions = {id(parameter): at for at, parameter in enumerate(reducer.averaged_parameters(wrapper))}
    ready = [positions[each] for each in _late.pop(wrapper).ready if each in positions]
    if agreed := _agree(name, wrapper.process_group, msgspec.json.encode(_order_from(ready, wrapper))):
        _lay_out(name, wrapper, _Layout(msgspec.json.decode(agreed, type=list[int])))


def _agree(name: str, group: Any, offer: bytes) -> bytes | None:
    """Give all replicas the first one's offer, or None to all if one does not come.

    Replicas with unequal layouts would add up different parameters' gradients. A collective would hang if one were
    missing, so they meet in the store.
    """
    counts = _meetings.setdefault(group, Counter())
    counts[name] += 1
    store = torch_distributed().PrefixStore(f"{this_attempt()}/buckets/{name}/{counts[name]}", shared_store(group))
    deadline = time.monotonic() + _PATIENCE_S

    def wait_until(is_so: Callable[[], bool]) -> bool:
        while not (has_come := is_so()) and not store.check(["result"]) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return has_come

    if group.rank() == 0:
        store.set("call", call := secrets.token_hex(8))  # which nothing that a dead worker wrote can answer
        if wait_until(lambda: store.add(call, 0) == group.size() - 1):
            store.compare_set("result", "", offer.decode())
    elif wait_until(lambda: store.check(["call"])):
        store.add(store.get("call").decode(), 1)
        wait_until(lambda: store.check(["result"]))
    result: bytes = store.compare_set("result", "", _CALLED_OFF.decode())
    return None if result == _CALLED_OFF else result
