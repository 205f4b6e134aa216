"""Streams a file past the parsers. A long log is mostly routine, and that part is never decoded."""

import functools
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from whyhang.knowledge.events.job import END
from whyhang.model.text import as_text
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.lines import Line, split_lines
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, Span

_TO_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\r\n"))

_READ_IN_FULL_BYTES = 1 << 18
"""So much of the start of each file is read whether it has cues or not."""
_LOOKAHEAD_LINES = 200
"""So many lines follow a passage's own, for a message that begins in it and goes on."""

# Bounds on the memory that one passage takes.
_PASSAGE_LINES = 4000
_PASSAGE_CHARACTERS = 1 << 22

_WORD_BYTES = 4
_MIN_INDEXED_CUE_LETTERS = 2 * _WORD_BYTES - 1
"""Wherever a cue of this length lies, it covers an aligned word."""


def _letters_of(data: bytes) -> bytes:
    """Return the letters of the distinct lines. Without numbers, a thousand lines of training are two or three."""
    lines = data.translate(_TO_LOWER_CASE, _NOT_LETTERS).split(b"\n")
    return b"".join(dict.fromkeys(lines))


def _aligned_words(data: bytes) -> memoryview:
    whole_words_bytes = len(data) - len(data) % _WORD_BYTES
    return memoryview(data)[:whole_words_bytes].cast("I")


class _CueIndex:
    """Finds out whether a text has any of some hundred cues, in about one pass over it."""

    def __init__(self, cues: set[bytes]) -> None:
        self._short_cues: list[bytes] = []
        self._cues_by_word: dict[int, list[bytes]] = {}
        for cue in cues:
            contains_another = any(other in cue for other in cues - {cue})
            if not contains_another:
                self._add(cue)

    def _add(self, cue: bytes) -> None:
        if len(cue) < _MIN_INDEXED_CUE_LETTERS:
            self._short_cues.append(cue)
            return
        # Of the words that begin at four letters in a row, one is aligned in the text.
        middle = len(cue) // 2
        for start in range(middle + 1 - _WORD_BYTES, middle + 1):
            word = _aligned_words(cue[start : start + _WORD_BYTES])[0]
            self._cues_by_word.setdefault(word, []).append(cue)

    def occurs_in(self, letters: bytes) -> bool:
        likely = set(self._short_cues)
        for word in self._cues_by_word.keys() & _aligned_words(letters):
            likely.update(self._cues_by_word[word])
        return any(cue in letters for cue in likely)


class _Excerpt(NamedTuple):
    """Consecutive lines of a file."""

    first_line: int
    data: bytes


class Scanner:
    """Passes the parts of files that are worth reading to each parser whose cues they have."""

    def __init__(self, parsers: Sequence[LogParser]) -> None:
        self._cues = {parser: [_letters_of(cue.encode()) for cue in parser.cues] for parser in parsers}
        self._order = 0

    @functools.cached_property
    def _index(self) -> _CueIndex:
        """The index of all cues. A short log is read in full, and needs none."""
        return _CueIndex(set().union(*self._cues.values()))

    def scan(self, blocks: Iterable[bytes], unlabelled: LineOrigin) -> Iterator[LogMatch]:
        """Yield the matches in one file, and lastly one for its end."""
        lines: list[Line] = []
        for excerpt in self._worth_reading(blocks, unlabelled):
            for line in split_lines(as_text(excerpt.data), excerpt.first_line, unlabelled):
                lines.append(line)
                if len(lines) >= _PASSAGE_LINES + _LOOKAHEAD_LINES:
                    yield from self._read(Passage(lines, _PASSAGE_LINES, self._order))
                    lines = lines[_PASSAGE_LINES:]
            if len(lines) > 1 and sum(len(line.text) for line in lines) > _PASSAGE_CHARACTERS:
                yield from self._read(Passage(lines, len(lines) - 1, self._order))
                lines = lines[-1:]
        if lines:
            passage = Passage(lines, len(lines), self._order)
            yield from self._read(passage)
            last_line = Span(passage.starts[-2], passage.end - 1)
            yield passage.match_at(last_line, END, {})

    def _read(self, passage: Passage) -> Iterator[LogMatch]:
        self._order += passage.end
        letters = passage.text.encode().translate(_TO_LOWER_CASE, _NOT_LETTERS + b"\n")
        for parser, cues in self._cues.items():
            if not cues or any(cue in letters for cue in cues):
                yield from parser.read(passage)

    def _worth_reading(self, blocks: Iterable[bytes], unlabelled: LineOrigin) -> Iterator[_Excerpt]:
        """Yield the start of a file, its end, and each block that has a cue, along with its neighbours."""
        wanted = _Excerpt(1, b"")
        skipped = _Excerpt(1, b"")
        line_number = 1
        read_bytes = 0
        follows_a_cue = False
        for block in blocks:
            if read_bytes < _READ_IN_FULL_BYTES:
                has_cue = True
            else:
                for parser in self._cues:
                    block = parser.sift(block, line_number, unlabelled)
                has_cue = self._index.occurs_in(_letters_of(block))

            if has_cue or follows_a_cue:
                if not wanted.data:
                    wanted = skipped if skipped.data else _Excerpt(line_number, b"")
                wanted = wanted._replace(data=wanted.data + block)
                skipped = skipped._replace(data=b"")
            else:
                skipped = _Excerpt(line_number, block)

            is_complete = bool(skipped.data) or len(wanted.data) > 2 * _READ_IN_FULL_BYTES
            if wanted.data and is_complete:
                yield wanted
                wanted = wanted._replace(data=b"")

            line_number += block.count(b"\n")
            read_bytes += len(block)
            follows_a_cue = has_cue
        yield wanted if wanted.data else skipped
