"""The probe's own history: sends and receives always, and collectives where torch has no Flight Recorder.

It wraps the methods of `ProcessGroup`. Wrapping `torch.distributed`'s functions would break torch.compile.
"""

import collections
import sys
import threading
import time
from typing import Any, Deque, Dict, List, Optional, Set, Tuple

from .patching import Function, harmless, replace
from .state import MAX_FRAMES, STATE, Json, frames_from, place_of

RING = 2000
_Gradients = collections.namedtuple("_Gradients", "shape dtype is_cuda")
_TRANSFERS = {"send": ("send", 0), "recv": ("recv", 0), "recv_anysource": ("recv", 0)}
# The operation's name, and which argument is its input.
_COLLECTIVES = {
    "allreduce": ("all_reduce", 0), "allreduce_coalesced": ("all_reduce", 0), "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0), "barrier": ("barrier", 0), "allgather": ("all_gather", 1), "gather": ("gather", 1),
    "_allgather_base": ("all_gather", 1), "all_gather_single": ("all_gather", 1), "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", 1), "_reduce_scatter_base": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1), "alltoall": ("all_to_all", 1), "alltoall_base": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
}  # fmt: skip
_DDP_BROADCASTS = (
    "_broadcast_coalesced",
    "_dist_broadcast_coalesced",
    "_verify_model_across_ranks",
    "_verify_params_across_processes",
)


class Recorder:
    def __init__(self) -> None:
        self.keeps_collectives = False
        self.reset()

    def reset(self) -> None:
        self.groups: Dict[int, Tuple[str, str]] = {}
        self.recent: Dict[str, Deque[Any]] = collections.defaultdict(lambda: collections.deque(maxlen=RING))
        self.issued: Dict[str, int] = {}
        self.on_device = False
        self._calls: Dict[Any, Any] = {}
        self._works: Dict[int, Json] = {}
        self._waits: Dict[int, Json] = {}
        self._reducers: Dict[int, Tuple[int, Any]] = {}
        self._rebuilt: Set[int] = set()
        self._armed: Optional[Tuple[int, Any]] = None

    def issue(self, group_id: int, op: str, data: Any, peer: Any, counts: bool) -> Optional[Json]:
        if group_id not in self.groups:
            return None
        name, thread = self.groups[group_id][0], threading.get_ident()
        STATE.transfers += thread == STATE.trainer and counts
        entry = {"group": name, "op": op, "thread": thread, "time": time.time()}
        if op in ("send", "recv"):
            members = STATE.members.get(name, [])
            entry["peer"] = members[peer] if isinstance(peer, int) and 0 <= peer < len(members) else None
            return entry
        entry["call"] = self._call(op, *self._describe(None if op == "barrier" else data))
        entry["seq"] = self.issued[name] = self.issued.get(name, 0) + 1
        self.recent[name].append(entry["call"])
        return entry

    def withdraw(self, entry: Json) -> None:
        if self.issued.get(entry["group"]) == entry["seq"]:
            self.issued[entry["group"]] -= 1
            self.recent[entry["group"]].pop()

    def _call(self, *what: Any) -> Any:
        """Line numbers are dear, so a stack is known again by its code objects, which are kept, and its offsets."""
        frame: Any = sys._getframe(3)
        key = list(what)
        while frame is not None and len(key) < 2 * MAX_FRAMES:
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        known = self._calls.get(tuple(key))
        if known is None:
            if len(self._calls) > RING:
                self._calls.clear()
            frames = frames_from(sys._getframe())
            known = self._calls[tuple(key)] = (*what, tuple(map(place_of, frames))), [f.f_code for f in frames]
        return known[0]

    def _describe(self, data: Any) -> Tuple[Optional[Tuple[int, ...]], Optional[str]]:
        while isinstance(data, (list, tuple)) and len(data) == 1:
            data = data[0]
        if not hasattr(data, "dtype"):
            return None, None
        self.on_device |= data.is_cuda
        return tuple(data.shape), str(data.dtype).rpartition(".")[2]

    def started(self, work: Any, entry: Json) -> None:
        """By `id`, since keeping the work would keep its tensors."""
        if len(self._works) > RING:
            self._works.clear()
        self._works[id(work)] = entry
        replace(next(kind for kind in type(work).__mro__ if "wait" in vars(kind)), "wait", _waiting)

    def during(self, entry: Optional[Json], function: Function, *args: Any, **kwargs: Any) -> Any:
        if entry is None:
            return function(*args, **kwargs)
        thread = threading.get_ident()
        outer = self._waits.get(thread)  # A backward pass may make collectives of its own.
        self._waits[thread] = entry
        try:
            return function(*args, **kwargs)
        finally:
            if outer is None:
                self._waits.pop(thread, None)
            else:
                self._waits[thread] = outer

    def snapshot(self) -> Json:
        places: Dict[Any, int] = {}
        groups = [
            {
                "name": name,
                "backend": backend,
                "issued": self.issued.get(name, 0),
                "recent": [places.setdefault(call, len(places)) for call in list(self.recent.get(name, ()))],
            }
            for name, backend in list(self.groups.values())
        ]
        waits = [{**entry, "thread": thread} for thread, entry in list(self._waits.items())]
        return {
            "complete": self.keeps_collectives and not STATE.lost_count,
            "on_device": self.on_device,
            "groups": groups,
            "calls": list(places),
            "waits": waits,
        }


