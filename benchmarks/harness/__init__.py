"""What every benchmark shares, beside the timing loop and the reports of the package."""
