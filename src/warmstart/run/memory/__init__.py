"""A Run's snapshots in shared memory, which outlive its process."""
