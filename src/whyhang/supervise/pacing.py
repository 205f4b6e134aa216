"""When `run` samples a job that advances: much at first and while in doubt, and then ever less."""

import collections
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from whyhang.cluster.exchange import Exchange
from whyhang.cluster.paces import latest_paces
from whyhang.collect.deadline import Task
from whyhang.collect.probe_files import Facts, ProbeFolder, Status
from whyhang.collect.progress import exists
from whyhang.model import Pace, Straggler
from whyhang.model.conclusion import Comparison
from whyhang.model.debugging import suppressed

if TYPE_CHECKING:
    from whyhang.collect.paces import SampleHistory

logger = logging.getLogger(__name__)

_WARM_UP_S = 1.0
"""How long after its first progress a job is first sampled."""
_WINDOWS_BEFORE_A_NOTICE = 6
"""How many sample windows there must be before the user is told of a straggler."""
_MAX_EXTRA_WINDOWS = 24.0
"""How many sample windows may be taken with no rest before them, while the answer is in doubt."""
_EXTRA_WINDOW_EVERY_S = 300.0
"""How long it takes to earn one of those back."""
_REST_PER_SECOND = 60.0
"""In the long run, a job rests this long for each second that it is sampled."""
_AGE_PER_REST = 3
"""Before then, a rest is this many times shorter than the job has been sampled for."""
_MAX_NOTICES = 3
"""How often the user is told of new stragglers."""
_CANCEL_DEADLINE_S = 4.0
"""How long the sample window that is under way has to end."""

_World = dict[int, tuple[int, Facts]]
"""The pid and the facts of each rank of one world that is on this node."""


