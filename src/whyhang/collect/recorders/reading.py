"""The histories of a stalled job's ranks on this machine, by whichever way in each of them has."""

import functools
import http.client
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.deadline import Task
from whyhang.collect.histories import joined
from whyhang.collect.recorders.advice import next_time
from whyhang.collect.recorders.pipe import dump_through_pipe, find_pipe
from whyhang.collect.recorders.rank import GLOO, NoDump, Rank, describe_rank
from whyhang.collect.recorders.remote_exec import dump_through_remote_exec
from whyhang.collect.recorders.server import dump_through_server, has_server
from whyhang.model import Gap, History, InputError, Process
from whyhang.model.history import DEFAULT_GROUP
from whyhang.model.ranks import name_ranks
from whyhang.readers.dump_bytes import Dump
from whyhang.readers.flight_recorder import read_history

DEADLINE_S = 20.0
"""For one reading. To name frames for the first time, torch imports its compiler, which takes seconds."""
_MARGIN_S = 2.0
_BETWEEN_READINGS_S = 0.5
_FIRST_SAFE_WHILE_WORK_ENDS = (2, 14)
"""Before it, NCCL's watchdog can free an event that a dump is about to query."""

_NO_FRAMES = Gap(
    "the lines that made the collectives",
    "torch's worker server sends no frames",
    "`whyhang run -- COMMAND` records them.",
)

_WayIn = Callable[[float], dict[str, Dump]]
_Recorders = dict[str, History]
"""A rank's, by backend."""


class Reading(NamedTuple):
    histories: dict[int, History]
    """By pid."""
    gaps: list[Gap]


class _Unread(NamedTuple):
    why: str
    remedy: str = ""


def read_recorders(processes: Sequence[Process], is_hung: bool, remote_exec: bool) -> Reading:
    """`processes` are living ranks. Each is read twice: one moment's dumps of a job that moves would mislead."""
    tasks = [(process, Task(functools.partial(_read_rank, process, is_hung, remote_exec))) for process in processes]
    end = time.monotonic() + 2 * DEADLINE_S + _MARGIN_S
    recorders: dict[int, _Recorders] = {}
    unread: dict[_Unread, list[int]] = {}
    for process, task in tasks:
        assert process.pid is not None and process.rank is not None
        try:
            result = task.result(max(end - time.monotonic(), 0))
        except TimeoutError:
            result = _Unread(f"no answer within {DEADLINE_S:.0f} s")
        except OSError as error:
            result = _Unread(error.strerror or str(error))
        except (NoDump, InputError) as error:
            result = _Unread(str(error).rstrip("."))
        except (http.client.HTTPException, LookupError, TypeError, ValueError):
            result = _Unread("its answer is not as torch writes it")
        if isinstance(result, _Unread):
            unread.setdefault(result, []).append(process.rank)
        elif result is not None:
            recorders[process.pid] = result
    gaps = [Gap(f"the collectives of {name_ranks(ranks)}", *reason) for reason, ranks in unread.items()]
    histories = _one_history_each(recorders)
    calls = [call for history in histories.values() for call in history.calls]
    if calls and not any(call.stack for call in calls):
        gaps.append(_NO_FRAMES)
    return Reading(histories, gaps)


def _read_rank(process: Process, is_hung: bool, remote_exec: bool) -> _Recorders | _Unread | None:
    """None for a rank on the CPU that has no way in: its stack shows the collective that it waits in."""
    assert process.pid is not None and process.rank is not None
    rank = describe_rank(process.pid, process.rank)
    remedy = next_time(rank, remote_exec) if process.uses_gpu else "Start the job under `whyhang run`."
    way_in = _way_in(rank, remote_exec)
    if way_in is None:
        why = "the job has switched on no way to ask for its Flight Recorder"
        return _Unread(why, remedy) if process.uses_gpu else None
    if process.uses_gpu and not is_hung and rank.release < _FIRST_SAFE_WHILE_WORK_ENDS:
        return _Unread("before torch 2.14, a dump is safe only in a job that is hung")
    try:
        first = _histories(way_in, rank, process.world_size)
        if not any(history.groups for history in first.values()):
            return _Unread("its Flight Recorder is empty or off", remedy)
        time.sleep(_BETWEEN_READINGS_S)
        second = _histories(way_in, rank, process.world_size)
    except NoDump as error:
        return _Unread(str(error), remedy if not find_pipe(rank) and not has_server(rank) else "")
    if _progress(first) != _progress(second):
        return _Unread("its Flight Recorder moved on while it was read", "Look again: the job may be advancing.")
    return second


def _way_in(rank: Rank, remote_exec: bool) -> _WayIn | None:
    """The server comes first, as it has every backend's recorder. Running code in the job comes last."""
    if has_server(rank):
        return functools.partial(dump_through_server, rank)
    if pipe := find_pipe(rank):
        return functools.partial(dump_through_pipe, rank, pipe)
    if remote_exec:
        return functools.partial(dump_through_remote_exec, rank)
    return None


def _histories(way_in: _WayIn, rank: Rank, world_size: int | None) -> _Recorders:
    dumps = way_in(time.monotonic() + DEADLINE_S)
    members = {DEFAULT_GROUP: range(world_size)} if world_size else {}  # Gloo's own recorder does not list them.
    return {
        backend: read_history(dump, rank.number, members, now=time.time(), torch_version=rank.torch_version)
        for backend, dump in dumps.items()
        if dump.get("entries") or dump.get("pg_status") or dump.get("pg_config")
    }


def _progress(recorders: _Recorders) -> list[object]:
    marks: list[object] = []
    for backend in sorted(recorders):
        history = recorders[backend]
        marks += [(log.name, log.issued, log.completed) for log in history.groups]
        marks += [(pending.group, pending.seq, pending.peer) for pending in history.pending]
    return marks


def _one_history_each(recorders: Mapping[int, _Recorders]) -> dict[int, History]:
    """A recorder also lists groups of other backends. It counts for those that it has entries of, on any rank."""
    used: set[tuple[str, str]] = set()
    for own in recorders.values():
        for backend, history in own.items():
            used.update((backend, log.name) for log in history.groups if log.issued or log.threads)
            used.update((backend, pending.group) for pending in history.pending)
    on_gpus = {name for backend, name in used if backend != GLOO}
    names = {
        (backend, name): f"{name}/{GLOO}" if backend == GLOO and name in on_gpus else name for backend, name in used
    }
    histories = {}
    for pid, own in recorders.items():
        parts = [_renamed(own[backend], backend, names) for backend in sorted(own, reverse=True)]
        if parts := [part for part in parts if part.groups]:
            is_known = all(part.completion_known for part in parts)
            histories[pid] = replace(joined(parts), completion_known=is_known, generation=parts[0].generation)
    return histories


def _renamed(history: History, backend: str, names: Mapping[tuple[str, str], str]) -> History:
    groups = (replace(log, name=names[backend, log.name]) for log in history.groups if (backend, log.name) in names)
    pending = (replace(one, group=names[backend, one.group]) for one in history.pending)
    return replace(history, groups=tuple(groups), pending=tuple(pending))
