"""One process's sightings to its history of collectives."""

import re
from collections import defaultdict

from whyhang.model import Call, GroupLog, History, Pending
from whyhang.model.history import DEFAULT_GROUP, pack_calls
from whyhang.readers.logs.parser import LogMatch

_OPS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_NCCL_DTYPES = dict(enumerate(("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64",
                               "bfloat16")))  # fmt: skip
_MAX_GROUPS_AT_A_NUMBER = 32
_GARBAGE_FROM = 1 << 40
"""Torch 2.3 prints an uninitialised counter where nothing has completed."""


def _op_name(logged: str) -> str:
    """`_ALLGATHER_BASE`, `ALLGATHER` and `AllGather` are all `all_gather`."""
    name = re.sub("_|(?<=.)(?:base|coalesced)|intotensor|tensor", "", logged.lower().replace("_", ""))
    return _OPS.get(name, name)


def _count(seen: LogMatch, name: str) -> int | None:
    number = seen.number(name)
    return None if number is None else 0 if not 0 <= number < _GARBAGE_FROM else number


def _group_name(seen: LogMatch, rank: int | None) -> str:
    """Only the GUID is shared between ranks. Without it, a group is known to be shared only if it spans the job."""
    if "guid" in seen.values:
        return seen.values["guid"]
    name = seen.values.get("pg", DEFAULT_GROUP)
    if rank is not None and seen.number("member") in (None, rank):
        return name
    return f"unknown {seen.order}"


def build_history(own: list[LogMatch], rank: int | None, usual_group: str | None) -> History | None:
    """`usual_group` is the one group that other ranks name, for a time-out whose next line is not in the log."""
    groups: dict[str, GroupLog] = {}
    for seen in sorted(own, key=lambda seen: seen.kind == "counters"):
        if seen.kind in ("counters", "dump_signal") and "enqueued" in seen.values:
            name = _group_name(seen, rank)
            groups[name] = GroupLog(
                name, seen.values.get("name"), backend="nccl", issued=_count(seen, "enqueued"),
                completed=_count(seen, "completed"), quote=seen.quote,
            )  # fmt: skip
    pending = _timed_out(own, rank, usual_group)
    for one in pending:  # Before torch 2.3, and in an excerpt, a time-out is all that says how far a rank had got.
        if one.seq and one.group not in groups:
            groups[one.group] = GroupLog(one.group, backend="nccl", issued=one.seq, completed=one.seq - 1)
    if groups or pending:
        return History("log", groups=tuple(groups.values()), pending=tuple(pending))
    return _enqueued(own)


def _timed_out(own: list[LogMatch], rank: int | None, usual_group: str | None) -> list[Pending]:
    """The earliest time-out in each group. Before torch 2.14 its line names no group: the rank's next lines do."""
    stack = next((seen.stack for seen in own if seen.kind == "collective_stack"), ())
    tags: dict[str | None, list[LogMatch]] = defaultdict(list)
    for seen in own:
        if seen.kind in ("counters", "group"):
            tags[seen.values.get("seq")].append(seen)
    timeouts = [seen for seen in own if seen.kind == "timeout" and "op" in seen.values]
    pending: dict[str, Pending] = {}
    for seen in sorted(timeouts, key=lambda seen: ("repeat" in seen.values, seen.number("seq") or 0)):
        tag = _tag_of(seen, tags[seen.values.get("seq")]) or _tag_of(seen, tags[None])
        name = _group_name(tag or seen, rank)
        if not tag and name == DEFAULT_GROUP and "guid" not in seen.values:
            name = next(iter(pending), usual_group or name)
        sizes = re.findall(r"\d{1,18}", seen.values.get("numel") or seen.values.get("shape", ""))
        call = Call(_op_name(seen.values["op"]), tuple(map(int, sizes)) or None, stack=stack)
        limit = seen.number("timeout_ms")
        seq = None if call.op in ("send", "recv") else _count(seen, "seq")
        timeout_s = limit and limit / 1000
        started = _has_started(tag, seq)
        one = Pending(name, call, seq, timeout_s=timeout_s, timed_out=True, quote=seen.quote, started=started)
        pending.setdefault(name, one)
    return list(pending.values())


def _tag_of(timeout: LogMatch, tags: list[LogMatch]) -> LogMatch | None:
    """The line that names the group of a time-out. Several groups may time out at the same number."""
    guid = timeout.values.get("guid")
    fitting = [tag for tag in tags[-_MAX_GROUPS_AT_A_NUMBER:] if guid in (None, tag.values.get("guid"))]
    following = [tag for tag in fitting if tag.order >= timeout.order]
    if following:
        return following[0]
    return fitting[-1] if fitting else None


def _has_started(counters: LogMatch | None, seq: int | None) -> bool | None:
    """Whether the GPU began that collective. Without TORCH_NCCL_ENABLE_TIMING=1, torch 2.14's count stays at -1."""
    last_started = _count(counters, "started") if counters else None
    if not last_started or seq is None:
        return None
    return last_started >= seq


def _enqueued(own: list[LogMatch]) -> History | None:
    """From NCCL's per-collective lines, which say nothing of completion."""
    calls: dict[Call, int] = {}
    groups = []
    for seen in own:
        if seen.kind == "comm" and "recent" in seen.values and seen.values.keys() & {"from_start", "counted"}:
            recent = []
            for entry in seen.values["recent"].split():
                op, count, dtype, _ = entry.split(":")
                call = Call(_op_name(op), (int(count[:18]),), _NCCL_DTYPES.get(int(dtype)))
                recent.append(calls.setdefault(call, len(calls)))
            # Before NCCL 2.18 nothing joins the ranks of a communicator, so only a process's sole one is compared.
            if "id" in seen.values or sum(other.kind == "comm" for other in own) == 1:
                name = seen.values.get("id", DEFAULT_GROUP)
                issued = seen.number("issued")
                groups.append(
                    GroupLog(name, backend="nccl", issued=issued, recent=pack_calls(recent), quote=seen.quote)
                )
        if len(groups) > 500:
            break
    return History("log", tuple(calls), tuple(groups), completion_known=False) if groups else None
