"""Observing live processes. Every source has a deadline, and a failure becomes a gap."""
