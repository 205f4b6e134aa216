"""The probe's own history: sends and receives always, and collectives until a Flight Recorder is seen to have them.

It wraps the methods of `ProcessGroup`. Wrapping `torch.distributed`'s functions would break torch.compile.
"""

import sys
import threading
import time
import weakref
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from . import flight
from .call_stacks import stack_from
from .devices import note_devices
from .dropped_handles import note_awaited, watch_handles
from .errors import record_errors
from .group_logs import RING, Log
from .handling import note_handling
from .journal import JOURNAL, Operation
from .native_calls import watch_native_calls
from .patching import Function, harmless, replace
from .pre_hooks import CALLERS
from .starts import watch_starts
from .state import STATE, Json, is_torch_unknown

_TRIALS = 3
SYNCHRONOUS = ("gloo", "mpi", "shm")
_TRANSFERS = ("send", "recv")
# The operation's name, and which argument gives its size.
_METHODS = {
    "send": ("send", 0), "recv": ("recv", 0), "recv_anysource": ("recv", 0),
    "allreduce": ("all_reduce", 0), "allreduce_coalesced": ("all_reduce", 0), "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0), "barrier": ("barrier", 0), "allgather": ("all_gather", 0), "gather": ("gather", 1),
    "_allgather_base": ("all_gather", 1), "all_gather_single": ("all_gather", 1), "scatter": ("scatter", 0),
    "reduce_scatter": ("reduce_scatter", 1), "_reduce_scatter_base": ("reduce_scatter", 1),
    "reduce_scatter_single": ("reduce_scatter", 1), "alltoall": ("all_to_all", 1), "alltoall_base": ("all_to_all", 1),
    "all_to_all_single": ("all_to_all", 1),
}  # fmt: skip
_dtype_names: Dict[Any, str] = {}
HOOKS: Dict[Tuple[type, str], Tuple[Any, Function]] = {}
"""Each hooked method of a group or a work, by its class and its name: what it was, and our wrapper."""


class Unseen(NamedTuple):
    """Stands for tensors that the probe is not shown."""

    device: Any
    shape: Optional[Tuple[int, ...]] = None
    dtype: Any = None


class Entry:
    """An operation. Inside `with`, the thread waits in it."""

    def __init__(self, log: Log, op: str) -> None:
        self.log = log
        self.op = op
        self.time = time.time()
        self.peer: Optional[int] = None
        self.seq: Optional[int] = None
        self.call: Any = None
        self.presumed = False
        self.is_first = not log.used
        log.used = True
        self.enqueued_before: Optional[Dict[str, int]] = None

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._outer = RECORDER.waits.get(thread)  # A backward pass may make collectives of its own.
        RECORDER.waits[thread] = self

    def __exit__(self, *error: Any) -> None:
        if self._outer is None:
            RECORDER.waits.pop(threading.get_ident(), None)
        else:
            RECORDER.waits[threading.get_ident()] = self._outer


class _NoEntry:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        pass


NO_ENTRY = _NoEntry()


