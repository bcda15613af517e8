"""Installs the package into clean environments outside the checkout, and runs it there."""
