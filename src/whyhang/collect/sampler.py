"""One sample of a live job on this machine, as `Evidence`."""

import contextlib
import os
import platform
import signal
import socket
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from whyhang.collect import procfs
from whyhang.collect.activity import Meter
from whyhang.collect.deadline import Task, within
from whyhang.collect.gaps import AMD_GAP, changed_source, find_gaps
from whyhang.collect.gpu import NO_DRIVER, read_gpus
from whyhang.collect.gpu_work import GpuWork
from whyhang.collect.histories import live_history, timeout_history
from whyhang.collect.native_stacks import NativeStacks
from whyhang.collect.observe import Observation, observe
from whyhang.collect.probe_files import Facts, ProbeFolder, Snapshot
from whyhang.collect.ranks import all_on_this_node, is_local, label_ranks, vanished_ranks
from whyhang.collect.scrubbing import scrub_process, scrub_snippet
from whyhang.collect.side_batches import SideBatches
from whyhang.collect.sockets import read_sockets
from whyhang.collect.source import Sources, read_snippet
from whyhang.knowledge.stacks import own_code
from whyhang.model import Event, Evidence, Exit, Gap, Gpu, History, Machine, Process, Rendezvous, Snippet
from whyhang.model.groups import meeting_of
from whyhang.model.history import SYNCHRONOUS_BACKENDS
from whyhang.model.ranks import format_ranks
from whyhang.model.secrets import known_secrets
from whyhang.model.states import TRANSFERS

_GpuReading = tuple[tuple[Gpu, ...], tuple[Event, ...], dict[str, str], tuple[Gap, ...]]

PROBE_DEADLINE_S = 1.5
PROCESS_DEADLINE_S = 12.0
GPU_DEADLINE_S = 5.0
_CRASHES = frozenset({-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT})
_MAX_CRASHES = 4
_PARALLEL = max(4, min(16, os.cpu_count() or 1))


