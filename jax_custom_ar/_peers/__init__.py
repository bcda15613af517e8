"""Finding the GPUs of a group, and mapping their memory."""
