"""One process, seen from outside and through its probe."""

import dataclasses
import os
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from whyhang.collect import live_environment, procfs
from whyhang.collect.activity import Counters, Meter, read_counters, read_positions, with_childrens_bytes
from whyhang.collect.locks import with_locks
from whyhang.collect.loops import iteration_of
from whyhang.collect.probe_files import Snapshot
from whyhang.collect.sockets import Socket
from whyhang.collect.source import Sources
from whyhang.collect.stacks import Dump, dump_stacks, find_tid
from whyhang.collect.syscalls import read_syscall
from whyhang.knowledge.stacks import in_loader_worker, runs_ray_train
from whyhang.model import Exit, OpenFile, Process, Thread

_COMMUNICATORS = ("gloo", "nccl", "NCCL", "pt_tcpstore")
_KNOWN_NATIVE = ("pt_gloo", "gloo_", "pt_tcpstore", "pt_nccl", "pt_autograd", "jemalloc")
_MAX_UNKNOWN_NATIVE = 2
_NO_ACTOR = "f" * 24
"""In Ray 2.61, an object's id has its actor's from digit 16 to 48. That of a plain task begins so."""


@dataclasses.dataclass
class Observation:
    process: Process
    stat: procfs.Stat
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    """All of it, secrets included: it is never saved."""
    directory: str = ""
    dump: Dump = dataclasses.field(default_factory=Dump)
    has_torch: bool = False
    communicates: bool = False
    gpu_vendor: str | None = None


def observe(
    entry: procfs.Stat, snapshot: Snapshot | None, meter: Meter, sockets: Mapping[str, Socket], cells: str | None
) -> Observation:
    pid = entry.pid
    if entry.ended:
        # The status reads as 0 to anyone who may not trace the process.
        status = os.waitstatus_to_exitcode(entry.wait_status) if entry.wait_status else None
        return Observation(
            Process(pid=pid, parent=entry.parent, state="exited", exit=Exit(status), forked=entry.forked), entry
        )
    tasks = {tid: task for tid in procfs.listing(f"/proc/{pid}/task") if (task := procfs.stat(pid, tid))}
    files, loaded = procfs.descriptors(pid), procfs.libraries(pid)
    directory = procfs.link(f"/proc/{pid}/cwd")
    if snapshot is not None and snapshot.threads:
        dump = Dump(_probe_threads(pid, snapshot, tasks))
    else:
        dump = dump_stacks(pid, tasks) if loaded.python else Dump()
    if snapshot is not None:  # The probe's answers are not the job's work.
        tasks.pop(find_tid(pid, snapshot.reporter, tasks) or 0, None)
    vendor = _gpu_vendor(entry, files, tasks, dump)
    uses_gpu = vendor is not None
    known = {thread.tid for thread in dump.threads}
    if live_environment.is_ray_worker(pid):
        by_train = any(runs_ray_train(thread.stack) for thread in dump.threads)
        marked = (replace(t, trains=runs_ray_train(t.stack) if by_train else t.trains) for t in dump.threads)
        dump = dump._replace(threads=tuple(marked))
    is_python = loaded.python and not dump.threads
    others = [
        Thread(name=task.name, tid=tid, main=tid == pid, native=not (is_python and tid == pid))
        for tid, task in tasks.items()
        if tid not in known and not (uses_gpu and tid != pid)
    ]
    threads = [
        replace(t, syscall=read_syscall(pid, t.tid, tasks[t.tid].state, files)) if t.tid in tasks else t
        for t in (*dump.threads, *others)
    ]
    threads = _through_zeromq(pid, threads, tasks, files)
    now, seen_threads = time.monotonic(), snapshot.threads if snapshot else []
    awaited = {seen.ident: (*seen.keys, *seen.references) for seen in seen_threads}
    meter.note_waits(now, {t.tid: awaited.get(t.ident or 0) for t in threads if t.tid and (t.main or t.trains)})
    sources = Sources(directory, procfs.age_s(entry), cells)
    iterations = {seen.ident: iteration_of(seen, sources) for seen in seen_threads}
    meter.note_iterations(now, {t.tid: iterations.get(t.ident or 0) for t in threads if t.tid})
    counters: dict[int, Counters] = {tid: read_counters(pid, task, tid) for tid, task in tasks.items()}
    if counters.keys() == {pid} and snapshot is None:
        counters[pid] = with_childrens_bytes(pid, counters[pid])
    writing = [name for t in threads if t.syscall and t.syscall.kind in ("write", "disk") for name in t.syscall.files]
    positions = read_positions(pid, files, writing)
    threads = meter.measure(now, threads, counters, files, positions, sockets, uses_gpu)
    seen = {one.ident: one.locks for one in seen_threads}
    has_groups = bool(snapshot.recorder.groups) if snapshot else loaded.torch
    unknown = _may_call_back(threads, has_groups)[:_MAX_UNKNOWN_NATIVE]
    threads = [
        with_locks(thread, sources, seen.get(thread.ident or 0))
        for thread in threads
        if not thread.native or thread.main or not loaded.python or _has_worked(thread) or thread in unknown
    ]
    process = Process(
        pid=pid,
        parent=entry.parent,
        command=procfs.command(pid),
        state="stopped" if entry.state in "Tt" else "alive",
        python=loaded.python,
        forked=entry.forked,
        uses_gpu=uses_gpu,
        age_s=procfs.age_s(entry),
        threads=tuple(threads),
        files=_open_files(pid, files, sockets),
        handles=procfs.signals_in(pid, "SigCgt"),
        tasks=meter.tasks.read(now, snapshot, sources) if snapshot else (),
        actor=next(iter(snapshot.actors), None) if snapshot else None,
    )
    communicates = any(mark in task.name for task in tasks.values() for mark in _COMMUNICATORS)
    environment = live_environment.environment(pid)
    return Observation(process, entry, environment, directory, dump, loaded.torch, communicates, vendor)


