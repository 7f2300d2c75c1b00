"""The `warmstart` command, built on the public API alone."""

from warmstart.cli.app import main

__all__ = ["main"]
