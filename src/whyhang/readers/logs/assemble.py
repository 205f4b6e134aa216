"""Sightings to evidence."""

from collections import defaultdict

from msgspec.structs import replace

from whyhang.model import Error, Event, Evidence, Gap, Process, Quote, Thread
from whyhang.model.secrets import scrub
from whyhang.readers.logs.histories import build_history
from whyhang.readers.logs.identity import Identities
from whyhang.readers.logs.keeping import LogMatches
from whyhang.readers.logs.parser import LogMatch
from whyhang.readers.logs.superseded import drop_superseded

_OF_A_PROCESS = frozenset({
    "timeout", "counters", "group", "dump_signal", "collective_stack", "watchdog_stuck", "comm", "thread", "error",
    "exit", "out_of_memory", "gloo_timeout", "peer_gone", "barrier_reached",
})  # fmt: skip
_FREE_TEXT = ("message", "whole", "because", "reason", "how", "text", "name")
_ON_GPU = frozenset({"timeout", "dump_signal", "watchdog_stuck", "comm", "out_of_memory", "gpu", "link", "version"})


def assemble(kept: LogMatches) -> Evidence:
    log_matches = sorted(kept, key=lambda seen: seen.order)
    log_matches = drop_superseded(log_matches)
    identities = Identities(log_matches)
    events: list[Event] = []
    owned: dict[object, list[LogMatch]] = defaultdict(list)
    for seen in log_matches:
        rank, host, pid = identities.rank(seen), identities.host(seen), identities.pid(seen)
        events.append(_event(seen, rank, host, pid))
        if seen.kind in _OF_A_PROCESS and seen.role != "launcher":
            if rank is not None:
                owned[rank].append(seen)
            elif seen.kind in ("thread", "error") or (seen.kind == "timeout" and "repeat" not in seen.values):
                owned[(host, pid) if pid else (seen.origin, seen.kind == "thread" or seen.order)].append(seen)
    groups = {s.values.get("guid", s.values.get("pg")) for s in log_matches if s.kind in ("counters", "group")}
    usual = groups.pop() if len(groups) == 1 else None
    on_gpu = any(seen.kind in _ON_GPU for seen in log_matches)
    processes = [
        replace(_process(key if isinstance(key, int) else None, own, identities, usual), uses_gpu=on_gpu)
        for key, own in owned.items()
    ]
    processes.sort(key=lambda process: (process.rank is None, process.rank or 0))
    why = "the log gives local ranks only, and they were taken for global ones"
    guessed = Gap("global ranks", why, "If the job had several nodes, add this node's first rank.")
    gaps = (*kept.gaps(), *[guessed] * identities.assumes_one_node)
    return Evidence("logs", tuple(processes), events=tuple(events), gaps=gaps)


def _event(seen: LogMatch, rank: int | None, host: str | None, pid: int | None) -> Event:
    """Scrubs the sighting too, for the process that is built from it."""
    seen.quote = Quote(seen.quote.file, seen.quote.line, scrub(seen.quote.text))
    seen.values |= {name: scrub(seen.values[name]) for name in _FREE_TEXT if name in seen.values}
    values = seen.values | ({"pid": str(pid)} if pid else {})
    values |= {} if seen.origin.task is None else {"task": str(seen.origin.task)}
    return Event(seen.kind, values.pop("text", seen.quote.text), rank, host, values, seen.quote, seen.stack)


def _process(rank: int | None, own: list[LogMatch], identities: Identities, usual_group: str | None) -> Process:
    errors = [seen for seen in own if seen.kind == "error"]
    return Process(
        rank,
        identities.world_size,
        host=next(filter(None, map(identities.host, own)), None),
        pid=next(filter(None, map(identities.pid, own)), None),
        threads=_threads(own),
        history=build_history(own, rank, usual_group),
        errors=tuple(_error(seen) for seen in errors if seen.role != "interrupt"),
    )


def _error(seen: LogMatch) -> Error:
    thread = seen.values.get("thread")
    fate = "ended_thread" if thread else "fatal"
    return Error(seen.values["type"], seen.values["message"], fate, seen.stack, thread=thread, quote=seen.quote)  # type: ignore[arg-type]


def _threads(own: list[LogMatch]) -> tuple[Thread, ...]:
    """The last dump; or else where Ctrl-C, a time-out or a peer's end found the process."""
    if dumped := [seen for seen in own if seen.kind == "thread"]:
        return tuple(
            Thread(s.stack, s.values.get("name"), s.number("tid"), main="main" in s.values, holds_gil="gil" in s.values,
                   quote=s.quote)
            for s in dumped
            if s.values["dump"] == dumped[-1].values["dump"]
        )  # fmt: skip
    ended = [seen for seen in own if seen.stack and seen.role in ("interrupt", "wait", "peer", "network")]
    return (Thread(ended[0].stack, main=True, quote=ended[0].quote),) if ended else ()
