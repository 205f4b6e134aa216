"""Waits of an event loop, and of an asyncio task for something in its own process."""

from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

EVENT_LOOP = WaitType(
    name="event_loop",
    kind=Kind.EVENT_LOOP,
    is_general=True,
    flags=(WaitFlag.WOKEN_BY_OTHERS,),
)
AWAITS = WaitType(
    name="awaits",
    kind=Kind.AWAITS,
    is_general=True,
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.DEADLOCK_IF_CERTAIN),
)
ASYNC_QUEUE_ITEM = WaitType(
    name="async_item",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("get",)),),
)
ASYNC_QUEUE_ROOM = WaitType(
    name="queue_room",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("put",)),),
)
ASYNC_QUEUE_TASKS = WaitType(
    name="queue_tasks",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("join",)),),
)
ASYNC_LOCK = WaitType(
    name="async_lock",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/locks.py", ("acquire",)),),
    cause="lock_deadlock",
)
ASYNC_EVENT = WaitType(
    name="async_event",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/locks.py"),),
)
ASYNC_RESULTS = WaitType(
    name="results",
    kind=Kind.AWAITS,
)
ASYNC_FUTURE = WaitType(
    name="async_future",
    kind=Kind.AWAITS,
)
