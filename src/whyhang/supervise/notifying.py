"""Telling someone who is not at the terminal. Each notifier is a process of its own, which may fail or hang."""

import contextlib
import importlib.util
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
from whyhang.model.secrets import scrub
from whyhang.model.text import as_text
from whyhang.supervise.outputs import say

VARIABLES = ("WHYHANG_NOTIFY", "WHYHANG_NOTIFY_COMMAND")
DEADLINE_S = 60.0
DEADLINE_AT_EXIT_S = 10.0


class Notifier:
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
        """Returns at once."""
        if self._command:
            self._command.send(report)
        if self._apprise:
            self._apprise.send(msgspec.json.encode({"urls": self._urls, "title": title, "body": body}))

    def close(self) -> None:
        deadline = time.monotonic() + DEADLINE_AT_EXIT_S
        for channel in filter(None, (self._command, self._apprise)):
            channel.close(deadline)


class _Channel:
    """One message at a time, so that a retraction cannot overtake its hang."""

    def __init__(self, name: str, command: list[str]) -> None:
        self._name, self._command = name, command
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closes_at = float("inf")

    def send(self, message: bytes) -> None:
        self._messages.put(message)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def close(self, deadline: float) -> None:
        if self._thread:
            self._closes_at = deadline
            self._messages.put(None)
            self._thread.join(max(deadline - time.monotonic(), 0) + 1)

    def _run(self) -> None:
        while (message := self._messages.get()) is not None and time.monotonic() < self._closes_at:
            try:
                failure = self._deliver(message)
            except OSError as error:
                failure = error.strerror
            if failure:
                say(f"The notification ({self._name}) failed: {failure}. The job is not affected.")

    def _deliver(self, message: bytes) -> str | None:
        """Through files in memory, which neither fill up like a pipe nor need a disk with room."""
        with _memory_file() as given, _memory_file() as said:
            given.write(message)
            given.seek(0)
            began = time.monotonic()
            child = subprocess.Popen(self._command, stdin=given, stdout=said, stderr=said, start_new_session=True)
            wait_until(lambda: child.poll() is not None or time.monotonic() >= self._closes_at, DEADLINE_S)
            if child.poll() is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, signal.SIGKILL)
                    child.wait(1)
                return f"it was ended after {time.monotonic() - began:.0f} s"
            said.seek(max(os.fstat(said.fileno()).st_size - 4096, 0))
            last = as_text(said.read()).strip().rpartition("\n")[2]
        detail = f" ({scrub(last)[:200]})" if last else ""
        return f"status {child.returncode}{detail}" if child.returncode else None


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Builds of Python for an old libc lack it.
        return open(os.memfd_create("whyhang"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
