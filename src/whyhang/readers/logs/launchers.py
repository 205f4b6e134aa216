"""The lines of launchers, schedulers and the shell."""

import signal
from collections.abc import Iterator

from whyhang.knowledge.events.job import FINISHED
from whyhang.knowledge.events.launchers import EXIT
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_SIGNALS_BY_WORD = {
    "Killed": signal.SIGKILL,
    "OutOfMemory": signal.SIGKILL,
    "Aborted": signal.SIGABRT,
    "Terminated": signal.SIGTERM,
    "Segmentationfault": signal.SIGSEGV,
    "Buserror": signal.SIGBUS,
}
"""How srun and the shell name the signal that ended a process, without the spaces."""
_STATUS_OF_AN_ERROR = 1
"""Python's status after an uncaught exception."""


class LauncherParser(LogParser):
    """Gives every exit a status, however its launcher words that. A launcher's word on a good end is certain."""

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if match.kind is EXIT and "status" not in match.values:
                match.values["status"] = str(_status(match.values))
            elif match.kind is FINISHED:
                match.values["certain"] = "yes"
            yield match


def _status(values: dict[str, str]) -> int:
    if "word" in values:
        return -_SIGNALS_BY_WORD[values["word"].replace(" ", "")].value
    if "number" in values:
        return -int(values["number"])
    named = signal.Signals.__members__.get(values.get("signal", ""))
    if named is not None:
        return -named.value
    return _STATUS_OF_AN_ERROR
