"""The rules that choose which of two sides of a mismatch to accuse. Each returns None where it does not apply.

`rules.py` has their order, and a rule may count on those above it there having stayed silent.
"""

from whyhang.analysis.live.causes.alignment import Side, site
from whyhang.analysis.live.causes.branches import break_before, head_of, loop_left, loops_around, own_part, try_around
from whyhang.analysis.live.causes.habits import HABIT, is_one_iteration_too_many, usual_call_in_place_of
from whyhang.analysis.live.causes.mismatch import Difference
from whyhang.analysis.live.causes.sides import TwoSides
from whyhang.analysis.live.states import signature
from whyhang.knowledge.stacks import own_code, own_frame
from whyhang.model import Frame


def minority_without_lines(sides: TwoSides) -> Difference | None:
    """Accuse the smaller side, if there is one, where the calls were recorded without their lines."""
    if sides.has_lines:
        return None
    return Difference("differs", culprit=sides.minority, extra=sides.few, lacking=sides.many)


def other_size(sides: TwoSides) -> Difference | None:
    """Accuse the smaller side, or else the one whose tensor has changed, where both made one call with two sizes."""
    if site(sides.many.call) != site(sides.few.call) or sides.many.surplus or sides.few.surplus:
        return None
    culprit = sides.minority or _side_that_changed_size(sides)
    extra = culprit or sides.few
    at = own_frame(sides.stacks[sides.few])
    return Difference("size", culprit=culprit, extra=extra, lacking=sides.other(extra), at=at)


def _side_that_changed_size(sides: TwoSides) -> Side | None:
    usual = usual_call_in_place_of(sides.many.call, sides.many.before)
    if usual is None:
        return None
    changed = [side for side in sides.both if signature(side.call) != signature(usual)]
    if len(changed) > 1:  # A length that varies from call to call leaves the type to tell by.
        changed = [side for side in sides.both if side.call.dtype != usual.dtype]
    return changed[0] if len(changed) == 1 else None


def one_iteration_too_many(sides: TwoSides) -> Difference | None:
    """Accuse the side that is still in a loop, after as many calls in it as the loop had each time before."""
    left = sides.left_loop
    if left is None or left.loop is None:
        return None
    count = sides.ways[left.inside].loop_count
    had_its_usual_count = count is not None and count.fewer == count.usual
    if not had_its_usual_count and not is_one_iteration_too_many(sides.job, left.inside.before, left.loop):
        return None
    return Difference("more_iterations", culprit=left.inside, extra=left.inside, lacking=left.past, at=left.loop)


def ran_out_of_work(sides: TwoSides) -> Difference | None:
    """Accuse the side that has left a loop which the other is still in.

    Without a history, nothing shows that it was ever in the loop. Then the smaller side is accused.
    """
    left = sides.left_loop
    if left is None:
        return None
    inside = left.inside
    past = left.past
    culprit = past if inside.before or len(past.ranks) <= len(inside.ranks) else inside
    way = sides.ways[inside]
    guards = (
        break_before(sides.job, sides.stacks[inside], sides.stacks[past]),
        sides.guard(inside),
        try_around(sides.job, sides.stacks[inside], left.loop),
    )
    guard = next(
        (guard for guard in guards if guard and (guard.block.kind == "try" or not way.was_taken_alike(guard))), None
    )
    if guard is None and way.has_left_an_inner_loop:
        return Difference("fewer_iterations", culprit=culprit, extra=inside, lacking=past, at=left.loop)
    ran_out = Difference("ran_out", culprit=culprit, extra=inside, lacking=past, at=left.loop, guard=guard)
    if guard is None or left.had_fewer_batches:
        return ran_out
    if guard.block.breaks:
        return ran_out._replace(at=guard.head)
    return ran_out._replace(how="skipped", at=guard.frame)  # It passed over the call in the last iteration.


def not_there_yet(sides: TwoSides) -> Difference | None:
    """Accuse the smaller side, or else the unusual one, where that has not reached the call that it seems to skip."""
    extra = sides.extra
    if extra is None or sides.guard(extra):
        return None
    lacking = sides.other(extra)
    if lacking is not sides.unusual or not _is_earlier_in_the_iteration(sides, lacking):
        return None
    return _different_calls(sides, culprit=sides.minority or lacking)


