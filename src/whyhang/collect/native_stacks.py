"""Native frames, from py-spy. Reading them pauses a process, for 0.3 to 2.4 s with py-spy 0.4.4 and torch 2.13."""

import functools
import itertools
import os
import subprocess
import time
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from whyhang.collect.deadline import Task
from whyhang.collect.stacks import py_spy
from whyhang.model import Evidence, Gap, Process, Thread
from whyhang.model.text import as_text

MAX_PROCESSES = 4
_DEADLINE_S = 20.0
"""Most of the time goes on reading the symbols of a CUDA build's libraries, beside ranks that spin on every core."""
_MAX_FRAMES, _MAX_NAME = 48, 120


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int
    module: str | None = None


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]


class NativeStacks:
    def __init__(self) -> None:
        self._frames: dict[tuple[int | None, int | None], list[_Frame]] = {}
        self._gaps: list[Gap] = []

    def take(self, pids: Collection[int]) -> None:
        deadline = time.monotonic() + _DEADLINE_S + 1
        for pid, task in [(pid, Task(functools.partial(_dump, pid))) for pid in pids]:
            what = f"the native frames of process {pid}"
            try:
                threads = task.result(max(deadline - time.monotonic(), 0))
            except (subprocess.TimeoutExpired, TimeoutError):
                self._gaps = [Gap(what, f"py-spy gave no answer in {_DEADLINE_S:.0f} s")]
            except (OSError, msgspec.MsgspecError) as error:
                self._gaps = [Gap(what, str(error)[:200])]
            else:
                self._frames |= {(pid, thread.thread_id): thread.frames for thread in threads}

    def add_to(self, evidence: Evidence) -> Evidence:
        if not self._frames and not self._gaps:
            return evidence
        processes = tuple(replace(p, threads=tuple(self._with(p, t) for t in p.threads)) for p in evidence.processes)
        return replace(evidence, processes=processes, gaps=(*evidence.gaps, *self._gaps))

    def _with(self, process: Process, thread: Thread) -> Thread:
        frames = self._frames.get((process.pid, thread.ident), [])
        inner = list(itertools.takewhile(lambda frame: frame.module, frames))
        places = {(frame.filename, frame.line) for frame in frames}
        if any((frame.file, frame.line) not in places for frame in thread.stack[:1]):
            return thread
        named = ((frame.name[:_MAX_NAME], os.path.basename(frame.module or "")) for frame in inner[:_MAX_FRAMES])
        return replace(thread, native_stack=tuple(named))


def _dump(pid: int) -> list[_Thread]:
    """If py-spy is killed meanwhile, the kernel lets the process go on."""
    command = [py_spy() or "py-spy", "dump", "--native", "--json", "--full-filenames", "--pid", str(pid)]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_DEADLINE_S, start_new_session=True
    )
    if done.returncode:
        raise OSError((as_text(done.stderr).strip().splitlines() or ["py-spy failed"])[0])
    return msgspec.json.decode(done.stdout, type=list[_Thread])