class Recorder:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.groups: "weakref.WeakKeyDictionary[Any, Dict[str, Log]]" = weakref.WeakKeyDictionary()
        """Each group's logs, by type of device."""
        self.recorded_logs: "Dict[int, Tuple[weakref.ref[Any], Log]]" = {}
        """By a group's `id`: that group and its log, if it has only one and a Flight Recorder keeps its history."""
        self.logs: Dict[str, Log] = {}
        self.waits: Dict[int, Entry] = {}
        self.on_device = False
        self.works: Dict[int, Entry] = {}
        JOURNAL.reset()

    def add(self, group: Any, name: str, backend: str) -> Dict[str, Log]:
        # A group written in Python may pass its calls to another, under whose name a Flight Recorder then has them.
        is_torchs = type(group).__module__.startswith("torch.")
        devices = getattr(group, "_device_types", ()) if is_torchs else ()  # From torch 2.0.
        backends = {device.type: _name_of(group._get_backend(device)) for device in devices} or {"": backend}
        logs: Dict[str, Log] = {}
        # On a torch that we do not know, our history goes on, and the supervisor holds the recorder against it.
        trials = _TRIALS if is_torchs and not is_torch_unknown() else 0
        for kind in set(backends.values()):
            beside_another = kind == backends.get("cpu") and len(set(backends.values())) > 1
            logs[kind] = Log(f"{name}/{kind}" if beside_another else name, name, kind, trials)
            self.logs[logs[kind].name] = logs[kind]
        STATE.backends.update(logs)
        _watch_calls_for_the_journal(group, logs, backends)
        self.review_journals()
        if any(kind in flight.HOOKED_NCCL for kind in logs):
            watch_starts(group, name)
        # A job that only communicates from C++ shows us no tensor to tell by.
        self.on_device |= not any(kind in SYNCHRONOUS for kind in logs)
        self.groups[group] = {device: logs[kind] for device, kind in backends.items()}
        return self.groups[group]

    def adopt(self, group: Any) -> Optional[Dict[str, Log]]:
        """`split_group` and its like make groups out of sight, but torch lists them all (1.3 to 2.16)."""
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        name = c10d._pg_names.get(group)
        places = c10d._pg_group_ranks.get(group)
        if name is None or not places:
            return None
        STATE.members[name] = sorted(places, key=places.get)
        STATE.unsaved = True
        return self.add(group, name, str(c10d._pg_map[group][0]).lower())

    def log_of(self, group: Any, data: Any) -> Optional[Log]:
        logs = self.groups.get(group) or self.adopt(group)
        if logs is None:
            return None
        log = next(iter(logs.values()))
        if len(logs) > 1:
            return logs.get(getattr(getattr(_first(data), "device", None), "type", ""), log)
        return log

    def issue(self, group: Any, op: str, data: Any, route: Any, counts: bool) -> Optional[Entry]:
        if STATE.side_records and group in STATE.side_groups:
            is_from_python = counts and type(data) is not Unseen  # Only those calls are seen on every member.
            return STATE.side_groups[group].issue(op, data, route) if is_from_python else None
        log = self.log_of(group, data)
        if log is None:
            return None
        STATE.calls += op not in _TRANSFERS
        # The hook writes down each call that torch makes from C++, for which our one entry only stands.
        is_journaled = log.is_journaled and counts and not (log.is_hooked and type(data) is Unseen)
        if log.recorded and op not in _TRANSFERS:
            if log.device is None:
                self.recorded_logs[id(group)] = (weakref.ref(group), log)
            if is_journaled:
                JOURNAL.add(log.series, describe(op, data), sys._getframe(3), log.next_by_torchs_count(group))
            return None
        thread = threading.get_ident()
        outer = self.waits.get(thread)
        if outer is not None and outer.log is log and not outer.presumed:
            return None  # One method calls another.
        STATE.transfers += thread == STATE.trainer and counts
        entry = Entry(log, op)
        if log.backend not in SYNCHRONOUS:
            self.on_device = True
            STATE.captured_collectives |= bool(STATE.capturing)
        if op in _TRANSFERS:
            members = STATE.members.get(log.group, [])
            peer, tag = route if len(route) == 2 else (None, None)
            entry.peer = members[peer] if isinstance(peer, int) and 0 <= peer < len(members) else None
            log.has_known_routes &= entry.peer is not None and isinstance(tag, int)
            log.transfers += 1
            if log.backend == "gloo" and log.has_known_routes:
                ends = (STATE.rank, entry.peer) if op == "send" else (entry.peer, STATE.rank)
                series = JOURNAL.series(f"{log.name}/{ends[0]}>{ends[1]}:{tag}")
                JOURNAL.add(series, describe(op, data), sys._getframe(3))
            return entry
        operation = describe(op, data)
        stack = stack_from(sys._getframe(3))
        entry.call = (*operation, stack)
        if is_journaled:
            JOURNAL.add(log.series, operation, None, log.next_by_torchs_count(group), stack)
        entry.seq = log.issued = log.issued + 1
        log.recent.append(entry.call)
        if entry.seq == 1:
            note_devices()
        if log.trials and counts:
            entry.enqueued_before = _ask_the_flight_recorder(log)
        return entry

    def withdraw(self, entry: Entry) -> None:
        if entry.log.issued == entry.seq:
            entry.log.issued -= 1
            entry.log.recent.pop()

    def returned(self, entry: Entry, work: Any) -> None:
        log = entry.log
        if entry.enqueued_before is not None:
            log.trials = max(log.trials - 1, 0)
            log.recorded |= _ask_the_flight_recorder(log) not in (None, entry.enqueued_before)
        if work is not None:
            if len(self.works) > RING:
                self.works.clear()
            self.works[id(work)] = entry  # By `id`, since keeping the work would keep its tensors.
            _wrap(work, "wait", _waiting)
            if entry.peer is not None and log.backend == "gloo":
                watch_handles(work, log.name, entry.op, entry.peer)

    def forget(self, work: Any) -> Optional[Entry]:
        note_awaited(work)
        return self.works.pop(id(work), None)

    def review_journals(self) -> None:
        for log in list(self.logs.values()):
            log.review_journal()

    def first_calls(self) -> Dict[int, float]:
        """Return the wall time at which each thread that is in a group's first call began it."""
        return {thread: entry.time for thread, entry in list(self.waits.items()) if entry.is_first}

    def snapshot(self) -> Json:
        places: Dict[Any, int] = {}
        logs = [
            {
                "name": log.name,
                "group": log.group,
                "backend": log.backend,
                "is_a_librarys": log.is_a_librarys,
                "issued": log.issued if _is_counted(log) else None,
                "recent": [places.setdefault(call, len(places)) for call in list(log.recent) if _is_counted(log)],
            }
            for log in list(self.logs.values())
        ]
        fields = ("op", "time", "peer", "seq", "call", "presumed")
        waits = [
            dict({name: getattr(entry, name) for name in fields}, group=entry.log.name, thread=thread)
            for thread, entry in list(self.waits.items())
        ]
        waits += filter(None, map(_open_call_of, list(self.logs.values())))
        return {"on_device": self.on_device, "groups": logs, "calls": list(places), "waits": waits}


