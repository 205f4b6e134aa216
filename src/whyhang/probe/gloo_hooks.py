"""Taking the hooks off torch's collectives while a worker serves a model whose layers meet on gloo.

vLLM 0.32 does that on a CPU without AVX-512, where the hooks would cost a small model 5% of its tokens. The Flight
Recorder keeps the history of those calls. What is lost is the journal.
"""

from typing import List, Tuple

from .patching import harmless, swap
from .recorder import HOOKS, RECORDER
from .state import STATE

_TRANSFERS = ("send", "recv", "recv_anysource")
_taken_off: List[Tuple[type, str]] = []


def _is_spare(name: str) -> bool:
    """Whether a method can do without its hook. Only the hooks show a send or a receive, and the wait for one."""
    if name == "wait":
        return not any(log.transfers for log in list(RECORDER.logs.values()))
    return name not in _TRANSFERS


@harmless
def take_gloo_hooks_off() -> None:
    used = [log for log in list(RECORDER.logs.values()) if log.issued and not log.is_a_librarys]
    if RECORDER.on_device or STATE.side_records or not all(log.recorded for log in used):
        return
    STATE.note_journal_stop("engine")
    if not STATE.lost_count:
        STATE.lost_count = STATE.unsaved = True
        RECORDER.review_journals()
    for (owner, name), (original, wrapper) in list(HOOKS.items()):
        if _is_spare(name) and swap(owner, name, wrapper, original):
            _taken_off.append((owner, name))


@harmless
def put_gloo_hooks_back() -> None:
    while _taken_off:
        owner, name = _taken_off.pop()
        original, wrapper = HOOKS[owner, name]
        swap(owner, name, original, wrapper)
