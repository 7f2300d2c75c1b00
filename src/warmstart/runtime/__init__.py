"""All that touches the whole process: exit, fork, signals, threads, and patches of other libraries."""
