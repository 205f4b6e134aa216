"""Telling someone who is not at the terminal. Each notifier is a process of its own, which may fail or hang."""

import importlib.util
import math
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import IO

import msgspec

from whyhang.cluster.launching import module_command
from whyhang.collect.deadline import wait_until
from whyhang.model import InputError
from whyhang.model.debugging import suppressed
from whyhang.model.secrets import scrub
from whyhang.model.text import as_text
from whyhang.supervise.outputs import say

SECRET_VARIABLES = ("WHYHANG_NOTIFY", "WHYHANG_NOTIFY_COMMAND")
"""The variables that may hold a token, and that the job is not given."""
DEADLINE_S = 60.0
"""How long a notifier may take over one message."""
DEADLINE_AT_EXIT_S = 10.0
"""How long the notifiers may hold up our exit."""
_KILL_DEADLINE_S = 1.0
_TAIL_BYTES = 4096
"""How much of a notifier's output is searched for its last line."""
_MAX_DETAIL_CHARS = 200


class Notifier:
    """The notifiers that the user asked for. It is false if there are none."""

    def __init__(self, command: str | None, urls: Sequence[str]) -> None:
        if urls and importlib.util.find_spec("apprise") is None:
            raise InputError("--notify needs Apprise: `pip install 'whyhang[notify]'`, or use --notify-command.")
        if not all("://" in url for url in urls):
            raise InputError("--notify takes an Apprise URL, such as slack://TOKEN/#channel or mailto://USER@HOST.")
        self._urls = list(urls)
        self._command = _Channel("--notify-command", ["/bin/sh", "-c", command]) if command else None
        sender = module_command("whyhang.supervise.apprise_sender")
        self._apprise = _Channel("--notify", sender) if urls else None

    def __bool__(self) -> bool:
        return bool(self._command or self._apprise)

    def send(self, report: bytes, title: str, body: str) -> None:
        """Queue a message, and return at once. The command gets `report`, and Apprise the title and the body."""
        if self._command:
            self._command.send(report)
        if self._apprise:
            self._apprise.send(msgspec.json.encode({"urls": self._urls, "title": title, "body": body}))

    def close(self) -> None:
        deadline = time.monotonic() + DEADLINE_AT_EXIT_S
        for channel in (self._command, self._apprise):
            if channel:
                channel.close(deadline)


class _Channel:
    """Runs one notifier on one message at a time, so that a retraction cannot overtake its hang."""

    def __init__(self, name: str, command: list[str]) -> None:
        self._name = name
        self._command = command
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closes_at = math.inf

    def send(self, message: bytes) -> None:
        self._messages.put(message)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def close(self, deadline: float) -> None:
        if self._thread:
            self._closes_at = deadline
            self._messages.put(None)
            self._thread.join(max(deadline - time.monotonic(), 0) + _KILL_DEADLINE_S)

    def _run(self) -> None:
        while True:
            message = self._messages.get()
            if message is None or time.monotonic() >= self._closes_at:
                return
            try:
                failure = self._deliver(message)
            except OSError as error:
                failure = error.strerror
            if failure:
                say(f"The notification ({self._name}) failed: {failure}. The job is not affected.")

    def _deliver(self, message: bytes) -> str | None:
        """Run the notifier on a message, and return what went wrong.

        Its input and output are files in memory, which neither fill up like a pipe nor need a disk with room.
        """
        with _memory_file() as stdin, _memory_file() as output:
            stdin.write(message)
            stdin.seek(0)
            began_at = time.monotonic()
            child = subprocess.Popen(self._command, stdin=stdin, stdout=output, stderr=output, start_new_session=True)
            wait_until(lambda: child.poll() is not None or time.monotonic() >= self._closes_at, DEADLINE_S)
            if child.poll() is None:
                with suppressed(OSError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait(_KILL_DEADLINE_S)
                return f"it was ended after {time.monotonic() - began_at:.0f} s"
            last_line = _last_line(output)
        if not child.returncode:
            return None
        detail = f" ({scrub(last_line)[:_MAX_DETAIL_CHARS]})" if last_line else ""
        return f"status {child.returncode}{detail}"


def _last_line(file: IO[bytes]) -> str:
    size = os.fstat(file.fileno()).st_size
    file.seek(max(size - _TAIL_BYTES, 0))
    return as_text(file.read()).strip().rpartition("\n")[2]


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Builds of Python for an old libc lack it.
        return open(os.memfd_create("whyhang"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
