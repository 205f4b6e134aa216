"""Parts of patterns that the rows of several modules share. `LinePattern.regex` explains the notation."""

HOST = r"(?P<host>[\w.-]{1,253})"
NCCL_PEER = r"(?P<peer>[\w.:%-]{1,80})"
"""A peer's address, as NCCL prints it."""
WATCHDOG_TAG = (
    r"\[(?:PG (?:ID )?<pg> (?:PG GUID (?P<guid>\w{1,64}?) )?(?:\((?P<name>[^()]{0,64})\) )?)?Rank <member>\] "
)
"""The group, and the rank within it, that begin a line of ProcessGroupNCCL."""
WATCHDOG_ENDED = "(?:Process group|NCCL) watchdog thread terminated"
NCCL2_TAG = r"\[TC\] \[rank=<member>\] \[name=(?P<guid>[^\]]{0,100})\] "
"""The rank within a group, and the group, that begin a line of `nccl2`."""
