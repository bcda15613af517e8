"""The report: every collective of a compiled program, and what became of it."""