RECORDER = Recorder()


def _watch_calls_for_the_journal(group: Any, logs: Dict[str, Log], backends: Dict[str, str]) -> None:
    """A hook does not say which of a group's backends takes a call from C++. It is nearly always NCCL."""
    for device, kind in backends.items():
        logs[kind].device = device if len(logs) > 1 else None
    on_nccl = next((log for kind, log in logs.items() if kind.startswith("nccl")), None)
    if on_nccl is not None and watch_native_calls(group, on_nccl):
        for log in logs.values():
            log.is_hooked = True


def _open_call_of(log: Log) -> Optional[Json]:
    open_call, seq = log.open_call, log.issued
    if open_call is None:
        return None
    thread, began_at, (op, *_), args, place = open_call
    data = args[place] if place is not None and place < len(args) else None
    call = (*describe(op, data), ())
    return {"op": op, "time": began_at, "seq": seq, "call": call, "group": log.name, "thread": thread}


def _name_of(backend: Any) -> str:
    """Return a backend's own name: one that is registered under another name may be gloo."""
    try:
        return str(backend.name()).lower()
    except RuntimeError:  # A backend need not have a name.
        return type(backend).__name__.lower()


def _is_counted(log: Log) -> bool:
    replayed = STATE.captured_collectives and log.backend not in SYNCHRONOUS
    if log.is_a_librarys:
        return not (replayed or "collectives" in STATE.unmatched or "record a librarys collectives" in STATE.failures)
    return not (log.recorded or replayed or STATE.lost_count or "record collectives" in STATE.failures)


def _first(data: Any) -> Any:
    while isinstance(data, (list, tuple)) and data and not isinstance(data, Unseen):
        data = data[0]
    return data


