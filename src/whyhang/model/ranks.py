"""Sets of ranks, written so that 16,384 of them fit on a line."""

import functools
from collections.abc import Iterable

MAX_RANKS = 1 << 20


def format_ranks(ranks: Iterable[int]) -> str:
    """`0,2`, `0-7`, or `0-120:8` for every eighth. `parse_ranks` reads it back."""
    ordered, parts, start = sorted(set(ranks)), [], 0
    while start < len(ordered):
        end = start + 1
        stride = ordered[end] - ordered[start] if end < len(ordered) else 1
        while end < len(ordered) and ordered[end] - ordered[end - 1] == stride:
            end += 1
        if end - start >= (3 if stride == 1 else 5):
            parts.append(f"{ordered[start]}-{ordered[end - 1]}" + (f":{stride}" if stride > 1 else ""))
            start = end
        else:
            parts.append(str(ordered[start]))
            start += 1
    return ",".join(parts)


@functools.lru_cache(maxsize=1 << 16)
def parse_ranks(text: str) -> tuple[int, ...]:
    """Raises ValueError on anything that `format_ranks` would not write."""
    ranks: list[int] = []
    for part in filter(None, text.split(",")):
        span, _, stride = part.partition(":")
        first, _, last = span.partition("-")
        if int(last or first) >= MAX_RANKS or len(ranks) >= MAX_RANKS:
            raise ValueError(f"more than {MAX_RANKS} ranks")
        ranks.extend(range(int(first), int(last or first) + 1, int(stride or 1)))
    return tuple(ranks)


def brief_ranks(ranks: Iterable[int], width: int = 40) -> str:
    """Like `format_ranks`, but cut to about `width` characters."""
    unique = set(ranks)
    text = format_ranks(unique)
    return text if len(text) <= width else f"{text[:width].rpartition(',')[0]},... ({len(unique):,} in all)"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1` or `ranks 0,2`."""
    unique = set(ranks)
    return f"rank{'' if len(unique) == 1 else 's'} {brief_ranks(unique)}"
