"""What all parsers of log lines share: the text that they search, and the matches that they make."""

import bisect
import functools
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from whyhang.knowledge.errors import Role
from whyhang.knowledge.events import EventType, Source
from whyhang.knowledge.events.catalog import EVENT_TYPES
from whyhang.model import Evidence, Quote, Stack
from whyhang.model.text import LONGEST_SENTENCE, whole_sentences
from whyhang.readers.logs.labels import LIKELY_START, LineOrigin
from whyhang.readers.logs.lines import Line

# Bounds that keep a quote readable in a report.
_MAX_QUOTE_CHARACTERS = 280
_MAX_LABEL_CHARACTERS = 100

# Bounds on how far a search goes past its start, so that no line takes long.
_MAX_MATCH_CHARACTERS = 40_000
_MAX_CONTINUATION_LINES = 7
_MAX_LINES_TO_THE_NEXT_MESSAGE = 20

_NUMBER_FIELD = re.compile(r"(?<!\(\?P)<([a-z_]+)>")


@dataclass(slots=True)
class LogMatch:
    """One statement in a log. It becomes an `Event` of the same kind and values."""

    kind: EventType
    values: dict[str, str]
    origin: LineOrigin
    quote: Quote
    order: int
    """Where the match ends, in characters read. It grows through a file, and from one file to the next."""
    stack: Stack = ()
    role: Role | None = None
    """The role of an error, for putting its process together. The analysis works it out for itself."""
    earlier_orders: deque[int] | None = None
    """For an error that may have been caught, the orders of the latest matches that it repeats."""

    @property
    def may_be_caught(self) -> bool:
        """Whether this is an error of a process's own, and is not seen to have ended it."""
        return self.role == "own" and "uncaught" not in self.values

    def number(self, name: str) -> int | None:
        """Return a field that is a whole number, if the match has it."""
        return int(self.values[name]) if name in self.values else None

    def in_its_place(self, kind: EventType, values: dict[str, str], stack: Stack = ()) -> "LogMatch":
        """Return another match with this one's origin, quote and order."""
        return LogMatch(kind=kind, values=values, origin=self.origin, quote=self.quote, order=self.order, stack=stack)


class Rule(NamedTuple):
    """A compiled pattern, and what a match of it is."""

    kind: EventType
    pattern: re.Pattern[str]


class Span(NamedTuple):
    """A range of offsets in a passage's text."""

    start: int
    end: int


@functools.cache
def compile_pattern(regex: str) -> re.Pattern[str]:
    """Compile the notation of `LinePattern.regex`."""
    regex = _NUMBER_FIELD.sub(r"(?P<\1>-?\\d{1,20})", regex)
    return re.compile(regex.replace(" ", r"\s{0,200}"), re.ASCII)


