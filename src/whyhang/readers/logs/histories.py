"""One process's history of collectives, from the lines that its watchdog and NCCL wrote."""

import re
from collections import defaultdict

from whyhang.knowledge.events.nccl import COMM
from whyhang.knowledge.events.torch import COLLECTIVE_STACK, COUNTERS, DUMP_SIGNAL, TIMEOUT
from whyhang.knowledge.operations import operation_named
from whyhang.model import Call, GroupLog, History, Pending, Stack
from whyhang.model.history import DEFAULT_GROUP, pack_calls
from whyhang.readers.logs.parser import LogMatch

_NCCL_DTYPES = {
    0: "int8",
    1: "uint8",
    2: "int32",
    3: "uint32",
    4: "int64",
    5: "uint64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "bfloat16",
}
"""The members of `ncclDataType_t`."""
_VARIANT_IN_A_NAME = re.compile("(?<=.)(?:base|coalesced)|intotensor|tensor")
_GARBAGE_FROM = 1 << 40
"""Torch 2.3 prints an uninitialised counter where nothing has completed."""
_MAX_SIZE_DIGITS = 18
"""A size of this many digits fits into 64 bits."""

# Bounds on the work for one process.
_MAX_GROUPS_AT_A_NUMBER = 32
_MAX_COMMUNICATORS = 500


def build_history(own: list[LogMatch], rank: int | None, usual_group: str | None) -> History | None:
    """Return the history that one process's matches show, if any.

    `usual_group` is the one group that other ranks name, for a time-out whose next line is not in the log.
    """
    groups = _counted_groups(own, rank)
    timed_out = _timed_out_calls(own, rank, usual_group)
    for pending in timed_out:
        # Before torch 2.3, and in an excerpt, a time-out is all that says how far a rank had got.
        if pending.seq and pending.group not in groups:
            groups[pending.group] = GroupLog(
                name=pending.group, backend="nccl", issued=pending.seq, completed=pending.seq - 1
            )
    if groups or timed_out:
        return History("log", groups=tuple(groups.values()), pending=tuple(timed_out))
    return _launched_calls(own)


def _operation(logged: str) -> str:
    """Return our name for an operation: `_ALLGATHER_BASE`, `ALLGATHER` and `AllGather` are all `all_gather`."""
    name = _VARIANT_IN_A_NAME.sub("", logged.lower().replace("_", ""))
    return operation_named(name) or name


def _counter(match: LogMatch, name: str) -> int | None:
    """Return a count of collectives. Torch prints -1, or garbage, for none."""
    number = match.number(name)
    if number is None:
        return None
    return number if 0 <= number < _GARBAGE_FROM else 0


def _group_name(match: LogMatch, rank: int | None) -> str:
    """Return a name that the ranks of a match's group share, or else one that nobody else has.

    Only the GUID is shared between ranks. Without it, a group is known to be shared only if it spans the job.
    """
    if "guid" in match.values:
        return match.values["guid"]
    if rank is not None and match.number("member") in (None, rank):
        return match.values.get("pg", DEFAULT_GROUP)
    return f"unknown {match.order}"


def _counted_groups(own: list[LogMatch], rank: int | None) -> dict[str, GroupLog]:
    """Return the groups whose counters the watchdog printed. Those at a time-out overrule those at a signal."""
    at_signals = [match for match in own if match.kind is DUMP_SIGNAL]
    at_time_outs = [match for match in own if match.kind is COUNTERS]
    groups = {}
    for match in (*at_signals, *at_time_outs):
        if "enqueued" in match.values:
            name = _group_name(match, rank)
            groups[name] = GroupLog(
                name=name,
                description=match.values.get("name"),
                backend="nccl",
                issued=_counter(match, "enqueued"),
                completed=_counter(match, "completed"),
                quote=match.quote,
            )
    return groups


