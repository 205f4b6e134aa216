"""Telling a mismatch by its origin: where it went wrong, what else could be it, and what to try."""

import functools
from collections.abc import Iterator, Sequence

from whyhang.analysis.live.causes.candidates import Candidate
from whyhang.analysis.live.causes.origins.outcomes import SideRecords, head_lines
from whyhang.analysis.live.causes.origins.search import Gate, Origin, find_origins, gates_between
from whyhang.analysis.live.states import JobView, ranks_of
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import place_of
from whyhang.knowledge.syntax import depends_on_the_rank
from whyhang.model import Block, Fact, Stack
from whyhang.model.firsts import First

MAX_ORIGINS = 3
"""How many lines a finding offers."""
_OF_TWO_SIDES = ("collective_mismatch", "uneven_work", "group_cycle")
_HOLD_WHATEVER_THE_CAUSE = ("paired_wrongly", "end_the_others", "same_items")
"""The facts whose next steps do not depend on where it went wrong."""
_GUESSES = ("inside_branches", "one_of_these")
_SAY_THAT_NOTHING_SHOWS_WHY = ("compare_ways", "same_calls", "why_left", "why_finished", "one_order", "every_backward")
_TAKE_THE_LOOP_TO_HAVE_ENDED = ("same_batches", "ddp_join", "why_left", "why_finished", "same_iterations")
_GUESS_AT_A_WAY_OUT = ("later_break", "leave_together")
_FROM_THE_OTHER_SIDE = {
    "added": "skipped",
    "skipped": "added",
    "had_skipped": "added",
    "more_iterations": "fewer_iterations",
}
"""For a summary that names one side first, the one that names the other first."""


class PartedSides:
    """The candidate for two sides that disagree, and what their records say of how they came to."""

    def __init__(self, job: JobView, candidate: Candidate) -> None:
        self.job = job
        self.candidate = candidate
        summary = candidate.facts[0]
        self._unanswered = next((fact for fact in candidate.facts if fact.kind == "left_before"), None)
        telling = summary if summary.others else self._unanswered or summary
        sides = (telling.ranks, telling.others)
        if not all(sides):
            waiting = {rank for fact in candidate.facts for rank in ranks_of(fact.states)}
            sides = (candidate.suspects, sorted(waiting - set(candidate.suspects)))
        self.records = SideRecords(job, *sides)
        self._is_of_a_size = summary.kind == "size"

    @property
    def _may_have_an_origin(self) -> bool:
        candidate = self.candidate
        if candidate.cause not in _OF_TWO_SIDES or not all(self.records.sides):
            return False
        if candidate.branch and depends_on_the_rank(candidate.branch):
            return False  # It parts them whatever else it tests.
        return not any(fact.kind == "two_threads" for fact in candidate.facts)

    @functools.cached_property
    def gates(self) -> list[Gate]:
        """What can have led the sides to their calls."""
        if not self._may_have_an_origin:
            return []
        stacks = [self._stacks_of(side) for side in self.records.sides]
        return gates_between(self.records, stacks, of_a_size=self._is_of_a_size)

    @functools.cached_property
    def origins(self) -> list[Origin]:
        """The branches that may have parted the sides, the likeliest first."""
        return find_origins(self.records, self.gates, of_a_size=self._is_of_a_size) if self._may_have_an_origin else []

    @property
    def origin(self) -> Origin | None:
        """The branch that is where it went wrong, if that is not the one which guards the call."""
        if any(fact.kind == "pad_and_trim" for fact in self.candidate.facts):
            return None  # Each rank may rightly have another number of results to gather.
        return self.origins[0] if self.origins and self.origins[0].explains_the_gate else None

    def _stacks_of(self, side: Sequence[int]) -> list[Stack]:
        """Return the stacks of a side's calls where they first differ, or else of those that it waits in."""
        members = set(side)
        own = [fact for fact in self.candidate.facts if members.intersection((*fact.ranks, *ranks_of(fact.states)))]
        for kind in ("diverged", "waiting"):
            if stacks := [fact.stack for fact in own if fact.kind == kind and fact.stack]:
                return stacks
        if self._unanswered:
            return [self._unanswered.stack] if side[0] in self._unanswered.others else []
        process = self.job.ranks.get(side[0])
        return [process.trainer.stack] if process and process.trainer else []


