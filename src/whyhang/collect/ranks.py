"""Which process is which rank, where no probe has said so."""

import functools
import ipaddress
import os
import re
import socket
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import psutil
from msgspec.structs import replace

from whyhang.collect.deadline import within
from whyhang.collect.observe import Observation
from whyhang.knowledge.packages import LAUNCHERS
from whyhang.knowledge.stacks import has, in_loader_worker, is_launcher, operation_in
from whyhang.model import Process, Rendezvous, Stack
from whyhang.model.ranks import MAX_RANKS

_SCHEDULERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
_LAUNCHERS = ("distributed/run.py", "distributed/launch.py", "commands/launch.py", "launcher/launch.py")
_LAUNCHER_NAMES = (*LAUNCHERS, "torch.distributed.run", "torch.distributed.launch")
_RANK_OPTION = re.compile(r" --(?:global[-_])?rank[ =]([0-9]{1,6})(?: |$)")
_LOCAL_DISKS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "overlay", "zfs", "f2fs", "rootfs"})
_MOUNT_DEADLINE_S = 1.0


def is_local(address: str) -> bool:
    """Whether everyone who meets at a rendezvous address must be on this machine."""
    if address.startswith("file://"):
        return _is_on_a_local_disk(address.removeprefix("file://"))
    try:
        host = urlsplit(address).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@functools.lru_cache(maxsize=64)
def _is_on_a_local_disk(path: str) -> bool:
    """A link may lead to a shared mount, and of two mounts on one folder the later counts."""
    if not os.path.isabs(path):
        return False
    try:
        real = os.path.join(within(_MOUNT_DEADLINE_S, lambda: os.path.realpath(path)), "")
    except (OSError, ValueError):
        return False
    mounts = [m for m in psutil.disk_partitions(all=True) if real.startswith(os.path.join(m.mountpoint, ""))]
    return bool(mounts) and max(mounts[::-1], key=lambda mount: len(mount.mountpoint)).fstype in _LOCAL_DISKS


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and int(text) <= MAX_RANKS else None


def rank_in(environment: Mapping[str, str]) -> tuple[int | None, int | None]:
    # Lightning's own launcher sets only LOCAL_RANK.
    for name in ("RANK",) if _number(environment, "NODE_RANK") else ("RANK", "LOCAL_RANK"):
        if _number(environment, name) is not None:
            return _number(environment, name), _number(environment, "WORLD_SIZE")
    for rank, size in _SCHEDULERS:
        if (_number(environment, size) or 0) > 1:
            return _number(environment, rank), _number(environment, size)
    return None, None


def label_ranks(seen: Sequence[Observation]) -> None:
    by_pid = {one.stat.pid: one for one in seen}
    for step in (_by_environment, _lightning_parent, _by_variables, _by_arguments, _by_launcher):
        step(seen, by_pid)
    size = max((one.process.world_size or 0 for one in seen if one.process.rank is not None), default=0) or None
    for one in seen:
        process = one.process
        if process.rank is not None and process.rendezvous is None:
            one.process = replace(process, world_size=process.world_size or size, rendezvous=_rendezvous(one))
        elif process.rank is None and not process.probed and _is_distributed(one) and _is_free(one, by_pid):
            one.process = replace(process, communicates=not is_launcher(_stack(one)))


def _stack(one: Observation) -> Stack:
    main = one.process.main_thread
    return main.stack if main else ()


def _label(one: Observation, rank: int | None, size: int | None) -> None:
    one.process = replace(one.process, rank=rank, world_size=size)


def _is_free(one: Observation, by_pid: Mapping[int, Observation]) -> bool:
    """Neither a rank, nor a rank's helper, nor a launcher."""
    stack, current = _stack(one), one
    if not one.process.python or in_loader_worker(stack) or any(has(stack, file) for file in _LAUNCHERS):
        return False
    if one.stat.forked and "RANK" in one.environment and not one.communicates:
        return False
    if any("_tracker import main" in word for word in one.process.command) or has(
        stack, "managers.py", "serve_forever"
    ):
        return False
    while current.process.rank is None and current.stat.parent in by_pid:
        current = by_pid[current.stat.parent]
    return current.process.rank is None


def _is_named_launcher(one: Observation) -> bool:
    """While it imports torch, its stack does not show it, and srun has given it a task number."""
    return any(word.rpartition("/")[2] in _LAUNCHER_NAMES for word in one.process.command[1:3])


def _by_environment(seen: Sequence[Observation], by_pid: Mapping[int, Observation]) -> None:
    taken = {one.process.rank for one in seen if one.process.state != "exited"}
    for one in seen:
        rank, size = rank_in(one.environment)
        if rank is None or rank in taken or one.stat.forked or not one.process.python or _is_named_launcher(one):
            continue
        children = [other for other in seen if other.stat.parent == one.stat.pid]
        spawns = has(_stack(one), "multiprocessing/spawn.py", "join") or any(
            child.process.rank is not None and not one.communicates for child in children
        )
        parent = by_pid.get(one.stat.parent)
        is_new = parent is None or rank_in(parent.environment)[0] != rank
        launches = any(has(_stack(one), file) for file in _LAUNCHERS) or any(
            rank_in(child.environment)[0] not in (None, rank) and "TORCHELASTIC_RUN_ID" in child.environment
            for child in children
        )
        if not spawns and not launches and (_is_free(one, by_pid) or (is_new and not in_loader_worker(_stack(one)))):
            _label(one, rank, size)
            taken.add(rank)


