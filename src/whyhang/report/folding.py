"""Folding equal stacks and errors, so that a report grows with what differs and not with the number of ranks."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from whyhang.knowledge.packages import user_frames
from whyhang.model import Evidence, Frame, Process, Record, Stack, Thread
from whyhang.model.ranks import name_ranks

_MAX_FOLDS = 12
_MAX_LINES = 30
FATES = {"caught": "caught", "parked": "stored to be raised later", "fatal": "fatal"}
FATES |= {"ended_thread": "ended a thread", "ended_task": "ended a task"}

_ErrorKey = tuple[str, str, Stack, Frame | None]
Key = TypeVar("Key")


class _StackKey(NamedTuple):
    chief: bool
    culprit: bool
    main: bool
    role: str
    stack: Stack


class Line(Record, frozen=True):
    """A frame, or a count of frames that were left out."""

    place: str
    function: str = ""
    source: str = ""
    own: bool = False


class Fold(Record, frozen=True):
    who: str
    what: str
    lines: tuple[Line, ...]
    """Innermost first."""
    culprit: bool = False
    background: bool = False
    """None of it is the user's code, and it is not a rank's main thread."""


def first_and_commonest(ordered: Sequence[Key], most: int, size: Callable[[Key], int]) -> list[Key]:
    """Many culprits, each somewhere else, must not crowd out what most ranks share."""
    if len(ordered) <= most:
        return list(ordered)
    return [*ordered[: most - 1], max(ordered[most - 1 :], key=size)]


class Folder:
    def __init__(self, evidence: Evidence, culprits: Collection[int]) -> None:
        self._evidence, self._culprits = evidence, frozenset(culprits)
        self._source = {(snippet.file, snippet.line): snippet.text for snippet in evidence.snippets}

    def stacks(self) -> tuple[list[Fold], int]:
        """The culprits' first, and how many more there are."""
        groups: dict[_StackKey, list[Process]] = defaultdict(list)
        has_own = functools.cache(lambda stack: bool(user_frames(stack)))
        for process in self._evidence.processes:
            for thread in (thread for thread in process.threads if thread.stack):
                chief = has_own(thread.stack) or (thread.main and process.rank is not None)
                culprit = chief and process.rank in self._culprits
                groups[_StackKey(chief, culprit, thread.main, _role(process, thread), thread.stack)].append(process)
        ordered = sorted(groups, key=lambda key: (key.chief, key.culprit, key.main, len(groups[key])), reverse=True)
        shown = first_and_commonest(ordered, _MAX_FOLDS, lambda key: key.chief * len(groups[key]))
        folds = [
            Fold(_name(groups[key]), key.role, self._lines(key.stack), key.culprit, not key.chief) for key in shown
        ]
        return folds, len(ordered) - len(shown)

    def errors(self) -> tuple[list[Fold], int]:
        groups: dict[_ErrorKey, list[Process]] = defaultdict(list)
        messages: dict[_ErrorKey, str] = {}
        for process in self._evidence.processes:
            for error in process.errors:
                key: _ErrorKey = (error.type, error.fate, error.stack, error.caught_at)
                groups[key].append(process)
                messages.setdefault(key, error.message)
        blamed = {key for key, members in groups.items() if any(p.rank in self._culprits for p in members)}
        folds = []
        for key in sorted(groups, key=lambda key: key not in blamed)[: _MAX_FOLDS // 2]:
            kind, fate, stack, caught_at = key
            how = FATES[fate] + (f" at {caught_at.place}" if caught_at and fate == "caught" else "")
            what = f"{kind}, {how}" + (f": {messages[key]}" if messages[key] else "")
            folds.append(Fold(_name(groups[key]), what, self._lines(stack), key in blamed))
        return folds, len(groups) - len(folds)

    def _lines(self, stack: Stack) -> tuple[Line, ...]:
        """The user's frames, and of each run of library frames the two ends."""
        own = set(user_frames(stack))
        lines: list[Line] = []
        for is_own, members in itertools.groupby(stack, own.__contains__):
            run = [self._line(frame, is_own) for frame in members]
            lines += run if is_own else _shorten(run, 3 if lines else 6, "library frames")
        return tuple(_shorten(lines, _MAX_LINES, "frames"))

    def _line(self, frame: Frame, own: bool) -> Line:
        path = re.sub(r".*/(?:site-packages|dist-packages|lib(?:64)?/python\d\.\d+t?)/", "", frame.file)
        if directory := self._evidence.directory:
            path = path.removeprefix(directory.rstrip("/") + "/")
        source = self._source.get((frame.file, frame.line), "").strip() if own else ""
        return Line(f"{path}:{frame.line}", frame.function, source, own)


def _shorten(lines: list[Line], most: int, what: str) -> list[Line]:
    if len(lines) <= most:
        return lines
    head, tail = (most - 1) - (most - 1) // 2, (most - 1) // 2
    return [*lines[:head], Line(f"... {len(lines) - head - tail} {what}"), *lines[-tail:]]


def _role(process: Process, thread: Thread) -> str:
    name = re.sub(r"^(?:Thread|Dummy)-\d+|[-_ ]?\d+|[()]", "", thread.name or "").strip()
    role = "main thread" if thread.main else f"thread {name}".strip()
    return role + (", suspended" if process.state == "stopped" else "")


def _name(processes: Sequence[Process]) -> str:
    """One entry a thread, so a process may be there several times."""
    ranks = {process.rank for process in processes if process.rank is not None}
    others = list({id(process): process for process in processes if process.rank is None}.values())
    parts = [name_ranks(ranks)] if ranks else []
    if others:
        parts.append(others[0].label if len(others) == 1 else f"{len(others):,} processes ({_pids(others)})")
    several = len(processes) > len(ranks) + len(others)
    return " and ".join(parts) + (f", {len(processes):,} threads" if several else "")


def _pids(processes: Iterable[Process]) -> str:
    pids = [str(process.pid or "?") for process in processes]
    return ", ".join(pids[:3]) + (", ..." if len(pids) > 3 else "")
