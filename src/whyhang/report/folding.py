"""Folding equal stacks and errors, so that a report grows with what differs and not with the number of ranks."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from whyhang.knowledge.packages import user_frames
from whyhang.model import Error, Evidence, Frame, Process, Record, Stack, Thread
from whyhang.model.ranks import name_ranks

# Bounds that keep the report of a job of any size short enough to read and to post.
_MAX_STACKS = 12
_MAX_ERRORS = 6
_MAX_PIDS = 3
_MAX_LINES = 30
_MAX_LIBRARY_LINES = 3
_MAX_INNERMOST_LIBRARY_LINES = 6
"""A stack's innermost frames get more room, since they show what it waits in."""
_MAX_WHOLE_LINES = 200
"""A stack that is deeper than this is a runaway recursion."""
_FRAMES_AT_A_BRANCH_POINT = 3
"""The first frame that differs, and two that it calls: the first of those often only dispatches a hook."""

_FATES = {
    "caught": "caught",
    "parked": "stored to be raised later",
    "fatal": "fatal",
    "ended_thread": "ended a thread",
    "ended_task": "ended a task",
    "dropped": "made a queue drop an item",
}
_INSTALLATION_FOLDER = re.compile(r".*/(?:site-packages|dist-packages|lib(?:64)?/python\d\.\d+t?)/")
_THREAD_NUMBERING = re.compile(r"^(?:Thread|Dummy)-\d+|[-_ ]?\d+|[()]")
"""What differs between the names of threads that do the same: "Thread-3 (save)" is left as "save"."""

Key = TypeVar("Key")


class Line(Record, frozen=True):
    """A frame, or a count of frames that were left out."""

    place: str
    function: str = ""
    source: str = ""
    stands_out: bool = False
    """Whether it is in the user's code, or is where the cause lies or the ranks part."""


class Fold(Record, frozen=True):
    """One stack or error, and all who have it."""

    who: str
    what: str
    lines: tuple[Line, ...]
    """The frames, innermost first."""
    culprit: bool = False
    background: bool = False
    """Whether it has none of the user's code, and is not a rank's main thread."""
    whole: tuple[Line, ...] = ()
    """All the frames, if `lines` leaves some out."""


class Folds(NamedTuple):
    shown: list[Fold]
    left_out: int


class _StackKey(NamedTuple):
    is_foreground: bool
    is_culprit: bool
    is_main: bool
    role: str
    stack: Stack


class _ErrorKey(NamedTuple):
    type: str
    fate: str
    stack: Stack
    caught_at: Frame | None


def first_and_commonest(ordered: Sequence[Key], most: int, size: Callable[[Key], int]) -> list[Key]:
    """Return the first few keys, with the last place kept for the largest of the rest.

    Many culprits, each somewhere else, must not push out what most ranks share.
    """
    if len(ordered) <= most:
        return list(ordered)
    return [*ordered[: most - 1], max(ordered[most - 1 :], key=size)]


def describe_fate(error: Error) -> str:
    """Say what became of an error: "fatal", "caught at train.py:12"."""
    if error.fate == "caught" and error.caught_at:
        return f"{_FATES[error.fate]} at {error.caught_at.place}"
    return _FATES[error.fate]


