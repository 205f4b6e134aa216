"""Many stacks of one process in a row, with py-spy. It never pauses the process, and never takes its GIL."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from typing import NamedTuple

import msgspec

from whyhang.collect.stacks import py_spy
from whyhang.model import Frame, Stack
from whyhang.model.text import as_text

_ENDING_S = 3.0
_LAST_GAPS = 12
"""After SIGINT, py-spy 0.4 sleeps twice more, for exponential times with a mean of one gap between samples.
The two last longer than this many gaps once in 10,000 times."""
_TITLE = re.compile(r'(?:Process (\d+) )?Thread (\w+)(?: "(.*)")?', re.S)
"""As py-spy 0.4 names a thread."""


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Profile(msgspec.Struct):
    name: str
    samples: list[tuple[int, ...]]


class _Speedscope(msgspec.Struct):
    shared: _Shared
    profiles: list[_Profile]


class Trace(NamedTuple):
    """One thread's stacks, in the order in which they were taken."""

    pid: int
    main: bool
    stacks: list[Stack]


class Profiler:
    def __init__(self, pid: int, rate_hz: int, limit_s: float, with_children: bool) -> None:
        """It ends by itself after `limit_s`, so it cannot outlive us for long. Raises OSError."""
        if (program := py_spy()) is None:
            raise OSError(0, "py-spy is not installed")
        self._pid, self._output = pid, tempfile.TemporaryFile()  # noqa: SIM115
        self._answer_s = _ENDING_S + _LAST_GAPS / rate_hz
        options = ["--nonblocking", "--idle", "--full-filenames", *["--subprocesses"] * with_children]
        options += ["--rate", str(rate_hz), "--duration", str(round(limit_s)), "--format", "speedscope"]
        self._child = subprocess.Popen(
            [program, "record", *options, "--output", f"/proc/self/fd/{self._output.fileno()}", "--pid", str(pid)],
            stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
            pass_fds=[self._output.fileno()], start_new_session=True,
        )  # fmt: skip

    def stop(self) -> None:
        self._child.send_signal(signal.SIGINT)

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
            self._child.communicate(timeout=_ENDING_S)
        self._output.close()

    def traces(self) -> list[Trace]:
        """After `stop`. Raises OSError."""
        try:
            complaint = as_text(self._child.communicate(timeout=self._answer_s)[1])
        except subprocess.TimeoutExpired:
            raise OSError(0, "py-spy gave no answer") from None
        try:
            saved = msgspec.json.decode(os.pread(self._output.fileno(), 1 << 28, 0), type=_Speedscope)
        except (msgspec.MsgspecError, UnicodeError):
            raise OSError(0, (complaint.strip().splitlines() or ["py-spy failed"])[0][:200]) from None
        frames = [Frame(one.file or "", one.line or 0, one.name.rpartition(".")[2]) for one in saved.shared.frames]
        traces = []
        for profile in saved.profiles:
            title = _TITLE.fullmatch(profile.name)
            pid = int(title[1]) if title and title[1] else self._pid
            # A frame without a file is py-spy's own, and names a process.
            known = {one: tuple(frames[n] for n in one[::-1] if frames[n].file) for one in set(profile.samples)}
            is_main = title is not None and (title[3] == "MainThread" or title[2] == str(pid))
            traces.append(Trace(pid, is_main, [known[one] for one in profile.samples if known[one]]))
        return traces
