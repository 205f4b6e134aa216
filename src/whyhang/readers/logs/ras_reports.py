"""Reports of NCCL's RAS service, among other text."""

from collections.abc import Iterator

from whyhang.readers import ras
from whyhang.readers.logs.lines import LineOrigin
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage


class Ras(LogParser):
    cues = ("Ranks Status Errors", "managed by process", "managing GPU", "collective_counts", "Missing communicator")
    _MAX_CHARACTERS = 16 << 20

    def __init__(self) -> None:
        self._passages: list[Passage] = []

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        """A report of thousands of ranks spans passages, and must be compared as one."""
        held = self._passages
        same_file = held and held[0].lines[0].origin.file == passage.lines[0].origin.file
        follows = held and held[-1].first_order + held[-1].end == passage.first_order
        if not (same_file and follows) or sum(part.end for part in held) > self._MAX_CHARACTERS:
            yield from self.finish()
        self._passages.append(passage)

    def finish(self) -> Iterator[LogMatch]:
        parts, self._passages = self._passages, []
        if not parts:
            return
        lines = [line for part in parts for line, at in zip(part.lines, part.starts, strict=False) if at < part.end]
        whole = Passage(lines, len(lines), parts[0].first_order)
        # Only the last of several reports holds.
        start = max(0, whole.text.rfind("Job summary"), whole.text.rfind('"nccl_version"'))
        for at, event in ras.locate_events(whole.text[start:].replace("\n", " ")):
            seen = whole.log_match(event.kind, event.values | {"text": event.text}, start + at, start + at)
            seen.origin = LineOrigin(seen.origin.file, event.rank, host=event.host)
            yield seen
