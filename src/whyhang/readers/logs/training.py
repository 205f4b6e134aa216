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
_OF_TRAINING = re.compile(r"(?i)train(?!\w{0,3}[ _](?:split|data|set))|epoch|loss")
"""Matches the bar of training, and not one such as "Tokenizing train dataset"."""
_BESIDE_TRAINING = re.compile(
    r"(?i)(?<![\w/.=-])(?:eval(?:uat[a-z]{1,3})?|val(?:id|idat[a-z]{1,3})?|test(?:ing)?|warm-?up)\b(?![./=]|.*train)"
)
"""Matches what stands before the count in "Evaluating iter 3/10"."""
_BESIDE_TRAINING_CHARACTERS = 40
_NAME_OF_A_BAR = re.compile(r"(?P<name>[A-Za-z][^|\]]{0,59}?):\s{1,3}\d{1,3}%\|[^|]{0,200}\|[^|]{0,60}$")
_BAR_CHARACTERS = 250
_STOPS_EARLY = re.compile(
    r"(?i)early[\s-]?stop(?:ping|ped)?\b(?!\W{0,3}(?:counter|patience)|=)|stop(?:ping|ped)\s(?:\w{1,12}\s)?early"
    r"|converged\b|(?:target|limit|budget|max\w{0,12})\s(?:\w{1,12}\s){0,2}reached|reached\s(?:the\s)?(?:target|max)"
)
_STOPS_EARLY_CHARACTERS = 400
"""How far from its last words a job may say that it stops early: a few lines."""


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
            if match.kind is FINISHED:
                if _END_OF_A_PART.search(passage.line_up_to(match, _END_OF_A_PART_CHARACTERS)):
                    continue
                if _STOPS_EARLY.search(passage.around(match, _STOPS_EARLY_CHARACTERS)):
                    match.values["certain"] = "yes"
            elif match.kind is BAR:
                _read_bar(passage, match)
            elif "step" in match.values:
                _mark_if_aside(match, passage.line_up_to(match, _BESIDE_TRAINING_CHARACTERS))
            yield match


def _read_bar(passage: Passage, match: LogMatch) -> None:
    """Give a bar its name, and make it progress if it speaks of training."""
    if named := _NAME_OF_A_BAR.search(passage.line_up_to(match, _BAR_CHARACTERS)):
        match.values["name"] = named["name"]
    if _OF_TRAINING.search(match.quote.text):
        match.kind = PROGRESS
        _mark_if_aside(match, match.values.get("name", ""))


def _mark_if_aside(match: LogMatch, words_before: str) -> None:
    if _BESIDE_TRAINING.search(words_before):
        match.values["aside"] = "yes"
