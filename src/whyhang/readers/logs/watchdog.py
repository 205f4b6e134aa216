"""The lines of ProcessGroupNCCL's watchdog, from torch 1.9 on."""

import dataclasses
import re
from collections.abc import Iterator

from whyhang.knowledge.events.torch import COLLECTIVE_STACK, GROUP, TIMEOUT
from whyhang.model import Frame, Stack
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_FRAME = re.compile(r"#\d{1,3}\s+([\w<>.]{1,100})\s+from\s+(\S{1,300}):(\d{1,7})", re.ASCII)
_OWN_HEADER = re.compile(r"\.cpp:\d{1,6}\]\s*\[(?:PG\s*GUID[^\]]{1,140})?Rank\s*\d{1,6}\]\s*Watchdog")
"""How the watchdog's own report of a time-out begins. Later lines and errors repeat its words after other headers."""
_HEADER_CHARACTERS = 400
"""How far before the end of a time-out's match its header is sought."""


class WatchdogParser(LogParser):
    """Marks the time-outs that are only repeated, and reads the stack of a failed collective."""

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if match.kind is TIMEOUT:
                if "pg" in match.values:  # A blocking wait's line names its group itself.
                    yield dataclasses.replace(match, kind=GROUP)
                elif not _OWN_HEADER.search(passage.line_up_to(match, _HEADER_CHARACTERS)):
                    match.values["repeat"] = "yes"
            elif match.kind is COLLECTIVE_STACK:
                match.stack = _stack_in(match.values.pop("frames"))
            yield match


def _stack_in(text: str) -> Stack:
    return tuple(Frame(file, int(line), function) for function, file, line in _FRAME.findall(text))
