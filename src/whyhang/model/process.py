"""What was observed of one process and its threads."""

from typing import Literal

from msgspec import field

from whyhang.model.code import Frame, Stack
from whyhang.model.history import History, Pending, Quote
from whyhang.model.record import Record

SETTLED_S = 1.0
"""A thread that has stood still for this long was seen in the same wait at least twice."""
HOUSEKEEPING_SHARE = 0.1
HOUSEKEEPING_BYTES_PER_S = 256_000
"""A monitor, a heartbeat or an uploader of metrics stays below this, and below that share of a core."""


class Activity(Record, frozen=True):
    """What a thread did between the last two samples, and how long it has done nothing new."""

    window_s: float
    cpu: float = 0.0
    """The share of the window in which it ran or waited for a core."""
    wakeups: int = 0
    data_bytes: int = 0
    """Moved through files, pipes and sockets, without log output."""
    still_for_s: float = 0.0
    """Since it was last found asleep in a place where it had not been before."""
    computed_ago_s: float | None = None
    moved_data_ago_s: float | None = None
    advanced_ago_s: float | None = None
    """Since it was seen to get through a backward pass or a collective. These three are None if it never did."""
    strained_ago_s: float | None = None
    """Since it did more than a monitor does."""
    paced: bool = False
    """It has mostly been found asleep on a timer."""
    has_moved: bool = False
    """`still_for_s` counts from a new resting place, and not from when it was first seen."""
    turned_ago_s: float | None = None
    """Since it came to a new turn of a loop that has an end."""


class Syscall(Record, frozen=True):
    """The system call that a thread sleeps in."""

    kind: Literal["read", "write", "poll", "futex", "sleep", "child", "file_lock", "open", "accept", "connect",
                  "disk", "other"]  # fmt: skip
    timed: bool = False
    private: bool = False
    """A futex that no other process can wake."""
    files: tuple[str, ...] = ()
    """What it waits on, as procfs names it: `pipe:[12]`, `socket:[34]` or a path."""
    pid: int | None = None
    """The child waited for, or the holder of the file lock."""
    owner: int | None = None
    """For a native mutex, the `Thread.tid` that holds it."""
    zeromq: bool = False
    """It waits for ZeroMQ's own thread. `files` then has all that thread's connections, not only this socket's."""


class Lock(Record, frozen=True):
    """A lock that a thread holds or wants."""

    key: str
    """Equal for the same lock within a process."""
    name: str
    """As the source spells it."""
    frame: Frame
    exact: bool = False
    """The probe saw the object. Otherwise it was matched by its name in the source."""
    reentrant: bool | None = None
    shared: bool = False
    """Other processes can release it."""
    owner: int | None = None
    """The `Thread.ident` that an RLock records."""


class Thread(Record, frozen=True):
    """Or one of asyncio's tasks."""

    stack: Stack = ()
    name: str | None = None
    tid: int | None = None
    ident: int | None = None
    main: bool = False
    trains: bool = False
    """It makes the optimizer steps. Where none is marked, the main thread stands in."""
    native: bool = False
    """It runs no Python. Such threads are listed only if they work, or if the process has no others."""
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
    """The probe saw it enter the wait of a send or recv."""
    quote: Quote | None = None
    has_deadline: bool = False
    """The loader that it waits for was given a time-out."""
    iterations: tuple[tuple[Frame, int], ...] = field(default=(), name="turns")
    """The head of each loop that counts, in the functions on its stack, and how far it has counted."""
    origin: Stack = ()
    """Where it was started."""
    future_owners: tuple[int, ...] = field(default=(), name="owers")
    """The `ident`s of the threads and tasks that work on the future that it waits for. A loop's is its main task."""
    keys: tuple[str, ...] = ()
    """What it waits for in a store."""
    actors: tuple[str, ...] = ()
    """The ids of the Ray actors whose results it waits for. That of a plain Ray task is empty."""
    native_stack: tuple[tuple[str, str], ...] = ()
    """The function and the library of each native frame below its Python code, innermost first."""
    loop: int | None = None
    """For a task, the `ident` of the thread that runs it. Its `activity` says only when it woke and moved."""
    alike: int = 1
    """For a task, how many wait in the same place. Only a few of those are listed."""
    sharers: tuple[int, ...] = ()
    """For a task, the other tasks and threads whose code names the queue, event or future that it awaits."""
    rests_in_loop: bool = False
    """The probe saw that it is inside an event loop which has no frames of its own, and runs no task."""

    @property
    def computes(self) -> bool:
        return self.activity is not None and self.activity.computed_ago_s == 0


