"""The job's own lines of progress, and those in which it says that it has ended."""

import re
from collections.abc import Iterator

from whyhang.knowledge.events.job import BAR, DONE, FINISHED, PROGRESS
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_SEARCH_STEP_CHARACTERS = 40_000
"""A passage is searched from its end, so much at a time."""
_END_OF_A_PART = re.compile(
    r"(?i)(?:epoch|step|stage|fold)\W{0,3}\d{1,9}(?:/\d{1,9})?\W{0,4}(?:train|finished|done)[^:]{0,30}$"
)
"""Matches "Epoch 3: training finished", which is not the end of the job."""
_END_OF_A_PART_CHARACTERS = 80
_OF_TRAINING = re.compile("(?i)train|epoch|loss")


class ProgressParser(LogParser):
    """Reads the end of a log, and the neighbourhood of whatever else is worth reading. Its patterns have no cues."""

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        """Yield the latest progress, searching further back only while there is none."""
        stop = passage.end
        while stop > 0:
            start = max(0, stop - _SEARCH_STEP_CHARACTERS)
            found = list(self._find(passage, start, stop))
            yield from found
            if any(match.kind is not DONE for match in found):
                return
            stop = start

    def _find(self, passage: Passage, start: int, stop: int) -> Iterator[LogMatch]:
        for match in passage.find(self.rules, start, stop):
            if match.kind is FINISHED and _END_OF_A_PART.search(passage.line_up_to(match, _END_OF_A_PART_CHARACTERS)):
                continue
            if match.kind is BAR and _OF_TRAINING.search(match.quote.text):
                match.kind = PROGRESS
            yield match
