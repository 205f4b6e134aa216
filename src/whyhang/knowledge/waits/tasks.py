"""Waits of an event loop, and of an asyncio task for something in its own process."""

from whyhang.knowledge.waits.remedies import CALL_TASK_DONE
from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

EVENT_LOOP = WaitType(
    name="event_loop",
    kind=Kind.EVENT_LOOP,
    is_general=True,
    flags=(WaitFlag.WOKEN_BY_OTHERS,),
    awaited="something that its asyncio tasks await",
    remedy=(
        "{% if is_launched %}See what each task awaits (`asyncio.all_tasks()`)"
        "{% else %}Start the job under `whyhang run`, which shows what each task awaits{% endif %}"
        ", and bound it with `asyncio.wait_for`."
    ),
)
AWAITS = WaitType(
    name="awaits",
    kind=Kind.AWAITS,
    is_general=True,
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.DEADLOCK_IF_CERTAIN),
    awaited="something in its event loop",
    remedy=(
        "Find the task that should put, set or complete this, and why it no longer runs. Bound the wait with "
        "`asyncio.wait_for`."
    ),
)
ASYNC_QUEUE_ITEM = WaitType(
    name="async_item",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("get",)),),
    awaited="an item from {% if target %}the queue `{{ target }}`{% else %}a queue{% endif %}",
)
ASYNC_QUEUE_ROOM = WaitType(
    name="queue_room",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("put",)),),
    awaited="room in a queue",
)
ASYNC_QUEUE_TASKS = WaitType(
    name="queue_tasks",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/queues.py", ("join",)),),
    awaited="a queue's tasks to be marked done",
    remedy=CALL_TASK_DONE,
)
ASYNC_LOCK = WaitType(
    name="async_lock",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/locks.py", ("acquire",)),),
    cause="lock_deadlock",
    awaited="{% if target %}`{{ target }}`, an{% else %}an{% endif %} asyncio lock or semaphore",
    remedy="Take asyncio's locks in one order, and do not hold one while awaiting a task that needs it.",
)
ASYNC_EVENT = WaitType(
    name="async_event",
    kind=Kind.AWAITS,
    task_frames=(FramePattern("asyncio/locks.py"),),
    awaited="{% if target %}`{{ target }}`, an{% else %}an{% endif %} asyncio event or condition",
)
ASYNC_RESULTS = WaitType(
    name="results",
    kind=Kind.AWAITS,
    awaited="the result of other tasks or of a thread",
)
ASYNC_FUTURE = WaitType(
    name="async_future",
    kind=Kind.AWAITS,
    awaited="{% if target %}the future `{{ target }}`{% else %}a future{% endif %}",
)
