"""What the probe keeps of a group that its process has joined beside its own world. `side_groups.py` finds them."""

import collections
import sys
import threading
import time
from typing import Any, Deque, Dict, Optional

from .call_stacks import stack_from
from .devices import note_devices
from .group_logs import Log
from .layer_hooks import put_layer_hooks_back
from .recorder import Entry, describe
from .state import STATE, Json

_MAX_RECORDS = 256
_RING = 128
_TRANSFERS = ("send", "recv")
_FREE_SAVING_S = 1.0
_SAVING_SHARE = 0.002
"""Writing down a group's calls before they are made may take `_FREE_SAVING_S`, and this share of the group's life."""


class SideRecord:
    """One group, or a store on which none has been made yet. It holds no object of the job's."""

    def __init__(self, address: str, name: str, backend: Optional[str], member: Any, size: Any) -> None:
        self.address = address
        self.name = name
        self.backend = backend
        self.member = member if type(member) is int and member >= 0 else None
        self.size = size if type(size) is int and size > 0 else None
        self.stage = "connected"
        self.log = Log(name, name, backend or "", trials=0)
        self.recent: Deque[Json] = collections.deque(maxlen=_RING)
        self.waits: Dict[int, Json] = {}
        self._made_at = time.monotonic()
        self._saving_s = 0.0
        self._note_place()
        # A group takes the place of the record of its store, and of an earlier group with its name.
        store = STATE.side_records.get((address, ""))
        if store is not None and store.backend is None:
            STATE.side_records.pop((address, ""), None)
        if len(STATE.side_records) >= _MAX_RECORDS:
            STATE.side_records.pop(next(iter(STATE.side_records)), None)
        STATE.side_records[address, name] = self
        put_layer_hooks_back()  # Another thread may make a group while the model steps.

    def _note_place(self) -> None:
        self.stack = stack_from(sys._getframe())
        self.thread = threading.get_ident()
        self.time = time.time()
        self.engine_call = STATE.engine.calls_begun

    def begin_to_join(self) -> None:
        self.stage = "joining"
        self.waits[self.thread] = {"thread": self.thread, "call": {"op": "rendezvous", "stack": self.stack}}
        STATE.save()

    def end_joining(self, has_a_group: bool) -> None:
        self.stage = "joined" if has_a_group else "connected"
        self.waits.clear()
        STATE.save()

    def issue(self, op: str, data: Any, route: Any) -> Entry:
        """Note a call. `route` has the arguments after its first."""
        self._note_place()
        STATE.side_records[self.address, self.name] = self  # A failed attempt to make it again has taken its place.
        _, shape, dtype = describe(op, data)
        if shape is not None and not all(type(size) is int for size in shape):
            shape = None
        call = {"op": op, "shape": shape, "dtype": dtype}
        wait: Json = {"call": dict(call, stack=self.stack), "peer": _peer_of(op, route)}
        if op not in _TRANSFERS:
            self.recent.append(call)
            self.log.issued += 1
            wait["seq"] = self.log.issued
        if not self.log.used:
            note_devices()
        if self.backend == "gloo" and op == "broadcast" and wait["peer"] != self.member:
            self.waits[self.thread] = dict(wait, thread=self.thread)
            self._save_before_receiving()
        STATE.transfers += self.thread == STATE.trainer
        return _SideEntry(self, op, wait)

    def _save_before_receiving(self) -> None:
        """Gloo aborts a process that is sent more than it has room for, and so nothing can be written afterwards."""
        began = time.monotonic()
        if self._saving_s < _FREE_SAVING_S + _SAVING_SHARE * (began - self._made_at):
            STATE.save()
            self._saving_s += time.monotonic() - began

    def describe(self) -> Json:
        fields = ("address", "name", "stage", "size", "member", "backend", "stack", "thread", "time", "engine_call")
        described = {name: getattr(self, name) for name in fields}
        return dict(described, issued=self.log.issued, recent=list(self.recent), waits=list(self.waits.values()))


class _SideEntry(Entry):
    """Inside `with`, the thread waits in the call. That is no part of the history of the process's own world."""

    def __init__(self, record: SideRecord, op: str, wait: Json) -> None:
        super().__init__(record.log, op)
        self._waits = record.waits
        self._wait = wait

    def __enter__(self) -> None:
        thread = threading.get_ident()
        self._waits[thread] = dict(self._wait, thread=thread)

    def __exit__(self, *error: Any) -> None:
        self._waits.pop(threading.get_ident(), None)


def _peer_of(op: str, route: Any) -> Optional[int]:
    if not route or (op != "broadcast" and op not in _TRANSFERS):
        return None
    peer = getattr(route[0], "rootRank", route[0])
    return peer if type(peer) is int else None
