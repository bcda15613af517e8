"""Whole decode layers, with and without an exchange and its link."""
