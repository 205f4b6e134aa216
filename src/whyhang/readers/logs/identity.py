"""Which global rank a match is about. Most labels are something else, until the log shows otherwise."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from whyhang.knowledge.events.comparisons import FINGERPRINT
from whyhang.knowledge.events.job import THREAD
from whyhang.knowledge.events.launchers import NODE_RANKS, SPAWNED
from whyhang.knowledge.events.nccl import COMM
from whyhang.knowledge.events.torch import TIMEOUT, group_size_of
from whyhang.model.history import DEFAULT_GROUP
from whyhang.model.ranks import MAX_RANKS
from whyhang.readers.logs.labels import LineOrigin
from whyhang.readers.logs.parser import LogMatch

_MAX_TASK_DIGITS = 9
"""Any longer number is garbled."""


class _Alias(NamedTuple):
    """A number that stands for a process, and is not known to be its global rank."""

    kind: Literal["pid", "local", "task"]
    number: int


class _DumpedProcess(NamedTuple):
    """A process whose stack dump gives its local rank."""

    local_rank: str
    pid: str | None


def host_of(match: LogMatch) -> str | None:
    """Return the host that a match is about."""
    return match.values.get("host") or match.origin.host


def pid_of(match: LogMatch) -> int | None:
    """Return the pid of the process that a match is about."""
    stated = match.number("pid")
    if stated:
        return stated
    return None if match.kind.about_others else match.origin.pid


class Identities:
    """What a job's logs say, taken together, of which pid, local rank or Slurm task is which global rank."""

    def __init__(self, matches: list[LogMatch]) -> None:
        self.world_size = _world_size(matches)
        self.assumes_one_node = False
        """Whether `rank` has taken a local rank for a global one on a guess."""

        self._members_are_ranks = _members_are_ranks(matches)
        self._members_in_whole_job: dict[LineOrigin, set[str]] = defaultdict(set)
        for match in matches:
            if self._is_comm_of_whole_job(match):
                self._members_in_whole_job[match.origin].add(match.values["member"])

        self._ranks: dict[_Alias, set[int]] = defaultdict(set)
        self._hosts: dict[int, set[str]] = defaultdict(set)
        for match in matches:
            self._learn_from(match)

        self._tasks_are_ranks = self._is_a_task_a_rank(matches)
        self._first_local_rank = self._find_first_local_rank(matches)
        self._first_local_rank_is_stated = bool(self._ranks) or any(match.kind is NODE_RANKS for match in matches)

        for match in matches:
            if match.kind is SPAWNED:
                rank = self.rank(match)
                if rank is not None:
                    self._ranks[_Alias("pid", int(match.values["pid"]))].add(rank)

    def rank(self, match: LogMatch) -> int | None:
        """Return the global rank that a match is about, if that can be known."""
        stated = self._stated_rank(match)
        if stated is not None:
            return stated
        for alias in _aliases(match):
            ranks = self._ranks.get(alias, ())
            if len(ranks) == 1:
                (rank,) = ranks
                if self._may_stand_for(alias, rank, match):
                    return rank
            if alias.kind == "task" and self._tasks_are_ranks:
                return _valid_rank(alias.number)
            if alias.kind == "local" and self._first_local_rank is not None:
                if not self._first_local_rank_is_stated:
                    self.assumes_one_node = True
                return _valid_rank(self._first_local_rank + alias.number)
        return None

    def _learn_from(self, match: LogMatch) -> None:
        """Note the aliases and the host of a match that states its rank."""
        rank = self._stated_rank(match)
        if rank is None:
            return
        for alias in _aliases(match):
            self._ranks[alias].add(rank)
        host = _short_host_of(match)
        if host is not None:
            self._hosts[rank].add(host)

    def _may_stand_for(self, alias: _Alias, rank: int, match: LogMatch) -> bool:
        """Whether an alias that was seen with only one rank means that rank in this match too.

        Pids repeat across nodes, and a task or a local rank may stand for several ranks of which one spoke.
        """
        if alias.kind == "task":
            return self._tasks_are_ranks
        if alias.kind == "local":
            return self._first_local_rank is not None
        host = _short_host_of(match)
        return host is None or not self._hosts[rank] or host in self._hosts[rank]

    def _is_comm_of_whole_job(self, match: LogMatch) -> bool:
        """Whether the match gives a known process's rank in a communicator that is as large as the job."""
        if match.kind is not COMM or match.number("size") != self.world_size:
            return False
        return "member" in match.values and match.origin.pid is not None

    def _stated_rank(self, match: LogMatch) -> int | None:
        """Return the global rank that a match gives by itself, without any alias."""
        if "rank" in match.values:
            return _valid_rank(match.number("rank"))
        if match.origin.rank is not None and not match.kind.about_others:
            return match.origin.rank
        if self._is_comm_of_whole_job(match) and len(self._members_in_whole_job[match.origin]) == 1:
            return _valid_rank(match.number("member"))
        is_about_its_member = match.kind.member_is_writer or match.kind is FINGERPRINT
        if self._members_are_ranks and is_about_its_member:
            return _valid_rank(match.number("member"))
        return None

    def _is_a_task_a_rank(self, matches: list[LogMatch]) -> bool:
        """Whether srun's tasks are the ranks, and not the nodes."""
        known = {alias.number: ranks for alias, ranks in self._ranks.items() if alias.kind == "task"}
        if any(ranks != {task} for task, ranks in known.items()):
            return False
        if any("local" in match.values for match in matches):
            return False
        # Task 0 has rank 0 either way.
        if any(task != 0 for task in known) or _tasks_share_a_node(matches):
            return True
        task_count = max(_numbers_of("task", matches), default=0) + 1
        return task_count > 1 and task_count == self.world_size

    def _find_first_local_rank(self, matches: list[LogMatch]) -> int | None:
        """Return the global rank of local rank 0, if the logs are those of one node and say which."""
        stated = self._stated_first_local_ranks(matches)
        dumped = _dumped_processes(matches)
        if len(stated) > 1 or _are_of_several_nodes(matches, dumped):
            return None
        if stated:
            return stated.pop()

        ended_pids = {match.values.get("pid", "") for match in matches if match.kind.shows_worker_ended}
        ranks_on_node = max(len(ended_pids), max(_numbers_of("local", matches), default=-1) + 1)
        labelled_ranks = max((match.origin.rank or 0 for match in matches), default=0) + 1
        if max(self.world_size or 0, labelled_ranks) > ranks_on_node:
            return None
        if self.world_size:
            return 0

        # Nothing speaks of other nodes. That is enough for mp.spawn, and for a full set of dumps; not for torchrun.
        is_mp_spawn = any("index" in match.values for match in matches)
        known = {self._stated_rank(match) for match in matches} - {None}
        known.update(int(process.local_rank) for process in dumped)
        all_are_dumped = bool(dumped) and len(known) > 1 and len(known) == ranks_on_node
        return 0 if is_mp_spawn or all_are_dumped else None

    def _stated_first_local_ranks(self, matches: list[LogMatch]) -> set[int]:
        first_ranks: set[int] = set()
        for alias, ranks in self._ranks.items():
            if alias.kind == "local":
                first_ranks.update(rank - alias.number for rank in ranks)
        for match in matches:
            if match.kind is NODE_RANKS:
                first_ranks.add(int(match.values["ranks"].partition(",")[0]))
        return first_ranks


