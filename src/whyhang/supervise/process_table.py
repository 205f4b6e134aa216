"""The role of each process in a job that is ending: trainer, launcher, worker or daemon."""

import os
import signal
import time
from collections.abc import Collection, Iterable

from whyhang.collect import procfs
from whyhang.knowledge.libraries.table import TORCHRUN_RUN_ID
from whyhang.model.debugging import suppressed
from whyhang.supervise.tree import ProcessTree


def handles(entry: procfs.Stat, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    return number in procfs.signals_in(entry.pid, "SigCgt")


def ignores(pid: int, number: int) -> bool:
    """Whether the process ignores this signal."""
    return number in procfs.signals_in(pid, "SigIgn")


def began_before(entry: procfs.Stat, moment: float) -> bool:
    """Whether the process started before `moment`, which is by `time.monotonic`."""
    since_boot_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (time.monotonic() - moment)
    return entry.started < int(since_boot_s * os.sysconf("SC_CLK_TCK"))


class ProcessTable:
    """The living processes at one moment, parents before their children."""

    def __init__(self, tree: ProcessTree, trainers: Collection[int], asked_at: float) -> None:
        """Read the table. `trainers` are the pids that the probe saw train; the job was asked to end at `asked_at`."""
        self.living = tree.living()
        self._command_pid = tree.pid
        self._under_nohup = signal.SIGHUP in tree.inherited_signals.ignored
        self._by_pid = {entry.pid: entry for entry in self.living}
        self.older = {entry.pid for entry in self.living if began_before(entry, asked_at)}
        """The pids that were there before the job was asked to end."""
        self.trainers = self.older & {*trainers, *self._torchrun_ranks()}

    def ancestors(self, pids: Iterable[int]) -> set[int]:
        """Return the processes of the job that are above any of these."""
        found = set()
        for pid in pids:
            parent = self._by_pid[pid].parent
            while parent in self._by_pid:
                found.add(parent)
                parent = self._by_pid[parent].parent
        return found

    def with_descendants(self, pids: Collection[int]) -> set[int]:
        descendants = {entry.pid for entry in procfs.descendants(pids, self._by_pid)}
        return descendants.union(pids)

    def is_orphan(self, pid: int) -> bool:
        return pid != self._command_pid and self._by_pid[pid].parent not in self._by_pid

    def detached(self) -> set[int]:
        """Return the first process of each branch that left the job by `setsid` or `nohup`.

        Launchers do that to ranks too, so trainers and their ancestors never count.
        """
        core = self.trainers | self.ancestors(self.trainers) | {self._command_pid}
        sessions = {_session_of(pid) for pid in self.trainers} | {self._command_pid, os.getsid(0)}
        return {entry.pid for entry in self.living if entry.pid not in core and self._is_detached(entry, sessions)}

    def _is_detached(self, entry: procfs.Stat, job_sessions: set[int | None]) -> bool:
        inherits_nohup = self._under_nohup or ignores(entry.parent, signal.SIGHUP)
        if ignores(entry.pid, signal.SIGHUP) and not inherits_nohup:
            return True
        session = _session_of(entry.pid)
        return session is not None and session not in job_sessions and session != _session_of(entry.parent)

    def savers(self) -> set[int]:
        """Return those that may answer TERM with a checkpoint, without the launchers above and the workers below."""
        with_handler = {entry.pid for entry in self.living if handles(entry, signal.SIGTERM)}
        # A fork has its parent's handler, whether or not it has anything to save.
        forks = {entry.pid for entry in self.living if entry.forked and entry.parent in with_handler}
        workers = (self.with_descendants(self.trainers) | forks) - self.trainers
        possible_savers = with_handler - workers
        launchers = self.ancestors(possible_savers | self.trainers) - self.trainers
        return possible_savers - launchers

    def _torchrun_ranks(self) -> Iterable[int]:
        """Return the ranks that torchrun started: the oldest process with each rank's variables.

        Each has a session of its own (`SubprocessHandler`, torch 2.13). What it starts inherits its variables.
        """
        own_run_id = os.environ.get(TORCHRUN_RUN_ID)
        oldest: dict[tuple[str, str | None], int] = {}
        for entry in sorted(self.living, key=lambda entry: entry.started):
            environment = procfs.environment(entry.pid)
            run_id = environment.get(TORCHRUN_RUN_ID)
            if run_id and run_id != own_run_id:
                oldest.setdefault((run_id, environment.get("RANK")), entry.pid)
        return oldest.values()


def _session_of(pid: int) -> int | None:
    with suppressed(OSError):
        return os.getsid(pid)
    return None
