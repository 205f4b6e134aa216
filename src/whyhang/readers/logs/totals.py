"""A stated total that training has not reached, which beats a job's own word that it has finished."""

import itertools
from typing import NamedTuple

from whyhang.knowledge.events.job import FINISHED, PROGRESS, UNFINISHED
from whyhang.readers.logs.parser import LogMatch

_RECENT_MATCHES = 12
"""About three lines of progress. A count of steps from before those may be that of an earlier stage."""


class _Count(NamedTuple):
    """The fields in which a line of progress gives a count and its total."""

    unit: str
    field: str
    total_field: str
    lines_of_leeway: int = 1
    """So many more lines may have been due. Jobs print every so many steps, and may count from 0."""


_EPOCHS = _Count("epoch", "epoch", "epochs")
_STEPS = _Count("step", "step", "steps")
_BAR = _Count("step", "done", "total", lines_of_leeway=2)
"""A bar is drawn by the clock, so its strides vary."""


def mark_unfinished_training(file: list[LogMatch]) -> list[LogMatch]:
    """Return an `UNFINISHED` if a file's training stops short of its total, and mark its claims of an end."""
    training = [match for match in file if match.kind is PROGRESS and "aside" not in match.values]
    recent = training[-_RECENT_MATCHES:]
    unfinished = _shortfall(training, _EPOCHS) or _shortfall(recent, _STEPS) or _shortfall(recent, _BAR)
    if unfinished is None:
        return []
    for match in file:
        if match.kind is FINISHED and "certain" not in match.values:
            match.values["premature"] = "yes"
    return [unfinished]


def is_a_good_end(match: LogMatch) -> bool:
    """Whether a match says that the job has finished, and no count contradicts it."""
    return match.kind is FINISHED and "premature" not in match.values


def _shortfall(training: list[LogMatch], count: _Count) -> LogMatch | None:
    """Return an `UNFINISHED` if the last line of this count is not about the last that was due."""
    lines = [match for match in training if count.total_field in match.values]
    if not lines:
        return None
    last = lines[-1]
    total = int(last.values[count.total_field])
    counts = [int(match.values[count.field]) for match in lines if match.number(count.total_field) == total]
    strides = [later - earlier for earlier, later in itertools.pairwise(counts) if later > earlier]
    if not strides and count is not _EPOCHS and any("epoch" in match.values for match in training):
        return None  # It prints one step of each epoch.
    stride = max(strides, default=max(counts[-1], 1))
    if counts[-1] + count.lines_of_leeway * stride >= total:
        return None
    return last.in_its_place(UNFINISHED, {"unit": count.unit, "count": str(counts[-1]), "total": str(total)})
