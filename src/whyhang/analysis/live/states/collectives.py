"""Which operation a thread is waiting in: from its rank's history where there is one, else from its stack."""

import math
import re
from collections.abc import Hashable
from dataclasses import replace

from whyhang.analysis.live.states.frontier import Frontier, RankRecord
from whyhang.analysis.live.states.gpu_waits import computes_on_the_host
from whyhang.knowledge import stacks
from whyhang.knowledge.devices import is_spinning
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import (
    has,
    in_backward,
    library_part,
    operation_in,
    own_code,
    own_frame,
)
from whyhang.knowledge.syntax import waits_for_a_handle
from whyhang.model import Call, History, Job, Pending, Position, Process, Thread, Wait
from whyhang.model.history import SYNCHRONOUS_BACKENDS
from whyhang.model.states import GPU_WAIT, RENDEZVOUS, TRANSFERS

_EQUAL_SIZES = frozenset({"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"})
_COPIES = frozenset({"all_gather", "broadcast"})
"""These move bytes, whatever type each rank takes them for."""
_SHADOWS = ("join", "_match_all_reduce_for_bwd_pass")
_MAX_QUEUED = 1024
"""A host cannot get further ahead of its device than CUDA's queue is long."""
_MAY_BE_IN_TORCH = frozenset({"native", "unknown", "device", "gil"})


def signature(call: Call) -> Hashable:
    """Equal for calls that can pair."""
    if call.op not in _EQUAL_SIZES or call.shape is None:
        return call.op
    if call.op in _COPIES and (size := bytes_of(call)) is not None:
        return call.op, size
    return call.op, math.prod(call.shape), call.dtype


def can_pair(one: Call, other: Call) -> bool:
    if _misses_gradients(one, other) or _misses_gradients(other, one):
        return False
    if one.shape is None or other.shape is None or None in (one.dtype, other.dtype):
        sized = one.shape is not None and other.shape is not None and one.op in _EQUAL_SIZES
        return one.op == other.op and (not sized or math.prod(one.shape or ()) == math.prod(other.shape or ()))
    return signature(one) == signature(other)


def may_yet_pair(one: RankRecord, other: RankRecord, seq: int) -> bool:
    """Of two ranks' calls with this number, which differ: the backend may pair them all the same."""
    ours, theirs = one.call(seq), other.call(seq)
    if ours is None or theirs is None:
        return False
    if ours.op == theirs.op and bytes_of(ours) is not None and bytes_of(ours) == bytes_of(theirs):
        return True
    finished = min(one.log.completed or 0, other.log.completed or 0, seq - 1)
    for earlier in range(finished, 0, -1):
        our_earlier, their_earlier = one.call(earlier), other.call(earlier)
        if our_earlier is None or their_earlier is None:
            break
        if our_earlier == ours and their_earlier == theirs:
            return True
    return False


def bytes_of(call: Call) -> int | None:
    """The size of its input. A type's name says how many bits it has."""
    bits = re.search(r"\d+", "8" if call.dtype == "bool" else call.dtype or "")
    if call.shape is None or bits is None:
        return None
    return math.prod(call.shape) * int(bits[0]) // 8


def _misses_gradients(ddp: Call, other: Call) -> bool:
    """Without a Flight Recorder the sizes of DDP's buckets are unknown, but only DDP itself can answer them."""
    is_ddp = ddp.shape is None and ddp.op == "all_reduce" and in_backward(ddp.stack)
    return is_ddp and other.shape is not None and bool(other.stack) and not _is_ddps_own(other)


def _is_ddps_own(call: Call) -> bool:
    return in_backward(call.stack) or _shadows(call)


def _shadows(call: Call) -> bool:
    """In `join()`, a rank with no data left answers the others' collectives, one for each bucket."""
    return has(call.stack, "algorithms/join.py") or has(call.stack, "parallel/distributed.py", *_SHADOWS)


def _issues_for_itself(thread: Thread) -> bool:
    stack = thread.stack
    return bool(own_frame(stack)) or (bool(operation_in(stack)) and has(stack[-1:], "threading.py"))


def is_asynchronous(process: Process, group: str) -> bool:
    log = process.history.group(group) if process.history else None
    if log is None or log.backend is None:
        return bool(process.uses_gpu) or process.state == "unknown"
    return log.backend not in SYNCHRONOUS_BACKENDS


