"""Python 3.14's `sys.remote_exec`, which has a process run a script when its main thread next executes bytecode.

A thread that waits in native code, as in a GPU sync or a gloo collective, does not. The request cannot be taken back,
so the script is one that stays installed, and it does nothing unless the folder for its answer is there.
"""

import os
import shutil
import subprocess
import time
from pathlib import Path

from whyhang.collect import procfs
from whyhang.collect.deadline import wait_until
from whyhang.collect.recorders.rank import NoDump, Rank
from whyhang.model.text import as_text
from whyhang.readers.dump_bytes import Dump, load_dump

SCRIPT = Path(__file__).with_name("dump-recorders.py")
_BEGINS_WITHIN_S = 3.0
_REQUEST = """
import sys
if not hasattr(sys, "remote_exec"):
    sys.exit("--remote-exec needs a job on Python 3.14 or later")
sys.remote_exec(int(sys.argv[1]), sys.argv[2])
"""


def dump_through_remote_exec(rank: Rank, end: float) -> dict[str, Dump]:
    """A dump for each backend that the rank has a recorder of."""
    if rank.owner != os.geteuid():
        raise NoDump("--remote-exec runs the job's interpreter, so it is only for the job's own user")
    if not rank.path(str(SCRIPT)).exists() or not rank.path(str(SCRIPT)).samefile(SCRIPT):
        raise NoDump("the job cannot see whyhang's files; run --remote-exec in its container")
    own_pid = procfs.fields(f"/proc/{rank.pid}/status").get("NSpid", str(rank.pid)).split()[-1]
    folder = rank.path(f"/tmp/whyhang-recorders-{own_pid}")
    folder.mkdir(mode=0o700)
    try:
        (folder / "request").write_text(" ".join(rank.backends))
        _request(rank, end)
        if not wait_until((folder / "begun").exists, _BEGINS_WITHIN_S):
            raise NoDump("its main thread runs no Python while it waits, so --remote-exec got no answer")
        if not wait_until((folder / "done").exists, end - time.monotonic()):
            raise TimeoutError
        return {path.stem: load_dump(path.read_bytes(), path.name) for path in folder.glob("*.dump")}
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _request(rank: Rank, end: float) -> None:
    """Only the same version of Python can make it, so the rank's own interpreter does."""
    program = procfs.link(f"/proc/{rank.pid}/exe")
    if not os.path.basename(program).startswith("python"):
        raise NoDump("its program is not Python's own, so --remote-exec has no interpreter to run")
    command = [program, "-I", "-S", "-c", _REQUEST, str(rank.pid), str(SCRIPT)]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=end - time.monotonic())
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if result.returncode:
        raise NoDump(as_text(result.stderr).strip().rpartition("\n")[2] or "its interpreter refused")
