"""Which GPUs a process uses, and when it last had them work. One sample can fall between two bursts."""

import time
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from whyhang.knowledge.devices import is_computing
from whyhang.model import Evidence, Gpu, Job, Process


def uses_device(pid: int | None, uuids: Collection[str], gpu: Gpu) -> bool:
    """Whether the driver lists the process on this GPU, or the GPU is among the `uuids` that its probe gave."""
    return pid in gpu.pids or (gpu.uuid or "").removeprefix("GPU-") in uuids


class GpuWork:
    """When each process's GPU was last seen to compute, or to be given new work, during one stall."""

    def __init__(self) -> None:
        self._resumptions: dict[int, int] = {}
        self._worked_at: dict[int | None, float] = {}

    def add_to(self, evidence: Evidence, resumptions: Mapping[int, int]) -> Evidence:
        """Set `gpu_worked_ago_s` on each process whose GPU has worked.

        `resumptions` counts, by pid, the times that the main thread was found to have run any Python.
        """
        job = Job(evidence)
        now = time.monotonic()
        for process in evidence.processes:
            if process.uses_gpu and (is_computing(job, process) or self._launches_kernels(process, resumptions)):
                self._worked_at[process.pid] = now
        self._resumptions.update(resumptions)

        processes = []
        for process in evidence.processes:
            if process.pid in self._worked_at:
                process = replace(process, gpu_worked_ago_s=now - self._worked_at[process.pid])
            processes.append(process)
        return replace(evidence, processes=tuple(processes))

    def _launches_kernels(self, process: Process, resumptions: Mapping[int, int]) -> bool:
        """Whether the host has given its GPU new work since the last sample.

        Small kernels, or a shared GPU, can read like a wait. But a host that waits for its GPU runs no Python.
        """
        pid = process.pid or 0
        if pid not in resumptions or pid not in self._resumptions or resumptions[pid] <= self._resumptions[pid]:
            return False
        main = process.main_thread
        only_polls = main is None or main.syscall is not None or not main.computes
        return not only_polls and not process.pending
