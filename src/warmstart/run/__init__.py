"""A training run: numbered steps in one folder, with resuming and pruning."""
