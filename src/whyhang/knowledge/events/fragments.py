"""Parts of patterns, and words, that the rows of several modules share."""

from whyhang.knowledge.next_steps import RERUN, SAME_CALLS
from whyhang.knowledge.words import Words

HOST = r"(?P<host>[\w.-]{1,253})"
NCCL_PEER = r"(?P<peer>[\w.:%-]{1,80})"
"""A peer's address, as NCCL prints it."""
NCCL_WARNING_CUES = ("NCCL WARN", "Last error")
"""The cues of any warning of NCCL's: its level, and the heading under which torch repeats it."""
WATCHDOG_TAG = (
    r"\[(?:PG (?:ID )?<pg> (?:PG GUID (?P<guid>\w{1,64}?) )?(?:\((?P<name>[^()]{0,64})\) )?)?Rank <member>\] "
)
"""The group, and the rank within it, that begin a line of ProcessGroupNCCL."""
WATCHDOG_ENDED = "(?:Process group|NCCL) watchdog thread terminated"
NCCL2_TAG = r"\[TC\] \[rank=<member>\] \[name=(?P<guid>[^\]]{0,100})\] "
"""The rank within a group, and the group, that begin a line of `nccl2`."""
RAY_JOB = r"Job '[^'\n]{1,100}' "
END_OF_A_STATEMENT = r"(?!\x20{0,3}[a-z:,(])"
"""Rules out another program's sentence that only begins with the same words."""

CHECK_HOST_MEMORY = [
    (
        "Confirm that the host ran out of memory: `dmesg -T | grep -i 'killed process'`, or `sacct -o "
        "JobID,State,MaxRSS`."
    ),
    (
        "Ask for more memory, or use less: fewer DataLoader workers, less offloading, one copy of the model at load "
        "time."
    ),
]
MISMATCH_WORDS = Words(
    summary=(
        "The ranks gave one collective different sizes, or called different ones: a mismatch. The rank that "
        "fails is only the one that noticed."
    ),
    next_steps=[
        SAME_CALLS,
        RERUN,
        (
            "{% if from_logs %}TORCH_DISTRIBUTED_DEBUG=DETAIL prints each rank's call, but crashes DDP on gloo "
            "in torch 2.13.{% endif %}"
        ),
    ],
)
CUDA_REPORTS_LATE = (
    "Rerun with CUDA_LAUNCH_BLOCKING=1: CUDA reports errors late, so the line that raised is not the cause."
)
