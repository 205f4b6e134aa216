"""What must be known of a rank before its recorders are asked for anything."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from whyhang.collect import live_environment, procfs
from whyhang.model.history import HOOKED_NCCL

OLD_NCCL = "nccl"
GLOO = "gloo"
FIRST_WITH_NCCL2 = (2, 15)
_TRUE = ("1", "y", "yes", "t", "true")
"""The values that switch a variable of torch's on."""


class NoDump(Exception):
    """A rank has a way to ask for a dump, and it gave none. The message says why, as a clause."""


@dataclass(frozen=True)
class Rank:
    """A living rank whose recorders are to be read."""

    pid: int
    number: int
    owner: int
    """The id of the user who runs it."""
    environment: dict[str, str]
    """The variables, with what the program has set since it started. Empty if they cannot be read."""
    torch_folder: str
    torch_version: str
    threads: dict[int, procfs.Stat]

    @property
    def release(self) -> tuple[int, ...]:
        """Torch's major and minor version. Empty if unknown."""
        return tuple(map(int, re.findall(r"\d+", self.torch_version)[:2]))

    @property
    def blocks_in_waits(self) -> bool:
        """Whether NCCL's blocking wait is on.

        That mode has no watchdog. NCCL's entries are never retired, and a dump would query freed CUDA events.
        """
        return self.is_set("TORCH_NCCL_BLOCKING_WAIT") or self.is_set("NCCL_BLOCKING_WAIT")

    @property
    def backends(self) -> tuple[str, ...]:
        """The backends whose recorders it may have, and that are safe to dump."""
        if self.blocks_in_waits or not self.environment:
            return (GLOO,)
        if self.release >= FIRST_WITH_NCCL2:
            return (OLD_NCCL, *sorted(HOOKED_NCCL), GLOO)
        return (OLD_NCCL, GLOO)

    def is_set(self, variable: str) -> bool:
        return self.environment.get(variable, "").lower() in _TRUE

    def path(self, name: str) -> Path:
        """Return where we find a file that the rank knows by this name, even if it is in a container."""
        if os.path.isabs(name):
            return Path(f"/proc/{self.pid}/root{name}")
        return Path(f"/proc/{self.pid}/cwd/{name}")


def describe_rank(pid: int, number: int) -> Rank:
    """Read what must be known of a rank. Raise OSError if the process has ended."""
    library = re.search(r" (/.*/torch)/lib/libtorch", procfs.read(f"/proc/{pid}/maps"))
    folder = library[1] if library else ""
    version = re.search(r"""__version__ = ['"]([^'"]+)""", procfs.read(f"/proc/{pid}/root{folder}/version.py"))
    return Rank(
        pid=pid,
        number=number,
        owner=os.stat(f"/proc/{pid}").st_uid,
        environment=live_environment.present_environment(pid),
        torch_folder=folder,
        torch_version=version[1] if version else "",
        threads=procfs.threads(pid),
    )
