"""Run inside a rank by `whyhang attach --remote-exec`, perhaps long after the request. It raises nothing."""

import contextlib
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

REQUEST_LASTS_S = 10


def is_asked(folder: str) -> bool:
    status = os.lstat(folder)
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return is_private and time.time() - os.stat(f"{folder}/request").st_mtime < REQUEST_LASTS_S


@contextlib.contextmanager
def without_inductor(torch: Any) -> Iterator[None]:
    """To name frames, torch asks whether it has `_inductor`, and asking imports it."""
    original = torch.__getattr__
    this_thread = threading.get_ident()

    def lookup(name: str) -> Any:
        if name == "_inductor" and threading.get_ident() == this_thread:
            raise AttributeError(name)
        return original(name)

    torch.__getattr__ = lookup
    try:
        yield
    finally:
        torch.__getattr__ = original


def dump(torch: Any, backend: str) -> Any:
    bindings = torch._C._distributed_c10d
    if backend == "gloo":
        return bindings._dump_fr_trace(True, True, False)
    if backend != "nccl":
        return bindings._dump_fr_trace(True, True, False, backend=backend)
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # It queries CUDA events.
        return bindings._dump_nccl_trace(True, True, False)
    return None


def answer(folder: str) -> None:
    torch = sys.modules["torch"]
    open(f"{folder}/begun", "x").close()
    with open(f"{folder}/request") as request:
        backends = request.read().split()
    for backend in backends:
        with contextlib.suppress(AttributeError, TypeError), without_inductor(torch):  # This build lacks it.
            if data := dump(torch, backend):
                with open(f"{folder}/{backend}.dump", "xb") as file:
                    file.write(data)
    open(f"{folder}/done", "x").close()


with contextlib.suppress(Exception):
    if is_asked(FOLDER := f"/tmp/whyhang-recorders-{os.getpid()}"):
        answer(FOLDER)
