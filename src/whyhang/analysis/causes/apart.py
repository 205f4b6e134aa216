"""Ranks that wait in different places, where nothing shows who is at fault."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from whyhang.analysis.alignment import Side
from whyhang.analysis.causes import words
from whyhang.analysis.graph import Bottom
from whyhang.analysis.job import Job
from whyhang.analysis.stacks import own_frame
from whyhang.model.diagnosis import Finding

_NAMES_A_GROUP = re.compile(r"\bgroup\s*=")


def stacks_cannot_tell(job: Job, sides: Sequence[Side], by_rank: bool) -> bool:
    """Stacks alone show a culprit only as the odd one of two sides. `by_rank`: a test of the rank parts them."""
    if len(sides) > 2 or any(side.call.op == "wait" for side in sides):
        return True  # It may be a receive, whose sender is the one at fault.
    many, few = (bool(_NAMES_A_GROUP.search(job.source(own_frame(side.call.stack)).text)) for side in sides)
    may_be_a_victim = few and not many and job.world_size > 2
    return not by_rank and (may_be_a_victim or len(sides[0].ranks) == len(sides[1].ranks) > 1)


def waiting_apart(job: Job, bottom: Bottom) -> Finding:
    summary = "The ranks wait in different places, and their stacks do not show which of them left the others."
    steps = (
        "Look for a condition between those lines that can differ by rank.",
        f"{words.get_inside(job)}, to compare the calls of every group and find the first that differs.",
    )
    return _blameless(job, bottom, Finding("collective_mismatch", "possible", summary, next_steps=steps))


def lately_moving(job: Job, bottom: Bottom) -> Finding:
    """Ranks are not sampled at one instant, so those of a job that moves may be seen anywhere."""
    step = "Nothing, if it keeps printing. If it has just stopped, look again in a moment."
    summary = "The ranks moved a moment ago, and were last seen in collectives."
    return _blameless(job, bottom, Finding("unknown", "possible", summary, next_steps=(step,)))


def _blameless(job: Job, bottom: Bottom, finding: Finding) -> Finding:
    return replace(
        finding,
        waiting_ranks=words.ranks_of(bottom.waiters),
        stuck_at=words.place_of(words.stack_of(bottom.waiters[0])) if bottom.waiters else None,
        evidence=tuple(words.describe_waiters(job, bottom.waiters)),
    )
