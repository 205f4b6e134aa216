"""Runs inside the job: standard library only, Python 3.6 and later, and nothing else of ours.

`boot/` loads this package under a private name, so its imports are relative. It talks to the supervisor through
files in a local folder, which `collect/probe_files.py` reads.
"""
