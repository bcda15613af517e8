"""Runs public JAX models, unchanged and small, with and without `fuse`."""
