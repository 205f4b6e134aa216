"""Telling work from waiting and polling, by comparing one sample of a process with the last."""

import contextlib
import dataclasses
import os
import re
import stat
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.sockets import Socket
from whyhang.collect.tasks import TaskMeter
from whyhang.knowledge.stacks import in_training, operation_in, own_frame, rests_in_an_event_loop
from whyhang.model import Activity, Stack, Thread
from whyhang.model.process import HOUSEKEEPING_BYTES_PER_S, HOUSEKEEPING_SHARE
from whyhang.model.states import RENDEZVOUS

_LOG_NAME = re.compile(r"\.(log|out|err)$|(^|[/_.-])(logs?|stdout|stderr|heartbeat|tfevents)([_.-][^/]*)?$", re.I)
_MAX_FILES = 256
_MAX_PLACES = 256
_BUSY = 0.3
_COST_OF_A_PAUSE_S = 0.02
"""Far more processor time than it takes a sleeping thread to be stopped and go back to sleep."""
_WAKEUPS_OF_A_PAUSE = 20
"""Likewise. A thread that waits for the GIL takes as little time, but wakes every 5 ms."""


class Counters(NamedTuple):
    running_s: float
    runnable_s: float
    wakeups: int
    io_bytes: int
    io_calls: int
    major_faults: int
    mapped_bytes: int
    """How much of its mapped files the process has touched."""
    children_s: float
    """The processor time of the children that the process has reaped."""
    children_bytes: int = 0
    """What those children wrote."""


def read_counters(pid: int, task: procfs.Stat, tid: int) -> Counters:
    folder = f"/proc/{pid}/task/{tid}"
    running, runnable = (int(word) / 1e9 for word in (procfs.read(f"{folder}/schedstat") + " 0 0").split()[:2])
    own, children = (ticks / os.sysconf("SC_CLK_TCK") for ticks in (task.own_ticks, task.children_ticks))
    running = running or own  # Some kernels and sandboxes keep no scheduler statistics.
    io, status = procfs.fields(f"{folder}/io"), procfs.fields(f"{folder}/status")
    io_bytes, io_calls = (int(io.get(a, 0)) + int(io.get(b, 0)) for a, b in (("rchar", "wchar"), ("syscr", "syscw")))
    wakeups = int(status.get("voluntary_ctxt_switches", 0))
    mapped = 1024 * sum(int(status.get(name, "0").split()[0]) for name in ("RssFile", "RssShmem"))
    return Counters(running, runnable, wakeups, io_bytes, io_calls, task.major_faults, mapped, children)


def with_childrens_bytes(pid: int, counters: Counters) -> Counters:
    """For a process of one thread, such as a shell. Linux adds a reaped child's I/O to the process, not the thread."""
    whole, own = procfs.fields(f"/proc/{pid}/io"), procfs.fields(f"/proc/{pid}/task/{pid}/io")
    return counters._replace(children_bytes=max(int(whole.get("wchar", 0)) - int(own.get("wchar", 0)), 0))


def read_positions(pid: int, files: Mapping[int, str], writing: Sequence[str]) -> dict[str, int]:
    """How far each open file has been read or written. One long write moves only the file's size."""
    positions = {}
    for fd, name in list(files.items())[:_MAX_FILES]:
        if name.startswith("/") and not name.startswith(("/dev/", "/proc/", "/sys/")):
            positions[name] = int(procfs.fields(f"/proc/{pid}/fdinfo/{fd}").get("pos", 0))
            if name in writing:
                with contextlib.suppress(OSError):
                    found = os.stat(f"/proc/{pid}/fd/{fd}")
                    positions[name] += found.st_size * stat.S_ISREG(found.st_mode)
    return positions


@dataclasses.dataclass
class _Track:
    counters: Counters
    still_since: float
    stack: Stack
    places: set[Stack]
    computed_at: float | None = None
    moved_at: float | None = None
    advanced_at: float | None = None
    strained_at: float | None = None
    turned_at: float | None = None
    iterations: set[Hashable] = dataclasses.field(default_factory=set)
    has_moved: bool = False
    awaited: Hashable = None
    pace: int = 0
    """How much more often it was found asleep on a timer than asleep on anything else."""


