"""Which rank began a wrong pairing, at which line, and how."""

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.wrong_pairing.detection import Side, WrongPairing, find_wrong_pairing
from whyhang.analysis.wrong_pairing.sequences import reach_of_shift, surplus
from whyhang.analysis.wrong_pairing.source import guards_of, place_beside, ways_past
from whyhang.model import Block, Call, CollectiveId, Fact, Job

_CLEAR_LEAD = 3
"""By how many calls one reading of a shift must outlast the other, for that to decide."""


def name_wrong_pairing(job: Job) -> list[Candidate]:
    """Return a candidate for the earliest wrong pairing in the evidence. Later ones may only follow from it."""
    pairings = filter(None, (find_wrong_pairing(job, window) for window in job.evidence.call_windows))
    first = min(pairings, key=_earliest_then_widest, default=None)
    return [_candidate(job, first)] if first else []


def _earliest_then_widest(pairing: WrongPairing) -> tuple[int, int, int]:
    """A sort key. Several nodes may have seen one pairing, each with some of the ranks."""
    step = min(side.member.steps[pairing.start] for side in pairing.sides)
    return step, pairing.window.first_seq + pairing.start, -sum(len(side.ranks) for side in pairing.sides)


def _side_that_left(pairing: WrongPairing) -> Side | None:
    """Return the side that did something new after the calls so far, or else the smaller one."""
    larger, smaller = pairing.sides
    is_minority = len(smaller.ranks) < len(larger.ranks)
    lead_in = pairing.period or pairing.before[-1]
    new = [side for side in pairing.sides if lead_in + side.kinds[pairing.start] not in pairing.before]
    # A call that most ranks make for the first time, such as a first evaluation, is no fault of theirs.
    if len(new) == 1 and not (is_minority and larger.kinds[pairing.start] not in pairing.before):
        return new[0]
    if is_minority:
        return smaller
    # All ranks may have left the pattern in this way before. A side that leaves it alone is still the odd one.
    off_pattern = [side for side in pairing.sides if not pairing.period.startswith(side.kinds[pairing.start])]
    if len(off_pattern) == 1 and off_pattern[0].kinds[pairing.start] in pairing.period:
        return off_pattern[0]
    return None


def _has_added_a_call(job: Job, pairing: WrongPairing, odd: Side, usual: Side) -> bool:
    """Whether the odd side made a call too many. In a loop of two calls, that looks like skipping the other."""
    start = pairing.start
    kind = odd.kinds[start]
    added = surplus(pairing.stretch(usual), pairing.stretch(odd))
    skipped = surplus(pairing.stretch(odd), pairing.stretch(usual))
    if added is None or skipped is None:
        return added is not None
    lead = reach_of_shift(usual.kinds[start:], odd.kinds[start:], added)
    lead -= reach_of_shift(odd.kinds[start:], usual.kinds[start:], skipped)
    if abs(lead) >= _CLEAR_LEAD and kind in pairing.before:
        return lead > 0
    if kind not in pairing.before or (pairing.period and kind not in pairing.period and added <= skipped):
        return True
    if usual.kinds[start] not in pairing.period or added > skipped:
        return False
    odd_call = pairing.call(odd, start)
    usual_call = pairing.call(usual, start)
    if not guards_of(job, odd_call, usual_call) or guards_of(job, usual_call, odd_call):
        return False
    return added < skipped or not ways_past(job, usual_call, odd_call)


def _earliest_step(pairing: WrongPairing, maker: Side) -> int:
    """Return the step at which the calls began that end with this one. Any of them may be the one too many."""
    run = len(pairing.before) - len(pairing.before.rstrip(maker.kinds[pairing.start]))
    return maker.member.steps[pairing.start - run]


def _candidate(job: Job, pairing: WrongPairing) -> Candidate:
    start = pairing.start
    window = pairing.window
    culprit = _side_that_left(pairing)
    odd = culprit or pairing.sides[1]
    usual = pairing.sides[0] if odd is pairing.sides[1] else pairing.sides[1]
    has_added = _has_added_a_call(job, pairing, odd, usual)
    maker, other = (odd, usual) if has_added else (usual, odd)
    call = pairing.call(maker, start)
    beside = pairing.call(other, start)
    at = place_beside(job, call, beside)
    step = maker.member.steps[start]
    first_step = _earliest_step(pairing, maker)

    if culprit is None:
        kind = "pairing_parted"
    elif has_added:
        kind = "pairing_added"
    elif _is_reordered(pairing):
        kind = "pairing_reordered"
    else:
        kind = "pairing_skipped"
    remedy = Fact("same_calls") if kind == "pairing_reordered" else _remedy(job, call, beside)
    facts = [
        Fact(
            kind, ranks=sorted(maker.ranks), others=sorted(other.ranks), call=call, at=at, number=first_step, total=step
        ),
        *_first_pair(pairing),
        *_later_pair(job, pairing),
        remedy,
        Fact("pairs_wrongly", group=window.group, number=first_step),
    ]
    return Candidate(
        "collective_mismatch",
        facts,
        suspects=culprit.ranks if culprit else (),
        went_wrong_at=at,
        branch=remedy.block,
        divergence=CollectiveId(window.group, window.first_seq + start),
        rule="wrong_pairing",
    )


def _is_reordered(pairing: WrongPairing) -> bool:
    """Whether both sides made the same calls within each step."""
    steps = pairing.sides[0].member.steps
    counts_steps = steps[max(pairing.start - 2 * len(pairing.period), 0)] < steps[pairing.start]
    one, other = (sorted(pairing.stretch(side)) for side in pairing.sides)
    return counts_steps and not pairing.moves_steps and one == other


def _first_pair(pairing: WrongPairing) -> list[Fact]:
    seq = pairing.window.first_seq + pairing.start
    facts = []
    for side in pairing.sides:
        call = pairing.call(side, pairing.start)
        ranks = sorted(side.ranks)
        facts.append(Fact("diverged", ranks=ranks, call=call, group=pairing.window.group, stack=call.stack, number=seq))
    return facts


def _later_pair(job: Job, pairing: WrongPairing) -> list[Fact]:
    """Return a fact on the next pair of calls that had each paired with their like."""
    index = next((index for index in pairing.crossed if index > pairing.start), None)
    if index is None:
        return []
    ours, theirs = (pairing.call(side, index) for side in pairing.sides)
    parts = [
        Fact("paired_call", ranks=sorted(side.ranks), call=call, at=place_beside(job, call, beside))
        for side, call, beside in zip(pairing.sides, (ours, theirs), (theirs, ours), strict=True)
    ]
    return [Fact("paired_with", parts=parts, number=pairing.window.first_seq + index)]


def _remedy(job: Job, call: Call, beside: Call) -> Fact:
    """Name a branch only if nothing else can lead past the call."""
    guards = ways_past(job, call, beside)
    if len(guards) != 1:
        return Fact("same_calls")
    frame, block = guards[0]
    return _remedy_for(block, jumps=block in job.source(frame).bypasses)


def _remedy_for(block: Block, jumps: bool) -> Fact:
    if block.kind == "loop":
        return Fact("same_iterations", block=block)
    if block.kind not in ("if", "else"):
        return Fact("same_calls")
    return Fact("branch_jumps", block=block) if jumps else Fact("branch_encloses", block=block)