def _valid_rank(number: int | None) -> int | None:
    if number is not None and 0 <= number < MAX_RANKS:
        return number
    return None


def _short_host_of(match: LogMatch) -> str | None:
    """Return the host without its domain, which only some programs print."""
    host = host_of(match)
    return host.partition(".")[0] if host else None


def _world_size(matches: list[LogMatch]) -> int | None:
    """Return the largest size that any line states of the job or of a communicator."""
    stated = [match.number("world") for match in matches]
    stated += [match.number("size") for match in matches if match.kind.size_is_of_a_communicator]
    largest = max((size for size in stated if size and _valid_rank(size)), default=None)
    return largest or _size_by_the_tensors(matches)


def _size_by_the_tensors(matches: list[LogMatch]) -> int | None:
    """Return the size of the group that timed out in a gather or a scatter, if it has every rank that the log names.

    One rank's lines are often pasted alone, and must not make the other of two seem silent.
    """
    time_outs = [match for match in matches if match.kind is TIMEOUT and "op" in match.values]
    sizes = {group_size_of(match.values) for match in time_outs} - {None}
    members = {match.values.get("member") for match in time_outs} - {None}
    if len(sizes) != 1 or len(members) < 2 or not _members_are_ranks(matches):
        return None
    size = sizes.pop()
    ranks = [match.origin.rank or match.number("rank") or 0 for match in matches]
    ranks += [match.number("member") or 0 for match in time_outs]
    ended_pids = {match.values.get("pid") for match in matches if match.kind.shows_worker_ended} - {None}
    if size is None or size <= max(ranks) or size < len(ended_pids):
        return None
    return _valid_rank(size)


