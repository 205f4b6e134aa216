"""Ranks that disagree on a collective: who left the common pattern, and where."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Literal

from whyhang.analysis.live.causes.alignment import Divergence, Side, first_divergence, site
from whyhang.analysis.live.causes.branches import (
    Guard,
    break_before,
    guards_of,
    later_break,
    loop_left,
    may_have_jumped,
    own_part,
    try_around,
)
from whyhang.analysis.live.causes.candidates import MAX_GROUPS, Candidate, blameless, is_unplaced, waiting
from whyhang.analysis.live.causes.habits import HABIT, is_one_turn_too_many
from whyhang.analysis.live.causes.own_gpu import explain_blocked_hosts
from whyhang.analysis.live.causes.races import explain_race
from whyhang.analysis.live.graph import Operation, RootCause
from whyhang.analysis.live.states import JobView
from whyhang.knowledge.frameworks import framework_call
from whyhang.knowledge.stacks import (
    has,
    in_backward,
    in_trainer_log_save_eval,
    own_code,
    own_frame,
    place_of,
    stack_of,
    with_origin,
)
from whyhang.model import Basis, Cause, CollectiveId, Fact, Frame, Stack, Thread
from whyhang.model.states import GPU_WAIT

_NAMES_A_GROUP = re.compile(r"[(,]\s*group\s*=")


@dataclasses.dataclass
class _Reading:
    how: Literal["skipped", "added", "ran_out", "more_turns", "size", "differs"]
    culprit: Side | None
    extra: Side
    """The side whose call the other lacks."""
    lacking: Side
    at: Frame | None = None
    guard: Guard | None = None
    candidates: Sequence[Guard] = ()


def explain_mismatch(job: JobView, root_cause: RootCause, operations: Sequence[Operation]) -> Candidate:
    numbered = [op for op in operations if op.rivals][:1] or [op for op in operations if op.seq is not None]
    blocked = min(numbered, key=lambda op: op.seq or 0, default=None)
    if blocked and any(op.op in ("wait", GPU_WAIT) for op in operations) and not blocked.rivals:
        return _explain_unrecorded(job, root_cause, blocked, operations)
    if blocked and (race := explain_race(job, root_cause, blocked)):
        return race
    divergence = first_divergence(job, blocked.group or "", blocked.seq or 0) if blocked else None
    divergence = divergence or _divergence_by_waits(job, operations, blocked)
    reading = _read(job, divergence.sides[0], divergence.sides[1])
    if any(is_unplaced(waiter) for operation in operations for waiter in operation.waiters):
        reading = _without_lines(divergence.sides[0], divergence.sides[1])
    if not blocked and reading.how != "ran_out" and any(side.call.op == GPU_WAIT for side in divergence.sides):
        return _explain_hosts_apart(job, root_cause, divergence.sides)
    if not blocked and _stacks_cannot_tell(job, divergence.sides, bool(reading.guard and reading.guard.about_rank)):
        return blameless(root_cause, "collective_mismatch", "waiting_apart")
    suspects = reading.culprit.ranks if reading.culprit else []
    if reading.culprit is divergence.sides[1]:
        suspects = [rank for side in divergence.sides[1:] for rank in side.ranks]
    stuck = next((w for op in operations for w in op.waiters if w.rank in suspects), operations[0].waiters[0])
    silent = (blocked.seq or 0) - (divergence.seq or 0) if blocked and divergence.seq else 0
    group, guard = blocked.group or "" if blocked else "", reading.guard
    facts = [_summary(reading, silent)]
    framework = framework_call(_stack(job, reading.extra), reading.how)
    if reading.how != "size" or not (framework and framework.doing):  # Else the sizes are not the user's to choose.
        facts.append(_remedy(reading))
    if reading.how == "ran_out" and not (guard and guard.block.breaks):
        facts += later_break(job, _stack(job, reading.extra), reading.at)
    facts.append(Fact("framework", stack=_stack(job, reading.extra), names=[reading.how]))
    if silent:
        parted = Fact("parted", group=group, number=divergence.seq)
        facts += [
            parted._replace(ranks=s.ranks, call=s.call, stack=s.call.stack) for s in divergence.sides[:MAX_GROUPS]
        ]
        facts.append(Fact("paired_wrongly", number=silent))
    facts += [*waiting(root_cause.waiters), *[Fact("history_wrapped")] * divergence.wrapped]
    cause: Cause = "uneven_work" if reading.how == "ran_out" else "collective_mismatch"
    stuck_at, basis = place_of(stuck.stack or stack_of(stuck)), _basis(operations, divergence, reading)
    parted_at = CollectiveId(group, divergence.seq) if blocked and divergence.seq else None
    return Candidate(cause, facts, suspects, reading.at, stuck_at, basis, (), guard.block if guard else None, parted_at)


def _explain_unrecorded(
    job: JobView, root_cause: RootCause, missed: Operation, operations: Sequence[Operation]
) -> Candidate:
    """Some members wait in something that left no record, and have not issued the collective `missed`."""
    unrecorded = [operation for operation in operations if operation.group is None]
    if candidate := explain_blocked_hosts(job, root_cause, missed, unrecorded):
        return candidate
    # What left no record may be a collective too, and the right one.
    in_syncs = any(operation.op == GPU_WAIT for operation in unrecorded)
    return blameless(root_cause, "collective_mismatch", "hosts_apart" if in_syncs else "waiting_apart")


def _explain_hosts_apart(job: JobView, root_cause: RootCause, sides: Sequence[Side]) -> Candidate:
    """Some hosts wait for their GPUs. That is no collective, so nobody has skipped or added it.

    A lone dissenter is a lead, unless a test of the rank has put it there, as when only rank 0 logs the loss.
    """
    candidate = blameless(root_cause, "collective_mismatch", "hosts_apart")
    many, few = sides[:2]
    if len(sides) > 2 or len(few.ranks) > 1 or len(many.ranks) == 1:
        return candidate
    if any(guard.about_rank for guard in (*_guards(job, few, many), *_guards(job, many, few))):
        return candidate
    facts = [Fact("hosts_apart", few.ranks), *candidate.facts[1:]]
    return candidate._replace(facts=facts, suspects=few.ranks, stuck_at=place_of(few.call.stack))


def _stacks_cannot_tell(job: JobView, sides: Sequence[Side], by_rank: bool) -> bool:
    """Stacks alone show a culprit only as the odd one of two sides. `by_rank`: a test of the rank parts them."""
    if len(sides) > 2 or any(side.call.op == "wait" for side in sides):
        return True  # It may be a receive, whose sender is the one at fault.
    many, few = (bool(_NAMES_A_GROUP.search(job.source(own_frame(side.call.stack)).text)) for side in sides)
    may_be_a_victim = few and not many and job.world_size > 2
    return not by_rank and (may_be_a_victim or len(sides[0].ranks) == len(sides[1].ranks) > 1)


def _divergence_by_waits(job: JobView, operations: Sequence[Operation], blocked: Operation | None) -> Divergence:
    sides = [Side(op.ranks, op.position.call) for op in sorted(operations, key=lambda op: -len(op.waiters))]
    if blocked and blocked.rivals and len(sides) == 1:  # They have run on, and wait somewhere else.
        theirs = job.frontier.views(blocked.group or "")[blocked.rivals[0]].call(blocked.seq or 0)
        sides = sorted([*sides, Side(blocked.rivals, theirs or sides[0].call)], key=lambda side: -len(side.ranks))
    return Divergence(sides, blocked.seq if blocked else None)


def _basis(operations: Sequence[Operation], divergence: Divergence, reading: _Reading) -> Basis:
    lone = len(divergence.sides) == 2 and (len(divergence.sides[1].ranks) == 1 or reading.guard is not None)
    on_hosts = not any(operation.position.on_device for operation in operations)
    return "observed" if any(operation.rivals for operation in operations) or (lone and on_hosts) else "inferred"


def _stack(job: JobView, side: Side) -> Stack:
    """Autograd's threads record no frames, so the host's stand in. A library's thread has its origin's."""
    process, stack = job.ranks.get(side.ranks[0]), side.call.stack
    if process is None or process.trainer is None or own_frame(stack):
        return stack
    if side.call.in_backward or not has(stack[-1:], "threading.py"):
        return process.trainer.stack
    issuers = {pending.thread for pending in process.pending if pending.call.stack == stack}
    return with_origin(stack, next((thread for thread in process.threads if thread.ident in issuers), None))


def _read(job: JobView, many: Side, few: Side) -> _Reading:
    minority = few if len(few.ranks) < len(many.ranks) else None
    stacks = {many: _stack(job, many), few: _stack(job, few)}
    other = {many: few, few: many}
    habit = _habits(many, few)
    unusual = next((s for s in other if habit[s] == 0 and habit[other[s]] >= HABIT), None)
    if site(many.call) == site(few.call) and not many.surplus + few.surplus:
        usual = [call for call in many.before if site(call) == site(many.call)][-1:]
        changed = [side for side in other if usual and side.call != usual[0]]
        culprit = minority or (changed[0] if len(changed) == 1 else None)
        return _Reading("size", culprit, culprit or few, other[culprit or few], own_frame(stacks[few]))
    candidates = {side: _guards(job, side, other[side]) for side in other}
    guards = {side: next(iter(found), None) for side, found in candidates.items()}
    extra = next((side for side in other if side.surplus), None)
    if extra and extra is unusual and not guards[extra] and guards[other[extra]] and _made_before(extra):
        extra = other[extra]  # A usual call that comes early is no addition: the guarded one was left out.
    if extra is None and (ran_out := _ran_out(job, many, few, stacks, guards)):
        return ran_out
    extra = extra or _who_has_the_extra_call(many, few, guards, unusual)
    if extra and other[extra] is unusual and not guards[extra] and _has_yet_to_come(job, other[extra], extra):
        extra = None
    if extra is None:
        culprit = minority or unusual
        side = culprit or few
        return _Reading("differs", culprit, side, other[side], _fork(stacks[side], stacks[other[side]]), guards[side])
    guard, lacking = guards[extra], other[extra]
    if unusual is lacking:
        culprit = lacking
    else:
        culprit = minority or unusual or (extra if guard and guard.about_rank else None)
        if culprit is None and guard and guard.jumps and habit[extra] >= HABIT:
            culprit = lacking
        elif culprit is None and habit[many] != habit[few]:
            culprit = min(other, key=habit.__getitem__)
    at = guard.frame if guard else _fork(stacks[extra], stacks[lacking])
    if leaving := break_before(job, stacks[extra], stacks[lacking]) if culprit is lacking else None:
        is_taken = leaving in candidates[extra] and loop_left(job, stacks[extra], stacks[lacking], None)
        at = Frame(leaving.frame.file, leaving.block.line, leaving.frame.function) if is_taken else at
    return _Reading("added" if culprit is extra else "skipped", culprit, extra, lacking, at, guard, candidates[extra])


def _without_lines(many: Side, few: Side) -> _Reading:
    """The hosts' lines say nothing of these calls, not even whether they are one call or two."""
    minority = few if len(few.ranks) < len(many.ranks) else None
    return _Reading("differs", minority, few, many)