def _is_earlier_in_the_iteration(sides: TwoSides, side: Side) -> bool:
    """Whether a side is at an earlier line than the other, in the same iteration of every loop around that line."""
    other = sides.other(side)
    frames = own_part(sides.stacks[side], sides.stacks[other])
    if not frames:
        return False
    frame, beside = frames[0]
    if beside is None or frame.line >= beside.line:
        return False
    mine = _iterations(sides, side)
    theirs = _iterations(sides, other)
    loops = [head_of(loop, frame) for loop in loops_around(sides.job, frame)]
    return bool(loops) and all(loop in mine and mine[loop] == theirs.get(loop) for loop in loops)


def _iterations(sides: TwoSides, side: Side) -> dict[Frame, int]:
    trainer = sides.trainer(side)
    return dict(trainer.iterations) if trainer else {}


def skipped_usual_call(sides: TwoSides) -> Difference | None:
    """Accuse the side that lacks the call which had always come at this point."""
    if sides.extra is None or sides.other(sides.extra) is not sides.unusual:
        return None
    return _blame(sides, sides.unusual)


def minority(sides: TwoSides) -> Difference | None:
    """Accuse the side with fewer ranks."""
    if sides.minority is None:
        return None
    return _blame(sides, sides.minority)


def unusual_call(sides: TwoSides) -> Difference | None:
    """Accuse the side whose call had never come at this point, where the other's often had."""
    if sides.unusual is None:
        return None
    return _blame(sides, sides.unusual)


def call_under_rank_test(sides: TwoSides) -> Difference | None:
    """Accuse the side that a test of the rank led to a call which the other lacks."""
    if sides.extra is None or not sides.is_led_by_its_rank(sides.extra):
        return None
    return _blame(sides, sides.extra)


def jumped_over_usual_call(sides: TwoSides) -> Difference | None:
    """Accuse the side that lacks a call which often came at this point, where a branch can jump over that call."""
    extra = sides.extra
    if extra is None or sides.habits[extra] < HABIT:
        return None
    guard = sides.guard(extra)
    if guard is None or not guard.jumps:
        return None
    return _blame(sides, sides.other(extra))


def rarer_call(sides: TwoSides) -> Difference | None:
    """Accuse the side whose call had come at this point less often, where one side has a call that the other lacks."""
    if sides.extra is None or sides.habits[sides.many] == sides.habits[sides.few]:
        return None
    return _blame(sides, min(sides.both, key=lambda side: sides.habits[side]))


def equal_sides(sides: TwoSides) -> Difference:
    """Accuse nobody, and only say how the sides differ."""
    return _blame(sides, None)


def _blame(sides: TwoSides, culprit: Side | None) -> Difference:
    """Return the difference in which `culprit` added a call, skipped one, or made another one."""
    extra = sides.extra
    if extra is None:
        return _different_calls(sides, culprit)
    lacking = sides.other(extra)
    guard = sides.guard(extra)
    at = guard.frame if guard else _where_it_leaves(sides, extra)
    if culprit is lacking:
        at = _break_taken(sides, lacking) or at
    return Difference(
        how="added" if culprit is extra else "skipped",
        culprit=culprit,
        extra=extra,
        lacking=lacking,
        at=at,
        guard=guard,
        possible_guards=sides.possible_guards[extra],
    )


def _different_calls(sides: TwoSides, culprit: Side | None) -> Difference:
    side = culprit or sides.few
    at = _where_it_leaves(sides, side)
    return Difference("differs", culprit=culprit, extra=side, lacking=sides.other(side), at=at, guard=sides.guard(side))


def _break_taken(sides: TwoSides, lacking: Side) -> Frame | None:
    """Return the line of the branch by which `lacking` broke out of the loop that the other side is in."""
    extra = sides.other(lacking)
    guard = break_before(sides.job, sides.stacks[extra], sides.stacks[lacking])
    if guard is None or guard not in sides.possible_guards[extra]:
        return None
    return guard.head if loop_left(sides.job, sides.stacks[extra], sides.stacks[lacking]) else None


def _where_it_leaves(sides: TwoSides, side: Side) -> Frame | None:
    """Return the first line of a side's stack that the other's lacks.

    Where the other's call has no frames of the user's, as with DDP's, it is the line of the side's own call.
    """
    stack = sides.stacks[side]
    other = sides.stacks[sides.other(side)]
    frames = own_part(stack, other) if own_code(other) else []
    return frames[0].frame if frames else own_frame(stack)
