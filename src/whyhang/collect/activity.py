"""Telling work from waiting and polling, by comparing one sample of a process with the last.

This file keeps what each thread has done during a stall. `work.py` has the thresholds.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.counters import Counters
from whyhang.collect.housekeeping import is_log_during_a_stall
from whyhang.collect.sockets import Socket
from whyhang.collect.tasks import TaskMeter
from whyhang.collect.work import BUSY_SHARE, FileTraffic, data_moved, has_computed, is_main_or_trainer
from whyhang.knowledge.stacks import in_training, operation_in, own_frame, rests_in_an_event_loop
from whyhang.model import Activity, Stack, Thread
from whyhang.model.process import HOUSEKEEPING_BYTES_PER_S, HOUSEKEEPING_SHARE
from whyhang.model.states import RENDEZVOUS

_STDOUT_AND_STDERR = (1, 2)
_MAX_STACKS = 256
"""Bounds the memory that one thread takes. After this many, a new stack no longer counts as movement."""
_MIN_WINDOW_S = 0.001
"""Rates are divided by the window, and a window of zero stands for the first sample."""
_COST_OF_A_PAUSE_S = 0.02
"""Far more processor time than it takes a sleeping thread to be stopped and go back to sleep."""
_WAKEUPS_OF_A_PAUSE = 20
"""Far more wake-ups than a pause causes. A thread that waits for the GIL takes as little time, but wakes every 5 ms."""


class _Interval(NamedTuple):
    """What is true of the whole process between two samples."""

    now: float
    window_s: float
    """The time since the last sample, or zero for the first."""
    spins: bool
    """The process waits by spinning, so running shows nothing."""
    syscalls_hidden: bool
    """No thread is ever seen asleep in a system call, so any stack at which it is seen counts."""
    files: FileTraffic
    socket_bytes: dict[str, int]
    """The traffic of each socket, by its name."""
    python_socket_bytes: dict[str, int]
    """The traffic of the sockets on which no native thread waits."""


@dataclasses.dataclass
class _ThreadHistory:
    """What one thread has done during the stall. Each time is of the last sample at which it did so."""

    counters: Counters
    still_since: float
    stack: Stack
    resting_stacks: set[Stack]
    """The stacks at which it has been found asleep."""
    computed_at: float | None = None
    moved_data_at: float | None = None
    advanced_at: float | None = None
    """When it got through a collective, a backward pass or an optimizer step."""
    above_housekeeping_at: float | None = None
    iterated_at: float | None = None
    woke_at: float | None = None
    iterations: set[Hashable] = dataclasses.field(default_factory=set)
    has_moved: bool = False
    awaited: Hashable = None
    """The store's keys or Ray's results for which it last waited."""
    timer_balance: int = 0
    """How much more often it was found asleep on a timer than asleep on anything else."""

    def update(self, thread: Thread, change: Counters, moved: int, *, interval: _Interval) -> None:
        self._note_work(thread, change, moved, interval=interval)
        if change.wakeups:
            self.woke_at = interval.now
        self._note_timer(thread, moved)
        self._note_stack(thread, interval)
        if self._has_advanced(thread, change, interval):
            self.advanced_at = interval.now
        self.stack = thread.stack

    def note_movement(self, now: float) -> None:
        self.still_since = now
        self.has_moved = True

    def activity(self, change: Counters, moved: int, interval: _Interval) -> Activity:
        def ago_s(time: float | None) -> float | None:
            return None if time is None else interval.now - time

        cpu = (change.running_s + change.runnable_s) / interval.window_s if interval.window_s else 0.0
        return Activity(
            window_s=interval.window_s,
            cpu=round(cpu, 3),
            wakeups=change.wakeups,
            data_bytes=moved,
            still_for_s=interval.now - self.still_since,
            computed_ago_s=ago_s(self.computed_at),
            moved_data_ago_s=ago_s(self.moved_data_at),
            advanced_ago_s=ago_s(self.advanced_at),
            strained_ago_s=ago_s(self.above_housekeeping_at),
            paced=self.timer_balance > 0,
            has_moved=self.has_moved,
            iterated_ago_s=ago_s(self.iterated_at),
            woke_ago_s=ago_s(self.woke_at),
        )

    def _note_work(self, thread: Thread, change: Counters, moved: int, *, interval: _Interval) -> None:
        window_s = interval.window_s
        # gVisor counts whole ticks, and its system calls are dear: gloo's idle poller reads as 6% of a core in long
        # bursts.
        is_busy = change.running_s >= BUSY_SHARE * window_s
        may_only_poll = interval.syscalls_hidden and not is_main_or_trainer(thread) and not is_busy
        if window_s and not may_only_poll and has_computed(thread, change, window_s):
            self.computed_at = interval.now
        if moved:
            self.moved_data_at = interval.now

        span_s = max(window_s, 1)
        housekeeping_s = HOUSEKEEPING_SHARE * span_s
        spent_s = change.running_s
        if change.wakeups:  # Only a thread that woke can have reaped the children.
            spent_s += change.children_s
        wanted_s = change.running_s + change.runnable_s
        is_starved = self.computed_at == interval.now and wanted_s >= housekeeping_s
        if is_starved or spent_s >= housekeeping_s or moved >= HOUSEKEEPING_BYTES_PER_S * span_s:
            self.above_housekeeping_at = interval.now

    def _note_timer(self, thread: Thread, moved: int) -> None:
        call = thread.syscall
        if call is None:
            return
        is_fed = bool(call.files and moved)
        if call.timed and call.kind in ("sleep", "futex", "poll") and not is_fed:
            self.timer_balance += 1
        else:
            self.timer_balance -= 1

    def _note_stack(self, thread: Thread, interval: _Interval) -> None:
        """Count a new resting stack as movement.

        A heartbeat thread may be caught awake or in its collective, first or later. So only a thread's second resting
        stack counts, and a side thread's collective does not.
        """
        may_be_asleep = thread.syscall is not None or interval.spins or interval.syscalls_hidden
        rests = may_be_asleep and (is_main_or_trainer(thread) or not operation_in(thread.stack))
        if rests and thread.stack not in self.resting_stacks and len(self.resting_stacks) < _MAX_STACKS:
            if self.resting_stacks:
                self.note_movement(interval.now)
            self.resting_stacks.add(thread.stack)
        # A host that waits for its device stays on one line.
        if interval.spins and thread.syscall is None and thread.stack != self.stack:
            self.still_since = interval.now

    def _has_advanced(self, thread: Thread, change: Counters, interval: _Interval) -> bool:
        """Whether the thread got through the collective, backward pass or optimizer step of the last sample."""
        if not is_main_or_trainer(thread) or not in_training(self.stack) or operation_in(self.stack) in RENDEZVOUS:
            return False
        has_both_stacks = bool(thread.stack and self.stack)
        if has_both_stacks and thread.stack != self.stack and change.running_s > 0:
            return True
        # No timer ends this sleep, so a thread that woke is in a later collective.
        call = thread.syscall
        in_untimed_futex = call is not None and call.kind == "futex" and not call.timed
        sleeps_in_collective = in_untimed_futex and bool(operation_in(thread.stack))
        return sleeps_in_collective and change.wakeups != 0 and not interval.spins


class Meter:
    """Measures the activity of one process's threads through one stall."""

    def __init__(self) -> None:
        self._histories: dict[int, _ThreadHistory] = {}
        self._positions: dict[str, int] = {}
        self._socket_totals: dict[str, int] = {}
        self._sampled_at: float | None = None
        self._syscalls_hidden = not procfs.shows_system_calls()
        self.tasks = TaskMeter()
        self.was_paused = False
        """Whether we have paused the process since the last sample, which wakes every thread."""

    def note_waits(self, now: float, awaited: Mapping[int, Hashable]) -> None:
        """Count a wait for other keys or results as movement. `awaited` has them by tid.

        A loop that gets one after another rests on one line, so its stack shows nothing.
        """
        for tid, what in awaited.items():
            history = self._histories.get(tid)
            if history is None or not what:
                continue
            if history.awaited and what != history.awaited:
                history.note_movement(now)
            history.awaited = what

    def note_iterations(self, now: float, iterations: Mapping[int, Hashable]) -> None:
        """Record where each thread, by tid, is in its loops.

        Only an iteration that was not seen before counts: a poller may go through one list for ever.
        """
        for tid, iteration in iterations.items():
            history = self._histories.get(tid)
            if history is None or not iteration or iteration in history.iterations:
                continue
            if history.iterations:
                history.iterated_at = now
            history.iterations.add(iteration)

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
        """Return the threads, each with its activity since the last call.

        `counters` is by tid, `files` by descriptor, and `positions` and `sockets` by name. `spins` says that the
        process waits by spinning, so that running shows nothing.
        """
        socket_totals = {name: sockets[name].moved for name in files.values() if name in sockets}
        window_s = 0.0
        socket_bytes = {}
        if self._sampled_at is not None:
            window_s = max(now - self._sampled_at, _MIN_WINDOW_S)
            socket_bytes = {name: total - self._socket_totals.get(name, 0) for name, total in socket_totals.items()}
        interval = _Interval(
            now=now,
            window_s=window_s,
            spins=spins,
            syscalls_hidden=self._syscalls_hidden,
            files=self._file_traffic(files, positions),
            socket_bytes=socket_bytes,
            python_socket_bytes=_without_native_sockets(socket_bytes, threads),
        )
        measured = [replace(thread, activity=self._activity(thread, counters, interval)) for thread in threads]

        self._histories = {tid: history for tid, history in self._histories.items() if tid in counters}
        self._positions = positions
        self._socket_totals = socket_totals
        self._sampled_at = now
        self.was_paused = False
        return measured

    def _file_traffic(self, files: Mapping[int, str], positions: Mapping[str, int]) -> FileTraffic:
        logs = {name for fd, name in files.items() if fd in _STDOUT_AND_STDERR or is_log_during_a_stall(name)}
        log_bytes = 0
        data_bytes = 0
        for name, position in positions.items():
            if name not in self._positions:
                continue
            distance = abs(position - self._positions[name])
            if name in logs:
                log_bytes += distance
            else:
                data_bytes += distance
        return FileTraffic(log_bytes=log_bytes, data_bytes=data_bytes)

    def _activity(self, thread: Thread, counters: Mapping[int, Counters], interval: _Interval) -> Activity:
        if thread.tid is None or thread.tid not in counters:
            return Activity(interval.window_s)
        current = counters[thread.tid]
        if thread.tid not in self._histories:
            self._histories[thread.tid] = _ThreadHistory(
                counters=current,
                still_since=interval.now,
                stack=thread.stack,
                resting_stacks={thread.stack} if is_main_or_trainer(thread) else set(),
                woke_at=interval.now if interval.window_s else None,
            )
        history = self._histories[thread.tid]
        if self.was_paused and _is_only_a_pause(current.since(history.counters)):
            history.counters = current
        change = current.since(history.counters)
        history.counters = current

        moved = 0
        if interval.window_s:
            socket_bytes = _credited_socket_bytes(thread, change, interval)
            moved = data_moved(
                thread, change, window_s=interval.window_s, files=interval.files, socket_bytes=socket_bytes
            )
        history.update(thread, change, moved, interval=interval)
        return history.activity(change, moved, interval)


