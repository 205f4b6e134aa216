"""Which global rank a sighting is about. Most labels are something else, until the log shows otherwise."""

from collections import defaultdict
from collections.abc import Iterator

from whyhang.model.ranks import MAX_RANKS
from whyhang.readers.logs.parser import LogMatch

_MEMBER_IS_WRITER = ("timeout", "counters", "group", "dump_signal", "watchdog_stuck", "barrier_reached", "store_wait",
                     "store_timeout", "store_passed", "cuda_error", "error")  # fmt: skip
_ABOUT_OTHERS = ("exit", "stopped", "forced", "fingerprint", "kernel_oom", "blocked_task", "ps", "worker_lost",
                 "ray_member", "spawned", "ras_")  # fmt: skip
_Alias = tuple[str, int]


def _valid(number: int | None) -> int | None:
    return number if number is not None and 0 <= number < MAX_RANKS else None


class Identities:
    def __init__(self, log_matches: list[LogMatch]) -> None:
        stated = [seen.number("world") for seen in log_matches]
        stated += [seen.number("size") for seen in log_matches if seen.kind in ("comm", "ras_behind", "ras_missing")]
        self.world_size = max((size for size in stated if _valid(size)), default=None, key=lambda size: size or 0)
        self._members_are_ranks = _members_are_ranks(log_matches)
        self._members_of: dict[object, set[str]] = defaultdict(set)
        for seen in log_matches:
            if self._spans_job(seen):
                self._members_of[seen.origin].add(seen.values["member"])
        self._ranks: dict[_Alias, set[int]] = defaultdict(set)
        self._hosts: dict[int, set[str]] = defaultdict(set)
        for seen in log_matches:
            if (rank := self._stated(seen)) is not None:
                for alias in _aliases(seen):
                    self._ranks[alias].add(rank)
                if host := self.host(seen):
                    self._hosts[rank].add(host.partition(".")[0])
        self._tasks_are_ranks = self._is_a_task_a_rank(log_matches)
        self._first_local_rank = self._node_offset(log_matches)
        self._offset_is_stated = bool(self._ranks) or any(seen.kind == "node_ranks" for seen in log_matches)
        self.assumes_one_node = False
        for seen in log_matches:
            if seen.kind == "spawned" and (rank := self.rank(seen)) is not None:
                self._ranks["pid", int(seen.values["pid"])].add(rank)

    def rank(self, seen: LogMatch) -> int | None:
        if (rank := self._stated(seen)) is not None:
            return rank
        for alias in _aliases(seen):
            kind, number = alias
            if len(ranks := self._ranks.get(alias, ())) == 1 and self._may_follow(kind, seen, *ranks):
                return next(iter(ranks))
            if kind == "task" and self._tasks_are_ranks:
                return _valid(number)
            if kind == "local" and self._first_local_rank is not None:
                self.assumes_one_node |= not self._offset_is_stated
                return _valid(self._first_local_rank + number)
        return None

    @staticmethod
    def host(seen: LogMatch) -> str | None:
        return seen.values.get("host") or seen.origin.host

    @staticmethod
    def pid(seen: LogMatch) -> int | None:
        return seen.number("pid") or (None if seen.kind.startswith(_ABOUT_OTHERS) else seen.origin.pid)

    def _may_follow(self, kind: str, seen: LogMatch, rank: int) -> bool:
        """Pids repeat across nodes; and a task or a local rank may stand for several ranks of which one spoke."""
        if kind == "pid":
            host = self.host(seen)
            return not host or not self._hosts[rank] or host.partition(".")[0] in self._hosts[rank]
        return self._tasks_are_ranks if kind == "task" else self._first_local_rank is not None

    def _spans_job(self, seen: LogMatch) -> bool:
        spans = seen.kind == "comm" and seen.number("size") == self.world_size
        return spans and "member" in seen.values and seen.origin.pid is not None

    def _stated(self, seen: LogMatch) -> int | None:
        if "rank" in seen.values:
            return _valid(seen.number("rank"))
        if seen.origin.rank is not None and not seen.kind.startswith(_ABOUT_OTHERS[:-1]):
            return seen.origin.rank
        if self._spans_job(seen) and len(self._members_of[seen.origin]) == 1:
            return _valid(seen.number("member"))
        if self._members_are_ranks and seen.kind in (*_MEMBER_IS_WRITER, "fingerprint"):
            return _valid(seen.number("member"))
        return None

    def _is_a_task_a_rank(self, log_matches: list[LogMatch]) -> bool:
        """Nothing contradicts it, and a task past 0 is that rank, or is the last rank, or shares its node."""
        known = [(alias[1], ranks) for alias, ranks in self._ranks.items() if alias[0] == "task"]
        if any(ranks != {task} for task, ranks in known) or any("local" in seen.values for seen in log_matches):
            return False
        highest = max((alias[1] for seen in log_matches for alias in _aliases(seen) if alias[0] == "task"), default=0)
        ended = {(seen.values["host"], seen.values["tasks"]) for seen in log_matches if "tasks" in seen.values}
        share = len(dict(ended)) < len(ended) or not all(tasks.isdigit() for _, tasks in ended)
        return share or any(task for task, _ in known) or 1 < highest + 1 == self.world_size

    def _node_offset(self, log_matches: list[LogMatch]) -> int | None:
        """The global rank of local rank 0, if the logs are those of one node and say which."""
        offsets = {rank - alias[1] for alias, ranks in self._ranks.items() if alias[0] == "local" for rank in ranks}
        offsets |= {int(s.values["ranks"].split(",")[0]) for s in log_matches if s.kind == "node_ranks"}
        hosts = {host.partition(".")[0] for seen in log_matches if (host := self.host(seen))}
        local = {alias[1] for seen in log_matches for alias in _aliases(seen) if alias[0] == "local"}
        dumps = {
            (s.values["local"], s.values.get("pid")) for s in log_matches if s.kind == "thread" and "local" in s.values
        }
        if len(offsets) > 1 or len(hosts - {"localhost"}) > 1 or len(dumps) > len({number for number, _ in dumps}):
            return None
        ended = {seen.values.get("pid", "") for seen in log_matches if seen.kind in ("exit", "stopped")}
        on_node = max(len(ended), max(local, default=-1) + 1)
        ranks = max((seen.origin.rank or 0 for seen in log_matches), default=0) + 1
        if offsets:
            return offsets.pop()
        if self.world_size or ranks > on_node:
            return 0 if max(self.world_size or 0, ranks) <= on_node else None
        # Nothing speaks of other nodes. That is enough for mp.spawn, and for a full set of dumps; not for torchrun.
        spawned = any("index" in seen.values for seen in log_matches)
        known = {int(number) for number, _ in dumps} | {self._stated(seen) for seen in log_matches} - {None}
        return 0 if spawned or (dumps and 1 < len(known) == on_node) else None


