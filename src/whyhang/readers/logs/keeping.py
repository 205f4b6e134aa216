"""Which sightings are kept, so that memory is bounded and a long log has the answer of a short one."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator

from whyhang.model import Gap
from whyhang.readers.logs.parser import LogMatch

MAX_OF_A_KIND = 20_000
MAX_OF_AN_ENDING = 100_000
_FIRST_KEPT = 1000
_RECENT_PROGRESS = 200
_ROUTINE = ("progress", "bar", "finished", "done")
_ENDINGS = frozenset({"timeout", "counters", "dump_signal", "gloo_timeout", "peer_gone", "exit", "stopped", "error"})
_COUNTED = ("gloo_timeout", "peer_gone", "error", "allocation_failed")
"""Unlabelled ranks write the very same line, and so does the allocator's second try."""


class LogMatches:
    """The latest of each distinct statement. Past a limit, the first and the last of a kind are kept."""

    def __init__(self) -> None:
        self._first: dict[str, dict[object, LogMatch]] = defaultdict(dict)
        self._last: dict[str, OrderedDict[object, LogMatch]] = defaultdict(OrderedDict)
        self._dropped: dict[str, LogMatch] = {}

    def add(self, log_matches: Iterable[LogMatch]) -> None:
        for seen in log_matches:
            shelf, limit = _shelf(seen)
            first, last = self._first[shelf], self._last[shelf]
            key = (seen.origin, seen.stack, *([seen.values["type"]] if _is_caught(seen) else seen.values.items()))
            earlier = first.pop(key, None) or last.pop(key, None)
            if earlier and seen.kind in _COUNTED:
                seen.values["times"] = str((earlier.number("times") or 1) + 1)
            (first if len(first) < _FIRST_KEPT and seen.kind not in _ROUTINE else last)[key] = seen
            if len(first) + len(last) > limit:
                self._dropped[shelf] = last.popitem(last=False)[1]

    def __iter__(self) -> Iterator[LogMatch]:
        for kept in (*self._first.values(), *self._last.values()):
            yield from kept.values()
        for shelf, seen in self._dropped.items():
            if shelf in _ENDINGS:  # A rank that seems silent may not have been.
                yield LogMatch("folded", {"limit": str(MAX_OF_AN_ENDING)}, seen.origin, seen.quote, seen.order)

    def gaps(self) -> list[Gap]:
        why = f"of over {MAX_OF_A_KIND:,} distinct lines of a kind, only the first and the last are kept"
        dropped = [seen.quote for seen in self._dropped.values() if seen.kind not in _ROUTINE]
        remedy = "Pass the log of the last attempt alone."
        return [Gap(f"some lines up to {quote.file}:{quote.line}", why, remedy) for quote in dropped[:1]]


def _is_caught(seen: LogMatch) -> bool:
    return seen.kind == "error" and seen.role == "own" and bool(seen.stack) and "uncaught" not in seen.values


def _shelf(seen: LogMatch) -> tuple[str, int]:
    """Lines push out only those on their own shelf."""
    if seen.kind in _ROUTINE:
        return f"{seen.kind} {seen.quote.file}", _RECENT_PROGRESS
    if "repeat" in seen.values or (seen.role == "own" and "uncaught" not in seen.values):
        return f"lesser {seen.kind}", MAX_OF_A_KIND
    return seen.kind, MAX_OF_AN_ENDING if seen.kind in _ENDINGS else MAX_OF_A_KIND
