"""A live rank's history: its Flight Recorders' dumps, joined with what the probe recorded itself."""

import contextlib

from msgspec.structs import replace

from whyhang.analysis.stacks import has
from whyhang.collect.probe_files import TIMEOUT_PREFIX, Facts, OwnHistory, ProbeFolder, SeenThread, Snapshot
from whyhang.model.code import Stack
from whyhang.model.errors import InputError
from whyhang.model.history import Call, GroupLog, History, Pending, pack_calls, unpack_calls
from whyhang.model.ranks import format_ranks
from whyhang.readers.flight_recorder import load_dump, read_history


def live_history(folder: ProbeFolder, pid: int, facts: Facts, snapshot: Snapshot) -> History | None:
    own = _without_the_unissued(snapshot)
    stacks = {thread.ident: thread.stack for thread in snapshot.threads}
    waits = _waits(own, stacks, snapshot.time)
    if own.complete:
        return _from_the_probe(own, facts, waits)
    parts = [part for kind in ("nccl", "gloo") if (part := _read(folder, f"{pid}.{kind}", facts, snapshot.time))]
    if not parts:
        return None
    history = _joined(parts)
    backends = {group.name: group.backend for group in own.groups}
    groups = tuple(log if log.backend else replace(log, backend=backends.get(log.name)) for log in history.groups)
    # NCCL's recorder has the transfers already.
    waits = [wait for wait in waits if "nccl" not in backends.get(wait.group, "") or not history.pending]
    return replace(history, groups=groups, pending=(*history.pending, *waits))


def _without_the_unissued(snapshot: Snapshot) -> OwnHistory:
    """A backward pass that is still running Python code has not come to the end of DDP's all_reduce."""
    own = snapshot.recorder
    wait = next((wait for wait in own.waits if wait.presumed), None)
    if wait is None or len(own.waits) > 1 or not any(_runs_in_backward(t, wait.thread) for t in snapshot.threads):
        return own
    groups = [
        replace(group, issued=group.issued - 1, recent=group.recent[:-1])
        if (group.name, group.issued) == (wait.group, wait.seq)
        else group
        for group in own.groups
    ]
    return replace(own, groups=groups, waits=[])


def _runs_in_backward(thread: SeenThread, caller: int) -> bool:
    if thread.ident == caller:
        return not has(thread.stack[:1], "autograd/__init__.py") and not has(thread.stack[:1], "autograd/graph.py")
    return has(thread.stack[-1:], "autograd/function.py", "apply")


def timeout_history(folder: ProbeFolder, facts: Facts) -> History | None:
    """What torch wrote when a watchdog fired. It needs no GIL, so even a frozen rank may have one."""
    return _read(folder, f"{TIMEOUT_PREFIX}{facts.rank}", facts, None)


def _read(folder: ProbeFolder, name: str, facts: Facts, now: float | None) -> History | None:
    with contextlib.suppress(InputError):
        history = read_history(load_dump(folder.read(name), name), facts.rank, facts.members, now=now)
        unused = (GroupLog(group, None, format_ranks(ranks), None, 0, 0) for group, ranks in facts.members.items())
        return replace(history, groups=history.groups or tuple(unused))
    return None


def _joined(parts: list[History]) -> History:
    """Each recorder lists every group, but has entries only for those of its own backend."""
    calls: list[Call] = []
    groups: dict[str, GroupLog] = {}
    for part in parts:
        for log in part.groups:
            known = groups.get(log.name)
            if known is None or (not known.recent and not known.threads and (log.recent or log.threads)):
                groups[log.name] = replace(log, recent=pack_calls(len(calls) + i for i in unpack_calls(log.recent)))
        calls += part.calls
    owners = [(p, part) for part in parts for p in part.pending]
    pending = [p for p, part in owners if (own := part.group(p.group)) and own.issued == groups[p.group].issued]
    return History("flight_recorder", tuple(calls), tuple(groups.values()), tuple(pending), order=parts[0].order)


def _waits(own: OwnHistory, stacks: dict[int, Stack], now: float) -> list[Pending]:
    return [
        Pending(
            wait.group,
            Call(*wait.call) if wait.call else Call(wait.op, stack=stacks.get(wait.thread, ())),
            wait.seq,
            wait.peer,
            wait.thread,
            max(now - wait.time, 0),
        )
        for wait in own.waits
    ]


def _from_the_probe(own: OwnHistory, facts: Facts, waits: list[Pending]) -> History:
    groups = []
    for group in own.groups:
        open_ = [wait.seq for wait in waits if wait.group == group.name and wait.seq]
        completed = None if own.on_device else min(open_, default=group.issued + 1) - 1
        members = format_ranks(facts.members.get(group.name, ())) or None
        groups.append(
            GroupLog(group.name, None, members, group.backend, group.issued, completed, pack_calls(group.recent))
        )
    calls = tuple(Call(*call) for call in own.calls)
    return History("probe", calls, tuple(groups), tuple(waits), completion_known=not own.on_device)
