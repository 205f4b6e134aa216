"""Sightings to evidence."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from whyhang.model import Error, Event, Evidence, Gap, Process, Quote, Thread
from whyhang.model.secrets import scrub
from whyhang.readers.logs.family import Sighting
from whyhang.readers.logs.histories import build_history
from whyhang.readers.logs.identity import Identities
from whyhang.readers.logs.superseded import drop_superseded

MAX_OF_A_KIND = 20_000
_RECENT_PROGRESS = 200
_OF_A_PROCESS = frozenset({
    "timeout", "counters", "group", "dump_signal", "collective_stack", "watchdog_stuck", "comm", "thread", "error",
    "exit", "out_of_memory", "gloo_timeout", "peer_gone", "barrier_reached",
})  # fmt: skip
_ON_GPU = frozenset({"timeout", "dump_signal", "watchdog_stuck", "comm", "out_of_memory", "gpu", "link", "version"})


class Sightings:
    """The latest of each distinct statement, in bounded memory."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[object, Sighting]] = defaultdict(dict)
        self._overflowed: set[str] = set()

    def add(self, sightings: Iterable[Sighting]) -> None:
        for seen in sightings:
            routine = seen.kind in ("progress", "bar", "finished")
            kept = self._kinds[f"{seen.kind} {seen.quote.file}" if routine else seen.kind]
            key = (seen.speaker, *seen.values.items(), seen.stack)
            earlier = kept.pop(key, None)
            if earlier and seen.kind in ("gloo_timeout", "peer_gone"):  # Unlabelled ranks write the very same line.
                seen.values["times"] = str((earlier.number("times") or 1) + 1)
            kept[key] = seen
            if len(kept) > (_RECENT_PROGRESS if routine else MAX_OF_A_KIND):
                del kept[next(iter(kept))]
                self._overflowed |= set() if routine else {seen.kind}

    def evidence(self) -> Evidence:
        sightings = sorted((s for kept in self._kinds.values() for s in kept.values()), key=lambda seen: seen.order)
        sightings = drop_superseded(sightings)
        identities = Identities(sightings)
        events: list[Event] = []
        owned: dict[object, list[Sighting]] = defaultdict(list)
        for seen in sightings:
            rank, host, pid = identities.rank(seen), identities.host(seen), identities.pid(seen)
            events.append(_event(seen, rank, host, pid))
            if seen.kind in _OF_A_PROCESS and seen.role != "launcher":
                if rank is not None:
                    owned[rank].append(seen)
                elif seen.kind in ("thread", "error") or (seen.kind == "timeout" and "repeat" not in seen.values):
                    owned[(host, pid) if pid else (seen.speaker, seen.kind == "thread" or seen.order)].append(seen)
        groups = {s.values.get("guid", s.values.get("pg")) for s in sightings if s.kind in ("counters", "group")}
        usual = groups.pop() if len(groups) == 1 else None
        on_gpu = any(seen.kind in _ON_GPU for seen in sightings)
        processes = [
            replace(_process(key if isinstance(key, int) else None, own, identities, usual), uses_gpu=on_gpu)
            for key, own in owned.items()
        ]
        processes.sort(key=lambda process: (process.rank is None, process.rank or 0))
        return Evidence("logs", tuple(processes), events=tuple(events), gaps=self._gaps(identities))

    def _gaps(self, identities: Identities) -> tuple[Gap, ...]:
        gaps = []
        if self._overflowed:
            why = f"only the last {MAX_OF_A_KIND:,} distinct lines of a kind are kept"
            gaps.append(Gap("early lines", why, "Pass the log of the last attempt alone."))
        if identities.assumes_one_node:
            why = "the log gives local ranks only, and they were taken for global ones"
            gaps.append(Gap("global ranks", why, "If the job had several nodes, add this node's first rank."))
        return tuple(gaps)


def _event(seen: Sighting, rank: int | None, host: str | None, pid: int | None) -> Event:
    """Scrubs the sighting too, for the process that is built from it."""
    seen.quote = Quote(seen.quote.file, seen.quote.line, scrub(seen.quote.text))
    seen.values |= {name: scrub(seen.values[name]) for name in ("message", "whole") if name in seen.values}
    values = seen.values | ({"pid": str(pid)} if pid else {})
    return Event(seen.kind, values.pop("text", seen.quote.text), rank, host, values, seen.quote, seen.stack)


def _process(rank: int | None, own: list[Sighting], identities: Identities, usual_group: str | None) -> Process:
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


def _error(seen: Sighting) -> Error:
    thread = seen.values.get("thread")
    fate = "ended_thread" if thread else "fatal"
    return Error(seen.values["type"], seen.values["message"], fate, seen.stack, thread=thread, quote=seen.quote)  # type: ignore[arg-type]


def _threads(own: list[Sighting]) -> tuple[Thread, ...]:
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
