"""The probe's thread: it writes the counters, and a snapshot when the supervisor asks for one."""

import _thread
import atexit
import json
import os
import signal
import sys
import threading
import time
from typing import Any, Callable, Dict, List, Optional

from . import flight, starts, timings
from .cells import is_a_kernel, write_cells
from .devices import Resumptions
from .errors import record_errors
from .patching import harmless
from .recorder import RECORDER
from .state import FOLDER, STATE, Json, remove, write
from .tasks import describe_tasks, record_failed_tasks, watch_lost_tasks
from .threads import describe_threads, frames_of_threads

TICK_S = 0.5
STATUS_BYTES = 256
_SETTLING_S = 0.5
"""After this long, a thread that makes a group or its first call is taken to be waiting for other ranks."""


class _Reporter:
    def __init__(self) -> None:
        self.busy = _thread.allocate_lock()
        self.closed = False
        self._written: Optional[Json] = None
        self._answered = 0.0
        self._collectives = 0
        self._ticks_without_step = 0
        self._fatal_seen = False
        self._resumptions = Resumptions()

    def run(self) -> None:
        while os.path.isdir(FOLDER):
            with self.busy:
                if self.closed:
                    return
                _attempt("progress counters", self.write_status)
                _attempt("snapshots", self._answer)
            self._rest()

    def _rest(self) -> None:
        end = time.monotonic() + TICK_S
        is_asked = RECORDER.on_device and STATE.joined and timings.is_asked()
        while is_asked and time.monotonic() < end:
            time.sleep(timings.gap_s())
            with self.busy:
                if not self.closed and _may_poll():
                    _attempt("the Flight Recorder", timings.look_at_the_queue)
        time.sleep(max(end - time.monotonic(), 0))

    def write_status(self) -> None:
        if STATE.reporting:
            self._write_counters()
        if not self._fatal_seen and getattr(sys, "last_value", None) is not None and not is_a_kernel():
            self._fatal_seen = True
            record_errors(sys.last_value, "fatal")
        if STATE.unsaved:
            STATE.save()

    def _write_counters(self) -> None:
        # Backward passes count for a loop that updates its weights by hand.
        turns = STATE.batches + STATE.transfers + (STATE.steps or STATE.backwards)
        self._ticks_without_step = self._ticks_without_step + 1 if turns == (self._written or {}).get("turns") else 0
        if STATE.joined and _may_poll():
            doubt = self._ticks_without_step >= 2
            self._collectives = _attempt("the Flight Recorder", lambda: flight.completed(doubt)) or 0
        status = {
            "steps": STATE.steps,
            "batches": STATE.batches,
            "passes": STATE.passes,
            "turns": turns,
            "collectives": self._collectives,
            "on_device": RECORDER.on_device,
            **timings.timings(),
        }
        if status != self._written:
            data = json.dumps(status).ljust(STATUS_BYTES).encode()
            if not self._write_in_place(data):
                # With facts and no counters we would look stalled. With neither, we are watched from outside.
                remove(os.path.join(FOLDER, f"{STATE.pid}.facts"))
                STATE.unsaved = self._write_in_place(data)
            self._written = status

    def _write_in_place(self, data: bytes) -> bool:
        """No descriptor is kept, because programs close and reuse descriptors that they do not know."""
        try:
            descriptor = os.open(os.path.join(FOLDER, f"{STATE.pid}.status"), os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.pwrite(descriptor, data, 0)
            finally:
                os.close(descriptor)
        except OSError:
            return False
        return True

    def _answer(self) -> None:
        try:
            asked = os.stat(os.path.join(FOLDER, "request")).st_mtime
        except OSError:
            return
        if asked != self._answered and asked > time.time() - 60:
            self._answered = asked
            self.write_snapshot(asked)

    def write_snapshot(self, asked: Optional[float]) -> None:
        hung = bool(asked) and os.path.exists(os.path.join(FOLDER, "hung"))
        may_dump = STATE.joined and _wait_until_settled()
        dumps = _save_dumps(hung, old_nccl=False) if may_dump else []
        frames = (asked and _attempt("stacks", frames_of_threads)) or {}
        threads = _attempt("stacks", lambda: describe_threads(frames)) or []
        tasks = (threads and _attempt("asyncio's tasks", lambda: describe_tasks(frames, threads))) or []
        frames.clear()  # A frame holds the job's tensors.
        _attempt("the errors of asyncio's tasks", record_failed_tasks)
        stacks = [entry["stack"] for entry in (*threads, *tasks, *list(STATE.errors.values()))]
        _attempt("a notebook's cells", lambda: write_cells(place[0] for stack in stacks for place in stack))
        snapshot = {
            "asked": asked,
            "time": time.time(),
            "trainer": STATE.trainer,
            "reporter": threading.get_ident(),
            "threads": threads,
            "tasks": tasks,
            "actors": _attempt("Ray's actors", _actors) or [],
            "recorder": RECORDER.snapshot(),
            "dumps": dumps,
            "step_times": list(STATE.step_times),
            "captured_collectives": STATE.captured_collectives,
            "resumptions": asked and _attempt("the main thread's activity", self._resumptions.count),
        }
        STATE.save()
        if may_dump and asked and _attempt("the Flight Recorder", flight.dump_asks_cuda):
            # That dump holds the GIL, and a query can block (`finishedGPUExecutionInternal`, torch 2.14).
            write("stacks", json.dumps(snapshot).encode())
        if may_dump:
            dumps += _save_dumps(hung, old_nccl=True)
        snapshot["reached"] = (asked and _attempt("the starts of collectives", starts.reached)) or {}
        write("snapshot", json.dumps(snapshot).encode())


def _save_dumps(hung: bool, old_nccl: bool) -> List[str]:
    return _attempt("the Flight Recorder", lambda: flight.save(hung, old_nccl)) or []


def _changing_groups() -> Dict[int, float]:
    """By thread, since when it has been making a group, or a group's first call.

    Both add to maps that torch reads without a lock for a recorder's status (`getPgStatus`, torch 2.13 to 2.16).
    """
    return {**RECORDER.first_calls(), **STATE.making}


def _is_settled() -> bool:
    return all(time.time() - since > _SETTLING_S for since in _changing_groups().values())


def _may_poll() -> bool:
    """Another thread's change holds the polls back only briefly, since training may go on beside it."""
    return STATE.trainer not in _changing_groups() and _is_settled()


def _wait_until_settled() -> bool:
    deadline = time.monotonic() + _SETTLING_S
    while not _is_settled() and time.monotonic() < deadline:
        time.sleep(_SETTLING_S / 20)
    return _is_settled()


def _actors() -> List[str]:
    """The id of the actor that this process is. In Ray 2.61 a driver's table is empty."""
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return [actor.hex() for actor in list(getattr(worker, "actors", ()))]


def _attempt(part: str, function: Callable[[], Any]) -> Any:
    if part not in STATE.failures:
        try:
            return function()
        except MemoryError:
            pass
        except Exception as error:
            STATE.fail(part, error)
    return None


_reporter = _Reporter()


@harmless
def start_reporting() -> None:
    """Called at the first sign of training, so launchers and loader workers never get a thread."""
    STATE.reporting = True
    start_answering()


@harmless
def start_answering() -> None:
    """Also for a process that has no counters, but waits in ways that only we can see: in an event loop, or in Ray."""
    global _reporter
    if STATE.answering:
        return
    STATE.answering = True
    _reporter = _Reporter()
    if not STATE.reporting:
        STATE.unsaved = write("answers", b"")
        watch_lost_tasks()
    if not STATE.has_torch:
        STATE.trainer = threading.main_thread().ident or 0
        atexit.register(finish_reporting)
    # A bare thread is not in `threading.enumerate()`. With every signal blocked, it takes none from the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
    try:
        _thread.start_new_thread(_reporter.run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@harmless
def finish_reporting() -> None:
    """A thread that is inside torch while the interpreter ends would abort the process."""
    if STATE.pid != os.getpid():
        return
    if not is_a_kernel():
        record_errors(getattr(sys, "last_value", None), "fatal")
    if STATE.answering and not _reporter.closed and _reporter.busy.acquire(timeout=5):
        try:
            _reporter.closed = True
            STATE.finished_at = STATE.finished_at or time.time()
            _reporter.write_status()
            _reporter.write_snapshot(None)
        finally:
            _reporter.busy.release()


@harmless
def note_return() -> None:
    """A multiprocessing child runs no exit handlers if it was forked, and may yet hang on its threads."""
    if STATE.reporting and _reporter.busy.acquire(timeout=5):
        try:
            STATE.finished_at = time.time()
            _reporter.write_status()
            _reporter.write_snapshot(None)
        finally:
            _reporter.busy.release()
