"""Who is who among the processes of a job that is ending."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterable

from whyhang.collect import procfs
from whyhang.supervise.tree import ProcessTree


def handles(entry: procfs.Stat, number: int) -> bool:
    return number in procfs.signals_in(entry.pid, "SigCgt")


def ignores(pid: int, number: int) -> bool:
    return number in procfs.signals_in(pid, "SigIgn")


def began_before(entry: procfs.Stat, moment: float) -> bool:
    """`moment` is by `time.monotonic`."""
    since_boot_s = time.clock_gettime(time.CLOCK_BOOTTIME) - (time.monotonic() - moment)
    return entry.started < int(since_boot_s * os.sysconf("SC_CLK_TCK"))


class ProcessTable:
    """The living processes at one moment, parents before their children."""

    def __init__(self, tree: ProcessTree, trainers: Collection[int], asked_at: float) -> None:
        """`trainers` are the pids that the probe saw train. `asked_at` is when the job was asked to end."""
        self.living = living = tree.living()
        self._command, self._under_nohup = tree.pid, signal.SIGHUP in tree.inheritance.ignored
        self._by_pid = {entry.pid: entry for entry in living}
        self.older = {entry.pid for entry in living if began_before(entry, asked_at)}
        self.trainers = self.older & {*trainers, *self._torchruns_ranks()}

    def above(self, pids: Iterable[int]) -> set[int]:
        found = set()
        for pid in pids:
            while (pid := self._by_pid[pid].parent) in self._by_pid:
                found.add(pid)
        return found

    def with_descendants(self, pids: Collection[int]) -> set[int]:
        return {*pids, *(entry.pid for entry in procfs.descendants(pids, self._by_pid))}

    def is_orphan(self, pid: int) -> bool:
        return pid != self._command and self._by_pid[pid].parent not in self._by_pid

    def detached(self) -> set[int]:
        """The first process of each branch that left by `setsid` or `nohup`. Launchers do that to ranks too."""
        core = self.trainers | self.above(self.trainers) | {self._command}
        sessions = {self._command, os.getsid(0), *map(_session_of, self.trainers)}
        return {entry.pid for entry in self.living if entry.pid not in core and self._has_left(entry, sessions)}

    def _has_left(self, entry: procfs.Stat, sessions: set[int | None]) -> bool:
        has_inherited_it = self._under_nohup or ignores(entry.parent, signal.SIGHUP)
        is_immune = ignores(entry.pid, signal.SIGHUP) and not has_inherited_it
        return is_immune or _session_of(entry.pid) not in {*sessions, _session_of(entry.parent), None}

    def savers(self) -> set[int]:
        """Those that may answer TERM with a checkpoint, without the launchers above them and the workers below."""
        handling = {entry.pid for entry in self.living if handles(entry, signal.SIGTERM)}
        copies = {entry.pid for entry in self.living if entry.forked and entry.parent in handling}
        servants = (self.with_descendants(self.trainers) | copies) - self.trainers
        candidates = handling - servants
        launchers = self.above(candidates | self.trainers) - self.trainers
        return candidates - launchers

    def _torchruns_ranks(self) -> Iterable[int]:
        """Each has a session of its own (`SubprocessHandler`, torch 2.13). What it starts inherits its variables."""
        oldest: dict[tuple[str, str | None], int] = {}
        for entry in sorted(self.living, key=lambda entry: entry.started):
            environment = procfs.environment(entry.pid)
            if (run := environment.get("TORCHELASTIC_RUN_ID")) and run != os.environ.get("TORCHELASTIC_RUN_ID"):
                oldest.setdefault((run, environment.get("RANK")), entry.pid)
        return oldest.values()


def _session_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None
