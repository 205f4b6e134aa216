"""Finding the processes of a job that we did not start, given any one of them or none."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import psutil

from whyhang.collect import live_environment, procfs
from whyhang.collect.probe_files import FOLDER_VARIABLE, HOME_VARIABLE, SUPERVISOR_VARIABLE, ProbeFolder, home_of
from whyhang.collect.ranks import rank_in
from whyhang.collect.sockets import read_sockets
from whyhang.knowledge.launchers import LAUNCH_ID_VARIABLES, is_launcher_command
from whyhang.model import InputError

_CHILD_OF_MULTIPROCESSING = re.compile(r"from multiprocessing\.\w+ import")
_BACKEND_THREAD = re.compile("gloo|nccl", re.I)
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", *LAUNCH_ID_VARIABLES)
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_INIT_PID = 1


class RunningJob:
    """A job that somebody else started. Its processes are those below its roots, and stay its own if a root dies."""

    def __init__(self, roots: Iterable[procfs.Stat]) -> None:
        self.roots = sorted(roots, key=lambda entry: (entry.started, entry.pid))
        self._known = {(entry.pid, entry.started) for entry in self.roots}
        self.command = procfs.command(self.pid)
        self.directory = procfs.link(f"/proc/{self.pid}/cwd")

    @property
    def pid(self) -> int:
        """The pid of its oldest root."""
        return self.roots[0].pid

    def processes(self) -> list[procfs.Stat]:
        """Return the job's present processes, parents before their children."""
        table = _other_processes()
        known = {pid: entry for pid, entry in table.items() if (pid, entry.started) in self._known}
        tops = [entry for entry in known.values() if entry.parent not in known]
        found = tops + procfs.descendants([entry.pid for entry in tops], table)
        self._known = {(entry.pid, entry.started) for entry in found}
        return found

    def probes(self) -> ProbeFolder | None:
        """Return the folder of the job's probes, if it runs under `whyhang run`."""
        environment = procfs.environment(self.pid)
        folder = environment.get(FOLDER_VARIABLE)
        if not folder or environment.get(HOME_VARIABLE) not in ("", home_of(self.pid)):
            return None
        for root in ("", f"/proc/{self.pid}/root"):  # The way through /proc also leads into a container.
            path = Path(f"{root}{folder}")
            if os.access(path / "request", os.W_OK):
                return ProbeFolder(path)
        return None


def job_of(pid: int) -> RunningJob:
    """Return the job that a process or a thread is part of."""
    finder = _Finder()
    leader = procfs.fields(f"/proc/{pid}/status").get("Tgid", "")  # `top -H` shows threads.
    entry = finder.table.get(int(leader) if leader.isdigit() else pid)
    if entry is None or (entry.ended and entry.parent not in finder.table):
        raise InputError(
            f"There is no process {pid} on this machine. If the job has ended, `whyhang explain` reads its log."
        )
    job = RunningJob(finder.roots_of(entry))
    if not any(finder.libraries(member.pid).python for member in job.processes()):
        state = "has exited" if entry.ended else f"({entry.name}) is not a Python job, and has started none"
        raise InputError(f"Process {pid} {state}; `whyhang attach` with no pid looks for training jobs.")
    return job


def training_jobs() -> list[RunningJob]:
    """Return this user's jobs that have loaded torch, oldest first."""
    finder = _Finder()
    jobs = []
    placed: set[int] = set()
    for entry in sorted(finder.table.values(), key=lambda entry: entry.started):
        if entry.pid in placed or _owner(entry.pid) != _user() or not finder.libraries(entry.pid).torch:
            continue
        job = RunningJob(finder.roots_of(entry))
        jobs.append(job)
        placed.update(member.pid for member in job.processes())
    return jobs


def _user() -> int:
    """Return the user's id. Under sudo, which is the remedy for refused tracing, that of the one who typed it."""
    if os.geteuid() == 0:
        return int(os.environ.get("SUDO_UID") or 0)
    return os.geteuid()


def _owner(pid: int) -> int | None:
    """Return the real user id of a process."""
    ids = procfs.fields(f"/proc/{pid}/status").get("Uid", "").split()
    return int(ids[0]) if ids else None


def _other_processes() -> dict[int, procfs.Stat]:
    table = procfs.all_processes()
    table.pop(os.getpid(), None)
    return table


def _scripts_in(command: Sequence[str]) -> set[str]:
    return {os.path.basename(word) for word in command if word.endswith(".py")}


def _has_a_process_group(pid: int) -> bool:
    tids = procfs.listing(f"/proc/{pid}/task")
    if len(tids) < 2:
        return False
    return any(_BACKEND_THREAD.search(procfs.read(f"/proc/{pid}/task/{tid}/comm")) for tid in tids)


