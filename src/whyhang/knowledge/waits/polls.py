"""Waits that sleep and try again."""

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
)
SLEEP = WaitType(
    name="sleep",
    kind=Kind.POLL,
)
RETRY = WaitType(
    name="retry",
    kind=Kind.POLL,
)
POLLED_FILE = WaitType(
    name="file",
    kind=Kind.POLL,
    cause="blocked_io",
)
LOCK_FILE = WaitType(
    name="lock_file",
    kind=Kind.POLL,
    packages=("filelock",),
    cause="blocked_io",
)
