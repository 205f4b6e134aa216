"""Native frames, from py-spy. Reading them pauses a process, for 0.3 to 2.4 s with py-spy 0.4.4 and torch 2.13."""

import functools
import itertools
import logging
import os
import subprocess
import time
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from whyhang.collect.deadline import Task, seconds_until
from whyhang.collect.profiles import first_complaint
from whyhang.collect.stacks import py_spy
from whyhang.model import Evidence, Gap, Process, Thread

logger = logging.getLogger(__name__)

MAX_PROCESSES = 4
"""How many processes are paused for one report."""
_DEADLINE_S = 20.0
"""How long py-spy gets.

Most of the time goes on reading the symbols of a CUDA build's libraries, beside ranks that spin on every core.
"""
_MARGIN_S = 1
"""The time in which a py-spy that missed its deadline is killed and reaped."""
# These bound the size of what is saved. The name of a C++ template can be very long.
_MAX_FRAMES = 48
_MAX_NAME_CHARS = 120
_MAX_ERROR_CHARS = 200


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None
    """The library of a native frame. A Python frame has none."""


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]


class NativeStacks:
    """The native frames that were read during one stall."""

    def __init__(self) -> None:
        self._frames: dict[tuple[int | None, int | None], list[_Frame]] = {}
        """The native and Python frames of each thread, by its pid and `ident`."""
        self._gaps: list[Gap] = []
        """The last failure, if there was any."""

    def take(self, pids: Collection[int]) -> None:
        """Read the frames of these processes, all at once."""
        end = time.monotonic() + _DEADLINE_S + _MARGIN_S
        tasks = {pid: Task(functools.partial(_dump, pid)) for pid in pids}
        for pid, task in tasks.items():
            what = f"the native frames of process {pid}"
            try:
                threads = task.result(seconds_until(end))
            except (subprocess.TimeoutExpired, TimeoutError):
                logger.debug("py-spy gave no native frames of process %s in time", pid)
                self._gaps = [Gap(what, f"py-spy gave no answer in {_DEADLINE_S:.0f} s")]
            except (OSError, msgspec.MsgspecError) as error:
                logger.debug("No native frames of process %s: %r", pid, error)
                self._gaps = [Gap(what, str(error)[:_MAX_ERROR_CHARS])]
            else:
                for thread in threads:
                    self._frames[pid, thread.thread_id] = thread.frames

    def add_to(self, evidence: Evidence) -> Evidence:
        """Give each thread its native frames, if it is still on the line at which they were read."""
        if not self._frames and not self._gaps:
            return evidence
        processes = []
        for process in evidence.processes:
            threads = tuple(self._with_frames(process, thread) for thread in process.threads)
            processes.append(replace(process, threads=threads))
        return replace(evidence, processes=tuple(processes), gaps=(*evidence.gaps, *self._gaps))

    def _with_frames(self, process: Process, thread: Thread) -> Thread:
        frames = self._frames.get((process.pid, thread.ident), [])
        lines = {(frame.filename, frame.line) for frame in frames}
        if thread.stack and (thread.stack[0].file, thread.stack[0].line) not in lines:
            return thread
        below_python = itertools.takewhile(lambda frame: frame.module, frames[:_MAX_FRAMES])
        stack = tuple((frame.name[:_MAX_NAME_CHARS], os.path.basename(frame.module or "")) for frame in below_python)
        return replace(thread, native_stack=stack)


def _dump(pid: int) -> list[_Thread]:
    """Run py-spy on a process. If py-spy is killed meanwhile, the kernel lets the process go on."""
    command = [py_spy() or "py-spy", "dump", "--native", "--json", "--full-filenames", "--pid", str(pid)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_S, start_new_session=True
    )
    if done.returncode:
        raise OSError(first_complaint(done.stderr))
    return msgspec.json.decode(done.stdout, type=list[_Thread])
