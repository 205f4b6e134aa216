"""Waits for a data loader, for Ray, and for the other threads of a process."""

from whyhang.knowledge.waits.remedies import CALL_TASK_DONE, EMPTY_THE_QUEUE
from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

LOADER = WaitType(
    name="loader",
    kind=Kind.LOADER,
    is_general=True,
    frames=(FramePattern("data/dataloader.py", ("_try_get_data", "_get_data", "_try_get_batch", "_get_batch")),),
    endless=True,  # The loader's 5 s time-out only checks on its workers.
    flags=(WaitFlag.SHOWN_BY_A_STACK, WaitFlag.WOKEN_BY_OTHERS),
    cause="dataloader",
    sampled_as="loader",
    awaited="a batch from its loader workers",
)

# The frames of these two are those of Ray 2.61.
ACTOR = WaitType(
    name="actor",
    kind=Kind.ACTOR,
    is_general=True,
    frames=(FramePattern("ray/_private/worker.py", ("get", "wait", "get_objects"), depth=1),),
    flags=(WaitFlag.SERVED_ELSEWHERE, WaitFlag.BUSY_WHILE_WAITING),  # It wakes beside Ray's own traffic.
    awaited="the result of a Ray call",
    remedy="No worker is running this call. `ray status` shows whether it waits for CPUs, GPUs or a placement group.",
)
IDLE_ACTOR = WaitType(
    name="idle_actor",
    kind=Kind.IDLE_ACTOR,
    is_general=True,
    frames=(FramePattern("ray/_private/worker.py", ("main_loop",), depth=1),),
    flags=(WaitFlag.SERVED_ELSEWHERE, WaitFlag.WEAK_ROOT_CAUSE),
    awaited="a call from Ray's driver",
)

QUEUE_FEEDER_JOIN = WaitType(
    name="process_queue_reader",
    kind=Kind.JOIN,
    frames=(FramePattern("threading.py", ("join",), depth=2, inside=FramePattern("multiprocessing/queues.py")),),
    awaited="someone to read a multiprocessing queue (a pipe)",
    remedy=EMPTY_THE_QUEUE,
)
JOIN = WaitType(
    name="join",
    kind=Kind.JOIN,
    is_general=True,
    frames=(FramePattern("threading.py", ("join",), depth=2),),
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.RELAYS),
    sampled_as="thread",
    awaited="a thread to end",
)
SHUTDOWN = WaitType(
    name="shutdown",
    kind=Kind.SHUTDOWN,
    is_general=True,
    frames=(FramePattern("threading.py", ("_shutdown",), depth=3),),
    endless=True,
    awaited="its non-daemon threads to end",
)


def _condition_wait_in(file: str, *functions: str) -> FramePattern:
    """Return the pattern of `threading.Condition.wait`, called from that file and one of those functions."""
    return FramePattern("threading.py", ("wait",), depth=1, inside=FramePattern(file, functions))


QUEUE_ITEM = WaitType(
    name="queue_item",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "get"),),
    awaited="an item from a queue",
)
QUEUE_ROOM = WaitType(
    name="queue_room",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "put"),),
    awaited="room in a queue",
)
QUEUE_TASKS = WaitType(
    name="queue_tasks",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "join"),),
    awaited="a queue's tasks to be marked done",
    remedy=CALL_TASK_DONE,
)
FUTURE = WaitType(
    name="future",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("futures/_base.py"),),
    flags=(WaitFlag.RELAYS,),
    awaited="a future",
)
PROCESS_POOL = WaitType(
    name="process_pool",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("multiprocessing/pool.py"),),
    awaited="a process pool",
    remedy="See whether a worker has died: a Pool never notices that, while ProcessPoolExecutor does, and raises.",
)
THREAD_BARRIER = WaitType(
    name="barrier",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("threading.py", "_wait"),),
    awaited="the other threads at a barrier",
)
SEMAPHORE = WaitType(
    name="semaphore",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("threading.py", "acquire"),),
    awaited="a semaphore",
)
SIGNAL = WaitType(
    name="signal",
    kind=Kind.SIGNAL,
    is_general=True,
    frames=(FramePattern("threading.py", ("wait",), depth=1),),
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.DEADLOCK_IF_CERTAIN, WaitFlag.VAGUE_IF_TIMED),
    sampled_as="thread",
    awaited="an event or condition",
    remedy="Find the code that should put, set or release this, and why it no longer runs.",
)
SHARED_SIGNAL = WaitType(
    name="shared",
    kind=Kind.SIGNAL,
    frames=(FramePattern("multiprocessing/synchronize.py", depth=1),),
    endless=False,
    awaited="a lock, event or queue shared between processes",
)
POOL_TASK = WaitType(
    name="pool_task",
    kind=Kind.SIGNAL,
    awaited="a task for its pool",
)
