"""Ranks that disagree on a collective: who left the common pattern, and where."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

from whyhang.analysis.alignment import Parting, Side, first_parting, site
from whyhang.analysis.causes import words
from whyhang.analysis.causes.apart import stacks_cannot_tell, waiting_apart
from whyhang.analysis.causes.branches import (
    Guard,
    advice_on_breaks,
    break_before,
    guard_of,
    loop_left,
    own_part,
    try_around,
)
from whyhang.analysis.causes.remedies import framework_advice, is_an_errand
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job, trainer_of
from whyhang.analysis.nodes import Operation
from whyhang.analysis.positions import GPU_WAIT
from whyhang.analysis.stacks import in_backward, own_frame
from whyhang.model.code import Frame, Stack
from whyhang.model.diagnosis import Confidence, Divergence, Finding
from whyhang.model.ranks import name_ranks

_HABIT = 3
"""A call that has followed another this often is a rank's pattern."""


@dataclasses.dataclass
class _Reading:
    how: Literal["skipped", "added", "ran_out", "size", "differs"]
    culprit: Side | None
    extra: Side
    """The side whose call the other lacks."""
    lacking: Side
    at: Frame | None = None
    guard: Guard | None = None


def explain_mismatch(job: Job, bottom: Bottom, operations: Sequence[Operation]) -> Finding:
    numbered = [op for op in operations if op.rivals][:1] or [op for op in operations if op.seq is not None]
    blocked = min(numbered, key=lambda op: op.seq or 0, default=None)
    if blocked and any(op.op in ("wait", GPU_WAIT) for op in operations) and not blocked.rivals:
        return waiting_apart(job, bottom)  # A collective that left no record may be the right one.
    parting = first_parting(job, blocked.group or "", blocked.seq or 0) if blocked else None
    parting = parting or _parting_by_waits(job, operations, blocked)
    reading = _read(job, parting.sides[0], parting.sides[1])
    if not blocked and stacks_cannot_tell(job, parting.sides, bool(reading.guard and reading.guard.about_rank)):
        return waiting_apart(job, bottom)
    culprits = reading.culprit.ranks if reading.culprit else []
    if reading.culprit is parting.sides[1]:
        culprits = [rank for side in parting.sides[1:] for rank in side.ranks]
    stuck = next((w for op in operations for w in op.waiters if w.rank in culprits), operations[0].waiters[0])
    evidence = words.describe_waiters(job, bottom.waiters)
    steps = [_remedy(reading), *framework_advice(reading.extra.call.stack, reading.how)]
    if reading.how == "ran_out" and not (reading.guard and reading.guard.block.breaks):
        steps[1:1] = advice_on_breaks(job, _stack(job, reading.extra), reading.at)
    silent = (blocked.seq or 0) - (parting.seq or 0) if blocked and parting.seq else 0
    if silent:
        evidence[:0] = _describe_parting(job, parting, blocked.group or "" if blocked else "")
        steps.append(f"The last {silent} collectives paired wrongly, so results since then are wrong: discard them.")
    if parting.wrapped:
        evidence.append("The ranks were out of step where the history begins: raise TORCH_FR_BUFFER_SIZE to see when.")
    guard = reading.guard
    return Finding(
        "uneven_work" if reading.how == "ran_out" else "collective_mismatch",
        _confidence(bottom, operations, parting, reading),
        _summary(reading, silent),
        tuple(sorted(culprits)),
        words.waiting_ranks(bottom.waiters, culprits),
        reading.at,
        words.place_of(stuck.stack or words.stack_of(stuck)),
        tuple(evidence),
        tuple(steps),
        words.excerpt(job, reading.at, *([(guard.block.line, guard.block.text)] if guard else [])),
        Divergence(blocked.group or "", parting.seq) if blocked and parting.seq else None,
    )


def _parting_by_waits(job: Job, operations: Sequence[Operation], blocked: Operation | None) -> Parting:
    sides = [Side(op.ranks, op.position.call) for op in sorted(operations, key=lambda op: -len(op.waiters))]
    if blocked and blocked.rivals and len(sides) == 1:  # They have run on, and wait somewhere else.
        theirs = job.frontier.views(blocked.group or "")[blocked.rivals[0]].call(blocked.seq or 0)
        sides = sorted([*sides, Side(blocked.rivals, theirs or sides[0].call)], key=lambda side: -len(side.ranks))
    return Parting(sides, blocked.seq if blocked else None)


