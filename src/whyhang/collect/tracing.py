"""Why we may not read another process's stacks, and what would let us."""

import logging
import os

from whyhang.collect import procfs
from whyhang.model import Gap

logger = logging.getLogger(__name__)

PYTHON_STACKS = "Python stacks"
"""What is missing, in the gaps about tracing."""
_CAP_SYS_PTRACE = 19


def tracing_gap(pid: int | None = None, launched: bool = False) -> Gap | None:
    """Return why we may not trace a process, or None if we may.

    With no pid, the answer is for any process of this user's that was not started under whyhang. `launched` says that
    this process was started under whyhang.
    """
    if pid is not None and _may_read(pid):
        return None
    scope = procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    if scope == "3":
        remedy = "" if launched else "Start the job under `whyhang run`."
        return Gap(PYTHON_STACKS, "tracing is switched off until reboot (ptrace_scope 3)", remedy)

    argument = f" {pid}" if pid else ""
    as_root = f'Run `sudo "$(command -v whyhang)" attach{argument}`'
    or_run = "" if launched else ", or start the job under `whyhang run`"
    is_root = os.geteuid() == 0
    owner = _owner(pid) if pid else None
    if owner is not None and owner != os.geteuid() and not is_root:
        why = f"the job belongs to another user (uid {owner})"
        return Gap(PYTHON_STACKS, why, f"{as_root}, or attach as that user.")

    is_privileged = _has_ptrace_capability()
    if scope in ("1", "2") and not is_privileged and not is_root:
        why = f"the kernel lets only a parent trace a process (Yama, ptrace_scope {scope})"
        return Gap(PYTHON_STACKS, why, f"{as_root}, or set `sysctl kernel.yama.ptrace_scope=0`{or_run}.")
    if pid is None and (is_privileged or scope in ("", "0")):
        return None
    remedy = "In a container, add SYS_PTRACE (`docker exec --privileged`, `kubectl debug --profile=sysadmin`)"
    return Gap(PYTHON_STACKS, "we lack the capability to trace it", f"{remedy}{or_run}.")


def _has_ptrace_capability() -> bool:
    capabilities = int(procfs.fields("/proc/self/status").get("CapEff", "0"), 16)
    return bool(capabilities >> _CAP_SYS_PTRACE & 1)


def _owner(pid: int) -> int | None:
    """Return the real user id of a process."""
    uids = procfs.fields(f"/proc/{pid}/status").get("Uid", "").split()
    return int(uids[0]) if uids else None


def _may_read(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/mem", "rb"):
            return True
    except OSError as error:
        logger.debug("Cannot open the memory of process %s: %s", pid, error.strerror)
        return not isinstance(error, PermissionError)
