"""When to notify: once for each hang or failure, from one node."""

import socket
import time
from collections.abc import Callable
from pathlib import Path

import click

from whyhang.cluster.exchange import Exchange
from whyhang.report.json_report import render_json
from whyhang.supervise.assessment import Assessment
from whyhang.supervise.notifying import Notifier

_POLL_S = 0.1


class Alarm:
    def __init__(self, notifier: Notifier, exchange: Exchange) -> None:
        self._notifier, self._exchange = notifier, exchange
        self._raised_at: float | None = None
        self._pending: tuple[Assessment, Path | None] | None = None
        self._sent = False

    def note(self, assessment: Assessment, folder: Path | None) -> None:
        """Of every report that is written."""
        verdict = assessment.diagnosis.verdict
        if verdict in ("hung", "failed") and self._raised_at is None and self._notifier:
            self._raised_at, self._pending = time.monotonic(), (assessment, folder)

    def retract(self, assessment: Assessment, folder: Path | None) -> None:
        if self._sent and assessment.diagnosis.recoveries:
            quiet = assessment.diagnosis.recoveries[-1].quiet_for_s
            body = f"The job has resumed, after {quiet:.0f} s of quiet. The report of a hang is retracted."
            self._send(assessment, folder, "resumed", body)
        self._raised_at, self._pending, self._sent = None, None, False
        self._exchange.declare(notified=False)

    def attend(self, impatient: bool = False) -> None:
        if self._pending is None or self._raised_at is None:
            return
        exchange, (assessment, folder) = self._exchange, self._pending
        exchange.declare(alarmed=True)
        exchange.listen_if_due()
        iteration = exchange.should_notify(float("inf") if impatient else time.monotonic() - self._raised_at)
        if iteration is not None:
            self._pending = None
        if iteration and not self._knows_nothing(assessment):
            from whyhang.report.terminal import render_terminal

            self._sent = True
            exchange.declare(notified=True)
            text = render_terminal(assessment.diagnosis, f"Evidence: {folder}" if folder else "")
            self._send(assessment, folder, assessment.diagnosis.verdict, click.unstyle(text))

    def settle(self, hurry: Callable[[], bool]) -> None:
        """Before we exit."""
        deadline = time.monotonic() + self._exchange.grace_s
        self.attend()
        while self._pending and time.monotonic() < deadline and not hurry():
            time.sleep(_POLL_S)
            self.attend()
        self.attend(impatient=True)

    def _knows_nothing(self, assessment: Assessment) -> bool:
        """Without a shared folder nodes cannot agree, so of those that only saw the effects, rank 0's speaks."""
        exchange = self._exchange
        names_nobody = all(
            f.confidence == "possible" and not f.culprit_ranks for f in assessment.diagnosis.findings[:1]
        )
        return (
            exchange.spans_nodes
            and not exchange.peers
            and names_nobody
            and exchange.node_ranks.members[:1] not in ((), (0,))
        )

    def _send(self, assessment: Assessment, folder: Path | None, what: str, body: str) -> None:
        report = render_json(assessment.diagnosis, str(folder) if folder else None)
        self._notifier.send(report, f"whyhang: job {what} on {socket.gethostname()}", body)