def _is_only_a_pause(change: Counters) -> bool:
    return change.running_s < _COST_OF_A_PAUSE_S and change.wakeups < _WAKEUPS_OF_A_PAUSE


def _without_native_sockets(socket_bytes: Mapping[str, int], threads: Sequence[Thread]) -> dict[str, int]:
    """Leave out the sockets on which a native thread waits.

    Gloo's own thread watches its sockets, so a heartbeat's collectives are no work of the thread that calls them.
    """
    watched: set[str] = set()
    for thread in threads:
        if thread.native and thread.syscall:
            watched.update(thread.syscall.files)
    return {name: size for name, size in socket_bytes.items() if name not in watched}


def _credited_socket_bytes(thread: Thread, change: Counters, interval: _Interval) -> dict[str, int]:
    """Return the traffic that may be this thread's, by socket."""
    if thread.syscall and _uses_zeromq(thread, change):
        relayed = {name: interval.socket_bytes.get(name, 0) for name in thread.syscall.files}
        return interval.python_socket_bytes | relayed
    return interval.socket_bytes if thread.native else interval.python_socket_bytes


def _uses_zeromq(thread: Thread, change: Counters) -> bool:
    """Whether a thread is credited with all of ZeroMQ's traffic.

    That includes heartbeats, so the thread has to be the user's and to have woken.
    """
    if thread.syscall is None or not thread.syscall.zeromq or change.wakeups <= 0:
        return False
    return own_frame(thread.stack) is not None and not rests_in_an_event_loop(thread.stack)
