"""One world of a job, with the states that the graph is made of. Nothing above this asks where evidence came from."""

import functools
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace

from whyhang.analysis.event_log import FailureSignal, Log
from whyhang.analysis.live.states import endings
from whyhang.analysis.live.states.collectives import Positions
from whyhang.analysis.live.states.frontier import Frontier
from whyhang.analysis.live.states.routine import is_routine
from whyhang.analysis.live.states.tasks import state_of_task
from whyhang.analysis.live.states.threads import wait_of
from whyhang.analysis.live.states.worlds import each_world
from whyhang.analysis.postmortem import comparisons, last_lines, machine, network, reported_endings
from whyhang.analysis.postmortem.reported_waits import counted_ranks, dumped_threads
from whyhang.knowledge.signs import DEPTH
from whyhang.knowledge.stacks import awaits_orders, waits_for_other_nodes
from whyhang.model import Basis, Evidence, EvidenceSource, Job, Process, State, Wait
from whyhang.model.states import Kind

_READINGS = (
    machine.gpu_faults, machine.ras, machine.host_tables, network.warnings, network.rendezvous,
    comparisons.fingerprints, comparisons.late_ranks, comparisons.unranked_calls,
    reported_endings.own_failures, reported_endings.kills, reported_endings.echoes, last_lines.ended_from_outside,
)  # fmt: skip


class JobView(Job):
    def __init__(self, evidence: Evidence) -> None:
        """Where there are several worlds, it is of the largest."""
        evidence, source = each_world(evidence)[0], evidence.source
        has_a_report = any(event.kind == "whyhang_report" for event in evidence.events)
        self.evidence_source = EvidenceSource(
            source in ("run", "attach"), source == "run", source == "logs", has_a_report
        )
        reported = self.evidence_source.reported
        waited = (p.rank for p in evidence.processes if p.fatal_error and not reported and endings.is_victim(p))
        self.log = Log(evidence, [rank for rank in waited if rank is not None])
        super().__init__(replace(evidence, processes=counted_ranks(self.log)) if reported else evidence)
        self.frontier = Frontier(self.ranks)
        self._positions = Positions(self, self.frontier)

    def states_of(self, process: Process) -> tuple[State, list[State]]:
        """The process as a whole, and its threads and tasks, unless it has none that could act."""
        rank, live, history = self.rank_of(process), self.evidence_source.live, process.history
        basis: Basis = "reported" if self.evidence_source.reported else "observed"
        if process.host in self.silent_hosts:
            return State("silent", process, rank=rank), []
        if not live and history is None and not process.threads:
            return State("unseen", process, rank=rank), []
        if process.state in ("exited", "stopped") and (live or not (history and history.pending)):
            return State("exited" if process.state == "exited" else "stopped", process, process.trainer, rank), []
        threads = []
        for thread in process.threads or (None,):
            wait = wait_of(self, process, thread) if thread else Wait("unknown")
            position = self._positions.of(process, thread, wait)
            routine = thread is not None and is_routine(self, process, thread)
            kind: Kind = "collective" if position else wait.kind
            threads.append(State(kind, process, thread, rank, wait, position, basis, routine))
        resting = {state.thread.ident for state in threads if state.thread and state.wait.kind == "event_loop"}
        tasks = [state_of_task(self, process, task, rank) for task in process.tasks if task.loop in resting]
        return State("process", process, rank=rank), threads + tasks

    def dumped(self) -> list[State]:
        return dumped_threads(self, self.log) if self.evidence_source.reported else []

    def failure_signals(self, is_over: bool) -> list[FailureSignal]:
        """The deepest first. While a job is there to be seen, how some of its processes ended is part of the graph."""
        found = [*self._endings()] if is_over else []
        found += (failure_signal for read in _READINGS if self.evidence.events for failure_signal in read(self.log))
        return sorted(found, key=lambda failure_signal: DEPTH[failure_signal.kind])

    def _endings(self) -> Iterator[FailureSignal]:
        return last_lines.how_far(self.log) if self.evidence_source.reported else endings.of_processes(self)

    @functools.cached_property
    def timed_out(self) -> bool:
        return bool(self.log.time_outs) or (not self.evidence_source.reported and endings.timed_out(self.evidence))

    @functools.cached_property
    def is_blind(self) -> bool:
        """Some process runs Python, and none shows a stack or a history."""
        living = [process for process in self.processes if process.python and process.state == "alive"]
        seen = any(process.history or any(thread.stack for thread in process.threads) for process in living)
        return self.evidence.source == "attach" and self.evidence.stall is not None and bool(living) and not seen

    @functools.cached_property
    def has_orphaned_workers(self) -> bool:
        """They keep a dead rank's connections open for up to 5 s more. Then its peers fail, and wait no longer."""
        workers = (p for p in self.processes if p.main_thread and awaits_orders(p.main_thread.stack))
        return any((self.find(p.host, p.parent) or Process(state="exited")).state == "exited" for p in workers)

    @property
    def is_blurred(self) -> bool:
        return self.evidence.source == "dumps" and self.frontier.is_blurred

    @functools.cached_property
    def elsewhere(self) -> Literal["srun_client", "lone_agent"] | None:
        """A launcher with no rank of its own at work, whose job is on nodes that we may not see."""
        living = [process for process in self.processes if process.state != "exited"]
        if not self.evidence.stall or any(p.step or (p.rendezvous and p.rendezvous.joined) for p in living):
            return None
        if any(process.command[:1] and process.command[0].rpartition("/")[2] == "srun" for process in living):
            return "srun_client"
        if any(process.rank is not None for process in living) or 0 < self.world_size <= len(self.ranks):
            return None
        waits = any(p.main_thread and waits_for_other_nodes(p.main_thread.stack) for p in living)
        return "lone_agent" if waits else None
