"""The supervisor's side of the files that `whyhang.probe` writes."""

import logging
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec

import whyhang.probe
from whyhang.collect import procfs
from whyhang.collect.journal_memory import JournalMemory
from whyhang.model import Error, Frame, Stack
from whyhang.model.debugging import suppressed
from whyhang.model.history import NCCL_BACKENDS, DroppedHandles
from whyhang.model.serving import Serving
from whyhang.model.side_groups import SideGroup

logger = logging.getLogger(__name__)

T = TypeVar("T")

BOOT_FOLDER = str(Path(whyhang.probe.__file__).with_name("boot"))
BOOT_VARIABLE = "WHYHANG_PROBE_BOOT"
BRANCHES_VARIABLE = "WHYHANG_PROBE_BRANCHES"
FOLDER_VARIABLE = "WHYHANG_PROBE_DIR"
HOME_VARIABLE = "WHYHANG_PROBE_HOME"
SUPERVISOR_VARIABLE = "WHYHANG_PROBE_SUPERVISOR"
TIMEOUT_PREFIX = "timeout_rank_"
_COUNT_PREFIX = "whyhang:"
"""A probe that cannot write its counters gives its thread this name, with a count."""
_POLL_S = 0.03

RawCall = tuple[str, tuple[int, ...] | None, str | None, Stack]
"""The arguments of a `Call`, in their order."""


class Status(msgspec.Struct, frozen=True):
    """A probe's counters, from PID.status."""

    steps: int
    batches: int
    iterations: int
    collectives: int
    passes: int = 0
    backwards: int = 0
    on_device: bool = False
    collecting_ms: int = 0
    """The time spent in garbage collection."""
    recorder_checks: int = 0
    """How often the probe has checked NCCL's recorder during sample windows."""
    recorder_checks_queued: int = 0
    """How many of those checks found a collective unfinished."""
    only_serves: bool = False
    """Whether the process does nothing but run an inference engine's loop."""
    has_requests: bool | None = None
    """Whether it has a request or a call to finish. None in a process that has no part in an engine."""


class Facts(msgspec.Struct):
    """What a probe knows of its process that changes seldom, from PID.facts. The file outlives the process."""

    rank: int | None
    world_size: int | None
    address: str | None
    joined: bool
    finished_at: float | None
    new_groups: list[list[int]]
    members: dict[str, list[int]]
    errors: list[Error]
    child_exits: dict[int, int]
    failures: dict[str, str]
    versions: dict[str, str]
    environment: dict[str, str]
    failed_children: list[tuple[int, int, float, str | None]] = []
    """The pid, status, time and program of the last children that failed, as in `FailedChild`."""
    side_groups: list[SideGroup] = []
    lost_count: bool = False
    """Whether the probe's numbering of collectives no longer matches the other ranks'."""
    journal_stop: tuple[str, int] | None = None
    """Why one of its journals first stopped, and after how many steps."""
    came_at: float = 0.0
    """When it came to the rendezvous. Every rank of one launch does so before any has joined."""
    joined_at: float = 0.0
    generation: int = 1
    """How often it has called `init_process_group`."""
    devices: list[str] = []
    """The UUIDs of the GPUs that it uses."""
    has_torch: bool = True
    has_a_gil: bool = True
    parent: int | None = None
    unknown_torch: bool = False
    """Whether torch is newer than any that we know. Its recorders then count only where they agree with the probe."""
    unmatched: dict[str, tuple[str, str]] = {}
    """The library and the method of each part of an inference engine that the probe could not follow."""

    @property
    def counts_progress(self) -> bool:
        """Whether every part of the probe that the counters rest on works."""
        return self.failures.keys().isdisjoint({"start answering", "progress counters", "note step"})

    @property
    def has_failed(self) -> bool:
        """Whether an error has ended the process, or is ending it."""
        return any(error.fate == "fatal" for error in self.errors)


class SeenLock(msgspec.Struct):
    """A lock, queue, event or future that the probe found in a frame's variables."""

    id: int
    reentrant: bool
    owner: int | None = None


class SeenThread(msgspec.Struct):
    """A Python thread as the probe saw it. `Thread` explains the fields that the two share."""

    ident: int
    tid: int | None
    name: str | None
    daemon: bool
    main: bool
    stack: tuple[Frame, ...]
    locks: list[dict[str, SeenLock]] | None = None
    joins: int | None = None
    condition: int | None = None
    has_deadline: bool = False
    iterations: tuple[tuple[Frame, int], ...] = ()
    loop_marks: tuple[tuple[Frame, int], ...] = ()
    """Each line that may be the head of a loop, with a number that changes as the loop gets on."""
    task_mark: int | None = None
    """A number that changes with each item that a pool or a loader gives the thread."""
    origin: Stack = ()
    future_owners: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    lock_file: str | None = None
    references: tuple[str, ...] = ()
    """Ray's ids of the objects that it waits for."""
    rests_in_loop: bool = False


