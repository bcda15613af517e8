"""Benchmarks whose kernels a C++ driver launches: a rival's, or too many of ours for XLA."""
