"""What was observed of one process and its threads."""

from typing import Literal

from msgspec import field

from whyhang.model.code import Frame, Stack
from whyhang.model.firsts import Firsts
from whyhang.model.history import DroppedHandles, History, Pending, Quote
from whyhang.model.record import Record
from whyhang.model.serving import Serving
from whyhang.model.side_groups import SideGroup

SETTLED_S = 1.0
"""A thread that has stood still for this long was seen in the same wait at least twice."""
HOUSEKEEPING_SHARE = 0.1
HOUSEKEEPING_BYTES_PER_S = 256_000
"""A monitor, a heartbeat or an uploader of metrics stays below this rate, and below `HOUSEKEEPING_SHARE` of a core."""


class Activity(Record, frozen=True):
    """What a thread did between the last two samples, and how long it has done nothing new."""

    window_s: float
    cpu: float = 0.0
    """The share of the window in which it ran or waited for a core."""
    wakeups: int = 0
    data_bytes: int = 0
    """Bytes moved through files, pipes and sockets, without log output."""
    still_for_s: float = 0.0
    """Time since it was last found asleep in a place where it had not been before."""
    computed_ago_s: float | None = None
    moved_data_ago_s: float | None = None
    advanced_ago_s: float | None = None
    """Time since it got through a backward pass or a collective. Each `_ago_s` is None if that was never seen."""
    strained_ago_s: float | None = None
    """Time since it computed or moved more than housekeeping does."""
    paced: bool = False
    """Whether the thread has mostly been found asleep on a timer."""
    has_moved: bool = False
    """Whether `still_for_s` counts from a new resting place, and not from when it was first seen."""
    iterated_ago_s: float | None = field(default=None, name="turned_ago_s")
    """Time since it began a new iteration of a loop that has an end."""
    woke_ago_s: float | None = None
    """Time since a thread woke from a sleep of any kind, or was started."""


class Syscall(Record, frozen=True):
    """The system call that a thread sleeps in."""

    kind: Literal["read", "write", "poll", "futex", "sleep", "child", "file_lock", "open", "accept", "connect",
                  "disk", "other"]  # fmt: skip
    timed: bool = False
    private: bool = False
    """Whether it is a futex that no other process can wake."""
    files: tuple[str, ...] = ()
    """What it waits on, as procfs names it: `pipe:[12]`, `socket:[34]` or a path."""
    pid: int | None = None
    """The child waited for, or the holder of the file lock."""
    owner: int | None = None
    """The `Thread.tid` that holds the native mutex which it waits for."""
    zeromq: bool = False
    """Whether it waits for ZeroMQ's own thread. `files` then has all that thread's connections, not one socket's."""


class Lock(Record, frozen=True):
    """A lock that a thread holds or wants."""

    key: str
    """An identifier that is equal for the same lock within a process."""
    name: str
    """The lock's name in the source."""
    frame: Frame
    exact: bool = False
    """Whether the probe saw the object. Otherwise it was matched by its name in the source."""
    reentrant: bool | None = None
    shared: bool = False
    """Whether other processes can release the lock."""
    owner: int | None = None
    """The `Thread.ident` that an RLock records."""