class Error(Record, frozen=True):
    type: str
    message: str
    fate: Literal["caught", "parked", "ended_thread", "ended_task", "fatal"]
    """A parked error is stored, to be raised later by whoever collects it."""
    stack: Stack = ()
    """From where it was raised out to the start of the thread."""
    caught_at: Frame | None = None
    thread: str | None = None
    ident: int | None = None
    time: float | None = None
    """Of the last occurrence."""
    count: int = 1
    step: int | None = None
    issued: dict[str, int] = {}
    """The last collective that each group had issued by then."""
    quote: Quote | None = None
    explicit: bool = False
    """A `raise` statement made it, and not native code."""
    by_signal: bool = False
    """A handler for TERM, INT or HUP raised it."""
    chained: bool = False
    """The error that the thread went down with was raised while it handled this one."""
    during: Literal["", "waiting", "leaving"] = ""
    """The thread was still handling it when it last waited, or when it left its group."""
    since: float | None = None
    """When its last occurrence was first seen."""


class OpenFile(Record, frozen=True):
    """A pipe, socket or terminal that a process has open."""

    name: str
    fd: int
    reads: bool = False
    writes: bool = False
    peer: str | None = None
    """For a socket, the other end's `socket:[inode]` if it is on this host."""
    address: str | None = None
    """For a socket, the other end's address."""


class Exit(Record, frozen=True):
    status: int | None = None
    """Negative for a signal; None where nobody told us."""
    time: float | None = None
    quote: Quote | None = None


class Rendezvous(Record, frozen=True):
    """How far a rank has come in making groups."""

    address: str | None = None
    local: bool | None = None
    """Every member must be on this host: loopback, or a file on a local disk."""
    joined: bool = False
    groups: tuple[str, ...] = ()
    """The members given to each `new_group` call so far, as `format_ranks` writes them."""
    came_at: float | None = None
    joined_at: float | None = None


class Process(Record, frozen=True):
    """A rank is an optional label: many hangs are inside one process, and logs may name no process at all."""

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
    """Its program has returned, though the process may live on."""
    forked: bool = False
    """It began as a copy of its parent, locks included."""
    replaceable: bool = False
    """An elastic launcher will start it again if it fails."""
    uses_gpu: bool | None = None
    devices: tuple[int, ...] = ()
    """The physical GPUs that it uses. Empty where that is not known."""
    out_of_memory_count: int | None = None
    """From torch's CUDA allocator, in older saved evidence. Asking the allocator can freeze a process."""
    age_s: float | None = None
    gpu_worked_ago_s: float | None = None
    """Since its GPU was seen to compute, or to be given new work."""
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
    """Only variables on the allow-list."""
    versions: dict[str, str] = {}
    """Of Python and of the packages that it has imported."""
    handles: tuple[int, ...] = ()
    """The signals that it has a handler for."""
    tasks: tuple[Thread, ...] = ()
    actor: str | None = None
    """Its id, if it is a Ray actor."""
    communicates: bool = False
    """It is in a process group, and has not said as which rank."""
    steps_ahead: int = 0
    """How many of its steps the host made after it had queued the oldest operation that its GPU has not finished."""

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
        calls = (*(self.history.calls if self.history else ()), *(pending.call for pending in self.pending))
        errors = (stack for e in self.errors for stack in (e.stack, (e.caught_at,) if e.caught_at else ()))
        threads = (stack for thread in (*self.threads, *self.tasks) for stack in (thread.stack, thread.origin))
        return {*threads, *errors, *(call.stack for call in calls)}

    @property
    def label(self) -> str:
        if self.rank is not None:
            return f"rank {self.rank}"
        return "the process" if self.pid is None else f"process {self.pid}"
