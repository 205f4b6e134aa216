"""What people paste about the machine: dmesg, nvidia-smi, ps and collect_env."""

from collections.abc import Iterator

from msgspec.structs import replace

from whyhang.model import Event, Evidence, Gpu, Machine
from whyhang.readers.logs.parser import LogMatch, LogParser, Passage, rule

_BUS = r"(?P<bus_id>(?:[0-9A-Fa-f]{4,8}:)?[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}(?:\.\d)?)"
_MAX_GPUS = 64
_MAX_USERS = 2500
_OF_A_GPU = ("gpu", "xid", "gpu_lost", "iommu_fault")


class Kernel(LogParser):
    cues = ("NVRM", "IO_PAGE_FAULT", "DMAR: [DMA", "Out of memory", "blocked for more", "device handle", "GPU is lost",
            "%CPU %MEM", "PID TTY STAT", "GPU reset begin", "nfs: server", "was evicted by")  # fmt: skip
    rules = (
        rule("xid", rf"Xid \((?:PCI:)?{_BUS}[^)]{{0,20}}\): <code>,"),
        rule(
            "gpu_lost", rf"GPU (?:at )?{_BUS}(?:: GPU| NVRM:[^\n]{{0,80}}[\s\S]{{0,120}}?)? (?:has )?fallen off the bus"
        ),
        rule("gpu_lost", rf"The NVIDIA GPU {_BUS}[\s\S]{{0,300}}?fallen off the bus"),
        rule("gpu_lost", rf"Unable to determine the device handle for (?:GPU|gpu) (?:\d{{1,2}}:\s)?{_BUS}"),
        rule("iommu_fault", rf"nvidia {_BUS}: (?:AMD-Vi: )?Event logged \[IO_PAGE_FAULT"),
        # These name no driver: they count only for a bus id that other lines show to be a GPU's.
        rule("dma_fault", rf"Event logged \[IO_PAGE_FAULT device={_BUS}"),
        rule("dma_fault", rf"DMAR: \[DMA [^\]]{{1,40}}\] Request device \[{_BUS}\]"),
        rule("gpu_reset", rf"amdgpu {_BUS}: (?:amdgpu: )?GPU reset begin"),
        rule("mount", r"nfs: server (?P<server>[\w.:-]{1,253}) (?:not responding|(?P<answers>OK))"),
        rule("mount", r"This client was evicted by (?P<server>[\w.-]{1,80})"),
        rule("kernel_oom", r"ut of memory: Kill(?:ed)? process <pid>[^(]{0,20}\((?P<name>[^)]{1,40})\)"),
        rule("blocked_task", r"task (?P<name>[\w:./-]{1,40}):<pid> blocked for more than <seconds> seconds"),
        rule(
            "ps",
            r"\s<pid>\s{1,9}(?:\d{1,4}(?:\.\d)?\s{1,9}\d{1,3}\.\d\s{1,9}\d{1,12}\s{1,9}\d{1,12}\s{1,9})?(?:\?|pts/\d{1,4})"
            r"\s{1,12}(?P<state>[DTZ])[<NLsl+]{0,5}\s[^\n]{0,80}?(?:python|pt_main_thread|pt_data_worker)",
        ),
    )

    def amend(self, evidence: Evidence) -> Evidence:
        """Join the kernel's lines to the job's by the bus id."""
        events = evidence.events
        users: dict[int, list[Event]] = {_bus(e.values["bus_id"]): [] for e in events if e.kind in _OF_A_GPU}
        comms = [event for event in events if event.kind == "comm" and "bus" in event.values]
        for comm in comms:
            users.setdefault(int(comm.values["bus"], 16) >> 4 & 0xFFFF, []).append(comm)
        hosts = {event.host for event in comms}

        def joined(event: Event) -> Event:
            if event.kind == "dma_fault" and _bus(event.values["bus_id"]) in users:
                return replace(event, kind="iommu_fault")
            if event.kind not in ("xid", "gpu_lost"):
                return event
            # Every node has the same bus ids.
            there = {event.host} if event.host or len(hosts) > 1 else hosts
            ranks = {comm.rank for comm in users[_bus(event.values["bus_id"])][:_MAX_USERS] if comm.host in there}
            return replace(event, rank=ranks.pop() if len(ranks) == 1 else None)

        return replace(evidence, events=tuple(map(joined, events)))


def _bus(bus_id: str) -> int:
    """Bus and device, as in the middle of NCCL's `busId`."""
    return int("".join(bus_id.partition(".")[0].split(":")[-2:]), 16)


class Inventory(LogParser):
    cues = ("NVIDIA-SMI", "MiB / MiB", "PyTorch version")
    rules = (
        # The two rows of one GPU, with or without the table's rules.
        rule(
            "gpu",
            r"(?<![\w.:/])(?P<index>\d{1,2})\s{1,6}(?P<name>[A-Z][\w.\s()-]{2,40}?)\s{1,40}O(?:n|ff) \|? "
            rf"{_BUS}\s[\s\S]{{0,200}}?(?:<power>W|N/A|ERR!) / (?:<limit>W|N/A) \|? <used>MiB / <total>MiB \|? <busy>%",
        ),
        rule("fact", r"Driver Version: (?P<driver>\d{3}\.[\d.]{1,9})"),
        rule("fact", r"Nvidia driver version: (?P<driver>\d{3}\.[\d.]{1,9})"),
        rule("fact", r"PyTorch version: (?P<torch>\d{1,2}\.\d{1,3}\.\d{1,3})"),
        rule("fact", r"CUDA used to build PyTorch: (?P<cuda>\d{1,2}\.\d{1,2})"),
        rule("fact", r"Python version: (?P<python>\d\.\d{1,2})"),
        rule("fact", r"GPU 0: (?P<gpu>(?:NVIDIA|GeForce|Tesla)[\w\x20-]{1,40}?)(?= GPU \d| Nvidia|\n)"),
    )

    def __init__(self) -> None:
        self._gpus: dict[int, Gpu] = {}
        self._facts: dict[str, str] = {}

    def read(self, passage: Passage) -> Iterator[LogMatch]:
        for seen in passage.find(self.rules):
            if seen.kind == "fact":
                self._facts |= seen.values
            elif (index := int(seen.values["index"])) < _MAX_GPUS:
                number = seen.number
                self._gpus[index] = Gpu(
                    index, seen.values["name"], None, seen.values["bus_id"], number("busy"), number("power"),
                    number("limit"), number("used"), number("total"),
                )  # fmt: skip
            yield seen

    def amend(self, evidence: Evidence) -> Evidence:
        if not self._gpus and not self._facts:
            return evidence
        machine = Machine(facts=self._facts, gpus=tuple(gpu for _, gpu in sorted(self._gpus.items())))
        return replace(evidence, machines=(*evidence.machines, machine))