class Thread(Record, frozen=True):
    """A thread or an asyncio task."""

    stack: Stack = ()
    name: str | None = None
    tid: int | None = None
    ident: int | None = None
    main: bool = False
    trains: bool = False
    """Whether the thread makes the optimizer steps. Where none is marked, the main thread stands in."""
    native: bool = False
    """Whether the thread runs no Python. Such threads are listed only if they work, or if there are no others."""
    daemon: bool | None = None
    holds_gil: bool = False
    activity: Activity | None = None
    syscall: Syscall | None = None
    wants: Lock | None = None
    holds: tuple[Lock, ...] = ()
    joins: int | None = None
    """The `ident` of the thread it joins."""
    peer: int | None = None
    """The global rank that its send or recv is with."""
    awaits_transfer: bool = False
    """Whether the probe saw it enter the wait of a send or recv."""
    quote: Quote | None = None
    has_deadline: bool = False
    """Whether the loader that it waits for was given a time-out."""
    iterations: tuple[tuple[Frame, int], ...] = field(default=(), name="turns")
    """The head of each loop that counts, in the functions on its stack, and how far it has counted."""
    origin: Stack = ()
    """The stack from which the thread was started."""
    future_owners: tuple[int, ...] = field(default=(), name="owers")
    """The `ident`s of the threads and tasks that work on the future that it waits for. A loop's is its main task."""
    keys: tuple[str, ...] = ()
    """What it waits for in a store."""
    lock_file: str | None = None
    """The file whose removal it waits for, before it loads an extension."""
    actors: tuple[str, ...] = ()
    """The ids of the Ray actors whose results it waits for. That of a plain Ray task is empty."""
    native_stack: tuple[tuple[str, str], ...] = ()
    """The function and the library of each native frame below its Python code, innermost first."""
    loop: int | None = None
    """The `ident` of the thread that runs this task. A task's `activity` says only when it woke and moved."""
    alike: int = 1
    """The number of tasks that wait in the same place as this one. Only a few of those are listed."""
    sharers: tuple[int, ...] = ()
    """The other tasks and threads whose code names the queue, event or future that this task awaits."""
    rests_in_loop: bool = False
    """Whether the probe saw it inside an event loop which has no frames of its own, and runs no task."""
    condition: int | None = None
    """The id of the `threading.Condition` that it waits on, as it does in a queue, an event or a future."""

    @property
    def computes(self) -> bool:
        return self.activity is not None and self.activity.computed_ago_s == 0


class Reach(Record, frozen=True):
    """All that some code could have used to wake another thread of its process."""

    conditions: tuple[int, ...] = ()
    """The values of `Thread.condition` that it could have notified."""
    has_a_queue: bool = False
    """Whether it had a queue, through which it could later have been sent another event or future."""


class Error(Record, frozen=True):
    type: str
    message: str
    fate: Literal["caught", "parked", "ended_thread", "ended_task", "fatal", "dropped"]
    """What became of the error.

    A parked error is stored, to be raised later by whoever collects it. A dropped one kept a queue's feeder thread from
    sending an item.
    """
    stack: Stack = ()
    """The frames from where it was raised out to the start of the thread."""
    caught_at: Frame | None = None
    thread: str | None = None
    ident: int | None = None
    time: float | None = None
    """The wall time of the last occurrence."""
    count: int = 1
    step: int | None = None
    issued: dict[str, int] = {}
    """The last collective that each group had issued by then."""
    quote: Quote | None = None
    explicit: bool = False
    """Whether a `raise` statement made it, and not native code."""
    by_signal: bool = False
    """Whether a handler for TERM, INT or HUP raised it."""
    chained: bool = False
    """Whether the error that the thread went down with was raised while it handled this one."""
    during: Literal["", "waiting", "leaving"] = ""
    """What the thread was doing while it still handled the error: its last wait, or leaving its group."""
    since: float | None = None
    """The time at which its last occurrence was first seen."""
    often_since: float | None = None
    """The time of its fourth occurrence, or of the first that no handler caught, if that came later."""
    survived: int = 0
    """How often its process trained on between one occurrence and the next. The count stops once it is routine."""
    from_a_worker: bool = False
    """Whether it was raised in a worker of this process's pool. The stack is then the worker's."""
    reach: Reach | None = None
    """What the thread or task that it ended could reach. None where that is not known."""


class OpenFile(Record, frozen=True):
    """A pipe, socket or terminal that a process has open."""

    name: str
    fd: int
    reads: bool = False
    writes: bool = False
    peer: str | None = None
    """The `socket:[inode]` of a socket's other end, if that is on this host."""
    address: str | None = None
    """The address of a socket's other end."""
    role: Literal["listens", "accepted"] | None = None
    """Set for a server's sockets. Only those of TCP are known to have been accepted."""
    unanswered_s: float | None = None
    """The time since an accepted socket last received data, if it has sent none since."""
    quiet_s: float | None = None
    """The time since an accepted socket last sent or received data."""
    port: int | None = None
    """The TCP port on which a socket listens, or was accepted."""


class Exit(Record, frozen=True):
    status: int | None = None
    """The exit status: negative for a signal, and None where nobody told us."""
    time: float | None = None
    quote: Quote | None = None


class FailedChild(Record, frozen=True):
    """A child of which little more is known than that it ended with a status other than 0."""

    pid: int
    exit: Exit
    program: str | None = None
    """The name of its program, if `subprocess` ran it and has read its status."""


