"""Observing one process, from outside and through its probe."""

import dataclasses
import os
import time
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect import live_environment, native_threads, procfs
from whyhang.collect.activity import Meter
from whyhang.collect.counters import Counters, read_counters, read_positions, with_childrens_bytes
from whyhang.collect.locks import with_locks
from whyhang.collect.loops import iteration_of
from whyhang.collect.probe_files import SeenThread, Snapshot
from whyhang.collect.sockets import Socket
from whyhang.collect.source import Sources
from whyhang.collect.stacks import Dump, dump_stacks, find_tid
from whyhang.collect.syscalls import read_syscall
from whyhang.collect.work import is_main_or_trainer
from whyhang.knowledge.server_frames import is_rpc_transport
from whyhang.knowledge.stacks import in_loader_worker, runs_ray_train
from whyhang.model import Exit, OpenFile, Process, Thread

_ACTOR_DIGITS = slice(16, 48)
"""Where an object's id holds that of its actor, in Ray 2.61."""
_NO_ACTOR = "f" * 24
"""How the actor's id begins in the result of a plain Ray task."""


@dataclasses.dataclass
class Observation:
    """A process, with what is needed to label it and to name gaps, but is not saved."""

    process: Process
    stat: procfs.Stat
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    """The whole environment, secrets included."""
    directory: str = ""
    dump: Dump = dataclasses.field(default_factory=Dump)
    has_torch: bool = False
    communicates: bool = False
    """Whether it has a native thread of gloo, of NCCL, of torch's RPC or of a store."""
    gpu_vendor: str | None = None

    @property
    def lacks_the_probe(self) -> bool:
        """Whether it has imported torch itself, and no probe counts its progress."""
        return self.has_torch and not self.process.probed and not self.stat.forked


def observe(
    entry: procfs.Stat, *, snapshot: Snapshot | None, meter: Meter, sockets: Mapping[str, Socket], cells: str | None
) -> Observation:
    """Read one process. This may block for ever. `cells` is the folder that has the source of a notebook's cells."""
    if entry.ended:
        return Observation(_ended_process(entry), entry)
    pid = entry.pid
    tasks = procfs.threads(pid)
    files = procfs.descriptors(pid)
    loaded = procfs.libraries(pid)
    directory = procfs.link(f"/proc/{pid}/cwd")
    if snapshot is not None and snapshot.threads:
        dump = Dump(_probe_threads(pid, snapshot, tasks))
    elif loaded.python:
        dump = dump_stacks(pid, tasks)
    else:
        dump = Dump()
    if snapshot is not None:  # The probe's answers are not the job's work.
        tasks.pop(find_tid(pid, snapshot.reporter, tasks) or 0, None)
    gpu_vendor = _gpu_vendor(entry, files=files, tasks=tasks, dump=dump)
    uses_gpu = gpu_vendor is not None
    if live_environment.is_ray_worker(pid):
        dump = _with_ray_trainer(dump)

    stackless = _threads_without_stacks(pid, tasks=tasks, dump=dump, is_python=loaded.python)
    if uses_gpu:  # The process waits by spinning, so what its native threads do shows nothing.
        stackless = [thread for thread in stackless if thread.main or is_rpc_transport(thread)]
    threads = _with_syscalls(pid, [*dump.threads, *stackless], tasks=tasks, files=files)

    now = time.monotonic()
    seen_threads = {seen.ident: seen for seen in snapshot.threads} if snapshot else {}
    sources = Sources(directory, procfs.age_s(entry), cells)
    meter.note_waits(now, _awaited_by_tid(threads, seen_threads))
    meter.note_iterations(now, _iterations_by_tid(threads, seen_threads, sources))
    threads = meter.measure(
        now=now,
        threads=threads,
        counters=_counters_by_tid(pid, tasks, has_snapshot=snapshot is not None),
        files=files,
        positions=read_positions(pid, files, _files_being_written(threads)),
        sockets=sockets,
        spins=uses_gpu,
    )
    if loaded.python:
        has_groups = bool(snapshot.recorder.groups) if snapshot else loaded.torch
        if snapshot and snapshot.dropped_handles:
            threads = native_threads.without_a_spinning_poller(threads)
        threads = native_threads.without_the_idle(threads, has_groups)

    process = Process(
        pid=pid,
        parent=entry.parent,
        command=procfs.command(pid),
        state="stopped" if entry.stopped else "alive",
        python=loaded.python,
        forked=entry.forked,
        uses_gpu=uses_gpu,
        age_s=procfs.age_s(entry),
        threads=_with_their_locks(threads, seen_threads, sources),
        files=_open_files(pid, files, sockets),
        handles=procfs.signals_in(pid, "SigCgt"),
        tasks=meter.tasks.read(now, snapshot, sources) if snapshot else (),
        actor=snapshot.actors[0] if snapshot and snapshot.actors else None,
    )
    return Observation(
        process=process,
        stat=entry,
        environment=live_environment.environment(pid),
        directory=directory,
        dump=dump,
        has_torch=loaded.torch,
        communicates=any(native_threads.is_a_communicator(task.name) for task in tasks.values()),
        gpu_vendor=gpu_vendor,
    )