class Pacer:
    """Schedules a job's sample windows, and keeps the stragglers that they show."""

    def __init__(self, probes: ProbeFolder, exchange: Exchange) -> None:
        self._probes = probes
        self._exchange = exchange
        self._history: SampleHistory | None = None
        self._known_pids: set[int] = set()
        self._task: Task[Comparison] | None = None
        self._cancelled = threading.Event()
        self._began_at = 0.0
        self._due_at = 0.0
        self._planned_at = 0.0
        self._extra_windows = _MAX_EXTRA_WINDOWS
        self._gives_notices = True
        """This is the one node of the job that tells the user of stragglers."""
        self._named_ranks: set[int] = set()
        self._notices = 0
        self._has_notice = False
        self.paces: tuple[Pace, ...] = ()
        self.stragglers: Sequence[Straggler] = ()

    def tick(self, statuses: dict[int, Status], advanced: bool) -> None:
        """Collect a sample window that has ended, and start one that is due."""
        if self._task and self._task.done:
            task = self._task
            self._task = None
            self._due_at = math.inf  # If the task failed, `result` raises and no more windows are due.
            comparison = task.result(0)
            self._note_stragglers(comparison)
            self._plan_next_window(comparison)
        if not advanced or self._task:
            return
        self._forget_engines(statuses)
        if statuses.keys() != self._known_pids:
            self._choose_ranks(statuses)
        history = self._history
        if history and time.monotonic() >= self._due_at:
            self._task = Task(lambda: self._sample(history))

    def take_notice(self) -> bool:
        """Return True once for each time that new ranks are found to hold the others up."""
        has_notice = self._has_notice
        self._has_notice = False
        return has_notice

    def finish(self) -> None:
        self._cancelled.set()
        if self._task:
            with suppressed(Exception):  # Nothing of ours may keep the job from its end.
                self._task.result(_CANCEL_DEADLINE_S)

    def _forget_engines(self, statuses: dict[int, Status]) -> None:
        """An engine's workers are not sampled. They join their world before they show what they are."""
        members = self._history.members if self._history else ()
        if any(statuses[member.pid].only_serves for member in members if member.pid in statuses):
            self._history = None
            self._known_pids = set()
            self.paces = ()
            self.stragglers = ()

    def _choose_ranks(self, statuses: dict[int, Status]) -> None:
        """Begin to sample the largest world. One that has ended keeps its answer until the next has one."""
        world = self._largest_world(statuses)
        if not world:
            return
        pids = {pid for pid, _ in world.values()}
        if self._history and {member.pid for member in self._history.members} == pids:
            return
        from whyhang.collect.paces import SampleHistory  # A job of one process never needs these.
        from whyhang.collect.windows import SampledRank

        members = []
        for rank in sorted(world):
            pid, facts = world[rank]
            world_size = facts.world_size or 0
            members.append(SampledRank(pid, rank, world_size, uses_gpu=bool(facts.devices), uuids=facts.devices))
        self._history = SampleHistory(members, self._probes)
        self._began_at = time.monotonic()
        self._extra_windows = _MAX_EXTRA_WINDOWS
        self._due_at = self._began_at + _WARM_UP_S
        self._planned_at = self._due_at
        if not self.paces:
            self.paces = self._history.paces

    def _largest_world(self, statuses: dict[int, Status]) -> _World:
        self._known_pids = set(statuses)
        worlds: dict[object, _World] = collections.defaultdict(dict)
        for pid in statuses:
            facts = self._probes.facts(pid)
            if facts is None or facts.world_size == 1 or statuses[pid].only_serves or not exists(pid):
                continue
            if facts.joined and facts.rank is not None:
                worlds[facts.address, facts.world_size][facts.rank] = (pid, facts)
            else:
                self._known_pids.remove(pid)  # It may join later, so it is asked again.
        return max(worlds.values(), key=len, default={})

    def _sample(self, history: "SampleHistory") -> Comparison:
        """Take one sample window and compare the ranks of all nodes. This runs on a thread of its own."""
        from whyhang.analysis.stragglers import compare

        history.sample(time.monotonic() - self._began_at, self._cancelled)
        of_other_nodes: tuple[Pace, ...] | None = ()
        if history.paces[0].windows:
            of_other_nodes = self._exchange.exchange_paces(history.paces)
        paces = latest_paces((*(of_other_nodes or ()), *history.paces))
        comparison = compare(paces)
        if comparison.lacks != "samples" or not self.stragglers:
            self.paces = paces
            self.stragglers = comparison.stragglers
        self._gives_notices = of_other_nodes == () or history.paces[0].rank == 0
        return comparison

    @property
    def _has_few_windows(self) -> bool:
        assert self._history
        return max(len(pace.windows) for pace in self._history.paces) < _WINDOWS_BEFORE_A_NOTICE

    def _note_stragglers(self, comparison: Comparison) -> None:
        new_ranks = _straggling_ranks(comparison) - self._named_ranks
        if new_ranks and not self._has_few_windows and self._notices < _MAX_NOTICES:
            self._named_ranks |= new_ranks
            self._notices += 1
            self._has_notice = self._gives_notices

    def _plan_next_window(self, comparison: Comparison) -> None:
        assert self._history
        now = time.monotonic()
        earned = (now - self._planned_at) / _EXTRA_WINDOW_EVERY_S
        self._extra_windows = min(self._extra_windows + earned, _MAX_EXTRA_WINDOWS)
        self._planned_at = now
        ranks = _straggling_ranks(comparison)
        may_lead_to_a_notice = self._has_few_windows and (bool(ranks) or self._exchange.spans_nodes)
        wants_more = comparison.is_open or comparison.lacks == "samples" or may_lead_to_a_notice
        if wants_more and self._extra_windows >= 1:
            self._extra_windows -= 1
            rest_s = 0.0
        else:
            rest_s = min((now - self._began_at) / _AGE_PER_REST, _REST_PER_SECOND * self._history.expected_s)
        self._due_at = now + rest_s
        logger.debug("Sample window: stragglers %s; lacks %r; next in %.0f s", sorted(ranks), comparison.lacks, rest_s)


def _straggling_ranks(comparison: Comparison) -> set[int]:
    return {rank for straggler in comparison.stragglers for rank in straggler.ranks}
