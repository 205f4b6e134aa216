"""Separate worlds under one command, such as a scorer beside the training. Each numbers its ranks from 0."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from whyhang.model import Evidence, Process
from whyhang.model.groups import meeting_of


def each_world(evidence: Evidence) -> list[Evidence]:
    """The job as each living world sees it, the largest first: the other worlds' ranks are plain processes."""
    worlds = _worlds(evidence.processes) if evidence.source in ("run", "attach") else []
    if len(worlds) < 2:
        return [evidence]
    ranked = {id(process) for world in worlds for process in world}
    views = []
    for world in sorted(filter(_lives, worlds), key=lambda world: -(world[0].world_size or 0)):
        others = ranked - set(map(id, world))
        processes = tuple(_plain(p) if id(p) in others else p for p in evidence.processes)
        views.append(replace(evidence, processes=processes))
    return views or [evidence]


def _plain(process: Process) -> Process:
    return replace(process, rank=None, world_size=None, rendezvous=None, history=None, step=None)


def _lives(world: Sequence[Process]) -> bool:
    return any(process.state != "exited" for process in world)


def _has_joined(world: Sequence[Process]) -> bool:
    return any(process.rendezvous and process.rendezvous.joined for process in world)


def _worlds(processes: Sequence[Process]) -> list[list[Process]]:
    meetings: dict[Hashable, list[Process]] = {}
    for process in processes:
        if process.rank is not None and process.rendezvous:
            meetings.setdefault(meeting_of(process), []).append(process)
    worlds: list[list[Process]] = []
    for party in (party for members in meetings.values() for party in _by_launcher(members)):
        if world := next((world for world in worlds if not _are_apart(world, party)), None):
            world += party
        else:
            worlds.append(party)
    return worlds


def _by_launcher(members: list[Process]) -> list[list[Process]]:
    """A store that the job made itself may show no address. A rank that has joined twice is in two worlds even so."""
    living = [process for process in members if _lives([process]) and _has_joined([process])]
    if len({process.rank for process in living}) == len(living):
        return [members]
    parties: dict[Hashable, list[Process]] = {}
    for process in members:
        launcher = process.pid if process.world_size == 1 else (process.host, process.parent)
        parties.setdefault(launcher, []).append(process)
    return list(parties.values())


def _are_apart(one: list[Process], other: list[Process]) -> bool:
    """Ranks that only disagree on where to meet, or on how many they are, are one world with a fault."""
    if _lives(one) and _lives(other):
        share_a_rank = not {process.rank for process in one}.isdisjoint(process.rank for process in other)
        return share_a_rank and (_has_joined(one) or _has_joined(other))
    return _lives(one) != _lives(other) and _has_joined(one) and _has_joined(other)
