"""Turns text as people paste it back into the lines that the job wrote, each with who wrote it."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from whyhang.readers.logs.labels import GLUED_START, LIKELY_START, SURE_START, TASK_START, LineOrigin, read_labels

_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|␛|\ufffd)\[[\d;?]{0,24}[A-Za-z]|\[[\d;]{1,12}m")
_STRAY = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff\ufffd]+")
_QUOTING = re.compile(r"(?:>(?: |$)){1,4}")
"""The marks of a quotation in Markdown or in an email."""
_RICH_COLUMN = re.compile(r"(?<=\s)api\.py:\d{1,6}(?=\s|$)")
"""Through rich, torchrun's lines have their source in a column, which may fall in the middle of a sentence."""
_JSON_STRING = re.compile(r'\s{0,20}(?:\{"log":)?"(.*\\n)"(?:,.{0,200})?$')
"""A line as notebooks and Docker's own log files hold it."""
_ESCAPE = re.compile(r'\\(?:[rn"]|u003[ce])')
_ESCAPES = {"r": "\r", "n": "\r", '"': '"', "u003c": "<", "u003e": ">"}
_MAX_END_CHARACTERS = 1 << 18
"""Only this much is read of each end of a message of megabytes, such as a printed batch."""

_TERMINAL_WIDTHS = range(40, 400)
"""The lengths of a row that may be a terminal's width."""
_ROW_START_CHARACTERS = 6
"""Rows that begin with the same so many characters, after rows of different lengths, are taken to begin lines."""
_SHARED_START_CHARACTERS = 4
"""A row that shares so many first characters with the one before it is taken to begin a line."""
_MIN_VOTES_AMONG_LONGER_ROWS = 3
"""A width needs this much support where some rows are longer than it."""


class Line(NamedTuple):
    """One line as the job wrote it."""

    number: int
    """The number of the row of the file in which it begins."""
    origin: LineOrigin
    labels: str
    text: str


def split_lines(text: str, first_number: int, unlabelled: LineOrigin) -> Iterator[Line]:
    """Yield the lines of a text, without colours, wraps and quoting, and apart where they were run together."""
    text = _COLOUR.sub("", text)
    text = _STRAY.sub("", text)
    rows = text.replace("\r\n", "\n").split("\n")
    for number, row in _unwrapped(rows, first_number):
        yield from _lines_in(_undecorated(row), number, unlabelled)


def _undecorated(row: str) -> str:
    """Return a row without what a browser, a notebook, Docker or rich did to it."""
    if not row.isascii():
        row = row.replace("\xa0", " ").replace("“", '"').replace("”", '"').rstrip("│ ")
    if '\\n"' in row:
        string = _JSON_STRING.match(row)
        if string:
            row = _ESCAPE.sub(_unescaped, string[1])
    if " api.py:" in row:
        row = _RICH_COLUMN.sub("", row)
    return row


def _unescaped(escape: re.Match[str]) -> str:
    return _ESCAPES[escape[0].removeprefix("\\")]


def _lines_in(row: str, number: int, unlabelled: LineOrigin) -> Iterator[Line]:
    """Yield the lines in one row: those that a progress bar drew over each other, and those glued together."""
    origin = unlabelled
    for drawn in row.split("\r"):
        start = 0
        while start < len(drawn):
            origin, body = read_labels(drawn, start, origin)
            first_character = body + 1 if drawn.startswith(" ", body) else body
            glued = GLUED_START.search(drawn, first_character + 1)
            end = glued.start() if glued else len(drawn)
            text = drawn[body:end].strip()
            if text:
                yield Line(number=number, origin=origin, labels=drawn[start:body], text=_shortened(text))

            # A launcher labels a whole line, so what is glued to it has the same writer. Torch labels a message.
            introduces_a_traceback = text.endswith(":") and drawn.startswith("Traceback", end)
            if not introduces_a_traceback:
                origin = origin._replace(rank=unlabelled.rank, pid=None)
            start = end


def _shortened(text: str) -> str:
    if len(text) <= 2 * _MAX_END_CHARACTERS:
        return text
    return f"{text[:_MAX_END_CHARACTERS]} ... {text[-_MAX_END_CHARACTERS:]}"


def _unwrapped(rows: list[str], first_number: int) -> Iterator[tuple[int, str]]:
    """Undo a terminal's hard wraps, and yield each whole row with the number of its first part.

    A break between words needs no undoing: patterns take it for a space.
    """
    lengths = [_unpadded_length(row) for row in rows]
    rows = [_unquoted(row) for row in rows]
    widths = _wrap_widths(lengths, rows)
    parts: list[str] = []
    for index, row in enumerate(rows):
        parts.append(row)
        may_be_wrapped = lengths[index] in widths and index + 1 < len(rows)
        if may_be_wrapped and not _starts_anew(parts[0], rows[index + 1]):
            continue
        yield first_number + index + 1 - len(parts), "".join(parts)
        parts = []


def _unpadded_length(row: str) -> int:
    """Return the length of a row without the spaces with which tmux pads every row to its width."""
    if row.endswith("  "):
        return len(row.rstrip())
    return len(row)


def _unquoted(row: str) -> str:
    quoting = _QUOTING.match(row)
    return row[quoting.end() :] if quoting else row


def _starts_anew(line: str, next_row: str) -> bool:
    """Whether the next row is surely no part of this line."""
    if SURE_START.match(next_row):
        return True
    # A cut number can look like srun's label, but srun labels every line.
    return bool(TASK_START.match(next_row) and TASK_START.match(line))


def _wrap_widths(lengths: list[int], rows: list[str]) -> set[int]:
    """Return the lengths after which the next row mostly starts as no line does."""
    votes = _votes_for_widths(lengths, rows)
    ordered = sorted(lengths)
    widths = set()
    for length, count in votes.items():
        # A terminal leaves no longer row, though other text may have been pasted beside its own.
        longer_rows = len(ordered) - bisect.bisect_right(ordered, length)
        needed = max(_MIN_VOTES_AMONG_LONGER_ROWS, longer_rows) if longer_rows else 1
        if count >= needed:
            widths.add(length)
    return widths


def _votes_for_widths(lengths: list[int], rows: list[str]) -> Counter[int]:
    """Return, for each length, how many more of its rows seem to go on in the next row than seem not to."""
    lengths_before: dict[str, set[int]] = defaultdict(set)
    for previous_length, row in zip([0, *lengths], rows, strict=False):
        lengths_before[row[:_ROW_START_CHARACTERS]].add(previous_length)

    votes: Counter[int] = Counter()
    for length, row, next_row in zip(lengths, rows, rows[1:], strict=False):
        if length not in _TERMINAL_WIDTHS or next_row.startswith("  "):
            continue
        is_a_common_start = len(lengths_before[next_row[:_ROW_START_CHARACTERS]]) > 1
        if is_a_common_start or _start_alike(row, next_row) or LIKELY_START.match(next_row):
            votes[length] -= 1
        else:
            votes[length] += 1
    return votes


def _start_alike(row: str, next_row: str) -> bool:
    """Whether two rows begin with the same text, other than a rule such as `====`."""
    start = row[:_SHARED_START_CHARACTERS]
    is_a_rule = start == row[:1] * _SHARED_START_CHARACTERS
    return next_row[:_SHARED_START_CHARACTERS] == start and not is_a_rule
