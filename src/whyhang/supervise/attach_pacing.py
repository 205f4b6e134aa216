"""Sampling a job's pace under `attach`, beside the captures that look for a hang."""

import contextlib
import threading
import time

from whyhang.analysis.live.states.unprobed import all_go_round
from whyhang.analysis.stragglers import compare
from whyhang.analysis.stragglers.lateness import LEAST_WINDOWS
from whyhang.collect.deadline import Task
from whyhang.collect.paces import SampleHistory
from whyhang.collect.probe_files import ProbeFolder
from whyhang.collect.windows import LEAST_S, Member
from whyhang.model import Evidence, Pace, Process

_LEAST_BUDGET_S = 20.0
_ENDING_S = 4.0


def living_ranks(evidence: Evidence) -> list[Process]:
    return [p for p in evidence.processes if p.rank is not None and p.pid and p.state == "alive"]


class PaceSampler:
    """Starts at once. It goes on for as long as more spells could change the answer."""

    def __init__(self, evidence: Evidence, probes: ProbeFolder | None, patience_s: float) -> None:
        ranks = living_ranks(evidence)
        self.pids = [process.pid for process in ranks]
        size = max((process.world_size or len(ranks) for process in ranks), default=0)
        uuids = {gpu.index: (gpu.uuid or "").removeprefix("GPU-") for m in evidence.machines for gpu in m.gpus}
        members = [
            Member(p.pid or 0, p.rank or 0, size, bool(p.uses_gpu), [uuids[n] for n in p.devices]) for p in ranks
        ]
        is_one_world = size > 1 and len({member.rank for member in members}) == len(members)
        self._sample_history = SampleHistory(
            members if is_one_world else (), probes if all(p.probed for p in ranks) else None
        )
        self._cancelled = threading.Event()
        self.budget_s = max(patience_s, _LEAST_BUDGET_S)
        self._sample_history.expected_s = max(LEAST_S * 3 / 4, patience_s / 12)
        self._task = Task(self._sample)

    def _sample(self) -> None:
        began, sample_history = time.monotonic(), self._sample_history
        while sample_history.members and not self._cancelled.is_set():
            before = sample_history.paces
            sample_history.sample(time.monotonic() - began, self._cancelled)
            comparison = compare(sample_history.paces)
            is_over = sample_history.paces == before or comparison.lacks in ("stacks", "readings")
            if is_over or (len(sample_history.paces[0].windows) >= LEAST_WINDOWS and not comparison.is_open):
                return

    @property
    def done(self) -> bool:
        """Or there is nothing to sample for now: no rank has gone round in two spells."""
        recent = [window for pace in self._sample_history.paces for window in pace.windows[-2:]]
        return self._task.done or (
            len(recent) > len(self._sample_history.paces) and not any(window.iterations for window in recent)
        )

    @property
    def saw_it_advance(self) -> bool:
        return all_go_round(self._sample_history.paces)

    def finish(self) -> tuple[Pace, ...]:
        self._cancelled.set()
        with contextlib.suppress(TimeoutError):
            self._task.result(_ENDING_S)
        return self._sample_history.paces
