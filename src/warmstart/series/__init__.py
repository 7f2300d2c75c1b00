"""Numbered checkpoints of every kind: list, choose, commit, set aside, prune, verify and copy."""
