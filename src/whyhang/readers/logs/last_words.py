"""What a dying process prints in place of a traceback, or before one. `knowledge/reasons.py` says what it means."""

from collections.abc import Iterator

from whyhang.knowledge.errors import role_of
from whyhang.knowledge.events import EventType, LinePattern, Source
from whyhang.knowledge.events.errors import ERROR, LAST_WORDS
from whyhang.model import Error
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_CPP_EXCEPTION = EventType(
    name="cpp_exception",
    patterns=(
        LinePattern(
            Source.DYING_PROCESS,
            r"what\(\):(?: what\(\):){0,8} (?P<message>[^\n]{8,400})",
            cues=("terminate called", "what(): NCCL", "what(): [PG", "what(): [Rank", "what(): CUDA"),
        ),
    ),
)


class LastWordsParser(LogParser):
    """Sorts out the C++ exceptions that ended a process."""

    parts = (_CPP_EXCEPTION,)

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if match.kind is _CPP_EXCEPTION:
                role = role_of(Error("RuntimeError", match.values["message"], "fatal"))
                if role == "own":
                    match.kind = LAST_WORDS
                elif role == "nccl":
                    match.kind = ERROR
                    match.role = role
                else:  # A time-out or a lost peer ends a process in the same way, and has patterns of its own.
                    continue
            if match.kind in (LAST_WORDS, ERROR):
                match.values["type"] = ""
            yield match
