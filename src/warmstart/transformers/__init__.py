"""Hugging Face's Trainer with our checkpoints: `from warmstart.transformers import Trainer`."""

from warmstart.transformers.trainer import CheckpointMixin, Trainer

__all__ = ["CheckpointMixin", "Trainer"]
