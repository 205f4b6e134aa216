"""Making a node's evidence small. What goes is detail, and nothing that is left may look more certain for it."""

import math
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from whyhang.analysis.live.graph import Graph
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.stacks import own_code
from whyhang.model import Activity, Evidence, Gap, History, Machine, Process, Stack, Thread
from whyhang.model.history import pack_calls, unpack_calls

_SHORTENED = Gap("some detail", "there was no room to pass it on", "A shared `--dir` keeps all of the evidence.")
_LEVELS = ((400, 8, 24), (64, 3, 12), (16, 1, 6))
"""Collectives to a group, errors to a process, and library frames to a stack."""
_MAX_WORKERS = 4
"""Of the threads at work that nothing waits for. One is enough to keep the other nodes from stopping the job."""


def smaller_versions(evidence: Evidence) -> Iterator[Evidence]:
    """The last holds little more than the node's name."""
    if not evidence.processes:
        yield evidence
    graph = Graph(JobView(evidence))
    workers = [worker.state.process for worker in graph.workers[:_MAX_WORKERS] if worker.state.process]
    involved = {id(node.process) for node in graph.considered} | set(map(id, workers))
    needed = [_rounded(p) for p in evidence.processes if p.rank is not None or id(p) in involved or p.errors or p.exit]
    machines = tuple(replace(machine, checks=()) for machine in evidence.machines)
    base = replace(evidence, machines=machines, peers=None, recoveries=(), paces=(), events=evidence.events[-16:])
    yield _with(base, needed)
    base = replace(base, command=(), gaps=(*base.gaps[:2], _SHORTENED), events=base.events[-4:])
    for level in _LEVELS:
        needed = [_shortened(process, *level) for process in needed]
        yield _with(base, needed)
    # From here on a rank may wait for a process that is left out, so no wait may count as endless.
    at_work = {(process.host, process.pid) for process in workers[:1]}
    ranks = [_unproven(process) for process in needed if (process.host, process.pid) in at_work]
    ranks += _rarest_first([_unproven(p) for p in needed if p.rank is not None and (p.host, p.pid) not in at_work])
    base = replace(base, events=(), machines=tuple(Machine(m.host, silent_for_s=m.silent_for_s) for m in machines))
    while ranks:
        yield _with(base, ranks)
        ranks = ranks[: len(ranks) * 3 // 4]
    yield Evidence(evidence.source, taken_at=evidence.taken_at, gaps=(_SHORTENED,), node=evidence.node)


def _rarest_first(ranks: list[Process]) -> list[Process]:
    """Each state keeps its share of the ranks, so that the odd one out is still that."""
    alike: dict[Hashable, list[Process]] = {}
    for process in ranks:
        trainer = process.trainer
        alike.setdefault((process.state, trainer and trainer.stack), []).append(process)
    places = {id(p): place / len(group) for group in alike.values() for place, p in enumerate(group)}
    return sorted(ranks, key=lambda process: places[id(process)])


def _with(evidence: Evidence, processes: list[Process]) -> Evidence:
    stacks = {stack for process in processes for stack in process.stacks}
    places = {(frame.file, frame.line) for stack in stacks for frame in own_code(stack)}
    snippets = tuple(snippet for snippet in evidence.snippets if (snippet.file, snippet.line) in places)
    return replace(evidence, processes=tuple(processes), snippets=snippets)


def _rounded(process: Process) -> Process:
    """Digits that mean nothing do not compress, and neither do sockets that no thread waits on."""
    awaited = {file for thread in process.threads if thread.syscall for file in thread.syscall.files}
    return replace(
        process,
        threads=tuple(replace(t, activity=t.activity and _rounded_activity(t.activity)) for t in process.threads),
        files=tuple(file for file in process.files if file.name in awaited or file.name.startswith("pipe:")),
        # A rank's settings and arguments go whole or not at all: a part would seem to differ from another rank's.
        environment=process.environment if process.rank is not None else {},
        command=process.command if process.rank is not None else process.command[:8],
    )


def _rounded_activity(activity: Activity) -> Activity:
    times = ("window_s", "still_for_s", "computed_ago_s", "moved_data_ago_s", "advanced_ago_s", "strained_ago_s")
    values = {name: value for name in (*times, "turned_ago_s") if (value := getattr(activity, name))}
    return replace(activity, **{name: math.ceil(value * 10) / 10 for name, value in values.items()})


def _shortened(process: Process, collectives: int, errors: int, frames: int) -> Process:
    latest = sorted(process.errors, key=lambda error: (error.fate == "fatal", error.time or 0))[-errors:]
    return replace(
        process,
        history=process.history and _recent(process.history, collectives, frames),
        errors=tuple(replace(e, message=e.message[:300], stack=_shallow(e.stack, frames)) for e in latest),
        command=tuple(word[-80:] for word in process.command if process.rank is None),
        tasks=process.tasks[: 4 * errors],
        environment={},
        versions={},
    )


def _recent(history: History, count: int, frames: int) -> History:
    lists = [unpack_calls(packed)[-count:] for packed in (history.order, *(log.recent for log in history.groups))]
    places = {old: new for new, old in enumerate(sorted({place for places in lists for place in places}))}
    order, *recents = (pack_calls(places[old] for old in kept) for kept in lists)
    return replace(
        history,
        calls=tuple(replace(history.calls[old], stack=_shallow(history.calls[old].stack, frames)) for old in places),
        groups=tuple(replace(log, recent=recent) for log, recent in zip(history.groups, recents, strict=True)),
        pending=history.pending[: 4 * count],
        order=order,
    )


def _shallow(stack: Stack, frames: int) -> Stack:
    own = set(own_code(stack))
    return tuple(frame for depth, frame in enumerate(stack) if depth < frames or frame in own)


def _unproven(process: Process) -> Process:
    def timed(thread: Thread) -> Thread:
        return replace(thread, syscall=thread.syscall and replace(thread.syscall, timed=True))

    return replace(process, threads=tuple(map(timed, process.threads)), files=(), command=())
