"""Each kind of wait, and each variety of one: what it is for, and what to try."""

from collections.abc import Sequence

from whyhang.knowledge.native_frames import innermost_call
from whyhang.knowledge.next_steps import STUCK_GPU
from whyhang.model import State
from whyhang.wording.nouns import clip, describe_call
from whyhang.wording.templates import render

_PROMPT = "Answer the prompt, or remove the `breakpoint()` or `input()`."
_PIPED_PROMPT = f"{_PROMPT} To debug one rank of a job, use `torch.distributed.breakpoint()`."
_LOCK_FILE = "Find out what should make or remove this file. If a dead run left a lock file behind, delete it."
_ONE_ORDER = "Take locks in one order everywhere, hold none while waiting for a thread, and release them in `with`."
_SET_THE_KEY = "Find the rank that should set this key, and why it does not, or builds the key's name otherwise."
_SET_UP = "See that every member of the group comes to this call. If all do, `whyhang doctor` tests the network."
AWAITED = {
    "lock": "the lock `{{ target }}`",
    "logging": "a lock of the logging module",
    "join": "a thread to end",
    "shutdown": "its non-daemon threads to end",
    "signal": "an event or condition",
    "queue_item": "an item from a queue",
    "queue_room": "room in a queue",
    "queue_tasks": "a queue's tasks to be marked done",
    "future": "a future",
    "process_pool": "a process pool",
    "barrier": "the other threads at a barrier",
    "semaphore": "a semaphore",
    "shared": "a lock, event or queue shared between processes",
    "pool_task": "a task for its pool",
    "loader": "a batch from its loader workers",
    "child": "a child process to end",
    "pipe": "data from a pipe",
    "full_pipe": "someone to read a full pipe",
    "child_output": "a child process or its pipe",
    "piped_prompt": "an answer to a prompt (stdin is a pipe)",
    "piped_debugger": "an answer to a debugger's prompt (stdin is a pipe)",
    "process_queue_reader": "someone to read a multiprocessing queue (a pipe)",
    "process_queue_item": "an item from a multiprocessing queue (a pipe)",
    "socket": "data from a socket",
    "socket_room": "room in a socket",
    "accept": "a connection to its socket",
    "connect": "a socket to connect",
    "zeromq": "a ZeroMQ socket",
    "event_loop": "something that its asyncio tasks await",
    "awaits": "something in its event loop",
    "results": "the result of other tasks or of a thread",
    "async_item": "an item from {% if target %}the queue `{{ target }}`{% else %}a queue{% endif %}",
    "async_lock": "{% if target %}`{{ target }}`, an{% else %}an{% endif %} asyncio lock or semaphore",
    "async_event": "{% if target %}`{{ target }}`, an{% else %}an{% endif %} asyncio event or condition",
    "async_future": "{% if target %}the future `{{ target }}`{% else %}a future{% endif %}",
    "torch_future": "a future of torch's",
    "rpc": "the answer to an RPC",
    "actor": "the result of a Ray call",
    "idle_actor": "a call from Ray's driver",
    "peers": "its peers, in {{ target }}",
    "store": "{% if target %}the key `{{ target }}`{% else %}a key{% endif %} in the distributed store",
    "notebook": "the next cell to be run",
    "file_lock": "{% if target %}the file lock on {{ target }}{% else %}a file lock{% endif %}",
    "disk": "{% if target %}I/O on {{ target }}{% else %}a disk or mount{% endif %}",
    "open": '{{ target or "a file" }} to open (a named pipe, or a mount that does not answer)',
    "prompt": "a person to answer a prompt on {{ target }}",
    "debugger": "a person to answer a debugger's prompt on {{ target }}",
    "poll": "something that it polls",
    "sleep": "a sleep to end",
    "retry": "a retry to succeed",
    "file": "a file or lock file that it polls",
    "lock_file": "a lock file",
    "extension_lock": "the lock file of an extension that is built on first use",
    "native": "something in native code",
    "gil": "the GIL",
    "device": "its GPU",
    # From native frames.
    "openmp": "OpenMP's threads",
    "heap_lock": "the lock of glibc's heap",
    "loader_lock": "the dynamic loader's lock",
    "python_lock": "a Python lock",
    "store_key": "a key in the distributed store",
    "gloo_peer": "a peer to connect to its new gloo group",
    "gloo_receive": "data from a gloo peer",
    "gradients": "DDP's reduction of the gradients",
    "collective_work": "a collective to finish",
    "nccl_first_rank": "the group's first rank to reach its first collective, and set NCCL up",
    "nccl_setup": "the other members, to set up NCCL's communicator",
    "nccl_connection": "NCCL's first connection to a peer",
    "nccl_teardown": "NCCL's communicator to be torn down",
    "gpu_work": "earlier work on its GPU",
    "gpu_allocator": "its GPU, to allocate or free memory",
}
# A variety that is not here has the remedy of its kind.
REMEDIES = {
    "lock": _ONE_ORDER,
    "logging": "A fork or a signal handler may have left it held: start workers with `spawn`, and log in no handler.",
    "signal": "Find the code that should put, set or release this, and why it no longer runs.",
    "queue_tasks": "Call `task_done()` in a `finally`, so that an error or a `continue` cannot skip it.",
    "process_pool": "A Pool never notices a worker that died; ProcessPoolExecutor does, and raises.",
    "pipe": "Read a child's stdout and stderr while it runs (`communicate()`, a thread), or send them to a file. "
    "For a read, see why the other end neither writes nor closes.",
    "piped_prompt": _PIPED_PROMPT,
    "piped_debugger": _PIPED_PROMPT,
    "process_queue_reader": "Empty the queue before joining its writer, or call `cancel_join_thread()` there.",
    "process_queue_item": "See why its producer ended or stopped without saying so, and give `get` a time-out.",
    "socket": "See whether the other end is alive, and give the call a time-out.",
    "zeromq": "See why the other end does not answer, and give the socket a time-out (`RCVTIMEO`).",
    "event_loop": (
        "{% if is_launched %}See what each task awaits (`asyncio.all_tasks()`)"
        "{% else %}Start the job under `whyhang run`, which shows what each task awaits{% endif %}"
        ", and bound it with `asyncio.wait_for`."
    ),
    "awaits": "Find the task that should put, set or complete this, and why it no longer runs. Bound the wait with "
    "`asyncio.wait_for`.",
    "async_lock": "Take asyncio's locks in one order, and do not hold one while awaiting a task that needs it.",
    "torch_future": "Find the code that should call `set_result` on this future, and why it no longer runs.",
    "actor": "No worker is running this call. `ray status` shows whether it waits for CPUs, GPUs or a placement group.",
    "peers": (
        "Every process must make the same collectives in the same order."
        "{% if not is_launched %} `whyhang run` compares their calls.{% endif %}"
    ),
    "openmp": "Try OMP_NUM_THREADS=1: if that helps, two OpenMP runtimes or a fork have broken its pool.",
    "heap_lock": "A signal handler or a fork has interrupted `malloc`. Start workers with `spawn`, and switch off "
    "native profilers and crash handlers.",
    "loader_lock": "Another thread is loading a library. Do all imports before any thread starts.",
    "python_lock": _ONE_ORDER,
    "store_key": _SET_THE_KEY,
    "nccl_first_rank": "See what the group's first rank is doing: it has not come to this collective.",
    **dict.fromkeys(("gloo_peer", "nccl_setup", "nccl_connection"), _SET_UP),
    "nccl_teardown": "Have every rank finish its collectives, and destroy its groups in the same order.",
    "gpu_allocator": "GPU memory may be short, and freeing some waits for unfinished collectives. Try a smaller batch.",
    "store": _SET_THE_KEY,
    "file_lock": "Release the file lock before any collective or long wait, and see why its holder keeps it.",
    "disk": "See whether the mount answers (`ls` on it), or who should open the other end of the named pipe.",
    "prompt": _PROMPT,
    "poll": "Find out what should end this wait, and give it a limit.",
    "retry": "Limit the retries, and print the error: it may be one that never goes away.",
    "file": _LOCK_FILE,
    "lock_file": _LOCK_FILE,
    "extension_lock": (
        "If no other process is building it, a killed run left it behind: delete the `lock` file under "
        '{{ event.folder or "~/.cache/torch_extensions" }}.'
    ),
    "device": STUCK_GPU,
    "running": "If this work should have ended by now, look at the loop's exit condition for this rank's data.",
}

