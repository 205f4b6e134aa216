"""Many stacks of one process in a row, with py-spy. It never pauses the process, and never takes its GIL."""

import logging
import os
import re
import signal
import subprocess
import tempfile
from typing import NamedTuple

import msgspec

from whyhang.collect.stacks import py_spy
from whyhang.model import Frame, Stack
from whyhang.model.debugging import suppressed
from whyhang.model.text import as_text

logger = logging.getLogger(__name__)

_ENDING_S = 3.0
"""How long py-spy gets to write its file and exit."""
_LAST_GAPS = 12
"""How many gaps between samples py-spy gets on top of that, to notice SIGINT.

After SIGINT, py-spy 0.4 sleeps twice more, for exponential times with a mean of one gap between samples. The two last
longer than this many gaps once in 10,000 times.
"""
_MAX_OUTPUT_BYTES = 256 << 20
_MAX_COMPLAINT_CHARS = 200
_TITLE = re.compile(r'(?:Process (?P<pid>\d+) )?Thread (?P<tid>\w+)(?: "(?P<name>.*)")?', re.S)
"""The title that py-spy 0.4 gives to a thread's profile."""


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Profile(msgspec.Struct):
    name: str
    samples: list[tuple[int, ...]]
    """Each stack, outermost frame first, as indexes into the shared frames."""


class _Speedscope(msgspec.Struct):
    """The parts of speedscope's file format that we read."""

    shared: _Shared
    profiles: list[_Profile]


class Trace(NamedTuple):
    """One thread's stacks, in the order in which they were taken."""

    pid: int
    main: bool
    stacks: list[Stack]


class Profiler:
    """One run of `py-spy record`, which starts at once."""

    def __init__(self, pid: int, *, rate_hz: int, limit_s: float, with_children: bool) -> None:
        """Start py-spy, or raise OSError. It ends by itself after `limit_s`, so it cannot outlive us for long."""
        program = py_spy()
        if program is None:
            raise OSError(0, "py-spy is not installed")
        self._pid = pid
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._deadline_s = _ENDING_S + _LAST_GAPS / rate_hz
        command = [program, "record", "--nonblocking", "--idle", "--full-filenames"]
        if with_children:
            command.append("--subprocesses")
        command += ["--rate", str(rate_hz), "--duration", str(round(limit_s)), "--format", "speedscope"]
        command += ["--output", f"/proc/self/fd/{self._output.fileno()}", "--pid", str(pid)]
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[self._output.fileno()],
            start_new_session=True,
        )

    def stop(self) -> None:
        """Ask py-spy to write what it has, and to exit."""
        self._child.send_signal(signal.SIGINT)

    def close(self) -> None:
        self._child.kill()
        with suppressed(subprocess.TimeoutExpired, ValueError):
            self._child.communicate(timeout=_ENDING_S)
        self._output.close()

    def traces(self) -> list[Trace]:
        """Return the trace of each thread, or raise OSError. Call `stop` first."""
        saved = self._read_output()
        frames = [Frame(one.file or "", one.line or 0, one.name.rpartition(".")[2]) for one in saved.shared.frames]
        return [self._trace(profile, frames) for profile in saved.profiles]

    def _read_output(self) -> _Speedscope:
        try:
            _, stderr = self._child.communicate(timeout=self._deadline_s)
        except subprocess.TimeoutExpired:
            raise OSError(0, "py-spy gave no answer") from None
        try:
            return msgspec.json.decode(os.pread(self._output.fileno(), _MAX_OUTPUT_BYTES, 0), type=_Speedscope)
        except (msgspec.MsgspecError, UnicodeError) as error:
            logger.debug("py-spy's profile of process %s cannot be read (%r). It said: %r", self._pid, error, stderr)
            raise OSError(0, first_complaint(stderr)[:_MAX_COMPLAINT_CHARS]) from None

    def _trace(self, profile: _Profile, frames: list[Frame]) -> Trace:
        title = _TITLE.fullmatch(profile.name)
        pid = int(title["pid"]) if title and title["pid"] else self._pid
        is_main = title is not None and (title["name"] == "MainThread" or title["tid"] == str(pid))
        stacks = {}
        for sample in set(profile.samples):
            # A frame without a file is py-spy's own, and names a process.
            stacks[sample] = tuple(frames[index] for index in reversed(sample) if frames[index].file)
        return Trace(pid=pid, main=is_main, stacks=[stacks[sample] for sample in profile.samples if stacks[sample]])


def first_complaint(stderr: bytes) -> str:
    """Return the line in which py-spy says why it failed."""
    lines = as_text(stderr).strip().splitlines()
    return lines[0] if lines else "py-spy failed"