class SeenTask(msgspec.Struct):
    """An asyncio task as the probe saw it. `Thread` explains the fields that the two share."""

    ident: int
    loop: int
    name: str
    stack: Stack
    woke: bool
    """Whether it has run since the last snapshot."""
    alike: int = 1
    wanted: int | None = None
    """The `SeenLock.id` of the queue, event, lock or future that it awaits."""
    future_owners: tuple[int, ...] = ()
    locks: list[dict[str, SeenLock]] = []
    iterations: tuple[tuple[Frame, int], ...] = ()
    has_deadline: bool = False


class OwnGroup(msgspec.Struct):
    """The probe's own record of one backend of one process group."""

    name: str
    group: str
    """Torch's name, which the backends of a group share."""
    backend: str
    issued: int | None
    """The number of collectives issued, or None where the probe does not keep count."""
    recent: list[int]
    """The latest collectives, as indexes into `OwnHistory.calls`."""
    is_a_librarys: bool = False
    """Whether a library makes the calls past torch. Their records may have no size or stack."""


class OwnWait(msgspec.Struct):
    """A collective or transfer that the probe saw a thread enter, and not leave."""

    group: str
    op: str
    thread: int
    time: float
    peer: int | None = None
    seq: int | None = None
    call: RawCall | None = None
    presumed: bool = False
    """Whether this is DDP's all_reduce, which is recorded as the backward pass begins."""


class OwnHistory(msgspec.Struct):
    """The probe's own record of collectives, as against a Flight Recorder's."""

    on_device: bool
    groups: list[OwnGroup]
    calls: list[RawCall]
    waits: list[OwnWait]


class Snapshot(msgspec.Struct):
    """A probe's answer to a request, from PID.snapshot: the state of its process at one moment."""

    asked: float | None
    """The time of the request that it answers, or None for the snapshot that is written at exit."""
    time: float
    trainer: int
    """The `ident` of the thread that trains."""
    reporter: int
    """The `ident` of the probe's own thread."""
    threads: list[SeenThread]
    recorder: OwnHistory
    dumps: list[str]
    """The Flight Recorders whose files are of this moment."""
    captured_collectives: bool
    """Whether a CUDA graph holds collectives, or may. NCCL's recorder is then read only once the job is hung."""
    resumptions: int | None
    """A count that grows while the main thread of a GPU process gets past its waits."""
    tasks: list[SeenTask] = []
    dropped_handles: list[DroppedHandles] = []
    actors: list[str] = []
    side_batches: dict[int, int] = {}
    """How many batches each thread other than the one that trains has drawn, by `ident`."""
    step_times: list[float] = []
    """When the host made its last optimizer steps."""
    reached: dict[str, dict[int, bool]] = {}
    """Whether the GPU has come to each operation, by group and `op_id`. Only on nccl2, with timing on."""
    serving: Serving | None = None


def home_of(pid: int) -> str:
    """Return a text that is equal for processes to which a pid means the same: the boot and the pid namespace.

    The text is empty where the kernel does not say.
    """
    boot_id = procfs.read("/proc/sys/kernel/random/boot_id").strip()
    namespace = procfs.link(f"/proc/{pid}/ns/pid")
    return boot_id + namespace if boot_id and namespace else ""


def _count_in_name(pid: int, tid: int) -> str:
    name = procfs.read(f"/proc/{pid}/task/{tid}/comm").strip()
    return name.removeprefix(_COUNT_PREFIX) if name.startswith(_COUNT_PREFIX) else ""


