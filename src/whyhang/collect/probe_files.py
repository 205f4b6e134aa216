"""The supervisor's side of the files that `whyhang.probe` writes."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec

import whyhang.probe
from whyhang.collect import procfs
from whyhang.model import Error, Frame, Stack
from whyhang.model.history import NCCL_BACKENDS

T = TypeVar("T")

BOOT_FOLDER = str(Path(whyhang.probe.__file__).with_name("boot"))
BOOT_VARIABLE = "WHYHANG_PROBE_BOOT"
FOLDER_VARIABLE = "WHYHANG_PROBE_DIR"
HOME_VARIABLE = "WHYHANG_PROBE_HOME"
SUPERVISOR_VARIABLE = "WHYHANG_PROBE_SUPERVISOR"
TIMEOUT_PREFIX = "timeout_rank_"
_COUNT_PREFIX = "whyhang:"
"""A probe that cannot write its counters gives its thread this name, with a count."""

RawCall = tuple[str, tuple[int, ...] | None, str | None, Stack]


class Status(msgspec.Struct, frozen=True):
    steps: int
    batches: int
    iterations: int
    collectives: int
    passes: int = 0
    on_device: bool = False
    collecting_ms: int = 0
    looks: int = 0
    queued_looks: int = 0
    """Of the times that it looked at NCCL's recorder while being sampled, those that found a collective unfinished."""


class Facts(msgspec.Struct):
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
    lost_count: bool = False
    """Its own numbering of collectives no longer matches the other ranks'."""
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
    """Its torch is newer than any that we know, so its recorders count only where they agree with the probe."""

    @property
    def counts_progress(self) -> bool:
        """False if a part of the probe that the counters rest on has failed."""
        return self.failures.keys().isdisjoint({"start answering", "progress counters", "note step"})


class SeenLock(msgspec.Struct):
    id: int
    reentrant: bool
    owner: int | None = None


class SeenThread(msgspec.Struct):
    ident: int
    tid: int | None
    name: str | None
    daemon: bool
    main: bool
    stack: tuple[Frame, ...]
    locks: list[dict[str, SeenLock]] | None = None
    joins: int | None = None
    has_deadline: bool = False
    iterations: tuple[tuple[Frame, int], ...] = ()
    loop_marks: tuple[tuple[Frame, int], ...] = ()
    """For each line that may be the head of a loop, a number that changes as the loop gets on."""
    task_mark: int | None = None
    """The same, for the item that a pool or a loader has given the thread."""
    origin: Stack = ()
    future_owners: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    """Ray's ids of the objects that it waits for."""
    rests_in_loop: bool = False


class SeenTask(msgspec.Struct):
    ident: int
    loop: int
    name: str
    stack: Stack
    woke: bool
    """Since the last snapshot."""
    alike: int = 1
    wanted: int | None = None
    """The `SeenLock.id` of the queue, event, lock or future that it awaits."""
    future_owners: tuple[int, ...] = ()
    locks: list[dict[str, SeenLock]] = []
    iterations: tuple[tuple[Frame, int], ...] = ()
    has_deadline: bool = False


class OwnGroup(msgspec.Struct):
    """One backend of one group."""

    name: str
    group: str
    """Torch's name, which the backends of a group share."""
    backend: str
    issued: int | None
    """None where the probe does not keep count."""
    recent: list[int]


class OwnWait(msgspec.Struct):
    group: str
    op: str
    thread: int
    time: float
    peer: int | None = None
    seq: int | None = None
    call: RawCall | None = None
    presumed: bool = False
    """DDP's all_reduce, which is recorded as the backward pass begins."""


class OwnHistory(msgspec.Struct):
    on_device: bool
    groups: list[OwnGroup]
    calls: list[RawCall]
    waits: list[OwnWait]


class Snapshot(msgspec.Struct):
    asked: float | None
    """None for the one written at exit."""
    time: float
    trainer: int
    reporter: int
    threads: list[SeenThread]
    recorder: OwnHistory
    dumps: list[str]
    """The Flight Recorders whose files are of this moment."""
    captured_collectives: bool
    """A CUDA graph holds some, or may. NCCL's recorder is then read only once the job is hung."""
    resumptions: int | None
    """Grows while the main thread of a GPU process gets past its waits."""
    tasks: list[SeenTask] = []
    actors: list[str] = []
    side_batches: dict[int, int] = {}
    """By `ident`, how many batches each thread has drawn beside the one that trains."""
    step_times: list[float] = []
    """When the host made its last optimizer steps."""
    reached: dict[str, dict[int, bool]] = {}
    """By group and `op_id`, whether the GPU has come to the operation. Only on nccl2, with timing on."""


