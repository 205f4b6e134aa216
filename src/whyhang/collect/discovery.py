"""Finding the processes of a job that we did not start, given any one of them or none."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from whyhang.collect import live_environment, procfs
from whyhang.collect.probe_files import FOLDER_VARIABLE, HOME_VARIABLE, SUPERVISOR_VARIABLE, ProbeFolder, home_of
from whyhang.collect.ranks import rank_in
from whyhang.collect.sockets import read_sockets
from whyhang.model import InputError

_LAUNCHER = re.compile(
    r"(^|/)(torchrun|accelerate|accelerate-launch|deepspeed)$|^torch\.distributed\.|launcher\.launch$"
)
_CHILD_OF_MULTIPROCESSING = re.compile(r"from multiprocessing\.\w+ import")
_COMMUNICATORS = re.compile("gloo|nccl", re.I)
_MEETING = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})


class RunningJob:
    """Its processes are whatever is below its roots, and stay its own if a root dies."""

    def __init__(self, roots: Iterable[procfs.Stat]) -> None:
        self.roots = sorted(roots, key=lambda entry: (entry.started, entry.pid))
        self._known = {(entry.pid, entry.started) for entry in self.roots}
        self.command = procfs.command(self.pid)
        self.directory = procfs.link(f"/proc/{self.pid}/cwd")

    @property
    def pid(self) -> int:
        return self.roots[0].pid

    def processes(self) -> list[procfs.Stat]:
        """Parents before their children."""
        table = _others()
        known = {pid: entry for pid, entry in table.items() if (pid, entry.started) in self._known}
        tops = [entry for entry in known.values() if entry.parent not in known]
        found = tops + procfs.descendants([entry.pid for entry in tops], table)
        self._known = {(entry.pid, entry.started) for entry in found}
        return found

    def probes(self) -> ProbeFolder | None:
        """If it runs under `whyhang run`. The way through /proc also leads into a container."""
        environment = procfs.environment(self.pid)
        folder = environment.get(FOLDER_VARIABLE) if environment.get(HOME_VARIABLE) in ("", home_of(self.pid)) else None
        paths = (Path(f"{root}{folder}") for root in ("", f"/proc/{self.pid}/root") if folder)
        return next((ProbeFolder(path) for path in paths if os.access(path / "request", os.W_OK)), None)


def job_of(pid: int) -> RunningJob:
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
    """This user's processes that have loaded torch, job by job."""
    finder, jobs, placed = _Finder(), [], set[int]()
    for entry in sorted(finder.table.values(), key=lambda entry: entry.started):
        if entry.pid not in placed and _owner(entry.pid) == _user() and finder.libraries(entry.pid).torch:
            jobs.append(RunningJob(finder.roots_of(entry)))
            placed.update(member.pid for member in jobs[-1].processes())
    return jobs


def _user() -> int:
    """Under sudo, which is the remedy for refused tracing, the one who typed it."""
    return int(os.environ.get("SUDO_UID") or 0) if os.geteuid() == 0 else os.geteuid()


def _owner(pid: int) -> int | None:
    return next(map(int, procfs.fields(f"/proc/{pid}/status").get("Uid", "").split()), None)


def _others() -> dict[int, procfs.Stat]:
    table = procfs.all_processes()
    table.pop(os.getpid(), None)
    return table


