"""PyTorch. This package can be imported without it, and most of its modules cannot."""