_NO_REMEDY = (
    "{% if who.native_call %}Look up why {{ who.native_call }} does not return, and give the call a time-out if it "
    "takes one."
    "{% elif several_nodes and is_live and first_pid and hosts %}See which native call does not return, which pauses "
    "it briefly: `whyhang attach --native {{ first_pid }}` on {{ hosts }}."
    "{% elif is_live and first_pid %}See which native call does not return, which pauses it briefly: `whyhang attach "
    "--native {{ first_pid }}`."
    "{% elif from_logs and is_launched %}Take its stack again: if it moves, it is slow and not stuck."
    "{% elif from_logs %}Take its stack again: if it moves, it is slow and not stuck.\nRerun under `whyhang run`."
    "{% elif is_launched %}Read the end of its log."
    "{% else %}Read the end of its log. Next time, start the job under `whyhang run`, which sees its line.{% endif %}"
)
_STATES = {
    "running": "computing", "exited": "exited", "stopped": "stopped", "silent": "node fell silent",
    "unseen": "not seen", "unknown": "not in a collective", "victim": "waited, or lost its peer",
}  # fmt: skip
SLEEPS = {
    "running": "running, which may be work or a spinning wait", "exited": "exited", "stopped": "stopped",
    "futex": "asleep on a lock or a collective", "child": "asleep until a child ends", "read": "asleep in a read",
    "write": "asleep in a write", "file_lock": "asleep on a file lock", "disk": "waiting for a disk or a driver",
}  # fmt: skip
"""What procfs alone shows."""


