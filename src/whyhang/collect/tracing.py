"""Why we may not read another process's stacks, and what would let us."""

import os

from whyhang.collect import procfs
from whyhang.model import Gap

WHAT = "Python stacks"
_SYS_PTRACE = 19
_AS_ROOT = 'Run `sudo "$(command -v whyhang)" attach{}`'


def tracing_gap(pid: int | None = None, launched: bool = False) -> Gap | None:
    """With no pid, for any process of this user's that was not started under whyhang. `launched`: this one was."""
    own = procfs.fields("/proc/self/status")
    privileged = bool(int(own.get("CapEff", "0"), 16) >> _SYS_PTRACE & 1)
    scope = procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    as_root = _AS_ROOT.format(f" {pid}" if pid else "")
    or_run = "" if launched else ", or start the job under `whyhang run`"
    if pid is not None and _may_read(pid):
        return None
    if scope == "3":
        remedy = "" if launched else "Start the job under `whyhang run`."
        return Gap(WHAT, "tracing is switched off until reboot (ptrace_scope 3)", remedy)
    owner = procfs.fields(f"/proc/{pid}/status").get("Uid", "").split()[:1] if pid else []
    if owner and int(owner[0]) != os.geteuid() and os.geteuid() != 0:
        return Gap(WHAT, f"the job belongs to another user (uid {owner[0]})", f"{as_root}, or attach as that user.")
    if scope in ("1", "2") and not privileged and os.geteuid() != 0:
        remedy = f"{as_root}, or set `sysctl kernel.yama.ptrace_scope=0`{or_run}."
        return Gap(WHAT, f"the kernel lets only a parent trace a process (Yama, ptrace_scope {scope})", remedy)
    if pid is None and (privileged or scope in ("", "0")):
        return None
    remedy = "In a container, add SYS_PTRACE (`docker exec --privileged`, `kubectl debug --profile=sysadmin`)"
    return Gap(WHAT, "we lack the capability to trace it", f"{remedy}{or_run}.")


def _may_read(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/mem", "rb"):
            return True
    except OSError as error:
        return not isinstance(error, PermissionError)