def home_of(pid: int) -> str:
    """Equal for processes to which a pid means the same. Empty where the kernel does not say."""
    parts = procfs.read("/proc/sys/kernel/random/boot_id").strip(), procfs.link(f"/proc/{pid}/ns/pid")
    return "".join(parts) if all(parts) else ""


def _count_in_name(pid: int, tid: int) -> str:
    name = procfs.read(f"/proc/{pid}/task/{tid}/comm").strip()
    return name.removeprefix(_COUNT_PREFIX) if name.startswith(_COUNT_PREFIX) else ""


class ProbeFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._counting_threads: dict[int, int] = {}

    def prepare(self) -> None:
        """Probes answer when the time of this file changes, which works on a full disk too."""
        with contextlib.suppress(OSError):
            (self.path / "request").touch()
            os.utime(self.path / "request", (0, 0))

    def pids(self, kind: str) -> list[int]:
        try:
            names = [name.partition(".") for name in os.listdir(self.path)]
        except OSError:
            return []
        return [int(pid) for pid, _, rest in names if rest == kind and pid.isdigit()]

    def read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError:
            return b""

    def _decode(self, name: str, kind: type[T]) -> T | None:
        data = self.read(name)
        try:
            # A file name or message may hold half a surrogate pair, which Python writes and JSON forbids.
            return msgspec.json.decode(data.replace(b"\\udc", b"\\u00"), type=kind) if data else None
        except msgspec.MsgspecError:
            return None

    def status(self, pid: int) -> Status | None:
        return self._decode(f"{pid}.status", Status)

    def facts(self, pid: int) -> Facts | None:
        return self._decode(f"{pid}.facts", Facts)

    def find_unwritten(self, pids: Collection[int]) -> set[int]:
        """Those whose probes cannot write, so that their files are out of date. It reads the name of every thread."""
        threads = ((pid, tid) for pid in pids for tid in procfs.listing(f"/proc/{pid}/task"))
        self._counting_threads = {pid: tid for pid, tid in threads if _count_in_name(pid, tid)}
        return set(self._counting_threads)

    def unwritten_counts(self) -> dict[int, str]:
        """By pid, a text that changes with the counters, of the probes that `find_unwritten` has found."""
        return {pid: count for pid, tid in self._counting_threads.items() if (count := _count_in_name(pid, tid))}

    def snapshot(self, pid: int) -> Snapshot | None:
        return self._decode(f"{pid}.snapshot", Snapshot)

    def ask(self, pids: Collection[int], deadline_s: float, hung: bool = False) -> dict[int, Snapshot]:
        """Fresh snapshots. A process that is stopped, or whose GIL is held, gives none."""
        request = self.path / "request"
        with contextlib.suppress(OSError):
            (self.path / "hung").touch() if hung else (self.path / "hung").unlink()
        try:
            request.touch()
            asked = request.stat().st_mtime
        except OSError:
            return {}
        answers: dict[int, Snapshot] = {}
        deadline = time.monotonic() + deadline_s
        while len(answers) < len(pids) and time.monotonic() < deadline:
            time.sleep(0.03)
            for pid in set(pids) - answers.keys():
                with contextlib.suppress(OSError):
                    is_new = (self.path / f"{pid}.snapshot").stat().st_mtime >= asked
                    if is_new and (snapshot := self.snapshot(pid)) and (snapshot.asked or asked) >= asked:
                        answers[pid] = snapshot
        for pid in set(pids) - answers.keys():
            # A probe writes these before a dump that asks CUDA, from which it may never return.
            stacks = self._decode(f"{pid}.stacks", Snapshot)
            if stacks and (stacks.asked or 0) >= asked:
                answers[pid] = stacks
        return answers

    def note_sampling(self, on: bool) -> None:
        with contextlib.suppress(OSError):
            (self.path / "sampling").touch() if on else (self.path / "sampling").unlink()

    def forget(self, pid: int) -> None:
        for kind in ("status", "answers", "facts", "snapshot", "stacks", "gloo", *NCCL_BACKENDS):
            with contextlib.suppress(OSError):
                (self.path / f"{pid}.{kind}").unlink()
