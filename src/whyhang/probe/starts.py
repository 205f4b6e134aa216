"""Whether a GPU has come to each of its collectives, where the Flight Recorder cannot say.

With TORCH_NCCL_ENABLE_TIMING=1, the old NCCL backend's entries say "started". Those of nccl2 never do, and no method of
its `Work` tells (torch 2.15, 2.16). So under that setting, and only then, the probe records a CUDA event on the
caller's stream before each operation. Once the event has happened, no earlier kernel stands in the operation's way.
"""

import _thread
import ctypes
import functools
import sys
from typing import Any, Dict, List, Optional, Tuple

from .patching import harmless
from .pre_hooks import add_pre_hook
from .state import STATE, is_switched_on

_HOOK_ID = 0x77687969
_EVENTS_KEPT = 1024
"""The events kept for each group. A host cannot get further ahead of its device than CUDA's queue is long."""
_QUERY_DEADLINE_S = 0.3
_HAPPENED = {0: True, 600: False}
"""What the driver's results CUDA_SUCCESS and CUDA_ERROR_NOT_READY say of an event. Any other tells nothing."""


class _Marks:
    """The events of one group. They are used again in turn."""

    def __init__(self) -> None:
        self.events: Dict[Tuple[int, int], Any] = {}
        """The CUDA events, by device and slot."""
        self.latest: Dict[int, Tuple[int, Any]] = {}
        """The latest operation's `op_id` and its event, by slot."""


_marks: Dict[str, _Marks] = {}
_querying = _thread.allocate_lock()


@harmless
def _record_starts(marks: _Marks, call: Any) -> None:
    tensors = call.input_tensors or call.output_tensors
    if not tensors or not tensors[0].is_cuda:
        return
    cuda = sys.modules["torch.cuda"]
    if STATE.capturing or cuda.is_current_stream_capturing():
        return
    device = tensors[0].device.index
    slot = call.op_id % _EVENTS_KEPT
    if (device, slot) not in marks.events:
        marks.events[device, slot] = cuda.Event()
    event = marks.events[device, slot]
    marks.latest.pop(slot, None)
    event.record(cuda.current_stream(device))
    marks.latest[slot] = (call.op_id, event)


@harmless
def watch_starts(group: Any, name: str) -> None:
    """Mark each operation of a new group, if the user has asked torch to time them."""
    marks = _Marks()
    is_timed = is_switched_on("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
    if is_timed and add_pre_hook(group, _HOOK_ID, functools.partial(_record_starts, marks)):
        _marks[name] = marks


def reached() -> Dict[str, Dict[int, bool]]:
    """Return, by group and `op_id`, whether the GPU has come to the operation. Empty if CUDA cannot be asked in time.

    A query can block, so it is made without the GIL, on a thread that nothing waits for beyond the deadline.
    """
    if not _marks or not STATE.joined or not _querying.acquire(False):
        return {}
    answers: List[Dict[str, Dict[int, bool]]] = []
    answered = _thread.allocate_lock()
    answered.acquire()

    def ask() -> None:
        try:
            answers.append(_query_starts() or {})
        finally:
            _querying.release()
            answered.release()

    _thread.start_new_thread(ask, ())
    answered.acquire(timeout=_QUERY_DEADLINE_S)
    return answers[0] if answers else {}


@harmless
def _query_starts() -> Dict[str, Dict[int, bool]]:
    driver = ctypes.CDLL("libcuda.so.1")  # Unlike the runtime, the driver makes no context for a new thread.
    found: Dict[str, Dict[int, bool]] = {}
    for name, marks in list(_marks.items()):
        found[name] = {}
        for slot, mark in list(marks.latest.items()):
            happened = _query(driver, mark[1])
            if happened is not None and marks.latest.get(slot) is mark:
                found[name][mark[0]] = happened
    return found


def _query(driver: Any, event: Any) -> Optional[bool]:
    with STATE.capture_lock:  # A query from any thread spoils the capture of a CUDA graph.
        if STATE.capturing:
            return None
        return _HAPPENED.get(driver.cuEventQuery(ctypes.c_void_p(event.cuda_event)))
