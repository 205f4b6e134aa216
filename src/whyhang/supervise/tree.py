"""The job's processes: starting the command, reaping orphans, and signalling them."""

import contextlib
import ctypes
import errno
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from whyhang.collect import procfs
from whyhang.model import Exit
from whyhang.supervise.signals import CAUGHT, Inheritance

_PR_SET_CHILD_SUBREAPER = 36
_WNOTHREAD = 0x20000000
"""Other threads start py-spy and notifiers, and wait for those themselves."""
_MAX_EXITS = 4096
_KILL_DEADLINE_S = 10.0


class CannotStart(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ProcessTree:
    """Everything below us, except our own helpers. Use it on the main thread."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], helpers: Collection[int], inheritance: Inheritance
    ) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # A shell that replaced itself with us leaves us its children, such as the `tee` of a redirection.
        self._strangers = {(e.pid, e.started) for e in procfs.descendants([os.getpid()], procfs.all_processes())}
        self._helpers = helpers
        self.inheritance = inheritance
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, CAUGHT)  # Or the child could run our handlers before its exec.
        try:
            self._command = _start(command, environment, inheritance)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.exits: dict[int, Exit] = {}

    @property
    def pid(self) -> int:
        return self._command.pid

    @property
    def status(self) -> int | None:
        """The command's, negative for a signal. None until `reap` has seen it end."""
        return self._command.returncode

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG | _WNOTHREAD))[0]:
                self.note_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))
                if ended[0] == self.pid and self.status is None:
                    self._command.returncode = self.exits[self.pid].status

    def note_exit(self, pid: int, status: int | None = None) -> None:
        if status is not None or pid not in self.exits:
            self.exits[pid] = Exit(status, time.time())
        if len(self.exits) > _MAX_EXITS:
            del self.exits[next(iter(self.exits))]

    def processes(self) -> list[procfs.Stat]:
        """Parents before their children."""
        ours = self._own_children()
        table = procfs.all_processes()
        ours |= self._own_children()  # A notifier may start, or end, while the table is read.
        job = {pid: e for pid, e in table.items() if pid not in ours and (pid, e.started) not in self._strangers}
        return procfs.descendants([os.getpid()], job)

    def _own_children(self) -> set[int]:
        us = os.getpid()
        threads = (tid for tid in procfs.listing(f"/proc/{us}/task") if tid != us)
        theirs = {int(pid) for tid in threads for pid in procfs.read(f"/proc/{us}/task/{tid}/children").split()}
        return theirs.union(self._helpers)

    def living(self) -> list[procfs.Stat]:
        self.reap()
        return [entry for entry in self.processes() if not entry.ended or _has_threads(entry.pid)]

    def pass_on(self, number: int, reached_our_group: bool) -> None:
        with contextlib.suppress(OSError):
            if self.status is None and not (reached_our_group and os.getpgid(self.pid) == os.getpgrp()):
                os.kill(self.pid, number)

    def kill(self, to_stop: Callable[[], Sequence[procfs.Stat]]) -> list[int]:
        """Until `doomed` lists none. Returns those that not even KILL could end."""
        deadline = time.monotonic() + _KILL_DEADLINE_S
        while (living := to_stop()) and time.monotonic() < deadline:
            for entry in living:
                send(entry, signal.SIGKILL)
            time.sleep(0.05)
        self.reap()
        return [entry.pid for entry in living]


def _start(command: Sequence[str], environment: Mapping[str, str], inherited: Inheritance) -> "subprocess.Popen[bytes]":
    """The job gets our terminal, process group and open descriptors, as if the shell had started it."""
    try:
        return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=inherited.restore)
    except FileNotFoundError:
        if shutil.which(command[0]):
            raise CannotStart(f"Cannot run {command[0]}: the interpreter on its first line is missing.", 126) from None
        raise CannotStart(f"{command[0]}: command not found.", 127) from None
    except OSError as error:
        if error.errno == errno.ENOEXEC and (script := shutil.which(command[0])) and _is_text(script):
            return _start(["/bin/sh", script, *command[1:]], environment, inherited)
        raise CannotStart(f"Cannot run {command[0]}: {error.strerror}.", 126) from None


def _is_text(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return b"\0" not in stream.read(128)
    return False


def _has_threads(pid: int) -> bool:
    """A process whose first thread has ended reads as a zombie."""
    return len(procfs.listing(f"/proc/{pid}/task")) > 1


def send(entry: procfs.Stat, number: int) -> None:
    """Only to the process that we listed, not to one that has its pid by now."""
    with contextlib.suppress(OSError):
        if (now := procfs.stat(entry.pid)) and now.started == entry.started:
            os.kill(entry.pid, number)
