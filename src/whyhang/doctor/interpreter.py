"""Running our script in the job's interpreter, and never waiting for it without a deadline."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from whyhang.collect.deadline import wait_until
from whyhang.model import InputError, Record
from whyhang.model.debugging import suppressed
from whyhang.model.secrets import scrub
from whyhang.model.text import as_text

IMPORT_DEADLINE_S = 180
"""How long a child may take to import torch, which from a cold network disk can be minutes."""
ALARM_MARGIN_S = 30
"""How long after our own deadline a child ends itself, in case we are gone by then."""
_MAX_ALARM_S = 1e9
"""A limit that still fits the C integer of `alarm`."""
_EXIT_DEADLINE_S = 10
_MAX_MESSAGE_CHARACTERS = 300
_SCRIPT = Path(__file__).parent / "scripts" / "with-torch.py"
_MARK = "whyhang-doctor: "


class Child:
    """One run of the script. `said` holds the latest of each thing that it has reported."""

    def __init__(self, python: str, task: Mapping[str, Any], environment: Mapping[str, str], limit_s: float) -> None:
        self.said: dict[str, Any] = {}
        self._other_lines: list[str] = []
        self._offset = 0
        # A file, unlike a pipe, never blocks a child that logs a lot.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [python, str(_SCRIPT), json.dumps({**task, "limit_s": int(min(limit_s, _MAX_ALARM_S))})],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                env=environment,
                bufsize=0,
                start_new_session=True,
            )
        except OSError as error:
            self._output.close()
            raise InputError(f"Cannot run {python}: {error.strerror}.") from None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        # The process has not been reaped, so its number still names our own group.
        with suppressed(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppressed(subprocess.TimeoutExpired):  # Asleep in the driver, where no signal reaches it.
            self._process.wait(_EXIT_DEADLINE_S)
        if self._process.stdin:
            self._process.stdin.close()
        self._output.close()

    def send(self, request: object) -> None:
        with suppressed(BrokenPipeError):
            os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\n")  # type: ignore[union-attr]

    def ended(self) -> bool:
        """Whether the child has ended. This also reads what it has said since the last call."""
        end = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        unread = os.fstat(self._output.fileno()).st_size - self._offset
        data = os.pread(self._output.fileno(), unread, self._offset)
        if not end:
            data = data[: data.rfind(b"\n") + 1]  # Its last line may be incomplete.
        self._offset += len(data)
        for line in as_text(data).split("\n"):
            if line.startswith(_MARK):
                with suppressed(ValueError):
                    self.said.update(json.loads(line.removeprefix(_MARK)))
            elif line.strip():
                self._other_lines.append(line)
        if end and self.said.get("stage") != "done" and "error" not in self.said:
            how = "exited with status" if end.si_code == os.CLD_EXITED else "died of signal"
            self.said["error"] = ": ".join([f"it {how} {end.si_status}", *self._other_lines[-1:]])
        return end is not None

    @property
    def error(self) -> str | None:
        if "error" not in self.said:
            return None
        # NCCL's exceptions say only "system error"; the reason is in its first warning.
        warnings = (line.partition("NCCL WARN")[2] for line in self._other_lines if "NCCL WARN" in line)
        warning = next(warnings, None) if "nccl" in self.said["error"].lower() else None
        return one_line(f"NCCL says: {warning}" if warning else self.said["error"])


def one_line(message: str) -> str:
    """Return the first line of an error, without secrets and without the place in C++ that raised it."""
    first = message.strip().partition("\n")[0]
    first = re.sub(r"\[(?:enforce fail at )?\S+\.(?:cc|cpp|h):\d+\] (?:\S+ [!=<>]= \S+ (?:\S+ vs \S+ )?)?", "", first)
    return " ".join(scrub(first).split())[:_MAX_MESSAGE_CHARACTERS].rstrip(".")


class Installation(Record, frozen=True):
    """What an interpreter has."""

    python: str
    versions: dict[str, str]
    backends: tuple[str, ...] = ()
    devices: int = 0
    cuda_error: str | None = None
    error: str | None = None

    @property
    def lacks_torch(self) -> bool:
        return "No module named 'torch'" in (self.error or "")


def find_installation(python: str | None) -> Installation:
    """Describe the named interpreter. With no name, the one on PATH, unless it has no torch and ours does."""
    if python is not None:
        if not (path := shutil.which(python)):
            raise InputError(f"--python {python} is not a program that can be run.")
        return _describe(path)
    path = shutil.which("python") or shutil.which("python3") or sys.executable
    found = _describe(path)
    if not found.lacks_torch or path == sys.executable:
        return found
    own = _describe(sys.executable)
    return found if own.lacks_torch else own


def _describe(python: str) -> Installation:
    with Child(python, {"trial": "describe"}, os.environ, limit_s=IMPORT_DEADLINE_S + ALARM_MARGIN_S) as child:
        ended = wait_until(child.ended, IMPORT_DEADLINE_S)
        said = child.said
        error = child.error
    if "versions" not in said:
        raise InputError(f"{python} is not Python 3.6 or later ({error or 'it gave no answer'}); use --python.")
    cuda_error = one_line(said["cuda_error"]) if "cuda_error" in said else None
    if not ended:
        error = f"{'starting CUDA' if 'backends' in said else 'the import'} took over {IMPORT_DEADLINE_S} s"
    return Installation(
        python=python,
        versions=said["versions"],
        backends=tuple(said.get("backends", ())),
        devices=said.get("devices", 0),
        cuda_error=cuda_error,
        error=error,
    )
