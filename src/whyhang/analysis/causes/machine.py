"""What the kernel, the driver and NCCL's RAS service say. It holds for live jobs and for logs alike."""

from collections.abc import Iterable, Iterator

from whyhang.analysis.devices import known_gpus, visible_gpus
from whyhang.model.diagnosis import CONFIDENCES, Confidence, Finding
from whyhang.model.evidence import Event, Evidence, Machine
from whyhang.model.ranks import name_ranks

_RESTART = "Restart the job. If it comes back on any GPU, suspect a kernel: rerun with CUDA_LAUNCH_BLOCKING=1."
_RESET = "Reset the GPU (`nvidia-smi --gpu-reset`) or reboot. If it comes back, take the node out of service."
_REBOOT = "Reboot the host, and check that GPU's power, cooling and PCIe seating. Until then, run on other nodes."
_NVLINK = "Check `nvidia-smi nvlink --errorcounters`, reset the GPUs, and run on other nodes if it comes back."
# From NVIDIA's Xid catalogue, gravest first. Codes that only follow another fault, or record a repair, are left out.
_XIDS = {
    "79": ("has fallen off the bus", _REBOOT),
    "48": ("had a double-bit ECC error", _RESET),
    "95": ("had an uncontained memory error", _RESET),
    "140": ("had an unrecovered ECC error", _RESET),
    "64": ("failed to remap a bad memory row", _RESET),
    **dict.fromkeys(("74", "144", "145", "149"), ("had an NVLink error", _NVLINK)),
    **dict.fromkeys(("119", "120"), ("has GSP firmware that does not answer", _RESET)),
    "62": ("has a halted micro-controller", _RESET),
    "109": ("timed out in a context switch", _RESET),
    "143": ("failed to initialise", _RESET),
    "94": ("had a contained memory error", _RESTART),
    "8": ("stopped processing", _RESTART),
    "13": ("raised an exception in a kernel", _RESTART),
    "31": ("had a memory page fault", _RESTART),
    "32": ("was sent a corrupt command stream", _RESTART),
}
_MAX_CITED = 3
_MAX_GPUS = 4


def machine_findings(evidence: Evidence) -> tuple[Finding, ...]:
    """Best first. None of them says that a job hangs: they explain one that does."""
    found = [*_gpu_faults(evidence), *_iommu_faults(evidence), *_ras(evidence)]
    return tuple(sorted(found, key=lambda finding: CONFIDENCES.index(finding.confidence)))


def cite(events: Iterable[Event], limit: int = _MAX_CITED) -> tuple[str, ...]:
    """The first few distinct events, each with its file and line where it has one."""
    lines = (f"{e.quote.file}:{e.quote.line}: {e.text}" if e.quote else e.text for e in events)
    return tuple(dict.fromkeys(lines))[:limit]


def _bus(bus_id: str | None) -> str:
    """`0000:03:00.0`, `00000000:03:00.0` and `PCI:0000:03:00` are one device."""
    return ":".join((bus_id or "").lower().partition(".")[0].split(":")[-2:])


def _gpu_faults(evidence: Evidence) -> Iterator[Finding]:
    by_gpu: dict[tuple[str | None, str], list[Event]] = {}
    for event in evidence.events:
        if _is_a_fault(event) and _is_the_jobs(evidence, event) is not False:
            by_gpu.setdefault((event.host, _bus(event.values.get("bus_id"))), []).append(event)
    for events in by_gpu.values():
        events.sort(key=_gravity)
    for (host, bus), events in sorted(by_gpu.items(), key=lambda item: _gravity(item[1][0]))[:_MAX_GPUS]:
        code = events[0].values.get("code", "")
        words, remedy = _XIDS.get(code, ("is lost to the driver", _REBOOT))
        ranks = _ranks_on(evidence, host, bus) or _ranks(events)
        name = f"GPU {events[0].values['bus_id']}" if bus else "A GPU"
        summary = f"{name}{f' on {host}' if host else ''} {words}{f' (Xid {code})' if code else ''}."
        steps = [remedy]
        if ranks:
            summary += f" It is used by {name_ranks(ranks)}."
        if not evidence.live:
            steps.append("Check that the time of these lines (`dmesg -T`) falls within the job.")
        # A program's own bug raises the restartable codes too, and the program may have been another one.
        confidence: Confidence = "likely" if remedy != _RESTART and _is_the_jobs(evidence, events[0]) else "possible"
        yield Finding("gpu_fault", confidence, summary, ranks, evidence=cite(events), next_steps=tuple(steps))


def other_faults(evidence: Evidence) -> tuple[str, ...]:
    events = (event for event in evidence.events if _is_a_fault(event) and _is_the_jobs(evidence, event) is False)
    return tuple(
        f"A GPU fault from before this job, or on a GPU that it does not use: {line}" for line in cite(events, 2)
    )


def _is_a_fault(event: Event) -> bool:
    return event.kind == "gpu_lost" or (event.kind == "xid" and event.values.get("code") in _XIDS)


