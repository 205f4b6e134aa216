"""Waits for a Python lock, or for a lock on a file."""

from whyhang.knowledge.waits.remedies import ONE_LOCK_ORDER
from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

LOCK = WaitType(
    name="lock",
    kind=Kind.LOCK,
    is_general=True,
    flags=(WaitFlag.SHOWN_BY_A_STACK, WaitFlag.WOKEN_BY_OTHERS),
    cause="lock_deadlock",
    sampled_as="thread",
    awaited="the lock `{{ target }}`",
    remedy=ONE_LOCK_ORDER,
)
LOGGING_LOCK = WaitType(
    name="logging",
    kind=Kind.LOCK,
    frames=(FramePattern("logging/__init__.py", ("acquire",), depth=1),),
    frames_are_a_fallback=True,
    flags=(WaitFlag.SEEN_IN_PASSING,),
    awaited="a lock of the logging module",
    remedy="A fork or a signal handler may have left it held: start workers with `spawn`, and log in no handler.",
)
FILE_LOCK = WaitType(
    name="file_lock",
    kind=Kind.FILE_LOCK,
    is_general=True,
    cause="blocked_io",
    awaited="{% if target %}the file lock on {{ target }}{% else %}a file lock{% endif %}",
    remedy=(
        "Release the file lock before any {% if has_ranks %}collective or {% endif %}long wait, and see why its holder "
        "keeps it."
    ),
)
