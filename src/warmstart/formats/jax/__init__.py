"""The formats of JAX's libraries: Orbax, Flax and T5X."""