def took_a_new_way(parted: PartedSides) -> Candidate | None:
    """Accuse the side that alone took the branch at which it went wrong, unless that is the larger side.

    Where some ranks are not seen, it may be the larger. It still clears the other side, and then nobody is accused.
    """
    origin = parted.origin
    if origin is None or len(origin.outcome.ranks) > len(origin.outcome.others):
        return None
    candidate = parted.candidate
    suspects = origin.outcome.ranks
    if set(suspects) <= set(candidate.suspects):
        return None
    summary, *rest = candidate.facts
    if not summary.ranks or not summary.others:
        return None
    involved = (*candidate.involved, *candidate.suspects)
    if len(parted.job.ranks) < parted.job.world_size:
        return candidate._replace(suspects=(), involved=involved)
    if candidate.suspects:
        summary = summary._replace(kind=_FROM_THE_OTHER_SIDE.get(summary.kind, summary.kind))
    process = parted.job.ranks[suspects[0]]
    waits = (fact for fact in rest if fact.kind == "waiting" and process.rank in ranks_of(fact.states))
    stuck_at = next((fact.at or place_of(fact.stack) for fact in waits), candidate.stuck_at)
    return candidate._replace(suspects=suspects, facts=[summary, *rest], stuck_at=stuck_at, involved=involved)


def told_by_its_origin(parted: PartedSides, candidate: Candidate) -> Candidate:
    """Return the candidate with its origin for the place that went wrong, or else with what led up to its guard."""
    origin = parted.origin
    if origin is None:
        candidate = _with_the_way_out(parted, candidate) or _with_the_guard_seen(parted, candidate)
        return candidate._replace(facts=[*candidate.facts, *_background(parted)])

    seen = (fact for fact in candidate.facts if fact.kind not in _GUESSES)
    summary, *rest = (fact._replace(advises=fact.kind in _HOLD_WHATEVER_THE_CAUSE) for fact in seen)
    rivals = [other for other in parted.origins[1:] if other.explains_the_gate or (other.gate and other.is_a_lead)]
    facts = [summary, _fact("first_parted", parted, origin), _gate(parted, origin), _remedy(parted, origin)]
    if rivals:
        facts.append(Fact("other_origins", parts=_listed(parted, rivals[: MAX_ORIGINS - 1])))
    candidate = candidate._replace(facts=[*facts, *rest], in_library=origin.line)
    if origin.is_in_a_library:
        return candidate
    return candidate._replace(went_wrong_at=origin.line, branch=origin.effect.block)


def _ways_out(parted: PartedSides, leavers: Sequence[int]) -> Iterator[tuple[Gate, First]]:
    """Yield each `break` or `return` out of a loop that only the ranks which left it took, in their last step."""
    last_step = min((parted.job.ranks[rank].step or 0 for rank in leavers if rank in parted.job.ranks), default=0)
    for gate in parted.gates:
        if not (gate.is_in_a_left_loop and gate.block and gate.block.leaving_arm):
            continue
        first_line, last_line = gate.block.leaving_arm
        for outcome in parted.records.one_sided(gate.at.file, tests=head_lines(gate.block)):
            is_theirs_alone = set(outcome.ranks) == set(leavers) and not outcome.followed_at
            leaves = first_line <= outcome.first.to_line <= last_line
            if is_theirs_alone and leaves and 0 < last_step <= outcome.first.step:
                yield gate, outcome.first


def _with_the_way_out(parted: PartedSides, candidate: Candidate) -> Candidate | None:
    """Put the branch by which some ranks were seen to leave a loop before all that takes the loop to have ended."""
    ways_out = list(_ways_out(parted, candidate.suspects)) if candidate.cause == "uneven_work" else []
    if not ways_out:
        return None
    gate, first = min(ways_out, key=lambda way: way[1].order)  # A later one only passes that decision on.
    summary, *rest = (fact for fact in candidate.facts if fact.kind not in (*_GUESSES, *_GUESS_AT_A_WAY_OUT))
    seen = Fact("seen_to_part", candidate.suspects, at=gate.at, block=gate.block)
    seen = _timed(seen, parted, parted.records.moment(first))
    if package_of(gate.at.file):
        # This may be how the library ends an epoch, and then the number of batches is all that the user can mend.
        facts = [summary, seen, seen._replace(kind="library_decides_alone"), *rest]
        return candidate._replace(facts=facts, in_library=gate.at)
    rest = [fact for fact in rest if fact.kind not in _TAKE_THE_LOOP_TO_HAVE_ENDED]
    facts = [summary, seen, Fact("leave_together", block=gate.block), *rest]
    return candidate._replace(facts=facts, went_wrong_at=gate.at, branch=gate.block)


