"""Remembering when a process last had its GPU work. One reading can fall between two bursts."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from whyhang.knowledge.devices import is_computing
from whyhang.model import Evidence, Job, Process


class GpuWork:
    def __init__(self) -> None:
        self._resumptions: dict[int, int] = {}
        self._worked_at: dict[int | None, float] = {}

    def add_to(self, evidence: Evidence, resumptions: Mapping[int, int]) -> Evidence:
        """`resumptions` counts, by pid, the times that the main thread was found to have run any Python."""
        job, now = Job(evidence), time.monotonic()
        for process in evidence.processes:
            if process.uses_gpu and (is_computing(job, process) or self._launches(process, resumptions)):
                self._worked_at[process.pid] = now
        self._resumptions.update(resumptions)
        worked = self._worked_at
        known = (replace(p, gpu_worked_ago_s=now - worked[p.pid]) if p.pid in worked else p for p in evidence.processes)
        return replace(evidence, processes=tuple(known))

    def _launches(self, process: Process, resumptions: Mapping[int, int]) -> bool:
        """Small kernels, or a shared GPU, can read like a wait. But a host that waits for its GPU runs no Python."""
        pid, main = process.pid or 0, process.main_thread
        resumed = pid in resumptions and resumptions[pid] > self._resumptions.get(pid, resumptions[pid])
        polls = main is None or main.syscall is not None or not main.computes
        return resumed and not polls and not process.pending
