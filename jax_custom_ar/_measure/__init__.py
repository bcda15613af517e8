"""Workloads, their timing, and the files that hold results."""