def _guards(job: JobView, side: Side, other: Side) -> list[Guard]:
    """A call inside a branch shows that it was taken. Of a jump, that has to be seen in the other side."""
    stack, last = _stack(job, other), other.before[-1].stack if other.before else ()
    trainers = [job.ranks[one.ranks[0]].trainer if one.ranks[0] in job.ranks else None for one in (other, side)]
    calls = (own_code(stack), own_code(_stack(job, side)))
    threads = [t for t, call in zip(trainers, calls, strict=True) if t and own_code(t.stack) == call]
    # A call that they have never shared, in the turn that the other side has left behind, was not made there.
    by_settings = not _made_before(side) and (bool(side.surplus) or _is_a_turn_behind(threads))
    found = guards_of(job, _stack(job, side), stack, by_settings)
    return [g for g in found if not g.jumps or may_have_jumped(job, g, stack, last, threads if threads[1:] else ())]


def _is_a_turn_behind(threads: Sequence[Thread]) -> bool:
    """Whether the second of two threads is in an earlier turn than the first, of a loop that both are in."""
    if len(threads) < 2:
        return False
    ahead = dict(threads[0].iterations)
    return any(iteration < ahead.get(loop, iteration) for loop, iteration in threads[1].iterations)


def _has_yet_to_come(job: JobView, side: Side, other: Side) -> bool:
    """It is at an earlier line of the same turn of their loop, so it has not skipped the other's call."""
    trainers = (job.ranks[one.ranks[0]].trainer if one.ranks[0] in job.ranks else None for one in (side, other))
    mine, theirs = (dict(trainer.iterations) if trainer else {} for trainer in trainers)
    for frame, beside in own_part(_stack(job, side), _stack(job, other))[:1]:
        loops = [Frame(frame.file, b.line, frame.function) for b in job.source(frame).blocks if b.kind == "loop"]
        same_turn = bool(loops) and all(loop in mine and mine[loop] == theirs.get(loop) for loop in loops)
        return same_turn and beside is not None and frame.line < beside.line
    return False