class ProbeFolder:
    """The folder through which the probes of one job and their supervisor talk. A probe's files are PID.KIND."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journals = JournalMemory()
        self._counting_threads: dict[int, int] = {}
        """The tid of the thread that shows a count in its name, by the pid of each probe that cannot write."""

    def prepare(self) -> None:
        """Make the request file. Probes answer when its time changes, which works on a full disk too."""
        with suppressed(OSError):
            (self.path / "request").touch()
            os.utime(self.path / "request", (0, 0))

    def pids(self, kind: str) -> list[int]:
        """Return the processes that have a file of this kind."""
        try:
            names = os.listdir(self.path)
        except OSError as error:
            logger.debug("Cannot list the probes' folder: %r", error)
            return []
        pids = []
        for name in names:
            pid, _, suffix = name.partition(".")
            if suffix == kind and pid.isdigit():
                pids.append(int(pid))
        return pids

    def read(self, name: str) -> bytes:
        """Return the content of a file, or nothing if it is missing or cannot be read."""
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return b""
        except OSError as error:
            logger.debug("Cannot read the probe's file %s: %r", name, error)
            return b""

    def _decode(self, name: str, kind: type[T]) -> T | None:
        data = self.read(name)
        if not data:
            return None
        try:
            # A file name or message may hold half a surrogate pair, which Python writes and JSON forbids.
            return msgspec.json.decode(data.replace(b"\\udc", b"\\u00"), type=kind)
        except msgspec.MsgspecError as error:
            logger.debug("Cannot decode the probe's file %s: %r", name, error)
            return None

    def status(self, pid: int) -> Status | None:
        return self._decode(f"{pid}.status", Status)

    def facts(self, pid: int) -> Facts | None:
        return self._decode(f"{pid}.facts", Facts)

    def snapshot(self, pid: int) -> Snapshot | None:
        return self._decode(f"{pid}.snapshot", Snapshot)

    def find_unwritten(self, pids: Collection[int]) -> set[int]:
        """Return the processes whose probes cannot write, so that their files are out of date.

        This reads the name of every thread.
        """
        counting_threads = {}
        for pid in pids:
            for tid in procfs.listing(f"/proc/{pid}/task"):
                if _count_in_name(pid, tid):
                    counting_threads[pid] = tid
        self._counting_threads = counting_threads
        return set(counting_threads)

    def unwritten_counts(self) -> dict[int, str]:
        """Return a text that changes with the counters, by the pid of each probe that `find_unwritten` has found."""
        counts = {}
        for pid, tid in self._counting_threads.items():
            if count := _count_in_name(pid, tid):
                counts[pid] = count
        return counts

    def ask(self, pids: Collection[int], deadline_s: float, hung: bool = False) -> dict[int, Snapshot]:
        """Ask for fresh snapshots, and return them by pid. A process that is stopped, or whose GIL is held, gives none.

        `hung` lets the probes read what is safe to read only in a job that is hung.
        """
        self._set_flag("hung", hung)
        request = self.path / "request"
        try:
            request.touch()
            asked_at = request.stat().st_mtime
        except OSError as error:
            logger.debug("Cannot ask the probes: %r", error)
            return {}
        answers: dict[int, Snapshot] = {}
        end = time.monotonic() + deadline_s
        while len(answers) < len(pids) and time.monotonic() < end:
            time.sleep(_POLL_S)
            for pid in set(pids) - answers.keys():
                if snapshot := self._answer(pid, asked_at):
                    answers[pid] = snapshot
        for pid in set(pids) - answers.keys():
            logger.debug("The probe of process %s wrote no snapshot in %s s", pid, deadline_s)
            # A probe writes its stacks before a dump that asks CUDA, from which it may never return.
            stacks = self._decode(f"{pid}.stacks", Snapshot)
            if stacks and (stacks.asked or 0) >= asked_at:
                answers[pid] = stacks
        return answers

    def _answer(self, pid: int, asked_at: float) -> Snapshot | None:
        """Return the snapshot of a process if it answers this request, or was written since then at exit."""
        try:
            written_at = (self.path / f"{pid}.snapshot").stat().st_mtime
        except OSError:  # It has not answered yet. `ask` logs those that never do.
            return None
        if written_at < asked_at:
            return None
        snapshot = self.snapshot(pid)
        if snapshot and snapshot.asked and snapshot.asked < asked_at:
            return None
        return snapshot

    def note_sampling(self, on: bool) -> None:
        """Tell the probes that a sample window begins or ends."""
        self._set_flag("sampling", on)

    def _set_flag(self, name: str, on: bool) -> None:
        with suppressed(OSError):
            if on:
                (self.path / name).touch()
            else:
                (self.path / name).unlink(missing_ok=True)

    def forget(self, pid: int) -> None:
        """Remove the files and the journal of a process."""
        self.journals.forget(pid)
        for kind in ("status", "answers", "facts", "snapshot", "stacks", "firsts", "gloo", *NCCL_BACKENDS):
            with suppressed(OSError):
                (self.path / f"{pid}.{kind}").unlink(missing_ok=True)
