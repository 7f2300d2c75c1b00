"""A checkpoint plug-in for Lightning's Trainer and Fabric: `Trainer(plugins=[CheckpointIO()])`."""

from warmstart.lightning.plugin import CheckpointIO

__all__ = ["CheckpointIO"]