class _Finder:
    """One reading of the machine's processes, in which to tell which of them make up one job."""

    def __init__(self) -> None:
        self.table = _other_processes()
        self.libraries = functools.cache(procfs.libraries)
        self._environment = functools.cache(live_environment.environment)
        self._command = functools.cache(procfs.command)

    def roots_of(self, entry: procfs.Stat) -> list[procfs.Stat]:
        """Return the topmost processes of the job that a process is part of."""
        if supervised := self._supervised_roots(entry):
            return supervised
        top = self._top(entry)
        roots = {top}
        members = self._with_descendants(top)
        # Ranks of a shell script, a scheduler or a dead launcher have no common root. The list grows as it is read.
        for member in members:
            for peer in self._peers(member):
                if peer not in members:
                    top = self._top(peer)
                    roots.add(top)
                    members += self._with_descendants(top)
        member_pids = {member.pid for member in members}
        return [root for root in roots if root.parent not in member_pids]

    def _supervised_roots(self, entry: procfs.Stat) -> list[procfs.Stat]:
        """Return the job's processes directly below `whyhang run`, if a process is that supervisor or is below it."""
        supervisor = self._environment(entry.pid).get(SUPERVISOR_VARIABLE, str(entry.pid))
        children = [child for child in self.table.values() if str(child.parent) == supervisor]
        watched = [child for child in children if self._environment(child.pid).get(SUPERVISOR_VARIABLE) == supervisor]
        if not watched or str(entry.pid) == supervisor:
            return watched
        # srun's tasks inherit the variable, and are not below the supervisor.
        is_below = entry in procfs.descendants([int(supervisor)], self.table)
        return watched if is_below else []

    def _with_descendants(self, entry: procfs.Stat) -> list[procfs.Stat]:
        return [entry, *procfs.descendants([entry.pid], self.table)]

    def _top(self, entry: procfs.Stat) -> procfs.Stat:
        """Return the highest ancestor of a process that is part of its job, or the process itself."""
        if not any(self.libraries(one.pid).torch for one in self._with_descendants(entry)):
            with_torch = (ancestor for ancestor in self._ancestors(entry) if self.libraries(ancestor.pid).torch)
            entry = next(with_torch, entry)
        while starter := self._starter_in_the_job(entry):
            entry = starter
        return entry

    def _starter_in_the_job(self, entry: procfs.Stat) -> procfs.Stat | None:
        """Return the parent if it is part of the same job, or the grandparent if a shell wraps the rank."""
        parent = self.table.get(entry.parent)
        if parent is None or parent.pid <= _INIT_PID:
            return None
        if self._are_one_job(entry, parent):
            return parent
        grandparent = self.table.get(parent.parent)
        if grandparent is None or parent.name not in _SHELLS or self._rank(parent.pid) is None:
            return None
        return grandparent if self._are_one_job(parent, grandparent) else None

    def _ancestors(self, entry: procfs.Stat) -> Iterator[procfs.Stat]:
        """Yield a process's ancestors, nearest first, up to and without whatever started us too."""
        ours = {process.pid for process in psutil.Process().parents()}
        ancestor = self.table.get(entry.parent)
        while ancestor and ancestor.pid not in ours:
            yield ancestor
            ancestor = self.table.get(ancestor.parent)

    def _rank(self, pid: int) -> int | None:
        return rank_in(self._environment(pid)).rank

    def _are_one_job(self, child: procfs.Stat, parent: procfs.Stat) -> bool:
        """Whether a process and its parent are one job. A program that starts several, such as a sweep, is in none."""
        if not self.libraries(parent.pid).python:
            return False
        command = self._command(child.pid)
        parent_command = self._command(parent.pid)
        if child.forked or child.ended or any(_CHILD_OF_MULTIPROCESSING.match(word) for word in command):
            return True
        if is_launcher_command(parent_command):
            return True
        rank = self._rank(child.pid)
        if rank is None:
            return False
        runs_the_same_script = bool(_scripts_in(command) & _scripts_in(parent_command))
        return runs_the_same_script or self._rank(parent.pid) == rank

    def _rendezvous_key(self, pid: int) -> tuple[str | None, ...] | None:
        """Return a value that is equal for the ranks of one job, or None for a process that is no rank."""
        environment = self._environment(pid)
        if "MASTER_PORT" not in environment or not self.libraries(pid).torch or self._rank(pid) is None:
            return None
        network_namespace = procfs.link(f"/proc/{pid}/ns/net")
        return (network_namespace, *(environment.get(name) for name in _RENDEZVOUS_VARIABLES))

    def _peers(self, entry: procfs.Stat) -> list[procfs.Stat]:
        """Return the processes that are connected to a process, or that have its rendezvous."""
        connections = self._connections.get(entry.pid, set())
        peers = [self.table[pid] for pid, theirs in self._connections.items() if connections & theirs]
        if key := self._rendezvous_key(entry.pid):
            peers += [other for other in self._with_a_master_port if self._rendezvous_key(other.pid) == key]
        return peers

    @functools.cached_property
    def _with_a_master_port(self) -> list[procfs.Stat]:
        return [entry for entry in self.table.values() if "MASTER_PORT" in self._environment(entry.pid)]

    @functools.cached_property
    def _connections(self) -> dict[int, set[frozenset[str]]]:
        """The connections within this machine, each as its two sockets, of each process with a process group."""
        sockets = read_sockets()
        found: dict[int, set[frozenset[str]]] = {}
        for pid in filter(_has_a_process_group, self.table):
            found[pid] = set()
            for name in procfs.descriptors(pid).values():
                peer = sockets[name].peer if name in sockets else None
                if peer:
                    found[pid].add(frozenset({name, peer}))
        return found
