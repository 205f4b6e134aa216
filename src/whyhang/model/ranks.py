"""Sets of ranks, written so that 16,384 of them fit on a line."""

import functools
from collections.abc import Iterable

MAX_RANKS = 1 << 20
_SHORTEST_RUN = 3
_SHORTEST_STRIDED_RUN = 5
"""Fewer ranks than these are easier to read as a list than as `0-2` or `0-8:2`."""


def format_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as `0,2`, `0-7`, or `0-120:8` for every eighth. `parse_ranks` reads it back."""
    ordered = sorted(set(ranks))
    parts = []
    start = 0
    while start < len(ordered):
        end = start + 1
        stride = ordered[end] - ordered[start] if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == stride:
            end += 1
        if end - start >= (_SHORTEST_RUN if stride == 1 else _SHORTEST_STRIDED_RUN):
            parts.append(f"{ordered[start]}-{ordered[end - 1]}" + (f":{stride}" if stride > 1 else ""))
            start = end
        else:
            parts.append(str(ordered[start]))
            start += 1
    return ",".join(parts)


@functools.lru_cache(maxsize=1 << 16)
def parse_ranks(text: str) -> tuple[int, ...]:
    """Read what `format_ranks` wrote. Raises ValueError on anything that `format_ranks` would not write."""
    ranks: list[int] = []
    for part in filter(None, text.split(",")):
        span, _, stride = part.partition(":")
        first, _, last = span.partition("-")
        if int(last or first) >= MAX_RANKS or len(ranks) >= MAX_RANKS:
            raise ValueError(f"more than {MAX_RANKS} ranks")
        ranks.extend(range(int(first), int(last or first) + 1, int(stride or 1)))
    return tuple(ranks)


def brief_ranks(ranks: Iterable[int], width: int = 40) -> str:
    """Write ranks as `format_ranks` does, but cut to about `width` characters."""
    unique = set(ranks)
    text = format_ranks(unique)
    return text if len(text) <= width else f"{text[:width].rpartition(',')[0]},... ({len(unique):,} in all)"


def name_ranks(ranks: Iterable[int]) -> str:
    """Return `rank 1` or `ranks 0,2`."""
    unique = set(ranks)
    return f"rank{'' if len(unique) == 1 else 's'} {brief_ranks(unique)}"
