"""The analysis of a job that is over, or is known only from its logs."""
