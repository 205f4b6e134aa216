"""Finding a framework's advice for a call that only some ranks make. The advice is in `libraries/advice.py`."""

from collections.abc import Collection

from whyhang.knowledge.libraries.schema import Advice, Library, Premise
from whyhang.knowledge.libraries.table import LIBRARIES
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import has, in_backward, library_part, name_of
from whyhang.model import Call, Frame, Stack

_OF_A_LOOP = ("fewer_batches", "broke_out")
"""The premises that are about a loop which some ranks have left, rather than about one call."""
_OF_ANY_CALL = ("not_called", "rank_test", None)


def _in_order_of_trial() -> list[tuple[Library, Advice]]:
    pairs = [(library, advice) for library in LIBRARIES for advice in library.advice]

    def precedence(pair: tuple[Library, Advice]) -> int:
        _, advice = pair
        return advice.precedence

    return sorted(pairs, key=precedence)


_ALL_ADVICE = _in_order_of_trial()


def framework_call(stack: Stack) -> Advice | None:
    """Return the first row for a framework's call on this stack that all ranks have to make. It is not yet advice."""
    for library, advice in _ALL_ADVICE:
        if advice.needs in _OF_ANY_CALL and not advice.others_in and _is_on(stack, library, advice):
            return advice
    return None


def advice_for(
    stack: Stack, premises: Collection[Premise], *, not_shared: Stack, other: Stack, is_guarded: bool
) -> Advice | None:
    """Return the first advice for the call at `stack` whose premise was seen.

    `not_shared` has the frames of `stack` that the other ranks are not known to have entered, and `other` is where
    those ranks are. If that is in the same function, they have called it, unless a branch shows it to be another call.
    """
    others_functions = {name_of(frame) for frame in other}
    for library, advice in _ALL_ADVICE:
        if advice.needs is not None and advice.needs not in premises:
            continue
        if advice.others_in and others_functions.isdisjoint(advice.others_in):
            continue
        if advice.needs is None or advice.needs in _OF_A_LOOP:
            if _is_on(stack, library, advice):
                return advice
        elif _is_on(not_shared, library, advice) and (is_guarded or not _is_on(other, library, advice)):
            return advice
    return None


def rank_zero_frame(stack: Stack) -> Frame | None:
    """Return the outermost frame of a library's code that is known to run only on rank 0."""
    for frame in reversed(stack):
        if any(advice.runs_on_rank_zero and _fits(library, advice, frame) for library, advice in _ALL_ADVICE):
            return frame
    return None


def is_made_by_ddp(call: Call) -> bool:
    """Whether a call is one that DDP makes in a forward or backward pass. FSDP gathers and scatters instead."""
    in_torch = library_part(call.stack)
    if call.in_backward or in_backward(in_torch):
        return call.op in ("all_reduce", "backward")
    return has(in_torch, "parallel/distributed.py")


def _is_on(stack: Stack, library: Library, advice: Advice) -> bool:
    return any(_fits(library, advice, frame) for frame in stack)


def _fits(library: Library, advice: Advice, frame: Frame) -> bool:
    if advice.functions and name_of(frame) not in advice.functions:
        return False
    return advice.path in frame.file and package_of(frame.file) in library.packages
