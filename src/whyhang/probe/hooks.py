"""Where the probe takes hold of a process that has just imported torch."""

import atexit
import ctypes
import multiprocessing.popen_fork
import multiprocessing.process
import multiprocessing.util
import os
import subprocess
import sys
import threading
import time
from types import FrameType
from typing import Any, Optional

from .captures import watch_captures
from .ddp import note_failed_backward, record_reductions
from .devices import note_devices
from .errors import record_errors, stop_watching_caught_errors, watch_caught_errors, watched
from .first_log import UNWRITTEN, write_firsts
from .groups import watch_groups
from .parked import watch_parked_errors
from .patching import Function, harmless, hide_the_probe_from_dynamo, is_compiling, is_traced, replace
from .pre_hooks import CALLERS, remove_pre_hooks
from .recorder import RECORDER
from .reporter import finish_reporting, note_return, start_reporting
from .rpc import watch_rpc
from .side_groups import watch_side_groups
from .state import STATE
from .stores import watch_stores
from .threads import watch_threads

_PR_SET_PTRACER = 0x59616D61
_MAX_CHILD_EXITS = 256
_MAX_NESTING = 6
_NOW_AND_THEN = 31


def install() -> None:
    torch = sys.modules["torch"]
    STATE.has_torch = True
    _allow_tracing()
    hide_the_probe_from_dynamo()
    for watch in (_count_steps, _count_batches, _count_backwards, watch_groups, watch_captures, watch_parked_errors):
        watch(torch)
    for watch in (watch_rpc, watch_side_groups, watch_stores, watch_threads, watch_caught_errors):
        watch(torch)
    _watch_processes()
    if "WHYHANG_CHECK_PLAN" in os.environ:
        from .check.progress import watch_steps

        watch_steps(torch)
    atexit.register(remove_pre_hooks)
    atexit.register(finish_reporting)
    atexit.register(stop_watching_caught_errors)
    STATE.save()


@harmless
def _allow_tracing() -> None:
    """Yama lets only ancestors read a process, and py-spy is a child of the supervisor. This lets it in."""
    if os.path.exists("/proc/sys/kernel/yama") and "WHYHANG_PROBE_SUPERVISOR" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(os.environ["WHYHANG_PROBE_SUPERVISOR"])), 0, 0, 0)


def _is_nested(step: FrameType) -> bool:
    """An optimizer that wraps another, as ZeRO and Lookahead do, makes one step and not two."""
    frame = step.f_back
    for _ in range(_MAX_NESTING):
        if frame is None or frame.f_code is step.f_code:
            return frame is not None
        frame = frame.f_back
    return False


@harmless
def _note_step() -> bool:
    """Do what only some steps need. Return whether this one counts."""
    if is_compiling():
        return False
    if _is_nested(sys._getframe(3)):  # Past the guard and the hook, to the caller of the hook.
        STATE.nests_optimizers = True
        return False
    if UNWRITTEN:  # The process may be aborted before it is asked for them.
        write_firsts()
    if not STATE.steps & (STATE.steps + 1):  # At each power of two.
        note_devices()
    if not STATE.reporting:
        start_reporting()
    return True


