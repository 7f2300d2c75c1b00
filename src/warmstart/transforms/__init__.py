"""Changes to a tree that read no data: a branch of it, a choice of names, other names, another dtype."""
