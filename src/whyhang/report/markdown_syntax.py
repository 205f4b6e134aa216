"""Markdown's building blocks, written so that nothing in a job's text becomes markup."""

import re
from collections.abc import Iterable, Sequence

_CODE = re.compile(r"`([^`]+)`|((?<!\S)[^\s`]*(?:@\w|#\d|://|www\.|\$|:[a-z_]+:)[^\s`]*)")
"""What the text itself quotes, and words that a tracker would turn into a mention, a link or a formula."""
_MARKUP = re.compile(r"[\\`*\[\]<>&~|]|(?<![^\W_])_|_(?![^\W_])|^[-+#=]")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])")
_UNESCAPED_BAR = re.compile(r"(?<!\\)\|")
_LEAST_FENCE_TICKS = 3


def prose(text: str) -> str:
    """Return the text as one line in which nothing is markup, but for quoted code."""
    text = " ".join(text.split())
    parts = []
    position = 0
    for match in _CODE.finditer(text):
        # Two spans that touched would be read as one, with different ends.
        parts.append(_escape(text[position : match.start()]) or " ")
        parts.append(code(match[1] or match[2]))
        position = match.end()
    parts.append(_escape(text[position:]))
    return _LIST_NUMBER.sub(r"\1\\\2", "".join(parts).lstrip())


def code(text: str) -> str:
    """Return the text as a span of code, on one line."""
    text = " ".join(text.split())
    if not text:
        return ""
    ticks = _enclosing_ticks(text, least=1)
    if "`" in text:
        return f"{ticks} {text} {ticks}"
    return f"{ticks}{text}{ticks}"


def code_block(lines: Iterable[str]) -> str:
    text = "\n".join(lines)
    ticks = _enclosing_ticks(text, least=_LEAST_FENCE_TICKS)
    return f"{ticks}text\n{text}\n{ticks}"


def bullet_list(items: Iterable[str]) -> str:
    """Return a list of plain texts."""
    return "\n".join(f"- {prose(item)}" for item in items)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table whose cells are Markdown already."""
    rule = ["---"] * len(header)
    return "\n".join(_table_row(cells) for cells in (header, rule, *rows))


def _table_row(cells: Sequence[str]) -> str:
    escaped = [_UNESCAPED_BAR.sub(r"\\|", cell) for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _enclosing_ticks(text: str, least: int) -> str:
    """Return more backticks than the text has in a row."""
    longest = max((len(run) for run in re.findall(r"`+", text)), default=0)
    return "`" * max(least, longest + 1)
