"""The histories of a stalled job's ranks on this machine, by whichever way of asking each of them has."""

import functools
import http.client
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whyhang.collect.deadline import Task, seconds_until
from whyhang.collect.histories import join_histories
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

logger = logging.getLogger(__name__)

DEADLINE_S = 20.0
"""How long one dump may take. To name frames for the first time, torch imports its compiler, which takes seconds."""
_BETWEEN_DUMPS_S = 0.5
"""The time in which a job that moves is expected to change its recorders."""
_MARGIN_S = 2.0
"""The time for all but the two dumps: the pause between them, and finding out how to ask."""
_FIRST_SAFE_WHILE_WORK_ENDS = (2, 14)
"""Before this release of torch, NCCL's watchdog can free an event that a dump is about to query."""

_NO_FRAMES = Gap(
    "the lines that made the collectives",
    "torch's worker server sends no frames",
    "`whyhang run -- COMMAND` records them.",
)

_TakeDumps = Callable[[float], dict[str, Dump]]
"""A function that returns one rank's dumps, by backend, by the given time on the monotonic clock."""
_Recorders = dict[str, History]
"""One rank's histories, by backend."""
_GroupNames = Mapping[tuple[str, str], str]
"""The name that each group gets in the evidence, by its backend and torch's name for it."""


class RecordedHistories(NamedTuple):
    histories: dict[int, History]
    """The history of each rank that could be read, by pid."""
    gaps: list[Gap]


class _Unread(NamedTuple):
    """Why a rank's recorders were not read."""

    why: str
    remedy: str = ""


def read_recorders(processes: Sequence[Process], is_hung: bool, remote_exec: bool) -> RecordedHistories:
    """Read the recorders of these living ranks.

    Each is read twice: one moment's dumps of a job that moves would mislead.
    """
    tasks = [Task(functools.partial(_read_rank, process, is_hung, remote_exec)) for process in processes]
    end = time.monotonic() + 2 * DEADLINE_S + _MARGIN_S
    recorders: dict[int, _Recorders] = {}
    unread: dict[_Unread, list[int]] = {}
    for process, task in zip(processes, tasks, strict=True):
        assert process.pid is not None and process.rank is not None
        result = _result_of(task, end)
        if isinstance(result, _Unread):
            logger.debug("The recorders of rank %s were not read: %s", process.rank, result.why)
            unread.setdefault(result, []).append(process.rank)
        elif result is not None:
            recorders[process.pid] = result

    gaps = [Gap(f"the collectives of {name_ranks(ranks)}", one.why, one.remedy) for one, ranks in unread.items()]
    histories = _one_history_each(recorders)
    calls = [call for history in histories.values() for call in history.calls]
    if calls and not any(call.stack for call in calls):
        gaps.append(_NO_FRAMES)
    return RecordedHistories(histories, gaps)


def _result_of(task: Task[_Recorders | _Unread | None], end: float) -> _Recorders | _Unread | None:
    """Wait for a rank to be read, and turn an error into the reason for a gap. The task has logged the error."""
    try:
        return task.result(seconds_until(end))
    except TimeoutError:
        return _Unread(f"no answer within {DEADLINE_S:.0f} s")
    except OSError as error:
        return _Unread(error.strerror or str(error))
    except (NoDump, InputError) as error:
        return _Unread(str(error).rstrip("."))
    except (http.client.HTTPException, LookupError, TypeError, ValueError):
        return _Unread("its answer is not as torch writes it")


