"""The processes of a job that have ended, and which of them belong in the evidence."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.probe_files import Facts, ProbeFolder
from whyhang.collect.probed import with_probe
from whyhang.knowledge.faults import WORKER_CRASHES
from whyhang.knowledge.reasons import is_out_of_memory
from whyhang.model import Exit, Process
from whyhang.model.groups import meeting_of
from whyhang.model.process import FailedChild

_MAX_CRASHED_CHILDREN = 4
"""How many crashed children that left no facts of their own are listed: those with the highest pids."""


class _Reaped(NamedTuple):
    """A child's exit, as its parent's probe saw it."""

    parent: int
    status: int


def exited_processes(
    probes: ProbeFolder, *, facts: Mapping[int, Facts], present: Collection[int], exits: Mapping[int, Exit]
) -> list[Process]:
    """Return the ranks, failed processes and crashed children that are no longer `present`, earliest exit first.

    `exits` is what the supervisor knows of them. Both mappings are by pid.
    """
    reaped = {}
    for parent, own in facts.items():
        for pid, status in own.child_exits.items():
            reaped[pid] = _Reaped(parent, status)

    exited = {}
    for pid, own in facts.items():
        matters = own.rank is not None or own.has_failed or _left_work_undone(own, reaped.get(pid))
        if matters and pid not in present:
            process = _exited_process(pid, own, reaped=reaped.get(pid), known=exits.get(pid, Exit()))
            exited[pid] = with_probe(process, probes, facts=own, snapshot=None)

    crashed = {pid for pid, child in reaped.items() if child.status in WORKER_CRASHES and pid not in present}
    for pid in sorted(crashed - exited.keys())[-_MAX_CRASHED_CHILDREN:]:
        exited[pid] = Process(pid=pid, parent=reaped[pid].parent, state="exited", exit=Exit(reaped[pid].status))
    return sorted(exited.values(), key=_exit_time)


def _left_work_undone(facts: Facts, reaped: _Reaped | None) -> bool:
    """Whether a process that is gone has lost an item or a thread, or may have left because of an error it caught."""
    has_a_status = reaped is not None and reaped.status > 0
    for error in facts.errors:
        gave_up = error.fate == "caught" and (has_a_status or is_out_of_memory(error))
        if gave_up or error.fate in ("dropped", "ended_thread"):
            return True
    return False


def _exited_process(pid: int, facts: Facts, *, reaped: _Reaped | None, known: Exit) -> Process:
    if reaped:
        parent: int | None = reaped.parent
        status: int | None = reaped.status
    else:
        parent = facts.parent if facts.rank is None else None
        status = known.status
    return Process(pid=pid, parent=parent, state="exited", exit=Exit(status, facts.finished_at or known.time))


def _exit_time(process: Process) -> float:
    return process.exit.time if process.exit and process.exit.time else 0


def is_worth_listing(process: Process) -> bool:
    """Whether a process belongs in the evidence. A worker that has ended does only if it failed."""
    if process.state != "exited" or process.rank is not None:
        return True
    return process.status in WORKER_CRASHES or bool(process.errors)


def with_failed_zombies(present: Sequence[Process]) -> list[Process]:
    """Give each process its children that have failed, and that it has not reaped."""
    zombies: dict[int | None, list[FailedChild]] = {}
    for process in present:
        if process.pid and process.exit and process.status and process.rank is None:
            zombies.setdefault(process.parent, []).append(FailedChild(process.pid, process.exit))
    return [
        replace(process, failed_children=(*process.failed_children, *zombies[process.pid][-_MAX_CRASHED_CHILDREN:]))
        if process.pid in zombies
        else process
        for process in present
    ]


def without_the_replaced(exited: Sequence[Process], present: Sequence[Process]) -> list[Process]:
    """Leave out each exited process whose rank a living process has taken over.

    A living process of another world has not taken it over, as long as the exited one's own world lives on.
    """
    worlds_by_rank: dict[int | None, set[Hashable]] = {}
    living_worlds = set()
    for process in present:
        if process.state != "exited" and process.rank is not None:
            worlds_by_rank.setdefault(process.rank, set()).add(meeting_of(process))
            living_worlds.add(meeting_of(process))

    def is_replaced(process: Process) -> bool:
        if process.rank not in worlds_by_rank:
            return False
        world = meeting_of(process)
        return world in worlds_by_rank[process.rank] or world not in living_worlds

    return [process for process in exited if not is_replaced(process)]
