"""A live rank's history: for each group, a Flight Recorder's where it was seen to record, and else the probe's own."""

import contextlib
from collections.abc import Mapping

from msgspec.structs import replace

from whyhang.collect.agreement import recorder_agrees
from whyhang.collect.probe_files import TIMEOUT_PREFIX, Facts, OwnGroup, OwnHistory, ProbeFolder, SeenThread, Snapshot
from whyhang.knowledge.stacks import has
from whyhang.model import Call, GroupLog, History, InputError, Pending, Stack
from whyhang.model.history import NCCL_BACKENDS, SYNCHRONOUS_BACKENDS, pack_calls, unpack_calls
from whyhang.model.ranks import format_ranks
from whyhang.model.states import TRANSFERS
from whyhang.readers.dump_bytes import load_dump
from whyhang.readers.flight_recorder import read_history


def live_history(folder: ProbeFolder, pid: int, facts: Facts, snapshot: Snapshot) -> History | None:
    own = _without_the_unissued(snapshot)
    waits = _waits(own, {thread.ident: thread.stack for thread in snapshot.threads}, snapshot.time)
    parts = []
    for kind in sorted(snapshot.dumps, reverse=True):  # NCCL's comes first, and gives the order of calls.
        dump = _read(folder, f"{pid}.{kind}", facts, snapshot.time, snapshot.reached)
        if dump and facts.unknown_torch:
            dump = _where_it_agrees(dump, kind, own)
        if dump and (part := _recorded_part(dump, kind, own)).groups:
            parts.append(part)
    recorded = {log.name: log for part in parts for log in part.groups}
    kept = [_own_log(group, facts, waits) for group in own.groups if group.name not in recorded]
    counted = {log.name for log in kept if log.issued is not None}
    # NCCL's recorder has the transfers too, once their communicator is made.
    queued = {p.group for part in parts for p in part.pending if recorded[p.group].backend not in SYNCHRONOUS_BACKENDS}
    waits = [wait for wait in waits if (wait.group in counted if wait.seq else wait.group not in queued)]
    if not recorded and not counted and not waits:
        return None
    calls = tuple(Call(*call) for call in own.calls) if any(log.recent for log in kept) else ()
    history = joined([*parts, History("probe", calls, tuple(kept), tuple(waits))])
    # A group that has fallen out of a recorder's ring has nothing unfinished.
    dumped = {group.name for group in own.groups if group.issued is None and group.backend in snapshot.dumps}
    known = all(log.completed is not None or log.name in dumped for log in kept)
    known = known and all(part.completion_known for part in parts)
    return replace(history, completion_known=known and not snapshot.captured_collectives, generation=facts.generation)


def _groups_of(kind: str, own: OwnHistory) -> list[OwnGroup]:
    """The groups whose calls a recorder may hold. One of an unknown backend may pass its calls on to NCCL."""
    if kind == "gloo":
        return [group for group in own.groups if group.backend == "gloo"]
    others = {"gloo", *NCCL_BACKENDS} - {kind}
    return [group for group in own.groups if group.backend not in others]


def _where_it_agrees(dump: History, kind: str, own: OwnHistory) -> History | None:
    """A recorder that has misreported one group is not believed about the others."""
    for group in own.groups:
        log = dump.group(group.group) or GroupLog(group.group)
        if group.backend == kind and not recorder_agrees(dump, log, own, group):
            return None
    return dump


def _recorded_part(dump: History, kind: str, own: OwnHistory) -> History:
    """What a recorder is seen to hold, under the probe's names. It lists groups of other backends too."""
    names = {group.group: group.name for group in _groups_of(kind, own)}
    waiting = {pending.group for pending in dump.pending}
    known = {group.group for group in own.groups}
    logs = {}
    for log in dump.groups:
        if log.name in names and (log.issued or log.threads or log.name in waiting):
            logs[log.name] = replace(log, name=names[log.name])
        elif log.name not in known and log.ranks and log.issued is not None:  # Made and used out of the probe's sight.
            logs[log.name] = log
    # On gloo, the probe knows better which transfers a thread waits for.
    kept = (p for p in dump.pending if p.group in logs and not (kind == "gloo" and p.call.op in TRANSFERS))
    pending = (replace(p, group=logs[p.group].name) for p in kept)
    return replace(dump, groups=tuple(logs.values()), pending=tuple(pending))


def _own_log(group: OwnGroup, facts: Facts, waits: list[Pending]) -> GroupLog:
    completed = None
    if group.issued is not None:
        open_ = (wait.seq for wait in waits if wait.group == group.name and wait.seq)
        returned = min(open_, default=group.issued + 1) - 1
        # A call that has returned may still be queued on a device.
        completed = returned if group.backend in SYNCHRONOUS_BACKENDS or not returned else None
    members = format_ranks(facts.members.get(group.group, ())) or None
    recent = pack_calls(group.recent)
    return GroupLog(group.name, None, members, group.backend, group.issued, completed, recent, by_probe=True)


def _without_the_unissued(snapshot: Snapshot) -> OwnHistory:
    """A backward pass that is still running Python code has not come to the end of DDP's all_reduce."""
    own = snapshot.recorder
    wait = next((wait for wait in own.waits if wait.presumed), None)
    if wait is None or len(own.waits) > 1 or not any(_runs_in_backward(t, wait.thread) for t in snapshot.threads):
        return own
    groups = [
        replace(group, issued=(group.issued or 1) - 1, recent=group.recent[:-1])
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
    if facts.unknown_torch:
        return None  # There is nothing to check it against.
    history = _read(folder, f"{TIMEOUT_PREFIX}{facts.rank}", facts, None)
    return history if history and history.groups else None


def _read(
    folder: ProbeFolder, name: str, facts: Facts, now: float | None, reached: Mapping[str, Mapping[int, bool]] = {}
) -> History | None:
    since = facts.came_at if facts.generation > 1 else None
    with contextlib.suppress(InputError):
        version = facts.versions.get("torch")
        dump = load_dump(folder.read(name), name)
        history = read_history(
            dump, facts.rank, facts.members, now=now, since=since, reached=reached, torch_version=version
        )
        return replace(history, generation=facts.generation)
    return None


def joined(parts: list[History]) -> History:
    calls: list[Call] = []
    groups: list[GroupLog] = []
    for part in parts:
        for log in part.groups:
            groups.append(replace(log, recent=pack_calls(len(calls) + place for place in unpack_calls(log.recent))))
        calls += part.calls
    pending = tuple(pending for part in parts for pending in part.pending)
    return History(parts[0].source, tuple(calls), tuple(groups), pending, order=parts[0].order)


def _waits(own: OwnHistory, stacks: dict[int, Stack], now: float) -> list[Pending]:
    calls = ((w, Call(*w.call) if w.call else Call(w.op, stack=stacks.get(w.thread, ()))) for w in own.waits)
    return [Pending(w.group, call, w.seq, w.peer, w.thread, max(now - w.time, 0)) for w, call in calls]