class Meter:
    """Follows one process through one stall."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}
        self._positions: dict[str, int] = {}
        self._sockets: dict[str, int] = {}
        self._time: float | None = None
        self._blind = not procfs.shows_system_calls()
        """No thread is ever seen asleep in a call, so any place where it is seen counts."""
        self.tasks = TaskMeter()
        self.was_paused = False
        """By us, which wakes every thread."""

    def note_waits(self, now: float, awaited: Mapping[int, Hashable]) -> None:
        """By thread, the keys or results that it waits for. A loop that gets one after another rests on one line."""
        for tid, what in awaited.items():
            if track := self._tracks.get(tid):
                if what and track.awaited and what != track.awaited:
                    track.still_since, track.has_moved = now, True
                track.awaited = what or track.awaited

    def note_iterations(self, now: float, iterations: Mapping[int, Hashable]) -> None:
        """By thread, where it is in its loops. Only a new turn counts: a poller may go through one list for ever."""
        for tid, iteration in iterations.items():
            track = self._tracks.get(tid)
            if track and iteration and iteration not in track.iterations:
                if track.iterations:
                    track.turned_at = now
                track.iterations.add(iteration)

    def measure(
        self,
        now: float,
        threads: Sequence[Thread],
        counters: Mapping[int, Counters],
        files: Mapping[int, str],
        positions: dict[str, int],
        sockets: Mapping[str, Socket],
        spins: bool,
    ) -> list[Thread]:
        """`spins` says that the process waits by spinning, so that running shows nothing."""
        window = max(now - self._time, 1e-3) if self._time is not None else 0.0
        logs = {name for fd, name in files.items() if fd in (1, 2) or _LOG_NAME.search(name)}
        grown = {name: abs(at - self._positions[name]) for name, at in positions.items() if name in self._positions}
        totals = {name: sockets[name].moved for name in files.values() if name in sockets}
        flows = {name: total - self._sockets.get(name, 0) for name, total in totals.items()} if window else {}
        logged = sum(size for name, size in grown.items() if name in logs)
        filed = sum(size for name, size in grown.items() if name not in logs)
        # Gloo's own thread watches its sockets, so a heartbeat's collectives are no work of the thread that calls them.
        watched = {name for t in threads if t.native and t.syscall for name in t.syscall.files}
        unwatched = {name: flow for name, flow in flows.items() if name not in watched}
        measured = []
        for thread in threads:
            if thread.tid is None or thread.tid not in counters:
                measured.append(replace(thread, activity=Activity(window)))
                continue
            current = counters[thread.tid]
            places = {thread.stack} if _leads(thread) else set()
            track = self._tracks.setdefault(thread.tid, _Track(current, now, thread.stack, places))
            if self.was_paused and _was_only_paused(track.counters, current):
                track.counters = current
            change = Counters._make(new - old for new, old in zip(current, track.counters, strict=True))
            sockets_moved = flows if thread.native else unwatched
            if thread.syscall and _asks_through_zeromq(thread, change):
                sockets_moved = unwatched | {name: flows.get(name, 0) for name in thread.syscall.files}
            moved = _data_moved(thread, change, window, logged, filed, sockets_moved) if window else 0
            _update(track, thread, change, window, moved, now, spins, self._blind)
            track.counters = current
            times = track.computed_at, track.moved_at, track.advanced_at, track.strained_at, track.turned_at
            computed, fed, advanced, strained, turned = (None if at is None else now - at for at in times)
            cpu = (change.running_s + change.runnable_s) / window if window else 0.0
            activity = Activity(window, round(cpu, 3), change.wakeups, moved, now - track.still_since, computed, fed,
                                advanced, strained, track.pace > 0, track.has_moved, turned)  # fmt: skip
            measured.append(replace(thread, activity=activity))
        self._tracks = {tid: track for tid, track in self._tracks.items() if tid in counters}
        self._positions, self._sockets, self._time, self.was_paused = positions, totals, now, False
        return measured


def _was_only_paused(before: Counters, now: Counters) -> bool:
    ran_s, wakeups = now.running_s - before.running_s, now.wakeups - before.wakeups
    return ran_s < _COST_OF_A_PAUSE_S and wakeups < _WAKEUPS_OF_A_PAUSE


def _asks_through_zeromq(thread: Thread, change: Counters) -> bool:
    """All of ZeroMQ's traffic is credited to it, heartbeats too, so it has to be the user's and to have woken."""
    is_the_users = own_frame(thread.stack) is not None and not rests_in_an_event_loop(thread.stack)
    return thread.syscall is not None and thread.syscall.zeromq and change.wakeups > 0 and is_the_users


def _leads(thread: Thread) -> bool:
    return thread.main or thread.trains


def _update(
    track: _Track, thread: Thread, change: Counters, window: float, moved: int, now: float, spins: bool, blind: bool
) -> None:
    # gVisor counts whole ticks, and its system calls are dear: gloo's idle poller reads as 6% of a core in long bursts.
    may_poll = blind and not _leads(thread) and change.running_s < _BUSY * window
    if window and not may_poll and _computed(change, window, _leads(thread)):
        track.computed_at = now
    if moved:
        track.moved_at = now
    spent_s, span_s = change.running_s + change.children_s * bool(change.wakeups), max(window, 1)
    is_starved = track.computed_at == now and change.running_s + change.runnable_s >= HOUSEKEEPING_SHARE * span_s
    if is_starved or spent_s >= HOUSEKEEPING_SHARE * span_s or moved >= HOUSEKEEPING_BYTES_PER_S * span_s:
        track.strained_at = now
    if call := thread.syscall:
        is_a_timer = call.timed and call.kind in ("sleep", "futex", "poll") and not (call.files and moved)
        track.pace += 1 if is_a_timer else -1
    # A heartbeat may be caught awake or in its collective, first or later. Only its second resting place is news.
    rests = (thread.syscall or spins or blind) and (_leads(thread) or not operation_in(thread.stack))
    if rests and thread.stack not in track.places and len(track.places) < _MAX_PLACES:
        if track.places:
            track.still_since, track.has_moved = now, True
        track.places.add(thread.stack)
    if spins and call is None and thread.stack != track.stack:  # A host that waits for its device stays on one line.
        track.still_since = now
    sleeps_in_collective = operation_in(thread.stack) and call is not None and call.kind == "futex" and not call.timed
    moved_on = thread.stack != track.stack and bool(thread.stack and track.stack) and change.running_s > 0
    was_training = _leads(thread) and in_training(track.stack) and operation_in(track.stack) not in RENDEZVOUS
    if was_training and (moved_on or (sleeps_in_collective and change.wakeups and not spins)):
        track.advanced_at = now
    track.stack = thread.stack


def _computed(change: Counters, window: float, leads: bool) -> bool:
    """A poller also runs, but only in very short bursts. A thread that `leads` gets the benefit of the doubt."""
    share, burst_s = change.running_s / window, change.running_s / max(change.wakeups, 1)
    if leads and ((share >= 0.001 and burst_s >= 0.001) or (change.wakeups and change.children_s >= 0.05 * window)):
        return True
    return share >= _BUSY or (share >= 0.015 and burst_s >= 0.004) or (share >= 0.1 and burst_s >= 0.0005)


def _data_moved(thread: Thread, change: Counters, window: float, logged: int, filed: int, flows: dict[str, int]) -> int:
    """Bytes that count as work. Log lines, heartbeats and polled status files are small and do not."""
    call = thread.syscall
    awaited = call.files if call else ()
    own = max(change.io_bytes - logged, 0)
    ran = change.wakeups > 0 or change.running_s > 0
    is_bulk = (own >= 1024 and own >= 256 * change.io_calls) or own >= 64_000 * window
    is_fed = call is not None and call.kind in ("read", "write", "disk") and bool(awaited)
    on_its_socket = sum(flows.get(name, 0) for name in awaited)
    on_any_socket = sum(flows.values())
    return max(
        own if is_bulk or is_fed else 0,
        filed if ran and (own >= 128 * max(change.io_calls, 1) or (is_fed and not own)) else 0,
        on_its_socket if not thread.native or on_its_socket >= 16_000 * window else 0,
        on_any_socket if ran and not thread.native and on_any_socket >= 2048 * max(window, 1) else 0,
        change.major_faults * 4096,
        change.children_bytes if change.children_bytes >= 64_000 * window else 0,
        change.mapped_bytes if ran and change.mapped_bytes >= 256_000 and not thread.native else 0,
    )
