"""Goes through the values of checkpoints without loading them, for `warmstart verify --finite` and `history`."""
