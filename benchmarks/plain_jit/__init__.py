"""Times decode steps of examples/plain.py with and without `fuse`, a process for each rank."""