def _confidence(bottom: Bottom, operations: Sequence[Operation], parting: Parting, reading: _Reading) -> Confidence:
    if any(operation.rivals for operation in operations):
        return "proven" if bottom.proven else "likely"
    lone = len(parting.sides) == 2 and (len(parting.sides[1].ranks) == 1 or reading.guard is not None)
    return "likely" if lone and not any(operation.position.on_device for operation in operations) else "possible"


def _stack(job: Job, side: Side) -> Stack:
    """Autograd's threads record no frames, so the host's stand in."""
    thread = trainer_of(job.ranks[side.ranks[0]]) if side.ranks[0] in job.ranks else None
    return side.call.stack if own_frame(side.call.stack) or thread is None else thread.stack


def _read(job: Job, many: Side, few: Side) -> _Reading:
    minority = few if len(few.ranks) < len(many.ranks) else None
    stacks = {many: _stack(job, many), few: _stack(job, few)}
    other = {many: few, few: many}
    habit = _habits(many, few)
    unusual = next((s for s in other if habit[s] == 0 and habit[other[s]] >= _HABIT), None)
    if site(many.call) == site(few.call) and not many.surplus + few.surplus:
        usual = [call for call in many.before if site(call) == site(many.call)][-1:]
        changed = [side for side in other if usual and side.call != usual[0]]
        culprit = minority or (changed[0] if len(changed) == 1 else None)
        return _Reading("size", culprit, culprit or few, other[culprit or few], own_frame(stacks[few]))
    guards = {side: guard_of(job, stacks[side], stacks[other[side]]) for side in other}
    extra = next((side for side in other if side.surplus), None)
    if extra and extra is unusual and not guards[extra] and guards[other[extra]] and _made_before(extra):
        extra = other[extra]  # A usual call that comes early is no addition: the guarded one was left out.
    if extra is None and (ran_out := _ran_out(job, many, few, stacks, guards)):
        return ran_out
    extra = extra or _who_has_the_extra_call(many, few, guards, unusual)
    if extra is None:
        culprit = minority or unusual
        side = culprit or few
        return _Reading("differs", culprit, side, other[side], _fork(stacks[side], stacks[other[side]]), guards[side])
    guard, lacking = guards[extra], other[extra]
    if unusual is lacking:
        culprit = lacking
    else:
        culprit = minority or unusual or (extra if guard and guard.about_rank else None)
        if culprit is None and habit[many] != habit[few]:
            culprit = min(other, key=habit.__getitem__)
    at = guard.frame if guard else _fork(stacks[extra], stacks[lacking])
    return _Reading("added" if culprit is extra else "skipped", culprit, extra, lacking, at, guard)


def _habits(one: Side, two: Side) -> dict[Side, int]:
    """How often each side's call had followed the previous call, in the history that they share."""
    before = [site(call) for call in one.before]
    followers = collections.Counter(now for last, now in itertools.pairwise(before) if last == before[-1])
    return {side: followers[site(side.call)] for side in (one, two)}


def _made_before(side: Side) -> bool:
    return site(side.call) in map(site, side.before)


def _fork(stack: Stack, other: Stack) -> Frame | None:
    part = own_part(stack, other)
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
    job: Job, many: Side, few: Side, stacks: dict[Side, Stack], guards: dict[Side, Guard | None]
) -> _Reading | None:
    for inside, past in ((many, few), (few, many)):
        previous = inside.before[-1].stack if inside.before and own_frame(inside.before[-1].stack) else None
        loop = loop_left(job, stacks[inside], stacks[past], previous)
        batches = [job.ranks[side.ranks[0]].batches for side in (inside, past)]
        fewer = batches[0] is not None and batches[1] is not None and batches[1] < batches[0]
        if loop is None and not _is_still_in_its_epoch(job, inside, past):
            continue
        guard = guards[inside]
        if guards[past] or (guard and guard.about_rank) or (loop is None and (own_part(*stacks.values()) or not fewer)):
            continue
        known = bool(inside.before) or len(past.ranks) <= len(inside.ranks)
        guard = break_before(job, stacks[inside], stacks[past]) or guard or try_around(job, stacks[inside], loop)
        if guard and not fewer and not guard.block.breaks:
            return _Reading("skipped", past if known else inside, inside, past, guard.frame, guard)
        at = Frame(guard.frame.file, guard.block.line, guard.frame.function) if guard and guard.block.breaks else None
        return _Reading("ran_out", past if known else inside, inside, past, loop if fewer else at or loop, guard)
    return None