def _lightning_parent(seen: Sequence[Observation], by_pid: Mapping[int, Observation]) -> None:
    """Lightning's first process is rank 0, and starts the others with LOCAL_RANK set."""
    if any(one.process.rank == 0 for one in seen):
        return
    for one in seen:
        parent = by_pid.get(one.stat.parent)
        started_by_peer = one.process.rank == 1 and "RANK" not in one.environment and "LOCAL_RANK" in one.environment
        if started_by_peer and parent and parent.has_torch and parent.process.rank is None:
            _label(parent, 0, one.process.world_size)


def _is_distributed(one: Observation) -> bool:
    in_collective = operation_in(_stack(one)) not in (None, "backward")
    return one.process.rank is not None or one.communicates or in_collective


def _by_variables(seen: Sequence[Observation], by_pid: Mapping[int, Observation]) -> None:
    parents = {one.stat.parent for one in seen if _is_distributed(one)}
    taken = {one.process.rank for one in seen}
    for one in seen:
        numbers = one.dump.numbers
        rank = numbers.get("global_rank", numbers.get("rank"))
        launches = one.stat.pid in parents and not one.communicates
        may_be_rank = one.stat.parent in parents and not launches and (_is_free(one, by_pid) or one.communicates)
        if rank is not None and rank not in taken and may_be_rank:
            _label(one, rank, numbers.get("world_size", numbers.get("world")))
            taken.add(rank)


def _by_arguments(seen: Sequence[Observation], by_pid: Mapping[int, Observation]) -> None:
    taken = {one.process.rank for one in seen}
    for one in seen:
        given = _RANK_OPTION.search(" ".join(one.process.command))
        if given and int(given[1]) not in taken and _is_distributed(one) and _is_free(one, by_pid):
            _label(one, int(given[1]), one.dump.numbers.get("world_size"))
            taken.add(int(given[1]))


def _by_launcher(seen: Sequence[Observation], by_pid: Mapping[int, Observation]) -> None:
    """Places the ranks that are dead or have not said who they are, where the others leave only one way to do so."""
    for parent in {one.stat.parent for one in seen if _is_distributed(one)} & by_pid.keys():
        if by_pid[parent].process.rank is not None:
            continue
        brood = [
            one
            for one in seen
            if one.stat.parent == parent
            and (one.process.rank is not None or one.stat.ended or (_is_free(one, by_pid) and one.has_torch))
        ]
        brood.sort(key=lambda one: (one.stat.started, one.stat.pid))
        size = max((one.process.world_size or 0 for one in brood), default=0)
        nameless = [one for one in brood if one.process.rank is None]
        unused = set(range(size or len(brood))) - {one.process.rank for one in brood}
        offsets = {one.process.rank - i for i, one in enumerate(brood) if one.process.rank is not None}
        first = min(offsets, default=0)
        fits = len(offsets) <= 1 and len(brood) > 1 and first >= 0 and first + len(brood) <= (size or MAX_RANKS)
        if fits and is_launcher(_stack(by_pid[parent])):  # torchrun and mp.spawn number them as they start them.
            for one in nameless:
                _label(one, first + brood.index(one), size or None)
        elif len(nameless) == len(unused) == 1 < len(brood):
            _label(nameless[0], unused.pop(), size or None)


def _rendezvous(one: Observation) -> Rendezvous | None:
    if one.stat.ended:
        return None
    environment = one.environment
    master = environment.get("MASTER_ADDR")
    address = f"tcp://{master}:{environment.get('MASTER_PORT')}" if master else None
    used = one.dump.init_method or address
    local = (used is not None and is_local(used)) or all_on_this_node(environment)
    joined = operation_in(_stack(one)) != "init_process_group" and _is_past_start(one)
    return Rendezvous(address, local, joined)


def _is_past_start(one: Observation) -> bool:
    return one.communicates or operation_in(_stack(one)) is not None


def all_on_this_node(environment: Mapping[str, str]) -> bool:
    return "WORLD_SIZE" in environment and environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]


def _may_span_nodes(one: Observation) -> bool:
    """For a rank whose rendezvous is not known to be local. Schedulers can deal ranks out to the nodes in turn."""
    environment = one.environment
    nodes = _number(environment, "SLURM_NNODES") or 1
    under_mpi = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") != environment.get("OMPI_COMM_WORLD_SIZE")
    return bool(one.dump.init_method or environment.get("MASTER_ADDR")) or nodes > 1 or under_mpi


def vanished_ranks(seen: Sequence[Observation]) -> list[Process]:
    """Ranks that must have been on this node, as the others have met them, and of which no process is left."""
    ranks = {one.process.rank: one for one in seen if one.process.rank is not None}
    expected: set[int] = set()
    for rank, one in ranks.items():
        meeting, size = one.process.rendezvous, one.process.world_size
        local, count = _number(one.environment, "LOCAL_RANK"), _number(one.environment, "LOCAL_WORLD_SIZE")
        if meeting and meeting.joined and local is not None and count:
            expected.update(range(rank - local, rank - local + count))
        elif meeting and meeting.joined and size and (meeting.local or not _may_span_nodes(one)):
            # Where nothing says where they meet, a gap between two of this launcher's ranks still shows one.
            expected.update(range(size) if meeting.local else range(min(ranks), max(ranks)))
    size = max((one.process.world_size or 0 for one in ranks.values()), default=0) or None
    host = socket.gethostname()
    return [Process(rank, size, host, state="exited") for rank in sorted(expected - ranks.keys()) if rank >= 0]
