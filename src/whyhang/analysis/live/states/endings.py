"""How a process has ended: by a failure of its own, or because of another's. Both analyses ask that."""

import signal
from collections.abc import Sequence

from whyhang.analysis.event_log import FailureSignal
from whyhang.knowledge import python_frames, torch_frames
from whyhang.knowledge.errors import is_echo, is_time_out, lost_its_parent, role_of
from whyhang.knowledge.events.errors import DIED
from whyhang.knowledge.events.launchers import EXITED, KILLED
from whyhang.knowledge.events.schedulers import NODE_LOST
from whyhang.knowledge.faults import SENT_BY_LAUNCHERS
from whyhang.knowledge.reasons import held_by_others, reason_of, signal_of
from whyhang.knowledge.stacks import place_of
from whyhang.model import Basis, Error, Event, Evidence, Fact, Job, Process

_ADVICE_FOR_STATUS = {-signal.SIGKILL: "sigkill", -signal.SIGBUS: "sigbus"}
"""The kinds of fact for the signals that have a usual cause of their own."""
_TERMINATED_IN_A_SHELL = 128 + signal.SIGTERM
"""The status that a shell reports, and that handlers exit with, after SIGTERM."""
_TIDYING_S = 10.0
"""A caught error is taken for the reason of an exit that follows within this time."""


def failure(process: Process) -> Error | None:
    """Return the error that a process went down with: what torch had told it of a peer, or else its own."""
    if not process.errors:
        return None
    caught = [error for error in process.errors if _exited_because_of(process, error)]
    own = process.fatal_error or max(caught, key=first_seen, default=None)
    if own is None and not process.status:
        return None
    told = min((error for error in process.errors if is_news_of_a_peer(process, error)), key=first_seen, default=None)
    if told is None:
        return own
    if own is None or told.chained or first_seen(told) <= first_seen(own):
        return told
    return own


def _exited_because_of(process: Process, error: Error) -> bool:
    """Whether the process caught the error, tidied up and exited with a status."""
    if process.exit is None or (process.status or 0) <= 0:
        return False
    if error.during == "leaving":
        return True
    no_step_followed = (error.step or 0) >= (process.step or 0)
    exited_soon = (process.exit.time or 0) - (error.time or 0) < _TIDYING_S
    return no_step_followed and exited_soon and error.count == 1 and error.thread == python_frames.MAIN_THREAD_NAME


def is_news_of_a_peer(process: Process, error: Error) -> bool:
    """Whether an error told a rank that a peer had failed, and neither a step nor a new group has followed it.

    A time-out can be got over, unlike the loss of a peer, so it counts only if the rank went on to fail.
    """
    joined_at = process.rendezvous.joined_at if process.rendezvous else None
    a_step_followed = (error.step or 0) < (process.step or 0)
    a_group_followed = (error.time or 0) < (joined_at or 0)
    if process.rank is None or a_step_followed or a_group_followed:
        return False
    if role_of(error) in ("peer", "network"):
        return True
    return is_echo(error) and bool(error.chained or error.during)


def first_seen(error: Error) -> float:
    """Return the time at which an error was first raised, or 0 if that is not known."""
    return error.since or error.time or 0


def on_its_way_out(job: Job, error: Error) -> bool:
    """Whether an error is held up in a `finally`, or at the end of a `with`: no handler has caught it."""
    source = job.source(error.caught_at)
    return bool(error.during and source.text) and all(block.kind != "except" for block in source.blocks)


def died_waiting(process: Process) -> bool:
    """Whether a process went down with a time-out."""
    return is_time_out(failure(process))


def is_victim(process: Process) -> bool:
    """Whether a process ended only because another rank had, or because its launcher told it to."""
    if error := failure(process):
        return is_echo(error) or (process.rank is None and lost_its_parent(error))
    return process.status in SENT_BY_LAUNCHERS or process.status == _TERMINATED_IN_A_SHELL


def timed_out(evidence: Evidence) -> bool:
    """Whether the job died of a collective's own time-out."""
    if evidence.stall and evidence.stall.timed_out:
        return True
    return any(_has_timed_out(process) for process in evidence.processes)


def is_left_hanging(job: Job) -> bool:
    """Whether a time-out has broken the launch that still runs. One that a job has got past says nothing of it now."""
    ranks = job.ranks.values()
    broken = [process for process in ranks if _has_timed_out(process) and not process.replaceable]
    survivors = [process for process in ranks if process.state != "exited" and not process.fatal_error]
    # A later launch takes over the rank numbers of an earlier one, unless it is smaller.
    return bool({process.world_size for process in broken} & {process.world_size for process in survivors})


def _has_timed_out(process: Process) -> bool:
    return died_waiting(process) or any(pending.timed_out for pending in process.pending)


def lost_a_peer(evidence: Evidence) -> bool:
    """Whether the ranks that have died here all did so because of someone else."""
    ranks = (process for process in evidence.processes if process.rank is not None)
    dead = [process for process in ranks if process.fatal_error or process.status]
    return any(failure(process) for process in dead) and all(is_victim(process) for process in dead)


def advice(error: Error) -> Fact:
    """Return the fact that says what to do about an error."""
    if memory := held_by_others(error.message):
        return Fact("gpu_shared", number=memory.others_gib, total=memory.total_gib)
    return Fact(reason_of(error))


def raised(error: Error, ranks: Sequence[int], events: Sequence[Event] = ()) -> FailureSignal:
    """Return the signal of ranks that died of an error which is no echo. `events` are a log's lines about it."""
    signal_type = signal_of(error)
    summary = Fact("raised", ranks, error=error, stack=error.stack, events=events)
    # In these two cases, the rank that raised may only be the one that noticed another's mistake.
    if signal_type.cause == "collective_mismatch":
        return FailureSignal(signal_type, (summary, advice(error)))
    if torch_frames.receives_an_object(error.stack):
        return FailureSignal(DIED, (summary, Fact("received_object")), basis="inferred")
    return FailureSignal(
        signal_type,
        facts=(summary, advice(error)),
        points_at=ranks,
        basis=_basis_of(events),
        at=place_of(error.stack),
    )


def ended(status: int | None, ranks: Sequence[int], events: Sequence[Event] = ()) -> FailureSignal:
    """Return the signal of ranks that ended without an error. `events` are a log's lines about it."""
    summary = Fact("ended", ranks, number=status, events=events)
    if status is None or status >= 0:
        return FailureSignal(EXITED, (summary, Fact(EXITED.name)), ranks, basis=_basis_of(events))
    facts = (summary._replace(total=status), Fact(_ADVICE_FOR_STATUS.get(status, KILLED.name)))
    return FailureSignal(KILLED, facts, ranks, basis=_basis_of(events))


def _basis_of(events: Sequence[Event]) -> Basis:
    return "reported" if events else "observed"


def death_of(process: Process, ranks: Sequence[int]) -> FailureSignal:
    """Return the signal of how a process ended, which points at `ranks`."""
    if error := failure(process):
        return raised(error, ranks)
    return ended(process.status, ranks)


def node_lost(job: Job) -> FailureSignal:
    """Return the signal of the nodes that no longer answer, which points at their ranks."""
    ranks = sorted(rank for rank, process in job.ranks.items() if process.host in job.silent_hosts)
    hosts = sorted(str(host) for host in job.silent_hosts)
    return FailureSignal(NODE_LOST, [Fact(NODE_LOST.name, ranks, names=hosts)], ranks, basis="observed")
