"""What people paste about the machine: dmesg, nvidia-smi, ps and collect_env."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from whyhang.knowledge.events import Source
from whyhang.knowledge.events.catalog import EVENT_TYPES
from whyhang.knowledge.events.gpu import DMA_FAULT, GPU, GPU_LOST, IOMMU_FAULT, XID
from whyhang.knowledge.events.host import FACT
from whyhang.knowledge.events.nccl import COMM
from whyhang.knowledge.faults import bus_of, bus_of_nccl
from whyhang.model import Event, Evidence, Gpu, Machine
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage

_MAX_GPUS = 64
"""A row with a higher number is taken to be garbled."""
_MAX_COMMS_ON_A_BUS = 2500
"""A bound on the work for one fault. With eight GPUs a node, 16,384 ranks put 2,048 on one bus id."""


class KernelParser(LogParser):
    """Joins the kernel's lines to the job's by the bus id."""

    def amend(self, evidence: Evidence) -> Evidence:
        buses = _Buses(evidence.events)
        events = []
        for event in evidence.events:
            if DMA_FAULT.matches(event) and buses.is_of_a_gpu(event):
                event = replace(event, kind=IOMMU_FAULT.name)
            elif XID.matches(event) or GPU_LOST.matches(event):
                event = replace(event, rank=buses.rank_struck_by(event))
            events.append(event)
        return replace(evidence, events=tuple(events))


class _Buses:
    """Which bus ids are those of GPUs, and which communicators use each."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._of_gpus: set[str] = set()
        self._comms: dict[str, list[Event]] = defaultdict(list)
        self._hosts: set[str | None] = set()
        for event in events:
            if EVENT_TYPES[event.kind].names_gpu:
                self._of_gpus.add(bus_of(event.values["bus_id"]))
            elif COMM.matches(event) and "bus" in event.values:
                bus = bus_of_nccl(event.values["bus"])
                self._of_gpus.add(bus)
                self._comms[bus].append(event)
                self._hosts.add(event.host)

    def is_of_a_gpu(self, fault: Event) -> bool:
        return bus_of(fault.values["bus_id"]) in self._of_gpus

    def rank_struck_by(self, fault: Event) -> int | None:
        """Return the rank that uses the GPU of a fault, if there is exactly one."""
        # Every node has the same bus ids, so a fault with no host is placed only in a job of one node.
        hosts = {fault.host} if fault.host or len(self._hosts) > 1 else self._hosts
        comms = self._comms[bus_of(fault.values["bus_id"])][:_MAX_COMMS_ON_A_BUS]
        ranks = {comm.rank for comm in comms if comm.host in hosts}
        return ranks.pop() if len(ranks) == 1 else None


class InventoryParser(LogParser):
    """Builds a `Machine` from nvidia-smi's table and collect_env's report."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._gpus: dict[int, Gpu] = {}
        self._facts: dict[str, str] = {}

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for match in passage.find(self.rules):
            if match.kind is FACT:
                self._facts.update(match.values)
            elif match.kind is GPU:
                gpu = _gpu_in(match)
                if gpu.index < _MAX_GPUS:
                    self._gpus[gpu.index] = gpu
            yield match

    def amend(self, evidence: Evidence) -> Evidence:
        if not self._gpus and not self._facts:
            return evidence
        gpus = tuple(self._gpus[index] for index in sorted(self._gpus))
        machine = Machine(facts=self._facts, gpus=gpus)
        return replace(evidence, machines=(*evidence.machines, machine))


def _gpu_in(row: LogMatch) -> Gpu:
    return Gpu(
        index=int(row.values["index"]),
        name=row.values["name"],
        bus_id=row.values["bus_id"],
        utilisation_percent=row.number("busy"),
        power_w=row.number("power"),
        power_limit_w=row.number("limit"),
        memory_used_mb=row.number("used"),
        memory_total_mb=row.number("total"),
    )
