"""NCCL's lines for each collective (NCCL_DEBUG_SUBSYS=COLL), which say what was launched and not what finished."""

from collections import defaultdict
from collections.abc import Iterator

from whyhang.analysis.causes.logged.facts import RERUN, TAKE_STACKS, Claim, Log, number
from whyhang.analysis.causes.machine import cite
from whyhang.analysis.causes.words import MAX_GROUPS
from whyhang.model.diagnosis import Divergence, Finding
from whyhang.model.evidence import Event


def _calls(comm: Event) -> dict[int, tuple[str, str]]:
    """By their numbers from 1: what was called, and the number of the line that says so."""
    entries = [entry.split(":") for entry in comm.values.get("recent", "").split()]
    first = (number(comm, "issued") or 0) - len(entries) + 1
    return {
        seq: (f"{entry[0]} count {entry[1]} datatype {entry[2]}", entry[3])
        for seq, entry in enumerate(entries, first)
        if len(entry) == 4
    }


def _name(comm: Event) -> str:
    return f"process {comm.values.get('pid')}" if comm.rank is None else f"rank {comm.rank}"


def _at(comms: list[Event], seq: int) -> list[str]:
    """One line for each different call, the rarest first."""
    camps: dict[str, list[tuple[Event, str]]] = defaultdict(list)
    for comm in comms:
        if called := _calls(comm).get(seq):
            camps[called[0]].append((comm, called[1]))
    lines = []
    for call, there in sorted(camps.items(), key=lambda camp: len(camp[1]))[:MAX_GROUPS]:
        comm, line = there[0]
        more = f" and {len(there) - 1} more" * (len(there) > 1)
        lines.append(
            f"{comm.quote and comm.quote.file}:{line}: {_name(comm)}{more} launched {call} (opCount {seq - 1:x})."
        )
    return lines


def describe(log: Log, divergence: Divergence | None) -> list[str]:
    comms = [comm for comm in log.of("comm") if "recent" in comm.values]
    if divergence:
        return _at([c for c in comms if c.values.get("id", divergence.group) == divergence.group], divergence.seq)
    counts = {comm.values.get("issued"): comm for comm in reversed(comms)}
    return [f"{_name(comm).capitalize()} launched {n} collectives." for n, comm in counts.items()][:MAX_GROUPS]


def unranked(log: Log) -> Iterator[Claim]:
    """An excerpt without the start-up lines has pids but no ranks. It compares if each process has one communicator."""
    comms = [comm for comm in log.of("comm") if "recent" in comm.values]
    sizes = {number(comm, "size") for comm in comms}
    processes = {
        (comm.host, comm.values.get("pid")) for comm in comms if comm.rank is None and "counted" in comm.values
    }
    if log.time_outs or len(sizes) != 1 or not 1 < len(comms) == len(processes) <= (sizes.pop() or 0):
        return
    seen: dict[int, set[str]] = defaultdict(set)
    for comm in comms:
        for seq, (call, _) in _calls(comm).items():
            seen[seq].add(call)
    if first := min((seq for seq, calls in seen.items() if len(calls) > 1), default=None):
        summary = f"The processes launched different collectives at opCount {first - 1:x}: a mismatch."
        finding = Finding(
            "collective_mismatch", "likely", summary, evidence=tuple(_at(comms, first)), next_steps=(RERUN,)
        )
        yield Claim("hung", finding)
    elif len({comm.values.get("issued") for comm in comms}) > 1:
        last = min(comms, key=lambda comm: number(comm, "issued") or 0)
        summary = (
            f"{_name(last).capitalize()} has launched fewer collectives than others. A running job can read so too."
        )
        evidence = (*cite([last]), *describe(log, None))
        yield Claim("unknown", Finding("rank_stuck", "possible", summary, evidence=evidence, next_steps=(TAKE_STACKS,)))
