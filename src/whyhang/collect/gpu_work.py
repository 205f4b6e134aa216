"""Remembering when a process last had its GPU work. One reading can fall between two bursts."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from whyhang.analysis.devices import is_computing
from whyhang.analysis.job import Job
from whyhang.model.evidence import Evidence
from whyhang.model.process import Process


class GpuWork:
    def __init__(self) -> None:
        self._allocations: dict[int, int] = {}
        self._worked_at: dict[int | None, float] = {}

    def add_to(self, evidence: Evidence, allocations: Mapping[int, int]) -> Evidence:
        """`allocations` counts, by pid, the tensors that torch has ever made on a GPU."""
        job, now = Job(evidence), time.monotonic()
        for process in evidence.processes:
            if process.uses_gpu and (is_computing(job, process) or self._launches(process, allocations)):
                self._worked_at[process.pid] = now
        self._allocations.update(allocations)
        worked = self._worked_at
        known = (replace(p, gpu_worked_ago_s=now - worked[p.pid]) if p.pid in worked else p for p in evidence.processes)
        return replace(evidence, processes=tuple(known))

    def _launches(self, process: Process, allocations: Mapping[int, int]) -> bool:
        """Small kernels, or a shared GPU, draw as little power as a wait. But a host that waits makes no tensors."""
        pid = process.pid or 0
        grew = pid in allocations and allocations[pid] > self._allocations.get(pid, allocations[pid])
        return grew and not (process.history and process.history.pending)