class Sampler:
    """Activity is measured from one sample to the next, so use a new one for each stall."""

    def __init__(self, probes: ProbeFolder | None, source: Literal["run", "attach"]) -> None:
        self._probes, self._source = probes, source
        self._meters: dict[tuple[int, int], Meter] = {}
        self._late: dict[int, Task[Observation]] = {}
        self._secrets: set[str] = set(known_secrets(os.environ))
        self._directory = ""
        self._gpu_work = GpuWork()
        self._cells = str(probes.path) if probes else None
        self._native = NativeStacks()
        self.side_batches = SideBatches()
        self.unprobed = False
        """Some process uses torch without the probe, so the counters may miss progress."""
        self.hung = False
        """Set it to have the probes read what is safe to read only in a job that is hung."""
        self.holds_back = False
        """The last sample would have shown more with `hung`."""

    @property
    def secrets(self) -> tuple[str, ...]:
        return tuple(sorted(self._secrets, key=len, reverse=True))

    def sample(self, tree: Sequence[procfs.Stat], exits: Mapping[int, Exit] = {}) -> Evidence:
        """`tree` has the job's processes, parents first; `exits` what is known of those that are gone."""
        gpus = Task(lambda: read_gpus(GPU_DEADLINE_S))
        facts, snapshots = self._ask_probes(tree)
        self.side_batches.note(snapshots)
        seen, gaps = self._observe(tree, snapshots)
        has_probes = any(own.has_torch for own in facts.values())
        for one in seen:
            self._secrets.update(known_secrets(one.environment, one.process.command))
            own = facts.get(one.stat.pid)
            one.process = replace(one.process, environment=one.environment, probed=one.stat.forked and has_probes)
            if own is not None:
                one.process = self._with_probe(one.process, own, snapshots.get(one.stat.pid))
        gone = self._gone(facts, {one.stat.pid for one in seen}, exits)
        label_ranks(seen)
        self.unprobed = any(one.has_torch and not one.process.probed and not one.stat.forked for one in seen)
        living = {(one.process.rank, meeting_of(one.process)) for one in seen if one.process.state != "exited"}
        processes = [one.process for one in seen if _matters(one.process)]
        processes += [process for process in gone if not _is_replaced(process, living)]
        if self._source == "attach" or self.unprobed:
            known = {process.rank for process in processes}
            processes += [process for process in vanished_ranks(seen) if process.rank not in known]
        unwritten = self._probes.unwritten_counts() if self._probes else {}
        gaps += find_gaps(seen, facts, snapshots, self._probes is not None, unwritten)
        self._directory = next((one.directory for one in seen[::-1] if one.has_torch), self._directory)
        self.holds_back = not self.hung and any(own.captured_collectives for own in snapshots.values())
        resumptions = {pid: own.resumptions for pid, own in snapshots.items() if own.resumptions is not None}
        return self._native.add_to(self._gpu_work.add_to(self._assemble(processes, facts, gpus, gaps), resumptions))

    def with_native_stacks(self, evidence: Evidence, pids: Collection[int]) -> Evidence:
        """This pauses those processes. Later samples keep the frames of each thread that has not moved."""
        self._native.take(pids)
        for (pid, _), meter in self._meters.items():
            meter.was_paused |= pid in pids
        return self._native.add_to(evidence)

    def with_histories(self, evidence: Evidence, histories: Mapping[int, History]) -> Evidence:
        """Give the processes with these pids their histories, and add the source of the calls in them."""
        processes = [
            scrub_process(replace(process, history=histories[process.pid]), self.secrets)
            if process.pid is not None and process.pid in histories
            else process
            for process in evidence.processes
        ]
        snippets = evidence.snippets
        with contextlib.suppress(TimeoutError):
            snippets = within(3, lambda: self._snippets(processes))[0]
        return replace(evidence, processes=tuple(processes), snippets=snippets)

    def _ask_probes(self, tree: Sequence[procfs.Stat]) -> tuple[dict[int, Facts], dict[int, Snapshot]]:
        probes = self._probes
        if probes is None:
            return {}, {}
        awake = {entry.pid for entry in tree if entry.state not in "ZXTt"}
        unwritten = probes.find_unwritten([entry.pid for entry in tree])
        answering = {*probes.pids("status"), *probes.pids("answers")} - unwritten
        snapshots = probes.ask(awake & answering, PROBE_DEADLINE_S, self.hung)
        current = (pid for pid in probes.pids("facts") if pid not in unwritten)
        return {pid: found for pid in current if (found := probes.facts(pid))}, snapshots

    def _observe(
        self, tree: Sequence[procfs.Stat], snapshots: Mapping[int, Snapshot]
    ) -> tuple[list[Observation], list[Gap]]:
        sockets = read_sockets()
        self._meters = {key: self._meters.get(key) or Meter() for key in ((e.pid, e.started) for e in tree)}
        self._late = {pid: task for pid, task in self._late.items() if not task.done}
        deadline = time.monotonic() + PROCESS_DEADLINE_S
        tasks: dict[procfs.Stat, Task[Observation]] = {}

        def start(entry: procfs.Stat) -> Task[Observation]:
            meter = self._meters[entry.pid, entry.started]
            return Task(lambda: observe(entry, snapshots.get(entry.pid), meter, sockets, self._cells))

        for entry in tree:
            while sum(not task.done for task in tasks.values()) >= _PARALLEL and time.monotonic() < deadline - 6:
                time.sleep(0.002)
            tasks[entry] = self._late.get(entry.pid) or start(entry)
        seen = []
        for entry, task in tasks.items():
            try:
                seen.append(task.result(0 if entry.pid in self._late else max(deadline - time.monotonic(), 0)))
            except TimeoutError:
                self._late[entry.pid] = task
                seen.append(Observation(Process(pid=entry.pid, parent=entry.parent, state="alive"), entry))
        late = ", ".join(map(str, list(self._late)[:8]))
        return seen, [Gap(f"process {late}", "reading it blocks, as on a mount that does not answer")] * bool(late)

    def _with_probe(self, process: Process, facts: Facts, snapshot: Snapshot | None) -> Process:
        assert self._probes and process.pid
        if not facts.has_torch:
            return replace(process, errors=tuple(facts.errors), versions=facts.versions, probed=False)
        status = self._probes.status(process.pid)
        if snapshot is None and facts.finished_at:  # It wrote one as it finished.
            snapshot = self._probes.snapshot(process.pid)
        history = None
        if facts.joined:
            history = live_history(self._probes, process.pid, facts, snapshot) if snapshot else None
            history = history or timeout_history(self._probes, facts)
        environment = process.environment | facts.environment
        local = (is_local(facts.address) if facts.address else False) or all_on_this_node(environment)
        groups = tuple(map(format_ranks, facts.new_groups))
        meeting = Rendezvous(facts.address, local, facts.joined, groups, facts.came_at, facts.joined_at or None)
        restarts = (environment.get(f"TORCHELASTIC_{name}", "0") for name in ("MAX_RESTARTS", "RESTART_COUNT"))
        return replace(
            process,
            rank=facts.rank,
            world_size=facts.world_size,
            probed=facts.counts_progress,
            finished=facts.finished_at is not None,
            replaceable=len(set(restarts)) > 1,
            uses_gpu=process.uses_gpu or bool(facts.devices) or (snapshot is not None and snapshot.recorder.on_device),
            step=status.steps if status else None,
            steps_ahead=_steps_ahead(history, snapshot) if history and snapshot else 0,
            batches=status.batches or None if status else None,
            passes=status.passes or None if status else None,
            rendezvous=meeting if facts.rank is not None else None,
            history=history,
            errors=tuple(facts.errors),
            environment=environment,
            versions=facts.versions,
        )

    def _gone(self, facts: Mapping[int, Facts], present: set[int], exits: Mapping[int, Exit]) -> list[Process]:
        statuses = {pid: (parent, status) for parent, own in facts.items() for pid, status in own.child_exits.items()}
        gone = []
        for pid, own in facts.items():
            if pid not in present and (own.rank is not None or any(error.fate == "fatal" for error in own.errors)):
                parent, status = statuses.get(pid, (None if own.has_torch else own.parent, None))
                known = exits.get(pid, Exit())
                exit_ = Exit(known.status if status is None else status, own.finished_at or known.time)
                gone.append(self._with_probe(Process(pid=pid, parent=parent, state="exited", exit=exit_), own, None))
        killed = {pid: found for pid, found in statuses.items() if found[1] in _CRASHES and pid not in present}
        for pid in sorted(killed.keys() - {process.pid for process in gone})[-_MAX_CRASHES:]:
            gone.append(Process(pid=pid, parent=killed[pid][0], state="exited", exit=Exit(killed[pid][1])))
        return sorted(gone, key=lambda process: (process.exit and process.exit.time) or 0)

    def _assemble(
        self, processes: list[Process], probes: Mapping[int, Facts], gpus: Task[_GpuReading], gaps: list[Gap]
    ) -> Evidence:
        host, secrets = socket.gethostname(), self.secrets
        try:
            found, events, facts, gpu_gaps = gpus.result(GPU_DEADLINE_S + 1)
        except TimeoutError:
            found, events, facts, gpu_gaps = (), (), {}, (Gap("GPU state", "the driver did not answer"),)
        processes = [
            scrub_process(replace(p, host=host, devices=_devices(p, probes.get(p.pid or 0), found)), secrets)
            for p in processes
        ]
        snippets: tuple[Snippet, ...] = ()
        with contextlib.suppress(TimeoutError):
            snippets, changed = within(3, lambda: self._snippets(processes))
            gaps = [*gaps, *changed]
        machine = Machine(host, {"kernel": platform.release(), **facts}, found)
        gaps = [*gaps, *(gap for gap in gpu_gaps if gap != NO_DRIVER or AMD_GAP not in gaps)]
        evidence = Evidence(self._source, tuple(processes), (machine,), taken_at=time.time(), snippets=snippets)
        return replace(evidence, events=tuple(replace(event, host=host) for event in events), gaps=tuple(gaps))

    def _snippets(self, processes: Sequence[Process]) -> tuple[tuple[Snippet, ...], list[Gap]]:
        places = {(frame, p.age_s) for p in processes for stack in p.stacks for frame in own_code(stack)}
        files = {(frame.file, age_s): frame for frame, age_s in places}
        paths = {key: Sources(self._directory, key[1], self._cells).path(frame) for key, frame in files.items()}
        changed = sorted({file for (file, _), path in paths.items() if path is None})
        lines = sorted({(f.file, f.line, paths[f.file, age_s] or "") for f, age_s in places if f.file not in changed})
        found, secrets = (read_snippet(path, file, line) for file, line, path in lines), self.secrets
        return tuple(scrub_snippet(one, secrets) for one in found if one), list(map(changed_source, changed[:2]))


