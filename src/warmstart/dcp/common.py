"""What the writer and the reader both owe to torch's interface."""

from __future__ import annotations

from typing import Any

from warmstart.errors import require

torch = require("torch", "torch")
checkpoint = require("torch.distributed.checkpoint", "torch")


def finished(result: Any) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future


class HasPath:
    """The methods of torch's interface that are the same for the writer and the reader."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """Take `checkpoint_id` as the path from now on, if there is one."""
        if checkpoint_id:
            self.path = checkpoint_id

    @property
    def checkpoint_id(self) -> Any:
        """The path or URL of the checkpoint."""
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """Accept any `checkpoint_id` that is not empty."""
        return bool(checkpoint_id)

    def prepare_local_plan(self, plan: Any) -> Any:
        """Return `plan` as it is."""
        return plan
