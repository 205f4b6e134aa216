"""The collectives that torch makes from C++, for the journal: DTensor's, and those of compiled graphs.

Only a group's pre-hook sees them. It never looks at their tensors. That would give each a Python object, and the thread
of gloo's or NCCL's that frees it would then need the GIL.

A group that has only gloo gets no hook. A backward pass on the CPU runs on the main thread, so the job's signal
handlers would run in the hook, between two of DDP's buckets. One that raises would leave the ranks out of step.

A group loses its hook when DDP begins to use it. Each bucket would take the GIL, and one record says as much.
"""

import functools
import sys
import threading
from typing import Any, Dict, Optional

from .journal import JOURNAL
from .patching import harmless
from .pre_hooks import CALLERS, add_pre_hook, remove_pre_hook

_HOOK_ID = 0x77687968
_COLLECTIVES = {
    "ALLREDUCE": "all_reduce", "BROADCAST": "broadcast", "REDUCE": "reduce", "ALLGATHER": "all_gather",
    "REDUCE_SCATTER": "reduce_scatter", "ALLTOALL": "all_to_all", "BARRIER": "barrier", "SCATTER": "scatter",
    "GATHER": "gather",
}  # fmt: skip
"""By their names in torch's `HookOpName`. The others are transfers, or take no number in the group."""
_ops: Dict[int, Optional[str]] = {}
"""The same by their values, since a member of that enumeration is slow to name or to hash."""


def watch_native_calls(group: Any, log: Any) -> bool:
    """Journal a group's calls from C++ in this log. Return False if torch cannot show them."""
    return bool(_add_the_journals_hook(group, log))


def stop_watching_native_calls(group: Any) -> None:
    remove_pre_hook(group, _HOOK_ID)


@harmless
def _add_the_journals_hook(group: Any, log: Any) -> bool:
    return add_pre_hook(group, _HOOK_ID, functools.partial(_journal_native_calls, log))


@harmless
def _journal_native_calls(log: Any, arguments: Any) -> None:
    if threading.get_ident() in CALLERS or not (log.is_journaled and log.is_hooked):
        return
    number = arguments.name.value
    if number not in _ops:
        _ops[number] = _COLLECTIVES.get(arguments.name.name)
    op = _ops[number]
    if op is not None:
        JOURNAL.add(log.series, (op, None, None), sys._getframe(1).f_back, None)
