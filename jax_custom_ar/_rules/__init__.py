"""The JAX primitives and their rules. Importing `_dispatch` registers them all."""
