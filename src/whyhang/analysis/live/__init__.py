"""The analysis of a job that is stalled now: what each thread waits for, the wait graph, and its causes."""
