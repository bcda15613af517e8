"""What everything else rests on: variables, errors, the compiled module, private JAX."""
