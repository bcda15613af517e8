"""Benchmarks of this checkout. Run each with `python -m benchmarks.<name>`."""
