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
    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id:
            self.path = checkpoint_id

    @property
    def checkpoint_id(self) -> Any:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return bool(checkpoint_id)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan
