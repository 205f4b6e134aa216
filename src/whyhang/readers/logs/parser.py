"""What the readers of the families of lines have in common."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from whyhang.model import Evidence, Quote, Stack
from whyhang.readers.logs.lines import LIKELY_START, Line, LineOrigin

MAX_QUOTE = 280
_MAX_MATCH = 40_000


@dataclass(slots=True)
class LogMatch:
    """One statement in a log. It becomes an `Event` of the same kind and values."""

    kind: str
    values: dict[str, str]
    origin: LineOrigin
    quote: Quote
    order: int
    """Grows through a file, and from one file to the next."""
    stack: Stack = ()
    role: str = ""
    """Of an error, for putting its process together. The analysis works it out for itself."""

    def number(self, name: str) -> int | None:
        return int(self.values[name]) if name in self.values else None


Rule = tuple[str, re.Pattern[str]]


def rule(kind: str, text: str) -> Rule:
    """A space stands for any white space or none, so that wraps do not matter; `<name>` for a named whole number.

    Start with a literal, which is searched fastest, and bound every repeat, so that no line takes long.
    """
    text = re.sub(r"(?<!\(\?P)<([a-z_]+)>", r"(?P<\1>-?\\d{1,20})", text)
    return kind, re.compile(text.replace(" ", r"\s{0,200}"), re.ASCII)


class Passage:
    """A run of lines, without their labels. The lines from `own` on are there only to finish what began before."""

    def __init__(self, lines: list[Line], own: int, first_order: int) -> None:
        self.lines, self.first_order = lines, first_order
        self.text = "\n".join(line.text for line in lines)
        self.starts = [0, *itertools.accumulate(len(line.text) + 1 for line in lines)]
        self.end = self.starts[own]

    def find(self, rules: Iterable[Rule], start: int = 0, stop: int | None = None) -> Iterator[LogMatch]:
        """What begins between two offsets, in the order of the text."""
        stop = self.end if stop is None else stop
        matches = ((kind, m) for kind, pattern in rules for m in pattern.finditer(self.text, start, stop + _MAX_MATCH))
        found = [(kind, match) for kind, match in matches if match.start() < stop]
        for kind, match in sorted(found, key=lambda pair: pair[1].start()):
            values = {name: " ".join(value.split()) for name, value in match.groupdict().items() if value}
            yield self.log_match(kind, values, match.start(), match.end())

    def log_match(self, kind: str, values: dict[str, str], start: int, end: int) -> LogMatch:
        index = self._line_at(start)
        line = self.lines[index]
        stop = self.starts[self._line_at(max(start, end - 1)) + 1] - 1
        if start - self.starts[index] < MAX_QUOTE // 2:
            start = self.starts[index]
        text = " ".join(f"{line.labels[-100:]} {self.text[start : min(stop, start + MAX_QUOTE)]}".split())
        quote = Quote(line.origin.file, line.number, text + "..." * (stop > start + MAX_QUOTE))
        return LogMatch(kind, values, line.origin, quote, self.first_order + end)

    def around(self, log_match: LogMatch, before: int, after: int) -> tuple[str, str]:
        """Its line up to the end of the match; and the rest of the message, which may go on in the next lines."""
        at = log_match.order - self.first_order
        index = last = self._line_at(at - 1)
        for line in self.lines[index + 1 : index + 8]:
            if line.origin not in (log_match.origin, LineOrigin(line.origin.file)) or LIKELY_START.match(line.text):
                break
            last += 1
        start, stop = max(self.starts[index], at - before), min(self.starts[last + 1] - 1, at + after)
        return self.text[start:at], self.text[at:stop]

    def after(self, log_match: LogMatch) -> tuple[int, int]:
        """Where the next thing that its writer says begins and ends."""
        at = log_match.order - self.first_order
        first = self._line_at(at - 1)
        for index, line in enumerate(self.lines[first : first + 20], first):
            start, end = max(at + 1, self.starts[index]), self.starts[index + 1] - 1
            if line.origin == log_match.origin and start < end:
                return start, end
        return at, at

    def _line_at(self, offset: int) -> int:
        return min(bisect.bisect_right(self.starts, offset), len(self.lines)) - 1


class LogParser:
    """Reads one family of lines. One instance sees every file."""

    cues: tuple[str, ...] = ()
    """Each message has one of these phrases; only the letters count. Text without any cue is passed over."""
    rules: tuple[Rule, ...] = ()

    def sift(self, block: bytes, line: int, unlabelled: LineOrigin) -> bytes:
        """Take from a long log, before it is read, what can be read faster than by rules. Line breaks must stay."""
        return block

    def read(self, passage: Passage) -> Iterable[LogMatch]:
        return passage.find(self.rules)

    def finish(self) -> Iterable[LogMatch]:
        """What was held back until the input ended."""
        return ()

    def amend(self, evidence: Evidence) -> Evidence:
        """Add what is no sighting to the finished evidence."""
        return evidence
