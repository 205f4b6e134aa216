"""Separate worlds under one command, such as a scorer beside the training. Each numbers its ranks from 0."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from whyhang.model import Evidence, Process
from whyhang.model.groups import meeting_of

_World = list[Process]


def each_world(evidence: Evidence) -> list[Evidence]:
    """Return the evidence as each living world sees it, the largest first: other worlds' ranks are plain processes."""
    if evidence.source not in ("run", "attach"):
        return [evidence]
    worlds = _worlds(evidence.processes)
    if len(worlds) < 2:
        return [evidence]

    living = [world for world in worlds if _is_alive(world)]
    living.sort(key=lambda world: world[0].world_size or 0, reverse=True)
    in_any_world = {id(process) for world in worlds for process in world}
    records = []
    for world in living:
        foreign = in_any_world - {id(process) for process in world}
        processes = (_without_rank(process) if id(process) in foreign else process for process in evidence.processes)
        records.append(replace(evidence, processes=tuple(processes)))
    return records or [evidence]


def _without_rank(process: Process) -> Process:
    return replace(process, rank=None, world_size=None, rendezvous=None, history=None, step=None)


def _is_alive(world: _World) -> bool:
    return any(process.state != "exited" for process in world)


def _has_joined(world: _World) -> bool:
    return any(process.rendezvous and process.rendezvous.joined for process in world)


def _worlds(processes: Sequence[Process]) -> list[_World]:
    """Group the ranks by where they meet, and merge the groups that are not shown to be separate."""
    by_rendezvous: dict[Hashable, list[Process]] = {}
    for process in processes:
        if process.rank is not None and process.rendezvous:
            by_rendezvous.setdefault(meeting_of(process), []).append(process)

    worlds: list[_World] = []
    for members in by_rendezvous.values():
        for group in _split_by_launcher(members):
            _merge_into(worlds, group)
    return worlds


def _merge_into(worlds: list[_World], group: _World) -> None:
    for world in worlds:
        if not _are_separate(world, group):
            world.extend(group)
            return
    worlds.append(group)


def _split_by_launcher(members: list[Process]) -> list[_World]:
    """Split ranks that seem to meet at one place, if a rank number has joined twice there.

    A store that the job made itself may show no address, so that two worlds look like one.
    """
    joined = [process for process in members if _is_alive([process]) and _has_joined([process])]
    if len({process.rank for process in joined}) == len(joined):
        return [members]
    by_launcher: dict[Hashable, _World] = {}
    for process in members:
        launcher = process.pid if process.world_size == 1 else (process.host, process.parent)
        by_launcher.setdefault(launcher, []).append(process)
    return list(by_launcher.values())


def _are_separate(one: _World, other: _World) -> bool:
    """Whether two groups are two worlds. Ranks that only disagree on where to meet, or on their number, are one."""
    if _is_alive(one) and _is_alive(other):
        share_a_rank = not {process.rank for process in one}.isdisjoint(process.rank for process in other)
        return share_a_rank and (_has_joined(one) or _has_joined(other))
    only_one_is_alive = _is_alive(one) != _is_alive(other)
    return only_one_is_alive and _has_joined(one) and _has_joined(other)
