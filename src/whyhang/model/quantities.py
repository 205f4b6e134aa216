"""Times, ranges and lists, as people read them."""

from collections.abc import Iterable


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def span(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return "-".join(dict.fromkeys(f"{end(known):.0f}" for end in (min, max))) if known else ""


def some(values: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    unique = list(dict.fromkeys(values))
    return separator.join(unique[:most]) + (f" and {len(unique) - most:,} more" if len(unique) > most else "")
