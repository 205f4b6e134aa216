"""The analysis of a job that is over, or is known only from its logs.

Nobody is left waiting, so there is no wait graph to follow. The answer comes from an order of precedence:

1. `gathering` collects every failure signal that the evidence bears out. Most modules here each find some.
2. `precedence` ranks them, and keeps those that can have been the first thing to go wrong.
3. `candidates` turns those into candidates for a finding.
"""
