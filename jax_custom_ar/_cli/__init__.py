"""`python -m jax_custom_ar`: one module for each command, and the timing that they share."""
