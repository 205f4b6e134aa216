"""The faults of GPUs that NVIDIA's driver writes to the kernel's log, and whether they are this job's."""

from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of
from whyhang.knowledge.devices import known_gpus, visible_gpus
from whyhang.knowledge.events.gpu import GPU_FAULT, GPU_LOST, GPU_TROUBLE, XID, xid_of
from whyhang.knowledge.faults import XIDS, bus_of
from whyhang.model import Event, Evidence, Fact, Gpu, Machine, Process

_MAX_GPUS_SHOWN = 4
_AGE_MARGIN_S = 1
"""A fault's age is known in whole seconds."""


def gpu_faults(log: Log) -> Iterator[FailureSignal]:
    """Yield a signal for each GPU with a fault that may be the job's, the gravest first."""
    by_gpu: dict[tuple[str | None, str], list[Event]] = {}
    for event in sorted(_faults(log), key=_gravest_first):
        if _is_the_jobs(log.evidence, event) is not False:
            by_gpu.setdefault((event.host, bus_of(event.values.get("bus_id"))), []).append(event)

    for (host, bus), events in list(by_gpu.items())[:_MAX_GPUS_SHOWN]:
        gravest = events[0]
        xid = XIDS[xid_of(gravest)]
        ranks = _ranks_on(log.evidence, host, bus) or ranks_of(events)
        facts = [
            Fact(GPU_FAULT.name, ranks, parts=[Fact(f"xid_{xid.fault}")], events=events),
            Fact(f"repair_{xid.repair}"),
        ]
        if gravest.quote:
            facts.append(Fact("undated"))
        # The program that raised a restartable code may have been another one.
        is_grave = xid.repair != "restart" and _is_the_jobs(log.evidence, gravest)
        yield FailureSignal(GPU_FAULT if is_grave else GPU_TROUBLE, facts, ranks)


def foreign_faults(log: Log) -> list[Event]:
    """Return the faults that are known to be of another time, or of a GPU that the job does not use."""
    return [event for event in _faults(log) if _is_the_jobs(log.evidence, event) is False]


def _faults(log: Log) -> list[Event]:
    return [event for event in log.of(GPU_LOST, XID) if xid_of(event) in XIDS]


def _gravest_first(event: Event) -> tuple[int, bool]:
    """Return the sort key of a fault. Of two lines about one code, the one that states it comes first."""
    return list(XIDS).index(xid_of(event)), not XID.matches(event)


def _is_the_jobs(evidence: Evidence, fault: Event) -> bool | None:
    """Whether a fault struck the job, or None if there is no telling.

    The kernel's log is the whole machine's. A log that the user chose is taken to be of the job.
    """
    if fault.quote or evidence.source not in ("run", "attach"):
        return True
    processes = [process for process in evidence.processes if fault.host in (None, process.host)]
    if _is_older_than(fault, processes):
        return False
    if fault.values.get("pid") in {str(process.pid) for process in processes}:
        return True

    machine = next((machine for machine in evidence.machines if fault.host in (None, machine.host)), Machine())
    struck = _gpus_struck(machine, fault)
    if any(gpu in struck for process in processes for gpu in known_gpus(machine, process)):
        return True
    on_unknown_gpus = [process for process in processes if process.uses_gpu and not known_gpus(machine, process)]
    if not on_unknown_gpus:
        return False
    if struck and not any(gpu in struck for process in on_unknown_gpus for gpu in visible_gpus(machine, process)):
        return False
    still_answers = any(gpu.pids or gpu.utilisation_percent is not None for gpu in struck)
    return None if still_answers else True


def _is_older_than(fault: Event, processes: list[Process]) -> bool:
    ages_s = [process.age_s for process in processes if process.age_s is not None]
    age_s = fault.values.get("age_s", "")
    return bool(ages_s) and age_s.isdecimal() and float(age_s) > max(ages_s) + _AGE_MARGIN_S


def _gpus_struck(machine: Machine, fault: Event) -> list[Gpu]:
    bus = bus_of(fault.values.get("bus_id"))
    on_that_bus = [gpu for gpu in machine.gpus if bus_of(gpu.bus_id) == bus]
    # A GPU that is lost gives neither its bus id nor its users.
    return on_that_bus or [gpu for gpu in machine.gpus if not gpu.bus_id]


def _ranks_on(evidence: Evidence, host: str | None, bus: str) -> tuple[int, ...]:
    """Return the ranks that use a GPU. Every node has the same bus ids, so a job of several needs the host."""
    hosts = {process.host for process in evidence.processes if process.host}
    hosts |= {machine.host for machine in evidence.machines if machine.host}
    if not bus or (host is None and len(hosts) > 1):
        return ()
    gpus = []
    for machine in evidence.machines:
        if host in (None, machine.host):
            gpus += [gpu for gpu in machine.gpus if bus_of(gpu.bus_id) == bus]
    ranks = set()
    for process in evidence.processes:
        uses_it = any(gpu.index in process.devices or process.pid in gpu.pids for gpu in gpus)
        if uses_it and process.rank is not None and host in (None, process.host):
            ranks.add(process.rank)
    return tuple(sorted(ranks))
