"""Our checkpoints for Lightning's Trainer and Fabric: `Trainer(plugins=[CheckpointIO()])`."""

from warmstart.lightning.loading import load_from_checkpoint
from warmstart.lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO", "load_from_checkpoint"]
