"""Turns each root cause of the wait graph into a candidate: its cause, its places and its suspects.

`naming.py` picks the file for the kind of root cause. Where ranks disagree on their collectives, or wait for each
other in a cycle, several heuristics compete to name the culprit. `rules.py` has them in order.
"""
