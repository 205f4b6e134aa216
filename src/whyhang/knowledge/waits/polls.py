"""Waits that sleep and try again."""

from whyhang.knowledge.waits.remedies import DELETE_LOCK_FILE
from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

POLL = WaitType(
    name="poll",
    kind=Kind.POLL,
    is_general=True,
    task_frames=(FramePattern("asyncio/tasks.py", ("sleep", "__sleep0")),),
    flags=(
        WaitFlag.SHOWN_BY_A_STACK,
        WaitFlag.WOKEN_BY_OTHERS,
        WaitFlag.WEAK_ROOT_CAUSE,
        WaitFlag.USUAL_IN_A_LAUNCHER,
        WaitFlag.VAGUE,
    ),
    awaited="something that it polls",
    remedy="Find out what should end this wait, and give it a limit.",
)
SLEEP = WaitType(
    name="sleep",
    kind=Kind.POLL,
    awaited="a sleep to end",
)
RETRY = WaitType(
    name="retry",
    kind=Kind.POLL,
    awaited="a retry to succeed",
    remedy="Limit the retries, and print the error: it may be one that never goes away.",
)
POLLED_FILE = WaitType(
    name="file",
    kind=Kind.POLL,
    cause="blocked_io",
    awaited="a file or lock file that it polls",
    remedy=DELETE_LOCK_FILE,
)
LOCK_FILE = WaitType(
    name="lock_file",
    kind=Kind.POLL,
    packages=("filelock",),
    cause="blocked_io",
    awaited="a lock file",
    remedy=DELETE_LOCK_FILE,
)