def describe(op: str, data: Any) -> Operation:
    while type(data) in (list, tuple) and len(data) == 1:
        data = data[0]
    if op == "all_gather" and isinstance(data, list) and hasattr(_first(data), "numel"):
        # NCCL gathers inputs of unequal sizes (torch 2.4, 2.14). What every rank must agree on is the outputs.
        sizes = [output.numel() for output in data]
        data = data[0] if len(set(sizes)) == 1 else Unseen(None, (sum(sizes),), data[0].dtype)
    dtype = getattr(data, "dtype", None)
    if dtype is None:
        return op, None, None
    if dtype not in _dtype_names:
        _dtype_names[dtype] = str(dtype).rpartition(".")[2]
    return op, tuple(data.shape), _dtype_names[dtype]


@harmless
def _ask_the_flight_recorder(log: Log) -> Optional[Dict[str, int]]:
    enqueued = flight.enqueued(log.backend)
    log.trials *= enqueued is not None
    return enqueued


@harmless
def record_collectives(group: Any, op: str, data: Any, route: Any = (), counts: bool = True) -> Optional[Entry]:
    """A transfer's `route` is its peer and tag. Without `counts`, the call may turn out to be no collective."""
    known = RECORDER.recorded_logs.get(id(group))
    if known is None or known[0]() is not group or op in _TRANSFERS or type(data) is Unseen:
        return RECORDER.issue(group, op, data, route, counts)
    # Nearly every call goes this way. It comes with cold caches, in which each function costs microseconds.
    STATE.calls += 1
    log = known[1]
    if log.is_journaled:
        JOURNAL.add(log.series, describe(op, data), sys._getframe(3), log.next_by_torchs_count(group))
    return None


@harmless
def record_returns(entry: Optional[Entry], work: Any = None) -> None:
    if entry is not None:
        RECORDER.returned(entry, work)


def _wrap(instance: Any, method: str, make: Function) -> None:
    owner = next((kind for kind in type(instance).__mro__ if method in vars(kind)), None)
    if owner is not None and not hasattr(vars(owner)[method], "_whyhang"):
        original = vars(owner)[method]
        replace(owner, method, make)
        HOOKS[owner, method] = (original, vars(owner)[method])


def _named(function: Function, name: str) -> Function:
    """pybind11 tells a subclass's call to its base from a fresh call by the name of the innermost function."""
    if hasattr(function.__code__, "replace"):
        function.__code__ = function.__code__.replace(co_name=name)
    return function


def _issuing(name: str, op: str, place: int) -> Function:
    def make(original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            data = args[place] if len(args) > place else kwargs.get("opts")  # A barrier's options name its device.
            entry = record_collectives(self, op, data, args[1:])
            thread = threading.get_ident()
            if STATE.handling or sys.exc_info()[1] is not None:
                note_handling(sys.exc_info()[1], "waiting", thread, 1)
            try:
                CALLERS.add(thread)
                if entry is None:
                    work = original(self, *args, **kwargs)
                else:
                    with entry:  # NCCL makes a communicator in the first call, before torch records anything.
                        work = original(self, *args, **kwargs)
            finally:
                CALLERS.discard(thread)
            if entry is not None:
                record_returns(entry, work)
            elif id(work) in RECORDER.works:  # An earlier one had its address.
                RECORDER.forget(work)
            return work

        return _named(method, name)

    return make


def _waiting(original: Function) -> Function:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            entry = RECORDER.forget(self)
            if entry is None:
                return original(self, *args, **kwargs)
            with entry:
                return original(self, *args, **kwargs)
        except RuntimeError as error:  # A rank that has lost a peer is no culprit, however it goes on to end.
            record_errors(error, "caught")
            raise

    return wait


def watch_group(group: Any, name: str, backend: str) -> None:
    RECORDER.add(group, name, backend)
    watch_methods_of(group)


def watch_methods_of(group: Any) -> None:
    for method, (op, place) in _METHODS.items():
        _wrap(group, method, _issuing(method, op, place))


def sequence_numbers() -> List[int]:
    """Torch's own counts, for the groups that run on a device."""
    groups = list(RECORDER.groups.items())
    return [
        group._get_sequence_number_for_group()
        for group, logs in groups
        if any(log.backend not in SYNCHRONOUS for log in logs.values())
    ]
