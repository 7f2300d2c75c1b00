"""Where checkpoints live: local files, streams and object stores."""
