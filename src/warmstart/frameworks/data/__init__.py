"""Goes through a data loader so that it can be resumed at any batch. Only `fetching.py` needs torch."""
