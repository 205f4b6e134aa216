"""Checks of what the operating system allows a job."""

import os
import re

from whyhang.doctor.host import Host
from whyhang.doctor.network_checks import infiniband_switch
from whyhang.model import Check, Gap

_MIB = 1 << 20
_ENOUGH_SHM_BYTES = 1024 * _MIB
"""What NCCL and the workers of a DataLoader can need of /dev/shm."""
_ENOUGH_MEMLOCK_BYTES = 1024 * _MIB
"""The locked memory that counts as enough for InfiniBand to register NCCL's buffers."""


def _size(count: int) -> str:
    if count >= 1 << 30:
        return f"{count / (1 << 30):.1f} GiB"
    return f"{count >> 20} MiB" if count >= _MIB else f"{count >> 10} KiB"


def shm(host: Host) -> Check:
    enlarge = "Start the container with --shm-size=8g or --ipc=host; in Kubernetes, mount a Memory emptyDir there."
    try:
        space = os.statvfs(host.root / "dev/shm")
    except OSError as error:
        return Check("shm", "problem", f"/dev/shm cannot be used: {error.strerror}.", remedy=enlarge)
    free = space.f_bavail * space.f_frsize
    total = space.f_blocks * space.f_frsize
    if not total:
        return Check("shm", "ok", "/dev/shm has no size limit.")
    if free >= _ENOUGH_SHM_BYTES:
        return Check("shm", "ok", f"/dev/shm has {_size(free)} free.")
    finding = f"/dev/shm has {_size(free)} free of {_size(total)}; NCCL and DataLoader workers can need 1 GiB."
    remedy = enlarge if total < _ENOUGH_SHM_BYTES else "Remove what ended jobs left there: ls -lS /dev/shm"
    return Check("shm", "problem" if free < _MIB else "warning", finding, remedy=remedy)


def memlock(host: Host) -> Check:
    limit = re.search(r"^Max locked memory\s+(unlimited|\d+)", host.read("proc/self/limits") or "", re.M)
    if not limit:
        return Check("memlock", "unknown", "The limit on locked memory cannot be read.", remedy="ulimit -l")
    if limit[1] == "unlimited":
        return Check("memlock", "ok", "Locked memory is unlimited.")
    finding = f"Locked memory is limited to {_size(int(limit[1]))}"
    if int(limit[1]) >= _ENOUGH_MEMLOCK_BYTES:
        return Check("memlock", "ok", f"{finding}.")
    if not host.names_in("sys/class/infiniband") or infiniband_switch(host):
        return Check("memlock", "ok", f"{finding}, which matters only with InfiniBand.")
    remedy = "Run `ulimit -l unlimited` before the job, or start the container with --ulimit memlock=-1."
    return Check(
        "memlock", "warning", f"{finding}, too little for InfiniBand to register NCCL's buffers.", remedy=remedy
    )


def tracing(gap: Gap | None) -> Check:
    if gap is None:
        return Check("tracing", "ok", "whyhang may read the stacks of your processes.")
    return Check("tracing", "warning", f"Stacks cannot be read from outside: {gap.why}.", remedy=gap.remedy)
