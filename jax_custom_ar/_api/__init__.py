"""The public operations, one in each file."""
