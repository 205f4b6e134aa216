"""Reading the Flight Recorders of a job that was started without the probe, once it has stalled.

`reading.py` chooses among the three ways to ask for a dump: torch's worker server, its dump pipe, and
`sys.remote_exec`.
"""