def _aliases(match: LogMatch) -> Iterator[_Alias]:
    """Yield the aliases of the process that a match is about, the most telling first."""
    origin = match.origin
    labels_apply = not match.kind.about_others

    pid = pid_of(match)
    if pid:
        yield _Alias("pid", pid)

    local_rank = match.values.get("index") or match.values.get("local")
    if local_rank:
        yield _Alias("local", int(local_rank))
    elif labels_apply and origin.local is not None:
        yield _Alias("local", origin.local)

    tasks = match.values.get("tasks", "")
    if tasks.isdigit():
        yield _Alias("task", int(tasks[:_MAX_TASK_DIGITS]))
    elif labels_apply and origin.task is not None:
        yield _Alias("task", origin.task)


def _numbers_of(kind: Literal["local", "task"], matches: list[LogMatch]) -> set[int]:
    """Return all the local ranks, or all the tasks, that the matches name."""
    numbers = set()
    for match in matches:
        for alias in _aliases(match):
            if alias.kind == kind:
                numbers.add(alias.number)
    return numbers


def _tasks_share_a_node(matches: list[LogMatch]) -> bool:
    """Whether srun reports the end of several tasks on one host, in one line or in several."""
    tasks_by_host: dict[str, str] = {}
    for match in matches:
        if "tasks" in match.values:
            tasks = match.values["tasks"]
            earlier_tasks = tasks_by_host.setdefault(match.values["host"], tasks)
            if not tasks.isdigit() or tasks != earlier_tasks:
                return True
    return False


def _dumped_processes(matches: list[LogMatch]) -> set[_DumpedProcess]:
    dumped = set()
    for match in matches:
        if match.kind is THREAD and "local" in match.values:
            dumped.add(_DumpedProcess(match.values["local"], match.values.get("pid")))
    return dumped


def _are_of_several_nodes(matches: list[LogMatch], dumped: set[_DumpedProcess]) -> bool:
    """Whether the logs name two hosts, or two processes with one local rank."""
    hosts = {_short_host_of(match) for match in matches} - {None, "localhost"}
    local_ranks = {process.local_rank for process in dumped}
    return len(hosts) > 1 or len(dumped) > len(local_ranks)


class _TimedOutCall(NamedTuple):
    writer: LineOrigin
    seq: str | None


def _members_are_ranks(matches: list[LogMatch]) -> bool:
    """Whether `[Rank N]`, which counts within a group, is global here.

    It is, unless a label contradicts it, its group is not the default one, or several processes use one number.
    """
    timed_out_calls: dict[str, set[_TimedOutCall]] = defaultdict(set)
    for match in matches:
        if not match.kind.member_is_writer or "member" not in match.values or "repeat" in match.values:
            continue
        if match.origin.rank is not None:
            if match.origin.rank != match.number("member"):
                return False
            continue
        group = match.values.get("guid", match.values.get("pg", DEFAULT_GROUP))
        if group != DEFAULT_GROUP:
            return False
        if match.kind is TIMEOUT:
            call = _TimedOutCall(match.origin._replace(file=""), match.values.get("seq"))
            timed_out_calls[match.values["member"]].add(call)
    return all(_are_of_one_queue(calls) for calls in timed_out_calls.values())


def _are_of_one_queue(calls: set[_TimedOutCall]) -> bool:
    """Whether one process made these calls in a row.

    Old versions of torch report every queued collective of a rank, in order. Those of other groups lie far apart.
    """
    writers = {call.writer for call in calls}
    seqs = [int(call.seq or 0) for call in calls]
    return len(writers) == 1 and max(seqs) - min(seqs) < len(seqs)