def _ended_process(entry: procfs.Stat) -> Process:
    # The status reads as 0 to anyone who may not trace the process.
    status = os.waitstatus_to_exitcode(entry.wait_status) if entry.wait_status else None
    return Process(pid=entry.pid, parent=entry.parent, state="exited", exit=Exit(status), forked=entry.forked)


def _probe_threads(pid: int, snapshot: Snapshot, tasks: Mapping[int, procfs.Stat]) -> tuple[Thread, ...]:
    transferring = {wait.thread for wait in snapshot.recorder.waits if wait.op in ("send", "recv")}
    return tuple(
        Thread(
            stack=seen.stack,
            name=seen.name,
            tid=_tid_of(seen, pid, tasks),
            ident=seen.ident,
            main=seen.main,
            trains=seen.ident == snapshot.trainer,
            daemon=seen.daemon,
            joins=seen.joins,
            condition=seen.condition,
            awaits_transfer=seen.ident in transferring,
            has_deadline=seen.has_deadline,
            iterations=seen.iterations,
            origin=seen.origin,
            future_owners=seen.future_owners,
            keys=seen.keys,
            lock_file=seen.lock_file,
            rests_in_loop=seen.rests_in_loop,
            actors=tuple(dict.fromkeys(map(_actor_of, seen.references))),
        )
        for seen in snapshot.threads
    )


def _tid_of(seen: SeenThread, pid: int, tasks: Mapping[int, procfs.Stat]) -> int | None:
    if seen.main:
        return pid
    if seen.tid in tasks:
        return seen.tid
    return find_tid(pid, seen.ident, tasks)


def _actor_of(object_id: str) -> str:
    """Return the id of the Ray actor that makes an object, or an empty string for a plain task."""
    actor = object_id[_ACTOR_DIGITS]
    return "" if actor.startswith(_NO_ACTOR) else actor


def _gpu_vendor(
    entry: procfs.Stat, *, files: Mapping[int, str], tasks: Mapping[int, procfs.Stat], dump: Dump
) -> str | None:
    """Return the maker of the GPU that a process uses, if it uses one.

    A forked child has its parent's descriptors, but none of the runtime's threads. Only CUDA's have a name.
    """
    if any(name.startswith("/dev/nvidia-uvm") for name in files.values()):
        has_cuda_threads = any(task.name.startswith("cuda") for task in tasks.values())
        return "NVIDIA" if has_cuda_threads else None
    if "/dev/kfd" not in files.values():
        return None
    is_a_worker = any(in_loader_worker(thread.stack) for thread in dump.threads)
    has_only_python_threads = len(tasks) <= len(dump.threads)
    if entry.forked and (is_a_worker or has_only_python_threads):
        return None
    return "AMD"


def _with_ray_trainer(dump: Dump) -> Dump:
    """Mark the thread on which Ray Train runs the user's function, if there is one, as the one that trains."""
    if not any(runs_ray_train(thread.stack) for thread in dump.threads):
        return dump
    threads = tuple(replace(thread, trains=runs_ray_train(thread.stack)) for thread in dump.threads)
    return dump._replace(threads=threads)


