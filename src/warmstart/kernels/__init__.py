"""Compiled kernels that outlive their process, and travel in checkpoints."""
