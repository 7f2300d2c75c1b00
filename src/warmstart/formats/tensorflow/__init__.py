"""TensorFlow's tensor bundles, and the folders that hold them."""