class StackFolding:
    """The distinct stacks and errors of a job, the culprits' first."""

    def __init__(self, evidence: Evidence, culprits: Collection[int], causes: Collection[Frame] = ()) -> None:
        """Take the frames of libraries in which the causes lie, which are never left out."""
        self._evidence = evidence
        self._culprits = frozenset(culprits)
        self._causes = frozenset(causes)
        packages = [package for machine in evidence.machines for package in machine.packages]
        snippets = [*(line for package in packages for line in package.lines), *evidence.snippets]
        self._source = {(snippet.file, snippet.line): snippet.text for snippet in snippets}

    def stacks(self) -> Folds:
        owners = self._owners_of_stacks()

        def importance(key: _StackKey) -> tuple[bool, bool, bool, int]:
            return key.is_foreground, key.is_culprit, key.is_main, len(owners[key])

        def foreground_size(key: _StackKey) -> int:
            return len(owners[key]) if key.is_foreground else 0

        ordered = sorted(owners, key=importance, reverse=True)
        folds = []
        shown = first_and_commonest(ordered, _MAX_STACKS, foreground_size)
        of_ranks = [key for key in shown if any(process.rank is not None for process in owners[key])]
        for key in shown:
            peers = [other.stack for other in of_ranks if key in of_ranks and other.role == key.role]
            lines = self._lines(key.stack, _branch_points(key.stack, peers))
            fold = Fold(
                who=_name_owners(owners[key]),
                what=key.role,
                lines=lines,
                whole=self._whole(key.stack, lines),
                culprit=key.is_culprit,
                background=not key.is_foreground,
            )
            folds.append(fold)
        return Folds(folds, len(owners) - len(folds))

    def errors(self) -> Folds:
        owners: dict[_ErrorKey, list[Process]] = defaultdict(list)
        examples: dict[_ErrorKey, Error] = {}
        blamed = set()
        for process in self._evidence.processes:
            for error in process.errors:
                key = _ErrorKey(type=error.type, fate=error.fate, stack=error.stack, caught_at=error.caught_at)
                owners[key].append(process)
                examples.setdefault(key, error)
                if process.rank in self._culprits:
                    blamed.add(key)

        culprits_first = sorted(owners, key=lambda key: key not in blamed)
        folds = []
        for key in culprits_first[:_MAX_ERRORS]:
            error = examples[key]
            what = f"{error.type}, {describe_fate(error)}"
            if error.message:
                what += f": {error.message}"
            lines = self._lines(key.stack)
            whole = self._whole(key.stack, lines)
            folds.append(
                Fold(who=_name_owners(owners[key]), what=what, lines=lines, culprit=key in blamed, whole=whole)
            )
        return Folds(folds, len(owners) - len(folds))

    def _owners_of_stacks(self) -> dict[_StackKey, list[Process]]:
        """Return each distinct stack's processes, once for each thread that has it."""
        has_user_code = functools.cache(lambda stack: bool(user_frames(stack)))
        owners: dict[_StackKey, list[Process]] = defaultdict(list)
        for process in self._evidence.processes:
            for thread in process.threads:
                if not thread.stack:
                    continue
                is_foreground = has_user_code(thread.stack) or (thread.main and process.rank is not None)
                key = _StackKey(
                    is_foreground=is_foreground,
                    is_culprit=is_foreground and process.rank in self._culprits,
                    is_main=thread.main,
                    role=_role(process, thread),
                    stack=thread.stack,
                )
                owners[key].append(process)
        return owners

    def _lines(self, stack: Stack, branch_points: Collection[Frame] = ()) -> tuple[Line, ...]:
        """Return the frames that stand out, and the two ends of each run of library frames between them."""
        pinned = {*branch_points, *self._causes}
        own_frames = set(user_frames(stack))
        lines: list[Line] = []
        for stands_out, frames in itertools.groupby(stack, lambda frame: frame in own_frames or frame in pinned):
            run = [self._line(frame, stands_out=stands_out, with_source=stands_out) for frame in frames]
            if not stands_out:
                most = _MAX_LIBRARY_LINES if lines else _MAX_INNERMOST_LIBRARY_LINES
                run = _shorten(run, most, "library frames")
            lines.extend(run)

        shortened = _shorten(lines, _MAX_LINES, "frames")
        needed = {self._line(frame, stands_out=True, with_source=True) for frame in pinned.intersection(stack)}
        return tuple(shortened if needed <= set(shortened) else _shorten(lines, _MAX_WHOLE_LINES, "frames"))

    def _whole(self, stack: Stack, lines: Sequence[Line]) -> tuple[Line, ...]:
        """Return every frame of a stack, unless `lines` has them all."""
        if len(lines) == len(stack):
            return ()
        own_frames = set(user_frames(stack))
        whole = [self._line(frame, stands_out=frame in own_frames, with_source=True) for frame in stack]
        return tuple(_shorten(whole, _MAX_WHOLE_LINES, "frames"))

    def _line(self, frame: Frame, *, stands_out: bool, with_source: bool) -> Line:
        path = _INSTALLATION_FOLDER.sub("", frame.file)
        if directory := self._evidence.directory:
            path = path.removeprefix(directory.rstrip("/") + "/")
        source = self._source.get((frame.file, frame.line), "").strip() if with_source else ""
        return Line(place=f"{path}:{frame.line}", function=frame.function, source=source, stands_out=stands_out)


def _branch_points(stack: Stack, others: Sequence[Stack]) -> set[Frame]:
    """Return the frames at which a stack first differs from each of the others, seen from their outermost."""
    inwards = stack[::-1]
    frames: set[Frame] = set()
    for other in others:
        for depth, (frame, theirs) in enumerate(zip(inwards, other[::-1], strict=False)):
            # Nodes may have one library at different paths.
            if (frame.place, frame.function) != (theirs.place, theirs.function):
                frames.update(inwards[depth : depth + _FRAMES_AT_A_BRANCH_POINT])
                break
    return frames


def _shorten(lines: list[Line], most: int, what: str) -> list[Line]:
    """Replace the middle by one line that counts it, so that `most` lines are left."""
    if len(lines) <= most:
        return lines
    kept = most - 1
    tail = kept // 2
    head = kept - tail
    return [*lines[:head], Line(f"... {len(lines) - kept} {what}"), *lines[-tail:]]


def _role(process: Process, thread: Thread) -> str:
    if thread.main:
        role = "main thread"
    else:
        name = _THREAD_NUMBERING.sub("", thread.name or "").strip()
        role = f"thread {name}".strip()
    if process.state == "stopped":
        role += ", suspended"
    return role


def _name_owners(processes: Sequence[Process]) -> str:
    """Name the owners of one stack. A process is listed once for each of its threads."""
    ranks = {process.rank for process in processes if process.rank is not None}
    others = list({id(process): process for process in processes if process.rank is None}.values())
    parts = []
    if ranks:
        parts.append(name_ranks(ranks))
    if len(others) == 1:
        parts.append(others[0].label)
    elif others:
        parts.append(f"{len(others):,} processes ({_list_pids(others)})")

    name = " and ".join(parts)
    if len(processes) > len(ranks) + len(others):
        name += f", {len(processes):,} threads"
    return name


def _list_pids(processes: Sequence[Process]) -> str:
    pids = [str(process.pid or "?") for process in processes[:_MAX_PIDS]]
    if len(processes) > _MAX_PIDS:
        pids.append("...")
    return ", ".join(pids)
