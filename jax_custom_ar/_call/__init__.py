"""What a call is: a source, a collective and an epilogue, and their arithmetic in plain JAX."""