RECORDER = Recorder()


@harmless
def _record_collectives(group_id: int, op: str, data: Any, peer: Any = None, counts: bool = True) -> Optional[Json]:
    return RECORDER.issue(group_id, op, data, peer, counts)


@harmless
def _record_waits(work: Any, entry: Optional[Json]) -> None:
    if entry is not None and work is not None:
        RECORDER.started(work, entry)


@harmless
def _record_models(model: Any) -> None:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    total = sum(weight.numel() for weight in weights)
    gradients = _Gradients((total,), weights[0].dtype, weights[0].is_cuda) if weights else None
    reducer = id(getattr(model, "reducer", None))
    RECORDER._reducers[reducer] = id(getattr(model, "process_group", None)), gradients
    RECORDER._rebuilt.discard(reducer)


def _issuing(op: str, place: int) -> Function:
    def make(original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            data, peer = args[place] if len(args) > place else None, args[1] if len(args) > 2 else None
            entry = _record_collectives(id(self), op, data, peer)
            work = original(self, *args, **kwargs)
            _record_waits(work, entry)
            return work

        return method

    return make


def _waiting(original: Function) -> Function:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        return RECORDER.during(RECORDER._works.pop(id(self), None), original, self, *args, **kwargs)

    return wait


def watch_group(group: Any, name: str, backend: str) -> None:
    RECORDER.groups[id(group)] = name, backend
    # A job that only uses DDP shows us no tensor to tell by.
    RECORDER.on_device |= "gloo" not in backend and backend not in ("mpi", "undefined", "none", "")
    methods = {**_TRANSFERS, **_COLLECTIVES} if RECORDER.keeps_collectives else _TRANSFERS
    for method, (op, place) in methods.items():
        owner = next((kind for kind in type(group).__mro__ if method in vars(kind)), None)
        replace(owner, method, _issuing(op, place))


def keep_collectives(torch: Any) -> None:
    """DDP communicates from C++, out of sight, so each of its steps is recorded as one all_reduce."""

    def constructing(original: Function) -> Function:
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            _record_models(self)

        return init

    def preparing(original: Function) -> Function:
        def prepare_for_backward(self: Any, *args: Any) -> Any:
            RECORDER._armed = RECORDER._reducers.get(id(self))
            return original(self, *args)

        return prepare_for_backward

    def broadcasting(original: Function) -> Function:
        def broadcast(*args: Any, **kwargs: Any) -> Any:
            entry = _record_collectives(id(args[0]), "broadcast", None) if args else None
            return RECORDER.during(entry, original, *args, **kwargs)

        return broadcast

    def rebuilding(original: Function) -> Function:
        """Every forward calls this, and one, usually the second, broadcasts. Only its result says which."""

        def rebuild_buckets(self: Any, *args: Any) -> Any:
            if id(self) in RECORDER._rebuilt:
                return original(self, *args)
            entry = _record_collectives(RECORDER._reducers.get(id(self), (0,))[0], "broadcast", None, None, False)
            rebuilt = RECORDER.during(entry, original, self, *args)
            if rebuilt:
                RECORDER._rebuilt.add(id(self))
            elif entry is not None:
                RECORDER.withdraw(entry)
            return rebuilt

        return rebuild_buckets

    def shadowing(original: Function) -> Function:
        """Under `join`, a rank that has run out answers each bucket from Python, and so counts differently."""

        def match(*args: Any, **kwargs: Any) -> Any:
            STATE.lost_count = STATE.unsaved = True
            return original(*args, **kwargs)

        return match

    RECORDER.keeps_collectives = True
    replace(torch.nn.parallel.DistributedDataParallel, "_match_all_reduce_for_bwd_pass", shadowing)
    replace(torch.nn.parallel.DistributedDataParallel, "__init__", constructing)
    replace(getattr(torch.distributed, "Reducer", None), "prepare_for_backward", preparing)
    replace(getattr(torch.distributed, "Reducer", None), "_rebuild_buckets", rebuilding)
    for name in _DDP_BROADCASTS:
        replace(torch.distributed, name, broadcasting)


def run_backward(original: Function, args: List[Any], kwargs: Json) -> Any:
    armed, RECORDER._armed = RECORDER._armed, None
    entry = None if armed is None else _record_collectives(armed[0], "all_reduce", armed[1])
    if entry is not None:
        entry["presumed"] = True
    return RECORDER.during(entry, original, *args, **kwargs)
