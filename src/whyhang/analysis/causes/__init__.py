"""Rules that name what the wait graph found."""
