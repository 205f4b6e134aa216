"""Logs in which the ranks can be compared: by torch's and Horovod's own reports, and by NCCL's line for each call."""

import re
from collections import defaultdict
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of, said
from whyhang.model import CollectiveId, Event, Fact

_MAX_CAMPS = 4


def fingerprints(log: Log) -> Iterator[FailureSignal]:
    """Each rank names itself first, so only numbers can single one out."""
    prints = log.of("fingerprint")
    # A rank's view of a peer's call may lack its shape, or be garbage; its view of its own, printed first, is whole.
    own = {event.quote and (event.quote.file, event.quote.line): event for event in reversed(prints)}
    alike: dict[object, list[Event]] = defaultdict(list)
    for event in {event.values.get("member"): event for event in [*prints, *own.values()]}.values():
        alike[tuple(map(event.values.get, ("op", "shape", "dtype", "seq")))].append(event)
    if camps := sorted(alike.values(), key=len):
        outlier = ranks_of(camps[0]) if len(camps) == 2 and len(camps[0]) == 1 < len(camps[1]) else ()
        parts = [Fact("fingerprint_of", ranks_of(camp), events=camp) for camp in camps[:_MAX_CAMPS]]
        fact = Fact("fingerprint", outlier, parts=parts, events=prints)
        yield FailureSignal("fingerprint", [fact], outlier, waiting=ranks_of(camps[1]) if outlier else ())


def late_ranks(log: Log) -> Iterator[FailureSignal]:
    late, joined = log.of("desync_late"), log.of("desync_joined")
    # Where ranks are stuck in the collective before, those that finished it are not the laggards.
    if late and all(event.values.get("seq") == late[0].values.get("seq") for event in joined):
        yield _late(log, "desync_late", _listed(late[0]), [late[0], *joined[:1], *log.of("timeout")[:1]])
    if late := log.of("barrier_late"):
        yield _late(log, "barrier_late", _listed(late[-1]), [late[-1], *log.of("barrier_reached")[:1]])
    if stalls := log.of("horovod_missing", "horovod_ready"):
        missing, ready = ({_listed(e) for e in log.of(kind)} for kind in ("horovod_missing", "horovod_ready"))
        everyone = set(range(max(log.size or 0, 1, *(rank + 1 for ranks in missing | ready for rank in ranks))))
        missing |= {tuple(sorted(everyone - set(ranks))) for ranks in ready}
        absent = {rank for ranks in missing for rank in ranks}
        if absent and absent != everyone and len(missing) == 1 and (not ready or len(absent) == 1):
            yield _late(log, "horovod_late", tuple(sorted(absent)), stalls)
        else:
            yield said("horovod_differs" if len(missing) > 1 or absent == everyone else "horovod_stalled", stalls)


def _listed(event: Event) -> tuple[int, ...]:
    numbers = re.findall(r"(\d+)!?:\s?\[", event.values.get("block", "")) or event.values.get("ranks", "").split(",")
    return tuple(sorted({int(part) for part in map(str.strip, numbers) if part.isdecimal() and len(part) < 7}))


def _late(log: Log, kind: str, ranks: tuple[int, ...], events: list[Event]) -> FailureSignal:
    if any(e.rank is not None and e.number("member") not in (None, e.rank) for e in log.time_outs):
        return said(kind, events, ranks, Fact("numbered_in_group"))._replace(points_at=())
    return said(kind, events, ranks)


def _launches(comm: Event) -> dict[int, list[str]]:
    """By their numbers from 1: the operation, its count and type, and the number of the line that says so."""
    entries = [entry.split(":") for entry in comm.values.get("recent", "").split()]
    first = (comm.number("issued") or 0) - len(entries) + 1
    return {seq: entry for seq, entry in enumerate(entries, first) if len(entry) == 4}


def launched(log: Log, divergence: CollectiveId | None) -> list[Fact]:
    """NCCL_DEBUG_SUBSYS=COLL says what was launched, and not what finished. The rarest call comes first."""
    comms = [comm for comm in log.of("comm") if "recent" in comm.values]
    if divergence is None:
        counts = {comm.values.get("issued"): comm for comm in reversed(comms)}
        return [Fact("launch_count", ranks_of([comm]), events=[comm]) for comm in counts.values()][:_MAX_CAMPS]
    camps: dict[object, list[tuple[Event, list[str]]]] = defaultdict(list)
    for comm in comms:
        call = _launches(comm).get(divergence.seq)
        if call and (not divergence.group or comm.values.get("id", divergence.group) == divergence.group):
            camps[tuple(call[:3])].append((comm, call))
    fact, rarest = Fact("launched", number=divergence.seq - 1), sorted(camps.values(), key=len)[:_MAX_CAMPS]
    return [
        fact._replace(ranks=ranks_of([c]), total=len(more) or None, names=n, events=[c]) for (c, n), *more in rarest
    ]


def unranked_calls(log: Log) -> Iterator[FailureSignal]:
    """An excerpt without the start-up lines has pids but no ranks. It compares if each process has one communicator."""
    comms = [comm for comm in log.of("comm") if "recent" in comm.values]
    sizes = {comm.number("size") for comm in comms}
    processes = {(c.host, c.values.get("pid")) for c in comms if c.rank is None and "counted" in c.values}
    if log.time_outs or len(sizes) != 1 or not 1 < len(comms) == len(processes) <= (sizes.pop() or 0):
        return
    seen: dict[int, set[object]] = defaultdict(set)
    for comm in comms:
        for seq, call in _launches(comm).items():
            seen[seq].add(tuple(call[:3]))
    if first := min((seq for seq, calls in seen.items() if len(calls) > 1), default=None):
        yield FailureSignal(
            "calls_differ", [Fact("calls_differ", number=first - 1), *launched(log, CollectiveId("", first))]
        )
    elif len({comm.values.get("issued") for comm in comms}) > 1:
        yield said("calls_lag", [min(comms, key=lambda comm: comm.number("issued") or 0)], (), *launched(log, None))
