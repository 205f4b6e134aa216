"""The rules for mismatches in which some or all of the waits left no record. Each returns None where it does not apply.

`rules.py` has their order, and a rule may count on those above it there having stayed silent.
"""

from whyhang.analysis.live.causes.alignment import Side
from whyhang.analysis.live.causes.candidates import Candidate, blameless
from whyhang.analysis.live.causes.mismatch import Mismatch, UnrecordedMismatch
from whyhang.analysis.live.causes.own_gpu import explain_blocked_hosts
from whyhang.analysis.live.graph import Operation
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.stacks import own_frame, place_of
from whyhang.knowledge.syntax import names_a_group
from whyhang.model import Fact
from whyhang.model.states import GPU_WAIT, HANDLE_WAIT


def blocked_on_own_gpu(mismatch: Mismatch) -> Candidate | None:
    """Accuse a minority of hosts that wait for their own GPUs, and have not issued the others' collective."""
    missed = _missed_for_an_unknown_wait(mismatch)
    if missed is None:
        return None
    return explain_blocked_hosts(mismatch.job, mismatch.root_cause, missed=missed, syncs=_unrecorded(mismatch))


def unknown_wait(mismatch: Mismatch) -> Candidate | None:
    """Accuse nobody, where the members that lack a collective wait for something that left no record."""
    if _missed_for_an_unknown_wait(mismatch) is None:
        return None
    waits_for_gpu = any(operation.op == GPU_WAIT for operation in _unrecorded(mismatch))
    return blameless(mismatch.root_cause, "collective_mismatch", "hosts_apart" if waits_for_gpu else "waiting_apart")


def _missed_for_an_unknown_wait(mismatch: Mismatch) -> Operation | None:
    """Return the collective that some members have not issued, because they wait on a handle or for their GPUs."""
    blocked = mismatch.blocked
    if blocked is None or blocked.rivals:
        return None
    has_unknown_wait = any(operation.op in (HANDLE_WAIT, GPU_WAIT) for operation in mismatch.operations)
    return blocked if has_unknown_wait else None


def _unrecorded(mismatch: Mismatch) -> list[Operation]:
    return [operation for operation in mismatch.operations if operation.group is None]


def hosts_wait_for_gpus(unrecorded: UnrecordedMismatch) -> Candidate | None:
    """Accuse at most a lone host, where some hosts wait for their GPUs.

    A test of the rank may have put that host there, as when only rank 0 logs the loss. Then it is not accused.
    """
    mismatch = unrecorded.mismatch
    all_sides = mismatch.divergence.sides
    if unrecorded.difference.how == "ran_out" or not any(side.call.op == GPU_WAIT for side in all_sides):
        return None
    candidate = blameless(mismatch.root_cause, "collective_mismatch", "hosts_apart")
    sides = mismatch.two_sides
    is_alone = len(all_sides) == 2 and len(sides.few.ranks) == 1 and len(sides.many.ranks) > 1
    if not is_alone:
        return candidate
    if any(guard.about_rank for guards in sides.possible_guards.values() for guard in guards):
        return candidate
    return candidate._replace(
        facts=[Fact("hosts_apart", sides.few.ranks), *candidate.facts[1:]],
        suspects=sides.few.ranks,
        stuck_at=place_of(sides.few.call.stack),
    )


def stacks_cannot_tell(unrecorded: UnrecordedMismatch) -> Candidate | None:
    """Accuse nobody, unless the stacks show two sides of which one is clearly the exception."""
    if _is_clear_from_stacks(unrecorded):
        return None
    return blameless(unrecorded.mismatch.root_cause, "collective_mismatch", "waiting_apart")


def _is_clear_from_stacks(unrecorded: UnrecordedMismatch) -> bool:
    job = unrecorded.mismatch.job
    sides = unrecorded.mismatch.divergence.sides
    if len(sides) > 2:
        return False
    if any(side.call.op == HANDLE_WAIT for side in sides):
        return False  # It may be a receive, whose sender is the one at fault.
    guard = unrecorded.difference.guard
    if guard and guard.about_rank:
        return True
    many, few = sides
    if _names_a_group(job, few) and not _names_a_group(job, many) and job.world_size > 2:
        return False  # The few may be waiting in a subgroup, for one of the many that skipped it.
    return len(many.ranks) != len(few.ranks) or len(few.ranks) <= 1


def _names_a_group(job: JobView, side: Side) -> bool:
    return names_a_group(job.source(own_frame(side.call.stack)).text)
