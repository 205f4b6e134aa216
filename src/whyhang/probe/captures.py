"""CUDA graphs: when one is being captured, and whether it holds collectives, whose replays nothing records."""

from typing import Any, Dict, List, Optional

from .patching import Function, harmless, replace
from .recorder import RECORDER, sequence_numbers
from .state import STATE

_before: Dict[int, Optional[List[int]]] = {}


def _counts() -> Optional[List[int]]:
    """ProcessGroupNCCL numbers a collective that it captures, though it does not record it (torch 2.4, 2.14)."""
    try:
        return sequence_numbers()
    except (AttributeError, RuntimeError):  # The backend keeps no count.
        return None


@harmless
def _note_captures(graph: Any) -> None:
    with STATE.capture_lock:
        STATE.capturing.add(id(graph))
    _before[id(graph)] = _counts()


@harmless
def _note_ends_of_captures(graph: Any) -> None:
    if id(graph) in STATE.capturing:
        before = _before.pop(id(graph), None)
        STATE.captured_collectives |= before is None or before != _counts()
        RECORDER.review_journals()
        STATE.capturing.discard(id(graph))


@harmless
def watch_captures(torch: Any) -> None:
    def beginning(original: Function) -> Function:
        def capture_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            _note_captures(self)
            return original(self, *args, **kwargs)

        return capture_begin

    def ending(original: Function) -> Function:
        def capture_end(self: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(self, *args, **kwargs)
            finally:
                _note_ends_of_captures(self)

        return capture_end

    for kind in (getattr(torch.cuda, "CUDAGraph", None), getattr(getattr(torch, "accelerator", None), "Graph", None)):
        replace(kind, "capture_begin", beginning)
        for name in ("capture_end", "capture_end_post"):  # Torch 2.14 can end one in two halves.
            replace(kind, name, ending)