def _habits(one: Side, two: Side) -> dict[Side, int]:
    """How often each side's call had followed the previous call, in the history that they share."""
    before = [site(call) for call in one.before]
    followers = collections.Counter(now for last, now in itertools.pairwise(before) if last == before[-1])
    return {side: followers[site(side.call)] for side in (one, two)}


def _made_before(side: Side) -> bool:
    return site(side.call) in map(site, side.before)


def _fork(stack: Stack, other: Stack) -> Frame | None:
    """Where `stack` leaves `other`. A call with no frames of the user's, such as DDP's, shows no parting."""
    part = own_part(stack, other) if own_code(other) else []
    return part[0][0] if part else own_frame(stack)


def _who_has_the_extra_call(
    many: Side, few: Side, guards: dict[Side, Guard | None], unusual: Side | None
) -> Side | None:
    by_rank = [side for side, guard in guards.items() if guard and guard.about_rank]
    guarded = [side for side, guard in guards.items() if guard]
    if len(by_rank) == 1:
        return by_rank[0]
    if unusual:
        # A call that it has made before came early, so it skipped the other side's. A new one is an addition.
        if _made_before(unusual) and guarded != [unusual]:
            return many if unusual is few else few
        if unusual in guarded or not guarded:
            return unusual
    return guarded[0] if len(guarded) == 1 else None


