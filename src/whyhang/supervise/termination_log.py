"""In a Kubernetes pod, the short answer for `kubectl describe`."""

import os
from pathlib import Path

from whyhang.model import Diagnosis
from whyhang.model.debugging import suppressed
from whyhang.model.text import as_bytes

PATH = Path("/dev/termination-log")
_MAX_BYTES = 4096
"""The kubelet keeps no more of a container's message."""
_MAX_OWN_BYTES = 1024
"""Our share of that. The rest is the job's."""


class TerminationLog:
    def __init__(self) -> None:
        self._ours = b""

    def write(self, diagnosis: Diagnosis) -> None:
        """Replace our part of the file, and keep what the job itself wrote there.

        Call this at each verdict, since a pod may be killed without warning.
        """
        if "KUBERNETES_SERVICE_HOST" not in os.environ or not (self._ours or diagnosis.findings):
            return
        from whyhang.report.terminal import short_answer

        # It is mounted by itself, so it can be neither made nor replaced.
        with suppressed(OSError), open(PATH, "r+b") as stream:
            theirs = stream.read(_MAX_BYTES + 1)
            if len(theirs) > _MAX_BYTES:
                return
            if self._ours:
                theirs = theirs.replace(self._ours, b"")
            text = ""
            if diagnosis.findings:
                separator = "\n" if theirs else ""
                text = separator + short_answer(diagnosis)
            room = min(_MAX_OWN_BYTES, _MAX_BYTES - len(theirs))
            self._ours = _whole_lines(as_bytes(text, "ascii"), room)
            stream.seek(0)
            stream.write(theirs + self._ours)
            stream.truncate()


def _whole_lines(text: bytes, room: int) -> bytes:
    """Return the lines that fit, or as much of the first as does."""
    lines, newline, _ = text[:room].rpartition(b"\n")
    return lines + newline if lines else text[:room]
