"""A job's Flight Recorder dumps as `Evidence`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from whyhang.model import Call, Evidence, Gap, GroupLog, History, InputError, Pending, Process
from whyhang.model.history import DEFAULT_GROUP, NCCL_BACKENDS, SYNCHRONOUS_BACKENDS, unpack_calls
from whyhang.model.ranks import format_ranks, name_ranks
from whyhang.readers.dump_files import choose_dumps, looks_like_dump, ranks_of
from whyhang.readers.dump_workers import Reading, read_all
from whyhang.readers.flight_recorder import EARLY_BATCHES

__all__ = ["looks_like_dump", "read_dumps"]

_NEEDS_EVERY_RANK = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})


def read_dumps(paths: Sequence[Path], progress: Callable[[int], None] | None = None) -> Evidence:
    """`paths` are dumps, or folders of them. `progress` is told how many have been read so far."""
    files, strays = choose_dumps(paths)
    if not files:
        raise InputError(f"Found no Flight Recorder dump in {paths[0] if paths else 'an empty list of paths'}.")
    readings: dict[Path, Reading] = {}
    for path, reading in read_all(files):
        readings[path] = reading
        if progress:
            progress(len(readings))
    configured = max(reading.least_world_size for reading in readings.values())
    ranks = ranks_of(files, configured or None)
    by_rank = dict(sorted(zip(ranks, map(readings.__getitem__, files), strict=True), key=lambda pair: pair[0] or 0))
    world_size = max(configured, *(rank + 1 if rank is not None else 0 for rank in ranks)) or None
    histories = _reopen_failed({rank: reading.history for rank, reading in by_rank.items() if reading.history})
    everyone = format_ranks(range(world_size or 0))
    on_gpus = any(log.backend in NCCL_BACKENDS for history in histories.values() for log in history.groups)
    processes = tuple(
        Process(
            rank,
            world_size,
            uses_gpu=on_gpus,
            history=_with_default_members(histories[rank], everyone) if rank in histories else None,
            versions={"nccl": reading.nccl_version} if reading.nccl_version else {},
        )
        for rank, reading in by_rank.items()
    )
    return Evidence("dumps", processes, gaps=_gaps(by_rank, world_size, strays))


def _with_default_members(history: History, everyone: str) -> History:
    """Gloo's dumps do not list a group's members, but the default group's are known."""
    default = history.group(DEFAULT_GROUP)
    if default is None or default.ranks or not everyone:
        return history
    groups = tuple(replace(log, ranks=everyone) if log is default else log for log in history.groups)
    return replace(history, groups=groups)


def _reopen_failed(histories: dict[int | None, History]) -> dict[int | None, History]:
    """Gloo files an operation that timed out as finished. One that the members disagree on was not."""
    last_calls: dict[str, dict[int | None, tuple[GroupLog, Call]]] = {}
    generation = max((history.generation or 0 for history in histories.values()), default=0)
    for rank, history in histories.items():
        for log in history.groups if (history.generation or generation) == generation else ():
            if log.backend in SYNCHRONOUS_BACKENDS and log.recent:
                last_calls.setdefault(log.name, {})[rank] = log, history.calls[unpack_calls(log.recent[-2:])[0]]
    reopened = dict(histories)
    for name, members in last_calls.items():
        numbers = {log.issued or 0 for log, _ in members.values()}
        last = max(numbers)
        leaders = {rank: (log, call) for rank, (log, call) in members.items() if log.issued == last}
        ops = {call.op for _, call in leaders.values()}
        # A wider spread means that the dumps were taken at different moments.
        if min(numbers) < last - 1 or (len(numbers) == 1 and len(ops) == 1):
            continue
        for rank, (log, call) in leaders.items():
            if log.completed == last and (call.op in _NEEDS_EVERY_RANK or len(ops) > 1):
                history = reopened[rank]
                groups = tuple(replace(log, completed=last - 1) if other is log else other for other in history.groups)
                failed = Pending(name, call, last, timed_out=True)
                reopened[rank] = replace(history, groups=groups, pending=(*history.pending, failed))
    return reopened


def _gaps(by_rank: dict[int | None, Reading], world_size: int | None, strays: list[Path]) -> tuple[Gap, ...]:
    gaps = []
    read = {rank: reading for rank, reading in by_rank.items() if rank is not None}
    if None in by_rank:
        why = by_rank[None].damage or "its name holds no rank"
        gaps.append(Gap("which rank wrote the dump", why.rstrip("."), "End its name with the rank, as torch does."))
    elif missing := set(range(world_size or 0)) - read.keys():
        remedy = "Each node writes its own: collect them all. A rank that died or froze writes none."
        gaps.append(Gap(f"the collectives of {name_ranks(missing)}", "no dump", remedy))
    if damaged := {rank: reading.damage for rank, reading in read.items() if reading.damage}:
        why = damaged[min(damaged)].rstrip(".") + (f", and {len(damaged) - 1} more" if len(damaged) > 1 else "")
        remedy = "A rank that is killed while it writes leaves such a file: look at the end of its log."
        gaps.append(Gap(f"the collectives of {name_ranks(damaged)}", why, remedy))
    if empty := [rank for rank, reading in read.items() if reading.history and not reading.history.groups]:
        remedy = (
            "Up to torch 2.10 it is off unless TORCH_FR_BUFFER_SIZE (before 2.8, TORCH_NCCL_TRACE_BUFFER_SIZE) is set."
        )
        gaps.append(Gap(f"the collectives of {name_ranks(empty)}", "the Flight Recorder is empty", remedy))
    if unsure := [rank for rank, reading in read.items() if reading.history and not reading.history.completion_known]:
        what = f"which sends and receives of {name_ranks(unsure)} have finished"
        gaps.append(Gap(what, f"{EARLY_BATCHES}, and a dump does not say which torch wrote it"))
    if strays:
        others = f" and {len(strays) - 1} more" if len(strays) > 1 else ""
        gaps.append(Gap(f"{ascii(strays[0].name)[1:-1]}{others}", "not a Flight Recorder dump, so left unread"))
    return tuple(gaps)
