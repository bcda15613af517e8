"""Reading, editing and running programs."""
