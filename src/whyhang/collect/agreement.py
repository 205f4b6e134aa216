"""Whether the Flight Recorder of a torch that we do not know agrees with the calls that the probe saw."""

import math
from collections.abc import Sequence

from whyhang.collect.probe_files import OwnGroup, OwnHistory
from whyhang.knowledge.stacks import has
from whyhang.model import Call, GroupLog, History
from whyhang.model.history import unpack_calls

_CALLS_CHECKED = 8
_SIZED_ALIKE = frozenset({"all_reduce", "broadcast", "reduce"})
"""The probe and every recorder so far give these the size of their one tensor."""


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
    direct = [call for call in seen if has(call.stack[:1], "distributed/distributed_c10d.py")]
    if _has_all_reduce(seen) and not _has_all_reduce(recorded):
        return False
    remaining = iter(recorded)
    return all(any(_is_same(call, other) for other in remaining) for call in direct)


def _has_all_reduce(calls: Sequence[Call]) -> bool:
    return any(call.op == "all_reduce" for call in calls)


def _is_same(seen: Call, recorded: Call) -> bool:
    if seen.op != recorded.op:
        return False
    if seen.op not in _SIZED_ALIKE or seen.shape is None:
        return True
    return recorded.shape is not None and math.prod(seen.shape) == math.prod(recorded.shape)
