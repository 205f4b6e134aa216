"""Which records are of one group. That takes one name, one generation, the same members and one way of counting."""

import math
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from whyhang.model.history import GroupLog, History
from whyhang.model.process import Process


def comparable(processes: Sequence[Process]) -> tuple[Process, ...]:
    """The processes of one world, with histories in which equal names mean one group and equal numbers one call."""
    current = _of_one_generation(processes)
    members: dict[str, set[str | None]] = {}
    counters: dict[tuple[str, str | None], set[bool]] = {}
    for log in (log for process in current if process.history for log in process.history.groups):
        members.setdefault(log.name, set()).add(log.ranks)
        if log.issued:
            counters.setdefault((log.name, log.ranks), set()).add(log.by_probe)
    # From torch 2.5 to 2.9, `split_group` gives all the groups that it makes one name.
    shared = {name for name, lists in members.items() if len(lists - {None}) > 1}
    mixed = {group for group, kinds in counters.items() if len(kinds) > 1}
    if not shared and not mixed:
        return tuple(current)
    return tuple(replace(p, history=_told_apart(p.history, shared, mixed)) if p.history else p for p in current)


def meeting_of(process: Process) -> Hashable:
    """Return a key that is equal within a world. Nodes may know the master by different names, but by one port."""
    address = process.rendezvous.address if process.rendezvous else None
    return process.world_size, address.rpartition(":")[2] if address else None


def _of_one_generation(processes: Sequence[Process]) -> list[Process]:
    """Drop the history of each rank that is still in the groups of an earlier `init_process_group`."""
    living = [process for process in processes if process.state != "exited"]
    generation = max((process.history.generation or 0 for process in living if process.history), default=0)
    meetings = (p.rendezvous for p in living if p.history and p.history.generation == generation)
    began = min((meeting.came_at for meeting in meetings if meeting and meeting.came_at), default=math.inf)

    def is_left_behind(process: Process) -> bool:
        # One that joined later has only started later, as when it replaces another.
        joined_at = (process.rendezvous and process.rendezvous.joined_at) or 0
        return (
            process.history is not None
            and (process.history.generation or generation) < generation
            and joined_at < began
        )

    return [replace(process, history=None) if is_left_behind(process) else process for process in processes]


def _told_apart(history: History, shared: set[str], mixed: set[tuple[str, str | None]]) -> History:
    miscounted = {log.name for log in history.groups if log.by_probe and log.issued and (log.name, log.ranks) in mixed}
    names = {log.name: f"{log.name}/{log.ranks}" for log in history.groups if log.name in shared}
    pending = (p for p in history.pending if p.group not in miscounted or p.seq is None)
    return replace(
        history,
        groups=tuple(_renamed(_uncounted(log) if log.name in miscounted else log, names) for log in history.groups),
        pending=tuple(replace(p, group=names.get(p.group, p.group)) for p in pending),
        completion_known=history.completion_known and not miscounted,
    )


def _renamed(log: GroupLog, names: Mapping[str, str]) -> GroupLog:
    return replace(log, name=names.get(log.name, log.name))


def _uncounted(log: GroupLog) -> GroupLog:
    return replace(log, issued=None, completed=None, recent=b"")
