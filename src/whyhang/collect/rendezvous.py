"""Whether all the ranks of a job must be on this machine, by where they meet and by what their launcher says."""

import functools
import ipaddress
import logging
import os
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from whyhang.collect.deadline import within

logger = logging.getLogger(__name__)

_LOCAL_DISKS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "zfs", "f2fs", "rootfs"})
_LOOPBACK_NAMES = ("localhost", "localhost.localdomain")
_BARE_IPV6_LOOPBACK = re.compile(r"tcp://::1:\w+")
"""The address that is made of `MASTER_ADDR=::1` and a port. It lacks a URL's brackets."""
_MOUNT_DEADLINE_S = 1.0
"""How long to wait for a path to resolve. It may lead through a network mount that does not answer."""


def is_all_local(address: str | None, environment: Mapping[str, str]) -> bool:
    """Whether either a rank's rendezvous address or its environment shows that all ranks are on this machine."""
    if address and is_local(address):
        return True
    return all_on_this_node(environment)


def all_on_this_node(environment: Mapping[str, str]) -> bool:
    """Whether a rank's launcher has told it that this node has the whole world."""
    return "WORLD_SIZE" in environment and environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]


def is_local(address: str) -> bool:
    """Whether everyone who meets at a rendezvous address must be on this machine."""
    if address.startswith("file://"):
        return _is_on_a_local_disk(address.removeprefix("file://"))
    if _BARE_IPV6_LOOPBACK.fullmatch(address):
        return True
    try:
        host = urlsplit(address).hostname or ""
        return host in _LOOPBACK_NAMES or ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a host's name.
        return False


@functools.lru_cache(maxsize=64)
def _is_on_a_local_disk(path: str) -> bool:
    """Whether a file, wherever its links lead, is on a file system that no other machine can mount."""
    if not os.path.isabs(path):
        return False
    try:
        real_path = within(_MOUNT_DEADLINE_S, lambda: os.path.realpath(path))
    except (OSError, ValueError) as error:
        logger.debug("Cannot resolve the rendezvous file: %r", error)
        return False
    import psutil  # Not at the top: `run` loads this module for every job, and few meet in a file.

    mounts = [mount for mount in psutil.disk_partitions(all=True) if _is_below(real_path, mount.mountpoint)]
    if not mounts:
        return False
    # Of two mounts on one folder, the later counts.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype in _LOCAL_DISKS


def _is_below(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