def _through_zeromq(
    pid: int, threads: list[Thread], tasks: Mapping[int, procfs.Stat], files: Mapping[int, str]
) -> list[Thread]:
    """In libzmq 4.3 a socket's user polls an eventfd, and threads of this name have the connections."""
    calls = [read_syscall(pid, tid, task.state, files) for tid, task in tasks.items() if "ZMQbg/IO" in task.name]
    connections = [name for call in calls if call for name in call.files if name.startswith("socket:")]

    def relayed(thread: Thread) -> Thread:
        call = thread.syscall
        if not call or thread.native or call.kind != "poll" or "anon_inode:[eventfd]" not in call.files:
            return thread
        return replace(thread, syscall=replace(call, files=(*call.files, *connections), zeromq=True))

    return list(map(relayed, threads)) if calls else threads


def _gpu_vendor(
    entry: procfs.Stat, files: Mapping[int, str], tasks: Mapping[int, procfs.Stat], dump: Dump
) -> str | None:
    """A forked child has its parent's descriptors, but none of the runtime's threads. Only CUDA's have a name."""
    if any(name.startswith("/dev/nvidia-uvm") for name in files.values()):
        return "NVIDIA" if any(task.name.startswith("cuda") for task in tasks.values()) else None
    is_a_worker = any(in_loader_worker(thread.stack) for thread in dump.threads)
    inherited = entry.forked and (is_a_worker or len(tasks) <= len(dump.threads))
    return "AMD" if "/dev/kfd" in files.values() and not inherited else None


def _probe_threads(pid: int, snapshot: Snapshot, tasks: Mapping[int, procfs.Stat]) -> tuple[Thread, ...]:
    transferring = {wait.thread for wait in snapshot.recorder.waits if wait.op in ("send", "recv")}
    return tuple(
        Thread(
            seen.stack,
            seen.name,
            pid if seen.main else seen.tid if seen.tid in tasks else find_tid(pid, seen.ident, tasks),
            seen.ident,
            seen.main,
            trains=seen.ident == snapshot.trainer,
            daemon=seen.daemon,
            joins=seen.joins,
            awaits_transfer=seen.ident in transferring,
            has_deadline=seen.has_deadline,
            iterations=seen.iterations,
            origin=seen.origin,
            future_owners=seen.future_owners,
            keys=seen.keys,
            rests_in_loop=seen.rests_in_loop,
            actors=tuple(
                dict.fromkeys("" if one[16:].startswith(_NO_ACTOR) else one[16:48] for one in seen.references)
            ),
        )
        for seen in snapshot.threads
    )


def _may_call_back(threads: Sequence[Thread], has_groups: bool) -> list[Thread]:
    """Native threads that the clock or the outside can wake, and that are not torch's own."""
    # Gloo's threads have no names in torch 1.x, or in conda-forge's builds of 2.5 to 2.10. Its poller has none in 2.14.
    may_be_gloos = has_groups and not any(thread.name == "gloo_tcp_loop" for thread in threads)
    found = []
    for thread in threads:
        call, name = thread.syscall, thread.name or ""
        is_parked = call is not None and call.kind == "futex" and not call.timed
        is_gloos = may_be_gloos and name.startswith(("python", "pt_")) and (not call or call.kind in ("poll", "futex"))
        if thread.native and not (is_parked or is_gloos or name.startswith(_KNOWN_NATIVE)):
            found.append(thread)
    return found


def _has_worked(thread: Thread) -> bool:
    """A store's server answers its launcher's keep-alives for ever. What it moves for a rank shows on that rank."""
    activity = None if (thread.name or "").startswith("pt_tcpstore") else thread.activity
    return activity is not None and (activity.computed_ago_s is not None or activity.moved_data_ago_s is not None)


def _open_files(pid: int, files: Mapping[int, str], sockets: Mapping[str, Socket]) -> tuple[OpenFile, ...]:
    found = []
    for fd, name in files.items():
        if name.startswith("pipe:"):
            mode = int(procfs.fields(f"/proc/{pid}/fdinfo/{fd}").get("flags", "2"), 8) & os.O_ACCMODE
            found.append(OpenFile(name, fd, mode != os.O_WRONLY, mode != os.O_RDONLY))
        elif name in sockets:
            found.append(OpenFile(name, fd, True, True, sockets[name].peer, sockets[name].address))
    return tuple(found)
