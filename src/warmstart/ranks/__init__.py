"""Several processes that save or restore as one: how they agree, and who writes what."""