def _is_still_in_its_epoch(job: Job, inside: Side, past: Side) -> bool:
    """In a framework's loop, a side may have had more batches because it evaluates, or has begun the next epoch."""
    passes, habit = [job.ranks[side.ranks[0]].passes or 0 for side in (inside, past)], _habits(inside, past)
    return passes[0] <= passes[1] and habit[inside] >= habit[past] and not is_an_errand(past.call.stack)


def _summary(reading: _Reading, silent: int) -> str:
    extra, lacking = reading.extra, reading.lacking
    call, theirs = words.a(extra.call.op), words.a(lacking.call.op)
    makers, others = name_ranks(extra.ranks), name_ranks(lacking.ranks)
    if reading.how == "size":
        sizes = (words.describe_call(side.call) for side in (extra, lacking))
        return f"{words.sentence(makers)} called {next(sizes)}, where {others} called {next(sizes)}."
    if reading.how == "ran_out":
        waiting = words.verb(extra.ranks, "is", "are")
        return f"{words.sentence(others)} ran out of work and went on to {theirs}, while {waiting} still in the loop."
    if reading.culprit is None or reading.how == "differs":
        return f"{words.sentence(makers)} called {call}, where {others} called {theirs}."
    if reading.how == "added":
        return f"{words.sentence(makers)} called {call} that {others} did not."
    if silent:
        return (
            f"{words.sentence(others)} skipped {call} that {makers} made, {silent} collectives before the job blocked."
        )
    return f"{words.sentence(others)} skipped {call} that {words.verb(extra.ranks, 'is', 'are')} waiting in."


def _describe_parting(job: Job, parting: Parting, group: str) -> list[str]:
    return [
        f"At collective {parting.seq} of {words.name_group(job, group)}, {name_ranks(side.ranks)} called "
        f"{words.describe_call(side.call)} at {words.chain(job, side.call.stack)}."
        for side in parting.sides[: words.MAX_GROUPS]
    ]


def _remedy(reading: _Reading) -> str:
    guard = reading.guard
    branch = f"`{words.clip(guard.block.text, 70)}` at line {guard.block.line}" if guard else ""
    if reading.how == "size":
        return "Every rank must pass the same size and type here. Pad to a common size, or exchange the sizes first."
    if reading.how == "ran_out" and guard and guard.block.breaks:
        return f"Ranks must leave the loop together: agree on {branch} with an all_reduce of a flag."
    if reading.how == "ran_out":
        return (
            "Give every rank the same number of batches (pad or drop the rest), agree on when to stop with an "
            "all_reduce of a flag, or wrap the loop in DDP's `model.join()`."
        )
    if guard and guard.block.kind in ("try", "except") and guard.jumps:
        return (
            f"An error caught at line {guard.block.line} jumps over this call. Let it end the job, or have all ranks "
            "agree to skip the step with an all_reduce of a flag."
        )
    if guard and guard.jumps:
        return (
            f"Every rank must make this call, and {branch} jumps over it. Let all ranks agree on that condition first."
        )
    if guard:
        return f"Every rank must make this call. Move it out of {branch}, or have all ranks take that branch together."
    if in_backward(reading.extra.call.stack) and reading.how == "skipped" and reading.culprit:
        return (
            "Every rank must run this backward pass, with a gradient for every parameter. If some go unused, give DDP "
            "`find_unused_parameters=True`."
        )
    return "Every rank must make the same collectives in the same order. Look for a condition that differs by rank."
