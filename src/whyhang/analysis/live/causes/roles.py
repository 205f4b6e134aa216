"""Ranks that run one loop, and came to it by different ways: rank 0 under a profiler, or in the process that spawned.

All their stacks differ from the outermost frames on. That is not where they parted, since they have made the loop's
calls together. So those frames are left out, and the ranks are compared from the function that they all entered.
"""

import collections
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.analysis.live.causes.branches import in_same_function
from whyhang.analysis.live.causes.positions import are_in_two_arms, loops_of, path_of
from whyhang.knowledge.python_frames import began_in_threading
from whyhang.knowledge.stacks import PROGRAM_START
from whyhang.model import Call, CallWindow, Evidence, Frame, History, Job, Process, Stack


class Role(NamedTuple):
    """The way by which some ranks came to a function that others came to by another."""

    callers: Stack
    """The frames of `path_of` above that function."""
    entry: Frame
    """A line of that function."""


class _Way(NamedTuple):
    """One chain of calls to a loop, with the ranks that took it and what they called in the loop."""

    callers: Stack
    users: set[int]
    calls: set[Call]
    """Their stacks are paths that begin in the loop's function."""


def find_roles(job: Job, calls_by_rank: Iterable[Iterable[Call]]) -> frozenset[Role]:
    """Return the roles that the ranks' calls show."""
    roles: set[Role] = set()
    for head, ways in _ways_to_loops(job, calls_by_rank).items():
        for one, other in itertools.combinations(ways, 2):
            if _stand_for_each_other(one, other, ways):
                roles.update(_roles_on(job, (*one.callers, head), (*other.callers, head)))
    return frozenset(roles)


def _ways_to_loops(job: Job, calls_by_rank: Iterable[Iterable[Call]]) -> dict[Frame, list[_Way]]:
    """Return the ways to each outermost loop, in the order of their lines."""
    ways: dict[Frame, dict[Stack, _Way]] = collections.defaultdict(dict)
    loops_around = functools.cache(functools.partial(loops_of, job))
    for number, calls in enumerate(calls_by_rank):
        for call in calls:
            loops = loops_around(call.stack)
            if loops and not began_in_threading(call.stack):
                callers = loops[0].callers
                way = ways[loops[0].head].setdefault(callers, _Way(callers, set(), set()))
                way.users.add(number)
                way.calls.add(Call(call.op, call.shape, call.dtype, path_of(call.stack)[len(callers) :]))
    return {head: sorted(some.values(), key=_lines_of) for head, some in ways.items()}


def _lines_of(way: _Way) -> list[int]:
    return [frame.line for frame in way.callers]


def _stand_for_each_other(one: _Way, other: _Way, ways: Sequence[_Way]) -> bool:
    """Whether different ranks took two ways to do the same thing.

    Arms that give a helper different work, or that call it a different number of times, are where the ranks parted.
    """
    if not one.users.isdisjoint(other.users) or one.calls.isdisjoint(other.calls):
        return False
    ours = [way for way in ways if way.users & one.users and not way.users & other.users]
    theirs = [way for way in ways if way.users & other.users and not way.users & one.users]
    return len(ours) == len(theirs) and ours.index(one) == theirs.index(other)


def _roles_on(job: Job, path: Stack, other: Stack) -> list[Role]:
    """Return the roles on two paths to one loop, if a rank takes either one or the other."""
    shared = 1
    while shared < min(len(path), len(other)) and path[-shared - 1] == other[-shared - 1]:
        shared += 1
    ours, theirs = next(pair for pair in zip(path, other, strict=False) if pair[0] != pair[1])
    begin_apart = not in_same_function(path[0], other[0])
    if not begin_apart and not (in_same_function(ours, theirs) and are_in_two_arms(job, ours, theirs)):
        return []
    return [Role(one[:-shared], one[-shared]) for one in (path, other)]


@functools.lru_cache(maxsize=4096)
def _cut(stack: Stack, roles: frozenset[Role]) -> Stack:
    path = path_of(stack)
    depths = [len(role.callers) for role in roles if _plays(path, role)]
    if not depths or began_in_threading(stack):
        return stack
    depth = max(depths)
    # A function that calls itself has its frame on the stack several times.
    places = [place for place, frame in enumerate(stack) if frame == path[depth]]
    place = places[path[depth + 1 :].count(path[depth])]
    return (*stack[: place + 1], PROGRAM_START)


def _plays(path: Stack, role: Role) -> bool:
    depth = len(role.callers)
    return len(path) > depth and path[:depth] == role.callers and in_same_function(path[depth], role.entry)


def _calls_without(calls: Iterable[Call], roles: frozenset[Role]) -> tuple[Call, ...]:
    return tuple(replace(call, stack=_cut(call.stack, roles)) for call in calls)


def window_without_roles(job: Job, window: CallWindow) -> CallWindow:
    roles = find_roles(job, (map(window.calls.__getitem__, set(member.calls)) for member in window.members))
    return replace(window, calls=_calls_without(window.calls, roles)) if roles else window


def evidence_without_roles(job: Job, evidence: Evidence) -> Evidence | None:
    """Return the evidence without the frames of the roles that the job's ranks play, or None if they play none."""
    if not evidence.snippets:
        return None
    # Thousands of ranks may share one table of calls.
    tables = {tuple(map(id, calls)): calls for calls in map(_tables_of, job.ranks.values())}
    roles = find_roles(job, map(itertools.chain.from_iterable, tables.values()))
    if not roles:
        return None
    return replace(evidence, processes=tuple(_process_without(process, roles) for process in evidence.processes))


def _tables_of(process: Process) -> Collection[Collection[Call]]:
    return [history.calls for history in (process.history, process.journal) if history]


def _process_without(process: Process, roles: frozenset[Role]) -> Process:
    return replace(
        process,
        threads=tuple(replace(thread, stack=_cut(thread.stack, roles)) for thread in process.threads),
        history=_history_without(process.history, roles),
        journal=_history_without(process.journal, roles),
    )


def _history_without(history: History | None, roles: frozenset[Role]) -> History | None:
    if history is None:
        return None
    calls = _calls_without((pending.call for pending in history.pending), roles)
    pending = tuple(replace(one, call=call) for one, call in zip(history.pending, calls, strict=True))
    return replace(history, calls=_calls_without(history.calls, roles), pending=pending)
