"""Torch's Flight Recorders, found by feature and read without importing anything.

There is one for gloo (torch 2.8 on) and one for the old NCCL backend. From torch 2.15, a hook on each group fills one
more for each of its other backends, such as nccl2. A recorder's status is a few counters. Its entries cost more, and a
dump of the old NCCL's queries the CUDA event of each that is unfinished (`dump_entries`, torch 2.4 to 2.16).
"""

import contextlib
import functools
import os
import pickle
import sys
import threading
import time
from typing import Any, Dict, Iterator, List, Optional, Tuple

from .patching import harmless
from .state import FOLDER, STATE, is_switched_on, torch_version, write

_DUMPERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
HOOKED_NCCL = ("nccl2", "nccl-lazy")
"""Backends whose hook sees each operation finish. For others it may retire an entry as soon as it is issued."""
# Each with its name up to torch 2.7, and from 2.8, which warns about the old one.
_SIZES = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
_PREFIXES = ("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "TORCH_FR_DUMP_TEMP_FILE")
_ON_BY_DEFAULT = (2, 11)
_GLOO_IS_HOOKED = (2, 16)
_STILL_S = 0.2
"""Two rounds of NCCL's watchdog."""
_is_heartbeat: Dict[Tuple[str, str], bool] = {}
_saved: Dict[str, Any] = {}


def _dumpers() -> Dict[str, Any]:
    bindings = getattr(sys.modules["torch"]._C, "_distributed_c10d", None)
    found = {kind: getattr(bindings, name) for kind, name in _DUMPERS.items() if hasattr(bindings, name)}
    if "backend" in (getattr(found.get("gloo"), "__doc__", None) or ""):  # pybind11 lists the arguments there.
        for kind in STATE.backends.intersection(HOOKED_NCCL):
            found[kind] = functools.partial(found["gloo"], backend=kind)
    if _blocks_in_waits():
        return {kind: dumper for kind, dumper in found.items() if kind == "gloo"}
    return found


def _blocks_in_waits() -> bool:
    """Whether NCCL's waits block.

    From torch 2.6 that mode has no watchdog to retire entries, and the old backend's outlive their CUDA events.
    """
    return is_switched_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


@harmless
def switch_on() -> None:
    """Torch reads these at first use. They are set as late as can be, so that the user's and a framework's win."""
    version = torch_version()
    dumpers = _dumpers()
    settings = {
        _SIZES: "2000" if dumpers and version < _ON_BY_DEFAULT else None,
        _PREFIXES: os.path.join(FOLDER, "timeout_rank_") if "nccl" in dumpers else None,
    }
    for names, value in settings.items():
        if value and not any(name in os.environ for name in names):
            os.environ[names[version >= (2, 8)]] = value


def _dump(dumper: Any, entries: bool, frames: bool) -> bytes:
    try:
        return bytes(dumper(entries, frames, False))
    except TypeError:  # Before torch 2.4 it takes no arguments, and so has no cheap form.
        return bytes(dumper()) if entries else pickle.dumps({})


def _status(dumper: Any) -> Dict[str, Any]:
    return dict(pickle.loads(_dump(dumper, False, False)).get("pg_status") or {})


def enqueued(kind: str) -> Optional[Dict[str, int]]:
    """Changes with each collective that a recorder takes in. None if there is no such recorder."""
    dumper = _dumpers().get(kind)
    if dumper is None:
        return None
    counts = {key: int(group["last_enqueued_collective"]) for key, group in _status(dumper).items()}
    return {key: count for key, count in counts.items() if count >= _first_number(kind)}


def _first_number(kind: str) -> int:
    """A hook's status holds `op_id`, which starts at 0 and counts sends and receives too."""
    is_hooked = kind in HOOKED_NCCL or (kind == "gloo" and torch_version() >= _GLOO_IS_HOOKED)
    return 0 if is_hooked else 1


def has_unfinished() -> Optional[bool]:
    """On NCCL. None if there is no recorder, or nothing in it."""
    unfinished = []
    for kind, dumper in _dumpers().items():
        if kind == "gloo":
            continue
        for group in _status(dumper).values():
            finished = max(int(group["last_completed_collective"]), _first_number(kind) - 1)
            unfinished.append(int(group["last_enqueued_collective"]) > finished)
    return any(unfinished) if unfinished else None


def dump_asks_cuda() -> bool:
    dumper = _dumpers().get("nccl")
    return dumper is not None and bool(_status(dumper))


def _entries(kind: str, dumper: Any, frames: bool, hung: bool) -> Optional[bytes]:
    """None while a dump could disturb the GPU."""
    if kind != "nccl":
        return _dump(dumper, True, frames)
    # In torch 2.6, transfers and coalesced calls that were captured leave entries that outlive their events.
    if STATE.capturing or (STATE.captured_collectives and not hung):
        return None
    # Up to torch 2.13, the watchdog can free an event that the dump is about to query, unless nothing finishes.
    before = _status(dumper)
    time.sleep(_STILL_S if before else 0)
    with STATE.capture_lock:  # A query from any thread spoils the capture of a CUDA graph.
        may_dump = not STATE.capturing and (hung or not STATE.captured_collectives) and _status(dumper) == before
        return _dump(dumper, True, frames) if may_dump else None


def completed(doubt: bool) -> int:
    """A count that grows as collectives complete. With `doubt`, find out first whether they are only heartbeats."""
    total = 0
    for kind, dumper in _dumpers().items():
        counts = {key: int(group["last_completed_collective"]) for key, group in _status(dumper).items()}
        if doubt and any(count > 0 and (kind, key) not in _is_heartbeat for key, count in counts.items()):
            _find_heartbeats(kind, dumper, counts)
        total += sum(count for key, count in counts.items() if count > 0 and not _is_heartbeat.get((kind, key)))
    return total


def _find_heartbeats(kind: str, dumper: Any, counts: Dict[str, int]) -> None:
    side_threads = {str(thread.ident) for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
    side_threads.discard(str(STATE.trainer))
    issuers: Dict[str, Any] = {key: set() for key, count in counts.items() if count > 0}
    if side_threads:
        data = _entries(kind, dumper, False, False)
        if data is None:
            return
        for entry in pickle.loads(data).get("entries", ()):
            issuers.setdefault(str(entry.get("pg_id")), set()).add(entry.get("thread_id"))
    for key, threads in issuers.items():
        _is_heartbeat[kind, key] = bool(threads) and threads <= side_threads


def save(hung: bool, old_nccl: bool) -> List[str]:
    """Dump either the old NCCL backend's recorder, or all the others. Return those whose files are up to date."""
    current = []
    for kind, dumper in _dumpers().items():
        if (kind == "nccl") != old_nccl:
            continue
        mark = (os.getpid(), STATE.generation, _status(dumper))
        # A status trails its entries briefly, so the same one has to be seen twice before the dump can be spared.
        if not mark[-1] or _saved.get(kind) != (mark, mark):
            with _without_inductor():
                data = _entries(kind, dumper, True, hung)
            if data is None or not write(kind, data):
                continue
            _saved[kind] = (mark, _saved.get(kind, (None,))[0])
        current.append(kind)
    return current


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, torch asks whether it has `_inductor`, and asking imports it: 2 s and 70 MB."""
    namespace = vars(sys.modules["torch"])
    us = threading.get_ident()
    original = namespace.get("__getattr__")
    if original is None:
        yield
        return

    def lookup(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == us:
            raise AttributeError(name)
        return original(name)

    namespace["__getattr__"] = lookup
    try:
        yield
    finally:
        namespace["__getattr__"] = original
