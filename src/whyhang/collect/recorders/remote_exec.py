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
"""A main thread that has not begun the script by then is taken to wait in native code."""
_REQUEST = """
import sys
if not hasattr(sys, "remote_exec"):
    sys.exit("--remote-exec needs a job on Python 3.14 or later")
sys.remote_exec(int(sys.argv[1]), sys.argv[2])
"""


def dump_through_remote_exec(rank: Rank, end: float) -> dict[str, Dump]:
    """Return a dump for each backend that the rank has a recorder of."""
    if rank.owner != os.geteuid():
        raise NoDump("--remote-exec runs the job's interpreter, so it is only for the job's own user")
    script_in_the_job = rank.path(str(SCRIPT))
    if not script_in_the_job.exists() or not script_in_the_job.samefile(SCRIPT):
        raise NoDump("the job cannot see whyhang's files; run --remote-exec in its container")
    folder = rank.path(f"/tmp/whyhang-recorders-{_pid_in_its_namespace(rank.pid)}")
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


def _pid_in_its_namespace(pid: int) -> str:
    outermost_first = procfs.fields(f"/proc/{pid}/status").get("NSpid", str(pid)).split()
    return outermost_first[-1]


def _request(rank: Rank, end: float) -> None:
    """Ask the rank to run the script. Only the same version of Python can ask, so the rank's own interpreter does."""
    program = procfs.link(f"/proc/{rank.pid}/exe")
    if not os.path.basename(program).startswith("python"):
        raise NoDump("its program is not Python's own, so --remote-exec has no interpreter to run")
    command = [program, "-I", "-S", "-c", _REQUEST, str(rank.pid), str(SCRIPT)]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=end - time.monotonic())
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if result.returncode:
        last_line = as_text(result.stderr).strip().rpartition("\n")[2]
        raise NoDump(last_line or "its interpreter refused")
