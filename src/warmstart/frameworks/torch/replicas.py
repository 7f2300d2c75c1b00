"""What DistributedDataParallel (DDP) tells of its ranks and its steps. It can be imported without torch."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from warmstart.runtime.ddp import all_wrappers


def wrappers_of(parameters: Iterable[Any]) -> list[Any]:
    """List the DDP wrappers that average the gradient of any of these, whether or not a state holds the wrappers."""
    wrappers = all_wrappers()
    wanted = set(map(id, parameters)) if wrappers else set()
    return [wrapper for wrapper in wrappers if not wanted.isdisjoint(map(id, wrapper._module_parameters))]


def broadcasts_buffers(wrapper: Any) -> bool:
    option = "forward_sync_buffers" if hasattr(wrapper, "forward_sync_buffers") else "broadcast_buffers"
    return bool(getattr(wrapper, option) and wrapper.modules_buffers)


def last_average(wrapper: Any) -> object:
    """Give a value that changes each time the wrapper averages its gradients, and is None before the first."""
    times = wrapper.reducer.get_backward_stats()  # at which they were ready. A static graph's first step notes none
    return times if any(times) else getattr(wrapper, "_static_graph_delay_allreduce_enqueued", False) or None


class AfterNextAverage:
    """Calls a function with the wrapper, once, as soon as a backward pass has averaged its gradients.

    Every replica has then begun that training step. What the function raises comes out of `backward`.
    """

    def __init__(self, wrapper: Any, act: Callable[[Any], None]) -> None:
        self._wrapper, self._act = weakref.ref(wrapper), act
        self._last = last_average(wrapper)
        self.ready: list[int] = []  # the ids of the parameters, in the order in which they have had gradients
        trained = [parameter for parameter in wrapper._module_parameters if parameter.requires_grad]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._on_gradient) for parameter in trained]

    def cancel(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _on_gradient(self, parameter: Any) -> None:
        self.ready.append(id(parameter))
        self._wait_for_the_end()

    def _wait_for_the_end(self, *gradients: object) -> None:
        queue = sys.modules["torch"].autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(self._at_the_end))  # twice, to come after the callback in which DDP waits for its sums

    def _at_the_end(self) -> None:
        if (outer := sys.modules["torch"]._C._current_autograd_node()) is not None:
            outer.register_hook(self._wait_for_the_end)  # only a pass within a pass has ended, as a checkpoint's does
            return
        wrapper = self._wrapper()
        if wrapper is None:
            self.cancel()
        elif self._hooks and last_average(wrapper) not in (None, self._last):
            self.cancel()
            self._act(wrapper)
        self.ready.clear()
