"""Every generation of PyTorch file, read and written without torch."""
