"""Pure functions from a message and the place where it is sent to a `Plan`."""
