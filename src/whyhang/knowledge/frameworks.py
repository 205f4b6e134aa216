"""Finding a framework's advice for a call that only some ranks make. The advice is in `libraries/advice.py`."""

from whyhang.knowledge.libraries.schema import Advice, Library
from whyhang.knowledge.libraries.table import LIBRARIES
from whyhang.knowledge.packages import package_of
from whyhang.knowledge.stacks import name_of
from whyhang.model import Frame, Stack


def _in_order_of_trial() -> list[tuple[Library, Advice]]:
    pairs = [(library, advice) for library in LIBRARIES for advice in library.advice]

    def precedence(pair: tuple[Library, Advice]) -> int:
        _, advice = pair
        return advice.precedence

    return sorted(pairs, key=precedence)


_ALL_ADVICE = _in_order_of_trial()


def framework_call(stack: Stack, how: str) -> Advice | None:
    """Return the first advice that fits the stack of a call that other ranks lack. `how` is the kind of mismatch."""
    for library, advice in _ALL_ADVICE:
        if advice.mismatch is not None and advice.mismatch != how:
            continue
        if any(_fits(library, advice, frame) for frame in stack):
            return advice
    return None


def _fits(library: Library, advice: Advice, frame: Frame) -> bool:
    if advice.functions and name_of(frame) not in advice.functions:
        return False
    return advice.path in frame.file and package_of(frame.file) in library.packages