def _with_the_guard_seen(parted: PartedSides, candidate: Candidate) -> Candidate:
    """Add that one side alone took the candidate's branch some way. If the source left several open, that decides."""
    choice = next((fact for fact in candidate.facts if fact.kind == "one_of_these"), None)
    suspected = [part.block for part in choice.parts] if choice else [candidate.branch]
    seen = [gate for gate in parted.gates if gate.block and gate.block in suspected and gate.parted_at]
    if len(seen) != 1 or seen[0].outcome is None:
        return candidate
    gate = seen[0]
    fact = Fact("seen_to_part", seen[0].outcome.ranks, at=gate.at, block=gate.block)
    facts = [other for other in candidate.facts if other is not choice]
    facts.append(_timed(fact, parted, gate.parted_at))
    if choice:
        facts.append(fact._replace(kind="agree_on_the_guard"))
    if gate.block == candidate.branch:
        return candidate._replace(facts=facts)
    return candidate._replace(facts=facts, went_wrong_at=gate.at, branch=gate.block)


def _background(parted: PartedSides) -> list[Fact]:
    """Return the new ways that feed the guard or, where nothing else explains the mismatch, that changed anything."""
    feeding = [origin for origin in parted.origins if origin.gate and not origin.is_in_a_library]
    feeding = [origin for origin in feeding if origin.strength != "diluted" or origin.is_a_lead]
    if feeding:
        return [_gate(parted, feeding[0])._replace(kind="fed_by", parts=_listed(parted, feeding[: MAX_ORIGINS - 1]))]
    leads = [origin for origin in parted.origins if origin.is_a_lead]
    if leads and any(fact.kind in _SAY_THAT_NOTHING_SHOWS_WHY for fact in parted.candidate.facts):
        return [Fact("new_ways", parts=_listed(parted, leads[:MAX_ORIGINS]))]
    return []


def _listed(parted: PartedSides, origins: Sequence[Origin]) -> list[Fact]:
    return [_fact("new_way", parted, origin) for origin in origins]


def _fact(kind: str, parted: PartedSides, origin: Origin) -> Fact:
    outcome = origin.outcome
    fact = Fact(kind, outcome.ranks, outcome.others, at=origin.effect.at, block=origin.effect.block)
    return _timed(fact, parted, origin.moment)


def _timed(fact: Fact, parted: PartedSides, moment: int | None) -> Fact:
    return fact._replace(number=moment) if parted.records.counts_steps else fact._replace(total=moment)


def _gate(parted: PartedSides, origin: Origin) -> Fact:
    gate = origin.gate
    assert gate
    return _timed(Fact("reaches_the_guard", at=gate.at, block=gate.block), parted, gate.parted_at)


def _remedy(parted: PartedSides, origin: Origin) -> Fact:
    if origin.is_in_a_library:
        return _fact("library_decides_alone", parted, origin)
    if rank_test := _rank_test_before(origin):
        return _fact("only_some_ranks_get_there", parted, origin)._replace(at=origin.line, block=rank_test)
    kinds = {"except": "agree_on_the_error", "loop": "agree_on_the_items"}
    return _fact(kinds.get(origin.effect.block.kind, "agree_on_the_branch"), parted, origin)


def _rank_test_before(origin: Origin) -> Block | None:
    """Return a test of the rank that keeps the other side from the statement which the new way ran."""
    source = origin.change.source
    blocks = (block for block in (*source.blocks, *source.bypasses) if block.kind in ("if", "else"))
    return next(filter(depends_on_the_rank, blocks), None) if origin.was_run else None
