"""In a Kubernetes pod, the short answer for `kubectl describe`."""

import contextlib
import os
from pathlib import Path

from whyhang.model import Diagnosis
from whyhang.model.text import as_bytes

PATH = Path("/dev/termination-log")
_MAX_BYTES, _MAX_OURS = 4096, 1024
"""The kubelet keeps no more of a container's message."""


class TerminationLog:
    def __init__(self) -> None:
        self._ours = b""

    def write(self, diagnosis: Diagnosis) -> None:
        """At each verdict, since a pod may be killed without warning. What the job itself wrote there stays."""
        if "KUBERNETES_SERVICE_HOST" not in os.environ or not (self._ours or diagnosis.findings):
            return
        from whyhang.report.terminal import short_answer

        # It is mounted by itself, so it can be neither made nor replaced.
        with contextlib.suppress(OSError), open(PATH, "r+b") as stream:
            theirs = stream.read(_MAX_BYTES + 1)
            if len(theirs) <= _MAX_BYTES:
                theirs = theirs.replace(self._ours, b"") if self._ours else theirs
                text = "\n" * bool(theirs) + short_answer(diagnosis) if diagnosis.findings else ""
                self._ours = as_bytes(text, "ascii")[: min(_MAX_OURS, _MAX_BYTES - len(theirs))]
                stream.seek(0)
                stream.write(theirs + self._ours)
                stream.truncate()