class Positions:
    def __init__(self, job: Job, frontier: Frontier) -> None:
        self._job, self._frontier = job, frontier
        self._first_open: dict[str, int] = {}

    def of(self, process: Process, thread: Thread | None, wait: Wait) -> Position | None:
        if process.rank is None:
            return None
        stack = thread.stack if thread else ()
        named = operation_in(stack)
        if named in RENDEZVOUS:
            return Position(Call(named or "", stack=stack))
        if thread and process.uses_gpu and computes_on_the_host(thread):
            return None  # Whatever it has queued, it may yet issue what its peers lack.
        blocked = wait.kind in _MAY_BE_IN_TORCH or (named not in (None, "backward") and wait.kind != "running")
        history = process.history
        if history and (unrecorded := self._frontier.unrecorded(history)):
            if thread is None:
                return Position(unrecorded.call, unrecorded, on_device=True)
            history = None  # It is from an earlier stall: the rank has not answered since.
        if history and (recorded := self._recorded(process, history, thread, blocked)):
            return recorded
        return self._by_stack(process, thread, wait, history, blocked) if thread else None

    def _by_stack(
        self, process: Process, thread: Thread, wait: Wait, history: History | None, blocked: bool
    ) -> Position | None:
        """No history has every wait: not a communicator's set-up, a graph's replay, or a backend that it cannot see."""
        stack = thread.stack
        named: str | None = operation_in(stack)
        position = Position(Call(named or GPU_WAIT, stack=stack), peer=thread.peer, on_device=bool(process.uses_gpu))
        if named not in (None, "backward"):
            spins = process.uses_gpu and not stacks.pickles_for_a_collective(stack)
            return position if blocked or spins else None
        if not blocked:
            return None
        syncs = wait.kind == "device" and thread is process.trainer
        if history and syncs and is_spinning(self._job, process) and not stacks.copies_between_gpus(stack):
            return replace(position, call=Call(GPU_WAIT, stack=stack))
        if history and history.groups and history.completion_known:
            return self._ahead(history) if wait.kind == "native" and thread is process.trainer else None
        if named == "backward" and thread.computes and wait.kind != "device":
            return None
        line = "" if library_part(stack) else self._job.source(own_frame(stack)).text
        if named is None and waits_for_a_handle(line):
            return replace(position, call=Call("wait", stack=stack))
        if history and self._frontier.is_behind(history):
            return None  # Whatever it waits for, it is not the call that it lacks.
        return position if named or syncs else None

    def _ahead(self, history: History) -> Position | None:
        """The probe does not see a wait for a future. It may be for any collective that a member has yet to issue."""
        for log in history.groups:
            views = self._frontier.views(log.name).values() if log.by_probe else ()
            seq = min((view.log.issued or 0 for view in views), default=-1) + 1
            if seq and (call := history.call_at(log, seq)):
                return Position(call, Pending(log.name, call, seq), presumed=True)
        return None

    def _recorded(self, process: Process, history: History, thread: Thread | None, blocked: bool) -> Position | None:
        trains = thread is None or thread is process.trainer
        if thread is None or trains:  # Autograd's threads issue on the trainer's behalf.
            others = {t.ident for t in process.threads if t is not thread and _issues_for_itself(t)} - {None}
            own = [pending for pending in history.pending if pending.thread not in others]
        else:
            own = [pending for pending in history.pending if thread.ident and pending.thread == thread.ident]
        if thread and thread.awaits_transfer:
            own = [pending for pending in own if pending.call.op in TRANSFERS] or own
        if trains and not history.completion_known and (presumed := self._presumed(history, blocked, own)):
            return presumed
        for pending in own:
            # What comes before it in the queue may have finished unnoticed too.
            peer = self._frontier.finished_elsewhere(pending)
            if peer and can_pair(peer.call(pending.seq or 0) or pending.call, pending.call):
                return Position(pending.call, pending, on_device=is_asynchronous(process, pending.group))
        awaited = self._awaited(thread, own) if thread else own
        for pending in own:
            on_device = is_asynchronous(process, pending.group)
            if awaited and not on_device and all(pending.group != other.group for other in awaited):
                continue
            # A receive that was posted ahead of time does not hold back a host that is busy with something else.
            if blocked or (on_device and pending.call.op not in TRANSFERS):
                is_open = not on_device and {other.group for other in awaited} != {pending.group}
                return Position(pending.call, pending, pending.peer, on_device, merely_open=is_open)
        return None

    def _awaited(self, thread: Thread, own: list[Pending]) -> list[Pending]:
        """Of a thread's unfinished operations, those that it may be waiting for. It can have gone on from any."""
        here = own_code(thread.stack)
        if made_here := [pending for pending in own if own_code(pending.call.stack) == here]:
            return made_here
        inside = library_part(thread.stack)
        in_torch = any(package_of(frame.file) == "torch" for frame in inside[:1])
        on_a_handle = not inside and waits_for_a_handle(self._job.source(own_frame(thread.stack)).text)
        return own if in_torch or on_a_handle or thread.awaits_transfer else []

    def _presumed(self, history: History, blocked: bool, own: list[Pending]) -> Position | None:
        """Where completion is unknown: the first operation that cannot have finished, or else the last one issued."""
        logs = [log for log in history.groups if log.completed is None and log.issued]
        for log in logs:
            seq = self._first_that_cannot_finish(log.name)
            if call := history.call_at(log, seq):
                return Position(call, Pending(log.name, call, seq), on_device=True, presumed=True)
        seen_waiting = any(pending.group not in {log.name for log in logs} for pending in own)
        busiest = max(logs, key=lambda log: log.issued or 0, default=None)
        if blocked and busiest and not seen_waiting and self._frontier.is_level:
            call = history.call_at(busiest, busiest.issued or 0)
            if call:
                return Position(call, Pending(busiest.name, call, busiest.issued), on_device=True, presumed=True)
        return None

    def _first_that_cannot_finish(self, group: str) -> int:
        if group not in self._first_open:
            views = self._frontier.views(group).values()
            logs = list({(id(h.calls), log.recent, log.issued): (h, log) for h, log in views}.values())
            last = min((log.issued or 0 for _, log in logs), default=0)
            first = max(((log.issued or 0) - len(log.recent) // 2 + 1 for _, log in logs), default=1)
            first = max(first, last - _MAX_QUEUED)
            if any(_shadows(call) for history, _ in logs for call in history.calls):
                first = last + 1  # The probe counts a backward pass once, so the numbers have drifted apart.
            clashes = (seq for seq in range(first, last + 1) if _clash([h.call_at(log, seq) for h, log in logs]))
            self._first_open[group] = next(clashes, last + 1)
        return self._first_open[group]


def _clash(calls: list[Call | None]) -> bool:
    known = [call for call in calls if call]
    return any(not can_pair(known[0], call) for call in known[1:])
