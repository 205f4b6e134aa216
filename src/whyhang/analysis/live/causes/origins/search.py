"""Finding the branches that one side alone took a new way, and whose effect reaches what guards the disputed call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whyhang.analysis.live.causes.branches import head_of, in_same_function
from whyhang.analysis.live.causes.origins.outcomes import Outcome, SideRecords, head_lines, was_taken_alike
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import deciding_code, name_of
from whyhang.model import Block, Frame, Stack
from whyhang.model.effects import STRENGTHS, Change, Effect, Strength

_SETTLED_AFTER = 2
"""How many steps must have passed for a way to be new. Ranks play their roles from the first step, or the second."""


class Gate(NamedTuple):
    """A branch or a loop that lies between the two sides' calls, or a call whose size they disagree on."""

    at: Frame
    block: Block | None
    outcome: Outcome | None = None
    """The latest way of it that one side alone has taken, if there is one."""
    parted_at: int | None = None
    """The moment of that."""
    is_in_a_left_loop: bool = False
    """Whether it is in a loop of its function that only one side is still in."""


class Origin(NamedTuple):
    """A branch that one side alone took a new way, and a statement that it ran or left out."""

    effect: Effect
    change: Change
    outcome: Outcome
    moment: int
    had_settled: bool
    """Whether the rank had come to the branch at earlier steps."""
    was_run: bool
    """Whether the new way ran the statement. Otherwise it left it out."""
    gate: Gate | None = None
    strength: Strength | None = None
    """How the change reaches `gate`."""
    hops: int = 0

    @property
    def line(self) -> Frame:
        """The statement that the new way ran, or the branch that left it out."""
        at = self.effect.at
        return Frame(at.file, self.change.source.line, at.function) if self.was_run else at

    @property
    def is_in_a_library(self) -> bool:
        return package_of(self.effect.at.file) is not None

    @property
    def is_a_lead(self) -> bool:
        """Whether it is worth a look even if nothing shows that it led to the hang."""
        return self.had_settled and self.change.lasts and not self.outcome.followed_at and not self.is_in_a_library

    @property
    def explains_the_gate(self) -> bool:
        """Whether the gate only passes on a decision that was made here, out of sight of whoever reads the gate.

        A gate that tests the rank's own data, or a variable set just before it, is itself the place to mend.
        """
        if self.gate is None:
            return False
        if package_of(self.gate.at.file) is not None and not self.is_in_a_library:
            return self.strength != "diluted" or self.change.lasts  # Only this line is the user's to mend.
        if self.strength != "lasting":
            return False
        if not in_same_function(self.effect.at, self.gate.at):
            return True
        # Any branch that varies with the data is taken by one rank before the others, but not by all those at once.
        followed_at = self.outcome.followed_at
        stands_out = not followed_at or (len(followed_at) == 1 and len(self.outcome.others) > 1)
        return stands_out and self.moment != self.gate.parted_at


def gates_between(records: SideRecords, stacks: Sequence[Sequence[Stack]], *, of_a_size: bool) -> list[Gate]:
    """Return what can have led two sides to their `stacks`. If some of it was seen to part them, return only that."""
    job = records.job
    frames = [list(dict.fromkeys(frame for stack in side for frame in deciding_code(stack))) for side in stacks]
    around = [{(frame.file, block) for frame in side for block in job.source(frame).blocks} for side in frames]
    blocks: dict[Frame, Block] = {}
    in_left_loops: set[Frame] = set()
    for frame in (*frames[0], *frames[1]):
        source = job.source(frame)
        own = [block for block in source.blocks if not all((frame.file, block) in side for side in around)]
        left_loops = [block for block in own if block.kind == "loop"]
        later = (*source.later_breaks, *source.later_jumps) if left_loops else ()
        for block in (*own, *source.bypasses, *later):
            if block.kind in ("if", "else", "loop") and not was_taken_alike(job, frame.file, block):
                blocks.setdefault(head_of(block, frame), block)
            if any(loop.line < block.line <= loop.end for loop in left_loops):
                in_left_loops.add(head_of(block, frame))

    gates = [_gate(records, at, block)._replace(is_in_a_left_loop=at in in_left_loops) for at, block in blocks.items()]
    # The line of a call can hold a condition or a comprehension of its own.
    for frame in dict.fromkeys((*frames[0], *frames[1])):
        if frame not in blocks and (of_a_size or not all(frame in side for side in frames)):
            gates.append(_gate(records, frame, None))
    unread = [frame for frame in (*frames[0], *frames[1]) if not job.source(frame).text]
    gates += [_gate(records, at, None) for at in _tests_beside(records, unread) if at not in blocks]
    return [gate for gate in gates if gate.parted_at is not None] or gates