class _Finder:
    def __init__(self) -> None:
        self.table = _others()
        self.libraries = functools.cache(procfs.libraries)
        self._environment = functools.cache(live_environment.environment)
        self._command = functools.cache(procfs.command)

    def roots_of(self, entry: procfs.Stat) -> list[procfs.Stat]:
        supervisor = self._environment(entry.pid).get(SUPERVISOR_VARIABLE, str(entry.pid))
        children = (child for child in self.table.values() if str(child.parent) == supervisor)
        if watched := [c for c in children if self._environment(c.pid).get(SUPERVISOR_VARIABLE) == supervisor]:
            below = procfs.descendants([int(supervisor)], self.table)
            if str(entry.pid) == supervisor or entry in below:  # srun's tasks inherit the variable, and are not below.
                return watched
        roots = {self._top(entry)}
        members = [*roots, *procfs.descendants([root.pid for root in roots], self.table)]
        for member in members:  # Ranks of a shell script, a scheduler or a dead launcher have no common root.
            for peer in self._peers(member):
                if peer not in members:
                    roots.add(top := self._top(peer))
                    members += [top, *procfs.descendants([top.pid], self.table)]
        inside = {member.pid for member in members}
        return [root for root in roots if root.parent not in inside]

    def _top(self, entry: procfs.Stat) -> procfs.Stat:
        if not any(self.libraries(one.pid).torch for one in (entry, *procfs.descendants([entry.pid], self.table))):
            entry = next((above for above in self._above(entry) if self.libraries(above.pid).torch), entry)
        while (parent := self.table.get(entry.parent)) and parent.pid > 1:
            above = self.table.get(parent.parent)
            if self._serves(entry, parent):
                entry = parent
            elif (
                parent.name in _SHELLS and above and self._rank(parent.pid) is not None and self._serves(parent, above)
            ):
                entry = above
            else:
                break
        return entry

    def _above(self, entry: procfs.Stat) -> Iterator[procfs.Stat]:
        """Up to, and without, whatever started us too."""
        ours = {process.pid for process in psutil.Process().parents()}
        while (parent := self.table.get(entry.parent)) and parent.pid not in ours:
            yield (entry := parent)

    def _rank(self, pid: int) -> int | None:
        return rank_in(self._environment(pid))[0]

    def _serves(self, child: procfs.Stat, parent: procfs.Stat) -> bool:
        """Whether the two are one job. A program that starts several jobs, such as a sweep, is part of none."""
        if not self.libraries(parent.pid).python:
            return False
        command, theirs = self._command(child.pid), self._command(parent.pid)
        if child.forked or child.ended or any(map(_CHILD_OF_MULTIPROCESSING.match, command)):
            return True
        if any(_LAUNCHER.search(word) for word in theirs[:4]):
            return True
        if self._rank(child.pid) is not None:
            scripts = (
                {os.path.basename(word) for word in words if word.endswith(".py")} for words in (command, theirs)
            )
            return self._rank(parent.pid) == self._rank(child.pid) or bool(set.intersection(*scripts))
        return False

    def _meeting(self, pid: int) -> tuple[str | None, ...] | None:
        """Equal for the ranks of one job."""
        environment = self._environment(pid)
        if "MASTER_PORT" not in environment or not self.libraries(pid).torch or self._rank(pid) is None:
            return None
        return procfs.link(f"/proc/{pid}/ns/net"), *map(environment.get, _MEETING)

    def _peers(self, entry: procfs.Stat) -> list[procfs.Stat]:
        ends, meeting = self._connections.get(entry.pid, set()), self._meeting(entry.pid)
        peers = [self.table[pid] for pid, theirs in self._connections.items() if ends & theirs]
        return peers + [other for other in self._ranks if meeting and self._meeting(other.pid) == meeting]

    @functools.cached_property
    def _ranks(self) -> list[procfs.Stat]:
        return [entry for entry in self.table.values() if "MASTER_PORT" in self._environment(entry.pid)]

    @functools.cached_property
    def _connections(self) -> dict[int, set[frozenset[str]]]:
        """Of each process that has a process group, its connections within this machine."""
        sockets, found = read_sockets(), {}
        for pid in self.table:
            tids = procfs.listing(f"/proc/{pid}/task")
            if tids[1:] and any(_COMMUNICATORS.search(procfs.read(f"/proc/{pid}/task/{tid}/comm")) for tid in tids):
                own = ((name, sockets[name].peer) for name in procfs.descriptors(pid).values() if name in sockets)
                found[pid] = {frozenset((name, peer)) for name, peer in own if peer}
        return found
