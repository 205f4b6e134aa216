"""A job's Flight Recorder dumps as `Evidence`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.model import Call, Evidence, Gap, GroupLog, History, InputError, Pending, Process
from whyhang.model.history import DEFAULT_GROUP, NCCL_BACKENDS, SYNCHRONOUS_BACKENDS, unpack_calls
from whyhang.model.ranks import format_ranks, name_ranks
from whyhang.readers.dump_files import choose_dumps, looks_like_dump, ranks_of
from whyhang.readers.dump_workers import DumpContents, read_all
from whyhang.readers.flight_recorder import BYTES_PER_CALL, EARLY_BATCHES

__all__ = ["looks_like_dump", "read_dumps"]

_NEEDS_EVERY_RANK = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})
"""The collectives that cannot finish on any rank until all have issued them."""

_Rank = int | None
"""The rank that wrote a dump. It is None for a lone dump whose name holds no number."""


def read_dumps(paths: Sequence[Path], progress: Callable[[int], None] | None = None) -> Evidence:
    """Read dumps, or folders of them. `progress` is told how many have been read so far."""
    files, strays = choose_dumps(paths)
    if not files:
        raise InputError(f"Found no Flight Recorder dump in {paths[0] if paths else 'an empty list of paths'}.")
    by_path: dict[Path, DumpContents] = {}
    for path, contents in read_all(files):
        by_path[path] = contents
        if progress:
            progress(len(by_path))

    configured_size = max(contents.least_world_size for contents in by_path.values())
    path_of = dict(zip(ranks_of(files, configured_size or None), files, strict=True))
    by_rank = {rank: by_path[path_of[rank]] for rank in sorted(path_of, key=lambda rank: rank or 0)}
    named_size = max((rank + 1 for rank in by_rank if rank is not None), default=0)
    world_size = max(configured_size, named_size) or None

    gaps = _missing_dumps(by_rank, world_size) + _incomplete_dumps(by_rank) + _unread_files(strays)
    return Evidence("dumps", _processes(by_rank, world_size), gaps=tuple(gaps))


def _processes(by_rank: dict[_Rank, DumpContents], world_size: int | None) -> tuple[Process, ...]:
    histories = _reopen_failed({rank: contents.history for rank, contents in by_rank.items() if contents.history})
    all_ranks = format_ranks(range(world_size or 0))
    uses_gpu = any(log.backend in NCCL_BACKENDS for history in histories.values() for log in history.groups)
    processes = []
    for rank, contents in by_rank.items():
        process = Process(
            rank=rank,
            world_size=world_size,
            uses_gpu=uses_gpu,
            history=_with_default_members(histories[rank], all_ranks) if rank in histories else None,
            versions={"nccl": contents.nccl_version} if contents.nccl_version else {},
        )
        processes.append(process)
    return tuple(processes)


def _with_default_members(history: History, all_ranks: str) -> History:
    """Fill in the members of the default group, which gloo's dumps do not list."""
    default = history.group(DEFAULT_GROUP)
    if default is None or default.ranks or not all_ranks:
        return history
    groups = tuple(replace(log, ranks=all_ranks) if log is default else log for log in history.groups)
    return replace(history, groups=groups)


class _LastCall(NamedTuple):
    """The last collective that one rank issued on one group."""

    rank: _Rank
    log: GroupLog
    call: Call


def _reopen_failed(histories: dict[_Rank, History]) -> dict[_Rank, History]:
    """Mark as pending the collectives that gloo filed as finished when they timed out."""
    reopened = dict(histories)
    for members in _last_calls_by_group(histories).values():
        for failed in _failed_calls(members):
            reopened[failed.rank] = _reopen(reopened[failed.rank], failed)
    return reopened


def _last_calls_by_group(histories: dict[_Rank, History]) -> dict[str, list[_LastCall]]:
    """Return the members' last calls on each synchronous group, from the ranks that are in the latest generation."""
    latest = max((history.generation or 0 for history in histories.values()), default=0)
    by_group: dict[str, list[_LastCall]] = {}
    for rank, history in histories.items():
        if history.generation and history.generation != latest:
            continue
        for log in history.groups:
            if log.backend in SYNCHRONOUS_BACKENDS and log.recent:
                call = history.calls[unpack_calls(log.recent[-BYTES_PER_CALL:])[0]]
                by_group.setdefault(log.name, []).append(_LastCall(rank, log, call))
    return by_group


def _failed_calls(members: list[_LastCall]) -> list[_LastCall]:
    """Return the calls that are filed as finished, and cannot be, because the members disagree on them."""
    numbers = {member.log.issued or 0 for member in members}
    last = max(numbers)
    if min(numbers) < last - 1:
        return []  # The dumps were taken at different moments.

    leaders = [member for member in members if member.log.issued == last]
    filed_as_finished = [leader for leader in leaders if leader.log.completed == last]
    if len({leader.call.op for leader in leaders}) > 1:
        return filed_as_finished
    if len(numbers) > 1:
        return [leader for leader in filed_as_finished if leader.call.op in _NEEDS_EVERY_RANK]
    return []


def _reopen(history: History, failed: _LastCall) -> History:
    seq = failed.log.issued or 0
    groups = tuple(replace(log, completed=seq - 1) if log is failed.log else log for log in history.groups)
    pending = Pending(group=failed.log.name, call=failed.call, seq=seq, timed_out=True)
    return replace(history, groups=groups, pending=(*history.pending, pending))


def _missing_dumps(by_rank: dict[_Rank, DumpContents], world_size: int | None) -> list[Gap]:
    if None in by_rank:
        why = by_rank[None].damage or "its name holds no rank"
        return [Gap("which rank wrote the dump", why.rstrip("."), "End its name with the rank, as torch does.")]
    missing = [rank for rank in range(world_size or 0) if rank not in by_rank]
    if not missing:
        return []
    remedy = "Each node writes its own: collect them all. A rank that died or froze writes none."
    return [Gap(f"the collectives of {name_ranks(missing)}", "no dump", remedy)]


def _incomplete_dumps(by_rank: dict[_Rank, DumpContents]) -> list[Gap]:
    damage: dict[int, str] = {}
    empty = []
    unsure = []
    for rank, contents in by_rank.items():
        if rank is None:
            continue
        if contents.damage:
            damage[rank] = contents.damage
        if contents.history and not contents.history.groups:
            empty.append(rank)
        if contents.history and not contents.history.completion_known:
            unsure.append(rank)

    gaps = []
    if damage:
        why = damage[min(damage)].rstrip(".")
        if len(damage) > 1:
            why += f", and {len(damage) - 1} more"
        remedy = "A rank that is killed while it writes leaves such a file: look at the end of its log."
        gaps.append(Gap(f"the collectives of {name_ranks(damage)}", why, remedy))
    if empty:
        remedy = (
            "Up to torch 2.10 it is off unless TORCH_FR_BUFFER_SIZE (before 2.8, TORCH_NCCL_TRACE_BUFFER_SIZE) is set."
        )
        gaps.append(Gap(f"the collectives of {name_ranks(empty)}", "the Flight Recorder is empty", remedy))
    if unsure:
        what = f"which sends and receives of {name_ranks(unsure)} have finished"
        gaps.append(Gap(what, f"{EARLY_BATCHES}, and a dump does not say which torch wrote it"))
    return gaps


def _unread_files(strays: list[Path]) -> list[Gap]:
    if not strays:
        return []
    what = ascii(strays[0].name)[1:-1]  # Without the quotes.
    if len(strays) > 1:
        what += f" and {len(strays) - 1} more"
    return [Gap(what, "not a Flight Recorder dump, so left unread")]
