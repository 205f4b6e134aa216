"""What the checks examine: one machine, as one job would find it."""

import os
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from whyhang.knowledge.devices import names_mig_instances, select_gpus
from whyhang.model import Event, Gap, Gpu
from whyhang.model.text import as_text


def read_addresses() -> dict[str, str]:
    """Return one address for each interface that has any, with the prefix length if it is IPv4."""
    addresses = {}
    for name, entries in psutil.net_if_addrs().items():
        v4 = [f"{e.address}/{e.netmask or 32}" for e in entries if e.family == socket.AF_INET]
        v6 = [e.address.partition("%")[0] for e in entries if e.family == socket.AF_INET6]
        if v4 or v6:
            addresses[name] = (v4 or v6)[0]
    return addresses


def version_numbers(version: str) -> tuple[int, ...]:
    """Return the leading numbers of a version: (2, 4, 0) for `2.4.0+cu121`."""
    leading = re.match(r"\d{1,9}(?:\.\d{1,9})*", version)
    return tuple(map(int, leading[0].split("."))) if leading else ()


@dataclass(frozen=True)
class Host:
    """One machine, and the environment that a job would have on it."""

    environment: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[Gpu] = ()
    events: Sequence[Event] = ()
    facts: Mapping[str, str] = field(default_factory=dict)
    gpu_gap: Gap | None = None
    """Why the driver, though installed, did not tell us everything."""
    addresses: Mapping[str, str] = field(default_factory=read_addresses)
    root: Path = Path("/")
    """The folder below which /proc, /sys, /dev and /etc are read."""

    def read(self, path: str | Path) -> str | None:
        try:
            return as_text((self.root / path).read_bytes()).strip()
        except OSError:
            return None

    def names_in(self, path: str | Path) -> list[str]:
        try:
            return sorted(os.listdir(self.root / path))
        except OSError:
            return []

    def setting(self, name: str) -> str | None:
        """Return a variable's value in the environment, or else the one that NCCL would take from its files."""
        if name in self.environment or not name.startswith("NCCL_"):
            return self.environment.get(name)
        own = self.environment.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
        for path in (os.path.abspath(own).lstrip("/"), "etc/nccl.conf"):
            if line := re.search(rf"^{name}=(.*)$", self.read(path) or "", re.M):
                return line[1]
        return None

    def version(self, name: str) -> tuple[int, ...]:
        return version_numbers(self.versions.get(name, ""))

    @property
    def virtual(self) -> bool:
        return bool(re.search(r"^flags\s*:.*\bhypervisor\b", self.read("proc/cpuinfo") or "", re.M))

    @property
    def visible_gpus(self) -> list[Gpu]:
        """The GPUs that a job could use, by index. With MIG that is not known, so all count."""
        if names_mig_instances(self.environment):
            return list(self.gpus)
        return sorted(select_gpus(self.gpus, self.environment), key=lambda gpu: gpu.index)
