"""DDP communicates from C++, out of sight, so the probe's own history has each of its steps as one all_reduce."""

import sys
import weakref
from typing import Any, Dict, Optional, Tuple

from .group_logs import Log
from .journal import JOURNAL
from .native_calls import stop_watching_native_calls
from .patching import Function, harmless, replace
from .recorder import NO_ENTRY, RECORDER, Entry, Unseen, describe, record_collectives, record_returns
from .state import STATE

_BROADCASTS = (
    "_broadcast_coalesced",
    "_dist_broadcast_coalesced",
    "_verify_model_across_ranks",
    "_verify_params_across_processes",
)


class _Model:
    def __init__(self, group: Any, gradients: Unseen, log: Log) -> None:
        self.group = weakref.ref(group)
        self.gradients = gradients
        self.log = log
        self.reduction = describe("all_reduce", gradients)
        self.rebuilt = False


_models: Dict[int, _Model] = {}
"""The DDP models, by the `id` of their reducers."""
_armed: Optional[_Model] = None
_reducing: Tuple[Optional[_Model], int] = (None, 0)
"""The model whose reduction was last recorded, and how many backward passes had been made before that one."""


@harmless
def _record_models(model: Any) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    reducer = getattr(model, "reducer", None)
    _models.pop(id(reducer), None)
    if not weights or reducer is None:
        return
    gradients = Unseen(weights[0].device, (sum(weight.numel() for weight in weights),), weights[0].dtype)
    log = RECORDER.log_of(model.process_group, gradients)
    if log is not None and log.is_hooked:
        for each in RECORDER.groups[model.process_group].values():
            each.is_hooked = False
        stop_watching_native_calls(model.process_group)
    if log is not None and (log.is_journaled or not log.recorded):
        _models[id(reducer)] = _Model(model.process_group, gradients, log)
        _watch_reducers(type(reducer), log.recorded)


@harmless
def _record_broadcasts(group: Any, tensors: Any) -> Optional[Entry]:
    device = getattr(tensors[0], "device", None) if isinstance(tensors, (list, tuple)) and tensors else None
    return record_collectives(group, "broadcast", Unseen(device))


def _record(model: _Model, op: str, counts: bool) -> Optional[Entry]:
    group = model.group()
    if group is None:
        return None
    data = model.gradients if op == "all_reduce" else Unseen(model.gradients.device)
    return record_collectives(group, op, data, (), counts)


@harmless
def record_reductions() -> Optional[Entry]:
    """Record the reduction of the backward pass that is about to begin, as one call that stands for all its buckets."""
    global _armed, _reducing
    if _armed is None:
        return None
    model = _armed
    _armed = None
    _reducing = (model, STATE.backwards)
    log = model.log
    if log.recorded:
        if log.is_journaled:
            JOURNAL.add(log.series, model.reduction, sys._getframe(3))  # Past the guard and the wrapper.
        return None
    entry = _record(model, "all_reduce", True)
    if entry is not None:
        entry.presumed = True
    return entry


@harmless
def note_failed_backward(error: Exception) -> None:
    """A pass that fails has not made its reduction, unless the error is from that. Gloo's errors name its files."""
    global _reducing
    model, backwards = _reducing
    _reducing = (None, 0)
    if model is not None and backwards == STATE.backwards and "/gloo/" not in str(error):
        model.log.series.withdraw()


def _watch_reducers(kind: type, is_recorded: bool) -> None:
    """Hook the reducers. That waits until a model needs it, since they are called in every step."""

    def preparing(original: Function) -> Function:
        def prepare_for_backward(self: Any, *args: Any) -> Any:
            global _armed
            _armed = _models.get(id(self))
            return original(self, *args)

        return prepare_for_backward

    def rebuilding(original: Function) -> Function:
        """Every forward calls this, and one, usually the second, broadcasts. Only its result says which."""

        def rebuild_buckets(self: Any, *args: Any) -> Any:
            model = _models.get(id(self))
            if model is None or model.rebuilt:
                return original(self, *args)
            entry = _record(model, "broadcast", False)
            with entry or NO_ENTRY:
                model.rebuilt = original(self, *args)
            if entry is not None and not model.rebuilt:
                RECORDER.withdraw(entry)
            return model.rebuilt

        return rebuild_buckets

    replace(kind, "prepare_for_backward", preparing)
    if not is_recorded:
        replace(kind, "_rebuild_buckets", rebuilding)


@harmless
def watch_ddp(torch: Any) -> None:
    def constructing(original: Function) -> Function:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _record_models(self)

        return init

    def broadcasting(original: Function) -> Function:
        def broadcast(*args: Any, **kwargs: Any) -> Any:
            entry = _record_broadcasts(*args[:2]) if len(args) > 1 else None
            with entry or NO_ENTRY:
                result = original(*args, **kwargs)
            record_returns(entry)
            return result

        return broadcast

    def shadowing(original: Function) -> Function:
        """Under `join`, a rank that has run out answers each bucket from Python, and so counts differently."""

        def match(*args: Any, **kwargs: Any) -> Any:
            STATE.lost_count = STATE.unsaved = True
            RECORDER.review_journals()
            return original(*args, **kwargs)

        return match

    replace(torch.nn.parallel.DistributedDataParallel, "_match_all_reduce_for_bwd_pass", shadowing)
    replace(torch.nn.parallel.DistributedDataParallel, "__init__", constructing)
    for name in _BROADCASTS:
        replace(torch.distributed, name, broadcasting)
