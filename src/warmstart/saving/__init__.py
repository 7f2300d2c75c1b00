"""A save from top to bottom. The package is not called `save`, which would hide the public function."""