def _read_rank(process: Process, is_hung: bool, remote_exec: bool) -> _Recorders | _Unread | None:
    """Return a rank's histories, or why they cannot be read.

    A rank on the CPU that cannot be asked gives None, and no gap: its stack shows the collective that it waits in.
    """
    assert process.pid is not None and process.rank is not None
    rank = describe_rank(process.pid, process.rank)
    remedy = next_time(rank, remote_exec) if process.uses_gpu else "Start the job under `whyhang run`."
    take_dumps = _way_of_asking(rank, remote_exec)
    if take_dumps is None:
        why = "the job has switched on no way to ask for its Flight Recorder"
        return _Unread(why, remedy) if process.uses_gpu else None
    if process.uses_gpu and not is_hung and rank.release < _FIRST_SAFE_WHILE_WORK_ENDS:
        return _Unread("before torch 2.14, a dump is safe only in a job that is hung")
    try:
        first = _read_histories(take_dumps, rank, process.world_size)
        if not any(history.groups for history in first.values()):
            return _Unread("its Flight Recorder is empty or off", remedy)
        time.sleep(_BETWEEN_DUMPS_S)
        second = _read_histories(take_dumps, rank, process.world_size)
    except NoDump as error:
        is_set_up = find_pipe(rank) is not None or has_server(rank)
        return _Unread(str(error), "" if is_set_up else remedy)
    if _progress(first) != _progress(second):
        return _Unread("its Flight Recorder moved on while it was read", "Look again: the job may be advancing.")
    return second


def _way_of_asking(rank: Rank, remote_exec: bool) -> _TakeDumps | None:
    """Choose how to get a rank's dumps.

    The server comes first, as it has every backend's recorder. Running code in the job comes last.
    """
    if has_server(rank):
        return functools.partial(dump_through_server, rank)
    if pipe := find_pipe(rank):
        return functools.partial(dump_through_pipe, rank, pipe)
    if remote_exec:
        return functools.partial(dump_through_remote_exec, rank)
    return None


def _read_histories(take_dumps: _TakeDumps, rank: Rank, world_size: int | None) -> _Recorders:
    dumps = take_dumps(time.monotonic() + DEADLINE_S)
    members = {DEFAULT_GROUP: range(world_size)} if world_size else {}  # Gloo's own recorder does not list them.
    return {
        backend: read_history(dump, rank.number, members, now=time.time(), torch_version=rank.torch_version)
        for backend, dump in dumps.items()
        if dump.get("entries") or dump.get("pg_status") or dump.get("pg_config")
    }


def _progress(recorders: _Recorders) -> list[object]:
    """Return a value that changes whenever an operation is issued or finishes."""
    marks: list[object] = []
    for backend in sorted(recorders):
        history = recorders[backend]
        marks += [(log.name, log.issued, log.completed) for log in history.groups]
        marks += [(pending.group, pending.seq, pending.peer) for pending in history.pending]
    return marks


def _one_history_each(recorders: Mapping[int, _Recorders]) -> dict[int, History]:
    """Join the histories of each rank's backends into one."""
    names = _group_names(recorders)
    histories = {}
    for pid, own in recorders.items():
        # NCCL's comes first, and gives the order of calls.
        renamed = [_renamed(own[backend], backend, names) for backend in sorted(own, reverse=True)]
        parts = [part for part in renamed if part.groups]
        if parts:
            is_known = all(part.completion_known for part in parts)
            histories[pid] = replace(join_histories(parts), completion_known=is_known, generation=parts[0].generation)
    return histories


def _group_names(recorders: Mapping[int, _Recorders]) -> _GroupNames:
    """Name the groups that are in use. The gloo half of a group that has a GPU backend too gets a name of its own.

    A recorder also lists groups of other backends. It counts only for those that it has entries of, on any rank.
    """
    used: set[tuple[str, str]] = set()
    for own in recorders.values():
        for backend, history in own.items():
            used.update((backend, log.name) for log in history.groups if log.issued or log.threads)
            used.update((backend, pending.group) for pending in history.pending)
    on_gpus = {name for backend, name in used if backend != GLOO}
    names = {}
    for backend, name in used:
        names[backend, name] = f"{name}/{GLOO}" if backend == GLOO and name in on_gpus else name
    return names


def _renamed(history: History, backend: str, names: _GroupNames) -> History:
    groups = (replace(log, name=names[backend, log.name]) for log in history.groups if (backend, log.name) in names)
    pending = (replace(one, group=names[backend, one.group]) for one in history.pending)
    return replace(history, groups=tuple(groups), pending=tuple(pending))
