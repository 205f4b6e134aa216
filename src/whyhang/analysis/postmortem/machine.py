"""What the kernel, the driver, NCCL's RAS service and pasted tables say of the machine, live or in a log."""

import re
from collections.abc import Iterator

from whyhang.analysis.event_log import FailureSignal, Log, ranks_of, said
from whyhang.knowledge.devices import known_gpus, visible_gpus
from whyhang.knowledge.faults import XIDS, bus_of, xid_of
from whyhang.model import Event, Evidence, Fact, Machine

_MAX_GPUS = 4
_SPINNING_PERCENT = 95


def gpu_faults(log: Log) -> Iterator[FailureSignal]:
    evidence, by_gpu = log.evidence, dict[tuple[str | None, str], list[Event]]()
    for event in sorted(_faults(log), key=lambda event: (list(XIDS).index(xid_of(event)), event.kind != "xid")):
        if _is_the_jobs(evidence, event) is not False:
            by_gpu.setdefault((event.host, bus_of(event.values.get("bus_id"))), []).append(event)
    for (host, bus), events in list(by_gpu.items())[:_MAX_GPUS]:
        what, repair = XIDS[xid_of(events[0])]
        ranks = _ranks_on(evidence, host, bus) or ranks_of(events)
        facts = [Fact("gpu_fault", ranks, parts=[Fact(f"xid_{what}")], events=events), Fact(f"repair_{repair}")]
        # The program that raised a restartable code may have been another one.
        is_grave = repair != "restart" and _is_the_jobs(evidence, events[0])
        yield FailureSignal(
            "gpu_fault" if is_grave else "gpu_trouble", facts + [Fact("undated")] * bool(events[0].quote), ranks
        )


def foreign_faults(log: Log) -> list[Event]:
    return [event for event in _faults(log) if _is_the_jobs(log.evidence, event) is False]


def _faults(log: Log) -> list[Event]:
    return [event for event in log.of("gpu_lost", "xid") if xid_of(event) in XIDS]


def _is_the_jobs(evidence: Evidence, event: Event) -> bool | None:
    """The kernel's log is the whole machine's. A log that the user chose is taken to be of the job."""
    if event.quote or evidence.source not in ("run", "attach"):
        return True
    processes = [process for process in evidence.processes if event.host in (None, process.host)]
    ages, age = [process.age_s for process in processes if process.age_s is not None], event.values.get("age_s", "")
    if ages and age.isdecimal() and float(age) > max(ages) + 1:
        return False
    if event.values.get("pid") in {str(process.pid) for process in processes}:
        return True
    machine = next((machine for machine in evidence.machines if event.host in (None, machine.host)), Machine())
    bus = bus_of(event.values.get("bus_id"))
    # A GPU that is lost gives neither its bus id nor its users.
    struck = [gpu for gpu in machine.gpus if bus_of(gpu.bus_id) == bus] or [g for g in machine.gpus if not g.bus_id]
    if any(gpu in struck for process in processes for gpu in known_gpus(machine, process)):
        return True
    unplaced = [process for process in processes if process.uses_gpu and not known_gpus(machine, process)]
    if struck and not any(gpu in struck for process in unplaced for gpu in visible_gpus(machine, process)):
        return False
    return bool(unplaced) and (None if any(gpu.pids or gpu.utilisation_percent is not None for gpu in struck) else True)


def _ranks_on(evidence: Evidence, host: str | None, bus: str) -> tuple[int, ...]:
    """Every node has the same bus ids, so a fault with no host is placed only in a job of one node."""
    hosts = {p.host for p in evidence.processes if p.host} | {m.host for m in evidence.machines if m.host}
    if not bus or (host is None and len(hosts) > 1):
        return ()
    gpus = [g for m in evidence.machines if host is None or m.host == host for g in m.gpus if bus_of(g.bus_id) == bus]
    users = (p for p in evidence.processes if any(gpu.index in p.devices or p.pid in gpu.pids for gpu in gpus))
    ranks = {process.rank for process in users if process.rank is not None and host in (None, process.host)}
    return tuple(sorted(ranks))


def ras(log: Log) -> Iterator[FailureSignal]:
    missing, behind, ahead = log.of("ras_missing"), log.of("ras_behind"), log.of("ras_ahead")
    if missing:
        kind = "ras_dead" if all("dead" in event.values for event in missing) else "ras_missing"
        yield said(kind, missing, ranks_of(missing))
    # A rank held up in one communicator falls behind in its others, and a few ranks ahead make all the rest look late.
    if behind and (ahead or (len({event.values.get("comm") for event in behind}) > 1 and len(ranks_of(behind)) != 1)):
        yield said("ras_uneven", [*ahead, *behind])
    elif behind:
        failure_signal = said("ras_behind", behind, ranks_of(behind))
        is_one_reading = behind[0].quote and len(failure_signal.points_at) != 1
        yield failure_signal._replace(kind="ras_several_behind") if is_one_reading or missing else failure_signal
    elif outlier := ahead or log.of("ras_status"):
        yield said("ras_mismatch", outlier)


def host_tables(log: Log) -> Iterator[FailureSignal]:
    for state, kind in (("T", "suspended"), ("D", "in_kernel"), ("Z", "defunct")):
        if events := [event for event in log.of("ps") if event.values.get("state") == state]:
            yield said(kind, events)
    if tasks := [e for e in log.of("blocked_task") if re.match("python|pt_|ray::|nvidia", e.values.get("name", ""))]:
        yield said("in_kernel", tasks)._replace(kind="blocked_task")
    mounts = {(event.host, event.values.get("server")): event for event in log.of("mount")}
    if silent := [event for event in mounts.values() if "answers" not in event.values]:
        yield said("mount_silent", silent)
    yield from (said(kind, log.of(kind)[:1]) for kind in ("rccl_setting", "memlock_low") if log.of(kind))
    gpus = list({event.values.get("bus_id"): event for event in log.of("gpu")}.values())
    busy = [event for event in gpus if (event.number("busy") or 0) >= _SPINNING_PERCENT]
    idle = [event for event in gpus if event.number("busy") == 0 and (event.number("used") or 0) > 200]
    if busy and len(idle) == 1:
        yield FailureSignal("idle_gpu", [Fact("idle_gpu", number=len(busy), events=idle + busy)])
    elif len(busy) > 1 and all((e.number("power") or 0) * 2 < (e.number("limit") or 0) for e in busy):
        yield FailureSignal("spinning_gpus", [Fact("spinning_gpus", number=len(busy), events=busy)])
