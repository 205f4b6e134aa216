"""Which matches are kept, so that memory is bounded and a long log has the answer of a short one."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from whyhang.knowledge.events import EventType
from whyhang.knowledge.events.engines import FOLDED
from whyhang.knowledge.events.errors import ERROR
from whyhang.model import Gap
from whyhang.readers.logs.parser import LogMatch

MAX_OF_A_KIND = 20_000
"""Enough distinct matches for one from each of 16,384 ranks."""
MAX_OF_AN_ENDING = 100_000
"""The limit for kinds that end a rank: enough for several from each of 16,384 ranks."""
_FIRST_KEPT = 1000
"""So many of the earliest matches are never pushed out, since the first failure may explain the others."""
_MAX_ROUTINE_IN_A_FILE = 200
"""Only the latest progress matters."""
_MAX_EARLIER_ORDERS = 256
"""Enough repetitions of an error to reach back past the last few steps of a job that has it all the time."""


class _Category(NamedTuple):
    """Matches push out only those of their own category."""

    kind: EventType
    file: str | None = None
    """Set for routine lines, which are limited file by file."""
    is_lesser: bool = False
    """Caught errors and repeated time-outs must not push out those that ended a rank."""

    @property
    def ends_a_rank(self) -> bool:
        return self.kind.ends_a_rank and not self.is_lesser

    @property
    def limit(self) -> int:
        if self.kind.routine:
            return _MAX_ROUTINE_IN_A_FILE
        return MAX_OF_AN_ENDING if self.ends_a_rank else MAX_OF_A_KIND


@dataclass(slots=True)
class _Kept:
    """The matches of one category, each under what makes it distinct."""

    first: dict[object, LogMatch] = field(default_factory=dict)
    last: OrderedDict[object, LogMatch] = field(default_factory=OrderedDict)


class KeptMatches:
    """The latest match of each distinct statement. Past a limit, the first and the last of a kind are kept."""

    def __init__(self) -> None:
        self._kept: dict[_Category, _Kept] = defaultdict(_Kept)
        self._last_dropped: dict[_Category, LogMatch] = {}

    def add(self, matches: Iterable[LogMatch]) -> None:
        for match in matches:
            self._add(match)

    def _add(self, match: LogMatch) -> None:
        category = _category_of(match)
        kept = self._kept[category]
        statement = _statement_of(match)

        earlier = kept.first.pop(statement, None) or kept.last.pop(statement, None)
        if earlier and match.kind.count_repeats:
            earlier_times = earlier.number("times") or 1
            match.values["times"] = str(earlier_times + 1)
            if match.may_be_caught:
                match.earlier_orders = earlier.earlier_orders or deque(maxlen=_MAX_EARLIER_ORDERS)
                match.earlier_orders.append(earlier.order)

        if len(kept.first) < _FIRST_KEPT and not match.kind.routine:
            kept.first[statement] = match
        else:
            kept.last[statement] = match

        if len(kept.first) + len(kept.last) > category.limit:
            _, oldest = kept.last.popitem(last=False)
            self._last_dropped[category] = oldest

    def __iter__(self) -> Iterator[LogMatch]:
        for kept in self._kept.values():
            yield from kept.first.values()
        for kept in self._kept.values():
            yield from kept.last.values()
        for category, dropped in self._last_dropped.items():
            if category.ends_a_rank:  # A rank that seems silent may not have been.
                yield dropped.in_its_place(FOLDED, {"limit": str(MAX_OF_AN_ENDING)})

    def gaps(self) -> list[Gap]:
        """Return one gap if any lines were dropped that are not routine."""
        for dropped in self._last_dropped.values():
            if not dropped.kind.routine:
                what = f"some lines up to {dropped.quote.file}:{dropped.quote.line}"
                why = f"of over {MAX_OF_A_KIND:,} distinct lines of a kind, only the first and the last are kept"
                return [Gap(what, why, "Pass the log of the last attempt alone.")]
        return []


def _category_of(match: LogMatch) -> _Category:
    if match.kind.routine:
        return _Category(match.kind, file=match.quote.file)
    return _Category(match.kind, is_lesser="repeat" in match.values or match.may_be_caught)


def _statement_of(match: LogMatch) -> object:
    """Return what tells a match from a repetition. Caught errors of one type and place are one, whatever they say."""
    if match.kind is ERROR and match.stack and match.may_be_caught:
        return match.origin, match.stack, match.values["type"]
    return match.origin, match.stack, *match.values.items()