def awaited(state: State) -> str:
    return render(AWAITED.get(state.wait.variety or state.wait.kind, ""), state.wait)


def describe_sleep(name: str) -> str:
    return SLEEPS.get(name, "asleep")


def specific_remedy(state: State) -> str:
    """Return the template of the remedy that the state's variety of wait has, or "" if it has none."""
    return REMEDIES.get(state.wait.variety, "")


def doing(state: State) -> str:
    if state.kind == "running":
        return "computes"
    if state.kind == "idle_actor":
        return "is idle"
    if what := awaited(state):
        return f"waits for {what}"
    activity = state.thread.activity if state.thread else None
    return "reads or writes" if activity and activity.data_bytes else "makes no progress"


def label(state: State) -> str:
    """For a picture or a table."""
    return f"in {describe_call(state.position.call)}" if state.position else _STATES.get(state.kind) or doing(state)


def remedy(states: Sequence[State]) -> str:
    """A template. That of a variety comes first."""
    keys = [*(state.wait.variety for state in states if state.wait.variety), *(state.kind for state in states)]
    return next((REMEDIES[key] for key in keys if key in REMEDIES), _NO_REMEDY)


def native_call(state: State) -> str | None:
    call = innermost_call(state.thread.native_stack) if state.thread else None
    return call and f"`{clip(call[0], 60)}` in {call[1]}"


def circumstances(state: State) -> str:
    thread, process = state.thread, state.process
    assert thread and process
    held = " and ".join(f"`{lock.name}` (line {lock.frame.line})" for lock in thread.holds[:3])
    facts, activity, call = [], thread.activity, thread.syscall
    if activity and thread.computes:
        facts.append(f"it uses {min(activity.cpu, 1):.0%} of a core")
    if activity and activity.moved_data_ago_s == 0 and activity.data_bytes:
        facts.append(f"it moves {activity.data_bytes / activity.window_s / 1000:,.0f} kB/s")
    if thread.holds_gil and state.kind != "running":
        facts.append("it holds the GIL")
    if state.kind == "native" and not state.wait.variety and (inner := native_call(state)):
        facts.append(f"that is {inner}")
    if thread.alike > 1:
        facts.append(f"{thread.alike:,} tasks wait there")
    if call and state.kind == "socket" and not call.zeromq:
        facts += [f"the other end is {f.address}" for f in process.files if f.name in call.files and f.address][:1]
    if call and call.pid and state.kind == "file_lock":
        facts.append(f"process {call.pid} holds it")
    return (held and f", holding {held}") + "".join(f"; {fact}" for fact in facts)
