"""The script that `whyhang attach --remote-exec` has a rank run, perhaps long after the request. It raises nothing.

This runs on the job's own Python, which is 3.14 or later, and where whyhang may not be importable. So it imports only
the standard library, and logs nothing: the job's logging is not ours.
"""

import contextlib
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

REQUEST_LASTS_S = 10
"""An older request is ignored: nobody waits for its answer, and the job may be training again."""
GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def is_asked(folder: str) -> bool:
    """Whether the folder is this user's alone, and holds a recent request."""
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & GROUP_AND_OTHERS:
        return False
    return time.time() - os.stat(f"{folder}/request").st_mtime < REQUEST_LASTS_S


@contextlib.contextmanager
def without_inductor(torch: Any) -> Iterator[None]:
    """Hide `torch._inductor` from this thread. To name frames, torch asks whether it is there, which imports it."""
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
    """Return the pickled dump of a backend's recorder, or None if it is not safe to take."""
    bindings = torch._C._distributed_c10d
    options = (True, True, False)  # includeCollectives, includeStackTraces and onlyActive.
    if backend == "gloo":
        return bindings._dump_fr_trace(*options)
    if backend != "nccl":
        return bindings._dump_fr_trace(*options, backend=backend)
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():  # It queries CUDA events.
        return bindings._dump_nccl_trace(*options)
    return None


def answer(folder: str) -> None:
    """Write a dump of each backend that the request names."""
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
    FOLDER = f"/tmp/whyhang-recorders-{os.getpid()}"
    if is_asked(FOLDER):
        answer(FOLDER)
