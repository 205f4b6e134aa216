"""`--debug`: the `whyhang` logger on stderr, without secrets, and at no risk to the job."""

import collections
import contextlib
import logging
import os
import sys
import threading

from whyhang.model import debugging
from whyhang.model.secrets import known_secrets, scrub
from whyhang.model.text import as_bytes
from whyhang.report.text import describe_own_error, printable

logger = logging.getLogger(__name__)

_FORMAT = "whyhang debug %(asctime)s.%(msecs)03d %(module)s:%(lineno)d: %(message)s"
_WRITE_DEADLINE_S = 0.5
"""How long a full stderr may hold up the thread that logs: one tick of the supervisor."""
_MAX_REPEATS = 5
"""How often one `suppressed` statement is shown. Some fail on every tick of a job that runs for days."""


def enable_debug_log() -> None:
    """Show all that whyhang logs, on stderr."""
    root = logging.getLogger("whyhang")
    # Python has no `sys.stderr` if descriptor 2 was closed at its start. That number then goes to a file of ours.
    if root.handlers or sys.stderr is None:
        return
    handler = _StderrHandler(sys.stderr.encoding)
    handler.setFormatter(logging.Formatter(_FORMAT, datefmt="%H:%M:%S"))
    root.addHandler(handler)
    root.setLevel(logging.DEBUG)
    root.propagate = False
    threading.excepthook = _log_thread_error


def log_internal_error(error: BaseException) -> str:
    """Log the traceback of an error of ours, and return the one line that the user is told."""
    logger.debug("Internal error", exc_info=error, stacklevel=2)
    line = scrub(describe_own_error(error), _own_secrets())
    if line.startswith("Internal error") and not logger.isEnabledFor(logging.DEBUG):
        return f"{line}. Rerun with --debug for the traceback"
    return line


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Log what ended a background thread. Python's own hook would print the traceback with its secrets."""
    logger.debug("Internal error in a background thread", exc_info=failure.exc_value)


def _own_secrets() -> list[str]:
    """Return the credentials in our environment and arguments, longest first, also as `repr` writes them."""
    secrets = {*known_secrets(os.environ, sys.argv), *_notify_urls()}
    escaped = {repr(secret)[1:-1] for secret in secrets}
    return sorted(secrets | escaped, key=len, reverse=True)


def _notify_urls() -> list[str]:
    """Return the values of `--notify`. Any part of an Apprise URL may be a token."""
    values = os.environ.get("WHYHANG_NOTIFY", "").split()
    for before, argument in zip(sys.argv, sys.argv[1:], strict=False):
        if before == "--notify" or argument.startswith("--notify="):
            values.append(argument.removeprefix("--notify="))
    return [value for value in values if "://" in value]


class _StderrHandler(logging.Handler):
    """A handler that never raises and never blocks for long. It drops lines while stderr takes none.

    The job shares the descriptor, so it cannot be made non-blocking. A thread does each write instead.
    """

    def __init__(self, encoding: str) -> None:
        super().__init__()
        self._encoding = encoding
        self._secrets = _own_secrets()
        self._writer: threading.Thread | None = None
        self._repeats: collections.Counter[tuple[str, int]] = collections.Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        return not debugging.is_logging_muted()

    def emit(self, record: logging.LogRecord) -> None:
        if self._writer and self._writer.is_alive():
            return
        # Not even a fault in a log statement, or a thread that cannot be started, may reach the caller.
        with contextlib.suppress(Exception):
            text = self._text_of(record)
            if text is None:
                return
            line = printable(scrub(text, self._secrets))
            data = as_bytes(f"{line}\n", self._encoding)
            self._writer = threading.Thread(target=_write_to_stderr, args=(data,), daemon=True)
            self._writer.start()
            self._writer.join(_WRITE_DEADLINE_S)

    def _text_of(self, record: logging.LogRecord) -> str | None:
        """Return the formatted record, or None for a suppressed error that has been shown often enough."""
        if record.name != debugging.logger.name:
            return self.format(record)
        statement = (record.pathname, record.lineno)
        self._repeats[statement] += 1
        if self._repeats[statement] < _MAX_REPEATS:
            return self.format(record)
        if self._repeats[statement] == _MAX_REPEATS:
            return f"{self.format(record)} (no more are shown from this line)"
        return None


def _write_to_stderr(data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            written = os.write(2, data)
            data = data[written:]