def _threads_without_stacks(pid: int, *, tasks: Mapping[int, procfs.Stat], dump: Dump, is_python: bool) -> list[Thread]:
    """Return the threads that are not in the dump. All are native, except the main thread of an unreadable Python."""
    dumped = {thread.tid for thread in dump.threads}
    is_unreadable_python = is_python and not dump.threads
    threads = []
    for tid, task in tasks.items():
        if tid not in dumped:
            is_main = tid == pid
            runs_python = is_main and is_unreadable_python
            threads.append(Thread(name=task.name, tid=tid, main=is_main, native=not runs_python))
    return threads


def _with_syscalls(
    pid: int, threads: Sequence[Thread], *, tasks: Mapping[int, procfs.Stat], files: Mapping[int, str]
) -> list[Thread]:
    found = []
    for thread in threads:
        if thread.tid is not None and thread.tid in tasks:
            call = read_syscall(pid, thread.tid, state=tasks[thread.tid].state, files=files)
            thread = replace(thread, syscall=call)
        found.append(thread)
    return native_threads.with_zeromq_connections(pid, found, tasks=tasks, files=files)


def _awaited_by_tid(threads: Sequence[Thread], seen_threads: Mapping[int, SeenThread]) -> dict[int, Hashable]:
    """Return the store's keys and Ray's results for which the main and the training thread wait."""
    awaited: dict[int, Hashable] = {}
    for thread in threads:
        seen = seen_threads.get(thread.ident or 0)
        if seen and thread.tid and is_main_or_trainer(thread):
            awaited[thread.tid] = (*seen.keys, *seen.references)
    return awaited


def _iterations_by_tid(
    threads: Sequence[Thread], seen_threads: Mapping[int, SeenThread], sources: Sources
) -> dict[int, Hashable]:
    iterations: dict[int, Hashable] = {}
    for thread in threads:
        seen = seen_threads.get(thread.ident or 0)
        if seen and thread.tid:
            iterations[thread.tid] = iteration_of(seen, sources)
    return iterations


def _counters_by_tid(pid: int, tasks: Mapping[int, procfs.Stat], has_snapshot: bool) -> dict[int, Counters]:
    counters = {tid: read_counters(pid, task, tid) for tid, task in tasks.items()}
    has_one_thread = counters.keys() == {pid} and not has_snapshot  # The probe's thread is left out of `tasks`.
    if has_one_thread:
        counters[pid] = with_childrens_bytes(pid, counters[pid])
    return counters


def _files_being_written(threads: Sequence[Thread]) -> set[str]:
    names: set[str] = set()
    for thread in threads:
        if thread.syscall and thread.syscall.kind in ("write", "disk"):
            names.update(thread.syscall.files)
    return names


def _with_their_locks(
    threads: Sequence[Thread], seen_threads: Mapping[int, SeenThread], sources: Sources
) -> tuple[Thread, ...]:
    found = []
    for thread in threads:
        seen = seen_threads.get(thread.ident or 0)
        found.append(with_locks(thread, sources, seen.locks if seen else None))
    return tuple(found)


def _open_files(pid: int, files: Mapping[int, str], sockets: Mapping[str, Socket]) -> tuple[OpenFile, ...]:
    """Return the pipes and sockets of a process."""
    found = []
    for fd, name in files.items():
        if name.startswith("pipe:"):
            flags = procfs.descriptor_info(pid, fd).flags
            mode = os.O_RDWR if flags is None else flags & os.O_ACCMODE
            found.append(OpenFile(name, fd, reads=mode != os.O_WRONLY, writes=mode != os.O_RDONLY))
        elif name in sockets:
            socket = sockets[name]
            found.append(
                OpenFile(
                    name,
                    fd,
                    reads=True,
                    writes=True,
                    peer=socket.peer,
                    address=socket.address,
                    role=socket.role,
                    unanswered_s=socket.unanswered_s,
                    quiet_s=socket.quiet_s,
                    port=socket.port,
                )
            )
    return tuple(found)
