"""Torch's Flight Recorder, found by feature and read without importing anything."""

import contextlib
import os
import pickle
import sys
import threading
from typing import Any, Dict, Iterator, Tuple

from .state import FOLDER, STATE, write

_DUMPERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_PREFIXES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_is_heartbeat: Dict[Tuple[str, str], bool] = {}
_saved: Dict[str, Any] = {}


def _dumpers() -> Dict[str, Any]:
    bindings = getattr(sys.modules["torch"]._C, "_distributed_c10d", None)
    return {kind: getattr(bindings, name) for kind, name in _DUMPERS.items() if hasattr(bindings, name)}


def records(backend: str) -> bool:
    if any(os.environ.get(name) == "0" for name in _SIZES):
        return False
    kinds = ("gloo", "nccl") if backend in ("", "undefined") else ("gloo",) if backend == "gloo" else ("nccl",)
    return backend != "mpi" and any(kind in _dumpers() for kind in kinds)


def switch_on(version: Tuple[int, ...]) -> None:
    """The user's variables win. Torch 2.9 renamed these, and warns about the old names."""
    if "nccl" not in _dumpers():
        return
    if version < (2, 7):
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
    if not any(name in os.environ for name in _PREFIXES):
        os.environ[_PREFIXES[version < (2, 9)]] = os.path.join(FOLDER, "timeout_rank_")


def _dump(dumper: Any, entries: bool, frames: bool) -> bytes:
    try:
        return bytes(dumper(entries, frames, False))
    except TypeError:  # Before torch 2.4 it takes no arguments, and so has no cheap form.
        return bytes(dumper()) if entries else pickle.dumps({})


def _status(dumper: Any) -> Dict[str, Any]:
    return dict(pickle.loads(_dump(dumper, False, False)).get("pg_status") or {})


def completed(doubt: bool) -> int:
    """A count that grows as collectives complete. With `doubt`, find out first whether they are only heartbeats."""
    total = 0
    for kind, dumper in _dumpers().items():
        counts = {key: int(group["last_completed_collective"]) for key, group in _status(dumper).items()}
        if doubt and any(count > 0 and (kind, key) not in _is_heartbeat for key, count in counts.items()):
            _find_heartbeats(kind, dumper, counts)
        total += sum(count for key, count in counts.items() if not _is_heartbeat.get((kind, key)))
    return total


def _find_heartbeats(kind: str, dumper: Any, counts: Dict[str, int]) -> None:
    side_threads = {str(thread.ident) for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
    side_threads.discard(str(STATE.trainer))
    issuers: Dict[str, Any] = {key: set() for key, count in counts.items() if count > 0}
    if side_threads:
        for entry in pickle.loads(_dump(dumper, True, False)).get("entries", ()):
            issuers.setdefault(str(entry.get("pg_id")), set()).add(entry.get("thread_id"))
    for key, threads in issuers.items():
        _is_heartbeat[kind, key] = bool(threads) and threads <= side_threads


def save() -> None:
    for kind, dumper in _dumpers().items():
        mark = (os.getpid(), _status(dumper))
        # A status trails its entries briefly, so the same one has to be seen twice before the dump can be spared.
        if not mark[1] or _saved.get(kind) != (mark, mark):
            with _without_inductor():
                data = _dump(dumper, True, True)
            if write(kind, data):
                _saved[kind] = (mark, _saved.get(kind, (None,))[0])


@contextlib.contextmanager
def _without_inductor() -> Iterator[None]:
    """To name frames, torch asks whether it has `_inductor`, and asking imports it: 2 s and 70 MB."""
    namespace, us = vars(sys.modules["torch"]), threading.get_ident()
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
