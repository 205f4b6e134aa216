"""When `run` samples a job that advances: much at first and while in doubt, and then ever less."""

import collections
import contextlib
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

if TYPE_CHECKING:
    from whyhang.collect.paces import SampleHistory

_WARM_UP_S = 1.0
_WINDOWS_BEFORE_A_NOTICE = 6
_MOST_IN_A_HURRY, _HURRY_REGAINED_S = 24.0, 300.0
_REST_PER_SECOND = 60.0
"""In the long run, a job rests this long for each second that it is sampled."""
_MAX_NOTICES = 3
_ENDING_S = 4.0


class Pacer:
    def __init__(self, probes: ProbeFolder, exchange: Exchange) -> None:
        self._probes, self._exchange = probes, exchange
        self._sample_history: SampleHistory | None = None
        self._pids: set[int] = set()
        self._task: Task[Comparison] | None = None
        self._cancelled = threading.Event()
        self._began_at = self._due_at = self._rested_at = 0.0
        self._hurry = _MOST_IN_A_HURRY
        self._speaks = True
        self._named: set[int] = set()
        self._notices = 0
        self._has_news = False
        self.paces: tuple[Pace, ...] = ()
        self.stragglers: Sequence[Straggler] = ()

    def tick(self, statuses: dict[int, Status], advanced: bool) -> None:
        if self._task and self._task.done:
            task, self._task, self._due_at = self._task, None, math.inf  # After an error of ours, that is all.
            self._plan(task.result(0))
        if not advanced or self._task:
            return
        if statuses.keys() != self._pids:
            self._open(statuses)
        if (sample_history := self._sample_history) and time.monotonic() >= self._due_at:
            self._task = Task(lambda: self._sample(sample_history))

    def has_news(self) -> bool:
        """Once for each rank that is newly found to hold the others up."""
        news, self._has_news = self._has_news, False
        return news

    def finish(self) -> None:
        self._cancelled.set()
        if self._task:
            with contextlib.suppress(Exception):  # Nothing of ours may keep the job from its end.
                self._task.result(_ENDING_S)

    def _open(self, statuses: dict[int, Status]) -> None:
        """Of several worlds, the largest is sampled. One that has ended keeps its answer until the next has one."""
        self._pids, worlds = set(statuses), collections.defaultdict[object, dict[int, tuple[int, Facts]]](dict)
        for pid in statuses:
            facts = self._probes.facts(pid)
            if facts is None or facts.world_size == 1 or not exists(pid):
                continue
            if facts.joined and facts.rank is not None:
                worlds[facts.address, facts.world_size][facts.rank] = pid, facts
            else:
                self._pids.remove(pid)  # To be asked again.
        ranks = max(worlds.values(), key=len, default={})
        if not ranks or (
            self._sample_history and {m.pid for m in self._sample_history.members} == {pid for pid, _ in ranks.values()}
        ):
            return
        from whyhang.collect.paces import SampleHistory  # A job of one process never needs these.
        from whyhang.collect.windows import Member

        members = [Member(pid, rank, f.world_size or 0, bool(f.devices), f.devices) for rank, (pid, f) in ranks.items()]
        self._sample_history = SampleHistory(sorted(members, key=lambda member: member.rank), self._probes)
        self._began_at, self._hurry = time.monotonic(), _MOST_IN_A_HURRY
        self._due_at = self._rested_at = self._began_at + _WARM_UP_S
        self.paces = self.paces or self._sample_history.paces

    def _sample(self, sample_history: "SampleHistory") -> Comparison:
        from whyhang.analysis.stragglers import compare

        sample_history.sample(time.monotonic() - self._began_at, self._cancelled)
        theirs = self._exchange.exchange_paces(sample_history.paces) if sample_history.paces[0].windows else ()
        paces = latest_paces((*(theirs or ()), *sample_history.paces))
        comparison = compare(paces)
        if comparison.lacks != "samples" or not self.stragglers:
            self.paces, self.stragglers = paces, comparison.stragglers
        self._speaks = theirs == () or sample_history.paces[0].rank == 0
        return comparison

    def _plan(self, comparison: Comparison) -> None:
        assert self._sample_history
        now, windows = time.monotonic(), max(len(pace.windows) for pace in self._sample_history.paces)
        named = {rank for straggler in comparison.stragglers for rank in straggler.ranks}
        is_early = windows < _WINDOWS_BEFORE_A_NOTICE
        if named - self._named and not is_early and self._notices < _MAX_NOTICES:
            self._named, self._notices, self._has_news = self._named | named, self._notices + 1, self._speaks
        self._hurry = min(self._hurry + (now - self._rested_at) / _HURRY_REGAINED_S, _MOST_IN_A_HURRY)
        self._rested_at = now
        wants_more = (
            comparison.is_open or comparison.lacks == "samples" or (is_early and (named or self._exchange.spans_nodes))
        )
        if wants_more and self._hurry >= 1:
            self._hurry, self._due_at = self._hurry - 1, now
        else:
            self._due_at = now + min((now - self._began_at) / 3, _REST_PER_SECOND * self._sample_history.expected_s)
