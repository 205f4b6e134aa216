"""Turns the matches in a job's logs into evidence: an event for each, and the processes that they show."""

from collections import defaultdict
from typing import NamedTuple

from whyhang.knowledge.events.errors import ERROR
from whyhang.knowledge.events.job import THREAD
from whyhang.knowledge.events.torch import TIMEOUT
from whyhang.model import Error, Event, Evidence, Gap, Process, Quote, Thread
from whyhang.model.process import ranks_first
from whyhang.model.secrets import scrub
from whyhang.readers.logs.histories import build_history
from whyhang.readers.logs.identity import Identities, host_of, pid_of
from whyhang.readers.logs.keeping import KeptMatches
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.parser import LogMatch
from whyhang.readers.logs.superseded import drop_superseded

_FREE_TEXT_FIELDS = ("message", "whole", "because", "reason", "how", "text", "name")
"""The fields that can hold a secret."""
_ROLES_THAT_SHOW_A_WAIT = ("interrupt", "wait", "peer", "network")
_RANKS_ARE_GUESSED = Gap(
    "global ranks",
    "the log gives local ranks only, and they were taken for global ones",
    "If the job had several nodes, add this node's first rank.",
)


class _ProcessKey(NamedTuple):
    """What tells one process from another: its rank, or else its host and pid, or else its place in the log."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    origin: LineOrigin | None = None
    order: int | None = None


def assemble(kept: KeptMatches) -> Evidence:
    """Return the evidence in all the matches that later lines have not cancelled."""
    matches = drop_superseded(sorted(kept, key=lambda match: match.order))
    identities = Identities(matches)

    events = []
    by_process: dict[_ProcessKey, list[LogMatch]] = defaultdict(list)
    for match in matches:
        rank = identities.rank(match)
        _scrub(match)
        events.append(_event(match, rank))
        key = _process_key(match, rank)
        if key is not None:
            by_process[key].append(match)

    usual_group = _only_group(matches)
    uses_gpu = any(match.kind.shows_gpu_use for match in matches)
    processes = []
    for key, own in by_process.items():
        process = Process(
            rank=key.rank,
            world_size=identities.world_size,
            host=next(filter(None, map(host_of, own)), None),
            pid=next(filter(None, map(pid_of, own)), None),
            threads=_threads(own),
            history=build_history(own, key.rank, usual_group),
            errors=_errors(own),
            uses_gpu=uses_gpu,
        )
        processes.append(process)
    processes.sort(key=ranks_first)

    gaps = kept.gaps()
    if identities.assumes_one_node:
        gaps.append(_RANKS_ARE_GUESSED)
    return Evidence(source="logs", processes=tuple(processes), events=tuple(events), gaps=tuple(gaps))


def _scrub(match: LogMatch) -> None:
    """Remove secrets from a match, before an event or a process is built from it."""
    match.quote = Quote(match.quote.file, match.quote.line, scrub(match.quote.text))
    for name in _FREE_TEXT_FIELDS:
        if name in match.values:
            match.values[name] = scrub(match.values[name])


def _event(match: LogMatch, rank: int | None) -> Event:
    values = dict(match.values)
    pid = pid_of(match)
    if pid:
        values["pid"] = str(pid)
    if match.origin.task is not None:
        values["task"] = str(match.origin.task)
    text = values.pop("text", match.quote.text)
    return Event(
        kind=match.kind.name,
        text=text,
        rank=rank,
        host=host_of(match),
        values=values,
        quote=match.quote,
        stack=match.stack,
    )


def _process_key(match: LogMatch, rank: int | None) -> _ProcessKey | None:
    """Return the process to which a match belongs, if to any."""
    if not match.kind.of_a_process or match.role == "launcher":
        return None
    if rank is not None:
        return _ProcessKey(rank=rank)

    is_first_time_out = match.kind is TIMEOUT and "repeat" not in match.values
    if match.kind not in (THREAD, ERROR) and not is_first_time_out:
        return None
    pid = pid_of(match)
    if pid:
        return _ProcessKey(host=host_of(match), pid=pid)
    if match.kind is THREAD:
        return _ProcessKey(origin=match.origin)
    # Unlabelled ranks share one origin, so each error or time-out stands for a process of its own.
    return _ProcessKey(origin=match.origin, order=match.order)


def _only_group(matches: list[LogMatch]) -> str | None:
    """Return the process group that the watchdogs name, if they all name the same."""
    groups = set()
    for match in matches:
        if match.kind.names_group:
            groups.add(match.values.get("guid", match.values.get("pg")))
    return groups.pop() if len(groups) == 1 else None


def _errors(own: list[LogMatch]) -> tuple[Error, ...]:
    errors = []
    for match in own:
        if match.kind is ERROR and match.role != "interrupt":
            thread = match.values.get("thread")
            error = Error(
                type=match.values["type"],
                message=match.values["message"],
                fate="ended_thread" if thread else "fatal",
                stack=match.stack,
                thread=thread,
                quote=match.quote,
            )
            errors.append(error)
    return tuple(errors)


def _threads(own: list[LogMatch]) -> tuple[Thread, ...]:
    """Return the threads of the last dump, or else where Ctrl-C, a time-out or a peer's end found the process."""
    dumped = [match for match in own if match.kind is THREAD]
    if dumped:
        last_dump = dumped[-1].values["dump"]
        return tuple(_dumped_thread(match) for match in dumped if match.values["dump"] == last_dump)
    for match in own:
        if match.stack and match.role in _ROLES_THAT_SHOW_A_WAIT:
            return (Thread(stack=match.stack, main=True, quote=match.quote),)
    return ()


def _dumped_thread(match: LogMatch) -> Thread:
    return Thread(
        stack=match.stack,
        name=match.values.get("name"),
        tid=match.number("tid"),
        main="main" in match.values,
        holds_gil="gil" in match.values,
        quote=match.quote,
    )
