"""Streams a file past the families. A long log is mostly routine, and that part is never decoded."""

import string
from collections.abc import Iterable, Iterator, Sequence

from whyhang.model.text import as_text
from whyhang.readers.logs.lines import Line, LineOrigin, split_lines
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_FOLD = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
_NOT_LETTERS = bytes(set(range(256)) - set(string.ascii_letters.encode() + b"\r\n"))
_READ_IN_FULL_BYTES = 1 << 18
_PASSAGE_LINES = 4000
_LOOKAHEAD_LINES = 200


def _gist(data: bytes) -> bytes:
    """The letters of the distinct lines. Without their numbers, a thousand lines of training are two or three."""
    return b"".join(dict.fromkeys(data.translate(_FOLD, _NOT_LETTERS).split(b"\n")))


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // 4 * 4].cast("I")


class Scanner:
    def __init__(self, parsers: Sequence[LogParser]) -> None:
        self._parsers = [(parser, [_gist(cue.encode()) for cue in parser.cues]) for parser in parsers]
        cues = {cue for _, cues in self._parsers for cue in cues}
        self._cues = [cue for cue in cues if not any(other in cue for other in cues - {cue})]
        self._short_cues = [cue for cue in self._cues if len(cue) < 7]
        self._cues_by_word: dict[int, list[bytes]] = {}
        for cue in set(self._cues) - set(self._short_cues):
            for start in range(len(cue) // 2 - 3, len(cue) // 2 + 1):
                self._cues_by_word.setdefault(_words(cue[start : start + 4])[0], []).append(cue)
        self._order = 0

    def scan(self, blocks: Iterable[bytes], unlabelled: LineOrigin) -> Iterator[LogMatch]:
        lines: list[Line] = []
        for number, text in self._worth_reading(blocks, unlabelled):
            for line in split_lines(text, number, unlabelled):
                lines.append(line)
                if len(lines) >= _PASSAGE_LINES + _LOOKAHEAD_LINES:
                    yield from self._read(Passage(lines, _PASSAGE_LINES, self._order))
                    lines = lines[_PASSAGE_LINES:]
            if len(lines) > 1 and sum(len(line.text) for line in lines) > 1 << 22:
                yield from self._read(Passage(lines, len(lines) - 1, self._order))
                lines = lines[-1:]
        if lines:
            last = Passage(lines, len(lines), self._order)
            yield from self._read(last)
            yield last.log_match("end", {}, last.starts[-2], last.end - 1)

    def _read(self, passage: Passage) -> Iterator[LogMatch]:
        self._order += passage.end
        gist = passage.text.encode().translate(_FOLD, _NOT_LETTERS + b"\n")
        for parser, cues in self._parsers:
            if not cues or any(cue in gist for cue in cues):
                yield from parser.read(passage)

    def _has_cue(self, gist: bytes) -> bool:
        """Wherever a cue of seven letters lies, it covers an aligned word of four. One pass finds all of those."""
        words = self._cues_by_word.keys() & _words(gist)
        likely = {cue for word in words for cue in self._cues_by_word[word]}
        return any(cue in gist for cue in (*self._short_cues, *likely))

    def _worth_reading(self, blocks: Iterable[bytes], unlabelled: LineOrigin) -> Iterator[tuple[int, str]]:
        """The start, the end, and blocks with a cue along with their neighbours; each with its first line's number."""
        run, run_number = b"", 1
        skipped, skipped_number = b"", 1
        number, size, after_cue = 1, 0, False
        for block in blocks:
            for parser, _ in self._parsers if size >= _READ_IN_FULL_BYTES else ():
                block = parser.sift(block, number, unlabelled)
            cued = size < _READ_IN_FULL_BYTES or self._has_cue(_gist(block))
            if cued or after_cue:
                if not run:
                    run, run_number = skipped, skipped_number if skipped else number
                run, skipped = run + block, b""
            else:
                skipped, skipped_number = block, number
            if run and (skipped or len(run) > 2 * _READ_IN_FULL_BYTES):
                yield run_number, as_text(run)
                run = b""
            number, size, after_cue = number + block.count(b"\n"), size + len(block), cued
        yield run_number if run else skipped_number, as_text(run or skipped)