@harmless
def _count_steps(torch: Any) -> None:
    def after_step(*_: Any) -> None:
        if is_traced():
            return
        # With the cold caches of a training step, functions and frames are dear. So most steps are only counted.
        steps = STATE.steps
        is_due = steps < _NOW_AND_THEN or not steps % _NOW_AND_THEN or not steps & (steps + 1)
        if (is_due or STATE.nests_optimizers or UNWRITTEN) and not _note_step():
            return
        STATE.steps = steps + 1
        STATE.trainer = threading.get_ident()
        STATE.step_times.append(time.time())

    def stepping(original: Function) -> Function:
        run = watched(original)

        def step(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            after_step()
            return result

        return step

    def constructing(original: Function) -> Function:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            watch_optimizers(type(self))

        return init

    @harmless
    def watch_optimizers(kind: type) -> None:
        replace(kind, "step", stepping)

    register = getattr(sys.modules["torch.optim.optimizer"], "register_optimizer_step_post_hook", None)
    if register:
        register(after_step)
    else:
        replace(torch.optim.Optimizer, "__init__", constructing)


def _is_a_side_thread() -> bool:
    """Another thread trains. Whether this one feeds that, or only draws previews, is for the supervisor to judge."""
    if threading.get_ident() == STATE.trainer:
        return False
    has_trained = STATE.rank is not None or STATE.steps or STATE.backwards
    return bool(has_trained) and STATE.trainer in threading._active  # type: ignore[attr-defined]


@harmless
def _note_side_batches() -> None:
    thread = threading.get_ident()
    counts = STATE.side_batches
    counts[thread] = counts.get(thread, 0) + 1
    if not counts[thread] & (counts[thread] - 1):
        note_devices()


@harmless
def _count_batches(torch: Any) -> None:
    def fetching(original: Function) -> Function:
        def next_batch(self: Any) -> Any:
            if not STATE.reporting:
                start_reporting()
            try:
                batch = original(self)
            except Exception as error:
                if not is_compiling():
                    record_errors(error, "caught")
                raise
            if threading.get_ident() != STATE.trainer and _is_a_side_thread():
                _note_side_batches()
                return batch
            STATE.batches += 1
            if not STATE.batches & (STATE.batches - 1):
                note_devices()
            return batch

        return next_batch

    def beginning(original: Function) -> Function:
        def begin(self: Any) -> Any:
            if _is_a_side_thread():
                STATE.side_passes += 1
            else:
                STATE.passes += 1
            return original(self)

        return begin

    module = sys.modules["torch.utils.data.dataloader"]
    replace(module.DataLoader, "__iter__", beginning)
    for name, kind in list(vars(module).items()):
        if name.endswith("DataLoaderIter") and "__next__" in vars(kind):
            replace(kind, "__next__", fetching)


@harmless
def _count_backwards(torch: Any) -> None:
    def running(original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            if not STATE.reporting:
                start_reporting()
            reduction = record_reductions()
            try:
                if reduction is None:
                    result = original(*args, **kwargs)
                else:
                    with reduction:
                        result = original(*args, **kwargs)
            except Exception as error:
                record_errors(error, "caught")
                note_failed_backward(error)
                raise
            STATE.backwards += 1
            return result

        return backward

    name = "_engine_run_backward" if hasattr(torch.autograd, "_engine_run_backward") else "backward"
    replace(torch.autograd, name, running)


@harmless
def _start_afresh() -> None:
    STATE.reset()
    RECORDER.reset()
    CALLERS.clear()
    _allow_tracing()


@harmless
def _note_child_exits(child: Any) -> None:
    """A launcher reaps its ranks, so only it knows how one ended. `child` is either kind of `Popen`."""
    pid = str(child.pid)
    if pid in STATE.child_exits:
        return
    if len(STATE.child_exits) >= _MAX_CHILD_EXITS:
        del STATE.child_exits[next(iter(STATE.child_exits))]
    STATE.child_exits[pid] = child.returncode
    STATE.failed_children.append((child.pid, child.returncode, time.time(), _program_of(child)))
    STATE.save()


def _program_of(child: Any) -> Optional[str]:
    """Return the name of a subprocess's program, or None for a child of `multiprocessing`."""
    command = getattr(child, "args", None)
    if command is None:
        return None
    if isinstance(command, (str, bytes)):
        return "sh" if " " in os.fsdecode(command) else os.path.basename(os.fsdecode(command))
    return os.path.basename(os.fsdecode(command[0])) if isinstance(command, (list, tuple)) else ""


@harmless
def _watch_processes() -> None:
    def running(original: Function) -> Function:
        def run(self: Any) -> Any:
            try:
                return original(self)
            except BaseException as error:
                # mp.spawn stores a rank's error for the parent, and then exits.
                cause = error.__context__ if isinstance(error, SystemExit) and error.code else error
                record_errors(cause, "fatal")
                if isinstance(error, SystemExit) and not error.code:
                    record_errors(error.__context__, "caught")
                raise
            finally:
                note_return()

        return run

    def reaping(original: Function) -> Function:
        def reap(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            if self.returncode:
                _note_child_exits(self)
            return result

        return reap

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_afresh)
    else:
        multiprocessing.util.register_after_fork(STATE, lambda state: _start_afresh())
    replace(multiprocessing.process.BaseProcess, "run", running)
    replace(multiprocessing.popen_fork.Popen, "poll", reaping)
    replace(subprocess.Popen, "_handle_exitstatus", reaping)
