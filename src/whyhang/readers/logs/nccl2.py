"""The lines of the watchdog of `nccl2`, the backend behind "nccl" from torch 2.15 on."""

from collections.abc import Iterator

from whyhang.knowledge.errors import role_of
from whyhang.knowledge.events.errors import ERROR
from whyhang.model import Error
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_WATCHDOG_ROUND_MS = 1000
_ERROR_TYPE = "DistBackendError"


class Nccl2WatchdogParser(LogParser):
    """Gives these lines the fields that ProcessGroupNCCL's have."""

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if "guid" in match.values:  # A pasted line may be wrapped there.
                match.values["guid"] = match.values["guid"].replace(" ", "")
            waited_ms = match.number("timeout_ms")
            if waited_ms:
                match.values["timeout_ms"] = str(_limit_ms(waited_ms))
            if match.kind is ERROR:
                match.values["type"] = _ERROR_TYPE
                match.role = role_of(Error(_ERROR_TYPE, match.values["message"], "fatal"))
            yield match


def _limit_ms(waited_ms: int) -> int:
    """Return the time-out, from the time waited, which passes it by up to one of the watchdog's rounds."""
    whole_rounds_ms = waited_ms - waited_ms % _WATCHDOG_ROUND_MS
    return whole_rounds_ms or waited_ms
