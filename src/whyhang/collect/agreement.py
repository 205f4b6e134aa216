"""Whether the Flight Recorder of a torch that we do not know agrees with the calls that the probe saw."""

import math
from collections.abc import Sequence

from whyhang.collect.probe_files import OwnGroup, OwnHistory
from whyhang.knowledge.torch_frames import is_called_from_python
from whyhang.model import Call, GroupLog, History
from whyhang.model.history import unpack_calls

_CALLS_CHECKED = 8
"""How many of a group's last calls are compared."""
_SIZED_ALIKE = frozenset({"all_reduce", "broadcast", "reduce"})
"""The operations to which the probe and every recorder so far give the size of their one tensor."""


def recorder_agrees(dump: History, log: GroupLog, own: OwnHistory, group: OwnGroup) -> bool:
    """Return whether `log` holds the group's last calls, in the order in which the probe saw them.

    The recorder may hold more, since it also sees calls from C++. The probe only presumes those of DDP, so of them
    nothing is asked but that the recorder has some all_reduce.
    """
    recorded = [dump.calls[place] for place in unpack_calls(log.recent)]
    seen = [Call(*own.calls[place]) for place in group.recent]
    if any(wait.group == group.name and wait.seq == group.issued for wait in own.waits):
        seen = seen[:-1]  # Torch may not have come to record it.
    seen = seen[-_CALLS_CHECKED:]
    direct = [call for call in seen if is_called_from_python(call.stack)]
    if _has_all_reduce(seen) and not _has_all_reduce(recorded):
        return False
    return _is_subsequence(direct, recorded)


def _is_subsequence(seen: Sequence[Call], recorded: Sequence[Call]) -> bool:
    """Whether every call of `seen` is among `recorded`, in the same order."""
    found_count = 0
    for call in recorded:
        if found_count < len(seen) and _is_same(seen[found_count], call):
            found_count += 1
    return found_count == len(seen)


def _has_all_reduce(calls: Sequence[Call]) -> bool:
    return any(call.op == "all_reduce" for call in calls)


def _is_same(seen: Call, recorded: Call) -> bool:
    if seen.op != recorded.op:
        return False
    if seen.op not in _SIZED_ALIKE or seen.shape is None:
        return True
    return recorded.shape is not None and math.prod(seen.shape) == math.prod(recorded.shape)
