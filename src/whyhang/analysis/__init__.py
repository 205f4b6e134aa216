"""Evidence to diagnosis, with no I/O and no clock."""