def _steps_ahead(history: History, snapshot: Snapshot) -> int:
    on_hosts = {log.name for log in history.groups if log.backend in SYNCHRONOUS_BACKENDS}
    queued = (p for p in history.pending if p.group not in on_hosts and p.call.op not in TRANSFERS)
    oldest_s = max((pending.age_s or 0 for pending in queued), default=0)
    return sum(made_at > snapshot.time - oldest_s for made_at in snapshot.step_times)


def _devices(process: Process, facts: Facts | None, gpus: Sequence[Gpu]) -> tuple[int, ...]:
    uuids = facts.devices if facts else ()
    return tuple(g.index for g in gpus if process.pid in g.pids or (g.uuid or "").removeprefix("GPU-") in uuids)


def _is_replaced(gone: Process, living: set[tuple[int | None, Hashable]]) -> bool:
    """A living process has its rank, and not in another world while its own lives on."""
    meetings = {meeting for rank, meeting in living if rank == gone.rank is not None}
    lives_on = any(rank is not None and meeting == meeting_of(gone) for rank, meeting in living)
    return bool(meetings) and (meeting_of(gone) in meetings or not lives_on)


def _matters(process: Process) -> bool:
    """A worker that has ended matters only if it failed."""
    crashed = process.exit is not None and process.exit.status in _CRASHES
    return process.state != "exited" or process.rank is not None or crashed or bool(process.errors)