def _aliases(seen: LogMatch) -> Iterator[_Alias]:
    origin, own = seen.origin, not seen.kind.startswith(_ABOUT_OTHERS)
    if pid := Identities.pid(seen):
        yield "pid", pid
    local = seen.values.get("index") or seen.values.get("local")
    if local:
        yield "local", int(local)
    elif own and origin.local is not None:
        yield "local", origin.local
    if seen.values.get("tasks", "").isdigit():
        yield "task", int(seen.values["tasks"][:9])
    elif own and origin.task is not None:
        yield "task", origin.task


def _members_are_ranks(log_matches: list[LogMatch]) -> bool:
    """`[Rank N]` counts within a group. It is global unless a label contradicts it, or it is several processes'."""
    works: dict[str, set[tuple[object, str | None]]] = defaultdict(set)
    for seen in log_matches:
        if seen.kind in _MEMBER_IS_WRITER and "member" in seen.values and "repeat" not in seen.values:
            if seen.origin.rank not in (None, seen.number("member")):
                return False
            if seen.origin.rank is None and seen.values.get("guid", seen.values.get("pg", "0")) != "0":
                return False
            if seen.kind == "timeout" and seen.origin.rank is None:
                works[seen.values["member"]].add((seen.origin._replace(file=""), seen.values.get("seq")))
    # Old versions report every queued collective of a rank, in order; those of other groups lie far apart.
    return all(_one_queue(work) for work in works.values())


def _one_queue(work: set[tuple[object, str | None]]) -> bool:
    seqs = [int(seq or 0) for _, seq in work]
    return len({origin for origin, _ in work}) == 1 and max(seqs) - min(seqs) < len(seqs)