class Rendezvous(Record, frozen=True):
    """How far a rank has come in making groups."""

    address: str | None = None
    local: bool | None = None
    """Whether every member must be on this host: loopback, or a file on a local disk."""
    joined: bool = False
    groups: tuple[str, ...] = ()
    """The members given to each `new_group` call so far, as `format_ranks` writes them."""
    came_at: float | None = None
    joined_at: float | None = None


class Process(Record, frozen=True):
    """One process of a job.

    A rank is an optional label: many hangs are inside one process, and logs may name no process at all.
    """

    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    pid: int | None = None
    parent: int | None = None
    command: tuple[str, ...] = ()
    state: Literal["alive", "stopped", "exited", "unknown"] = "unknown"
    exit: Exit | None = None
    python: bool = True
    probed: bool = False
    finished: bool = False
    """Whether its program has returned, though the process may live on."""
    forked: bool = False
    """Whether the process began as a copy of its parent, locks included."""
    replaceable: bool = False
    """Whether an elastic launcher will start it again if it fails."""
    uses_gpu: bool | None = None
    devices: tuple[int, ...] = ()
    """The physical GPUs that it uses. Empty where that is not known."""
    out_of_memory_count: int | None = None
    """The CUDA allocator's count of failures, in older saved evidence only: asking for it can freeze a process."""
    age_s: float | None = None
    gpu_worked_ago_s: float | None = None
    """Time since its GPU was seen to compute, or to be given new work."""
    step: int | None = None
    batches: int | None = None
    passes: int | None = None
    """How often it has begun to read a loader."""
    rendezvous: Rendezvous | None = None
    threads: tuple[Thread, ...] = ()
    history: History | None = None
    errors: tuple[Error, ...] = ()
    files: tuple[OpenFile, ...] = ()
    environment: dict[str, str] = {}
    """The environment variables that are on the allow-list."""
    versions: dict[str, str] = {}
    """The versions of Python and of the packages that it has imported."""
    handles: tuple[int, ...] = ()
    """The signals that it has a handler for."""
    tasks: tuple[Thread, ...] = ()
    actor: str | None = None
    """The id of the Ray actor that the process is."""
    communicates: bool = False
    """Whether the process is in a process group, and has not said as which rank."""
    steps_ahead: int = 0
    """How many of its steps the host made after it had queued the oldest operation that its GPU has not finished."""
    failed_children: tuple[FailedChild, ...] = ()
    """Its last children that failed. They may be among the job's processes too."""
    dropped_handles: tuple[DroppedHandles, ...] = ()
    journal: History | None = None
    """Its last calls on gloo, each written down before it was made. It is read only once a rank has ended.

    Its numbers can be compared only with other journals'. Which of the calls finished is not known.
    """
    firsts: Firsts | None = None
    """When it first ran each line and took each branch. Only a rank on Python 3.12 or later has them."""
    serving: Serving | None = None
    side_groups: tuple[SideGroup, ...] = ()

    @property
    def main_thread(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.main), None)

    @property
    def trainer(self) -> Thread | None:
        marked = next((thread for thread in self.threads if thread.trains), None)
        return marked or self.main_thread or next(iter(self.threads), None)

    @property
    def fatal_error(self) -> Error | None:
        return next((error for error in self.errors if error.fate == "fatal"), None)

    @property
    def status(self) -> int | None:
        return self.exit.status if self.exit else None

    @property
    def pending(self) -> tuple[Pending, ...]:
        return self.history.pending if self.history else ()

    @property
    def stacks(self) -> set[Stack]:
        calls = [call for history in (self.history, self.journal) if history for call in history.calls]
        calls += [pending.call for pending in self.pending]
        errors = (stack for e in self.errors for stack in (e.stack, (e.caught_at,) if e.caught_at else ()))
        threads = (stack for thread in (*self.threads, *self.tasks) for stack in (thread.stack, thread.origin))
        dropped = (handles.stack for handles in self.dropped_handles)
        calls += [wait.call for group in self.side_groups for wait in group.waits]
        beside = (group.stack for group in self.side_groups)
        return {*threads, *errors, *dropped, *beside, *(call.stack for call in calls)}

    @property
    def label(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        return "the process" if self.pid is None else f"process {self.pid}"


def ranks_first(process: Process) -> tuple[bool, int]:
    """Return a sort key that puts the ranks in order, before the processes that have none."""
    has_no_rank = process.rank is None
    return has_no_rank, process.rank or 0
