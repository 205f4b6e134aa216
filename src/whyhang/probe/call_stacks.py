"""The stack of a call that a job makes again and again."""

from types import CodeType, FrameType
from typing import Dict, List, Optional, Tuple

from .state import Place, frames_from, place_of

Stack = Tuple[Place, ...]

_MAX_KEPT = 2000
_known: Dict[int, Tuple[Stack, List[CodeType]]] = {}
"""Each stack that was seen, and its code objects, which are kept so that no others get their `id`s."""


def stack_from(innermost: Optional[FrameType]) -> Stack:
    """Return the job's stack from this frame outwards. The same stack is the same object each time.

    Line numbers are dear, so a stack is known again by a hash of its code objects and its offsets. To compare those too
    would cost a cache miss each, against a chance of about one in 10**12 that two of the stacks kept have one hash.
    """
    key = 0
    frame = innermost
    while frame is not None:
        key = hash((key, id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    known = _known.get(key)
    if known is None:
        if len(_known) > _MAX_KEPT:
            _known.clear()
        frames = frames_from(innermost)
        known = _known[key] = tuple(map(place_of, frames)), [frame.f_code for frame in frames]
    return known[0]
