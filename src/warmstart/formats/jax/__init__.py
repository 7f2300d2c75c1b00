"""The formats of JAX's libraries: Orbax and Flax."""