def _is_the_jobs(evidence: Evidence, event: Event) -> bool | None:
    """The kernel's log is the whole machine's. A log that the user chose is taken to be of the job."""
    if not evidence.live:
        return True
    processes = [process for process in evidence.processes if event.host in (None, process.host)]
    ages, age = [process.age_s for process in processes if process.age_s is not None], event.values.get("age_s", "")
    if ages and age.isdecimal() and float(age) > max(ages) + 1:
        return False
    if event.values.get("pid") in {str(process.pid) for process in processes}:
        return True
    machine = next((machine for machine in evidence.machines if event.host in (None, machine.host)), Machine())
    bus = _bus(event.values.get("bus_id"))
    # A GPU that is lost gives neither its bus id nor its users.
    struck = [gpu for gpu in machine.gpus if _bus(gpu.bus_id) == bus] or [g for g in machine.gpus if not g.bus_id]
    if any(gpu in struck for process in processes for gpu in known_gpus(machine, process)):
        return True
    unplaced = [process for process in processes if process.uses_gpu and not known_gpus(machine, process)]
    if struck and not any(gpu in struck for process in unplaced for gpu in visible_gpus(machine, process)):
        return False
    return bool(unplaced) and (None if any(gpu.pids or gpu.utilisation_percent is not None for gpu in struck) else True)


def _gravity(event: Event) -> float:
    return list(_XIDS).index(event.values["code"]) if event.kind == "xid" else 0.5


def _ranks_on(evidence: Evidence, host: str | None, bus: str) -> tuple[int, ...]:
    """Every node has the same bus ids, so a fault with no host is placed only in a job of one node."""
    hosts = {p.host for p in evidence.processes if p.host} | {m.host for m in evidence.machines if m.host}
    if not bus or (host is None and len(hosts) > 1):
        return ()
    gpus = [g for m in evidence.machines if host is None or m.host == host for g in m.gpus if _bus(g.bus_id) == bus]
    ranks = {
        process.rank
        for process in evidence.processes
        if process.rank is not None
        and (host is None or process.host == host)
        and any(gpu.index in process.devices or process.pid in gpu.pids for gpu in gpus)
    }
    return tuple(sorted(ranks))


def _iommu_faults(evidence: Evidence) -> Iterator[Finding]:
    if events := [event for event in evidence.events if event.kind == "iommu_fault"]:
        yield Finding(
            "transport",
            "likely",
            f"The IOMMU refuses transfers of GPU {events[0].values.get('bus_id', '')}, so peer-to-peer (P2P) traffic"
            " between GPUs does not arrive.",
            evidence=cite(events, 2),
            next_steps=(
                "Confirm by rerunning with NCCL_P2P_DISABLE=1.",
                "Then turn off the IOMMU and PCI ACS in the BIOS, or boot with iommu=pt.",
            ),
        )


def _ras(evidence: Evidence) -> Iterator[Finding]:
    def of(kind: str) -> list[Event]:
        return [event for event in evidence.events if event.kind == kind]

    if missing := of("ras_missing"):
        dead = all(event.values.get("dead") for event in missing)
        yield Finding(
            "rank_died" if dead else "rank_stopped",
            "likely",
            f"{_who(missing)} {'is considered dead by' if dead else 'does not answer'} NCCL's RAS service"
            + ("." if dead else ": it is unresponsive, so suspended, dead or cut off."),
            _ranks(missing),
            evidence=cite(missing),
            next_steps=(
                "On that node, look at the process (`ps -o stat,wchan -p PID`), the end of its log, and `dmesg -T`.",
            ),
        )
    if errors := of("ras_error"):
        step = "Read the NCCL WARN lines of that rank (NCCL_DEBUG=WARN); the fault may lie with its peer."
        summary = f"{_who(errors)} reports an NCCL error."
        yield Finding("transport", "possible", summary, evidence=cite(errors), next_steps=(step,))
    if behind := of("ras_behind"):
        yield _ras_counts(behind, of("ras_ahead"), "possible" if missing else "likely")
    elif odd := of("ras_ahead") or of("ras_status"):
        yield Finding(
            "unknown",
            "possible",
            "NCCL's RAS service finds the ranks of a communicator at different points (MISMATCH).",
            evidence=cite(odd),
            next_steps=(
                "Run `ncclras -v` again in a minute: a healthy job differs for moments. If nothing has moved, take"
                " every rank's stack with `whyhang attach`.",
            ),
        )


def _ras_counts(behind: list[Event], ahead: list[Event], confidence: Confidence) -> Finding:
    steps = (
        "Run `ncclras` again in a minute: a healthy job differs for moments, a hung one shows the same counts.",
        "Take the stack of each rank that is behind, with `whyhang attach` or `py-spy dump --pid PID`.",
    )
    first = behind[0].values
    # A rank held up in one communicator falls behind in its others, and a few ranks ahead make all the rest look late.
    if ahead or (len({event.values.get("comm") for event in behind}) > 1 and len(_ranks(behind)) != 1):
        summary = "The ranks have launched different numbers of collectives, and no one rank is behind the rest."
        return Finding("collective_mismatch", "possible", summary, evidence=cite([*ahead, *behind]), next_steps=steps)
    summary = (
        f"{_who(behind)} stopped at {first.get('op')} operation {first.get('count')}, while the others have launched"
        f" {first.get('others')} and wait."
    )
    return Finding("rank_stuck", confidence, summary, _ranks(behind), evidence=cite(behind), next_steps=steps)


def _ranks(events: list[Event]) -> tuple[int, ...]:
    return tuple(sorted({event.rank for event in events if event.rank is not None}))


def _who(events: list[Event]) -> str:
    if ranks := _ranks(events):
        return name_ranks(ranks).capitalize()
    pid = events[0].values.get("pid")
    return f"Process {pid} on {events[0].host}" if pid else "A rank"