def _tests_beside(records: SideRecords, frames: Sequence[Frame]) -> list[Frame]:
    """Return the tests that effects reach in the functions of these frames. They stand in for missing source."""
    functions = {(frame.file, name_of(frame)) for frame in frames}
    files = {frame.file for frame in frames}
    changes = (change for effect in records.job.evidence.effects for change in effect.changes)
    readers = (reader for change in changes for reader in change.readers if reader.is_a_test)
    lines = {(reader.file, reader.line) for reader in readers if reader.file in files}
    tests = []
    for file, line in sorted(lines):
        firsts = [first for side in records.of_file(file) for record in side[:1] for first in record.on([line])]
        if firsts and (file, name_of(at := Frame(file, line, firsts[0].function))) in functions:
            tests.append(at)
    return tests


def _gate(records: SideRecords, at: Frame, block: Block | None) -> Gate:
    outcomes = records.one_sided(at.file, tests=head_lines(block) if block else [at.line])
    alone = [outcome for outcome in outcomes if not outcome.followed_at]
    if not alone:
        return Gate(at, block)
    latest = max(alone, key=lambda outcome: (records.moment(outcome.first), -len(outcome.ranks)))
    return Gate(at, block, latest, records.moment(latest.first))


def find_origins(records: SideRecords, gates: Sequence[Gate], *, of_a_size: bool) -> list[Origin]:
    """Return the branches that may have parted the sides: those that explain a gate first, then the earliest."""
    by_line = {(gate.at.file, gate.at.line): gate for gate in gates}
    moments = [gate.parted_at for gate in gates if gate.parted_at is not None]
    found = []
    for effect in records.job.evidence.effects:
        if (effect.at.file, effect.at.line) in by_line:
            continue
        for origin in _new_ways(records, effect, until=max(moments, default=None)):
            found.append(_with_its_gate(origin, by_line, of_a_size))

    origins: list[Origin] = []
    for origin in sorted(found, key=_precedence):
        if not any(_is_the_same(origin, other) for other in origins):
            origins.append(origin)
    return origins


def _new_ways(records: SideRecords, effect: Effect, until: int | None) -> Iterator[Origin]:
    """Yield a branch's one-sided outcomes, each with every statement that it ran or left out."""
    head = range(effect.block.line, effect.block.end + 1)
    for outcome in records.one_sided(effect.at.file, tests=head, lines=effect.arms, until=until):
        moment = records.moment(outcome.first)
        reached_at = min(map(records.moment, outcome.record.on({effect.reached_at, *head})), default=moment)
        had_settled = moment - reached_at >= _SETTLED_AFTER
        # Setting a job up takes any number of collectives, so only steps show that it is over.
        is_late = records.counts_steps and moment >= _SETTLED_AFTER and not outcome.followed_at
        if not had_settled and not is_late:
            continue
        for change in effect.changes:
            ran_at = min(map(records.moment, outcome.record.on([change.source.line])), default=None)
            if not outcome.record.has_lines:
                was_run = effect.block.end < outcome.first.to_line <= change.source.line
                yield Origin(effect, change, outcome, moment, had_settled, was_run)
            elif ran_at is not None and ran_at <= moment:
                yield Origin(effect, change, outcome, moment, had_settled, was_run=ran_at == moment)


def _with_its_gate(origin: Origin, gates: dict[tuple[str, int], Gate], of_a_size: bool) -> Origin:
    for reader in origin.change.readers:
        gate = gates.get((reader.file, reader.line))
        if gate is None or not (reader.is_a_test or of_a_size):
            continue
        is_earlier = gate.parted_at is not None and origin.moment < gate.parted_at
        has_passed = is_earlier and not origin.change.lasts and reader.strength != "lasting"
        if not has_passed and not _comes_after(origin, gate):
            return origin._replace(gate=gate, strength=reader.strength, hops=reader.hops)
    return origin


def _comes_after(origin: Origin, gate: Gate) -> bool:
    """Whether a branch went its new way only once the sides had parted at a gate, and so may follow from that."""
    if gate.outcome is None or gate.parted_at is None:
        return False
    if origin.moment == gate.parted_at and origin.outcome.ranks is gate.outcome.ranks:
        return origin.outcome.first.order > gate.outcome.first.order
    return origin.moment > gate.parted_at


def _precedence(origin: Origin) -> tuple[int, ...]:
    weakness = STRENGTHS.index(origin.strength) if origin.strength else len(STRENGTHS)
    return (
        not origin.explains_the_gate,
        weakness,
        bool(origin.outcome.followed_at),
        origin.moment,
        not origin.had_settled,
        origin.is_in_a_library,
        origin.outcome.first.order,
        not origin.was_run,
        origin.hops,
    )


def _is_the_same(one: Origin, other: Origin) -> bool:
    """Whether two origins are of one branch, or of branches around one statement."""
    if one.effect.at.file != other.effect.at.file:
        return False
    return one.effect.at == other.effect.at or one.change.source.line == other.change.source.line
