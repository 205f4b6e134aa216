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

from . import counters, flight, starts, timings
from .cells import write_cells
from .devices import Resumptions
from .dropped_handles import dropped_handles
from .engine_requests import describe_engine, engine_status
from .engine_state import DETAILS_A_TICK
from .errors import record_errors, uncaught_error
from .firsts import update_firsts
from .patching import harmless
from .recorder import RECORDER
from .state import FOLDER, STATE, Json, write
from .tasks import describe_tasks, record_failed_tasks
from .threads import describe_threads, frames_of_threads

TICK_S = 0.5
_SUPERVISOR = "/proc/" + os.environ.get("WHYHANG_PROBE_SUPERVISOR", "0")
_SETTLING_S = 0.5
"""The time after which a thread that makes a group or its first call is taken to be waiting for other ranks."""


class _Reporter:
    def __init__(self) -> None:
        self.busy = _thread.allocate_lock()
        self.closed = False
        self._written: Optional[Json] = None
        self._unwritten: Optional[int] = None
        """While the counters cannot be written, a number that grows with them."""
        self._iterations: Optional[int] = None
        self._answered = 0.0
        self._collectives = 0
        self._ticks_without_step = 0
        self._death: Optional[Json] = None
        self._work_at_death: Optional[int] = None
        self._resumptions = Resumptions()

    def run(self) -> None:
        name = _attempt("the thread's name", counters.ThreadName)
        while os.path.isdir(FOLDER) or os.path.isdir(_SUPERVISOR):
            with self.busy:
                if self.closed:
                    return
                self.write_status()
                _attempt("the thread's name", lambda: self._show_unwritten(name))
                _attempt("snapshots", self._answer)
            self._rest()

    def _rest(self) -> None:
        end = time.monotonic() + TICK_S
        is_asked = RECORDER.on_device and STATE.joined and timings.is_asked()
        while is_asked and time.monotonic() < end:
            time.sleep(timings.gap_s())
            with self.busy:
                if not self.closed and _may_poll():
                    _attempt("the Flight Recorder", timings.check_the_queue)
        time.sleep(max(end - time.monotonic(), 0))

    def write_status(self) -> None:
        """Each part fails alone: without its counters, a job would look stalled."""
        if STATE.reporting:
            _attempt("progress counters", self._write_counters)
        _attempt("the journals", RECORDER.review_journals)
        if not self.closed:
            _attempt("the main thread's end", self._follow_the_main_thread)
        if STATE.unsaved:
            _attempt("facts", STATE.save)

    def _follow_the_main_thread(self) -> None:
        """Take the main thread's death for the process's, unless another thread goes on training."""
        if self._work_at_death is None and uncaught_error() is not None:
            self._work_at_death = _work()
            self._death = record_errors(uncaught_error(), "fatal", None, threading.main_thread().ident)
        elif self._death is not None and _work() != self._work_at_death:
            self._death["fate"] = "ended_thread"
            self._death = None
            STATE.unsaved = True

    def _write_counters(self) -> None:
        engine = STATE.engine
        engine.details_left = DETAILS_A_TICK
        served = (engine.steps or 0) + engine.control_calls
        # An engine's processes also pass messages and collectives while it computes nothing.
        iterations = served if engine.only_serves else _work() + STATE.transfers + served
        self._ticks_without_step = self._ticks_without_step + 1 if iterations == self._iterations else 0
        self._iterations = iterations
        if STATE.joined and not engine.only_serves and _may_poll():
            doubt = self._ticks_without_step >= 2
            self._collectives = _attempt("the Flight Recorder", lambda: flight.completed(doubt)) or 0
        side_batches = sum(list(STATE.side_batches.values()))
        status = {
            "steps": STATE.steps,
            "batches": STATE.batches or side_batches,
            "passes": STATE.passes if STATE.batches else STATE.passes + STATE.side_passes,
            "backwards": STATE.backwards,
            "iterations": iterations,
            "collectives": self._collectives,
            "on_device": RECORDER.on_device,
            **timings.timings(),
            **(_attempt("an engine's requests", engine_status) or {}),
        }
        if status == self._written:
            return
        if counters.write_status(status):
            STATE.unsaved |= self._unwritten is not None
            self._written = status
            self._unwritten = None
        else:  # No capture will say whose batches they are, so all count.
            self._written = None
            self._unwritten = iterations + side_batches + self._collectives

    def _show_unwritten(self, name: counters.ThreadName) -> None:
        if self._unwritten is None:
            name.restore()
        else:
            name.show(self._unwritten)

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
        update_firsts()
        snapshot = {
            "asked": asked,
            "time": time.time(),
            "trainer": STATE.trainer,
            "reporter": threading.get_ident(),
            "threads": threads,
            "side_batches": dict(STATE.side_batches),
            "tasks": tasks,
            "actors": _attempt("Ray's actors", _actors) or [],
            "recorder": RECORDER.snapshot(),
            "dropped_handles": dropped_handles(),
            "serving": _attempt("an engine's requests", describe_engine),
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


def _work() -> int:
    """Backward passes count for a loop that updates its weights by hand."""
    return STATE.batches + (STATE.steps or STATE.backwards)


def _save_dumps(hung: bool, old_nccl: bool) -> List[str]:
    return _attempt("the Flight Recorder", lambda: flight.save(hung, old_nccl)) or []


def _changing_groups() -> Dict[int, float]:
    """Return since when each thread has been making a group, or a group's first call.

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
    """Start the probe's thread. This waits for training to begin, so launchers and loader workers get none."""
    STATE.reporting = True
    start_answering()
    if "start answering" in STATE.failures:  # No thread could be started, so none will say so later.
        STATE.save()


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
    if not STATE.has_torch:
        STATE.trainer = threading.main_thread().ident or 0
        atexit.register(finish_reporting)
    start_thread(_reporter.run)


def start_thread(function: Callable[[], None]) -> None:
    """A bare thread is not in `threading.enumerate()`. With every signal blocked, it takes none from the job."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:  # Setting the mask runs pending handlers, and one may raise.
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        _thread.start_new_thread(function, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@harmless
def finish_reporting() -> None:
    """A thread that is inside torch while the interpreter ends would abort the process."""
    if STATE.pid != os.getpid():
        return
    record_errors(uncaught_error(), "fatal")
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
