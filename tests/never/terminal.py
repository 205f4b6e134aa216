"""A real terminal, with a shell that does job control, and a person who types."""

import contextlib
import fcntl
import os
import re
import shlex
import struct
import termios

from harness import WHYHANG, wait_for


class Terminal:
    def __init__(self, box):
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        self._seen = b""
        environment = {"PS1": "ready> ", "TERM": "dumb", "HISTFILE": os.devnull, "NO_COLOR": "1"}
        streams = {"stdin": slave, "stdout": slave, "stderr": slave, "preexec_fn": _take_the_terminal}
        self.shell = box.start("bash", "--norc", "--noediting", "-i", env=environment, **streams)
        os.close(slave)
        self.wait_for("ready> ")

    @property
    def screen(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._master, 65536):
                self._seen += data
        return self._seen.decode(errors="replace")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def run(self, *command, options=()):
        self.type(shlex.join(map(str, [WHYHANG, "run", *options, "--", *command])) + "\n")

    def wait_for(self, text, times=1):
        wait_for(lambda: self.screen.count(text) >= times, lambda: f"{text!r} in:\n{self.screen}")

    def status(self, prompts=2):
        """Of the last command, once the shell has prompted that often."""
        self.wait_for("ready> ", prompts)
        self.type("echo status=$?.\n")
        return int(wait_for(lambda: re.findall(r"status=(\d+)\.", self.screen), "the status")[-1])

    def close(self):
        os.close(self._master)


def _take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
