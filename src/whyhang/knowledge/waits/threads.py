"""Waits for a data loader, for Ray, and for the other threads of a process."""

from whyhang.model.waits import FramePattern, Kind, WaitFlag, WaitType

LOADER = WaitType(
    name="loader",
    kind=Kind.LOADER,
    is_general=True,
    frames=(FramePattern("data/dataloader.py", ("_try_get_data", "_get_data", "_try_get_batch", "_get_batch")),),
    endless=True,  # The loader's 5 s time-out only checks on its workers.
    flags=(WaitFlag.SHOWN_BY_A_STACK, WaitFlag.WOKEN_BY_OTHERS, WaitFlag.MAY_NEED_A_CHILD),
    cause="dataloader",
    sampled_as="loader",
)

# The frames of these two are those of Ray 2.61.
ACTOR = WaitType(
    name="actor",
    kind=Kind.ACTOR,
    is_general=True,
    frames=(FramePattern("ray/_private/worker.py", ("get", "wait", "get_objects"), depth=1),),
    flags=(WaitFlag.SERVED_ELSEWHERE, WaitFlag.BUSY_WHILE_WAITING),  # It wakes beside Ray's own traffic.
)
IDLE_ACTOR = WaitType(
    name="idle_actor",
    kind=Kind.IDLE_ACTOR,
    is_general=True,
    frames=(FramePattern("ray/_private/worker.py", ("main_loop",), depth=1),),
    flags=(WaitFlag.SERVED_ELSEWHERE, WaitFlag.WEAK_ROOT_CAUSE),
)

QUEUE_FEEDER_JOIN = WaitType(
    name="process_queue_reader",
    kind=Kind.JOIN,
    frames=(FramePattern("threading.py", ("join",), depth=2, inside=FramePattern("multiprocessing/queues.py")),),
)
JOIN = WaitType(
    name="join",
    kind=Kind.JOIN,
    is_general=True,
    frames=(FramePattern("threading.py", ("join",), depth=2),),
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.RELAYS),
    sampled_as="thread",
)
SHUTDOWN = WaitType(
    name="shutdown",
    kind=Kind.SHUTDOWN,
    is_general=True,
    frames=(FramePattern("threading.py", ("_shutdown",), depth=3),),
    endless=True,
)


def _condition_wait_in(file: str, *functions: str) -> FramePattern:
    """Return the pattern of `threading.Condition.wait`, called from that file and one of those functions."""
    return FramePattern("threading.py", ("wait",), depth=1, inside=FramePattern(file, functions))


QUEUE_ITEM = WaitType(
    name="queue_item",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "get"),),
)
QUEUE_ROOM = WaitType(
    name="queue_room",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "put"),),
)
QUEUE_TASKS = WaitType(
    name="queue_tasks",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("queue.py", "join"),),
)
FUTURE = WaitType(
    name="future",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("futures/_base.py"),),
    flags=(WaitFlag.RELAYS,),
)
PROCESS_POOL = WaitType(
    name="process_pool",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("multiprocessing/pool.py"),),
)
THREAD_BARRIER = WaitType(
    name="barrier",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("threading.py", "_wait"),),
)
SEMAPHORE = WaitType(
    name="semaphore",
    kind=Kind.SIGNAL,
    frames=(_condition_wait_in("threading.py", "acquire"),),
)
SIGNAL = WaitType(
    name="signal",
    kind=Kind.SIGNAL,
    is_general=True,
    frames=(FramePattern("threading.py", ("wait",), depth=1),),
    flags=(WaitFlag.WOKEN_BY_OTHERS, WaitFlag.MAY_NEED_A_CHILD, WaitFlag.DEADLOCK_IF_CERTAIN, WaitFlag.VAGUE_IF_TIMED),
    sampled_as="thread",
)
SHARED_SIGNAL = WaitType(
    name="shared",
    kind=Kind.SIGNAL,
    frames=(FramePattern("multiprocessing/synchronize.py", depth=1),),
    endless=False,
)
POOL_TASK = WaitType(
    name="pool_task",
    kind=Kind.SIGNAL,
)