def _timed_out_calls(own: list[LogMatch], rank: int | None, usual_group: str | None) -> list[Pending]:
    """Return the earliest time-out in each group. Before torch 2.14 its line names no group: the next lines do."""
    stack = next((match.stack for match in own if match.kind is COLLECTIVE_STACK), ())
    group_lines_by_seq: dict[str | None, list[LogMatch]] = defaultdict(list)
    for match in own:
        if match.kind.names_group:
            group_lines_by_seq[match.values.get("seq")].append(match)

    time_outs = [match for match in own if match.kind is TIMEOUT and "op" in match.values]
    earliest: dict[str, Pending] = {}
    for time_out in sorted(time_outs, key=_originals_first):
        group_line = _group_line_of(time_out, group_lines_by_seq[time_out.values.get("seq")])
        if group_line is None:
            group_line = _group_line_of(time_out, group_lines_by_seq[None])

        group = _group_name(group_line or time_out, rank)
        is_unnamed = group_line is None and "guid" not in time_out.values
        if is_unnamed and group == DEFAULT_GROUP:
            group = next(iter(earliest), usual_group or group)

        if group not in earliest:
            earliest[group] = _pending(time_out, group=group, group_line=group_line, stack=stack)
    return list(earliest.values())


def _originals_first(time_out: LogMatch) -> tuple[bool, int]:
    is_repeat = "repeat" in time_out.values
    seq = time_out.number("seq") or 0
    return is_repeat, seq


def _pending(time_out: LogMatch, *, group: str, group_line: LogMatch | None, stack: Stack) -> Pending:
    logged_sizes = time_out.values.get("numel") or time_out.values.get("shape", "")
    sizes = tuple(int(size) for size in re.findall(rf"\d{{1,{_MAX_SIZE_DIGITS}}}", logged_sizes))
    call = Call(_operation(time_out.values["op"]), sizes or None, stack=stack)
    # Sends and receives are not numbered among the group's collectives.
    seq = None if call.op in ("send", "recv") else _counter(time_out, "seq")
    timeout_ms = time_out.number("timeout_ms")
    return Pending(
        group=group,
        call=call,
        seq=seq,
        timeout_s=timeout_ms / 1000 if timeout_ms else timeout_ms,
        timed_out=True,
        quote=time_out.quote,
        started=_has_started(group_line, seq),
    )


def _group_line_of(time_out: LogMatch, group_lines: list[LogMatch]) -> LogMatch | None:
    """Return the line that names the group of a time-out. Several groups may time out at the same number."""
    guid = time_out.values.get("guid")
    fitting = [line for line in group_lines[-_MAX_GROUPS_AT_A_NUMBER:] if guid in (None, line.values.get("guid"))]
    following = [line for line in fitting if line.order >= time_out.order]
    if following:
        return following[0]
    return fitting[-1] if fitting else None


def _has_started(counters: LogMatch | None, seq: int | None) -> bool | None:
    """Whether the GPU began that collective. Without TORCH_NCCL_ENABLE_TIMING=1, torch 2.14's count stays at -1."""
    last_started = _counter(counters, "started") if counters else None
    if not last_started or seq is None:
        return None
    return last_started >= seq


def _launched_calls(own: list[LogMatch]) -> History | None:
    """Return a history from NCCL's line for each collective. Those lines say nothing of completion."""
    comms = [match for match in own if match.kind is COMM]
    call_numbers: dict[Call, int] = {}
    groups = []
    for comm in comms:
        count_is_known = "from_start" in comm.values or "counted" in comm.values
        if "recent" not in comm.values or not count_is_known:
            continue
        recent = []
        for entry in comm.values["recent"].split():
            recent.append(call_numbers.setdefault(_launched_call(entry), len(call_numbers)))
        # Before NCCL 2.18 nothing joins the ranks of a communicator, so only a process's sole one is compared.
        if "id" in comm.values or len(comms) == 1:
            group = GroupLog(
                name=comm.values.get("id", DEFAULT_GROUP),
                backend="nccl",
                issued=comm.number("issued"),
                recent=pack_calls(recent),
                quote=comm.quote,
            )
            groups.append(group)
        if len(groups) > _MAX_COMMUNICATORS:
            break
    if not groups:
        return None
    return History("log", calls=tuple(call_numbers), groups=tuple(groups), completion_known=False)


def _launched_call(entry: str) -> Call:
    op, count, datatype, _line = entry.split(":")
    shape = (int(count[:_MAX_SIZE_DIGITS]),)
    return Call(_operation(op), shape, _NCCL_DTYPES.get(int(datatype)))
