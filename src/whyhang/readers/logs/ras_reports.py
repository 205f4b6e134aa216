"""Reports of NCCL's RAS service, among other text. `readers/ras.py` parses them."""

from collections.abc import Iterator

from whyhang.knowledge.events import Source
from whyhang.knowledge.events.catalog import EVENT_TYPES
from whyhang.knowledge.events.ras import REPORT_CUES
from whyhang.readers import ras
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, Span

_MAX_HELD_CHARACTERS = 16 << 20
"""A bound on the memory for one report."""
_REPORT_STARTS = ("Job summary", '"nccl_version"')
"""How a report begins, as text and as JSON."""


class RasParser(LogParser):
    """Joins consecutive passages: a report of thousands of ranks spans several, and must be compared as one."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.cues.update(REPORT_CUES)
        self._held: list[Passage] = []

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        if not self._can_join(passage):
            yield from self.finish()
        self._held.append(passage)
        yield from super().read(passage)

    def _can_join(self, passage: Passage) -> bool:
        if not self._held:
            return False
        previous = self._held[-1]
        is_same_file = previous.lines[0].origin.file == passage.lines[0].origin.file
        follows = previous.first_order + previous.end == passage.first_order
        has_room = sum(held.end for held in self._held) <= _MAX_HELD_CHARACTERS
        return is_same_file and follows and has_room

    def finish(self) -> Iterator[LogMatch]:
        if not self._held:
            return
        whole = _joined(self._held)
        self._held = []
        # Only the last of several reports holds.
        start = max(0, *(whole.text.rfind(words) for words in _REPORT_STARTS))
        for offset, event in ras.locate_events(whole.text[start:].replace("\n", " ")):
            span = Span(start + offset, start + offset)
            match = whole.match_at(span, EVENT_TYPES[event.kind], event.values | {"text": event.text})
            match.origin = LineOrigin(match.origin.file, rank=event.rank, host=event.host)
            yield match


def _joined(passages: list[Passage]) -> Passage:
    lines = []
    for passage in passages:
        for line, start in zip(passage.lines, passage.starts, strict=False):
            if start < passage.end:
                lines.append(line)
    return Passage(lines, len(lines), passages[0].first_order)
