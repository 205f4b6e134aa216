"""The watchdog of `nccl2`, the backend behind "nccl" from torch 2.15 on.

Its lines name the group and the rank within it, but no operation, number or size. The forms are those of torch 2.15.0
and 2.16.0 (`nccl2/WorkNCCL.cpp`, `ProcessGroupNCCL.cpp` and `ProcessGroupNCCLUtils.cpp`).
"""

from collections.abc import Iterator

from whyhang.knowledge.errors import role_of
from whyhang.model import Error
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_TAG = r"\[TC\] \[rank=<member>\] \[name=(?P<guid>[^\]]{0,100})\] "
_ROUND_MS = 1000


class Nccl2Watchdog(LogParser):
    cues = ("timed out", "Aborting process", "async error")
    rules = (
        rule("timeout", rf"{_TAG}Operation timed out after <timeout_ms> ms"),
        rule("timeout", rf"{_TAG}Aborting process on rank \d{{1,6}} due to (?P<repeat>timeout)"),
        rule("error", rf"{_TAG}(?P<message>(?:nccl hit a|A)sync error on rank \d{{1,6}}:[^\n]{{0,200}})"),
    )

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            if "guid" in seen.values:
                seen.values["guid"] = seen.values["guid"].replace(" ", "")  # A pasted line may be wrapped there.
            if waited_ms := seen.number("timeout_ms"):
                # The line gives the time waited, which passes the limit by up to one of the watchdog's rounds.
                seen.values["timeout_ms"] = str(waited_ms - waited_ms % _ROUND_MS or waited_ms)
            if seen.kind == "error":
                seen.values["type"] = "DistBackendError"
                seen.role = role_of(Error("DistBackendError", seen.values["message"], "fatal"))
            yield seen