def _ran_out(
    job: JobView, many: Side, few: Side, stacks: dict[Side, Stack], guards: dict[Side, Guard | None]
) -> _Reading | None:
    for inside, past in ((many, few), (few, many)):
        previous = inside.before[-1].stack if inside.before and own_frame(inside.before[-1].stack) else None
        loop = loop_left(job, stacks[inside], stacks[past], previous)
        batches = [job.ranks[side.ranks[0]].batches for side in (inside, past)]
        fewer = batches[0] is not None and batches[1] is not None and batches[1] < batches[0]
        if loop is None and not _is_still_in_its_epoch(job, inside, past):
            continue
        guard = guards[inside]
        is_led_away = (theirs := guards[past]) and (theirs.about_rank or not (fewer and loop))
        if is_led_away or (guard and guard.about_rank) or (loop is None and (own_part(*stacks.values()) or not fewer)):
            continue
        if loop and is_one_turn_too_many(job, inside.before, loop):
            return _Reading("more_turns", inside, inside, past, loop)
        known = bool(inside.before) or len(past.ranks) <= len(inside.ranks)
        guard = break_before(job, stacks[inside], stacks[past]) or guard or try_around(job, stacks[inside], loop)
        if guard and not fewer and not guard.block.breaks:
            return _Reading("skipped", past if known else inside, inside, past, guard.frame, guard)
        at = Frame(guard.frame.file, guard.block.line, guard.frame.function) if guard and guard.block.breaks else None
        return _Reading("ran_out", past if known else inside, inside, past, loop if fewer else at or loop, guard)
    return None


def _is_still_in_its_epoch(job: JobView, inside: Side, past: Side) -> bool:
    """In a framework's loop, a side may have had more batches because it evaluates, or has begun the next epoch."""
    passes, habit = [job.ranks[side.ranks[0]].passes or 0 for side in (inside, past)], _habits(inside, past)
    return passes[0] <= passes[1] and habit[inside] >= habit[past] and not in_trainer_log_save_eval(past.call.stack)


def _summary(reading: _Reading, silent: int) -> Fact:
    extra, lacking = reading.extra, reading.lacking
    is_open = reading.culprit is None and reading.how in ("added", "skipped")
    fact = Fact("differs" if is_open else reading.how, extra.ranks, lacking.ranks)
    return fact._replace(call=extra.call, other_call=lacking.call, number=silent or None)


def _remedy(reading: _Reading) -> Fact:
    guard = reading.guard
    if reading.how == "size":
        return Fact("same_size")
    if reading.how == "more_turns":
        return Fact("same_turns")
    if reading.how == "ran_out":
        return Fact("leave_together", block=guard.block) if guard and guard.block.breaks else Fact("same_batches")
    jumps = sorted(other.block.line for other in reading.candidates if other.jumps)
    if guard and guard.jumps and not guard.about_rank and len(jumps) > 1:
        return Fact("some_branch_jumps", names=list(map(str, jumps)))
    if guard:
        jump = "handler_jumps" if guard.block.kind in ("try", "except") else "branch_jumps"
        return Fact(jump if guard.jumps else "branch_encloses", block=guard.block)
    skips_backward = in_backward(reading.extra.call.stack) and reading.how == "skipped" and reading.culprit
    return Fact("every_backward" if skips_backward else "same_calls")