class Passage:
    """A run of lines, without their labels, as one text."""

    def __init__(self, lines: list[Line], own_lines: int, first_order: int) -> None:
        """The lines past the first `own_lines` are there only to finish what began before them."""
        self.lines = lines
        self.first_order = first_order
        self.text = "\n".join(line.text for line in lines)
        self.starts = [0, *itertools.accumulate(len(line.text) + 1 for line in lines)]
        """The offset of each line, and of the one that would follow the last."""
        self.end = self.starts[own_lines]
        """The offset at which the passage's own lines end."""

    def find(self, rules: Iterable[Rule], start: int = 0, stop: int | None = None) -> Iterator[LogMatch]:
        """Yield the matches that begin between two offsets, in the order of the text."""
        if stop is None:
            stop = self.end
        found = []
        for rule in rules:
            for match in rule.pattern.finditer(self.text, start, stop + _MAX_MATCH_CHARACTERS):
                if match.start() < stop:
                    found.append((rule.kind, match))
        found.sort(key=_start_of)
        for kind, match in found:
            values = {name: " ".join(value.split()) for name, value in match.groupdict().items() if value}
            yield self.match_at(Span(*match.span()), kind, values)

    def match_at(self, span: Span, kind: EventType, values: dict[str, str]) -> LogMatch:
        """Return a match that quotes the lines in which this span lies."""
        index = self._line_at(span.start)
        line = self.lines[index]
        last_index = self._line_at(max(span.start, span.end - 1))
        stop = self._end_of_line(last_index)

        start = span.start
        if start - self.starts[index] < _MAX_QUOTE_CHARACTERS // 2:
            start = self.starts[index]
        labels = line.labels[-_MAX_LABEL_CHARACTERS:]
        said = whole_sentences(self.text[start : min(stop, start + 2 * LONGEST_SENTENCE)], _MAX_QUOTE_CHARACTERS)
        text = " ".join([*labels.split(), said]).strip()

        quote = Quote(line.origin.file, line.number, text)
        return LogMatch(kind=kind, values=values, origin=line.origin, quote=quote, order=self.first_order + span.end)

    def line_up_to(self, match: LogMatch, max_characters: int) -> str:
        """Return the line in which a match ends, up to that end."""
        end = match.order - self.first_order
        line_start = self.starts[self._line_at(end - 1)]
        return self.text[max(line_start, end - max_characters) : end]

    def around(self, match: LogMatch, characters: int) -> str:
        """Return the text within so many characters of the end of a match, whoever wrote it."""
        end = match.order - self.first_order
        return self.text[max(0, end - characters) : end + characters]

    def text_between(self, earlier: LogMatch, later: LogMatch) -> str:
        """Return what this passage has of the text between the ends of two matches, whoever wrote it."""
        return self.text[max(0, earlier.order - self.first_order) : later.order - self.first_order]

    def rest_of_message(self, match: LogMatch, max_characters: int) -> str:
        """Return what follows a match in its message, which may go on in the next lines."""
        end = match.order - self.first_order
        last_index = self._line_at(end - 1)
        for line in self.lines[last_index + 1 : last_index + 1 + _MAX_CONTINUATION_LINES]:
            unlabelled = LineOrigin(line.origin.file)
            if line.origin not in (match.origin, unlabelled) or LIKELY_START.match(line.text):
                break
            last_index += 1
        return self.text[end : min(self._end_of_line(last_index), end + max_characters)]

    def next_message(self, match: LogMatch) -> Span:
        """Return where the next thing that a match's writer says lies. The span is empty if it says no more."""
        end = match.order - self.first_order
        first_index = self._line_at(end - 1)
        lines = self.lines[first_index : first_index + _MAX_LINES_TO_THE_NEXT_MESSAGE]
        for index, line in enumerate(lines, first_index):
            span = Span(max(end + 1, self.starts[index]), self._end_of_line(index))
            if line.origin == match.origin and span.start < span.end:
                return span
        return Span(end, end)

    def _line_at(self, offset: int) -> int:
        return min(bisect.bisect_right(self.starts, offset), len(self.lines)) - 1

    def _end_of_line(self, index: int) -> int:
        return self.starts[index + 1] - 1


def _start_of(found: tuple[EventType, re.Match[str]]) -> int:
    _, match = found
    return match.start()


class LogParser:
    """Reads the lines of one source, by the patterns of the rows that name it. One instance sees every file.

    This class turns each match into an event. A subclass is needed only where code has to work on the matches.
    """

    parts: tuple[EventType, ...] = ()
    """Pieces of a longer message, such as a traceback's frames. A subclass turns them into events."""

    def __init__(self, source: Source) -> None:
        self.rules: list[Rule] = []
        self.cues: set[str] = set()
        """A passage is read only if it has one of these phrases. With none, every passage is."""
        for kind in (*EVENT_TYPES.values(), *self.parts):
            for pattern in kind.patterns:
                if pattern.source is source:
                    self.rules.append(Rule(kind, compile_pattern(pattern.regex)))
                    self.cues.update(pattern.cues)

    def sift(self, block: bytes, first_line: int, unlabelled: LineOrigin) -> bytes:
        """Take from a block of a long log what can be read faster than by patterns. Line breaks must stay."""
        return block

    def read(self, passage: Passage) -> Iterable[LogMatch]:
        """Return the matches in a passage."""
        return passage.find(self.rules)

    def finish(self) -> Iterable[LogMatch]:
        """Return the matches that were held back until the input ended."""
        return ()

    def amend(self, evidence: Evidence) -> Evidence:
        """Return the finished evidence, with whatever this parser knows that is no event."""
        return evidence
