"""A feed of versions, as it is stored: full checkpoints, and deltas between them."""
